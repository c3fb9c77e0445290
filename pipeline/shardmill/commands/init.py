"""Looks at the first rows of some files, and writes a config for them."""

import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from shardmill.commands.columns import Columns, Unsure, training_keys
from shardmill.config.json_schema import SCHEMA_FILE
from shardmill.config.loading import load_config
from shardmill.config.source import Source
from shardmill.errors import ShardmillError
from shardmill.sources.files import WILDCARD, find_files, format_of
from shardmill.sources.formats import reader
from shardmill.sources.formats.csv import DELIMITERS
from shardmill.sources.inputs import view_of
from shardmill.sources.streams import line_blocks
from shardmill.sources.units import UNIT_BYTES, WARC, Rows, Unit
from shardmill.sources.values import WHOLE_ROW, as_python
from shardmill.storage import Entry, Location, locate

OUTPUT = "out"
ROWS = 200
ID_NAME = re.compile(r"(?i)(.*[._])?(id|uid|uuid|url)")
NO_NAME = re.compile(r"(?s).{60,}|.*\s.*\s.*[.?!]|[-+]?\d*\.\d+")  # a header's cell that looks like data


class Guess(NamedTuple):
    keys: dict[str, Any]
    comment: str


@dataclass(frozen=True)
class _WholeRows:
    """A composer that only asks for every column."""

    columns: tuple[str, ...]
    key: str = WHOLE_ROW

    def __call__(self, rows: Rows) -> Rows:
        return rows


def _first_header_cell(unit: Unit) -> str:
    line = next((line for block in line_blocks(unit) for line in block.splitlines() if line.strip()), b"")
    text = line.decode(errors="replace")[: csv.field_size_limit()]
    cells = max((next(csv.reader([text], delimiter=one), []) for one in DELIMITERS), key=len)
    return next(filter(None, map(str.strip, cells)), "text")


def _leaves(row: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in row.items():
        yield from _leaves(value, f"{above}{name}.") if isinstance(value, dict) else [(above + name, value)]


def _first_columns(source: Source, entry: Entry, kind: str) -> Columns:
    unit = Unit(view_of(source), kind, (entry,), 0, entry.size)
    first = (source.column_names or [_first_header_cell(unit)])[0] if kind in ("csv", "tsv") else WHOLE_ROW
    view = replace(unit.view, reading=replace(unit.reading, column=first), composer=_WholeRows((first, WHOLE_ROW)))
    units, columns = reader(kind).cut(replace(unit, view=view), UNIT_BYTES), Columns()
    batches = (rows for one in units for rows in reader(one.format).read(one) if len(rows.numbers))
    for rows in itertools.islice(batches, 1):
        for row in as_python(rows.columns[WHOLE_ROW][:ROWS]):
            for name, value in _leaves(row or {}):
                columns.setdefault("text" if name == WHOLE_ROW else name, []).extend([] if value is None else [value])
    return {name: values for name, values in columns.items() if values}


def _check_header(columns: Columns, entry: Entry) -> None:
    if odd := next((name for name in columns if NO_NAME.fullmatch(name) or columns[name].count(name) > 1), None):
        raise Unsure(
            entry.location,
            f"its first row looks like data, with {odd[:70]!r}. What are the columns called?",
            "--set 'column_names=[…]'",
            "--set column=…",
        )


def _guess(source: Source, entries: Sequence[Entry], given: dict[str, Any]) -> Guess:
    entry = next((one for one in entries if one.size), entries[0])
    kind = format_of(entry.location.name, source) or "text"
    seen = f"{len(entries):,} file(s) of {kind}"
    if kind == "text":
        return Guess({"document_per": "line"} | given, f"{seen}. With `document_per: file`, each file is one document")
    if kind == WARC:
        return Guess({"id_column": "url"} | given, f"{seen}. Other columns: date, id")
    columns = _first_columns(source, entry, kind)
    if kind in ("csv", "tsv") and not given.keys() & {"column_names", "column", "prompt", "messages", "template"}:
        _check_header(columns, entry)
    keys: dict[str, Any] = training_keys(columns, entry.location, list(given)) | given
    ids = [name for name in columns if ID_NAME.fullmatch(name) and name not in keys.values()]
    unique = [name for name in ids if len(set(map(str, columns[name]))) == max(map(len, columns.values()))]
    keys |= {"id_column": min(unique, key=len)} if unique and "id_column" not in given else {}
    others = [name for name in columns if name not in keys.values() and f"{{{name}}}" not in keys.get("prompt", "")]
    return Guess(keys, seen + (f". Other columns: {', '.join(map(_scalar, others[:12]))}" if others else ""))


def _scalar(text: Any) -> str:
    """As YAML, on one line."""
    if not isinstance(text, str):
        return json.dumps(text)
    is_plain = re.fullmatch(r"[\w./][\w./*-]*", text) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _name(path: str, taken: Sequence[str]) -> str:
    parts = [part.partition(".")[0] for part in PurePosixPath(path).parts if not WILDCARD.search(part)]
    stem = re.sub(r"\W+", "-", next(filter(None, reversed(parts)), "")).strip("-") or "data"
    return next(name for name in (stem, *(f"{stem}{n}" for n in range(2, len(taken) + 3))) if name not in taken)


def _lines(guesses: dict[str, tuple[str, Guess]]) -> Iterator[str]:
    chats = ["messages" in guess.keys or "prompt" in guess.keys for _, guess in guesses.values()]
    yield f"# yaml-language-server: $schema={SCHEMA_FILE.as_uri()}"
    yield "sources:"
    for (name, (path, guess)), is_chat in zip(guesses.items(), chats, strict=True):
        yield f"  - name: {_scalar(name)}  # {guess.comment}"
        yield from (f"    {key}: {_scalar(value)}" for key, value in {"path": path, **guess.keys}.items())
        yield from [] if is_chat else ["    # filters: [gopher_repetition, gopher_quality]  # for raw English text"]
        if len(guesses) > 1:
            yield "    # weight: 1  # its share of the tokens; give every source one, or none"
    yield "# dedup: minhash  # removes copies and near copies"
    yield "# holdout: {share: 0.005}  # validation documents, the same in every job"
    yield "tokenizer:"
    yield "  train: {vocab_size: 32768}  # or in its place `load: gpt2`, or any Hub name or file"
    yield from ["  chat_template: chatml  # a loaded tokenizer may have its own"] * any(chats)
    yield "output:"
    yield f"  path: {OUTPUT}"
    yield "  trainer: transformers  # packed rows with labels" if all(chats) else "  # trainer: nanotron  # or another"


def init(paths: Sequence[str], config: Location, keys: Sequence[str] = ()) -> dict[str, Any]:
    if config.stat():
        raise ShardmillError(f"{config} exists. Remove it, or give another name with --config.")
    guesses: dict[str, tuple[str, Guess]] = {}
    for path in paths:
        bare = {"sources": [{"name": _name(path, list(guesses)), "path": [path]}], "output": {"path": OUTPUT}}
        (source,) = load_config(bare, *(f"sources.0.{key}" for key in keys)).sources
        given = source.model_dump(mode="json", include=source.model_fields_set - {"name", "path"})
        source = source.model_copy(update={"on_bad_rows": "skip"})
        guesses[source.name] = path, _guess(source, find_files(source, locate(OUTPUT)).files, given)
    config.write((text := "".join(f"{line}\n" for line in _lines(guesses))).encode())
    return {"path": config.url, "text": text}
