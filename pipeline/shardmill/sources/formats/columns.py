"""Finding and reading the text column of Arrow data, for parquet and Arrow files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError, choices
from shardmill.sources.units import BATCH_BYTES, Reading, Rows, Unit
from shardmill.texts import buffers, spans

TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
    pa.null(),
)


def _leaves(fields: Iterable[Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*above, field.name))
        else:
            yield (*above, field.name), field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def find_columns(schema: Any, reading: Reading, where: object) -> list[tuple[str, ...]]:
    """The path of the text column, and then that of the id column if there is one."""
    leaves = {".".join(path): (path, kind) for path, kind in sorted(_leaves(schema), key=lambda leaf: -len(leaf[0]))}
    texts = [name for name, (_, kind) in leaves.items() if kind in TEXT_TYPES]
    for key, name, options in (("column", reading.column, texts), ("id_column", reading.id_column, list(leaves))):
        if name is None:
            continue
        if name not in leaves:
            raise ShardmillError(f"{where} has no column {name!r}. Set `{key}`. {choices(name, options)}")
        if name not in options or pa.types.is_nested(leaves[name][1]):
            raise ShardmillError(
                f"{where}: the column {name!r} holds {leaves[name][1]}, not text. Set `{key}`. {choices('', texts)}"
            )
    return [leaves[name][0] for name in (reading.column, reading.id_column) if name is not None]


def column_of(batch: Any, path: Sequence[str]) -> Any:
    """As large binary. A null struct gives a null."""
    array = batch.column(path[0])
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]
    if pa.types.is_dictionary(array.type):
        return _as_binary(array.dictionary).take(array.indices)
    return _as_binary(array)


def _as_binary(array: Any) -> Any:
    return (array if array.type in TEXT_TYPES else array.cast(pa.large_string())).cast(pa.large_binary())


def rows_of(batches: Iterable[Any], paths: Sequence[Sequence[str]], unit: Unit) -> Iterator[Rows]:
    number = 0
    for batch in batches:
        texts, *ids = (column_of(batch, path) for path in paths)
        offsets = buffers(texts)[1]
        for first, last in spans(offsets, 2 * BATCH_BYTES):
            size = unit.size * (last - first) // unit.rows if unit.rows else int(offsets[last] - offsets[first])
            numbers = np.arange(number + first, number + last)
            yield Rows(texts[first:last], numbers, number + last, size, ids[0][first:last] if ids else None)
        number += len(texts)


def group_into_units(whole: Unit, groups: Sequence[tuple[int, int]], target: int) -> list[Unit]:
    """Joins adjoining groups of rows, given as (rows, bytes), into units of about `target` bytes."""
    units, start, first_row, rows, size = [], 0, 0, 0, 0
    for stop, (group_rows, group_size) in enumerate(groups, 1):
        rows, size = rows + group_rows, size + group_size
        if rows and (size >= target or stop == len(groups)):
            units.append(replace(whole, start=start, stop=stop, first_row=first_row, rows=rows, size=max(size, 1)))
            start, first_row, rows, size = stop, first_row + rows, 0, 0
    return units
