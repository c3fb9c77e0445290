"""What an engine promises to stages."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Self, TypeVar

from shardmill.errors import DEBUG, ShardmillError, first_line
from shardmill.storage import Entry

Task = TypeVar("Task")
Result = TypeVar("Result")

Work = Callable[[Task], Result]  # picklable, and safe to call from several threads and twice with one task
Outcomes = Generator[tuple[int, Result | ShardmillError], None, None]  # each with its task's number

OVERLAP = 3  # tasks in progress for each core when they wait on a network, so that transfers hide behind computing
LIGHT_THREADS = 16
ATTEMPTS = 3  # at a task that raises something unforeseen


class Load(NamedTuple):
    """What a stage's tasks are like."""

    remote: bool = False  # they read or write over a network
    light: bool = False  # each is a read or two, so a few hundred are not worth sending anywhere
    pooled: bool = False  # the work holds state that is costly to build, and deserves actors
    memory: int = 1 << 30
    waits_for_disk: bool = False


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def attempt(work: Work[Task, Result], task: Task) -> Result | ShardmillError:
    """The task's result, or an error that can be pickled and that names the task."""
    for _ in range(ATTEMPTS):
        try:
            return work(task)
        except ShardmillError as error:
            return error
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            if os.environ.get(DEBUG):
                raise
            cause = f"{type(error).__name__}: {first_line(error)}"
    return ShardmillError(
        f"Work on {task} failed: {cause}. Run again to resume; "
        f"with {DEBUG}=1 and execution.engine=inline you get the traceback."
    )


def in_threads(work: Work[Task, Result], tasks: Iterable[Task], threads: int) -> Outcomes[Result]:
    """Takes tasks only as threads come free. Closing it waits for those in progress, so that their work is kept."""
    numbered, pool = enumerate(tasks), ThreadPoolExecutor(threads)
    running: dict[Future[Any], int] = {}
    try:
        while True:
            for number, task in itertools.islice(numbered, 2 * threads - len(running)):
                running[pool.submit(attempt, work, task)] = number
            if not running:
                return
            for future in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=running.__getitem__):
                yield running.pop(future), future.result()
    except GeneratorExit:
        pool.shutdown(cancel_futures=True)
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


class Engine(ABC):
    cores_per_process: int

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:  # noqa: B027
        pass

    def start(self) -> None:  # noqa: B027
        """Get ready to run tasks. `map` does this when it has to."""

    def require(self, files: Sequence[Entry], packages: Sequence[str] = ()) -> None:  # noqa: B027
        """Every worker must see these files, and have the driver's versions of these packages."""

    @abstractmethod
    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        """The outcome of each of `count` tasks, in any order."""
