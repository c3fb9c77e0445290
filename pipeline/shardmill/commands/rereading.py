"""Reads some rows of a finished job's input again."""

import bisect
from collections.abc import Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from shardmill.config.source import Source
from shardmill.output.manifest import InputFile, InputFiles
from shardmill.sources.documents import read_documents
from shardmill.sources.inputs import Input, entry_of, view_of
from shardmill.sources.ledger import Ledger
from shardmill.sources.units import BATCH_BYTES, Tally
from shardmill.sources.view import Documents, Step
from shardmill.stages.catalog import Catalog
from shardmill.stages.runner import Runner
from shardmill.storage import Entry


@dataclass(frozen=True)
class _Only:
    """Spares the other steps the rows that are not asked for."""

    rows: tuple[int, ...]
    key: ClassVar[str] = "only"
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        return batch.take(np.flatnonzero(np.isin(batch.rows, self.rows)))


def stored_source(settings: Mapping[str, Any], files: InputFiles) -> Source:
    """A source or an evaluation set of a stored config, which is to be read wherever its rows are wanted."""
    known = {key: value for key, value in settings.items() if key in Source.model_fields}
    return Source.model_validate(known | files.settings | {"max_documents": None, "on_bad_rows": "skip"})


def present_entry(source: Source, file: InputFile) -> Entry | None:
    """The file as it is now, if it still has its size."""
    recorded = entry_of(source, file)
    entry = recorded if source.hub else recorded.location.stat()
    return entry if entry and entry.size == recorded.size else None


def documents_at(
    runner: Runner, source: Source, entry: Entry, rows: Collection[int], steps: tuple[Step, ...] = ()
) -> dict[int, Documents]:
    """By row, as a batch of one."""
    catalog = Catalog(runner, Input(source, view_of(source, steps), [entry]))
    units = catalog.numbering.number(catalog.cut(catalog.input.wholes, BATCH_BYTES)[0])
    firsts, found = [unit.first_row or 0 for unit in units], dict[int, Documents]()
    for at in sorted({bisect.bisect_right(firsts, row) - 1 for row in rows} - {-1}):
        only = _Only(tuple(row - firsts[at] for row in rows))
        with closing(
            read_documents(replace(units[at], view=replace(units[at].view, steps=(only, *steps))), Tally())
        ) as batches:
            for batch in batches:
                found |= {int(row) + firsts[at]: batch.take(np.array([place])) for place, row in enumerate(batch.rows)}
                if max(rows) in found:
                    break
    return found
