"""Rows that Python parses one at a time, gathered into batches."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError, column_choices
from shardmill.sources.documents import NOT_UTF8, repair_utf8
from shardmill.sources.units import Rows, Unit
from shardmill.sources.values import WHOLE_ROW, IfPresent, objects
from shardmill.texts import from_bytes

ABSENT = object()
SURROGATE = re.compile("[\ud800-\udfff]")
BYTES_BEFORE_GIVING_UP = 64 << 20  # a file may start with rows that lack the column, but not with more than this
MAX_KEYS_REMEMBERED = 200
TOO_DEEP = "the JSON is nested too deeply"

# Numbers stay as they are spelt, so that an id is not rounded. Raw control characters in a string are let through.
DECODER = json.JSONDecoder(parse_int=str.encode, parse_float=str.encode, strict=False)


class Gatherer:
    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._start()

    def _start(self) -> None:
        self.size = 0
        self.texts: list[bytes | None] = []
        self.ids: list[bytes | None] = []
        self.places: list[tuple[int, int]] = []
        self.others: dict[str, list[Any]] = {name: [] for name in self.unit.view.columns}
        self.broken: dict[int, str] = {}
        self.repaired: dict[int, Counter[str]] = {}

    def add(
        self, number: int, line: int, text: bytes | None, name: bytes | None = None, others: Sequence[Any] = ()
    ) -> None:
        """`others` are the values of the view's columns."""
        for values, value in itertools.zip_longest(self.others.values(), others):
            values.append(value)
        self.texts.append(text)
        self.ids.append(name)
        self.places.append((number, line))

    def add_broken(self, number: int, line: int, problem: str) -> None:
        self.broken[len(self.texts)] = problem
        self.add(number, line, None)

    def take(self, next_number: int) -> Rows:
        numbers, lines = np.array(self.places, np.int64).reshape(-1, 2).T
        ids = from_bytes(self.ids, pa.large_binary()) if self.unit.reading.id_column else None
        rows = Rows(
            from_bytes(self.texts, pa.large_binary()),
            numbers,
            next_number,
            self.size,
            ids,
            lines,
            self.broken,
            self.repaired,
            {name: objects(values) for name, values in self.others.items()},
        )
        self._start()
        return rows


def value_at(record: dict[str, Any], name: str) -> Any:
    if name == WHOLE_ROW:
        return record
    if name in record:
        return record[name]
    value: Any = record
    for key in name.split("."):
        value = value.get(key, ABSENT) if isinstance(value, dict) else ABSENT
    return value


def _with_numbers(value: Any, mend: Callable[[str], str] = str) -> Any:
    """A value as `json.loads` would give it, and None for one that is absent."""
    if isinstance(value, str):
        return value if value.isascii() else mend(value)
    if isinstance(value, dict):
        return {key: _with_numbers(item, mend) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, mend) for item in value]
    return json.loads(value) if isinstance(value, bytes) else None if value is ABSENT else value


def _kind(value: Any) -> str:
    kinds = {dict: "an object", list: "a list", bytes: "a number", str: "text", bool: "true or false"}
    return kinds.get(type(value)) or json.dumps(value)


def _id_text(value: Any) -> bytes | None:
    if isinstance(value, bytes):
        return value
    if value is None or value is ABSENT:
        return None
    text = value if isinstance(value, str) else json.dumps(_with_numbers(value), ensure_ascii=False)
    return text.encode(errors="replace")


class JsonGatherer(Gatherer):
    def __init__(self, unit: Unit) -> None:
        super().__init__(unit)
        reading = unit.reading
        # Only a file's first unit can tell a wrong name from a key that some rows lack.
        keys = {reading.column: "" if unit.view.composer else "column", reading.id_column: "id_column"}
        keys |= {name: "" for name in unit.view.columns if name not in keys}
        self.unseen = {
            name: key for name, key in keys.items() if name and not (unit.start or isinstance(name, IfPresent))
        }
        self.keys: dict[str, str] = {}  # and what each holds
        self.searched = 0

    def add_json(self, number: int, line: int, raw: bytes) -> None:
        notes: Counter[str] = Counter()
        try:
            try:
                text = raw.decode()
            except UnicodeDecodeError:
                if (repaired := repair_utf8(raw, self.unit.reading, notes)) is None:
                    return self.add_broken(number, line, NOT_UTF8)
                text, self.repaired[len(self.texts)] = repaired.decode(), notes
            value = DECODER.decode(text.removeprefix("\ufeff"))  # files that were joined keep their marks
        except json.JSONDecodeError as error:
            return self.add_broken(
                number, line, f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
            )
        except RecursionError:
            return self.add_broken(number, line, TOO_DEEP)
        return self.add_value(number, line, value)

    def add_value(self, number: int, line: int, record: Any) -> None:
        reading = self.unit.reading
        if isinstance(record, str):
            record = {reading.column: record}
        if not isinstance(record, dict):
            return self.add_broken(number, line, f"the row is {_kind(record)}, not an object")
        if self.unseen:
            self._look_for_columns(record)
        text = None if self.unit.view.composer else value_at(record, reading.column)
        if text is not None and text is not ABSENT and not isinstance(text, str):
            texts = text.values() if isinstance(text, dict) else text if isinstance(text, list) else ()
            fix = f"; if each of its texts is a row, set `field: {reading.column}`"
            fix *= not reading.field and any(texts) and all(isinstance(one, str | None) for one in texts)
            if isinstance(text, list) and text and isinstance(text[0], dict):
                fix = f"; for conversations, set `messages: {reading.column}`"
            return self.add_broken(number, line, f"{reading.column!r} is {_kind(text)}, not text{fix}")
        try:
            name = _id_text(value_at(record, reading.id_column)) if reading.id_column else None
            others = [_with_numbers(value_at(record, column), self._whole) for column in self.others]
        except RecursionError:
            return self.add_broken(number, line, TOO_DEEP)
        return self.add(number, line, self._utf8(text) if isinstance(text, str) else None, name, others)

    def _utf8(self, text: str) -> bytes:
        try:
            return text.encode()
        except UnicodeEncodeError:
            text, count = SURROGATE.subn("\ufffd", text)
            self.repaired.setdefault(len(self.texts), Counter())["lone_surrogates"] += count
            return text.encode()

    def _whole(self, text: str) -> str:
        return self._utf8(text).decode() if SURROGATE.search(text) else text

    def _look_for_columns(self, record: dict[str, Any]) -> None:
        self.unseen = {name: key for name, key in self.unseen.items() if name and value_at(record, name) is ABSENT}
        if len(self.keys) < MAX_KEYS_REMEMBERED:
            for key, value in record.items():
                leaves = {f"{key}.{at}": one for at, one in value.items()} if isinstance(value, dict) else {key: value}
                self.keys |= {name: _kind(leaf) for name, leaf in leaves.items() if leaf or name not in self.keys}

    def take(self, next_number: int) -> Rows:
        self.searched += self.size
        if self.searched > BYTES_BEFORE_GIVING_UP:
            self.finish()
        return super().take(next_number)

    def finish(self) -> None:
        for name, key in self.unseen.items() if self.keys else ():
            lists = [one for one, kind in self.keys.items() if kind == "a list"]
            fix = (f"Set `{key}`. " if key else "") + column_choices(str(name), self.keys)
            if inside := next((one for one in lists if str(name).startswith(f"{one}.")), next(iter(lists), None)):
                field = ".".join(filter(None, [self.unit.reading.field, inside]))
                fix += f" {inside!r} is a list, which no column can reach into. For its items, set `field: {field}`."
            fix += " For conversations, set `messages`." if key == "column" and lists else ""
            raise ShardmillError(f"{self.unit.file.location} has no key {name!r}. {fix}")
