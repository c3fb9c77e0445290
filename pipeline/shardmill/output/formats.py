"""The shard formats. Every one is a header, which may be empty, then the tokens; some add files beside it.

Where a format indexes documents, one that crosses a shard's end is listed in each shard, by the stretch that is there.
"""

import csv
import io
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.progress import brief

LLMC_HEADERS = {2: (20240520, 1), 4: (20240801, 7)}  # magic number and version, by bytes per token
MEGATRON_TYPES = {2: 8, 4: 4}  # uint16 and int32: it has no uint32, and no id reaches 2**31
NPY_HEADER_BYTES = 128
# Beside a packed shard, two bits for each token: whether a piece or padding starts there, and whether it is padding.
EDGES = ".edges"


class Contents(NamedTuple):
    """The documents, or stretches of them, in one shard."""

    bounds: NDArray[np.uint32]  # from 0 to the shard's number of tokens
    width: int  # bytes per token
    describe: Callable[[], Iterable[Any]]  # gives Arrow tables with the index's columns
    tokenizer: str | None  # its name


class Format(NamedTuple):
    suffix: str
    header: Callable[[int, int], bytes] = lambda tokens, width: b""
    sidecars: Mapping[str, Callable[[Contents], Iterable[Any]]] = {}
    mask_suffix: str = ".mask"  # a byte for each token: 1 if it is trained on
    rows_suffix: str | None = None  # of the file with labelled rows, which rows.py writes
    reads_masks: bool = True  # the program that the format is for

    @property
    def suffixes(self) -> list[str]:
        return [self.suffix, *self.sidecars, self.mask_suffix, EDGES, self.rows_suffix or self.suffix]


def _llmc_header(tokens: int, width: int) -> bytes:
    return struct.pack("<3i", *LLMC_HEADERS[width], tokens).ljust(256 * 4, b"\0")


def _npy_header(tokens: int, width: int) -> bytes:
    """Spelt out, because NumPy's own padding has changed between its releases."""
    fields = f"{{'descr': '<u{width}', 'fortran_order': False, 'shape': ({tokens},), }}".encode()
    return (b"\x93NUMPY\x01\x00" + struct.pack("<H", NPY_HEADER_BYTES - 10) + fields).ljust(
        NPY_HEADER_BYTES - 1
    ) + b"\n"


def _megatron_index(contents: Contents) -> Iterator[Any]:
    count = len(contents.bounds) - 1
    yield b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, MEGATRON_TYPES[contents.width], count, count + 1)
    yield np.diff(contents.bounds).astype("<i4")
    yield contents.bounds[:-1].astype("<i8") * contents.width
    yield np.arange(count + 1, dtype="<i8")


def _datatrove_metadata(contents: Contents) -> Iterator[bytes]:
    tokens, name = int(contents.bounds[-1]), contents.tokenizer or "tokenizer/tokenizer.json"
    yield f"{name}|{contents.width}\n{tokens}\n{brief(tokens, (' T', ' kT', ' MT', ' GT'))}".encode()


def _olmo_table(contents: Contents) -> Iterator[bytes]:
    first, gzip = 0, zlib.compressobj(6, wbits=31)
    for table in contents.describe():
        text, bounds = io.StringIO(), contents.bounds[first : (first := first + len(table)) + 1].tolist()
        files, rows, ids = (table[name].to_pylist() for name in ("file", "row", "id"))
        csv.writer(text).writerows(zip(bounds[:-1], bounds[1:], ids, files, (row + 1 for row in rows), strict=True))
        yield gzip.compress(text.getvalue().encode())
    yield gzip.flush()


FORMATS = {
    "llmc": Format(".bin", _llmc_header),
    "raw": Format(".bin"),
    "npy": Format(".npy", _npy_header, reads_masks=False),
    "megatron": Format(".bin", sidecars={".idx": _megatron_index}, reads_masks=False),
    "datatrove": Format(
        ".ds",
        sidecars={
            ".ds.index": lambda contents: [contents.bounds[1:].astype("<u8")],
            ".ds.metadata": _datatrove_metadata,
        },
        mask_suffix=".ds.loss",
        reads_masks=False,
    ),
    "olmo": Format(".npy", sidecars={".csv.gz": _olmo_table}),
    "parquet": Format(".parquet", rows_suffix=".parquet"),
    "axolotl": Format(".bin", rows_suffix=".parquet"),
    "llama-factory": Format(".bin", rows_suffix=".arrow"),
}
FOUND_BY_END_TOKEN = ("megatron", "datatrove", "olmo")  # their readers find documents so
