"""Plain text with one document in each file. A unit is a group of files, and a row is a file's place in it."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardmill.sources.streams import file_chunks
from shardmill.sources.units import BATCH_BYTES, Rows, Unit, too_large
from shardmill.storage import Entry
from shardmill.texts import MAX_DOCUMENT_BYTES, from_bytes


def cut(whole: Unit, target: int) -> list[Unit]:
    return [whole]


def _document(entry: Entry, encoding: str) -> bytes:
    text = bytearray()
    for chunk in file_chunks(entry, encoding):
        text += chunk
        if len(text) > MAX_DOCUMENT_BYTES:
            raise too_large(entry.location.url)
    return bytes(text).replace(b"\r\n", b"\n")


def read(unit: Unit) -> Iterator[Rows]:
    texts, size = [], 0
    for number, entry in enumerate(unit.files, 1):
        texts.append(_document(entry, unit.reading.encoding))
        size += entry.size
        if size >= BATCH_BYTES or number == len(unit.files):
            yield Rows(from_bytes(texts, pa.large_binary()), np.arange(number - len(texts), number), number, size)
            texts, size = [], 0
