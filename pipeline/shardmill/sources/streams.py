"""The bytes of a text file as UTF-8, whatever its compression and encoding, in blocks of whole lines."""

import codecs
import io
import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError, first_line
from shardmill.signatures import not_text
from shardmill.sources import compression
from shardmill.sources.units import BATCH_BYTES, RowSize, Unit, too_large
from shardmill.storage import Entry

HEAD_BYTES = 1 << 18
USUAL_RATIO = 4
NEWLINE = ord("\n")

# A byte that is wrong in a legacy encoding comes out as 0xFF, which is wrong in UTF-8, so one rule serves both.
codecs.register_error("shardmill", lambda error: ("\udcff" * (error.end - error.start), error.end))


class NotText(ShardmillError):
    def __init__(self, url: str, what: str) -> None:
        super().__init__(url, what)
        self.what = what

    def __str__(self) -> str:
        return f"{self.args[0]} {self.what}."


def _check_is_text(entry: Entry, head: bytes) -> None:
    if what := not_text(head):
        raise NotText(entry.location.url, what)


def check_content(entry: Entry) -> None:
    """Raises NotText for a file of a known kind that is no text, whether or not it is compressed."""
    _check_is_text(entry, next(_stored_chunks(entry), b""))


@contextmanager
def decompressed(entry: Entry) -> Iterator[Any]:
    with io.BufferedReader(entry.location.open(entry), max(16, min(entry.size, 2 * BATCH_BYTES))) as raw:  # type: ignore[type-var]
        decompressor = compression.decompressor(raw.peek(16)[:16])
        yield decompressor(raw) if decompressor else raw


def _stored_chunks(entry: Entry) -> Iterator[bytes]:
    with decompressed(entry) as stream:
        is_plain, lines = isinstance(getattr(stream, "raw", None), io.RawIOBase), 0
        size = min(BATCH_BYTES, entry.size + 1) if is_plain else BATCH_BYTES
        try:
            while chunk := stream.read(size):
                lines += 0 if is_plain else chunk.count(b"\n")
                yield chunk
        except compression.ERRORS as error:
            raise ShardmillError(
                f"{entry.location}, after line {lines:,}: the file is cut short or damaged ({first_line(error)}). "
                "Fetch or write it again."
            ) from error


def _encoding_of(head: bytes, given: str) -> str:
    """Only a byte order mark overrules the config."""
    found = json.detect_encoding(head)
    return found.removesuffix("-sig") if found in ("utf-8-sig", "utf-16", "utf-32") else given


def _as_utf8(chunks: Iterator[bytes], encoding: str, entry: Entry) -> Iterator[bytes]:
    if encoding == "utf-8":
        yield from chunks
        return
    decoder = codecs.getincrementaldecoder(encoding)("shardmill")
    try:
        for chunk in itertools.chain(chunks, [b""]):
            yield decoder.decode(chunk, final=not chunk).encode(errors="surrogateescape")
    except UnicodeError as error:
        raise ShardmillError(f"{entry.location} is not {encoding}: {first_line(error)}. Correct `encoding`.") from error


def _ends_lines_with_cr(head: bytes) -> bool:
    """Universal newlines would also end a line at a CR in a document, in a file whose lines end with LF."""
    return b"\n" not in head and b"\r" in head[:-1]


def file_chunks(entry: Entry, encoding: str) -> Iterator[bytes]:
    """A whole file, without its byte order mark."""
    stored = _stored_chunks(entry)
    head = next(stored, b"")
    if not head:
        return
    _check_is_text(entry, head)
    encoding = _encoding_of(head, encoding)
    if encoding == "utf-8" and len(head) >= 8 and not (any(head[1:64:2]) and any(head[0:64:2])) and any(head[:64]):
        raise ShardmillError(
            f"{entry.location} looks like UTF-16 with no byte order mark. Set `encoding: utf-16-le` or -be."
        )
    chunks = _as_utf8(itertools.chain([head], stored), encoding, entry)
    yield next(chunks).removeprefix(codecs.BOM_UTF8)
    yield from chunks


def _range_chunks(unit: Unit) -> Iterator[bytes]:
    """The lines that start in the unit's range of bytes."""
    assert unit.stop is not None
    location, version = unit.file.location, unit.file.version
    at, started, step = max(0, unit.start - 1), unit.start == 0, 1 << 16
    while at < unit.stop:
        chunk = location.read(at, min(at + BATCH_BYTES, unit.stop), version)
        if not chunk:
            raise location.changed()
        skip = len(codecs.BOM_UTF8) if at == unit.start == 0 and chunk.startswith(codecs.BOM_UTF8) else 0
        at += len(chunk)
        if not started:
            skip = chunk.find(b"\n") + 1
            started = skip > 0
        if started and skip < len(chunk):
            yield chunk[skip:]
    while started and not chunk.endswith(b"\n") and (chunk := location.read(at, at + step, version)):
        at, step = at + len(chunk), min(2 * step, BATCH_BYTES)
        chunk = chunk[: chunk.find(b"\n") + 1 or None]
        yield chunk


def line_blocks(unit: Unit) -> Iterator[bytes]:
    """The unit's text after its `skip_rows` lines, in blocks that each end with a line feed."""
    skipped = unit.reading.skip_rows
    for block in _line_blocks(unit):
        if skipped:
            *passed, block = block.split(b"\n", skipped)
            skipped -= len(passed)
        if block:
            yield block


def _line_blocks(unit: Unit) -> Iterator[bytes]:
    encoding = unit.reading.encoding
    chunks = (
        file_chunks(unit.file, encoding) if unit.stop is None else _as_utf8(_range_chunks(unit), encoding, unit.file)
    )
    held: list[bytes | memoryview] = []
    size, done = RowSize(), 0
    old_mac = None
    for chunk in chunks:
        old_mac = unit.stop is None and _ends_lines_with_cr(chunk) if old_mac is None else old_mac
        chunk = chunk.replace(b"\r", b"\n") if old_mac else chunk
        if end := chunk.rfind(b"\n") + 1:
            yield b"".join([*held, memoryview(chunk)[:end]])
            held, size, done = [], RowSize(), done + 1
        held.append(rest := chunk[end:])
        size.add(rest)
        if size.is_too_large:
            held.clear()
            before = sum(block.count(b"\n") for block in itertools.islice(_line_blocks(unit), done))
            raise too_large(line_place(unit, before))
    if size.stored:
        yield b"".join([*held, b"\n"])


def line_bounds(block: bytes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Where each line starts, and where it ends before its LF or CRLF."""
    data = np.frombuffer(block, np.uint8)
    feeds = np.flatnonzero(data == NEWLINE)
    return np.append(0, feeds[:-1] + 1), feeds - (data[feeds - 1] == ord("\r"))


def lines_starting(entry: Entry, start: int, stop: int) -> int:
    """How many lines start in a range of an uncompressed file."""
    steps = range(max(0, start - 1), stop - 1, BATCH_BYTES)
    feeds = sum(entry.location.read(at, min(at + BATCH_BYTES, stop - 1), entry.version).count(b"\n") for at in steps)
    return feeds + (start == 0 < stop)


def line_place(unit: Unit, line: int) -> str:
    """Names a line that is counted from the unit's start."""
    return f"{unit.file.location}, line {lines_starting(unit.file, 0, unit.start) + line + 1}"


def sized(whole: Unit, target: int) -> tuple[Unit, bool]:
    """The unit with its size once decompressed, and whether it can and should be divided at line feeds."""
    entry, encoding = whole.file, whole.reading.encoding
    if (
        entry.size <= HEAD_BYTES
        and not entry.location.name.lower().endswith(compression.SUFFIXES)
        and entry.size <= target
    ):
        return whole, False
    head = entry.location.read(0, HEAD_BYTES, entry.version)
    if decompressor := compression.decompressor(head):
        stream, size = decompressor(io.BytesIO(head)), 0
        with suppress(*compression.ERRORS):
            while size < 64 * HEAD_BYTES and (chunk := stream.read(1 << 14)):
                size += len(chunk)
        return replace(whole, size=entry.size * size // len(head) or entry.size * USUAL_RATIO), False
    _check_is_text(entry, head)
    stateless = not encoding.startswith(("iso2022", "hz", "utf-7")) and "\n".encode(encoding) == b"\n"
    plain = (
        stateless
        and not whole.reading.skip_rows
        and whole.reading.document_separator is None
        and _encoding_of(head, encoding) == encoding
        and not _ends_lines_with_cr(head)
        and b"\0" not in head[:64]
    )
    return whole, plain and entry.size > target * 3 // 2


def cut_at_lines(whole: Unit, target: int) -> list[Unit]:
    whole, divisible = sized(whole, target)
    size = (whole.stop or whole.file.size) - whole.start
    count = round(size / target)
    if not divisible or count < 2:
        return [whole]
    edges = [whole.start + size * number // count for number in range(count + 1)]
    return [
        replace(whole, start=start, stop=stop, size=stop - start, first_row=None if start else 0, stop_row=None)
        for start, stop in itertools.pairwise(edges)
    ]
