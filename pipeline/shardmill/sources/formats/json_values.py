"""A file named .json: an array of rows, or rows one after another. If that is JSON Lines, it is read as such."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.sources.formats import jsonl
from shardmill.sources.formats.records import DECODER, JsonGatherer
from shardmill.sources.streams import file_chunks, line_place, sized
from shardmill.sources.units import BATCH_BYTES, MAX_ROW_BYTES, Rows, Unit, too_large

SPACE = re.compile(r"[ \t\r\n]*")
LONGEST_CUT_TOKEN = 16  # an error this near the end of what has been read may only mean that more is needed


def cut(whole: Unit, target: int) -> list[Unit]:
    head = next(file_chunks(whole.file, whole.reading.encoding), b"").lstrip()
    first_line, feed, _ = head.partition(b"\n")
    if feed and first_line.startswith(b"{") and first_line.rstrip().endswith(b"}"):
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
        held = len(self.text) - self.at
        if held > MAX_ROW_BYTES:
            raise too_large(line_place(self.unit, self.line))
        more, size = [], 0
        while size <= min(held, MAX_ROW_BYTES - held) and (chunk := next(self.chunks, "")):
            more.append(chunk)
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


def _values(cursor: _Cursor) -> Iterator[tuple[int, Any, str]]:
    while cursor.peek():
        if not cursor.take("["):
            yield cursor.line, *cursor.value()
            continue
        while not cursor.take("]"):
            yield cursor.line, *cursor.value()
            if not cursor.take(",") and cursor.peek() != "]":
                raise cursor.fail("expected , or ]" if cursor.peek() else "the file ends inside the array")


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
