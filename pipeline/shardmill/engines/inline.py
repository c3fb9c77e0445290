"""Runs tasks in this process. The kernels release the GIL, so threads use every core."""

from collections.abc import Iterable

from shardmill.engines.base import LIGHT_THREADS, OVERLAP, Engine, Load, Outcomes, Result, Task, Work, cores, in_threads


class InlineEngine(Engine):
    def __init__(self, workers: int | None = None) -> None:
        self.cores_per_process = workers or cores()
        self._workers = workers

    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        threads = self.cores_per_process
        if load.remote:
            threads = max(threads, LIGHT_THREADS) if load.light else threads * OVERLAP
        elif load.waits_for_disk and not self._workers:
            threads += -(-threads // 2)
        return in_threads(work, tasks, threads)
