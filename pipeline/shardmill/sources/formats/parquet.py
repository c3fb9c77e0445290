"""Parquet, cut by row group. Only the wanted columns of the wanted row groups are fetched."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.sources.formats.columns import Path, find_columns, group_into_units, rows_of, unreadable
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
    names = [".".join(path) for path in paths]
    return [at for at, leaf in enumerate(leaves) if any(leaf == name or leaf.startswith(f"{name}.") for name in names)]


def cut(whole: Unit, target: int) -> list[Unit]:
    footer = _footer(whole.file)
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)[whole.start : whole.stop]]
    if not any(group.num_rows for group in groups):  # the footer's own total is not to be trusted
        return []
    paths = find_columns(footer.schema.to_arrow_schema(), whole.view, whole.file.location)
    leaf = _leaf_numbers(footer, [paths.text])[0]
    return group_into_units(
        whole, [(group.num_rows, group.column(leaf).total_uncompressed_size) for group in groups], target
    )


def _batches(file: Any, unit: Unit, leaves: list[int]) -> Iterator[Any]:
    """Bounded by bytes. The footer's sizes cannot do that, since a dictionary can hide any number of copies."""
    assert unit.stop is not None
    wanted = FIRST_BATCH_ROWS
    for batch in file.reader.iter_batches(wanted, range(unit.start, unit.stop), leaves, use_threads=False):
        yield batch
        wanted = max(1, min(8 * wanted, MOST_BATCH_ROWS, len(batch) * BATCH_BYTES // max(1, batch.nbytes)))
        file.reader.set_batch_size(wanted)


def read(unit: Unit) -> Iterator[Rows]:
    footer, remote = _footer(unit.file), unit.file.location.remote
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
        yield from rows_of(_batches(file, unit, _leaf_numbers(footer, paths.all)), paths, unit)
