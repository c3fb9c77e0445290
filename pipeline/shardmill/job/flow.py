"""One run, from text to shards: the first run of a job, or an append."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from shardmill.engines import InlineEngine, Load
from shardmill.engines.base import cores, memory
from shardmill.engines.dispatcher import Dispatcher
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.job import source_checks, trainers
from shardmill.job.feeds import Feed, Stock, look_ahead
from shardmill.job.mill import Mill, Place
from shardmill.job.setting import Job
from shardmill.mixture.blend import DOUBT, Blend, NoDocuments
from shardmill.mixture.lanes import Lane, Order, Used
from shardmill.mixture.sharding import DEFAULT_SHARD_TOKENS, auto_shard_tokens, check_shard_count, whole_rows
from shardmill.mixture.slices import SLICES_PER_SHARD
from shardmill.mixture.targets import Mixture, most_needed
from shardmill.output.folder import STAGED
from shardmill.output.index import Paths
from shardmill.output.journal import Journal
from shardmill.output.manifest import PhaseSummary, Run, Shard
from shardmill.output.trainers import least_auto_shard_tokens
from shardmill.parts import pools
from shardmill.parts.accounts import Account
from shardmill.parts.encoding import LEFT_OUT, UnitEncoder
from shardmill.parts.store import Store
from shardmill.parts.tasks import EncodeTask, PartMaker
from shardmill.parts.usage import SourceUse, count_uses
from shardmill.shards.tasks import Workshop
from shardmill.shards.writing import ShardWriter
from shardmill.sources.catalog import Catalog
from shardmill.sources.units import UNIT_BYTES

HELD_BYTES, HELD_BYTES_PER_CORE = 2 << 30, 128 << 20  # of parts, in the memory of a process that does all the work
WORKER_BYTES = 600 << 20  # without a shard's tokens
UNUSED = SourceUse(0, 0, 0, [])


class Drawn(NamedTuple):
    """A source's documents, over all runs."""

    first_uses: int
    repeats: int
    validated: int  # of those that are held out
    dropped_last: int


@dataclass
class Progress:
    """What the runs so far have made."""

    shard_tokens: int = 0
    shards: list[Shard] = field(default_factory=list)
    phases: list[PhaseSummary] = field(default_factory=list)
    targets: Counter[str] = field(default_factory=Counter)
    dropped_tokens: int = 0
    accounts: list[Account] = field(default_factory=list)  # by source
    drawn: list[Drawn] = field(default_factory=list)


class Tools(NamedTuple):
    encoder: UnitEncoder
    writer: ShardWriter
    paths: Paths
    key: str  # of what decides a shard's files, besides its documents


def _documents(shards: Sequence[Shard], source: str) -> int:
    return sum(shard.sources[source].documents for shard in shards if source in shard.sources)


def _catalog_for(catalog: Catalog, source: int, runs: Sequence[Run]) -> Catalog:
    """As the last of the runs found it."""
    then, whole = runs[-1].sources[source], catalog.input
    settings = whole.source.model_copy(update={"max_epochs": then.max_epochs, "max_documents": then.max_documents})
    counts = sorted({0, *(run.sources[source].files for run in runs if source < len(run.sources))})
    return catalog.with_input(replace(whole, source=settings, files=whole.files[: then.files])).between(*counts)


class Flow:
    """Does the last of `runs`, and adds it to `progress`."""

    def __init__(
        self, job: Job, tools: Tools, catalogs: Sequence[Catalog], runs: Sequence[Run], progress: Progress
    ) -> None:
        self.job, self.tools, self.run, self.progress, self.output = job, tools, runs[-1], progress, job.config.output
        self.catalogs = [_catalog_for(one, at, runs) for at, one in enumerate(catalogs[: len(self.run.sources)])]
        self.names = [one.source.name for one in self.catalogs]
        self.mixtures = [Mixture(phase.tokens, phase.weights) for phase in self.run.phases]
        self._first_phase = len(progress.phases)
        self._seed = job.config.seed if self.output.shuffle else None
        self._takes_all = len(self.mixtures) == 1 and self.mixtures[0].takes_all
        self._is_in_order = self._takes_all and not self.output.shuffle
        self._needs = [most_needed(self.mixtures, at) for at in range(len(self.catalogs))]
        self._uses = [UNUSED] * len(self.catalogs)
        progress.accounts += [Account() for _ in self.catalogs[len(progress.accounts) :]]

    @contextmanager
    def _stock(self, journal: Journal) -> Iterator[Stock]:
        job, usage, (encoder, writer, paths, _) = self.job, None, self.tools
        if self.progress.shards:
            paths = {name: paths[name] for name in self.names}
            usage, self._uses = count_uses(
                job.runner, job.out, self.progress.shards, paths, bool(job.holdout), job.work.receipts
            )
        shares_memory = isinstance(job.runner.engine, InlineEngine)
        room = min(HELD_BYTES + HELD_BYTES_PER_CORE * cores(), memory() // 4) if shares_memory else 0
        store = Store(job.work.waiting, job.work.receipts, encoder.dtype, room)
        writer = replace(writer, out=journal.target)
        workshop = Workshop(PartMaker(encoder, store, usage), writer, journal, self._seed, self.run.has_masks)
        shard_bytes = (self.output.shard_tokens or DEFAULT_SHARD_TOKENS) * encoder.dtype.itemsize
        remote = writer.out.remote or store.receipts.remote or any(one.remote for one in self.catalogs)
        load = Load(remote, memory=WORKER_BYTES + shard_bytes, waits_for_disk=True)
        count = 8 + sum(
            len(one.wholes) + 8 * sum(whole.size for whole in one.wholes) // UNIT_BYTES for one in self.catalogs
        )
        try:
            with job.runner.meter("encode") as meter, Dispatcher.of(job.runner, workshop, count, load) as dispatcher:
                yield Stock(dispatcher, store, meter)
        except ShardmillError:
            with suppress(ShardmillError):
                store.keep_all()
            raise

    def _feeds(self, stock: Stock, source: int, is_new_to_validation: bool) -> tuple[Feed, Feed | None]:
        """For training, and for validation."""
        catalog, account, holdout = self.catalogs[source], self.progress.accounts[source], self.job.config.holdout
        feed = Feed(stock, catalog, EncodeTask(source, (), self._is_in_order), account)
        feed.check = self._check
        if self.progress.shards:
            feed.known, feed.earlier_counts = account.documents_by_unit(LEFT_OUT), self._uses[source].counts
        feed.with_held_out = lambda units: is_new_to_validation
        if self._needs[source] != 0 or is_new_to_validation:
            feed.cap()
        feed.use(self._pools(catalog, self._needs[source]))
        if not (holdout and is_new_to_validation):
            return feed, None
        validation = Feed(stock, catalog, EncodeTask(source, (), is_held_out=True), account)
        validation.use(iter(own := pools.validation_pools(catalog, holdout.share, holdout.max_tokens)))
        tasks = {tuple(unit.place for unit in task) for pool in own for task in pool.tasks}
        feed.with_held_out = lambda units: tuple(unit.place for unit in units) in tasks
        return feed, validation

    def _check(self, feed: Feed) -> None:
        if feed.is_all_read:
            source_checks.check_whole(feed, self.output)
        elif not self._is_in_order:
            source_checks.check_early(feed, self.output)

    def _pools(self, catalog: Catalog, most_needed: int | None) -> Iterator[pools.Pool]:
        if self._is_in_order:
            yield from pools.pools_in_order(catalog)
        elif self._takes_all:
            yield from pools.in_seeded_order(pools.spread_pools(catalog, may_use_windows=False), self.job.config.seed)
        else:
            found = pools.spread_pools(catalog, units_apart=self._seed is None)
            is_small = most_needed and not (self.progress.shards or catalog.source.max_documents)
            yield from pools.with_small_start(found, most_needed or 0) if is_small else found

    def _lanes(self, feeds: Sequence[Feed]) -> list[Lane]:
        order = Order(self._seed, self.progress.shard_tokens, self._is_in_order)
        return [
            Lane(at, name, feed, order, feed.catalog.source.max_epochs, Used(use.tokens, use.distinct_tokens))
            for at, (name, feed, use) in enumerate(zip(self.names, feeds, self._uses, strict=True))
        ]

    def _probe(self, feeds: Sequence[Feed]) -> int:
        """Encodes each source's first pool. Settles the shards' size, and returns a guess at the run's tokens."""
        progress, output, known = self.progress, self.output, [one.tokens or 0 for one in self.mixtures]
        needed = [(feed, need) for feed, need in zip(feeds, self._needs, strict=True) if need != 0]
        for at, (feed, need) in enumerate(needed):
            feed.request()
            if not (at and self._is_in_order):  # until a pool tells more, a token is taken for a byte
                feed.expect(math.inf if self._takes_all else (need or 0) / len(needed), 0, 0)
        for feed, need in needed:
            feed.probe()
            feed.is_kept = (
                feed.catalog.source.max_epochs > 1 and any(known) and DOUBT * (need or sum(known)) > feed.guess()
            )
        tokens = sum(known) if all(known) else sum(Blend(self._lanes(feeds), self.mixtures[0]).wanted())
        size = output.shard_tokens or auto_shard_tokens(tokens, least_auto_shard_tokens(output.trainer))
        progress.shard_tokens = progress.shard_tokens or whole_rows(size, output.pack)
        surely = tokens if all(known) else int(tokens / DOUBT)
        check_shard_count(surely, progress.shard_tokens, len(progress.shards))
        trainers.check_most_shards(output, surely // progress.shard_tokens - output.validation_shards)
        return tokens + sum(known[1:]) * (not all(known))

    def _place(self, number: int | None) -> Place:
        """Of a phase, or of what is held out."""
        naming, folder = self.tools.writer.naming, (number or 0) * (self.job.edition > 1)
        name = None if number is None else self.job.phases[number].name
        return Place(name, {split: naming.stem(split, folder) for split in ("train", "val")})

    def _phases(self, mill: Mill, feeds: Sequence[Feed], lanes: Sequence[Lane]) -> None:
        progress = self.progress
        may_repeat = any(one.tokens for one in self.mixtures) and any(lane.max_epochs > 1 for lane in lanes)
        for number, mixture in enumerate(self.mixtures, self._first_phase):
            validation = 0 if self.job.holdout or mill.next_shard else self.output.validation_shards
            blend, first = Blend(lanes, mixture, validation * progress.shard_tokens), mill.next_shard
            before = [lane.documents for lane in lanes]
            try:
                tokens = mill.phase(blend, place := self._place(number), validation, may_repeat)
            except NoDocuments as error:
                raise source_checks.no_documents(feeds, error.source, any(before) or bool(progress.shards)) from None
            given = [lane.documents - count for lane, count in zip(lanes, before, strict=True)]
            source_checks.warn_of_absent_sources(feeds, blend, given, is_first=not (first or progress.shards))
            targets = {name: one for name, one in zip(self.names, blend.targets, strict=True) if one}
            progress.phases.append(PhaseSummary(place.phase or "", tokens, first, mill.next_shard - first, targets))
            progress.targets.update(targets)

    def _held_out(self, mill: Mill, feeds: Mapping[str, Feed]) -> dict[str, int]:
        """Returns each source's documents."""
        holdout, order = self.job.config.holdout, Order(self._seed, self.progress.shard_tokens)
        lanes = [Lane(-1 - at, name, feed, order) for at, (name, feed) in enumerate(feeds.items())]
        if holdout and lanes:
            mill.held_out(Blend(lanes, Mixture(None, None), most_of_each=holdout.max_tokens), self._place(None))
        self.progress.targets.update({lane.name: lane.tokens for lane in lanes})
        source_checks.warn_of_no_validation([lane.name for lane in lanes if not lane.tokens])
        return {lane.name: lane.documents for lane in lanes}

    def make(
        self, journal: Journal, kept: Mapping[str, list[Shard]], only: Collection[int] | None = None
    ) -> dict[int, Shard]:
        """Returns the shards that it wrote or kept. Unless `only` some are wanted, they join the progress."""
        progress, earlier = self.progress, list(self.progress.shards)
        held_out = [shard for shard in earlier if shard.split == "val" and self.job.holdout]
        with self._stock(journal) as stock:
            stock.step = -(-(progress.shard_tokens or self.output.shard_tokens or 0) // SLICES_PER_SHARD)
            pairs = [
                self._feeds(stock, at, bool(self.job.holdout) and not _documents(held_out, name))
                for at, name in enumerate(self.names)
            ]
            feeds = [one for one, _ in pairs]
            validation = {name: one for name, (_, one) in zip(self.names, pairs, strict=True) if one}
            stock.dispatcher.look_ahead = partial(look_ahead, [*feeds, *validation.values()])
            stock.meter.total = self._probe(feeds)
            is_merged = self._seed is None and not self._is_in_order
            stock.step = 0 if is_merged else -(-progress.shard_tokens // SLICES_PER_SHARD)
            key = fingerprint(self.tools.key, self._seed, self.run.has_masks, journal.is_staged and STAGED)
            mill = Mill(stock, self.output, progress.shard_tokens, len(earlier), key, kept, only)
            self._phases(mill, feeds, lanes := self._lanes(feeds))
            for feed in feeds:
                feed.expect(0, 0, 0)
            validated = self._held_out(mill, validation)
            mill.finish()
            stock.meter.note = (
                f"{stock.units[False]:,} units encoded, {stock.units[True]:,} reused; {mill.written:,} shards written"
            )
            if len(mill.shards) > mill.written:
                stock.meter.note += f", {len(mill.shards) - mill.written:,} kept"
        for at, feed in enumerate(feeds):
            source_checks.check_at_the_end(feed, validation.get(self.names[at]), self.output, is_new=not earlier)
        progress.dropped_tokens += mill.dropped_tokens
        if only is None:
            progress.shards += (new := [mill.shards[number] for number in range(len(earlier), mill.next_shard)])
            progress.drawn = [
                self._drawn(at, lane, validated.get(lane.name, 0), earlier, held_out, new)
                for at, lane in enumerate(lanes)
            ]
        return mill.shards

    def _drawn(
        self, source: int, lane: Lane, validated: int, earlier: list[Shard], held_out: list[Shard], new: list[Shard]
    ) -> Drawn:
        """What an earlier run dropped is not in the index, and so counts as unused."""
        distinct, validated_before = self._uses[source].documents, _documents(held_out, lane.name)
        repeats = _documents(earlier, lane.name) - validated_before - distinct + lane.documents - lane.first_uses
        dropped = (lane.documents + validated - _documents(new, lane.name)) * self.output.drop_last
        return Drawn(distinct + lane.first_uses, repeats, validated_before + validated, dropped)
