"""JSON Lines. Arrow parses a block; if anything in it is unusual, Python parses that block again line by line."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from shardmill.sources.formats import reader
from shardmill.sources.formats.columns import binary_at, ids_at
from shardmill.sources.formats.records import JsonGatherer
from shardmill.sources.streams import cut_at_lines, line_blocks, line_bounds
from shardmill.sources.units import Rows, Unit
from shardmill.texts import from_bytes, is_utf8

PLAIN_JSON = re.compile(rb"\s*(\[\s*\{|\{[ \t\r]*\n\s+\")")  # an array, or indented objects, under the wrong name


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


def _parse(block: bytes, rows: int, names: list[str], id_type: Any) -> list[Any] | None:
    """The named columns, if Arrow finds one row for each line, and some text."""
    paths = [name.split(".") for name in names]
    schema = pa.schema(_fields(list(zip(paths, (pa.large_string(), id_type), strict=False))))
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
        columns = [binary_at(table, paths[0]), *(ids_at(table, path) for path in paths[1:])]
    except (pa.ArrowException, AttributeError):  # the second if the id column lies inside the text column
        return None
    # A null under a dotted name may be a key with a dot in it, which only Python looks for.
    allowed = [0 if len(path) > 1 else rows - 1 for path in paths]
    usual = len(table) == rows and all(column.null_count <= most for column, most in zip(columns, allowed, strict=True))
    return columns if usual and all(map(is_utf8, columns)) else None


def plain_rows(block: bytes, unit: Unit, line: int = 0) -> Rows | None:
    """Of a block that starts at `line`, if there is nothing unusual in it."""
    names = [name for name in (unit.reading.column, unit.reading.id_column) if name]
    starts, ends = line_bounds(block)
    filled, data = np.flatnonzero(ends > starts), np.frombuffer(block, np.uint8)
    objects = np.all(data[starts[filled]] == ord("{")) and np.all(data[ends[filled] - 1] == ord("}"))
    if len(filled) and objects and not unit.view.columns and is_utf8(from_bytes([block])):
        for id_type in (pa.large_string(), pa.int64())[: len(names)]:
            if columns := _parse(block, len(filled), names, id_type):
                ids = columns[1] if len(columns) > 1 else None
                return Rows(columns[0], line + filled, line + len(starts), len(block), ids, line + filled)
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
