"""Decodes the usual parquet column of texts, at twice Arrow's speed: snappy pages, plain or with a dictionary.

Anything else, and anything that looks wrong, raises Unusual. Arrow then reads the column, and names any damage.
"""

import struct
import zlib
from collections.abc import Iterator
from typing import Any

import cramjam
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.texts import Texts, from_buffers, pooled, spans, starts_of, take

MAX_PAGE_BYTES = 64 << 20
LEAST_MEAN_BYTES = 400  # Python finds each text in a page, which does not pay for short ones
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY = 0, 2, 3, 8
# The numbers of the fields of a page's header, and of the header of its own kind inside that.
KIND, SIZE, STORED_SIZE, CRC, DATA_HEADER, DICTIONARY_HEADER, DATA_HEADER_2 = 1, 2, 3, 4, 5, 7, 8
COUNT, ENCODING, LEVELS_ENCODING = 1, 2, 3
NULLS_2, ENCODING_2, LEVELS_SIZE_2, REPEATS_SIZE_2, IS_COMPRESSED_2 = 2, 4, 5, 6, 7
# Types in Thrift's compact protocol.
TRUE, FALSE, INT32, INT64, BINARY, STRUCT = 1, 2, 5, 6, 8, 12

_length_at = struct.Struct("<I").unpack_from


class Unusual(Exception):
    pass


def _expect(condition: object) -> None:
    if not condition:
        raise Unusual


class _Cursor:
    def __init__(self, data: Any) -> None:
        self.data, self.at = memoryview(data).cast("B"), 0

    def take(self, size: int) -> memoryview:
        _expect(0 <= size <= len(self.data) - self.at)
        self.at += size
        return self.data[self.at - size : self.at]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            value |= ((byte := self.take(1)[0]) & 0x7F) << shift
            if byte < 0x80:
                return value
        raise Unusual

    def struct(self, depth: int = 0) -> dict[int, Any]:
        fields, number = dict[int, Any](), 0
        while byte := self.take(1)[0]:
            number, kind = number + (byte >> 4), byte & 15
            _expect(byte >> 4 and depth < 4 and kind in (TRUE, FALSE, INT32, INT64, BINARY, STRUCT))
            if kind in (INT32, INT64):
                zigzag = self.varint()
                fields[number] = zigzag >> 1 ^ -(zigzag & 1)
            elif kind == BINARY:
                self.take(self.varint())
            elif kind == STRUCT:
                fields[number] = self.struct(depth + 1)
            else:
                fields[number] = kind == TRUE
        return fields

    def small_numbers(self, count: int, bits: int) -> NDArray[np.int64]:
        """Runs of one value, and runs that are bit-packed."""
        _expect(bits <= 32)
        runs, found = [np.zeros(0, np.int64)], 0
        while found < count:
            length, is_packed = divmod(self.varint(), 2)
            _expect(0 < length <= count + 8)
            if is_packed:
                packed = np.unpackbits(np.frombuffer(self.take(length * bits), np.uint8), bitorder="little")
                runs.append(packed.reshape(8 * length, bits) @ (1 << np.arange(bits)))
            else:
                runs.append(np.full(length, int.from_bytes(self.take(-(-bits // 8)), "little")))
            found += len(runs[-1])
        return np.concatenate(runs)[:count]

    def texts(self, count: int) -> Texts:
        """Each text stands after its length. The result has those at its even places, and the texts at the odd."""
        data, at, edges = self.data, self.at, [self.at]
        _expect(len(data) - at >= count * LEAST_MEAN_BYTES or count < 64)
        for _ in range(count):
            edges += (at + 4, at := at + 4 + _length_at(data, at)[0])
        _expect(at <= len(data))
        return from_buffers(data, np.array(edges), pa.large_binary())


def _decompressed(packed: memoryview, size: int) -> _Cursor:
    _expect(0 <= size <= MAX_PAGE_BYTES)
    page = pooled(size, np.uint8)
    _expect(cramjam.snappy.decompress_raw_into(packed, page.data) == size)
    return _Cursor(page)


def _values(header: dict[int, Any], packed: memoryview, is_nullable: bool) -> tuple[int, int, _Cursor]:
    """Of a data page without nulls: how many it has, their encoding, and their bytes."""
    if header[KIND] == DATA_PAGE_2:
        own = header[DATA_HEADER_2]
        _expect(own[NULLS_2] == own[REPEATS_SIZE_2] == 0 <= (skip := own[LEVELS_SIZE_2]))
        is_compressed = own.get(IS_COMPRESSED_2, True)
        page = _decompressed(packed[skip:], header[SIZE] - skip) if is_compressed else _Cursor(packed[skip:])
        return own[COUNT], own[ENCODING_2], page
    own, page = header[DATA_HEADER], _decompressed(packed, header[SIZE])
    _expect(header[KIND] == DATA_PAGE and 0 <= own[COUNT] <= MAX_PAGE_BYTES)
    if is_nullable:
        levels = _Cursor(page.take(_length_at(page.take(4))[0]))
        _expect(own[LEVELS_ENCODING] == RLE and np.all(levels.small_numbers(own[COUNT], 1) == 1))
    return own[COUNT], own[ENCODING], page


def _batches(chunk: Any, is_nullable: bool, batch_bytes: int) -> Iterator[Texts]:
    stored, dictionary = _Cursor(chunk), None
    while stored.at < len(stored.data):
        header = stored.struct()
        packed = stored.take(header[STORED_SIZE])
        _expect(CRC not in header or zlib.crc32(packed) == header[CRC] % 2**32)
        if header[KIND] == DICTIONARY_PAGE:
            _expect(header[DICTIONARY_HEADER][ENCODING] in (PLAIN, PLAIN_DICTIONARY))
            dictionary = _decompressed(packed, header[SIZE]).texts(header[DICTIONARY_HEADER][COUNT])
            continue
        count, encoding, page = _values(header, packed, is_nullable)
        _expect(0 <= count <= MAX_PAGE_BYTES)
        if encoding == PLAIN:
            values, numbers = page.texts(count), np.arange(count)
        else:
            _expect(encoding in (PLAIN_DICTIONARY, RLE_DICTIONARY) and dictionary is not None)
            values, numbers = dictionary, page.small_numbers(count, page.take(1)[0])
        sizes = np.diff(np.frombuffer(values.buffers()[1], np.int64))[2 * numbers + 1]
        for first, last in spans(starts_of(sizes), batch_bytes):
            yield take(values, 2 * numbers[first:last] + 1)


def is_usual(column: Any, schema: Any) -> bool:
    """For a column chunk's metadata and its column's schema."""
    is_flat = schema.max_repetition_level == 0 and schema.max_definition_level <= 1
    is_long = column.total_uncompressed_size >= column.num_values * LEAST_MEAN_BYTES
    is_text = column.physical_type == "BYTE_ARRAY" and schema.logical_type.type != "JSON"
    return is_flat and is_long and is_text and column.compression == "SNAPPY"


def read_chunk(chunk: Any, rows: int, is_nullable: bool, batch_bytes: int) -> Iterator[Texts]:
    """The texts of a column chunk's bytes."""
    try:
        for texts in _batches(chunk, is_nullable, batch_bytes):
            _expect((rows := rows - len(texts)) >= 0)
            yield texts
    except (KeyError, IndexError, TypeError, struct.error, cramjam.DecompressionError) as error:
        raise Unusual from error
    _expect(rows == 0)
