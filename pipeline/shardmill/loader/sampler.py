"""Which windows each rank trains on at each step."""

import itertools
from collections.abc import Iterator

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.hashing import LazyPermutation


class WindowSampler:
    """Yields this rank's window numbers for each step from `start_step` on. It serves as a `batch_sampler`.

    A step's windows depend only on the seed, the step and `global_batch_size`, so a run resumes exactly at any world
    size. Each epoch has its own order, and leaves out the windows that do not fill a last batch.
    With `epochs=None` it is endless.
    """

    def __init__(
        self,
        windows: int,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        epochs: int | None = 1,
        start_step: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if not 0 <= rank < world_size or start_step < 0:
            raise ShardmillError(
                f"rank {rank} must lie below world_size {world_size}, and neither it nor start_step below 0."
            )
        if global_batch_size < 1 or global_batch_size % world_size:
            raise ShardmillError(
                f"global_batch_size {global_batch_size} must be a multiple of world_size {world_size}."
            )
        if windows < global_batch_size:
            raise ShardmillError(
                f"{windows:,} windows do not fill a batch of {global_batch_size:,}. Make either smaller."
            )
        self.steps_per_epoch = windows // global_batch_size
        self._windows, self._batch, self._seed, self._shuffle = windows, global_batch_size, seed, shuffle
        self._own = np.arange(global_batch_size).reshape(world_size, -1)[rank]
        self._start, self._stop = start_step, None if epochs is None else epochs * self.steps_per_epoch

    def __len__(self) -> int:
        if self._stop is None:
            raise TypeError("An endless sampler has no length.")
        return max(0, self._stop - self._start)

    def __iter__(self) -> Iterator[list[int]]:
        steps = itertools.count(self._start) if self._stop is None else range(self._start, self._stop)
        for epoch, own_steps in itertools.groupby(steps, lambda step: step // self.steps_per_epoch):
            order = LazyPermutation(self._windows, "windows", self._seed, epoch)
            for step in own_steps:
                places = step % self.steps_per_epoch * self._batch + self._own
                yield (order(places) if self._shuffle else places).tolist()
