"""Stops a job, or warns, when a source does not give what its config expects of it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any

from shardmill.config.output import Output
from shardmill.config.schema import Config
from shardmill.curation.barring import EXCLUDED
from shardmill.curation.losses import check_filters
from shardmill.errors import ShardmillError, choices
from shardmill.job.feeds import Feed
from shardmill.job.supplies import GroupSupply
from shardmill.log import log
from shardmill.mixture.blend import Blend
from shardmill.parts.encoding import LEFT_OUT, PEEKED, SPELT
from shardmill.sources.documents import BAD_ROW, check_bad_share, why_empty
from shardmill.sources.units import Tally

MUCH_SPELT = 0.25
MOST_TOO_LONG = 0.01
MOST_WARNINGS = 10


def _check_few_are_long(feed: Feed, output: Output) -> None:
    long, documents = sorted(feed.found.long), len(feed.found.long) + feed.found.documents
    if output.long_conversations != "skip_few" or len(long) <= (allowed := int(MOST_TOO_LONG * documents)):
        return
    most, every = (-(-length // 128) * 128 for length in (long[-1 - allowed], long[-1]))
    raise ShardmillError(
        f"{len(long):,} of the {documents:,} conversations of source {feed.catalog.source.name} do not fit in a row of "
        f"{output.pack:,} tokens. Set output.pack to {every} to hold them all"
        f"{f', or to {most} to hold 99%' * (most < every)}; or set output.long_conversations to skip or cut."
    )


def check_early(feed: Feed, output: Output) -> None:
    """A first pool is a fair sample, so it can tell."""
    check_filters(feed.catalog, feed.found.tally)
    _check_few_are_long(feed, output)


def check_whole(feed: Feed, output: Output) -> None:
    source, tally = feed.catalog.source, feed.found.tally
    skipped = tally.skipped + Counter({BAD_ROW: feed.found.notes[BAD_ROW]})
    check_bad_share(source.name, replace(tally, skipped=skipped), source.max_bad_share)
    check_early(feed, output)


def check_at_the_end(feed: Feed, validation: Feed | None, output: Output, is_new: bool) -> None:
    source, read = feed.catalog.source, feed.found.tally.documents_read
    for one in filter(None, (feed, validation)):
        check_whole(one, output)
    if is_new and feed.found.tally.rows and read < (source.max_documents or 0):
        log.warning(f"Source {source.name} has only {read:,} of the {source.max_documents:,} documents asked for.")
    if feed.found.notes[SPELT] >= MUCH_SPELT * feed.found.notes[PEEKED] > 0:
        log.warning(
            f"Many documents of source {source.name} spell out special tokens, and those stay text. If it was "
            "rendered with a chat template, set its `parse_special_tokens: true`, or give the conversations as "
            "`messages`."
        )


def _why_empty(feeds: Sequence[Feed]) -> str:
    left_out = (Counter({kind: feed.found.notes[kind] for kind in LEFT_OUT}) for feed in feeds)
    return why_empty(Tally(removed=feed.found.tally.removed + own) for feed, own in zip(feeds, left_out, strict=True))


def _no_such_group(feed: Feed, group: str, known: Collection[str]) -> str:
    name, found = feed.catalog.source.name, sorted({*feed.found.groups, *known})
    where = "" if feed.is_all_read else f" in the {feed.found.tally.rows:,} rows that were read"
    return f"The weights name {name}/{group}, and source {name} has no such group{where}. {choices(group, found)}"


def check_groups(feed: Feed, named: Collection[str], known: Collection[str]) -> None:
    """`known` are the groups that the output has already."""
    for group in sorted(set(named) - feed.found.groups - set(known)):
        if feed.is_all_read:
            raise ShardmillError(_no_such_group(feed, group, known))
        log.warning(_no_such_group(feed, group, known))


def no_documents(feeds: Sequence[Feed], lane: GroupSupply | None, some_were_used: bool) -> ShardmillError:
    if lane:
        feed, name = lane.dealer.feed, lane.dealer.feed.catalog.source.name
        if lane.group and lane.group not in feed.found.groups:
            return ShardmillError(_no_such_group(feed, lane.group, ()))
        which = (
            f" in the group {lane.group}"
            if lane.group
            else (" beside the groups that are named" if feed.found.tokens else "")
        )
        fix = _why_empty([feed]) or "Check it, or set its weight to 0."
        return ShardmillError(f"Source {name} has no documents{which}. {fix}")
    if some_were_used:
        return ShardmillError(
            "Earlier phases have used up a source of a phase that has no `tokens`. Give it some, and raise max_epochs."
        )
    if why := _why_empty(feeds):
        return ShardmillError(f"The sources hold no documents. {why}")
    return ShardmillError(
        "The sources hold no documents: every row is null, empty or skipped. Check `path` and `column`."
    )


def warn_of_absent_lanes(blend: Blend, documents: Sequence[int]) -> None:
    """Takes the documents that each gave to the phase."""
    weights = blend.mixture.by_lane() or [0] * len(documents)
    lanes = zip(blend.lanes, blend.targets, weights, documents, strict=True)
    absent = [
        (lane.name, target)
        for at, (lane, target, weight, count) in enumerate(lanes)
        if weight and not count and (target or blend.mixture.is_alone(at))
    ]
    for name, target in absent[:MOST_WARNINGS]:
        log.warning(
            f"Source {name} has a weight but gets no tokens: its share, {target:,} tokens, holds none of its "
            "documents. Raise its weight or the total."
        )
    if len(absent) > MOST_WARNINGS:
        log.warning(f"So do {len(absent) - MOST_WARNINGS:,} more.")


def warn_of_empty_sources(feeds: Sequence[Feed]) -> None:
    for feed in (one for one in feeds if not one.found.documents):
        log.warning(f"Source {feed.catalog.source.name} has no documents. {_why_empty([feed])}".strip())


def warn_of_no_validation(sources: Sequence[str]) -> None:
    for name in sources:
        log.warning(f"Source {name} has no validation documents. Raise holdout.share or holdout.max_tokens.")


def warn_if_none_is_excluded(config: Config, sources: Iterable[Any]) -> None:
    if config.exclude and not any(one.skipped.get(EXCLUDED) for one in sources):
        log.warning(
            f"`exclude` lists no document that the other steps kept. Check that each line of "
            f"{', '.join(config.exclude.ids)} is a value of `id_column`, with no quotes and no other cells."
        )
