"""One run, from text to shards: the first run of a job, or an append."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from shardmill.curation.ranks import find_cutoffs
from shardmill.curation.tags import NO_TAGS
from shardmill.engines import Load
from shardmill.engines.base import cores, memory
from shardmill.engines.dispatcher import Dispatcher
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.job import source_checks, trainers
from shardmill.job.feeds import Earlier, Feed, Stock, look_ahead
from shardmill.job.mill import Mill, Place
from shardmill.job.recipes import joined_catalog, tagger_of, with_its_end
from shardmill.job.setting import Job
from shardmill.job.supplies import Dealer
from shardmill.job.taps import Tap, as_last_found
from shardmill.mixture.blend import ALL, DOUBT, Blend, NoDocuments
from shardmill.mixture.lanes import Lane, Order
from shardmill.mixture.sharding import DEFAULT_SHARD_TOKENS, auto_shard_tokens, check_shard_count, whole_rows
from shardmill.mixture.slices import SLICES_PER_SHARD
from shardmill.mixture.targets import Mixture, Phase, divided, known_tokens, most_needed
from shardmill.output.folder import STAGED
from shardmill.output.index import Paths
from shardmill.output.journal import Journal
from shardmill.output.manifest import PhaseSummary, Run, Shard
from shardmill.output.trainers import least_auto_shard_tokens
from shardmill.parts import pools
from shardmill.parts.accounts import Account
from shardmill.parts.encoding import LEFT_OUT, UnitEncoder
from shardmill.parts.store import Store
from shardmill.parts.tasks import REST, EncodeTask, PartMaker
from shardmill.parts.usage import Usage, count_uses
from shardmill.shards.tasks import Workshop
from shardmill.shards.writing import ShardWriter
from shardmill.sources.catalog import Catalog
from shardmill.sources.units import UNIT_BYTES

HELD_BYTES, HELD_BYTES_PER_CORE = 2 << 30, 128 << 20  # of parts, in the memory of a process that does all the work
WORKER_BYTES = 600 << 20  # without a shard's tokens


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
    cutoffs: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # by source


class Tools(NamedTuple):
    encoder: UnitEncoder
    writer: ShardWriter
    paths: Paths
    key: str  # of what decides a shard's files, besides its documents


def _documents(shards: Sequence[Shard], source: str) -> int:
    return sum(shard.sources[source].documents for shard in shards if source in shard.sources)


class Flow:
    """Does the last of `runs`, and adds it to `progress`."""

    def __init__(
        self, job: Job, tools: Tools, catalogs: Sequence[Catalog], runs: Sequence[Run], progress: Progress
    ) -> None:
        self.job, self.tools, self.runs, self.progress, self.output = job, tools, runs, progress, job.config.output
        self.phases = [
            Phase(None, Mixture(one.tokens, one.weights), {(at, group): weight for at, group, weight in one.groups})
            for one in runs[-1].phases
        ]
        self._earlier, self._first_phase = list(progress.shards), len(progress.phases)
        self._held_out_earlier = [shard for shard in self._earlier if shard.split == "val" and job.holdout]
        self.taps = [self._tap(at, one) for at, one in enumerate(catalogs[: len(runs[-1].sources)])]
        self._seed = job.config.seed if self.output.shuffle else None
        self._takes_all = len(self.phases) == 1 and self.phases[0].mixture.takes_all
        self._takes_all &= not any(tap.has_temperature for tap in self.taps)
        self._is_in_order = self._takes_all and not self.output.shuffle
        progress.accounts += [Account() for _ in self.taps[len(progress.accounts) :]]

    def _tap(self, number: int, catalog: Catalog) -> Tap:
        need = most_needed([phase.mixture for phase in self.phases], number)
        named = frozenset(group for one in self.phases for at, group in one.groups if at == number and group)
        name = catalog.source.name
        is_new = bool(self.job.holdout) and not _documents(self._held_out_earlier, name)
        earlier_groups = {group for one in self._earlier if name in one.sources for group in one.sources[name].groups}
        return Tap(number, as_last_found(catalog, number, self.runs), need, named, earlier_groups, is_new)

    def _prepare(self, tap: Tap) -> None:
        """Joins it, and finds its ranks."""
        source, progress = tap.catalog.source, self.progress
        if tap.need == 0 and not tap.is_new_to_validation:
            return
        tap.tagger = tagger_of(source)
        tap.tagger = replace(tap.tagger, mask=tap.catalog.input.view.masker) if tap.tagger != NO_TAGS else NO_TAGS
        if source.join:
            spec, account = self.tools.encoder.chat.controls.spec, progress.accounts[tap.number]
            firsts = {one.sources[tap.number].files: one for one in self.runs[::-1] if tap.number < len(one.sources)}
            barred = {files: self.job.barred(run.takedowns) for files, run in sorted(firsts.items()) if files}
            tap.catalog = joined_catalog(tap.catalog, barred, spec, self.job.work, tap.number, account)
        if source.rank_by and tap.name not in progress.cutoffs:
            progress.cutoffs[tap.name] = find_cutoffs(with_its_end(tap.catalog), tap.tagger)
        tap.tagger = replace(
            tap.tagger, cutoffs=progress.cutoffs.get(tap.name, {}), barred=self.job.barred(self.runs[-1].takedowns)
        )

    def _usage(self) -> Usage | None:
        if not self._earlier:
            return None
        job, paths = self.job, {tap.name: self.tools.paths[tap.name] for tap in self.taps}
        usage, uses = count_uses(job.runner, job.out, self._earlier, paths, bool(job.holdout), job.work.receipts)
        for tap, use in zip(self.taps, uses, strict=True):
            tap.use = use
        return usage

    @contextmanager
    def _stock(self, journal: Journal) -> Iterator[Stock]:
        job, (encoder, writer, _, _), catalogs = self.job, self.tools, [tap.catalog for tap in self.taps]
        room = min(HELD_BYTES + HELD_BYTES_PER_CORE * cores(), memory() // 4) if job.runner.engine.shares_memory else 0
        store = Store(job.work.waiting, job.work.receipts, encoder.dtype, room)
        maker = PartMaker(encoder, store, {tap.name: tap.tagger for tap in self.taps}, self._usage())
        writer = replace(writer, out=journal.target)
        workshop = Workshop(maker, writer, journal, self._seed, self.runs[-1].has_masks)
        shard_bytes = (self.output.shard_tokens or DEFAULT_SHARD_TOKENS) * encoder.dtype.itemsize
        remote = writer.out.remote or store.receipts.remote or any(one.remote for one in catalogs)
        load = Load(remote, memory=WORKER_BYTES + shard_bytes, waits_for_disk=True)
        count = 8 + sum(len(one.wholes) + 8 * sum(whole.size for whole in one.wholes) // UNIT_BYTES for one in catalogs)
        try:
            with job.runner.meter("encode") as meter, Dispatcher.of(job.runner, workshop, count, load) as dispatcher:
                yield Stock(dispatcher, store, meter)
        except ShardmillError:
            with suppress(ShardmillError):
                store.keep_all()
            raise

    def _open(self, stock: Stock, tap: Tap) -> None:
        """Gives it its feeds."""
        catalog, account, holdout = tap.catalog, self.progress.accounts[tap.number], self.job.config.holdout
        source, earlier, lanes = catalog.source, None, None if tap.has_temperature else tap.named
        if self._earlier:
            may_pass_over = not (source.max_documents or source.repeat or source.join)
            earlier = Earlier(account.documents_by_unit(LEFT_OUT) if may_pass_over else {}, tap.use.counts)
        like = EncodeTask(tap.number, (), self._is_in_order, also_held_out=tap.is_new_to_validation, lanes=lanes)
        tap.feed = Feed(stock, catalog, like, account, partial(tap.check, self.output, self._is_in_order), earlier)
        if tap.need != 0 or tap.is_new_to_validation:
            tap.feed.cap()
        tap.feed.use(self._pools(tap))
        if holdout and tap.is_new_to_validation:
            tap.validation = Feed(stock, catalog, like.held_out(), account)
            tap.validation.use(iter(own := pools.validation_pools(catalog, holdout.share, holdout.max_tokens)))
            tap.feed.held_out_tasks = {tuple(unit.place for unit in task) for pool in own for task in pool.tasks}

    def _pools(self, tap: Tap) -> Iterator[pools.Pool]:
        catalog, source = tap.catalog, tap.catalog.source
        if self._is_in_order:
            yield from pools.pools_in_order(catalog)
        elif self._takes_all:
            yield from pools.in_seeded_order(pools.spread_pools(catalog, may_use_windows=False), self.job.config.seed)
        else:
            found = pools.spread_pools(catalog, not tap.has_temperature, units_apart=self._seed is None)
            is_plain = not (self._earlier or source.max_documents or source.repeat or source.group_by)
            is_plain &= not catalog.input.extractor  # which costs far more than the encoding that a small start spares
            yield from pools.with_small_start(found, tap.need) if tap.need and is_plain else found

    def _probe(self) -> None:
        """Encodes each source's first pool, or all of it if its groups' sizes decide their weights."""
        needed, known = [tap for tap in self.taps if tap.need != 0], known_tokens(self.phases)
        for at, tap in enumerate(needed):
            tap.feed.request()
            if self._takes_all or tap.has_temperature:
                tap.feed.expect(REST, 0, 0 if at and self._is_in_order else math.inf)
            else:
                tap.feed.expect(REST, 0, (tap.need or 0) / len(needed))
        for tap in needed:
            tap.feed.probe(reads_all=tap.has_temperature)
            is_divided, guess = tap.named or tap.has_temperature, tap.feed.found.tokens * (1 + tap.feed.growth)
            may_repeat = tap.catalog.source.max_epochs > 1 and known > 0
            tap.feed.is_kept = may_repeat and bool(is_divided or DOUBT * (tap.need or known) > guess)

    def _lanes(self) -> list[Mixture]:
        """Gives each source its lanes, and returns each phase's mixture of those."""
        groups = []
        for tap in self.taps:
            found = {*tap.feed.found.by_lane, *tap.use.groups} if tap.has_temperature else ()
            groups.append(sorted({REST, *tap.named, *found}))
        every = [(at, group) for at, own in enumerate(groups) for group in own]
        temperatures, numbers = [tap.catalog.source.temperature for tap in self.taps], itertools.count()
        is_divided = len(every) > len(self.taps)
        mixtures = [divided(one, every, temperatures) if is_divided else one.mixture for one in self.phases]
        for tap, own in zip(self.taps, groups, strict=True):
            places, source = {group: next(numbers) for group in own}, tap.catalog.source
            needs = {group: most_needed(mixtures, at) if len(own) > 1 else None for group, at in places.items()}
            for group, supply in Dealer(tap.feed, needs, len(mixtures)).supplies.items():
                used, name = tap.used(group, own), f"{tap.name}/{group}" if group else tap.name
                order = Order(self._seed, 0, self._is_in_order, bool(source.repeat))
                supply.used = used.distinct_tokens if len(own) > 1 else 0
                tap.lanes.append(Lane(places[group], name, supply, order, source.max_epochs, used))
        return mixtures

    def _size_shards(self, lanes: Sequence[Lane], mixtures: Sequence[Mixture]) -> int:
        """Returns a guess at the run's tokens."""
        progress, output, known = self.progress, self.output, [one.tokens or 0 for one in mixtures]
        tokens = sum(known) if all(known) else sum(Blend(lanes, mixtures[0]).wanted())
        size = output.shard_tokens or auto_shard_tokens(tokens, least_auto_shard_tokens(output.trainer))
        progress.shard_tokens = progress.shard_tokens or whole_rows(size, output.pack)
        for lane in lanes:
            lane.order = lane.order._replace(shard_tokens=progress.shard_tokens)
        surely = tokens if all(known) else int(tokens / DOUBT)
        check_shard_count(surely, progress.shard_tokens, len(progress.shards))
        trainers.check_most_shards(output, surely // progress.shard_tokens - output.validation_shards)
        return tokens if all(known) else tokens + sum(known[1:])

    def _place(self, number: int | None) -> Place:
        """Of a phase, or of what is held out."""
        naming = self.tools.writer.naming
        folder = number if number and self.job.edition > 1 else 0
        name = None if number is None else self.job.phases[number].name
        return Place(name, {split: naming.stem(split, folder) for split in ("train", "val")})

    def _phases(self, mill: Mill, lanes: Sequence[Lane], mixtures: Sequence[Mixture]) -> None:
        progress, feeds = self.progress, [tap.feed for tap in self.taps]
        may_repeat = any(one.tokens for one in mixtures) and any(lane.max_epochs > 1 for lane in lanes)
        for number, mixture in enumerate(mixtures, self._first_phase):
            validation = 0 if self.job.holdout or mill.next_shard else self.output.validation_shards
            blend, first = Blend(lanes, mixture, validation * progress.shard_tokens), mill.next_shard
            before = [lane.documents for lane in lanes]
            try:
                tokens = mill.phase(blend, place := self._place(number), validation, may_repeat)
            except NoDocuments as error:
                supply: Any = None if error.source == ALL else lanes[error.source].supply
                raise source_checks.no_documents(feeds, supply, any(before) or bool(self._earlier)) from None
            source_checks.warn_of_absent_lanes(
                blend, [one.documents - old for one, old in zip(lanes, before, strict=True)]
            )
            if not (mixture.weights or first):
                source_checks.warn_of_empty_sources(feeds)
            left = iter(blend.targets)
            targets = {tap.name: own for tap in self.taps if (own := sum(itertools.islice(left, len(tap.lanes))))}
            progress.phases.append(PhaseSummary(place.phase or "", tokens, first, mill.next_shard - first, targets))
            progress.targets.update(targets)

    def _held_out(self, mill: Mill) -> None:
        """Each group has a lane, and so its own `max_tokens`."""
        holdout, order = self.job.config.holdout, Order(self._seed, self.progress.shard_tokens)
        feeds = [(tap, tap.validation) for tap in self.taps if tap.validation]
        numbers, lanes = itertools.count(-1, -1), list[list[Lane]]()
        for tap, feed in feeds:
            if tap.catalog.source.group_by:
                feed.expect(REST, 0, math.inf)
                feed.probe(reads_all=True)
            supplies = Dealer(feed, dict.fromkeys(sorted({REST, *feed.found.by_lane}))).supplies
            lanes.append([Lane(next(numbers), tap.name, one, order) for one in supplies.values()])
        if holdout and lanes:
            blend = Blend(list(itertools.chain(*lanes)), Mixture(None, None), most_of_each=holdout.max_tokens)
            mill.held_out(blend, self._place(None))
        for (tap, _), own in zip(feeds, lanes, strict=True):
            tap.validated = sum(lane.documents for lane in own)
            self.progress.targets[tap.name] += sum(lane.tokens for lane in own)
        source_checks.warn_of_no_validation([tap.name for tap, _ in feeds if not tap.validated])

    def _step(self) -> int:
        """Of slices. It is 0 until the shards' size is known, and where whole parts are put in order."""
        if self._seed is None and not self._is_in_order:
            return 0
        return -(-(self.progress.shard_tokens or self.output.shard_tokens or 0) // SLICES_PER_SHARD)

    def make(
        self, journal: Journal, kept: Mapping[str, list[Shard]], only: Collection[int] | None = None
    ) -> dict[int, Shard]:
        """Returns the shards that it wrote or kept. Unless `only` some are wanted, they join the progress."""
        progress = self.progress
        for tap in self.taps:
            self._prepare(tap)
        with self._stock(journal) as stock:
            stock.step = self._step()
            for tap in self.taps:
                self._open(stock, tap)
            feeds = [feed for tap in self.taps for feed in (tap.feed, tap.validation) if feed]
            stock.dispatcher.look_ahead = partial(look_ahead, feeds)
            self._probe()
            mixtures, lanes = self._lanes(), [lane for tap in self.taps for lane in tap.lanes]
            stock.meter.total = self._size_shards(lanes, mixtures)
            stock.step = self._step()
            key = fingerprint(self.tools.key, self._seed, self.runs[-1].has_masks, journal.is_staged and STAGED)
            mill = Mill(stock, self.output, progress.shard_tokens, len(self._earlier), key, kept, only)
            self._phases(mill, lanes, mixtures)
            for tap in self.taps:
                tap.feed.expect_nothing()
            self._held_out(mill)
            mill.finish()
            stock.meter.note = (
                f"{stock.units[False]:,} units encoded, {stock.units[True]:,} reused; {mill.written:,} shards written"
            )
            if len(mill.shards) > mill.written:
                stock.meter.note += f", {len(mill.shards) - mill.written:,} kept"
        for tap in self.taps:
            source_checks.check_at_the_end(tap.feed, tap.validation, self.output, is_new=not self._earlier)
            if tap.need != 0:
                source_checks.check_groups(tap.feed, tap.named, tap.earlier_groups)
        progress.dropped_tokens += mill.dropped_tokens
        if only is None:
            progress.shards += (new := [mill.shards[at] for at in range(len(self._earlier), mill.next_shard)])
            progress.drawn = [self._drawn(tap, new) for tap in self.taps]
        return mill.shards

    def _drawn(self, tap: Tap, new: list[Shard]) -> Drawn:
        """What an earlier run dropped is not in the index, and so counts as unused."""
        distinct, validated_before = tap.use.documents, _documents(self._held_out_earlier, tap.name)
        given, first_uses = sum(lane.documents for lane in tap.lanes), sum(lane.first_uses for lane in tap.lanes)
        repeats = _documents(self._earlier, tap.name) - validated_before - distinct + given - first_uses
        dropped = given + tap.validated - _documents(new, tap.name) if self.output.drop_last else 0
        return Drawn(distinct + first_uses, repeats, validated_before + tap.validated, dropped)
