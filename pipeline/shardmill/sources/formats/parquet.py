"""Parquet, cut by row group. Only the wanted columns of the wanted row groups are fetched."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.sources.formats import parquet_pages
from shardmill.sources.formats.columns import (
    Path,
    Paths,
    find_columns,
    group_into_units,
    rows_of,
    text_paths,
    unreadable,
)
from shardmill.sources.units import BATCH_BYTES, UNIT_BYTES, Rows, Unit
from shardmill.storage import Entry

FIRST_BATCH_ROWS = 16
MOST_BATCH_ROWS = 1 << 16
STREAMED_BYTES = 4 * UNIT_BYTES  # a larger unit is read through a small buffer, not a column chunk at a time


@contextmanager
def _opened(entry: Entry, what: object) -> Iterator[Any]:
    try:
        with entry.location.open(entry) as file:
            yield file if entry.location.remote else pa.OSFile(entry.location.url)
    except (pa.ArrowException, OSError) as error:
        raise unreadable(entry, what, "parquet", error) from error


@functools.lru_cache(maxsize=8)
def _footer(entry: Entry) -> Any:
    with _opened(entry, entry.location) as file:
        return pq.ParquetFile(file).metadata


def _leaf_numbers(footer: Any, paths: list[Path]) -> list[int]:
    """Of the stored columns at, or inside, these."""
    leaves = [footer.schema.column(number).path for number in range(footer.num_columns)]
    names = [".".join(path) for path in paths] if () not in paths else leaves
    return [at for at, leaf in enumerate(leaves) if any(leaf == name or leaf.startswith(f"{name}.") for name in names)]


def cut(whole: Unit, target: int) -> list[Unit]:
    footer = _footer(whole.file)
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)[whole.start : whole.stop]]
    if not any(group.num_rows for group in groups):  # the footer's own total is not to be trusted
        return []
    paths = find_columns(footer.schema.to_arrow_schema(), whole.view, whole.file.location)
    leaves = _leaf_numbers(footer, text_paths(paths, whole.view))
    sizes = [(group.num_rows, sum(group.column(at).total_uncompressed_size for at in leaves)) for group in groups]
    return group_into_units(whole, sizes, target)


def _batches(file: Any, groups: range, leaves: list[int]) -> Iterator[Any]:
    """Bounded by bytes. The footer's sizes cannot do that, since a dictionary can hide any number of copies."""
    wanted = FIRST_BATCH_ROWS
    for batch in file.reader.iter_batches(wanted, groups, leaves, use_threads=False):
        yield batch
        wanted = max(1, min(8 * wanted, MOST_BATCH_ROWS, len(batch) * BATCH_BYTES // max(1, batch.nbytes)))
        file.reader.set_batch_size(wanted)


def _stored_range(column: Any) -> tuple[int, int]:
    start = column.data_page_offset
    if column.has_dictionary_page and 0 < column.dictionary_page_offset < start:
        start = column.dictionary_page_offset
    return start, column.total_compressed_size


def _quick_batches(file: Any, source: Any, groups: range, paths: Paths) -> Iterator[Any]:
    """As `_batches`, with the text decoded by `parquet_pages`. Arrow takes over where that gives up."""
    footer, (name,) = file.metadata, paths.text
    (leaf,), others = _leaf_numbers(footer, [paths.text]), _leaf_numbers(footer, paths.all[1:])
    is_nullable = footer.schema.column(leaf).max_definition_level > 0
    for number in groups:
        group, done = footer.row_group(number), 0
        beside = file.reader.read_row_group(number, others, use_threads=False) if others else None
        start, size = _stored_range(group.column(leaf))
        try:
            source.seek(start)
            for texts in parquet_pages.read_chunk(source.read_buffer(size), group.num_rows, is_nullable, BATCH_BYTES):
                yield (
                    beside.slice(done, len(texts)).append_column(name, texts)
                    if beside
                    else pa.record_batch([texts], [name])
                )
                done += len(texts)
        except parquet_pages.Unusual:
            for batch in _batches(file, range(number, number + 1), sorted([leaf, *others])):
                yield batch.slice(min(done, len(batch)))
                done = max(0, done - len(batch))


def _is_quick(footer: Any, groups: range, paths: Paths) -> bool:
    leaf = _leaf_numbers(footer, [paths.text])[0]
    columns = [footer.row_group(number).column(leaf) for number in groups]
    return len(paths.text) == 1 and all(
        parquet_pages.is_usual(column, footer.schema.column(leaf)) and column.total_compressed_size <= UNIT_BYTES
        for column in columns
    )


def read(unit: Unit) -> Iterator[Rows]:
    assert unit.stop is not None
    footer, remote, groups = _footer(unit.file), unit.file.location.remote, range(unit.start, unit.stop)
    paths = find_columns(footer.schema.to_arrow_schema(), unit.view, unit.file.location)
    at_once = remote and unit.size <= STREAMED_BYTES and unit.max_documents is None and unit.window_rows is None
    with _opened(unit.file, unit) as source:
        file = pq.ParquetFile(
            source,
            metadata=footer,
            pre_buffer=at_once,
            buffer_size=0 if at_once else BATCH_BYTES if remote else 1 << 16,
            binary_type=pa.large_binary(),
            page_checksum_verification=True,
        )
        if not (remote or unit.view.composer or () in paths.all) and _is_quick(footer, groups, paths):
            batches = _quick_batches(file, source, groups, paths)
        else:
            batches = _batches(file, groups, _leaf_numbers(footer, paths.all))
        found = 0
        for rows in rows_of(batches, paths, unit):
            found = rows.next_number
            yield rows
        if found != unit.rows:  # Arrow passes over a page whose header is damaged
            raise OSError(f"it gives {found:,} of its {unit.rows:,} rows")
