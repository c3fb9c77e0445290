"""Turns the documents drawn for each phase, and those held out, into sections of the layout."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from shardmill.chat.encoding import TOO_LONG_TOKENS
from shardmill.engines import Load
from shardmill.errors import ShardmillError
from shardmill.log import log
from shardmill.mixture.order import SLICES_PER_SHARD, Seed, Share, order_slices, total
from shardmill.mixture.sharding import auto_shard_tokens, check_shard_count, whole_rows
from shardmill.mixture.targets import Mixture, Phase, known_tokens
from shardmill.output.trainers import least_auto_shard_tokens
from shardmill.sources.documents import BAD_ROW, check_bad_share, tally_of
from shardmill.sources.formats.small_files import has_many_small
from shardmill.stages.accounts import Account
from shardmill.stages.catalog import Catalog
from shardmill.stages.draw import Drawer, Pass, Taken, Usage
from shardmill.stages.holdout import draw_held_out
from shardmill.stages.layout import Section, Use
from shardmill.stages.losses import check_losses
from shardmill.stages.packing import count_dropped_rows, pack_section
from shardmill.stages.parts import Part
from shardmill.stages.provision import Parts
from shardmill.stages.reads import reads_of
from shardmill.stages.runner import run_waves_together
from shardmill.stages.select import Draw, select
from shardmill.stages.slicing import SliceTask, find_slice_ends, slices_of
from shardmill.stages.usage import usage_of
from shardmill.texts import starts_of

if TYPE_CHECKING:
    from shardmill.config.output import Output
    from shardmill.config.schema import Holdout

MUCH_SPELT = 0.25
MOST_TOO_LONG = 0.01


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


def _check_few_are_long(source: str, parts: Sequence[Part], row: int) -> None:
    long = [part.noted[TOO_LONG_TOKENS].documents for part in parts if TOO_LONG_TOKENS in part.noted]
    documents = sum(long) + sum(part.documents for part in parts)
    if sum(long) <= (allowed := int(MOST_TOO_LONG * documents)):
        return
    lengths = np.concatenate([part.notes(TOO_LONG_TOKENS)[:, 1] for part in parts if TOO_LONG_TOKENS in part.noted])
    most, every = (-(-int(length) // 128) * 128 for length in np.sort(lengths)[[-1 - allowed, -1]])
    raise ShardmillError(
        f"{sum(long):,} of the {documents:,} conversations of source {source} do not fit in a row of {row:,} tokens. "
        f"Set output.pack to {every} to hold them all{f', or to {most} to hold 99%' * (most < every)}; or set "
        "output.long_conversations to skip or cut."
    )


class LayoutBuilder:
    def __init__(self, catalogs: Sequence[Catalog], output: "Output", seed: int, parts: Parts) -> None:
        self.output, self.seed, self.parts, self.layout = output, seed, parts, parts.layout
        self.runner = parts.encode.runner
        self.layout.accounts += [Account() for _ in catalogs[len(self.layout.accounts) :]]
        self.catalogs = [one.with_groups() if self._is_grouped(at, one) else one for at, one in enumerate(catalogs)]

    def _is_grouped(self, source: int, catalog: Catalog) -> bool:
        """A source stays as earlier phases took it, since they know its rows by their numbers in a unit."""
        earlier = [use.unit for use in self.layout.uses if use.source == source]
        if earlier := earlier + [unit for unit, _ in self.layout.accounts[source].units]:
            return any(unit.is_group for unit in earlier)
        return not catalog.source.max_documents and has_many_small(catalog.wholes)

    def add(self, phases: Sequence[Phase], holdout: "Holdout | None") -> None:
        """Encodes what the phases need, and adds their sections, after one for what the new sources hold out."""
        layout, place = self.layout, len(self.layout.sections)
        if not layout.shard_tokens and all(phase.mixture.tokens for phase in phases):
            layout.shard_tokens = self._shard_tokens(known_tokens(phases))
        for phase in phases:
            layout.sections += self._phase(phase, 0 if holdout or layout.sections else self.output.validation_shards)
        if holdout and (section := self._held_out(holdout)):
            layout.sections.insert(place, section)
        layout.reads = list(dict.fromkeys(layout.reads))

    def _shard_tokens(self, tokens: int) -> int:
        return whole_rows(auto_shard_tokens(tokens, least_auto_shard_tokens(self.output.trainer)), self.output.pack)

    def _phase(self, phase: Phase, validation_shards: int) -> list[Section]:
        mixture = phase.mixture
        exact = mixture.tokens is not None and not self.output.pack  # packing cuts no document to meet a total
        drawers = [
            Drawer(catalog, self._usage(at) if mixture.weights is None or mixture.weights[at] else {})
            for at, catalog in enumerate(self.catalogs)
        ]
        takes_all = mixture.tokens is None and mixture.weights is None
        with self.parts.encode.waves(self.layout.shard_tokens if takes_all else 0) as run_wave:
            draws = select(drawers, mixture, run_wave, exact)
        for source, draw in enumerate(draws):
            self._count_draw(source, draw.passes[0] if draw.passes else Pass())
        seed = (self.seed, phase.name or "") if self.layout.sections else (self.seed,)
        with self.runner.meter("layout") as meter:
            meter.note = f"phase {phase.name}" if phase.name else ""
            sections = self._order(draws, seed, validation_shards, exact)
        for section in sections:
            section.phase = phase.name
        self._drop_last(sections[-1])
        self._warn_of_absent_sources(mixture, sections)
        return sections

    def _usage(self, source: int) -> Usage:
        account = self.layout.accounts[source]
        if not account.units:  # release 1 did not record what it read
            units = list(dict.fromkeys(use.unit for use in self.layout.uses if use.source == source))
            tallies = self.runner.results(tally_of, units, Load(remote=self.catalogs[source].remote))
            account.count_reads(zip(units, tallies, strict=True))
        return usage_of(self.parts, source)

    def _held_out(self, holdout: "Holdout") -> Section | None:
        """A source keeps the validation documents that it has."""
        done = {use.source for use in self.layout.uses if use.unit.view.is_held_out}
        waves = {
            at: draw_held_out(catalog, self.layout.accounts[at], holdout.max_tokens)
            for at, catalog in enumerate(self.catalogs)
            if at not in done
        }
        if not waves:
            return None
        with self.parts.encode.waves() as run_wave:
            passes = run_waves_together(waves, run_wave)
        for source, one in passes.items():
            self._count_draw(source, one)
            if not one.tokens:
                log.warning(
                    f"Source {self.catalogs[source].source.name} has no validation documents. Raise holdout.share or "
                    "holdout.max_tokens."
                )
        draws = [
            Draw(passes[at].tokens, [passes[at]]) if at in passes else Draw(0, []) for at in range(len(self.catalogs))
        ]
        if not any(draw.target for draw in draws):
            return None
        (section,) = self._order(draws, (self.seed, "held out"), 0, exact=False)
        if section.tokens > self.layout.shard_tokens:
            self._drop_last(section)
        section.validation_shards, section.is_held_out = self.layout.shards_in(section), True
        return section

    def _count_draw(self, source: int, first_pass: Pass) -> None:
        settings, account = self.catalogs[source].source, self.layout.accounts[source]
        is_new = not account.units
        account.count_reads(first_pass.reads)
        check_losses(self.catalogs[source], account.tally)
        if is_new and first_pass.reads and (found := account.tally.documents_read) < (settings.max_documents or 0):
            log.warning(
                f"Source {settings.name} has only {found:,} of the {settings.max_documents:,} documents asked for."
            )
        digests = [(unit, tally.digest) for unit, tally in first_pass.reads]
        self.layout.reads += reads_of(source, self.catalogs[source].input, digests)
        for taken in first_pass.taken:
            account.count_first_use(taken.part, taken.unit.view.is_held_out)
        if refused := account.noted[BAD_ROW]:
            skipped = account.tally.skipped + Counter({BAD_ROW: refused})
            check_bad_share(settings.name, replace(account.tally, skipped=skipped), settings.max_bad_share)
        if self.output.long_conversations == "skip_few":
            _check_few_are_long(settings.name, [taken.part for taken in first_pass.taken], self.layout.pack or 0)
        if is_new and first_pass.taken and np.mean([one.part.spelt_share for one in first_pass.taken]) >= MUCH_SPELT:
            log.warning(
                f"Many documents of source {settings.name} spell out special tokens, and those stay text. If it "
                "was rendered with a chat template, set its `parse_special_tokens: true`, or give the "
                "conversations as `messages`."
            )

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
                sliced.append(slices_of(run, ends, first))
                first += total(sliced[-1], "documents")
            *passes, spare_slices = sliced
            repeated = len(passes) == 1 and draw.passes[0].is_all and total(passes[0]) < draw.target
            max_epochs = catalog.source.max_epochs if repeated else None
            shares.append(Share(catalog.source.name, passes, draw.target, spare_slices, max_epochs))
        return shares

    def _order(self, draws: Sequence[Draw], seed: Seed, validation_shards: int, exact: bool) -> list[Section]:
        layout, targets = self.layout, [draw.target for draw in draws]
        layout.shard_tokens = layout.shard_tokens or self._shard_tokens(sum(targets))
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
                account.count_first_use(spare.part, is_held_out=False)
        section = Section(stream.slices, stream.tokens, 0, validation_shards, targets)
        return pack_section(section, self.parts) if layout.pack and section.tokens else [section]

    def _drop_last(self, section: Section) -> None:
        dropped = section.tokens % self.layout.shard_tokens if self.output.drop_last else 0
        if dropped == section.tokens:
            raise ShardmillError(
                f"The mixture's {section.tokens:,} tokens leave no shard to write. Lower output.shard_tokens, turn "
                "drop_last off, or give the sources more text."
            )
        section.tokens, section.dropped_tokens = section.tokens - dropped, dropped
        if dropped and self.layout.pack:
            count_dropped_rows(section, self.parts, self.seed if self.output.shuffle else None)
        else:
            count_dropped(section, self.parts)

    def _warn_of_absent_sources(self, mixture: Mixture, sections: Sequence[Section]) -> None:
        if mixture.weights is None:
            return
        written = np.concatenate(
            [one.slices["first"][: np.searchsorted(one.slice_starts, one.tokens)] for one in sections]
        )
        uses = np.unique(np.searchsorted(self.layout.use_starts(), written, "right") - 1)
        present = {self.layout.uses[use].source for use in uses}
        for source, weight in enumerate(mixture.weights):
            if weight and source not in present:
                log.warning(
                    f"Source {self.catalogs[source].source.name} has a weight but gets no tokens: its share, "
                    f"{sections[0].targets[source]:,} tokens, holds none of its documents. Raise its weight or the "
                    "total."
                )
