"""Small files of one format as one unit, so that they share a batch, a task and a part."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.sources.formats import reader
from shardmill.sources.formats.columns import find_columns, rows_of
from shardmill.sources.formats.whole_files import group_ranges
from shardmill.sources.streams import line_blocks
from shardmill.sources.units import BATCH_BYTES, GROUP, ROW_BITS, Rows, Unit
from shardmill.texts import spans, starts_of

SMALL_BYTES = 1 << 18
LEAST_FILES = 128  # a source with fewer small ones is not grouped
FILES_PER_GROUP = 128  # on average
GROUP_BYTES = 8 << 20
MOST_ROWS_AT_ONCE = 1000  # of a parquet file


def _is_small(whole: Unit) -> bool:
    return whole.format != "files" and whole.size < SMALL_BYTES


def has_many_small(wholes: Sequence[Unit]) -> bool:
    return sum(map(_is_small, wholes)) >= LEAST_FILES


def _group(members: Sequence[Unit]) -> Unit:
    first, files = members[0], tuple(member.file for member in members)
    return Unit(first.view, first.format + GROUP, files, first.file_number, sum(file.size for file in files))


def grouped(wholes: Sequence[Unit]) -> Iterator[Unit]:
    for (is_small, _), run in itertools.groupby(wholes, lambda whole: (_is_small(whole), whole.format)):
        members = list(run)
        if is_small:
            ranges = group_ranges([member.file for member in members], FILES_PER_GROUP, GROUP_BYTES)
            yield from (_group(members[first:stop]) for first, stop in ranges)
        else:
            yield from members


def cut(whole: Unit, target: int) -> list[Unit]:
    if whole.size < 2 * target:
        return [whole]
    edges = spans(starts_of([file.size for file in whole.files]), target)
    return [_group([whole.member(number) for number in range(first, stop)]) for first, stop in edges]


def _numbered(rows: Rows, first: int, counts: Sequence[int]) -> Rows:
    """For rows that were counted through the files from `first` on, of which each has so many."""
    starts = starts_of(counts)
    files = np.searchsorted(starts, rows.numbers, "right") - 1
    own: NDArray[np.int64] = rows.numbers - starts[files]
    numbers = (first + files << ROW_BITS) + own
    return rows._replace(numbers=numbers, next_number=int(numbers[-1]) + 1, lines=None if rows.lines is None else own)


def _one_by_one(unit: Unit, numbers: range) -> Iterator[Rows]:
    for number in numbers:
        member, base = unit.member(number), number << ROW_BITS
        for piece in reader(member.format).cut(member, 1 << 62):
            for rows in reader(piece.format).read(piece):
                yield rows._replace(numbers=rows.numbers + base, next_number=rows.next_number + base)


def _lines_together(unit: Unit, numbers: range) -> list[Rows] | None:
    texts, size = [], 0
    for number in numbers:
        blocks = []
        for block in line_blocks(unit.member(number)):
            if (size := size + len(block)) > 16 * BATCH_BYTES:  # they were small only as compressed
                return None
            blocks.append(block)
        texts.append(b"".join(blocks))
    rows = reader(unit.member(0).format).plain_rows(b"".join(texts), unit) if size else None
    if rows is None or rows.texts.null_count or (rows.ids is not None and rows.ids.null_count):
        return None  # such as a file that lacks the key, which is an error
    return [_numbered(rows, numbers[0], [text.count(b"\n") for text in texts])]


def _parquet_together(unit: Unit, numbers: range) -> list[Rows] | None:
    import pyarrow.parquet as pq

    tables, sizes = list[Any](), list[int]()
    names = {name.partition(".")[0] for name in filter(None, (unit.reading.column, unit.reading.id_column))}
    try:
        for file in unit.files[numbers.start : numbers.stop]:
            parquet = pq.ParquetReader()
            data = pa.BufferReader(file.location.read(0, None, file.version))
            parquet.open(data, page_checksum_verification=True, arrow_extensions_enabled=True)
            leaves = [at for at, path in enumerate(parquet.column_paths) if path[0] in names]
            if parquet.metadata.num_rows > MOST_ROWS_AT_ONCE or sum(sizes) > 16 * BATCH_BYTES:
                return None  # a dictionary can hide any amount of text
            tables.append(parquet.read_all(leaves, use_threads=False))
            if len(tables[-1]) != parquet.metadata.num_rows or not len(tables[-1]):
                return None
            sizes.append(tables[-1].get_total_buffer_size())
        table = pa.concat_tables(tables).combine_chunks()
    except (pa.ArrowException, OSError):
        return None
    if len(table.schema) < len(names):
        return None
    paths = find_columns(table.schema, unit.view, unit.files[numbers.start].location)
    counts = [len(one) for one in tables]
    return [_numbered(rows, numbers[0], counts) for rows in rows_of(table.to_batches(), paths, unit)]


def read(unit: Unit) -> Iterator[Rows]:
    """Anything unusual is left to the format's own reader, which names what is wrong."""
    reading, kind = unit.reading, unit.format.removesuffix(GROUP)
    is_plain = not (unit.view.columns or reading.field or reading.skip_rows or reading.document_separator is not None)
    together = {"jsonl": _lines_together, "text": _lines_together, "parquet": _parquet_together}.get(kind)
    for first, stop in spans(starts_of([file.size for file in unit.files]), BATCH_BYTES // 2):
        batches = together(unit, range(first, stop)) if together and is_plain else None
        yield from _one_by_one(unit, range(first, stop)) if batches is None else batches
