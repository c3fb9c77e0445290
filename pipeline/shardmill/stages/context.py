"""What every stage is given, and how it runs tasks."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from shardmill.engines import Engine, Load
from shardmill.engines.base import Work
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.progress import Meter
from shardmill.storage import Location, locate

if TYPE_CHECKING:
    from shardmill.config.schema import Config

K = TypeVar("K")
T = TypeVar("T")

DEFAULT_WORK = "_work"
LARGE_WAVE = 64
MAX_ROUNDS = 5

# The work of one source, where what comes next depends on what came before. It yields a wave of tasks, is sent their
# outcomes in the same order, errors among them, and in the end returns its result.
Waves = Generator[list[Any], list[Any], T]


@dataclass
class Context:
    config: "Config"
    engine: Engine
    check_claim: Callable[[], None] = lambda: None
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def out(self) -> Location:
        return locate(self.config.output.path, self.config.output.access)

    @property
    def work(self) -> Location:
        named = self.config.execution.work_dir
        return locate(named, self.config.output.access) if named else self.out / DEFAULT_WORK

    def meter(self, stage: str, total: float = 0) -> Meter:
        return Meter(stage, self.seconds, total)

    def outcomes(
        self, work: Work, tasks: Iterable[Any], count: int, load: Load
    ) -> Generator[tuple[int, Any], None, None]:
        with closing(self.engine.map(work, tasks, count, load)) as outcomes:
            for outcome in outcomes:
                self.check_claim()
                yield outcome

    def results(
        self,
        work: Work,
        tasks: Sequence[Any],
        load: Load,
        seen: Callable[[Any, Any], None] = lambda task, result: None,
        may_fail: Callable[[Any], bool] = lambda task: False,
    ) -> list[Any]:
        """In the tasks' order. The first error stops everything, unless its task `may_fail`; then it is the result."""
        results: list[Any] = [None] * len(tasks)
        with closing(self.outcomes(work, tasks, len(tasks), load)) as outcomes:
            for number, result in outcomes:
                if not isinstance(result, ShardmillError):
                    seen(tasks[number], result)
                elif not may_fail(tasks[number]):
                    raise result
                results[number] = result
        return results


def in_step(sources: Mapping[K, Waves[T]], run_wave: Callable[[list[Any]], list[Any]]) -> dict[K, T]:
    """Runs each source's next wave together with the others', so that all of them fill the cluster."""
    finished: dict[K, T] = {}
    outcomes: dict[K, Any] = dict.fromkeys(sources)
    while outcomes:
        waves = {}
        for key, sent in outcomes.items():
            try:
                waves[key] = sources[key].send(sent)
            except StopIteration as stop:
                finished[key] = stop.value
        results = iter(run_wave([task for wave in waves.values() for task in wave]))
        outcomes = {key: [next(results) for _ in wave] for key, wave in waves.items()}
    return {key: finished[key] for key in sources}


def despite_damage(action: Callable[[], T]) -> T:
    """Runs a stage again if a work file fails its checksum. A stage checks what it reuses, and makes that anew."""
    for _ in range(MAX_ROUNDS - 1):
        with suppress(DamagedFile):
            return action()
    return action()


def take_until(items: Iterator[T], worth: Callable[[T], float], wanted: float) -> list[T]:
    """The next items, until together they are worth `wanted` or there are no more."""
    taken = []
    for item in items:
        taken.append(item)
        wanted -= worth(item)
        if wanted <= 0:
            break
    return taken
