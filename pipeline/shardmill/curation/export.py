"""Writes a source's kept documents as parquet, with their columns, for `curate`."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curation.removals import recording
from shardmill.errors import DamagedFile
from shardmill.hashing import fingerprint
from shardmill.output.files import File
from shardmill.output.index import parquet_chunks
from shardmill.records import to_json
from shardmill.sources.documents import read_documents
from shardmill.sources.formats.columns import TEXT_TYPES
from shardmill.sources.nested import LISTS
from shardmill.sources.template import Template
from shardmill.sources.units import Tally, Unit
from shardmill.sources.values import WHOLE_ROW, Column, as_text, objects
from shardmill.sources.verdicts import DUPLICATES
from shardmill.sources.view import Documents, View, makes_column
from shardmill.storage import Location
from shardmill.storage.checked import create_checked, read_footer
from shardmill.storage.store import get_or_make
from shardmill.texts import integers, is_utf8, starts_of

ONE_SCHEMA = ("parquet", "arrow", "csv", "tsv", "text", "files", "warc")  # the formats whose first rows tell all types
Types = dict[str, Any]  # by column
MIXED = pa.large_string()
# Of tool calls and tools. One type for them all would reorder their keys, lose their nulls and make integers floats.
FREE_OBJECT = re.compile(r"\b(arguments|parameters|input_schema): struct<")
NEW_TEXT = "text"  # the column for a template's text


def _with_whole_rows(unit: Unit, **changes: Any) -> Unit:
    return replace(unit, view=replace(unit.view, **changes, extra_columns=(WHOLE_ROW,)))


def _columns(batch: Documents) -> dict[str, Column]:
    rows = batch.columns.get(WHOLE_ROW)
    if not isinstance(rows, np.ndarray):
        return {} if rows is None else dict(zip(rows.type.names, rows.flatten(), strict=True))
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: objects([row.get(name) for row in rows]) for name in names}


def _type_of(column: Column) -> Any:
    with suppress(pa.ArrowException, OverflowError, UnicodeError, RecursionError):
        if not isinstance(column, np.ndarray):
            return column.type
        if not FREE_OBJECT.search(str(kind := pa.array(column.tolist()).type)):
            return kind
    return MIXED


def unified(all_types: Iterable[Types]) -> Types:
    """A column whose values fit no one type is written as text, with lists and objects as JSON."""
    found: Types = {}
    for types in all_types:
        for name, kind in types.items():
            try:
                both = [pa.schema([(name, one)]) for one in (found.get(name, kind), kind)]
                found[name] = pa.unify_schemas(both, promote_options="permissive").field(0).type
            except pa.ArrowException:
                found[name] = MIXED
    return found


class Surveyed(NamedTuple):
    tally: Tally
    types: Types


@dataclass(frozen=True, slots=True)
class TypesTask:
    unit: Unit
    reads_all: bool = False

    def run(self, _: None = None) -> Surveyed:
        tally, types = Tally(), Types()
        with closing(
            read_documents(_with_whole_rows(replace(self.unit, view=self.unit.view.without_steps())), tally)
        ) as batches:
            for batch in batches:
                types = unified([types, {name: _type_of(column) for name, column in _columns(batch).items()}])
                if self.unit.format in ONE_SCHEMA and not self.reads_all:
                    break
        return Surveyed(tally, types)

    def __str__(self) -> str:
        return str(self.unit)


def _with_room(columns: dict[str, Any], view: View) -> dict[str, Any]:
    """Renames those whose names are needed for new ones."""
    new = (DUPLICATES, NEW_TEXT) if isinstance(view.composer, Template) else (DUPLICATES,)
    return {f"earlier_{name}" if name in new else name: column for name, column in columns.items()}


def schema_of(types: Types, view: View, text_column: str | None) -> Any:
    """Parquet cannot hold an object without keys."""
    types = {name: MIXED if "struct<>" in str(kind) else kind for name, kind in _with_room(types, view).items()}
    if text_column and (text_column.partition(".")[0] not in types or text_column in types):
        types[text_column] = pa.large_string()
    return pa.schema(types | {DUPLICATES: pa.int64()})


def _as_type(column: Column, kind: Any) -> Any:
    if kind == MIXED:
        return as_text(column)
    return pa.array(column.tolist(), kind) if isinstance(column, np.ndarray) else column.cast(kind)


def _masked(array: Any, mask: Callable[[Any], Any]) -> Any:
    """With the addresses masked in all of its texts, however deep they lie."""
    kind, absent = array.type, array.is_null() if array.null_count else None
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(array.indices, _masked(array.dictionary, mask))
    if isinstance(kind, pa.BaseExtensionType):
        return kind.wrap_array(_masked(array.storage, mask))
    if pa.types.is_struct(kind):
        return pa.StructArray.from_arrays(
            [_masked(one, mask) for one in array.flatten()], fields=list(kind), mask=absent
        )
    if pa.types.is_map(kind):
        pairs = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        return pa.array(
            [own and [tuple(one.values()) for one in own] for own in _masked(pairs, mask).to_pylist()], kind
        )
    if isinstance(kind, LISTS):
        offsets = integers(
            starts_of(array.cast(pa.large_list(kind.value_type)).value_lengths().fill_null(0).to_numpy())
        )
        return pa.LargeListArray.from_arrays(offsets, _masked(array.flatten(), mask), mask=absent).cast(kind)
    is_text = kind in TEXT_TYPES and kind != pa.null() and is_utf8(texts := array.cast(pa.large_binary()))
    return mask(texts).cast(kind) if is_text else array


def _with_text(struct: Any, path: Sequence[str], texts: Any) -> Any:
    if not path:
        return texts.cast(struct.type)
    fields = zip(struct.type.names, struct.flatten(), strict=True)
    inner = [_with_text(values, path[1:], texts) if name == path[0] else values for name, values in fields]
    return pa.StructArray.from_arrays(inner, fields=list(struct.type))


class Exported(NamedTuple):
    tally: Tally
    file: File | None  # None if no document is left


@dataclass(frozen=True, slots=True)
class ExportTask:
    unit: Unit
    path: str
    schema: Any
    text_column: str | None  # conversations have none

    def table(self, batch: Documents) -> Any:
        given, rows = _with_room(_columns(batch), self.unit.view), len(batch.rows)
        given |= {DUPLICATES: batch.columns.get(DUPLICATES, integers(np.zeros(rows, np.int64)))}
        given |= {name: batch.columns[name] for name in map(makes_column, self.unit.view.steps) if name}
        columns = {
            name: _as_type(given[name], kind) if name in given else pa.nulls(rows, kind)
            for name, kind in zip(self.schema.names, self.schema.types, strict=True)
            if name != self.text_column
        }
        if mask := self.unit.view.masker:
            columns = {name: _masked(values, mask) for name, values in columns.items()}
        if self.text_column:
            name, *path = [self.text_column] if self.text_column in self.schema.names else self.text_column.split(".")
            columns[name] = _with_text(columns[name], path, batch.texts) if path else batch.texts
        return pa.table(columns, schema=self.schema)

    def __str__(self) -> str:
        return str(self.unit)


@dataclass(frozen=True)
class Exporter:
    folder: Location  # for receipts and removals
    out: Location

    def _write(self, task: ExportTask, tally: Tally) -> File | None:
        verdicts = task.unit.view.verdicts
        unit = _with_whole_rows(task.unit, verdicts=verdicts and replace(verdicts, counts_duplicates=True))
        with recording(self.folder, task.unit) as on_removed:
            tables = map(task.table, read_documents(unit, tally, on_removed))
            if (first := next(tables, None)) is None:
                return None
            return File.write(self.out, task.path, parquet_chunks(task.schema, itertools.chain([first], tables)))

    def __call__(self, task: ExportTask) -> Exported:
        def read(location: Location) -> dict[str, Any]:
            receipt = read_footer(location)
            if receipt["file"] and File(**receipt["file"]).problem(self.out):
                raise DamagedFile(location.url)
            return receipt

        def make(location: Location) -> dict[str, Any]:
            file = self._write(task, tally := Tally())
            with create_checked(location) as writer:
                writer.footer = {"file": to_json(file), "tally": tally.to_json()}
            return writer.footer

        matches = task.unit.view.verdicts and task.unit.view.verdicts.matches_key
        key = fingerprint(task.unit.key, matches, task.path, str(task.schema))
        receipt = get_or_make(self.folder / f"{key}.written", read, make).value
        return Exported(Tally.from_json(receipt["tally"]), receipt["file"] and File(**receipt["file"]))
