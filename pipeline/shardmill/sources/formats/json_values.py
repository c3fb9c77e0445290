"""A file named .json: an array of rows, or rows one after another. If that is JSON Lines, it is read as such.

With `field`, the rows are the items or the values of what lies under that key.

Python's decoder parses each row, and this finds them. ijson cannot: it names no line, gives up the file at a NaN or a
byte that is not UTF-8, and turns half a surrogate pair into "?".
"""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardmill.errors import ShardmillError, column_choices
from shardmill.sources.formats import jsonl
from shardmill.sources.formats.records import DECODER, MAX_KEYS_REMEMBERED, JsonGatherer
from shardmill.sources.streams import file_chunks, line_place, sized
from shardmill.sources.units import BATCH_BYTES, Rows, RowSize, Unit, too_large

SPACE = re.compile(r"[ \t\r\n]*")
LONGEST_CUT_TOKEN = 16  # an error this near the end of what has been read may only mean that more is needed

Value = tuple[int, Any, str]  # its line, and the value as parsed and as spelt


def cut(whole: Unit, target: int) -> list[Unit]:
    head = next(file_chunks(whole.file, whole.reading.encoding), b"").lstrip()
    first_line, feed, _ = head.partition(b"\n")
    is_lines = feed and first_line.startswith(b"{") and first_line.rstrip().endswith(b"}")
    if whole.reading.skip_rows or (is_lines and not whole.reading.field):
        return jsonl.cut(replace(whole, format="jsonl"), target)
    return [sized(whole, target)[0]]


class _Cursor:
    """A place in a file of which only a window is in memory."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.chunks = codecs.iterdecode(file_chunks(unit.file, unit.reading.encoding), "utf-8", "surrogateescape")
        self.text = ""
        self.at = 0
        self.line = 0

    def move(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def read_more(self) -> bool:
        """At least doubles the window, so that a long row is parsed only a few times."""
        held, row = len(self.text) - self.at, RowSize()
        for start in range(self.at, len(self.text), BATCH_BYTES):
            row.add(self.text[start : start + BATCH_BYTES].encode(errors="surrogateescape"))
        if row.is_too_large:
            raise too_large(line_place(self.unit, self.line))
        more, size = [], 0
        while size <= held and not row.is_too_large and (chunk := next(self.chunks, "")):
            more.append(chunk)
            row.add(chunk.encode(errors="surrogateescape"))
            size += len(chunk)
        if size:
            self.text, self.at = "".join([self.text[self.at :], *more]), 0
        return size > 0

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self.move(SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def fail(self, problem: str) -> ShardmillError:
        return ShardmillError(
            f"{line_place(self.unit, self.line)}: not valid JSON ({problem}). Correct the file; the rows after this "
            "cannot be found, so it cannot be skipped."
        )

    def value(self) -> tuple[Any, str]:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except RecursionError:
                raise self.fail("nested too deeply") from None
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.text) - LONGEST_CUT_TOKEN
                if cut_short and self.read_more():
                    continue
                self.move(error.pos)
                raise self.fail(error.msg.removesuffix(" at")) from None
            if end < len(self.text) or not self.read_more():
                raw = self.text[self.at : end]
                self.move(end)
                return value, raw


def _members(cursor: _Cursor) -> Iterator[str | None]:
    """Stops before each value of the array or object at the cursor, which the caller then reads. Gives its key."""
    closing = "]" if cursor.take("[") else "}" if cursor.take("{") else ""
    while not cursor.take(closing):
        key = cursor.value()[0] if closing == "}" else None
        if closing == "}" and not (isinstance(key, str) and cursor.take(":")):
            raise cursor.fail("expected a key and a colon")
        cursor.peek()
        yield key
        if not cursor.take(",") and cursor.peek() != closing:
            raise cursor.fail(
                f"expected , or {closing}" if cursor.peek() else "the file ends inside an array or object"
            )


def _items(cursor: _Cursor) -> Iterator[Value]:
    for _ in _members(cursor):
        yield cursor.line, *cursor.value()


def _under(cursor: _Cursor, field: str, keys: dict[str, str], above: str = "") -> Iterator[Value]:
    """The rows under a dotted key, in each item of any list on the way. `keys` gets those that were met."""
    for key in _members(cursor):
        name = above if key is None else f"{above}.{key}".removeprefix(".")
        opening = cursor.peek()
        if key is not None and (len(keys) < MAX_KEYS_REMEMBERED or name == field):
            keys[name] = {"[": "a list", "{": "an object"}.get(opening, "a single value")
        if opening not in ("[", "{") or not f"{field}.".startswith(f"{name}." if name else ""):
            line, value, raw = cursor.line, *cursor.value()
            yield from [(line, value, raw)] if name == field else []
        else:
            yield from _items(cursor) if name == field else _under(cursor, field, keys, name)


def _values(cursor: _Cursor) -> Iterator[Value]:
    field, keys = cursor.unit.reading.field, dict[str, str]()
    while opening := cursor.peek():
        if field and opening in "[{":
            try:
                yield from _under(cursor, field, keys)
            except RecursionError:
                raise cursor.fail("nested too deeply") from None
        elif opening == "[":
            yield from _items(cursor)
        elif field:
            raise cursor.fail(f"expected an object with the key {field!r}")
        else:
            yield cursor.line, *cursor.value()
    if field and keys and field not in keys:
        raise ShardmillError(
            f"{cursor.unit.file.location} has no key {field!r}. Set `field`. {column_choices(field, keys)}"
        )


def read(unit: Unit) -> Iterator[Rows]:
    gatherer, count = JsonGatherer(unit), 0
    for count, (line, value, raw) in enumerate(_values(_Cursor(unit)), 1):
        try:
            gatherer.size += len(raw.encode())
            gatherer.add_value(count - 1, line, value)
        except UnicodeEncodeError:  # it holds bytes that are not UTF-8
            gatherer.add_json(count - 1, line, raw.encode(errors="surrogateescape"))
        if gatherer.size >= BATCH_BYTES:
            yield gatherer.take(count)
    yield gatherer.take(count)
    gatherer.finish()
