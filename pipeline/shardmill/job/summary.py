"""Puts together a finished job's manifest."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from shardmill import __version__
from shardmill.chat.encoding import TOO_LONG, TOO_LONG_TOKENS
from shardmill.curation.decontamination import CONTAMINATED
from shardmill.errors import ShardmillError
from shardmill.job.record import Record
from shardmill.job.separators import pad_token
from shardmill.job.tokenizers import JobTokenizer
from shardmill.log import log
from shardmill.output.files import File
from shardmill.output.manifest import Manifest, PhaseSummary, Shard, SourceSummary, TokenizerSummary
from shardmill.sources.conversations import Conversations
from shardmill.sources.inputs import Input
from shardmill.sources.units import Tally
from shardmill.sources.view import OTHER_SIDE
from shardmill.stages.layout import Layout
from shardmill.stages.match import DUPLICATE
from shardmill.stages.part_maker import LEFT_OUT, PartMaker
from shardmill.tokenizer.harm import SEPARATOR_INSIDE, WARNINGS
from shardmill.tokenizer.steps import UNFORMATTED


def _sorted(counts: Counter[str]) -> dict[str, int]:
    return {reason: count for reason, count in sorted(counts.items()) if count}


def funnel(config: Mapping[str, Any], name: str, tally: Tally) -> dict[str, int]:
    """The documents read, and those left after each step. Nothing for a source without steps."""
    source = next(one for one in config["sources"] if one["name"] == name)
    steps = ["where"] * bool(source.get("where")) + [next(iter(one)) for one in source.get("filters", ())]
    steps += [CONTAMINATED] * bool(config.get("decontaminate")) + [DUPLICATE] * bool(config.get("dedup"))
    left = {"read": tally.documents_read}
    for step in dict.fromkeys(steps):
        removed = sum(count for reason, count in tally.removed.items() if reason.partition(":")[0] == step)
        left[step] = min(left.values()) - removed
    return left if steps else {}


def curated_source(config: Mapping[str, Any], resolved: Input, tally: Tally) -> SourceSummary:
    return SourceSummary(
        rows=tally.rows,
        documents=tally.documents,
        bytes=tally.bytes,
        tokens=0,
        target_tokens=0,
        repeats=0,
        skipped=_sorted(tally.skipped + tally.removed),
        mended=_sorted(tally.mended),
        files_passed_over=_sorted(resolved.passed_over),
        funnel=funnel(config, resolved.name, tally),
    )


def _source(record: Record, resolved: Input, number: int, layout: Layout, shards: Sequence[Shard]) -> SourceSummary:
    name = resolved.name
    account, written = layout.accounts[number], [shard.sources[name] for shard in shards if name in shard.sources]
    skipped, noted = account.tally.skipped + account.tally.removed, account.noted.copy()
    skipped.update({kind: noted.pop(kind, 0) for kind in LEFT_OUT})
    del noted[TOO_LONG_TOKENS]
    skipped.subtract({OTHER_SIDE: account.validated})
    skipped.update(not_needed=account.not_needed, dropped_last=account.dropped_last)
    mended = account.tally.mended + Counter({UNFORMATTED: noted.pop(UNFORMATTED, 0)})
    summary = SourceSummary(
        rows=account.tally.rows,
        documents=sum(amount.documents for amount in written),
        bytes=sum(amount.bytes for amount in written),
        tokens=sum(amount.tokens for amount in written),
        target_tokens=sum(section.targets[number] for section in layout.sections if number < len(section.targets)),
        repeats=account.repeats,
        skipped=_sorted(skipped),
        mended=_sorted(mended),
        altered=_sorted(noted),
        files_passed_over=_sorted(resolved.passed_over),
        funnel=funnel(record.config, name, account.tally),
    )
    if summary.unaccounted or min(skipped.values()) < 0:
        raise ShardmillError(
            f"The counts of source {name} do not add up: {summary.rows:,} rows and {summary.repeats:,} repeats gave "
            f"{summary.documents:,} documents, with {summary.skipped} skipped. No manifest was written. This is a "
            "fault in shardmill: please report it with the config."
        )
    return summary


def _phases(layout: Layout, names: Sequence[str]) -> Iterator[PhaseSummary]:
    first = 0
    for phase, group in itertools.groupby(layout.sections, lambda section: section.phase):
        sections = list(group)  # a packed phase's validation rows are a section of their own
        shards = sum(map(layout.shards_in, sections))
        if phase is not None:
            targets = {name: tokens for name, tokens in zip(names, sections[0].targets, strict=False) if tokens}
            yield PhaseSummary(phase, sum(section.tokens for section in sections), first, shards, targets)
        first += shards


def warn_of_harm(manifest: Manifest) -> None:
    for name, source in manifest.sources.items():
        if harms := [f"{source.altered[kind]:,} {what}" for kind, what in WARNINGS.items() if kind in source.altered]:
            log.warning(f"The tokenizer changes the text of source {name}: {'; '.join(harms)}.")
        if count := source.skipped.get(TOO_LONG):
            log.warning(
                f"{count:,} conversation(s) of source {name} are longer than a row, and were left out. Raise "
                "output.pack, or set output.long_conversations=cut."
            )


def summarize_tokenizer(
    tokenizer: JobTokenizer, files: list[File], maker: PartMaker, layout: Layout
) -> TokenizerSummary:
    spec, encoder, separators = tokenizer.spec, maker.encoder, maker.separators
    counted = not any(use.is_opening for use in layout.uses)
    is_plain = not (
        layout.pack
        or any(
            isinstance(use.unit.view.composer, Conversations) or use.unit.reading.parse_special_tokens
            for use in layout.uses
        )
    )
    none_inside = counted and not any(account.noted[SEPARATOR_INSIDE] for account in layout.accounts)
    begin_text, end_text = (None if token is None else spec.token_text(token) for token in separators)
    return TokenizerSummary(
        identity=spec.identity,
        vocab_size=spec.size,
        begin_token=separators.begin,
        end_token=separators.end,
        separators_reserved=bool(separators.ids)
        and is_plain
        and (none_inside or encoder.harm.never_gives(separators.ids)),
        library=spec.library,
        versions=spec.versions,
        fast_path=encoder.plan is not None,
        slow_reason=encoder.slow_reason,
        training=tokenizer.note.report,
        files=files,
        begin_text=begin_text,
        end_text=end_text,
        pad_token=pad_token(spec) if layout.pack else None,
    )


def summarize(
    record: Record,
    inputs: Sequence[Input],
    layout: Layout,
    shards: list[Shard],
    tokenizer: TokenizerSummary,
    seconds: dict[str, float],
) -> Manifest:
    has_masks = any(shard.mask for shard in shards)
    return Manifest(
        # Readers of 1 take all shards but the last for full, and those of 2 would train on every token.
        format_version=3 if has_masks else 2 if len(layout.sections) > 1 else 1,
        shardmill=__version__,
        seconds=seconds,
        format=record.config["output"]["format"],
        dtype=record.config["output"]["dtype"],
        shard_tokens=layout.shard_tokens,
        tokens=sum(section.tokens for section in layout.sections),
        dropped_tokens=sum(section.dropped_tokens for section in layout.sections),
        documents=sum(shard.documents for shard in shards),
        cut_documents=sum(shard.ends_with_cut for shard in shards),
        sources={one.name: _source(record, one, number, layout, shards) for number, one in enumerate(inputs)},
        tokenizer=tokenizer,
        config=record.config,
        inputs=record.inputs,
        shards=shards,
        phases=list(_phases(layout, [one.name for one in inputs])),
        appends=record.appends,
        edition=record.edition,
        pack=layout.pack,
        padding_tokens=sum(shard.padding for shard in shards),
        trained_tokens=sum(one.trained_tokens or 0 if one.mask else one.tokens for one in shards)
        if has_masks
        else None,
    )
