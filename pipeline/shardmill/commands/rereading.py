"""Reads some rows of a finished job's input again."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shardmill.config.source import Source
from shardmill.output.manifest import InputFile, InputFiles
from shardmill.sources.inputs import Input, entry_of, view_of
from shardmill.sources.rereading import rows_of
from shardmill.sources.view import Documents, Step
from shardmill.storage import Entry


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
    source: Source, entry: Entry, rows: Collection[int], steps: tuple[Step, ...] = ()
) -> dict[int, Documents]:
    """By row, as a batch of one."""
    batches = rows_of(Input(source, view_of(source, steps), [entry]).wholes[0], np.unique(list(rows)))
    return {
        row + (unit.first_row or 0): batch.take(np.array([at]))
        for unit, batch in batches
        for at, row in enumerate(batch.rows.tolist())
    }
