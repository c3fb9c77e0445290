"""The index: a parquet file for each shard, with a row for each document that begins there."""

import io
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import ShardmillError, first_line
from shardmill.output.folder import OutputFolder, index_path

FORMAT_VERSION = b"1"
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("source", "file")]
    + [("row", pa.int64()), ("id", pa.string())]
    + [(name, pa.int64()) for name in ("shard", "offset", "length")],
    metadata={b"shardmill.format_version": FORMAT_VERSION},
)


# A document that is longer than a row has a row here for each piece. `start` is where that lies in the document.
PACKED_SCHEMA = SCHEMA.append(pa.field("start", pa.int64())).with_metadata({b"shardmill.format_version": b"2"})


class Outlet(io.BytesIO):
    def drain(self) -> bytes:
        data = self.getvalue()
        self.seek(0)
        self.truncate()
        return data


def parquet_chunks(schema: Any, tables: Iterable[Any], **options: Any) -> Iterator[bytes]:
    """The bytes of a parquet file with a row group for each table."""
    outlet = Outlet()
    with pq.ParquetWriter(outlet, schema, **{"compression": "zstd", **options}) as writer:
        for table in tables:
            writer.write_table(table)
            yield outlet.drain()
    yield outlet.drain()


def index_chunks(tables: Iterable[Any], is_packed: bool = False) -> Iterator[bytes]:
    return parquet_chunks(PACKED_SCHEMA if is_packed else SCHEMA, tables, use_dictionary=["source", "file", "shard"])


def read_index(folder: OutputFolder, shard: int, columns: Sequence[str] | None = None) -> Any:
    location = folder / index_path(shard)
    try:
        return pq.ParquetFile(pa.BufferReader(location.read())).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise ShardmillError(
            f"{location} is damaged ({first_line(error)}). Run `shardmill verify`, then the job again."
        ) from error
