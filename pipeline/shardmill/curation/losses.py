"""Stops a job whose source loses far more than anyone would intend."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.curation.rules import RULE_FILTERS
from shardmill.errors import ShardmillError
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import check_bad_share, read_documents, row_place
from shardmill.sources.units import Tally, Unit

LEAST_READ, LEAST_JUDGED = 1000, 100
EXAMPLES, UNITS_SEARCHED, SHOWN_CHARACTERS = 3, 16, 160


def _examples(unit: Unit, step: str) -> Iterator[str]:
    tables, reasons = list[Any](), dict[int, str]()
    with closing(read_documents(unit, Tally(), tables.append)) as batches:
        for _ in itertools.chain(batches, [None]):
            rows = (row for table in tables for row in table.to_pylist() if row["reason"].partition(":")[0] == step)
            if reasons := {row["row"]: row["reason"] for row in itertools.islice(rows, EXAMPLES)}:
                break
    plain = replace(unit, view=unit.view.both_sides().without_steps())
    with closing(read_documents(plain, Tally())) as batches:
        for batch in itertools.takewhile(lambda batch: batch.rows[0] <= max(reasons, default=-1), batches):
            for at in np.flatnonzero(np.isin(batch.rows, list(reasons))).tolist():
                row, text = int(batch.rows[at]), batch.texts[at].as_py()
                yield f"  {row_place(unit, row)} ({reasons[row]}): {text[:SHOWN_CHARACTERS]!r}"


def check_removed_share(catalog: Catalog, step: str, removed: int, judged: int, least: int = LEAST_READ) -> None:
    if judged < least or removed <= catalog.source.max_removed_share * judged:
        return
    units = itertools.islice(catalog.in_order(), UNITS_SEARCHED)
    examples = itertools.islice((one for unit in units for one in _examples(unit, step)), EXAMPLES)
    what, fix = (
        (step, "Change the filter's settings or its `language`")
        if step in RULE_FILTERS
        else ("MinHash", "Use `dedup: exact`")
    )
    raise ShardmillError(
        f"Source {catalog.source.name}: {what} removes {removed:,} of {judged:,} documents. {fix}; or if that is "
        "intended, set the source's `max_removed_share: 1`. For example:\n" + "\n".join(examples)
    )


def check_losses(catalog: Catalog, tally: Tally) -> None:
    check_bad_share(catalog.source.name, tally, catalog.source.max_bad_share)
    check_filters(catalog, tally)


def check_filters(catalog: Catalog, tally: Tally) -> None:
    source, left = catalog.source, tally.documents_read - tally.removed["where"]
    for step in dict.fromkeys(one.name for one in source.filters) if tally.documents_read >= LEAST_READ else ():
        removed = sum(count for reason, count in tally.removed.items() if reason.partition(":")[0] == step)
        if step in RULE_FILTERS:
            check_removed_share(catalog, step, removed, left, LEAST_JUDGED)
        left -= removed
