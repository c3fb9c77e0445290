"""Plain text. Only LF, CRLF or, in a file with neither, CR ends a line.

A document is a line, or the lines between two that are a `document_separator`. Its row is its first line's number.
"""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.sources.formats.records import Gatherer
from shardmill.sources.streams import cut_at_lines, line_blocks, line_bounds, line_place
from shardmill.sources.units import BATCH_BYTES, Rows, Unit, too_large
from shardmill.sources.values import WHOLE_ROW
from shardmill.texts import MAX_DOCUMENT_BYTES, from_buffers, take

BLANKS = b" \t"


def refuse_columns(unit: Unit) -> None:
    if names := [name for name in unit.view.columns if name != WHOLE_ROW]:
        raise ShardmillError(f"{unit.file.location} is plain text, and has no column {names[0]!r}.")


def cut(whole: Unit, target: int) -> list[Unit]:
    refuse_columns(whole)
    return cut_at_lines(whole, target)


def plain_rows(block: bytes, unit: Unit, line: int = 0) -> Rows:
    """Of a block that starts at `line`."""
    starts, ends = line_bounds(block)
    data, blanks = np.frombuffer(block, np.uint8), list(BLANKS)
    for at in np.flatnonzero(np.isin(data[starts], blanks) & np.isin(data[ends - 1], blanks)):
        if not block[starts[at] : ends[at]].strip(BLANKS):
            ends[at] = starts[at]
    lines_and_ends = from_buffers(block, np.stack([starts, ends], axis=1).reshape(-1), pa.large_binary())
    texts, numbers = take(lines_and_ends, np.arange(0, 2 * len(starts), 2)), np.arange(line, line + len(starts))
    return Rows(texts, numbers, line + len(starts), len(block), lines=numbers)


def _lines(unit: Unit) -> Iterator[Rows]:
    line = unit.reading.skip_rows
    for block in line_blocks(unit):
        yield (rows := plain_rows(block, unit, line))
        line = rows.next_number


def _between(unit: Unit, marker: bytes) -> Iterator[tuple[int, bytes]]:
    """The text between separators, with the number of its first line."""
    separator = re.compile(rb"(?m)^[ \t]*%s[ \t]*\n" % re.escape(marker))
    held, first, is_parted = bytearray(), unit.reading.skip_rows, False
    for block in line_blocks(unit):
        *ended, rest = separator.split(block.replace(b"\r\n", b"\n"))
        for text in ended:
            yield first, (text := bytes(held) + text)
            held, first, is_parted = bytearray(), first + text.count(b"\n") + 1, True
        held += rest
        if len(held) > MAX_DOCUMENT_BYTES:
            raise too_large(line_place(unit, first))
    if marker and not is_parted and marker in held:
        raise ShardmillError(
            f"{unit.file.location} holds its document_separator only inside lines. Put it on lines of its own."
        )
    yield first, bytes(held)


def _parted(unit: Unit, marker: bytes) -> Iterator[Rows]:
    gatherer, line = Gatherer(unit), 0
    for line, text in _between(unit, marker):
        gatherer.size += len(text) + len(marker) + 1
        if stripped := text.lstrip(BLANKS + b"\n"):
            start = text.rfind(b"\n", 0, len(text) - len(stripped)) + 1  # blank lines at either end are left out
            stop = text.index(b"\n", len(text.rstrip(BLANKS + b"\n")))
            line += text.count(b"\n", 0, start)
            gatherer.add(line, line, text[start:stop])
        if gatherer.size >= BATCH_BYTES:
            yield gatherer.take(line + 1)
    yield gatherer.take(line + 1)


def read(unit: Unit) -> Iterator[Rows]:
    marker = unit.reading.document_separator
    return _lines(unit) if marker is None else _parted(unit, marker.encode())
