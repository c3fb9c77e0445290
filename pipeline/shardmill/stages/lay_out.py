"""Turns the documents drawn for a mixture into a section of the layout."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.log import log
from shardmill.mixture.order import SLICE, SLICES_PER_SHARD, Seed, Share, Slices, order_slices, total
from shardmill.mixture.sharding import auto_shard_tokens, check_shard_count
from shardmill.mixture.targets import Mixture
from shardmill.sources.documents import check_bad_share
from shardmill.sources.units import Tally
from shardmill.stages.catalog import Catalog
from shardmill.stages.draw import Drawer, Pass, Taken
from shardmill.stages.encode import EncodeStage
from shardmill.stages.layout import Account, Layout, Section, Use, fragments
from shardmill.stages.part_maker import NO_TOKENS
from shardmill.stages.parts import TOKEN_END, Part
from shardmill.stages.reads import Read
from shardmill.stages.select import Draw, select
from shardmill.texts import starts_of

if TYPE_CHECKING:
    from shardmill.config.schema import Output


class Parts:
    """The part of each of a layout's uses. Those that are not known to be whole are checked, or made again."""

    def __init__(self, layout: Layout, encode: EncodeStage) -> None:
        self.layout, self.encode = layout, encode
        self.known: dict[int, Part] = {}

    def provide(self, uses: Iterable[int]) -> None:
        if not (needed := sorted(set(uses) - self.known.keys())):
            return
        with self.encode.waves() as run_wave:
            made = run_wave([self.layout.uses[at].task for at in needed])
        for at, part in zip(needed, map(raise_if_error, made), strict=True):
            use = self.layout.uses[at]
            if (part.documents, part.tokens) != (use.documents, use.tokens):
                raise ShardmillError(
                    f"{use.unit} no longer gives the tokens that it gave. Start anew with --overwrite."
                )
            self.known[at] = part

    def forget(self, urls: set[str]) -> None:
        self.known = {at: part for at, part in self.known.items() if part.location.url not in urls}

    def lengths(self, use_starts: NDArray[np.int64], first: int, count: int) -> NDArray[np.int64]:
        found = fragments(use_starts, np.array([first]), np.array([first + count])).tolist()
        self.provide(use for use, _, _ in found)
        return np.concatenate([np.diff(self.known[use].table(at, n)[:, TOKEN_END]) for use, at, n in found])


class SliceTask(NamedTuple):
    part: Part
    before: int  # tokens of its pass
    step: int

    def __str__(self) -> str:
        return self.part.location.url


def find_slice_ends(task: SliceTask) -> NDArray[np.int64]:
    """A slice ends with each document that reaches a multiple of `step`. Gives rows of (documents, tokens) so far."""
    found = [np.zeros((0, 2), np.int64)]
    for first, table in task.part.table_in_steps():
        bounds = table[:, TOKEN_END]
        ends = np.flatnonzero(np.diff((bounds + task.before) // task.step)) + 1
        found.append(np.stack([first + ends, bounds[ends]], axis=1))
    return np.concatenate(found)


def _slices(parts: Sequence[Part], ends: Iterator[NDArray[np.int64]], first: int) -> Slices:
    rows, so_far = [np.zeros((1, 2), np.int64)], np.zeros(2, np.int64)
    for part in parts:
        rows.append(next(ends) + so_far)
        so_far += (part.documents, part.tokens)
    bounds = np.concatenate([*rows, [so_far]])
    bounds = bounds[:-1] if bounds[-1, 0] == bounds[-2, 0] else bounds
    slices = np.empty(len(bounds) - 1, SLICE)
    slices["first"], slices["documents"], slices["tokens"] = first + bounds[:-1, 0], *np.diff(bounds, axis=0).T
    return slices


def count_dropped(section: Section, parts: Parts) -> None:
    """Counts, in the accounts, the documents that begin after the section's last shard."""
    if not section.dropped_tokens:
        return
    layout, use_starts = parts.layout, parts.layout.use_starts()
    crossing = int(np.searchsorted(section.slice_starts, section.tokens, "right")) - 1
    dropped = section.slices[crossing:]
    counts = dropped["documents"].astype(np.int64)
    starts = section.slice_starts[crossing] + starts_of(parts.lengths(use_starts, dropped["first"][0], counts[0]))
    counts[0] = np.count_nonzero(starts[:-1] >= section.tokens)
    for use, count in zip(np.searchsorted(use_starts, dropped["first"], "right") - 1, counts.tolist(), strict=True):
        layout.accounts[layout.uses[use].source].dropped_last += count


class LayoutBuilder:
    def __init__(self, catalogs: Sequence[Catalog], output: "Output", parts: Parts) -> None:
        self.catalogs, self.output, self.parts, self.layout = catalogs, output, parts, parts.layout
        self.runner = parts.encode.runner

    def add(self, mixture: Mixture, seed: Seed) -> None:
        """Encodes what the mixture needs, and adds its section."""
        takes_all = mixture.tokens is None and mixture.weights is None
        with self.parts.encode.waves(self.layout.shard_tokens if takes_all else 0) as run_wave:
            draws = select([Drawer(catalog, {}) for catalog in self.catalogs], mixture, run_wave)
        for source, draw in enumerate(draws):
            self._count_reads(source, draw.passes[0] if draw.passes else Pass())
        with self.runner.meter("layout"):
            section = self._order(draws, seed, self.output.validation_shards, exact=mixture.tokens is not None)
        self.layout.sections.append(section)
        count_dropped(section, self.parts)
        self._warn_of_absent_sources(mixture, section)

    def _count_reads(self, source: int, first_pass: Pass) -> None:
        catalog, account = self.catalogs[source], self.layout.accounts[source]
        tally = Tally.sum(tally for _, tally in first_pass.reads)
        check_bad_share(catalog.source.name, tally, catalog.source.max_bad_share)
        if first_pass.reads and tally.documents_read < (asked := catalog.source.max_documents or 0):
            log.warning(
                f"Source {catalog.source.name} has only {tally.documents_read:,} of the {asked:,} documents asked for."
            )
        self.layout.reads += [Read(source, unit, tally.digest) for unit, tally in first_pass.reads]
        account.tally = Tally.sum([account.tally, tally])
        account.not_needed += tally.documents
        for taken in first_pass.taken:
            _count_first_use(account, taken.part)

    def _add_uses(self, source: int, taken: Sequence[Taken]) -> list[Part]:
        taken = sorted((one for one in taken if one.part.documents), key=lambda one: one.unit.place)
        units = self.catalogs[source].numbering.number([one.unit for one in taken])
        for unit, (_, grid, part) in zip(units, taken, strict=True):
            self.parts.known[len(self.layout.uses)] = part
            self.layout.uses.append(Use(source, unit, part.documents, part.tokens, grid))
        return [one.part for one in taken]

    def _shares(self, draws: Sequence[Draw]) -> list[Share]:
        """Adds the draws' uses to the layout, and cuts their documents into slices."""
        first = int(self.layout.use_starts()[-1])
        runs: list[list[list[Part]]] = []  # for each source: its passes, and then its spare
        for source, draw in enumerate(draws):
            spare = [draw.passes[-1].spare] if draw.passes and draw.passes[-1].spare else []
            runs.append([self._add_uses(source, taken) for taken in (*(one.taken for one in draw.passes), spare)])
        step = max(1, self.layout.shard_tokens // SLICES_PER_SHARD)
        tasks = [
            SliceTask(part, int(before), step)
            for own in runs
            for run in own
            for part, before in zip(run, starts_of([part.tokens for part in run]), strict=False)
        ]
        load = Load(remote=self.parts.encode.maker.folder.remote, light=True, memory=256 << 20)
        ends, shares = iter(self.runner.results(find_slice_ends, tasks, load)), []
        for catalog, draw, own in zip(self.catalogs, draws, runs, strict=True):
            sliced = []
            for run in own:
                sliced.append(_slices(run, ends, first))
                first += total(sliced[-1], "documents")
            *passes, spare_slices = sliced
            repeated = len(passes) == 1 and draw.passes[0].is_all and total(passes[0]) < draw.target
            max_epochs = catalog.source.max_epochs if repeated else None
            shares.append(Share(catalog.source.name, passes, draw.target, spare_slices, max_epochs))
        return shares

    def _order(self, draws: Sequence[Draw], seed: Seed, validation_shards: int, exact: bool) -> Section:
        layout, targets = self.layout, [draw.target for draw in draws]
        layout.shard_tokens = layout.shard_tokens or auto_shard_tokens(sum(targets), self.output.least_shard_tokens)
        check_shard_count(sum(targets), layout.shard_tokens, layout.shards)
        shares, use_starts = self._shares(draws), layout.use_starts()
        stream = order_slices(
            shares,
            lambda first, count: self.parts.lengths(use_starts, first, count),
            shuffle=self.output.shuffle,
            seed=seed,
            edge=validation_shards * layout.shard_tokens,
            exact=exact,
        )
        for source, (account, draw) in enumerate(zip(layout.accounts, draws, strict=True)):
            account.repeats += stream.repeats[source]
            account.repeats += sum(taken.part.documents for later in draw.passes[1:] for taken in later.taken)
            if stream.spares_used[source] and len(draw.passes) > 1:
                account.repeats += 1
            elif stream.spares_used[source] and (spare := draw.passes[0].spare):
                _count_first_use(account, spare.part)
        dropped = stream.tokens % layout.shard_tokens if self.output.drop_last else 0
        if dropped == stream.tokens:
            raise ShardmillError(
                f"The mixture's {stream.tokens:,} tokens leave no shard to write. Lower output.shard_tokens, turn "
                "drop_last off, or give the sources more text."
            )
        return Section(stream.slices, stream.tokens - dropped, dropped, validation_shards, targets)

    def _warn_of_absent_sources(self, mixture: Mixture, section: Section) -> None:
        if mixture.weights is None:
            return
        written = section.slices["first"][: np.searchsorted(section.slice_starts, section.tokens)]
        uses = np.unique(np.searchsorted(self.layout.use_starts(), written, "right") - 1)
        present = {self.layout.uses[use].source for use in uses}
        for source, weight in enumerate(mixture.weights):
            if weight and source not in present:
                log.warning(
                    f"Source {self.catalogs[source].source.name} has a weight but gets no tokens: its share, "
                    f"{section.targets[source]:,} tokens, holds none of its documents. Raise its weight or the total."
                )


def _count_first_use(account: Account, part: Part) -> None:
    noted = Counter({kind: one.total for kind, one in part.noted.items()})
    account.noted = Counter(dict(sorted((account.noted + noted).items())))
    account.not_needed -= part.documents + noted[NO_TOKENS]
