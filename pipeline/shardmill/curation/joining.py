"""`join`: how a repository's files become one document."""

import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.sources.layout import LAYOUT, NONE, Layout, Numbers
from shardmill.sources.template import Template
from shardmill.sources.units import Rows, Unit
from shardmill.sources.values import Column, as_python, as_text, objects
from shardmill.sources.view import Documents
from shardmill.texts import Texts, integers, joined_with, sizes, starts_of, take

if TYPE_CHECKING:
    from shardmill.config.source import Source

NUMBER = r"^-?\d{1,200}(\.\d+)?(e-\d{1,3}|e\+\d{1,2})?$"


class Field(str):
    """A column's name, among literal texts."""


class Segment(NamedTuple):
    token: int
    parts: list[str]


def _segments(template: Template, specials: Mapping[str, int]) -> list[Segment]:
    """Only what the config itself spells becomes a special token."""
    spelling = "|".join(map(re.escape, sorted(specials, key=len, reverse=True))) or "(?!)"
    found = [Segment(NONE, [])]
    for literal, name in template.parts:
        for at, text in enumerate(re.split(f"({spelling})", literal)):
            if at % 2:
                found.append(Segment(specials[text], []))
            elif text:
                found[-1].parts.append(text)
        found[-1].parts.extend([Field(name)] if name else [])
    return [one for one in found if one.token != NONE or one.parts]


def each_template(each: str | None, text: str, source: str) -> Template:
    """`text` is the name of the text's column."""
    return Template.parse(each or f"{{{text}}}\n", source, setting="join.each")


def _without_nan(values: Column) -> Column:
    """pandas writes that for no value."""
    if isinstance(values, np.ndarray) or pa.types.is_floating(values.type):
        return objects([None if one != one else one for one in as_python(values)])
    return values


@dataclass(frozen=True)
class Joiner:
    by: str
    order_by: str | None
    text_column: str
    header: list[Segment]
    each: list[Segment]
    carried: Sequence[str]  # columns that a document takes from its first file
    held_out_by: str | None = None  # a column on which its files must agree

    @classmethod
    def of(cls, source: "Source", specials: Mapping[str, int], carried: Sequence[str] = ()) -> Self:
        join = source.join
        assert join is not None
        text = source.text_column or "text"
        each = each_template(join.each, text, source.name)
        header = Template.parse(join.header, source.name, setting="join.header")
        if text in header.columns or [name for _, name in each.parts].count(text) != 1:
            raise ShardmillError(f"Source {source.name}: join.each must have {{{text}}} once, and join.header not.")
        return cls(join.by, join.order_by, text, _segments(header, specials), _segments(each, specials), carried)

    @property
    def columns(self) -> list[str]:
        fields = (part for one in (*self.header, *self.each) for part in one.parts if isinstance(part, Field))
        return [str(name) for name in (self.by, self.order_by, *fields) if name and name != self.text_column]

    def _values(self, batch: Documents, name: str) -> Texts:
        values = batch.texts if name == self.text_column else batch.columns.get(name, pa.nulls(len(batch.rows)))
        return as_text(_without_nan(values)).fill_null("")

    def table(self, batch: Documents, unit: Unit) -> Any:
        """A row for each file, with the text of each segment."""
        import pyarrow.compute as pc

        count, mask = len(batch.rows), unit.view.masker or (lambda texts: texts)
        fields = {name: mask(self._values(batch, name)) for name in self.columns} | {self.text_column: batch.texts}
        order = self._values(batch, self.order_by or self.by)
        columns = {
            "key": self._values(batch, self.by),
            "number": pc.if_else(pc.match_substring_regex(order, NUMBER), order, None).cast(pa.float64()),
            "order": order,
            "address": integers(unit.addresses[0] + (batch.rows << unit.row_shift)),
            "id": pa.nulls(count, pa.large_string()) if batch.ids is None else as_text(batch.ids),
        }
        total = np.zeros(count, np.int64)
        for at, (_, parts) in enumerate([*self.header, *self.each]):
            values = [fields[part] if isinstance(part, Field) else part.encode() for part in parts]
            columns[str(at)] = joined_with(b"", [b"", *values], count).view(pa.large_string())
            total += sizes(columns[str(at)])
            if (code := self._place_of_text(parts)) is not None:
                lengths = [np.full(count, len(one)) if isinstance(one, bytes) else sizes(one) for one in values]
                for name, own in (("lead", lengths[:code]), ("tail", lengths[code + 1 :])):
                    columns[name] = integers(sum(own, np.zeros(count, np.int64)))
        if self.held_out_by:
            columns["held out by"] = self._values(batch, self.held_out_by)
        carried = [as_python(batch.columns.get(name, pa.nulls(count))) for name in self.carried]
        if carried:
            columns["carried"] = pa.array(map(pickle.dumps, zip(*carried, strict=True)), pa.large_binary())
        return pa.table(columns | {"size": integers(total)})

    def _place_of_text(self, parts: list[str]) -> int | None:
        return next((at for at, one in enumerate(parts) if isinstance(one, Field) and one == self.text_column), None)

    def _shared(self, table: Any, files: Numbers, counts: Numbers) -> Texts:
        """Each document's value of `held_out_by`."""
        import pyarrow.compute as pc

        values, firsts = take(table["held out by"].combine_chunks(), files), starts_of(counts)[:-1]
        if len(odd := pc.indices_nonzero(pc.not_equal(values, take(values, np.repeat(firsts, counts))))):
            raise ShardmillError(
                f"The files with the {self.by} {table['key'][files[odd[0].as_py()]].as_py()!r} are held out together, "
                f"and they differ in holdout.by, which is {self.held_out_by!r}. Give it a column that they share."
            )
        return take(values, firsts)

    def rows(self, table: Any, files: Numbers, counts: Numbers) -> Rows:
        """`files` are the table's rows for each document in turn, and `counts` says how many each has."""
        segments, firsts = [*self.header, *self.each], starts_of(counts)[:-1]
        is_first = np.isin(np.arange(len(files)), firsts)
        places, kinds = np.nonzero(is_first[:, None] | (np.arange(len(segments)) >= len(self.header)))
        own, has_text = files[places], np.array([self._place_of_text(one.parts) is not None for one in segments])[kinds]
        texts = pa.chunked_array([chunk for at in range(len(segments)) for chunk in table[str(at)].chunks])
        addresses, ids = table["address"].to_numpy(), table["id"].combine_chunks()
        layout = Layout(
            take(texts.combine_chunks(), kinds * len(table) + own),
            take(ids, own),
            np.cumsum(is_first)[places] - 1,
            np.array([one.token for one in segments])[kinds],
            np.where(kinds == len(self.header), addresses[own], NONE),
            *(np.where(has_text, table[name].to_numpy()[own], NONE) for name in ("lead", "tail")),
        )
        heads, columns = files[firsts], {LAYOUT: layout.to_column()}
        if self.held_out_by:
            columns[self.held_out_by] = self._shared(table, files, counts)
        if self.carried:
            values = zip(*map(pickle.loads, take(table["carried"], heads).to_pylist()), strict=True)
            columns |= dict(zip(self.carried, map(objects, values), strict=True))
        return Rows(
            layout.documents.view(pa.large_binary()),
            addresses[heads],
            next_number=0,
            size=int(table["size"].to_numpy()[files].sum()),
            ids=take(ids, heads).view(pa.large_binary()),
            columns={self.by: take(table["key"].combine_chunks(), heads)} | columns,
            joined=len(files) - len(counts),
        )
