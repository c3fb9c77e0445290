"""How stages run their tasks: all at once, or in waves where the next tasks depend on the last results."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from shardmill.engines.base import Engine, Load, Outcomes, Result, Task, Work
from shardmill.errors import DamagedFile, ShardmillError, raise_if_error
from shardmill.progress import Meter

if TYPE_CHECKING:
    from shardmill.sources.units import Unit

K = TypeVar("K")
T = TypeVar("T")
Result_co = TypeVar("Result_co", covariant=True)

LARGE_WAVE = 64
MAX_ROUNDS = 5


@dataclass
class Runner:
    engine: Engine
    check_claim: Callable[[], None] = lambda: None  # raises if another run has taken the output
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    detour: Callable[..., Outcomes[Any]] | None = None  # in place of the engine's `map`, while a crew is at work

    def meter(self, stage: str, total: float = 0) -> Meter:
        return Meter(stage, self.seconds, total)

    def outcomes(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        with closing((self.detour or self.engine.map)(work, tasks, count, load)) as outcomes:
            for outcome in outcomes:
                self.check_claim()
                yield outcome

    def results(self, work: Work[Task, Result], tasks: Sequence[Task], load: Load) -> list[Result]:
        """In the tasks' order. The first error stops everything."""
        with closing(self.outcomes(work, tasks, len(tasks), load)) as outcomes:
            found = {number: raise_if_error(outcome) for number, outcome in outcomes}
        return [found[number] for number in range(len(tasks))]

    def wave(
        self,
        work: Work[Any, Result],
        tasks: Sequence["UnitTask[Any]"],
        load: Load,
        on_result: Callable[[int, Result], T],
    ) -> list[T | ShardmillError]:
        """As `results`, but an error that may lie past a source's cap is returned. `on_result` sees each result as it
        comes, with its task's number, and gives what is returned for it."""
        found: dict[int, T | ShardmillError] = {}
        with closing(self.outcomes(work, tasks, len(tasks), load)) as outcomes:
            for number, outcome in outcomes:
                if isinstance(outcome, ShardmillError) and tasks[number].unit.max_documents is None:
                    raise outcome
                found[number] = outcome if isinstance(outcome, ShardmillError) else on_result(number, outcome)
        return [found[number] for number in range(len(tasks))]


class UnitTask(Protocol[Result_co]):
    """Work on one unit. Its stage's worker calls `run` with what the stage's tasks share."""

    @property
    def unit(self) -> "Unit": ...

    def run(self, shared: Any, /) -> Result_co: ...


# The work of one source. It gets results with `yield from ask(tasks)`, and in the end returns its own.
Waves = Generator[Sequence[UnitTask[Any]], list[Any], T]
RunWave = Callable[[list[Any]], list[Any]]


def ask(tasks: Sequence[UnitTask[T]]) -> Waves[list[T]]:
    return [raise_if_error(outcome) for outcome in (yield tasks)] if tasks else []


def ask_despite_errors(tasks: Sequence[UnitTask[T]]) -> Waves[list[T | ShardmillError]]:
    return (yield tasks)


def run_waves_together(sources: Mapping[K, Waves[T]], run_wave: RunWave) -> dict[K, T]:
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


def retry_if_corrupt(stage: Callable[[], T]) -> T:
    """Runs a stage again if a work file fails its checksum. A stage checks what it reuses, and makes that anew."""
    for _ in range(MAX_ROUNDS - 1):
        with suppress(DamagedFile):
            return stage()
    return stage()


def take_until(items: Iterator[T], worth: Callable[[T], float], wanted: float) -> list[T]:
    """The next items, until together they are worth `wanted` or there are no more."""
    taken = []
    for item in items:
        taken.append(item)
        wanted -= worth(item)
        if wanted <= 0:
            break
    return taken
