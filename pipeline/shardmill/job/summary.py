"""Puts together a finished job's manifest."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill import __version__
from shardmill.chat.encoding import TOO_LONG, TOO_LONG_TOKENS
from shardmill.config.schema import Config
from shardmill.curation.barring import EXCLUDED
from shardmill.curation.decontamination import CONTAMINATED
from shardmill.dedup.match import DUPLICATE
from shardmill.errors import ShardmillError
from shardmill.job.flow import Progress, Tools
from shardmill.job.record import Record
from shardmill.job.separators import pad_token
from shardmill.job.tokenizers import JobTokenizer
from shardmill.log import log
from shardmill.output.manifest import Manifest, SourceSummary, TokenizerSummary
from shardmill.parts.accounts import Totals
from shardmill.parts.encoding import LEFT_OUT
from shardmill.sources.cuts import STEPS
from shardmill.sources.inputs import Input
from shardmill.sources.units import JOINED, Tally
from shardmill.sources.view import OTHER_SIDE
from shardmill.tokenizer.harm import SEPARATOR_INSIDE, WARNINGS
from shardmill.tokenizer.steps import UNFORMATTED


def _sorted(counts: Counter[str]) -> dict[str, int]:
    return {reason: count for reason, count in sorted(counts.items()) if count}


def funnel(config: Mapping[str, Any], name: str, tally: Tally) -> dict[str, int]:
    """The documents read, and those left after each step. Nothing for a source without steps."""
    source = next(one for one in config["sources"] if one["name"] == name)
    steps = (["where"] if source.get("where") else []) + [next(iter(one)) for one in source.get("filters", ())]
    steps += ([CONTAMINATED] if config.get("decontaminate") else []) + [step for step in STEPS if source.get(step)]
    if config.get("dedup"):
        steps.append(DUPLICATE)
    if config.get("exclude") and source["id_column"]:
        steps.append(EXCLUDED)
    left = {"read": tally.documents_read + tally.skipped[JOINED]}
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


def _source(record: Record, resolved: Input, number: int, progress: Progress, totals: Totals) -> SourceSummary:
    name, (tally, (trained, held_out)), drawn = resolved.name, totals, progress.drawn[number]
    written, noted = [shard.sources[name] for shard in progress.shards if name in shard.sources], trained + held_out
    skipped = tally.skipped + tally.removed
    skipped.update({kind: noted.pop(kind, 0) for kind in LEFT_OUT})
    del noted[TOO_LONG_TOKENS]
    skipped.subtract({OTHER_SIDE: drawn.validated + sum(held_out[kind] for kind in LEFT_OUT)})
    not_needed = tally.documents - sum(trained[kind] for kind in LEFT_OUT) - drawn.first_uses
    skipped.update(not_needed=not_needed, dropped_last=drawn.dropped_last)
    mended = tally.mended + Counter({UNFORMATTED: noted.pop(UNFORMATTED, 0)})
    groups = Counter[str]()
    for amount in written:
        groups.update(amount.groups)
    summary = SourceSummary(
        rows=tally.rows,
        documents=sum(amount.documents for amount in written),
        bytes=sum(amount.bytes for amount in written),
        tokens=sum(amount.tokens for amount in written),
        target_tokens=progress.targets[name],
        repeats=drawn.repeats,
        skipped=_sorted(skipped),
        mended=_sorted(mended),
        altered=_sorted(noted),
        files_passed_over=_sorted(resolved.passed_over),
        funnel=funnel(record.config, name, tally),
        groups=_sorted(groups),
        cutoffs=progress.cutoffs.get(name, {}),
    )
    if summary.unaccounted or min(skipped.values()) < 0:
        raise ShardmillError(
            f"The counts of source {name} do not add up: {summary.rows:,} rows and {summary.repeats:,} repeats gave "
            f"{summary.documents:,} documents, with {summary.skipped} skipped. No manifest was written. This is a "
            "fault in shardmill: please report it with the config."
        )
    return summary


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
    tokenizer: JobTokenizer, tools: Tools, config: Config, totals: Sequence[Totals], earlier: Manifest | None
) -> TokenizerSummary:
    """Without its files."""
    spec, encoder, separators = tokenizer.spec, tools.encoder.chat.controls.encoder, tools.encoder.chat.separators
    is_plain = not (config.has_masks or any(one.parse_special_tokens for one in config.sources))
    none_inside = not any(notes[SEPARATOR_INSIDE] for one in totals for notes in one.notes)
    begin_text, end_text = (None if token is None else spec.token_text(token) for token in separators)
    return TokenizerSummary(
        identity=spec.identity,
        vocab_size=spec.size,
        begin_token=separators.begin,
        end_token=separators.end,
        separators_reserved=bool(separators.ids)
        and is_plain
        and (not earlier or earlier.tokenizer.separators_reserved)
        and (none_inside or encoder.harm.never_gives(separators.ids)),
        library=spec.library,
        versions=spec.versions,
        fast_path=encoder.plan is not None,
        slow_reason=encoder.slow_reason,
        training=tokenizer.note.report,
        files=[],
        begin_text=begin_text,
        end_text=end_text,
        pad_token=pad_token(spec) if config.output.pack else None,
        name=tools.writer.tokenizer,
    )


def summarize(
    record: Record, inputs: Sequence[Input], progress: Progress, totals: Sequence[Totals], tokenizer: TokenizerSummary
) -> Manifest:
    shards = progress.shards
    has_masks = any(shard.mask for shard in shards)
    is_one_stream = len(progress.phases) == 1 and progress.phases[0].shards == len(shards)
    return Manifest(
        # Readers of 1 take all shards but the last for full, and those of 2 would train on every token.
        format_version=3 if has_masks else 1 if is_one_stream else 2,
        shardmill=__version__,
        seconds={},
        format=record.config["output"]["format"],
        dtype=record.config["output"]["dtype"],
        shard_tokens=progress.shard_tokens,
        tokens=sum(shard.tokens for shard in shards),
        dropped_tokens=progress.dropped_tokens,
        documents=sum(shard.documents for shard in shards),
        cut_documents=sum(shard.ends_with_cut for shard in shards),
        sources={one.name: _source(record, one, number, progress, totals[number]) for number, one in enumerate(inputs)},
        tokenizer=tokenizer,
        config=record.config,
        inputs=record.inputs,
        shards=shards,
        phases=[phase for phase in progress.phases if phase.name],
        appends=record.appends,
        edition=record.edition,
        pack=record.config["output"].get("pack"),
        padding_tokens=sum(shard.padding for shard in shards),
        trained_tokens=sum(one.trained_tokens or 0 if one.mask else one.tokens for one in shards)
        if has_masks
        else None,
    )
