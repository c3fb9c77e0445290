"""Plain text with one document on each line. Only LF, CRLF or, in a file with neither, CR ends a line."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.sources.streams import cut_at_lines, line_blocks, line_bounds
from shardmill.sources.units import Rows, Unit
from shardmill.texts import from_buffers, take

BLANKS = b" \t"


def refuse_columns(unit: Unit) -> None:
    if unit.view.columns:
        raise ShardmillError(f"{unit.file.location} is plain text, and has no column {unit.view.columns[0]!r}.")


def cut(whole: Unit, target: int) -> list[Unit]:
    refuse_columns(whole)
    return cut_at_lines(whole, target)


def read(unit: Unit) -> Iterator[Rows]:
    line = 0
    for block in line_blocks(unit):
        starts, ends = line_bounds(block)
        data, blanks = np.frombuffer(block, np.uint8), list(BLANKS)
        for at in np.flatnonzero(np.isin(data[starts], blanks) & np.isin(data[ends - 1], blanks)):
            if not block[starts[at] : ends[at]].strip(BLANKS):
                ends[at] = starts[at]
        lines_and_ends = from_buffers(block, np.stack([starts, ends], axis=1).reshape(-1), pa.large_binary())
        numbers = np.arange(line, line + len(starts))
        line += len(starts)
        yield Rows(take(lines_and_ends, np.arange(0, 2 * len(starts), 2)), numbers, line, len(block), lines=numbers)
