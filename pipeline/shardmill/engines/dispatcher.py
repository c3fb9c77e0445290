"""Keeps a crew busy for a planner that decides each task from the results so far. It runs in the planner's thread."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from shardmill.engines.base import DRIVER_TASKS, Crew, Load, Outcomes, Result, Task, Work, on_the_driver
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError


@dataclass(slots=True)
class Ticket:
    task: Any
    then: Callable[["Ticket"], None] | None = None
    outcome: Any = None  # a result, or a ShardmillError

    @property
    def is_done(self) -> bool:
        return self.outcome is not None


class _Call(NamedTuple):
    work: Work[Any, Any]
    task: Any

    def __str__(self) -> str:
        return str(self.task)


def _either(work: Work[Any, Any], task: Any) -> Any:
    return [task.work(task.task)] if isinstance(task, _Call) else work(task)


class Dispatcher:
    """Writes go first, but leave half of the crew to other tasks, so that the disk and the cores work at once."""

    def __init__(self, crew: Crew, check_claim: Callable[[], None]) -> None:
        self.crew, self._check_claim = crew, check_claim
        self.look_ahead: Callable[[], None] | None = None  # may start a task that will be needed, when there is room
        self._writes, self._others = deque[Ticket](), deque[Ticket]()
        self._running: dict[int, tuple[Ticket, bool]] = {}
        self._numbers, self._writing = itertools.count(), 0

    @classmethod
    @contextmanager
    def of(cls, runner: Runner, work: Work[Any, Any], count: int, load: Load) -> Iterator["Dispatcher"]:
        """The crew may hold every core, so meanwhile it does the runner's other tasks too."""
        with runner.engine.crew(partial(_either, work), count, load) as crew:
            runner.detour = (dispatcher := cls(crew, runner.check_claim)).map
            try:
                yield dispatcher
            finally:
                runner.detour = None

    @property
    def has_backlog(self) -> bool:
        return bool(self._writes)

    @property
    def is_idle(self) -> bool:
        return not (self._writes or self._others or self._running)

    def start(self, task: Any, then: Callable[[Ticket], None] | None = None, is_write: bool = False) -> Ticket:
        (self._writes if is_write else self._others).append(ticket := Ticket(task, then))
        self._fill()
        return ticket

    def _fill(self, only_writes_are_left: bool = False) -> None:
        while len(self._running) < self.crew.capacity:
            is_write = bool(self._writes) and (
                only_writes_are_left or 2 * self._writing + 2 < self.crew.capacity or not self._writing
            )
            if not (is_write or self._others):
                break
            ticket = (self._writes if is_write else self._others).popleft()
            self._running[number := next(self._numbers)] = ticket, is_write
            self._writing += is_write
            self.crew.submit(number, ticket.task)

    def wait(self, until: Callable[[], object], may_look_ahead: bool = True) -> None:
        while not until():
            self._fill()
            while may_look_ahead and self.look_ahead and (running := len(self._running)) < self.crew.capacity:
                look_ahead, self.look_ahead = self.look_ahead, None  # it may come here again, through `map`
                look_ahead()
                self.look_ahead = look_ahead
                if len(self._running) <= running:
                    break
            self._fill(only_writes_are_left=True)
            if until():
                break
            number, outcome = self.crew.outcome()
            self._check_claim()
            ticket, is_write = self._running.pop(number)
            ticket.outcome, self._writing = outcome, self._writing - is_write
            if ticket.then:
                ticket.then(ticket)
        self._fill()

    def wait_for(self, ticket: Ticket) -> Any:
        self.wait(lambda: ticket.is_done)
        return ticket.outcome

    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        if not count or (load.light and count <= DRIVER_TASKS):
            yield from on_the_driver(work, tasks, load)
            return
        for number, ticket in enumerate([self.start(_Call(work, task)) for task in tasks]):
            self.wait_for(ticket)
            yield number, ticket.outcome if isinstance(ticket.outcome, ShardmillError) else ticket.outcome[0]
