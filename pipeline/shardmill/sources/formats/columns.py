"""Finding and reading the text column of Arrow data, for parquet and Arrow files."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError, choices
from shardmill.sources.units import BATCH_BYTES, Rows, Unit
from shardmill.sources.view import View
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


Path = tuple[str, ...]  # a column's name, and then those of the fields inside it


class Paths(NamedTuple):
    text: Path
    id: Path | None
    others: dict[str, Path]

    @property
    def all(self) -> list[Path]:
        return list(dict.fromkeys([self.text, *([self.id] if self.id else []), *self.others.values()]))


def _leaves(fields: Iterable[Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _leaves(field.type, (*above, field.name))
        else:
            yield (*above, field.name), field.type.value_type if pa.types.is_dictionary(field.type) else field.type


def find_columns(schema: Any, view: View, where: object) -> Paths:
    leaves = {".".join(path): (path, kind) for path, kind in sorted(_leaves(schema), key=lambda leaf: -len(leaf[0]))}
    texts = [name for name, (_, kind) in leaves.items() if kind in TEXT_TYPES]
    reading = view.reading
    for key, name, options in (("column", reading.column, texts), ("id_column", reading.id_column, list(leaves))):
        if name is None:
            continue
        if name not in leaves:
            raise ShardmillError(f"{where} has no column {name!r}. Set `{key}`. {choices(name, options)}")
        if name not in options or pa.types.is_nested(leaves[name][1]):
            raise ShardmillError(
                f"{where}: the column {name!r} holds {leaves[name][1]}, not text. Set `{key}`. {choices('', texts)}"
            )
    known = {name: (name,) for name in schema.names} | {name: path for name, (path, _) in leaves.items()}
    for name in view.columns:
        if name not in known:
            raise ShardmillError(f"{where} has no column {name!r}. {choices(name, known)}")
    id_path = known[reading.id_column] if reading.id_column else None
    return Paths(known[reading.column], id_path, {name: known[name] for name in view.columns})


def values_at(batch: Any, path: Sequence[str]) -> Any:
    """A null struct gives a null."""
    array = batch.column(path[0])
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]
    return array


def binary_at(batch: Any, path: Sequence[str]) -> Any:
    array = values_at(batch, path)
    if pa.types.is_dictionary(array.type):
        return _as_binary(array.dictionary).take(array.indices)
    return _as_binary(array)


def _as_binary(array: Any) -> Any:
    return (array if array.type in TEXT_TYPES else array.cast(pa.large_string())).cast(pa.large_binary())


def rows_of(batches: Iterable[Any], paths: Paths, unit: Unit) -> Iterator[Rows]:
    number = 0
    for batch in batches:
        texts, ids = binary_at(batch, paths.text), binary_at(batch, paths.id) if paths.id else None
        others = {name: values_at(batch, path) for name, path in paths.others.items()}
        offsets = buffers(texts)[1]
        for first, last in spans(offsets, 2 * BATCH_BYTES):
            yield Rows(
                texts[first:last],
                np.arange(number + first, number + last),
                next_number=number + last,
                size=unit.size * (last - first) // unit.rows if unit.rows else int(offsets[last] - offsets[first]),
                ids=None if ids is None else ids[first:last],
                columns={name: values[first:last] for name, values in others.items()},
            )
        number += len(texts)


def group_into_units(whole: Unit, groups: Sequence[tuple[int, int]], target: int) -> list[Unit]:
    """Joins the adjoining groups of rows in `whole`, given as (rows, bytes), into units of about `target` bytes."""
    units, start, row, rows, size = [], whole.start, whole.row_range.first, 0, 0
    for stop, (group_rows, group_size) in enumerate(groups, whole.start + 1):
        rows, size = rows + group_rows, size + group_size
        if rows and (size >= target or stop == whole.start + len(groups)):
            unit = replace(whole, start=start, stop=stop, size=max(size, 1))
            units.append(replace(unit, first_row=row, stop_row=row + rows, rows=rows))
            start, row, rows, size = stop, row + rows, 0, 0
    return units
