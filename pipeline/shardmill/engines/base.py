"""What an engine promises to stages."""

import itertools
import os
import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from shardmill.errors import DEBUG, ShardmillError, first_line
from shardmill.stopping import Stopped
from shardmill.storage import Entry

Task = TypeVar("Task")
Result = TypeVar("Result")

Work = Callable[[Task], Result]  # picklable, and safe to call from several threads and twice with one task
Outcomes = Generator[tuple[int, Result | ShardmillError], None, None]  # each with its task's number

OVERLAP = 3  # tasks in progress for each core when they wait on a network, so that transfers hide behind computing
LIGHT_THREADS = 16
DRIVER_TASKS = 256  # up to this many light tasks are done before a worker could have started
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


def memory() -> int:
    """This machine's, or its container's."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        return min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def fitting(workers: int, load: Load) -> int:
    return max(1, min(workers, memory() * 3 // 4 // load.memory))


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


def on_the_driver(work: Work[Task, Result], tasks: Iterable[Task], load: Load) -> Outcomes[Result]:
    return in_threads(work, tasks, LIGHT_THREADS if load.remote else cores())


class Crew(Protocol):
    """Workers that take tasks one by one, as they become known."""

    @property
    def capacity(self) -> int:
        """How many tasks it should have, so that no worker waits."""

    def submit(self, number: int, task: Any) -> None: ...

    def outcome(self) -> tuple[int, Any]:
        """Waits for the next, and gives it with its task's number."""


class ThreadCrew:
    def __init__(self, work: Work[Any, Any], threads: int) -> None:
        self._work, self._pool, self.capacity = work, ThreadPoolExecutor(threads), threads + 1
        self._done = queue.SimpleQueue[tuple[int, Future[Any]]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """It waits for the tasks in progress, so that their work is kept, unless the process is about to end."""
        self._pool.shutdown(wait=kind is not Stopped, cancel_futures=True)

    def submit(self, number: int, task: Any) -> None:
        self._pool.submit(attempt, self._work, task).add_done_callback(lambda done: self._done.put((number, done)))

    def outcome(self) -> tuple[int, Any]:
        number, done = self._done.get()
        return number, done.result()


class Engine(ABC):
    cores_per_process: int
    shares_memory = False  # whether its tasks run in the driver's process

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

    @abstractmethod
    def crew(self, work: Work[Any, Any], count: int, load: Load) -> AbstractContextManager[Crew]:
        """For about `count` tasks."""
