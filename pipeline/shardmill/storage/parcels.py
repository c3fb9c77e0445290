"""Arrow tables in checked files, by which tasks send rows to one another through the work folder."""

import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, read_array
from shardmill.texts import as_numpy, integers

FETCHES = 32
Outbox = list[list[int]]  # a destination, a start and a stop for each parcel of a file


class Parcel(NamedTuple):
    location: Location
    start: int
    stop: int

    def read(self) -> Any:
        data = read_array(self.location, self.start, self.stop - self.start, np.uint8)
        return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def put(writer: CheckedWriter, table: Any) -> list[int]:
    """Returns its start and stop."""
    start, stream = writer.size, pa.BufferOutputStream()
    with pa.ipc.new_stream(stream, table.schema) as arrow:
        arrow.write_table(table.combine_chunks())
    writer.write(np.frombuffer(stream.getvalue(), np.uint8))
    return [start, writer.size]


def by_destination(destinations: NDArray[Any]) -> Iterable[tuple[int, NDArray[np.int64]]]:
    """Each destination, with its places in their order."""
    order = np.argsort(destinations.astype(np.min_scalar_type(destinations.max(initial=0))), kind="stable")
    edges = [0, *(np.flatnonzero(np.diff(destinations[order])) + 1).tolist(), len(order)]
    return ((int(destinations[order[low]]), order[low:high]) for low, high in itertools.pairwise(edges) if high)


def send(writer: CheckedWriter, table: Any, destinations: NDArray[Any]) -> Outbox:
    return [[to, *put(writer, table.take(integers(places)))] for to, places in by_destination(destinations)]


def receive(parcels: Sequence[Parcel]) -> list[Any]:
    if not parcels or not parcels[0].location.remote:
        return [parcel.read() for parcel in parcels]
    with ThreadPoolExecutor(FETCHES) as pool:
        return list(pool.map(Parcel.read, parcels))


def column_of(tables: Sequence[Any], name: str, dtype: Any) -> NDArray[Any]:
    return np.concatenate([np.zeros(0, dtype), *(as_numpy(table[name]).view(dtype) for table in tables)])
