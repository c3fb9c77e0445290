"""A source's `template`: its text, joined from columns."""

import string
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.sources.units import Rows
from shardmill.sources.values import as_bytes, as_lines, spelt
from shardmill.texts import joined_with, nulls, sizes


@dataclass(frozen=True, slots=True)
class Template:
    parts: tuple[tuple[str, str | None], ...]  # some text, and the column after it
    flattens: bool = False  # lists and objects, which are otherwise written as JSON

    @classmethod
    def parse(cls, text: str, source: str, flattens: bool = False, setting: str = "template") -> Self:
        what = f"The {setting} of source {source}"
        fix = "Write columns as {title} or {meta.url}, and a brace itself twice."
        try:
            parts = list(string.Formatter().parse(text))
        except ValueError as error:
            raise ShardmillError(f"{what} cannot be read: {error}. {fix}") from None
        if any(name == "" or form or conversion for _, name, form, conversion in parts):
            raise ShardmillError(f"{what} has a field that is no plain name. {fix}")
        if setting == "template" and not any(name for _, name, _, _ in parts):
            raise ShardmillError(f"{what} names no column. {fix}")
        return cls(tuple((literal, name) for literal, name, _, _ in parts), flattens)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for _, name in self.parts if name))

    @property
    def key(self) -> str:
        return f"template {self.parts!r}" + " flat" * self.flattens

    def filled(self, row: Mapping[str, Any]) -> str | None:
        """For one row, or None if it fills no field. An empty field takes the white space around it along."""
        values = [name and (spelt(row.get(name)) or b"").decode() for _, name in self.parts]
        text, is_after_gap = "", False
        for (literal, name), value in zip(self.parts, values, strict=True):
            if is_after_gap and not text:
                literal = literal.lstrip()
            elif is_after_gap and literal[:1].isspace():
                text = text.rstrip()
            text, is_after_gap = text + literal + (value or ""), bool(name and not value)
        return (text.rstrip() if is_after_gap else text) if any(values) else None

    def __call__(self, rows: Rows) -> Rows:
        """A null is left out. A row whose columns are all null or empty is null."""
        import pyarrow.compute as pc

        values = {name: (as_lines if self.flattens else as_bytes)(rows.columns[name]) for name in self.columns}
        pieces = [one for literal, name in self.parts for one in (literal.encode(), values[name] if name else b"")]
        joined = joined_with(b"", pieces, len(rows.numbers))
        blank = np.all([nulls(one) | (sizes(one) == 0) for one in values.values()], axis=0)
        return rows._replace(texts=pc.if_else(pa.array(blank), None, joined))
