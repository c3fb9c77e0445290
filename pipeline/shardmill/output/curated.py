"""The tables that say what curation removed, and what deduplication kept. docs/curation.md describes them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import DamagedFile, ShardmillError
from shardmill.storage import Location

VERSION_KEY, FORMAT_VERSION = b"shardmill.format_version", b"1"
TEXT = pa.large_string()
PLACE = [("source", TEXT), ("file", TEXT), ("row", pa.int64()), ("id", TEXT)]
CAUSE = [("reason", TEXT), *((f"matched_{name}", kind) for name, kind in PLACE), ("score", pa.float64())]
ITEMS = ("items", pa.list_(pa.int32()))  # the numbers of all evaluation items that a document holds

REMOVED = pa.schema(
    [(name, pa.string() if kind == TEXT else kind) for name, kind in PLACE + CAUSE], {VERSION_KEY: FORMAT_VERSION}
)
# What a step removed, while a unit is read. Rows count from the unit's start.
REMOVALS = pa.schema([*PLACE[2:], *CAUSE, ITEMS])
# Every document that deduplication read. One that is kept has a signature, and no reason.
JUDGED = pa.schema(
    [*PLACE, *CAUSE, ITEMS, ("address", pa.int64()), ("duplicates", pa.int64()), ("signature", pa.large_binary())],
    {VERSION_KEY: FORMAT_VERSION},
)
# Stretches of bytes, in the text as that step found it.
CUTS = pa.schema(
    [*PLACE[:3], ("step", TEXT), *((name, pa.int64()) for name in ("start", "stop", "address"))],
    {VERSION_KEY: FORMAT_VERSION},
)


def table_of(schema: Any, columns: Mapping[str, Any], rows: int) -> Any:
    """Columns that are not given are null."""
    arrays = [
        columns[field.name].cast(field.type) if field.name in columns else pa.nulls(rows, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def columns_of(table: Any) -> dict[str, Any]:
    return {name: table[name].combine_chunks() for name in table.schema.names}


@contextmanager
def opened(location: Location) -> Iterator[Any]:
    """A parquet file of ours, whose pages are checked as they are read."""
    if (entry := location.stat()) is None:
        raise DamagedFile(location.url)
    try:
        with location.open(entry) if location.remote else pa.OSFile(location.url) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            if (file.schema_arrow.metadata or {}).get(VERSION_KEY, FORMAT_VERSION) != FORMAT_VERSION:
                raise ShardmillError(f"{location} was written in a newer format. Upgrade shardmill.")
            yield file
    except (pa.ArrowException, OSError) as error:
        raise DamagedFile(location.url) from error
