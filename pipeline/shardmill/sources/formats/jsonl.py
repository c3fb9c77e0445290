"""JSON Lines. Arrow parses a block; if anything in it is unusual, Python parses that block again line by line."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardmill.sources.formats import reader
from shardmill.sources.formats.columns import ids_at, values_at
from shardmill.sources.formats.records import JsonGatherer, value_at
from shardmill.sources.streams import cut_at_lines, line_blocks, line_bounds
from shardmill.sources.units import Rows, Unit
from shardmill.texts import from_bytes, is_utf8

PLAIN_JSON = re.compile(rb"\s*(\[\s*\{|\{[ \t\r]*\n\s+\")")  # an array, or indented objects, under the wrong name

PLAIN_TYPES = {str: pa.large_string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}


def cut(whole: Unit, target: int) -> list[Unit]:
    if whole.reading.field:
        return reader("json").cut(replace(whole, format="json"), target)
    units = cut_at_lines(whole, target)
    is_plain = len(units) > 1 and whole.stop is None and PLAIN_JSON.match(next(line_blocks(units[0]), b""))
    return [whole] if is_plain else units


def _fields(leaves: list[tuple[list[str], Any]]) -> list[Any]:
    fields = []
    for name in dict.fromkeys(path[0] for path, _ in leaves):
        inner = [(path[1:], kind) for path, kind in leaves if path[0] == name]
        fields.append(pa.field(name, pa.struct(_fields(inner)) if all(path for path, _ in inner) else inner[0][1]))
    return fields


def _parse(block: bytes, rows: int, types: dict[str, Any]) -> dict[str, Any] | None:
    """The named columns, if Arrow finds one row for each line, and some value in each column."""
    paths = {name: name.split(".") for name in types}
    schema = pa.schema(_fields([(paths[name], kind) for name, kind in types.items()]))
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        columns = {name: values_at(table, path) for name, path in paths.items()}
    except (pa.ArrowException, AttributeError):  # the second if one column lies inside another
        return None
    # A null under a dotted name may be a key with a dot in it, which only Python looks for.
    usual = all(one.null_count <= (0 if "." in name else rows - 1) for name, one in columns.items())
    texts = [one for one in columns.values() if one.type == pa.large_string()]
    return columns if usual and len(table) == rows and all(map(is_utf8, texts)) else None


def _plain_types(line: bytes, names: Sequence[str]) -> dict[str, Any] | None:
    """Those that the columns have in one line, if each is text, a number or a boolean."""
    try:
        record = json.loads(line) if names else {}
    except (ValueError, RecursionError):
        return None
    types = {name: PLAIN_TYPES.get(type(value_at(record, name))) for name in names}
    return None if None in types.values() else types


def plain_rows(block: bytes, unit: Unit, line: int = 0) -> Rows | None:
    """Of a block that starts at `line`, if there is nothing unusual in it."""
    view, reading = unit.view, unit.reading
    starts, ends = line_bounds(block)
    filled, data = np.flatnonzero(ends > starts), np.frombuffer(block, np.uint8)
    objects = np.all(data[starts[filled]] == ord("{")) and np.all(data[ends[filled] - 1] == ord("}"))
    if not (len(filled) and objects and is_utf8(from_bytes([block]))):
        return None
    types = _plain_types(block[starts[filled[0]] : ends[filled[0]]], view.columns)
    if types is None or (view.composer and pa.float64() in types.values()):  # Arrow would turn a later 3 into 3.0
        return None
    types |= {} if view.composer else {reading.column: pa.large_string()}
    for ids in [{reading.id_column: kind} for kind in (pa.large_string(), pa.int64())] if reading.id_column else [{}]:
        if columns := _parse(block, len(filled), types | ids):
            texts = pa.nulls(len(filled)) if view.composer else columns[reading.column]
            return Rows(
                texts.cast(pa.large_binary()),
                line + filled,
                line + len(starts),
                len(block),
                ids_at(pa.table(columns), [reading.id_column]) if reading.id_column else None,
                line + filled,
                columns={name: columns[name] for name in view.columns},
            )
    return None


def read(unit: Unit) -> Iterator[Rows]:
    gatherer, line = JsonGatherer(unit), unit.reading.skip_rows
    for block in line_blocks(unit):
        if line == 0 and unit.stop is None and PLAIN_JSON.match(block):
            yield from reader("json").read(unit)
            return
        if rows := plain_rows(block, unit, line):
            gatherer.unseen, line = {}, rows.next_number
            yield rows
            continue
        starts, ends = line_bounds(block)
        filled = np.flatnonzero(ends > starts)
        numbers, line = line + filled, line + len(starts)
        for number, start, end in zip(numbers.tolist(), starts[filled].tolist(), ends[filled].tolist(), strict=True):
            if raw := block[start:end].rstrip(b" \t\r\x1a"):
                gatherer.add_json(number, number, raw)
        gatherer.size = len(block)
        yield gatherer.take(line)
    gatherer.finish()
