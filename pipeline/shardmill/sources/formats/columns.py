"""Finding and reading the text column of Arrow data, for parquet and Arrow files."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError, column_choices, first_line
from shardmill.signatures import HEAD_BYTES, not_text
from shardmill.sources.compression import decompressor
from shardmill.sources.nested import is_json
from shardmill.sources.units import BATCH_BYTES, Rows, Unit
from shardmill.sources.values import WHOLE_ROW, IfPresent, as_bytes
from shardmill.sources.view import View
from shardmill.storage import Entry
from shardmill.texts import buffers, from_bytes, is_utf8, spans

TEXT_TYPES = (
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.binary(),
    pa.large_binary(),
    pa.binary_view(),
    pa.null(),
)


Path = tuple[str, ...]  # a column's name, and then those of the fields inside it; empty for the whole row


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


def _is_text(kind: Any) -> bool:
    return getattr(kind, "storage_type", kind) in TEXT_TYPES


def find_columns(schema: Any, view: View, where: object) -> Paths:
    leaves = {".".join(path): (path, kind) for path, kind in sorted(_leaves(schema), key=lambda leaf: -len(leaf[0]))}
    types = {name: kind for name, (_, kind) in leaves.items()}
    known = {".".join(path[:size]): path[:size] for path, _ in leaves.values() for size in range(1, len(path))}
    known = {WHOLE_ROW: ()} | known | {name: (name,) for name in schema.names}
    known |= {name: path for name, (path, _) in leaves.items()}
    reading = view.reading
    wanted = [(reading.column, "" if view.composer else "Set `column`. "), (reading.id_column, "Set `id_column`. ")]
    others = [name for name in view.columns if name in known or not isinstance(name, IfPresent)]
    for name, fix in [*wanted, *((name, "") for name in others)]:
        if name is not None and name not in known:
            lists = [one for one, kind in types.items() if pa.types.is_nested(kind) and name.startswith(f"{one}.")]
            why = f": {lists[0]!r} is a list, which no column can reach into" if lists else ""
            raise ShardmillError(f"{where} has no column {name!r}{why}. {fix}{column_choices(name, types)}")
    if not (_is_text(kind := types.get(reading.column, "other columns")) or view.composer):
        fix = "Set `column`" + (", or for conversations `messages`" if "list" in str(kind) else "")
        raise ShardmillError(
            f"{where}: the column {reading.column!r} holds {kind}, not text. {fix}. {column_choices('', types)}"
        )
    id_path = known[reading.id_column] if reading.id_column else None
    return Paths(known[reading.column], id_path, {name: known[name] for name in others})


def values_at(batch: Any, path: Sequence[str]) -> Any:
    """A null struct gives a null."""
    array = batch.column(path[0]) if path else batch.to_struct_array()
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    for name in path[1:]:
        array = array.flatten()[array.type.get_field_index(name)]
    return array


def binary_at(batch: Any, path: Sequence[str]) -> Any:
    array = values_at(batch, path)
    if pa.types.is_dictionary(array.type):
        return _as_binary(array.dictionary).take(array.indices)
    return _as_binary(array)


def _as_binary(array: Any) -> Any:
    return as_bytes(array) if is_json(array.type) else getattr(array, "storage", array).cast(pa.large_binary())


def _spelt(value: Any) -> bytes | None:
    if isinstance(value, bytes):
        is_text = value.decode(errors="surrogateescape").isprintable()
        return value if is_text else value.hex().encode()
    if isinstance(value, dict | list):
        return json.dumps(value, ensure_ascii=False, default=lambda one: (_spelt(one) or b"").decode()).encode()
    return None if value is None else str(value).encode()


def ids_at(batch: Any, path: Sequence[str]) -> Any:
    """Values of any type, as text: a UUID as it is usually written, other bytes in hex, and lists as JSON."""
    array = values_at(batch, path)
    array = array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
    if array.type in TEXT_TYPES or is_json(array.type):
        if is_utf8(ids := _as_binary(array)):
            return ids
        array = ids
    elif pa.types.is_primitive(array.type) and not pa.types.is_fixed_size_binary(array.type):
        with suppress(pa.ArrowException):
            return _as_binary(array.cast(pa.large_string()))
    return from_bytes([_spelt(value) for value in array.to_pylist()], pa.large_binary())


def unreadable(entry: Entry, what: object, kind: str, error: Exception) -> ShardmillError:
    """For a file that Arrow cannot read as `kind`."""
    head = entry.location.read(0, HEAD_BYTES)
    if decompressor(head):
        return ShardmillError(f"{entry.location} is compressed as a whole, which {kind} cannot be. Decompress it.")
    if (found := not_text(head)) and not found.startswith(f"is {kind}"):
        return ShardmillError(f"{entry.location} {found}.")
    return ShardmillError(
        f"{what} is not {kind}, or is cut short or damaged ({first_line(error)}). Fetch or write it again."
    )


def _texts_and_offsets(batch: Any, paths: Paths, unit: Unit) -> tuple[Any, Any]:
    """A composer makes the texts later. Until then, its rows are taken to be of one size."""
    if unit.view.composer:
        return pa.nulls(len(batch), pa.large_binary()), np.arange(len(batch) + 1) * (batch.nbytes // max(1, len(batch)))
    texts = binary_at(batch, paths.text)
    return texts, buffers(texts)[1]


def rows_of(batches: Iterable[Any], paths: Paths, unit: Unit) -> Iterator[Rows]:
    number = 0
    for batch in batches:
        texts, offsets = _texts_and_offsets(batch, paths, unit)
        ids = ids_at(batch, paths.id) if paths.id else None
        others = {name: values_at(batch, path) for name, path in paths.others.items()}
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


def text_paths(paths: Paths, view: View) -> list[Path]:
    """Of the columns that the text is made of."""
    return (
        [paths.others[name] for name in view.composer.columns if name in paths.others]
        if view.composer
        else [paths.text]
    )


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
