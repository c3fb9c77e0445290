"""Which windows each rank trains on at each step."""

import bisect
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.hashing import LazyPermutation
from shardmill.log import log


@functools.lru_cache(8)
def _order(windows: int, seed: int, epoch: int, phase: int) -> LazyPermutation:
    return LazyPermutation(windows, "windows", seed, epoch, *([phase] if phase else []))


class Origin(NamedTuple):
    """A step, and where its windows begin. It is that of the last change of the batch size."""

    step: int = 0
    epoch: int = 0
    phase: int = 0
    window: int = 0


BEGINNING = Origin()


class WindowSampler:
    """Yields this rank's window numbers for each step from `start_step` on. It serves as a `batch_sampler`.

    `windows` is their number, or a number for each phase. An epoch takes the phases in turn, each in a new order.
    A step's windows depend only on the seed, the step and `global_batch_size`, so a run resumes exactly at any world
    size. Windows that do not fill a phase's last batch are left out, unless `drop_last` is off: then that batch is
    short, and a rank that gets none of it has one step less. With `epochs=None` it is endless. The `skip_steps` are
    passed over, and keep their numbers.
    """

    def __init__(
        self,
        windows: int | Sequence[int],
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        start_step: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = True,
        skip_steps: Collection[int] = (),
    ) -> None:
        if not 0 <= rank < world_size:
            raise ShardmillError(f"rank {rank} must lie from 0 to below world_size {world_size}.")
        if global_batch_size < 1 or global_batch_size % world_size:
            raise ShardmillError(
                f"global_batch_size {global_batch_size} must be a multiple of world_size {world_size}."
            )
        self._sizes = list(windows) if isinstance(windows, Sequence) else [windows]
        self._batch, self._drop_last = global_batch_size, drop_last
        steps = list(map(self._steps_for, self._sizes))
        if not any(steps):
            raise ShardmillError(
                f"{max(self._sizes, default=0):,} windows do not fill a batch of {global_batch_size:,}. "
                "Make either smaller."
            )
        if not all(steps):
            log.warning(f"Phase number {steps.index(0) + 1} does not fill a batch, and is left out.")
        self._first_steps = list(itertools.accumulate(steps, initial=0))
        self._first_windows = list(itertools.accumulate(self._sizes, initial=0))
        self.steps_per_epoch = self._first_steps[-1]
        self._seed, self._shuffle, self._epochs, self._skipped = seed, shuffle, epochs, frozenset(skip_steps)
        self._rank, self._world_size = rank, world_size
        self.start_at(start_step)

    def _steps_for(self, windows: int) -> int:
        return windows // self._batch if self._drop_last else -(-windows // self._batch)

    def start_at(self, step: int, origin: Origin = BEGINNING) -> None:
        """Later passes begin at this step."""
        self.origin, self._regular = origin, origin.step + self._steps_for(self._sizes[origin.phase] - origin.window)
        # From that step on, the batches are those that a run at this size has, so many steps later.
        self._shift = origin.epoch * self.steps_per_epoch + self._first_steps[origin.phase + 1] - self._regular
        self._stop = None if self._epochs is None else self._epochs * self.steps_per_epoch - self._shift
        if step < 0 or (self._stop is not None and step > self._stop):
            raise ShardmillError(
                f"start_step is {step:,}, and the steps go from 0 to {self._stop or 'no end'}. "
                "Check it, or raise `epochs`."
            )
        self.start_step = step

    def _place(self, step: int) -> Origin:
        if step < self._regular:
            return self.origin._replace(step=step, window=self.origin.window + (step - self.origin.step) * self._batch)
        epoch, within = divmod(step + self._shift, self.steps_per_epoch)
        phase = bisect.bisect_right(self._first_steps, within) - 1
        return Origin(step, epoch, phase, (within - self._first_steps[phase]) * self._batch)

    def reached(self) -> Origin:
        """Just after the windows of the steps before `start_step`."""
        if self.start_step == self.origin.step:
            return self.origin
        _, epoch, phase, window = self._place(self.start_step - 1)
        return Origin(self.start_step, epoch, phase, min(self._sizes[phase], window + self._batch))

    def _is_left_out(self, step: int) -> bool:
        """Or its batch is too short to reach this rank."""
        _, _, phase, window = self._place(step)
        return step in self._skipped or self._sizes[phase] - window <= self._rank

    def steps(self) -> Iterator[int]:
        """The step of each batch that a pass yields."""
        if max(self._sizes) <= self._rank:
            return iter(())
        steps = itertools.count(self.start_step) if self._stop is None else range(self.start_step, self._stop)
        return itertools.filterfalse(self._is_left_out, steps)

    def __len__(self) -> int:
        if self._stop is None or self._epochs is None:
            raise TypeError("An endless sampler has no length.")
        firsts = range(0, self._epochs * self.steps_per_epoch, self.steps_per_epoch)
        lasts = {first + stop - 1 - self._shift for first in firsts for stop in self._first_steps[1:]}
        doubtful = (step for step in lasts | self._skipped if self.start_step <= step < self._stop)
        return self._stop - self.start_step - sum(map(self._is_left_out, doubtful))

    def _windows(self, step: int) -> list[int]:
        _, epoch, phase, first = self._place(step)
        size = self._sizes[phase]
        places = np.array_split(np.arange(first, min(first + self._batch, size)), self._world_size)[self._rank]
        chosen = _order(size, self._seed, epoch, phase)(places) if self._shuffle else places
        return (chosen + self._first_windows[phase]).tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._windows, self.steps())
