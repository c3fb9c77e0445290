"""Arrow IPC files and streams, the second of which `save_to_disk` writes. A local one is cut by record batch."""

import io
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from shardmill.sources.formats.columns import Paths, find_columns, group_into_units, rows_of, text_paths, unreadable
from shardmill.sources.units import BATCH_BYTES, Rows, Unit

FILE_MAGIC = b"ARROW1"
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def _stream_batches(reader: Any, source: Any, unit: Unit) -> Iterator[Any]:
    """Reaches a local unit's first batch through a map, which passes over the earlier ones without reading them."""
    if not unit.start or isinstance(source, pa.MemoryMappedFile):
        return itertools.islice(reader, unit.start, unit.stop)
    with pa.memory_map(unit.file.location.url) as skimmed:
        reader_of_map = pa.ipc.open_stream(skimmed)
        for _ in itertools.islice(reader_of_map, unit.start):
            pass
        if reader_of_map.stats.num_dictionary_batches:  # later batches need those, so nothing can be passed over
            return itertools.islice(reader, unit.start, unit.stop)
        offset = skimmed.tell()
    source.seek(offset)
    return itertools.islice(reader, (unit.stop or 0) - unit.start)


@contextmanager
def _opened(unit: Unit, mapped: bool = False) -> Iterator[tuple[Paths, Iterator[Any]]]:
    """The columns' paths, and the unit's batches.

    A `mapped` file is skimmed without being read. But touching a map kills the process if the file has been cut.
    """
    location, size, version = unit.file.location, unit.file.size, unit.file.version
    is_file = location.read(0, len(FILE_MAGIC), version) == FILE_MAGIC
    try:
        if not is_file and location.read(max(0, size - len(END_OF_STREAM)), size, version) != END_OF_STREAM:
            raise OSError("it has no end mark")  # Arrow reads a stream that was cut between batches as whole
        raw: Any = location.open(unit.file)
        local = pa.memory_map if mapped else pa.OSFile
        with raw, io.BufferedReader(raw, BATCH_BYTES) if location.remote else local(location.url) as source:
            reader = (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)
            batches: Iterator[Any]
            if is_file:
                batches = map(reader.get_batch, range(reader.num_record_batches)[unit.start : unit.stop])
            else:
                batches = _stream_batches(reader, source, unit)
            yield find_columns(reader.schema, unit.view, location), batches
    except (pa.ArrowException, OSError) as error:
        raise unreadable(unit.file, location, "an Arrow file", error) from error


def cut(whole: Unit, target: int) -> list[Unit]:
    if whole.file.location.remote:
        return [whole]
    with _opened(whole, mapped=True) as (paths, batches):
        names = {path[0] for path in text_paths(paths, whole.view)}
        sizes = [(len(batch), sum(batch.column(name).nbytes for name in names)) for batch in batches]
        return group_into_units(whole, sizes, target)


def _in_bounds(batch: Any) -> Any:
    """Offsets come straight from the file, and must not lead a kernel out of its buffer."""
    for column in batch.columns:
        if column.type in (pa.string(), pa.large_string()):  # whether it is UTF-8 is settled row by row
            column = column.view(pa.binary() if column.type == pa.string() else pa.large_binary())
        column.validate(full=True)
    return batch


def read(unit: Unit) -> Iterator[Rows]:
    with _opened(unit) as (paths, batches):
        if () not in paths.all:
            batches = (batch.select(list(dict.fromkeys(path[0] for path in paths.all))) for batch in batches)
        yield from rows_of(map(_in_bounds, batches), paths, unit)
