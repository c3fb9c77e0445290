"""Plain text with one document in each file. A unit is a group of files, and a row is a file's place in it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_intdigest

from shardmill.sources.formats.text import refuse_columns
from shardmill.sources.streams import NotText, file_chunks
from shardmill.sources.units import BATCH_BYTES, Rows, Unit, too_large
from shardmill.storage import Entry
from shardmill.texts import MAX_DOCUMENT_BYTES, from_bytes, spans, starts_of


def group_ranges(files: Sequence[Entry], usual_files: int, most_bytes: int) -> Iterator[tuple[int, int]]:
    """A group ends where a file's name says so, so that adding a file changes only its own group."""
    first = size = 0
    for stop, entry in enumerate(files, 1):
        size += entry.size
        ends = xxh3_64_intdigest(entry.location.name.encode(errors="replace")) % usual_files == 0
        if ends or size >= most_bytes or stop - first >= 8 * usual_files or stop == len(files):
            yield first, stop
            first, size = stop, 0


def group(like: Unit, files: Sequence[Entry], first: int) -> Unit:
    return replace(like, files=tuple(files), file_number=first, size=sum(file.size for file in files), rows=len(files))


def cut(whole: Unit, target: int) -> list[Unit]:
    refuse_columns(whole)
    if whole.size < 2 * target:
        return [whole]
    edges = spans(starts_of([file.size for file in whole.files]), target)
    return [group(whole, whole.files[first:stop], whole.file_number + first) for first, stop in edges]


def _document(entry: Entry, encoding: str) -> bytes:
    text = bytearray()
    for chunk in file_chunks(entry, encoding):
        text += chunk
        if len(text) > MAX_DOCUMENT_BYTES:
            raise too_large(entry.location.url)
    return bytes(text).replace(b"\r\n", b"\n")


def read(unit: Unit) -> Iterator[Rows]:
    texts, broken, size = list[bytes | None](), dict[int, str](), 0
    for number, entry in enumerate(unit.files, 1):
        try:
            texts.append(_document(entry, unit.reading.encoding))
        except NotText as error:
            broken[len(texts)] = f"the file {error.what}"
            texts.append(None)
        size += entry.size
        if size >= BATCH_BYTES or number == len(unit.files):
            numbers = np.arange(number - len(texts), number)
            yield Rows(from_bytes(texts, pa.large_binary()), numbers, number, size, broken=broken)
            texts, broken, size = [], {}, 0
