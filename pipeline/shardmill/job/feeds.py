"""A feed gets a lane the pools of its source: it has them encoded ahead of time, and lets them go once written."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from shardmill.engines.dispatcher import Dispatcher, Ticket
from shardmill.engines.runner import run_waves_together
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.mixture.slices import Numbers, Slices, joined
from shardmill.parts.accounts import Account, unit_name
from shardmill.parts.pools import Pool
from shardmill.parts.store import Part, Store
from shardmill.parts.tasks import Done, EncodeTask, slices_of
from shardmill.progress import Meter
from shardmill.shards.tasks import Origin
from shardmill.sources.catalog import Catalog
from shardmill.sources.units import Tally, Unit


@dataclass(eq=False)
class PoolWork:
    """A pool's tasks, from when the first is started until its parts are needed no more."""

    tasks: list[EncodeTask]
    tickets: list[Ticket] = field(default_factory=list)
    claims: int = 0  # its documents that are not yet written, and the tasks that are writing some
    numbers: list[int] = field(default_factory=list)  # of its open parts
    forget: Callable[[], object] | None = None  # None if it is kept for another epoch


class OpenPart(NamedTuple):
    part: Part
    origin: Origin
    digest: bytes  # of all that it gives a shard
    place: tuple[int, ...]
    load: PoolWork
    task: int  # in that


class Stock:
    """The open parts of all feeds, by the numbers that slices know them by."""

    def __init__(self, dispatcher: Dispatcher, store: Store, meter: Meter) -> None:
        self.dispatcher, self.store, self.meter = dispatcher, store, meter
        self.parts: dict[int, OpenPart] = {}
        self.step = self.count = 0
        self.units = Counter[bool]()  # by whether they were reused

    def start(self, task: EncodeTask) -> Ticket:
        return self.dispatcher.start(replace(task, step=self.step), self._on_encoded)

    def _on_encoded(self, ticket: Ticket) -> None:
        if isinstance(done := ticket.outcome, Done) and not ticket.task.is_held_out:
            self.units.update({True: done.reused, False: len(ticket.task.units) - done.reused})
            self.meter.advance(0, 0 if done.reused else done.text_bytes)

    def results(self, tickets: list[Ticket]) -> list[Done]:
        """Writes that are still waiting hold the planner back here, so that parts do not pile up."""
        for ticket in tickets:
            raise_if_error(self.dispatcher.wait_for(ticket))
        self.dispatcher.wait(lambda: not self.dispatcher.has_backlog, may_look_ahead=False)
        return [ticket.outcome for ticket in tickets]

    def provide(self, parts: list[OpenPart], are_in_doubt: bool) -> None:
        """Encodes those again of which an earlier run left only the receipt, or whose file is damaged."""
        tickets = []
        for load, at in dict.fromkeys((one.load, one.task) for one in parts):
            done = load.tickets[at].outcome
            if are_in_doubt or not done.is_stored:
                load.tickets[at] = self.start(replace(load.tasks[at], needs_tokens=True))
                tickets.append((load.tickets[at], done))
        for new, (ticket, old) in zip(
            self.results([one for one, _ in tickets]) if tickets else [], tickets, strict=True
        ):
            if new.parts != old.parts:
                raise ShardmillError(
                    f"{ticket.task} gave other tokens when it was read again. A python filter must give the same "
                    "answer each time. Correct it, and run the job again."
                )

    def release(self, load: PoolWork, claims: int) -> None:
        load.claims -= claims
        if not load.claims:
            while load.numbers:
                del self.parts[load.numbers.pop()]
            if load.forget:
                load.forget()
                self.store.discard(part.name for ticket in load.tickets for part in ticket.outcome.parts)


class Feed:
    """The `Supply` of a lane."""

    def __init__(self, stock: Stock, catalog: Catalog, like: EncodeTask, account: Account) -> None:
        """Its tasks are `like` that one."""
        self._stock, self.catalog, self._like, self._account = stock, catalog, like, account
        self.with_held_out: Callable[[tuple[Unit, ...]], bool] = lambda units: False
        self.known: dict[tuple[int, ...], int] | None = None  # in an append: the documents of units that were read
        self.earlier_counts: list[int] = []  # and how often any of its documents was used
        self.is_kept = False  # whether a later epoch is likely
        self.check: Callable[[Feed], None] = lambda feed: None  # is called after the first pool, and after the last
        self._coming: Iterator[Pool] = iter(())
        self._pools: list[Pool | None] = []
        self._reach = [0.0]  # the size of the pools before each
        self._loads: dict[tuple[int, int], PoolWork] = {}  # by their tasks' `most_uses`, and their pool's number
        self._early: dict[tuple[int, ...], Ticket] = {}
        self._epoch = self._next = self._counted = self._unstarted = 0  # the last three are pools' numbers
        self._size = self._tokens = self._bytes = self._waiting = 0.0  # of those counted; the last are not yet opened
        self._expected = (0.0, 0.0, 0.0, 0.0)
        self.tally, self.notes, self.long, self.documents = Tally(), Counter[str](), list[int](), 0

    def cap(self) -> None:
        """Encodes a source with `max_documents`, which shows where it ends."""

        def task_for(unit: Unit) -> Any:
            return self._task((unit,), Pool([], 0))

        def run_wave(tasks: list[EncodeTask]) -> list[Any]:
            tickets = [self._stock.start(task) for task in self._numbered(tasks)]
            self._early |= {unit_name(one.task.unit): one for one in tickets}
            return list(map(self._stock.dispatcher.wait_for, tickets))

        if self.catalog.needs_capping:
            run_waves_together({0: self.catalog.everything(task_for)}, run_wave)

    def use(self, pools: Iterator[Pool]) -> None:
        self._coming = pools

    def _task(self, units: tuple[Unit, ...], pool: Pool) -> EncodeTask:
        most_uses = max((count for count in self.earlier_counts if count <= self._epoch), default=0)
        both = not (most_uses or pool.bands.start) and self.with_held_out(units)
        may_pass_over = self.known and not self.catalog.source.max_documents  # whose end is found by counting
        known = tuple((self.known or {}).get(unit_name(unit), -1) for unit in units) if may_pass_over else ()
        return replace(self._like, units=units, bands=pool.bands, also_held_out=both, most_uses=most_uses, known=known)

    def _numbered(self, tasks: list[EncodeTask]) -> list[EncodeTask]:
        """An append knows documents by their rows."""
        if self.known is None:
            return tasks
        units = iter(self.catalog.numbering.number([unit for task in tasks for unit in task.units]))
        return [replace(task, units=tuple(next(units) for _ in task.units)) for task in tasks]

    def _has_pool(self, number: int) -> bool:
        while len(self._pools) <= number and (pool := next(self._coming, None)):
            self._pools.append(pool)
            self._reach.append(self._reach[-1] + pool.size)
        return number < len(self._pools)

    def _name(self, number: int) -> tuple[int, int]:
        return sum(count <= self._epoch for count in self.earlier_counts), number

    def _load(self, number: int) -> PoolWork:
        if (name := self._name(number)) not in self._loads:
            pool = self._pools[number]
            assert pool is not None
            self._loads[name] = PoolWork(self._numbered([self._task(units, pool) for units in pool.tasks]))
            self._pools[number] = pool if self.catalog.source.max_epochs > 1 else None
        return self._loads[name]

    def _start(self, load: PoolWork, count: int) -> None:
        for task in load.tasks[len(load.tickets) :][:count]:
            early = self._early.pop(unit_name(task.unit), None) if self._early and not self._epoch else None
            load.tickets.append(early or self._stock.start(task))

    def _count_next(self) -> None:
        """The order of these calls depends on the data alone, so the guesses and the accounts do too."""
        self._start(load := self._load(number := self._counted), len(load.tasks))
        results, is_first = self._stock.results(load.tickets), not self._tokens
        for task, done in zip(load.tasks, results, strict=True):
            for unit, lines in zip(task.units, done.lines, strict=True):
                self.catalog.numbering.learn(unit, lines)
            self.notes.update(done.notes)
            self.long += done.long
            self.documents += sum(part.documents for part in done.parts)
        self._account.add([done.reads for done in results])
        self.tally = Tally.sum([self.tally, *(one.tally for one in results if not load.tasks[0].bands.start)])
        tokens, self._counted = _tokens(results), number + 1
        if tokens or self.known is None:  # a pool that earlier runs used up says nothing of the others
            self._size += self._reach[number + 1] - self._reach[number]
        self._tokens, self._waiting = self._tokens + tokens, self._waiting + tokens
        self._bytes += sum(done.text_bytes for done in results)
        if is_first or self.is_all_read:
            self.check(self)

    @property
    def is_all_read(self) -> bool:
        return not self._has_pool(self._counted)

    def request(self) -> None:
        if not self._counted and self._has_pool(0):
            self._start(load := self._load(0), len(load.tasks))

    def probe(self) -> None:
        while not self._tokens and not self._epoch and self._has_pool(self._counted):
            self._count_next()

    @property
    def _size_left(self) -> float:
        if self.is_all_read:
            return 0
        return max(self.catalog.estimated_bytes, self._reach[-1]) - self._reach[self._counted]

    @property
    def is_spent(self) -> bool:
        return not self._has_pool(self._next)

    def guess(self) -> float:
        self.probe()
        return max(not self.is_spent, self._waiting + self._size_left * self._tokens / max(1, self._size))

    def guess_bytes(self) -> float:
        self.probe()
        return self._bytes * (1 + self._size_left / max(1, self._size))

    def start_again(self, epoch: int) -> None:
        self._epoch, self._next = epoch, 0

    def open(self) -> Slices:
        if not self._epoch and self._next == self._counted:
            self._count_next()
        self._start(load := self._load(self._next), len(load.tasks))
        stock, results, found, name = self._stock, self._stock.results(load.tickets), [], self._name(self._next)
        self._next, self._waiting = self._next + 1, self._waiting - _tokens(results) * (not self._epoch)
        units = iter(self.catalog.numbering.number([unit for task in load.tasks for unit in task.units]))
        for at, (task, done) in enumerate(zip(load.tasks, results, strict=True)):
            firsts = tuple(next(units).addresses[0] for _ in task.units)
            slices = done.slices.copy() if done.step == stock.step else slices_of(done.parts, stock.store, stock.step)
            slices["part"] += stock.count
            found.append(slices)
            for number, part in enumerate(done.parts):
                digest = xxh3_64_digest(np.array([task.source, *firsts], np.int64).tobytes(), part.digest)
                place = self._epoch, firsts[0], task.unit.window_start, number, task.bands.start
                stock.parts[stock.count] = OpenPart(
                    part, Origin(part.name, task.source, firsts), digest, place, load, at
                )
                load.numbers.append(stock.count)
                stock.count += 1
        slices = joined(found)
        load.forget = None if self.is_kept or self._epoch else lambda: self._loads.pop(name, None)
        stock.release(load, -int(slices["documents"].sum(dtype=np.int64)))
        return slices[np.argsort(slices["band"], kind="stable")]

    def lengths(self, one: Slices) -> Numbers:
        ((number, first, documents, *_),) = one.tolist()
        return self._stock.store.lengths(self._stock.parts[number].part)[first : first + documents].astype(np.int64)

    def place(self, part: int) -> tuple[int, ...]:
        return self._stock.parts[part].place

    def expect(self, tokens: float, share_done: float, share_per_token: float) -> None:
        rate = max(self._tokens, 1) / max(1, self._size)
        self._expected = self._reach[self._next], tokens / rate, share_done, share_per_token * rate

    def due(self) -> float:
        """How far through the phase the next task that is not yet started will be needed, if it will."""
        self._unstarted = max(self._unstarted, self._counted)
        start, size, share_done, share_per_byte = self._expected
        if (
            self._epoch
            or (ahead := self._reach[self._unstarted] - start) >= size
            or not self._has_pool(self._unstarted)
        ):
            return math.inf
        return share_done + ahead * share_per_byte

    def start_next(self) -> bool:
        started = len((load := self._load(self._unstarted)).tickets)
        self._start(load, 1)
        self._unstarted += len(load.tickets) == len(load.tasks)
        return len(load.tickets) > started


def look_ahead(feeds: Sequence[Feed]) -> None:
    """Starts the task that will be needed first, if any is likely to be."""
    while (feed := min(feeds, key=Feed.due)).due() < math.inf and not feed.start_next():
        pass


def _tokens(results: list[Done]) -> int:
    return sum(int(done.slices["tokens"].sum(dtype=np.int64)) for done in results)
