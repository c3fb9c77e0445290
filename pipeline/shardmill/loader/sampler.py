"""Which windows each rank trains on at each step."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.hashing import LazyPermutation
from shardmill.log import log


@functools.lru_cache(8)
def _order(windows: int, seed: int, epoch: int, phase: int) -> LazyPermutation:
    return LazyPermutation(windows, "windows", seed, epoch, *[phase] * bool(phase))


class WindowSampler:
    """Yields this rank's window numbers for each step from `start_step` on. It serves as a `batch_sampler`.

    `windows` is their number, or a number for each phase. An epoch takes the phases in turn, each in a new order.
    A step's windows depend only on the seed, the step and `global_batch_size`, so a run resumes exactly at any world
    size. Windows that do not fill a phase's last batch are left out, unless `drop_last` is off: then that batch is
    short, and a rank that gets none of it has one step less. With `epochs=None` it is endless.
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
    ) -> None:
        if not 0 <= rank < world_size:
            raise ShardmillError(f"rank {rank} must lie from 0 to below world_size {world_size}.")
        if global_batch_size < 1 or global_batch_size % world_size:
            raise ShardmillError(
                f"global_batch_size {global_batch_size} must be a multiple of world_size {world_size}."
            )
        self._sizes = list(windows) if isinstance(windows, Sequence) else [windows]
        steps = [size // global_batch_size if drop_last else -(-size // global_batch_size) for size in self._sizes]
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
        self._batch, self._seed, self._shuffle = global_batch_size, seed, shuffle
        self._rank, self._world_size = rank, world_size
        self._stop = None if epochs is None else epochs * self.steps_per_epoch
        self.start_at(start_step)

    def start_at(self, step: int) -> None:
        """Later passes begin at this step."""
        if step < 0 or (self._stop is not None and step > self._stop):
            raise ShardmillError(
                f"start_step is {step:,}, and the steps go from 0 to {self._stop or 'no end'}. "
                "Check it, or raise `epochs`."
            )
        self.start_step = step

    def _idle_steps(self) -> set[int]:
        """Those of an epoch whose batch is too short to reach this rank."""
        lasts = zip(self._sizes, itertools.pairwise(self._first_steps), strict=True)
        return {
            stop - 1
            for size, (first, stop) in lasts
            if size - (stop - first - 1) * self._batch <= self._rank and stop > first
        }

    def steps(self) -> Iterator[int]:
        """The step of each batch that a pass yields."""
        idle = self._idle_steps()
        if len(idle) == self.steps_per_epoch:
            return iter(())
        steps = itertools.count(self.start_step) if self._stop is None else range(self.start_step, self._stop)
        return (step for step in steps if step % self.steps_per_epoch not in idle)

    def __len__(self) -> int:
        if self._stop is None:
            raise TypeError("An endless sampler has no length.")
        idle = (range(step, self._stop, self.steps_per_epoch) for step in self._idle_steps())
        skipped = sum(len(steps) - bisect.bisect_left(steps, self.start_step) for steps in idle)
        return self._stop - self.start_step - skipped

    def _windows(self, step: int) -> list[int]:
        epoch, step = divmod(step, self.steps_per_epoch)
        phase = bisect.bisect_right(self._first_steps, step) - 1
        first, size = (step - self._first_steps[phase]) * self._batch, self._sizes[phase]
        places = np.array_split(np.arange(first, min(first + self._batch, size)), self._world_size)[self._rank]
        chosen = _order(size, self._seed, epoch, phase)(places) if self._shuffle else places
        return (chosen + self._first_windows[phase]).tolist()

    def __iter__(self) -> Iterator[list[int]]:
        return map(self._windows, self.steps())
