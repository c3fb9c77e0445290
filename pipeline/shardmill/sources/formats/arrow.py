"""Arrow IPC files and streams, the second of which `save_to_disk` writes. A local one is cut by record batch."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from shardmill.errors import ShardmillError, first_line
from shardmill.sources.formats.columns import find_columns, group_into_units, rows_of
from shardmill.sources.units import BATCH_BYTES, Rows, Unit

FILE_MAGIC = b"ARROW1"
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextmanager
def _opened(unit: Unit) -> Iterator[tuple[list[tuple[str, ...]], Iterator[Any]]]:
    """The columns' paths, and the unit's batches."""
    location, size, version = unit.file
    is_file = location.read(0, len(FILE_MAGIC), version) == FILE_MAGIC
    try:
        if not is_file and location.read(max(0, size - len(END_OF_STREAM)), size, version) != END_OF_STREAM:
            raise OSError("it has no end mark")  # Arrow reads a stream that was cut between batches as whole
        raw: Any = location.open(unit.file)
        with raw, io.BufferedReader(raw, BATCH_BYTES) if location.remote else pa.memory_map(location.url) as source:
            reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)
            batches: Iterator[Any]
            if is_file:
                batches = map(reader.get_batch, range(reader.num_record_batches)[unit.start : unit.stop])
            else:
                batches = itertools.islice(reader, unit.start, unit.stop)
            yield find_columns(reader.schema, unit.reading, location), batches
    except (pa.ArrowException, OSError) as error:
        raise ShardmillError(
            f"{location} is not an Arrow file, or is cut short or damaged ({first_line(error)}). Fetch or write it "
            "again."
        ) from error


def cut(whole: Unit, target: int) -> list[Unit]:
    if whole.file.location.remote:
        return [whole]
    with _opened(whole) as (paths, batches):
        return group_into_units(whole, [(len(batch), batch.column(paths[0][0]).nbytes) for batch in batches], target)


def _in_bounds(batch: Any) -> Any:
    """Offsets come straight from the file, and must not lead a kernel out of its buffer."""
    for column in batch.columns:
        if column.type in (pa.string(), pa.large_string()):  # whether it is UTF-8 is settled row by row
            column = column.view(pa.binary() if column.type == pa.string() else pa.large_binary())
        column.validate(full=True)
    return batch


def read(unit: Unit) -> Iterator[Rows]:
    with _opened(unit) as (paths, batches):
        names = list(dict.fromkeys(path[0] for path in paths))
        yield from rows_of((_in_bounds(batch.select(names)) for batch in batches), paths, unit)
