"""A feed has a source's pools encoded ahead of time, and lets them go once they are written."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from shardmill.curation.tags import MAX_GROUPS, too_many_groups
from shardmill.engines.dispatcher import Dispatcher, Ticket
from shardmill.engines.runner import run_waves_together
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.mixture.slices import BAND_MASK, GROUP_SHIFT, IS_COPY, Slices, by_band, joined
from shardmill.parts.accounts import Account, unit_name
from shardmill.parts.pools import Pool
from shardmill.parts.store import Part, Store
from shardmill.parts.tasks import REST, Done, EncodeTask, slices_of
from shardmill.progress import Meter
from shardmill.shards.tasks import Origin
from shardmill.sources.catalog import Catalog
from shardmill.sources.units import Place, Tally, Unit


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


@dataclass
class Found:
    """What the pools that are counted hold."""

    size: float = 0
    units: int = 0
    tokens: int = 0
    by_lane: Counter[str] = field(default_factory=Counter)  # those tokens
    text_bytes: int = 0
    documents: int = 0
    tally: Tally = field(default_factory=Tally)
    notes: Counter[str] = field(default_factory=Counter)
    long: list[int] = field(default_factory=list)
    groups: set[str] = field(default_factory=set)

    def add(self, results: Sequence[Done], is_read_again: bool) -> None:
        for done in results:
            tokens = np.bincount(done.slices["tag"] >> GROUP_SHIFT, done.slices["tokens"]).astype(np.int64).tolist()
            self.by_lane.update(dict(zip(done.lanes, tokens, strict=False)))
            self.tokens += sum(tokens)
            self.text_bytes += done.text_bytes
            self.documents += sum(part.documents for part in done.parts)
            self.notes.update(done.notes)
            self.long += done.long
            self.groups.update(done.groups)
        if not is_read_again:
            self.tally = Tally.sum([self.tally, *(done.tally for done in results)])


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


class Need(NamedTuple):
    """What a lane is likely to open in this phase."""

    start: float = 0  # as pools' sizes count
    size: float = 0
    share_done: float = 0  # of the phase, at that start
    share_per_byte: float = 0


class Earlier(NamedTuple):
    """What an append knows of a source."""

    documents: dict[tuple[int, ...], int]  # of units that were read
    counts: list[int]  # how often any of its documents was used


class Feed:
    def __init__(
        self,
        stock: Stock,
        catalog: Catalog,
        like: EncodeTask,
        account: Account,
        check: Callable[["Feed"], None] = lambda feed: None,
        earlier: Earlier | None = None,
    ) -> None:
        """Its tasks are `like` that one. `check` is called after the first pool, and after the last."""
        self.stock, self.catalog, self._like, self._account = stock, catalog, like, account
        self._check, self._earlier = check, earlier
        self.held_out_tasks: set[tuple[Place, ...]] | None = None  # if not all that are `also_held_out` in `like`
        self.is_kept = False  # whether a later epoch is likely
        self._coming: Iterator[Pool] = iter(())
        self._pools: list[Pool | None] = []
        self._reach = [0.0]  # the size of the pools before each
        self._loads: dict[tuple[int, int], PoolWork] = {}  # by their tasks' `most_uses`, and their pool's number
        self._early: dict[tuple[int, ...], Ticket] = {}
        self._counted = self._unstarted = 0  # pools
        self._needs: dict[str, Need] = {}
        self.found = Found()

    def cap(self) -> None:
        """Encodes a source with `max_documents`, which shows where it ends."""

        def task_for(unit: Unit) -> Any:
            return self._task((unit,), Pool([], 0), 0)

        def run_wave(tasks: list[EncodeTask]) -> list[Any]:
            tickets = [self.stock.start(task) for task in self._numbered(tasks)]
            self._early |= {unit_name(one.task.unit): one for one in tickets}
            return list(map(self.stock.dispatcher.wait_for, tickets))

        if self.catalog.needs_capping:
            run_waves_together({0: self.catalog.everything(task_for)}, run_wave)

    def use(self, pools: Iterator[Pool]) -> None:
        self._coming = pools

    def _task(self, units: tuple[Unit, ...], pool: Pool, most_uses: int) -> EncodeTask:
        both = self._like.also_held_out and not (most_uses or pool.bands.start)
        both &= self.held_out_tasks is None or tuple(unit.place for unit in units) in self.held_out_tasks
        documents = self._earlier.documents if self._earlier else {}
        known = tuple(documents.get(unit_name(unit), -1) for unit in units) if documents else ()
        return replace(self._like, units=units, bands=pool.bands, also_held_out=both, most_uses=most_uses, known=known)

    def _numbered(self, tasks: list[EncodeTask]) -> list[EncodeTask]:
        """An append knows documents by their rows."""
        if self._earlier is None:
            return tasks
        units = iter(self.catalog.numbering.number([unit for task in tasks for unit in task.units]))
        return [replace(task, units=tuple(next(units) for _ in task.units)) for task in tasks]

    def has_pool(self, number: int) -> bool:
        while len(self._pools) <= number and (pool := next(self._coming, None)):
            self._pools.append(pool)
            self._reach.append(self._reach[-1] + pool.size)
        return number < len(self._pools)

    def _name(self, number: int, epoch: int) -> tuple[int, int]:
        counts = self._earlier.counts if self._earlier else []
        return max((count for count in counts if count <= epoch), default=0), number

    def _load(self, number: int, epoch: int = 0) -> PoolWork:
        if (name := self._name(number, epoch)) not in self._loads:
            pool = self._pools[number]
            assert pool is not None
            self._loads[name] = PoolWork(self._numbered([self._task(units, pool, name[0]) for units in pool.tasks]))
            self._pools[number] = pool if self.catalog.source.max_epochs > 1 else None
        return self._loads[name]

    def _start(self, load: PoolWork, count: int | None = None) -> PoolWork:
        for task in load.tasks[len(load.tickets) :][:count]:
            early = self._early.pop(unit_name(task.unit), None) if self._early and not task.most_uses else None
            load.tickets.append(early or self.stock.start(task))
        return load

    def _count_next(self) -> None:
        """The order of these calls depends on the data alone, so the guesses and the accounts do too."""
        load, before = self._start(self._load(number := self._counted)), self.found.tokens
        results = self.stock.results(load.tickets)
        for task, done in zip(load.tasks, results, strict=True):
            for unit, lines in zip(task.units, done.lines, strict=True):
                self.catalog.numbering.learn(unit, lines)
        self._account.add([done.reads for done in results])
        self.found.add(results, is_read_again=bool(load.tasks[0].bands.start))
        if len(self.found.groups) > MAX_GROUPS:
            raise ShardmillError(too_many_groups(self.catalog.source.name))
        if self.found.tokens > before or not self._earlier:  # a pool that is used up says nothing of the others
            self.found.size += self._reach[number + 1] - self._reach[number]
            self.found.units += sum(len(task.units) for task in load.tasks)
        self._counted += 1
        if not before or self.is_all_read:
            self._check(self)

    @property
    def is_all_read(self) -> bool:
        return not self.has_pool(self._counted)

    def request(self) -> None:
        if not self._counted and self.has_pool(0):
            self._start(self._load(0))

    def probe(self, reads_all: bool = False) -> None:
        while (reads_all or not self.found.tokens) and not self.is_all_read:
            self._count_next()

    @property
    def growth(self) -> float:
        """How much is not yet counted, as a share of what is."""
        self.probe()
        if self.is_all_read:
            return 0
        left = max(self.catalog.estimated_bytes, self._reach[-1]) - self._reach[self._counted]
        return left / max(1, self.found.size)

    def open(self, number: int, epoch: int, lanes: Mapping[str, int]) -> tuple[PoolWork, Slices]:
        """The slices' tags have the numbers of the `lanes`. The caller claims those that it wants."""
        if not epoch and number == self._counted:
            self._count_next()
        stock, load, found = self.stock, self._start(self._load(number, epoch)), []
        units = iter(self.catalog.numbering.number([unit for task in load.tasks for unit in task.units]))
        for at, (task, done) in enumerate(zip(load.tasks, stock.results(load.tickets), strict=True)):
            firsts = tuple(next(units).addresses[0] for _ in task.units)
            slices = done.slices.copy() if done.step == stock.step else slices_of(done.parts, stock.store, stock.step)
            slices["part"] += stock.count
            numbers = np.array([lanes.get(name, lanes[REST]) for name in done.lanes], np.uint32)
            slices["tag"] = numbers[slices["tag"] >> GROUP_SHIFT] << GROUP_SHIFT | slices["tag"] & IS_COPY + BAND_MASK
            found.append(slices)
            for own, part in enumerate(done.parts):
                digest = xxh3_64_digest(np.array([task.source, *firsts], np.int64).tobytes(), part.digest)
                place = epoch, firsts[0], task.unit.file_number, task.unit.window_start, own, task.bands.start
                origin = Origin(part.name, task.source, firsts)
                stock.parts[stock.count] = OpenPart(part, origin, digest, place, load, at)
                load.numbers.append(stock.count)
                stock.count += 1
        load.forget = None if self.is_kept or epoch else partial(self._loads.pop, self._name(number, epoch), None)
        return load, by_band(joined(found))

    def expect(self, lane: str, pool: int, tokens: float, share_done: float = 0, share_per_token: float = 0) -> None:
        """Before any pool is counted, a token is taken for a byte."""
        rate = max(self.found.by_lane[lane], 1) / max(1, self.found.size)
        self._needs[lane] = Need(self._reach[pool], tokens / rate, share_done, share_per_token * rate)

    def expect_nothing(self) -> None:
        self._needs.clear()

    def due(self) -> float:
        """How far through the phase the next task that is not yet started will be needed, if it will."""
        self._unstarted = max(self._unstarted, self._counted)
        reach = self._reach[self._unstarted]
        needs = [one for one in self._needs.values() if reach - one.start < one.size]
        if not (needs and self.has_pool(self._unstarted)):
            return math.inf
        return min(one.share_done + (reach - one.start) * one.share_per_byte for one in needs)

    def start_next(self) -> bool:
        started = len((load := self._load(self._unstarted)).tickets)
        self._start(load, 1)
        self._unstarted += len(load.tickets) == len(load.tasks)
        return len(load.tickets) > started


def look_ahead(feeds: Sequence[Feed]) -> None:
    """Starts the task that will be needed first, if any is likely to be."""
    while (feed := min(feeds, key=Feed.due)).due() < math.inf and not feed.start_next():
        pass
