"""Files of which any range can be read and checked without reading the rest.

The content is cut into blocks. Each is followed by its XXH3 hash, seeded with its number so that a block in the wrong
place fails too. The content ends with a JSON footer and that footer's length as a uint64.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_digest

from shardmill.errors import DamagedFile
from shardmill.storage.base import Borrow, Location, MissingFile, Sink

BLOCK = 1 << 15
HASH = 8
STORED_BLOCK = BLOCK + HASH
REMOTE_GAP = 1 << 19  # fetching this much that is not needed costs less than another request
STEP = 256 * BLOCK  # the most that one request reads


class CheckedWriter:
    def __init__(self, sink: Sink) -> None:
        self.size = 0
        self.footer: dict[str, Any] = {}
        self._sink = sink
        self._blocks = 0
        self._tail = b""

    def write(self, data: bytes | NDArray[Any]) -> None:
        view = (
            memoryview(data) if isinstance(data, bytes) else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        )
        self.size += len(view)
        room = BLOCK - len(self._tail)
        self._tail += view[:room]
        if len(self._tail) < BLOCK:
            return
        self._emit(memoryview(self._tail))
        whole = room + (len(view) - room) // BLOCK * BLOCK
        self._emit(view[room:whole])
        self._tail = bytes(view[whole:])

    def _emit(self, view: memoryview) -> None:
        for start in range(0, len(view), BLOCK):
            self._sink.write(block := view[start : start + BLOCK])
            self._sink.write(xxh3_64_digest(block, self._blocks))
            self._blocks += 1

    def finish(self) -> None:
        footer = json.dumps(self.footer).encode()
        self.write(footer + len(footer).to_bytes(8, "little"))
        self._emit(memoryview(self._tail))


@contextmanager
def create_checked(location: Location, durable: bool = False) -> Iterator[CheckedWriter]:
    """Write content, and fill in the writer's `footer`."""
    with location.create(durable) as sink:
        writer = CheckedWriter(sink)
        yield writer
        writer.finish()


@contextmanager
def _opened(location: Location) -> Iterator[Borrow]:
    try:
        with location.lending() as borrow:
            yield borrow
    except MissingFile:
        raise DamagedFile(location.url) from None


def _check(location: Location, stored: memoryview, first: int, size: int) -> None:
    """`stored` starts with block `first`, and must hold `size` bytes of content."""
    blocks = -(-size // BLOCK)
    if len(stored) < size + blocks * HASH:
        raise DamagedFile(location.url)
    for number in range(blocks):
        block = stored[number * STORED_BLOCK : (number + 1) * STORED_BLOCK]
        if xxh3_64_digest(block[:-HASH], first + number) != block[-HASH:]:
            raise DamagedFile(location.url)


def _copy_content(stored: NDArray[np.uint8], skip: int, target: NDArray[np.uint8]) -> None:
    """In three copies, whatever the number of blocks."""
    head = min(len(target), BLOCK - skip)
    whole, tail = divmod(len(target) - head, BLOCK)
    later = stored[STORED_BLOCK:]
    target[:head] = stored[skip : skip + head]
    target[head : head + whole * BLOCK].reshape(whole, BLOCK)[:] = later[: whole * STORED_BLOCK].reshape(
        whole, STORED_BLOCK
    )[:, :BLOCK]
    target[head + whole * BLOCK :] = later[whole * STORED_BLOCK :][:tail]


def _fill(location: Location, borrow: Borrow, start: int, target: NDArray[Any]) -> None:
    room = target.reshape(-1).view(np.uint8)
    while len(room):
        first, skip = divmod(start, BLOCK)
        size = min(STEP, skip + len(room))
        stored = borrow(first * STORED_BLOCK, (first - (-size // BLOCK)) * STORED_BLOCK)
        _check(location, stored, first, size)
        _copy_content(np.frombuffer(stored, np.uint8), skip, room[: size - skip])
        room, start = room[size - skip :], start + size - skip


def read_many(location: Location, wanted: Sequence[tuple[int, NDArray[Any]]]) -> None:
    """Fills each contiguous array with the content at its byte. Those that lie close together share a request."""
    gap = REMOTE_GAP if location.remote else BLOCK
    groups: list[list[tuple[int, NDArray[Any]]]] = []
    stop = 0
    for start, target in sorted((pair for pair in wanted if pair[1].size), key=lambda pair: pair[0]):
        is_large = not location.remote and target.nbytes > BLOCK  # which would only be copied twice
        if not groups or is_large or start - stop > gap or start + target.nbytes - groups[-1][0][0] > STEP:
            groups.append([])
        groups[-1].append((start, target))
        stop = start + target.nbytes
    with _opened(location) as borrow:
        for group in groups:
            if len(group) == 1:
                _fill(location, borrow, *group[0])
                continue
            first = group[0][0]
            data = np.empty(max(start + target.nbytes for start, target in group) - first, np.uint8)
            _fill(location, borrow, first, data)
            for start, target in group:
                target.reshape(-1).view(np.uint8)[:] = data[start - first : start - first + target.nbytes]


def read_array(location: Location, start: int, count: int, dtype: Any) -> NDArray[Any]:
    array = np.empty(count, dtype)
    read_many(location, [(start, array)])
    return array


def read_footer(location: Location, check_all: bool = False) -> dict[str, Any]:
    entry = location.stat()
    size = 0 if entry is None else entry.size - HASH * -(-entry.size // STORED_BLOCK)
    if size < 8:
        raise DamagedFile(location.url)
    if check_all:
        with _opened(location) as borrow:
            for first in range(0, -(-size // BLOCK), STEP // BLOCK):
                stored = borrow(first * STORED_BLOCK, (first + STEP // BLOCK) * STORED_BLOCK)
                _check(location, stored, first, min(STEP, size - first * BLOCK))
    length = int.from_bytes(read_array(location, size - 8, 8, np.uint8).tobytes(), "little")
    try:
        # A file that was cut at the end of a block has valid blocks, and no footer.
        footer = (
            json.loads(read_array(location, size - 8 - length, length, np.uint8).tobytes())
            if length < size - 7
            else None
        )
    except ValueError:
        footer = None
    if not isinstance(footer, dict):
        raise DamagedFile(location.url)
    return footer


class Arrays(NamedTuple):
    notes: dict[str, Any]  # JSON values
    arrays: dict[str, NDArray[Any]]


def write_arrays(
    location: Location, notes: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]], durable: bool = False
) -> None:
    with create_checked(location, durable) as writer:
        places = {}
        for name, array in arrays.items():
            places[name] = [writer.size, array.dtype.str, array.shape]
            writer.write(array)
        writer.footer = {"facts": notes, "arrays": places}


def read_arrays(location: Location) -> Arrays:
    footer = read_footer(location)
    arrays = {}
    for name, (start, dtype, shape) in footer["arrays"].items():
        arrays[name] = np.empty(shape, dtype)
        read_many(location, [(start, arrays[name])])
    return Arrays(footer["facts"], arrays)
