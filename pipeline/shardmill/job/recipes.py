"""Sets a job up for its sources' `repeat`, `rank_by`, `group_by`, `join`, `fim` and `keep_columns`."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardmill.config.schema import Config, Holdout
from shardmill.config.source import Source
from shardmill.curation.barring import Barred
from shardmill.curation.joining import Joiner
from shardmill.curation.losses import check_losses
from shardmill.curation.sql import Expression
from shardmill.curation.tags import PERCENTILE, Tagger
from shardmill.engines import Load
from shardmill.engines.runner import run_waves_together
from shardmill.errors import ShardmillError, choices
from shardmill.mixture.slices import BANDS
from shardmill.output.index import FILES, GROUP, kept_name
from shardmill.output.work import WorkFolder
from shardmill.parts.accounts import Account, Reads, details_of, read_row
from shardmill.parts.joins import join
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import tally_of
from shardmill.sources.units import FIRST_BUCKET, Tally, Unit
from shardmill.sources.values import IfPresent
from shardmill.sources.verdicts import DUPLICATES
from shardmill.tokenizer.spec import Spec

LIKE_A_TOKEN = re.compile(r"<\|?\w+_\w+\|?>|<\|\w+\|>|<reponame>|<filename>")
COMPARED_PERCENTILE = re.compile(rf"(?i)(?:^|WHEN|AND|OR|\()\s*{PERCENTILE}\s*[<>]=?\s*(\d+\.?\d*)(?![\d.]|\s*[*/e-])")


def with_holdout(config: Config, stored: Mapping[str, Any] | None = None) -> Config:
    """Validation by the first shard would hold copies of what is trained on. An output keeps the way that it has."""
    if stored:
        needs_one = bool(stored.get("holdout")) and any(one.get("repeat") for one in stored["sources"])
    else:
        needs_one = bool(config.output.validation_shards) and any(one.repeat for one in config.sources)
    return config.model_copy(update={"holdout": Holdout()}) if needs_one and not config.holdout else config


def tagger_of(source: Source) -> Tagger:
    def parsed(setting: str, kind: str) -> Expression | None:
        sql = getattr(source, setting)
        return sql and Expression.parse(setting, sql, source.name, source.text_column, kind)

    repeat, rank_by = parsed("repeat", "DOUBLE"), parsed("rank_by", "DOUBLE")
    if rank_by and repeat and PERCENTILE not in repeat.names:
        raise ShardmillError(f"Source {source.name} has a `rank_by`, and its `repeat` does not use `{PERCENTILE}`.")
    if rank_by and any(float(one) > 1 for one in COMPARED_PERCENTILE.findall(source.repeat or "")):
        raise ShardmillError(f"Source {source.name}: `{PERCENTILE}` runs from 0 to 1. In `repeat`, write 0.9 for 90.")
    if source.text_column in source.keep_columns:
        raise ShardmillError(f"Source {source.name}: keep_columns lists the text itself. Remove that.")
    return Tagger(parsed("group_by", "VARCHAR"), rank_by, repeat, tuple(dict.fromkeys(source.keep_columns)))


def later_columns(source: Source) -> tuple[str, ...]:
    """A file that lacks one has nulls there."""
    joining = Joiner.of(source, {}).columns if source.join else []
    return tuple(map(IfPresent, dict.fromkeys([*tagger_of(source).columns, *joining])))


def required_columns(source: Source, has_dedup: bool) -> Iterator[str]:
    """Some file must have these."""
    made = {*source.score_columns, *([DUPLICATES] if has_dedup else [])}
    return (name for name in later_columns(source) if name not in made)


def labels_of(source: Source) -> list[str]:
    """The index's columns for what follows a document's id."""
    kept = map(kept_name, dict.fromkeys(source.keep_columns))
    return [*([GROUP] if source.group_by else []), *kept, *([FILES] if source.join else [])]


def check_tokens(config: Config, specials: Sequence[str], has_steps: bool) -> None:
    setting = "tokenizer.add_special_tokens"
    for source in config.sources:
        if (source.fim or source.join) and has_steps:
            raise ShardmillError(f"The tokenizer has steps for Python source, which source {source.name} cannot pass.")
        for token in (source.fim.prefix, source.fim.suffix, source.fim.middle) if source.fim else ():
            if token not in specials:
                raise ShardmillError(
                    f"Source {source.name}: `fim` needs {token!r}, which is no special token. Put it in {setting}, or "
                    f"name another. {choices(token, specials)}"
                )
        written = f"{source.join.header} {source.join.each}" if source.join else ""
        if stray := next((one for one in LIKE_A_TOKEN.findall(written) if one not in specials), None):
            raise ShardmillError(
                f"Source {source.name}: `join` writes {stray}, which is no special token. Put it in {setting}."
            )


def check_no_separator(config: Config, separators: Sequence[str | None]) -> None:
    for source in config.sources:
        written = [source.join.header, source.join.each or ""] if source.join else []
        written += [source.fim.prefix, source.fim.suffix, source.fim.middle] if source.fim else []
        if token := next((one for one in separators if one and any(one in text for text in written)), None):
            raise ShardmillError(
                f"Source {source.name}: `join` or `fim` writes {token}, which parts the documents, so a trainer would "
                "end one there. Use another token; the separator is added for you."
            )


class _Count:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit

    def run(self, _: None = None) -> "_Count":
        self.tally = tally_of(self.unit)
        return self


def with_its_end(catalog: Catalog) -> Catalog:
    """For a stage that comes before encoding: a copy that knows where `max_documents` ends it."""
    if catalog.needs_capping:
        catalog = catalog.with_input(catalog.input)
        load = Load(catalog.remote)
        run_waves_together(
            {0: catalog.everything(_Count)},
            lambda tasks: catalog.runner.wave(_Count.run, tasks, load, lambda _, one: one),
        )
    return catalog


def joined_catalog(
    catalog: Catalog, runs: Mapping[int, Barred | None], spec: Spec, work: WorkFolder, number: int, account: Account
) -> Catalog:
    """The files that each run brought are joined apart, as that run did it: `runs` has what was barred then, by the
    number of files. The account gets the rows that no document has.
    """
    source, buckets = catalog.source, list[Unit]()
    joiner = Joiner.of(source, spec.special_tokens, tagger_of(source).columns)
    for first, stop in itertools.pairwise([0, *runs]):
        own = with_its_end(catalog.between(first, stop))
        made, read = join(own, joiner, runs[stop], work, FIRST_BUCKET + len(buckets))
        check_losses(catalog, Tally.sum(tally for _, tally in read))
        lost = [(unit, replace(one, rows=one.rows - one.documents, documents=0, bytes=0)) for unit, one in read]
        rows = [read_row(number, unit, tally, False, BANDS) for unit, tally in lost]
        account.add([Reads.of(rows, [details_of(tally, {}) for _, tally in lost])])
        buckets += made
    whole = replace(catalog.input, source=source.model_copy(update={"max_documents": None}), verdicts=None, cuts=None)
    return catalog.with_input(whole, buckets) if buckets else catalog
