"""Parquet, cut by row group. Only the wanted columns of the wanted row groups are fetched."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.sources.formats.columns import (
    Path,
    find_columns,
    group_into_units,
    rows_of,
    text_paths,
    unreadable,
)
from shardmill.sources.units import BATCH_BYTES, UNIT_BYTES, Rows, Unit
from shardmill.storage import Entry

FOOTER_BYTES = 32 << 20  # as they are stored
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


_footers: dict[Entry, Any] = {}  # the newest last
_footer_bytes, _remembering = 0, threading.Lock()


def _footer(entry: Entry) -> Any:
    """A pool takes a stretch from each of many files, so many are remembered."""
    global _footer_bytes
    if (footer := _footers.get(entry)) is None:
        with _opened(entry, entry.location) as file:
            footer = pq.ParquetFile(file).metadata
        with _remembering:
            _footer_bytes += 0 if entry in _footers else footer.serialized_size
            _footers[entry] = footer
            while _footer_bytes > FOOTER_BYTES and len(_footers) > 1:
                _footer_bytes -= _footers.pop(next(iter(_footers))).serialized_size
    return footer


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
        wanted = max(1, min(64 * wanted, MOST_BATCH_ROWS, len(batch) * BATCH_BYTES // max(1, batch.nbytes)))
        file.reader.set_batch_size(wanted)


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
        batches = _batches(file, groups, _leaf_numbers(footer, paths.all))
        found = 0
        for rows in rows_of(batches, paths, unit):
            found = rows.next_number
            yield rows
        if found != unit.rows:  # Arrow passes over a page whose header is damaged
            raise OSError(f"it gives {found:,} of its {unit.rows:,} rows")
