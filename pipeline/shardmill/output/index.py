"""The index: a parquet file for each shard, with a row for each document that begins there."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardmill.errors import ShardmillError, first_line
from shardmill.output.folder import OutputFolder, index_path
from shardmill.output.manifest import InputFiles
from shardmill.texts import joined_with

Row = dict[str, Any]
Paths = Mapping[str, Mapping[str, int]]  # by source and path: a file's number
ROW_BITS = 32  # an address is a file's number in its source, and then so many bits of a row's in that file
FORMAT_VERSION = b"1"
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("source", "file")]
    + [("row", pa.int64()), ("id", pa.string())]
    + [(name, pa.int64()) for name in ("shard", "offset", "length")],
    metadata={b"shardmill.format_version": FORMAT_VERSION},
)


# A document that is longer than a row has a row here for each piece. `start` is where that lies in the document.
PACKED_SCHEMA = SCHEMA.append(pa.field("start", pa.int64())).with_metadata({b"shardmill.format_version": b"2"})


GROUP, COPY, FILES, TAKEN_DOWN = "group", "copy", "files", "taken_down"  # columns that only some outputs have
FILE = pa.struct(
    [SCHEMA.field(name) for name in ("file", "row", "id")] + [("start", pa.int64()), ("length", pa.int64())]
)


def kept_name(column: str) -> str:
    """In the index, for one of `keep_columns`."""
    return f"input_{column}" if column in (*PACKED_SCHEMA.names, GROUP, COPY, FILES, TAKEN_DOWN) else column


def origins_in(sources: Any, files: Any, rows: Any) -> Any:
    """One value for each row of an input, to look it up by."""
    return joined_with(b"\0", [sources, files, rows.cast(pa.string())], len(rows))


def column_or(index: Any, name: str, default: Any) -> Any:
    if name not in index.schema.names:
        return pa.repeat(default, len(index))
    return index[name].combine_chunks().fill_null(default)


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


def index_chunks(schema: Any, tables: Iterable[Any]) -> Iterator[bytes]:
    return parquet_chunks(schema, tables, use_dictionary=["source", "file", "shard", GROUP])


def read_index(folder: OutputFolder, shard: int, columns: Sequence[str] | None = None) -> Any:
    location = folder / index_path(shard)
    try:
        return pq.ParquetFile(pa.BufferReader(location.read())).read(columns, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise ShardmillError(
            f"{location} is damaged ({first_line(error)}). Run `shardmill verify`, then the job again."
        ) from error


def paths_of(inputs: Mapping[str, InputFiles]) -> Paths:
    return {
        name: {file.path.encode(errors="replace").decode(): at for at, file in reversed(list(enumerate(one.files)))}
        for name, one in inputs.items()
    }


def input_rows(index: Any) -> Any:
    """The source, file and row of each document, and then of each file that was joined into one."""
    import pyarrow.compute as pc

    own = index.select(["source", "file", "row"])
    if FILES not in index.schema.names:
        return own
    lists = index[FILES].combine_chunks()
    files, rows, *_ = lists.flatten().flatten()
    return pa.concat_tables(
        [own, pa.table([own["source"].take(pc.list_parent_indices(lists)), files, rows], own.schema)]
    )


def addresses_in(index: Any, paths: Paths) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each row: its source's number, and its address there."""
    sources, files = (index[name].combine_chunks().dictionary_encode() for name in ("source", "file"))
    names, file_names, numbers = sources.dictionary.to_pylist(), files.dictionary.to_pylist(), list(paths)
    codes = sources.indices.to_numpy().astype(np.int64) * len(file_names) + files.indices.to_numpy()
    pairs, places = np.unique(codes, return_inverse=True)
    named = [(names[pair // len(file_names)], file_names[pair % len(file_names)]) for pair in pairs.tolist()]
    found = np.array([(numbers.index(name), paths[name][file]) for name, file in named], np.int64).reshape(-1, 2)
    return found[places, 0], (found[places, 1] << ROW_BITS) + index["row"].to_numpy()
