"""Runs tasks in this process. The kernels release the GIL, so threads use every core."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from shardmill.engines.base import (
    LIGHT_THREADS,
    OVERLAP,
    Crew,
    Engine,
    Load,
    Outcomes,
    Result,
    Task,
    ThreadCrew,
    Work,
    cores,
    fitting,
    in_threads,
)


class InlineEngine(Engine):
    shares_memory = True

    def __init__(self, workers: int | None = None) -> None:
        self.cores_per_process = workers or cores()
        self._workers = workers

    def _threads(self, load: Load) -> int:
        threads = self.cores_per_process
        if load.remote:
            threads = max(threads, LIGHT_THREADS) if load.light else threads * OVERLAP
        elif load.waits_for_disk and not self._workers:
            threads += -(-threads // 2)
        return threads if self._workers or load.light else fitting(threads, load)

    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        return in_threads(work, tasks, self._threads(load))

    def crew(self, work: Work[Any, Any], count: int, load: Load) -> AbstractContextManager[Crew]:
        return ThreadCrew(work, self._threads(load))
