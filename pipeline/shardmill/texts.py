"""Arrow string arrays, seen as bytes and offsets."""

import mmap
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Texts = Any  # a pa.LargeStringArray, or a pa.LargeBinaryArray where the bytes are not yet known to be UTF-8
MAX_DOCUMENT_BYTES = 256 << 20
PADDING = 32


def buffers(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The bytes, and the offsets of the texts in them, without a copy. The first offset need not be zero."""
    if not len(texts):
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = texts.buffers()
    return np.frombuffer(data or b"", np.uint8), np.frombuffer(offsets, np.int64, len(texts) + 1, texts.offset * 8)


def read_only(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """As `buffers`, but always of one type, so that a kernel is compiled once."""
    data, offsets = buffers(texts)
    data.flags.writeable = offsets.flags.writeable = False
    return data, offsets


def from_buffers(data: Any, offsets: NDArray[Any], kind: Any = None) -> Texts:
    """The reverse of `buffers`. Nothing is validated."""
    held = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(kind or pa.large_string(), len(offsets) - 1, held)


def from_bytes(values: Sequence[bytes | None], kind: Any = None) -> Texts:
    texts = from_buffers(b"".join(filter(None, values)), starts_of([len(value or b"") for value in values]), kind)
    if None not in values:
        return texts
    present = pa.py_buffer(np.packbits([value is not None for value in values], bitorder="little"))
    return pa.Array.from_buffers(texts.type, len(texts), [present, *texts.buffers()[1:]])


def pooled(count: int, dtype: Any) -> NDArray[Any]:
    """As `np.empty`, from Arrow's pool. That reuses freed memory, where fresh pages would each cost a fault."""
    return np.frombuffer(pa.allocate_buffer(int(count) * np.dtype(dtype).itemsize), dtype)


def padded(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """A copy of the bytes that kernels may read past the end of, and the texts' bounds there."""
    data, offsets = buffers(texts)
    text = pooled(offsets[-1] - offsets[0] + PADDING, np.uint8)
    text[:-PADDING], text[-PADDING:] = data[offsets[0] : offsets[-1]], 0
    return text, offsets - offsets[0]


def untouched(count: int, dtype: Any) -> NDArray[Any]:
    """Zeros, which take memory only where they are used."""
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE), dtype)


def nulls(texts: Texts) -> NDArray[np.bool_]:
    if not texts.null_count:
        return np.zeros(len(texts), bool)
    present = np.unpackbits(np.frombuffer(texts.buffers()[0], np.uint8), bitorder="little")
    return present[texts.offset : texts.offset + len(texts)] == 0


def sizes(texts: Texts) -> NDArray[np.int64]:
    return np.diff(buffers(texts)[1])


def starts_of(lengths: Any) -> NDArray[np.int64]:
    """Where each of some adjoining stretches starts, and where the last one ends."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def integers(values: NDArray[Any]) -> Any:
    """An Arrow int64 array. `pa.array` would import pandas, which costs each worker half a second."""
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(np.ascontiguousarray(values, np.int64))])


def as_numpy(values: Any) -> NDArray[Any]:
    """Of Arrow integers or booleans without nulls. `to_numpy` would import pandas too."""
    if isinstance(values, pa.ChunkedArray):
        values = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    data, own = values.buffers()[1] or b"", slice(values.offset, values.offset + len(values))
    if values.type == pa.bool_():
        return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[own].view(bool)
    return np.frombuffer(memoryview(data).toreadonly(), str(values.type), own.stop)[own]


def take(texts: Texts, places: NDArray[Any]) -> Texts:
    return texts.take(integers(places))


def is_utf8(texts: Texts) -> bool:
    try:
        texts.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def character_starts(data: NDArray[np.uint8], places: NDArray[np.int64], stop: int) -> NDArray[np.int64]:
    """Moves places in UTF-8 that ends at `stop` back to where their characters start."""
    for _ in range(3):
        places = places - ((places < stop) & (data[np.minimum(places, stop - 1)] & 0xC0 == 0x80))
    return places


def spans(offsets: NDArray[np.int64], most: int) -> Iterator[tuple[int, int]]:
    """Ranges of adjoining texts that hold at most `most` bytes, or else a single text."""
    first = 0
    while first < len(offsets) - 1:
        last = max(first + 1, int(np.searchsorted(offsets, offsets[first] + most, "right")) - 1)
        yield first, last
        first = last


def with_line_feeds(texts: Texts) -> Texts:
    """In place of CRLF, and of a lone CR."""
    data, offsets = buffers(texts)
    if not (data[offsets[0] : offsets[-1]] == ord("\r")).any():
        return texts
    import pyarrow.compute as pc

    return pc.replace_substring(pc.replace_substring(texts, "\r\n", "\n"), "\r", "\n")


def hashes_of(texts: Texts) -> NDArray[np.uint64]:
    data, offsets = buffers(texts)
    view = data.data
    return np.array([xxh3_64_intdigest(view[start:stop]) for start, stop in pairwise(offsets.tolist())], np.uint64)


def joined_with(separator: bytes, columns: Sequence[Texts | bytes], count: int) -> Texts:
    """Row by row, as bytes. A null counts as empty."""
    import pyarrow.compute as pc

    binary = pa.large_binary()
    given = [pa.scalar(one, binary) if isinstance(one, bytes) else one.cast(binary) for one in columns]
    joined = pc.binary_join_element_wise(*given, pa.scalar(separator, binary), null_handling="replace")
    return pa.repeat(joined, count) if isinstance(joined, pa.Scalar) else joined
