"""CSV and TSV with a header or `column_names`. Every cell is text: none is read as a number or as missing."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, column_choices
from shardmill.sources.formats.records import Gatherer
from shardmill.sources.streams import HEAD_BYTES, line_blocks, line_place, sized
from shardmill.sources.units import BATCH_BYTES, Rows, Unit, too_large
from shardmill.sources.values import WHOLE_ROW, IfPresent
from shardmill.texts import MAX_DOCUMENT_BYTES

DELIMITERS = ",;\t|"
NO_DELIMITER = "\ud800"  # for a file of one column: no text holds it
LONE_CR = re.compile(r"\r(?!\r*\n)")
CR_STAND_IN = "\ud801"  # for one inside a cell, at which `csv` would end the row
ALL = -1
MAX_TITLE_ROWS = 20
LONGEST_SCANNED_RECORD = 64 << 20


class _Header(NamedTuple):
    delimiter: str
    records: int  # up to and including the header
    width: int
    columns: list[int]  # text, and perhaps id
    others: list[int | None]  # the view's columns; None for one that it lacks, and ALL for the whole row
    names: list[str]
    spaced: bool  # a space follows each delimiter, and is no part of the cell


def _lines(blocks: Iterable[bytes], delimiter: str, escape: str | None, at_start: bool) -> Iterator[str]:
    """A lone CR ends a row only if it ends the file's first line."""
    cr_ends_rows = None if at_start else False
    for block in blocks:
        text = block.decode(errors="surrogateescape")
        if cr_ends_rows is None:
            cr_ends_rows = bool(LONE_CR.search(text, 0, text.find("\n") + 1))
        if escape:  # before an ordinary character it is text, as in C:\temp
            special = escape + delimiter + '"\r\n'
            escaped = re.compile(f"({re.escape(escape)})(.)", re.DOTALL)
            text = escaped.sub(lambda found: found[0] if found[2] in special else found[1] + found[0], text)  # noqa: B023
        yield from io.StringIO(text if cr_ends_rows or "\r" not in text else LONE_CR.sub(CR_STAND_IN, text), newline="")


def _reader(blocks: Iterable[bytes], delimiter: str, unit: Unit, **dialect: Any) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if unit.reading.quoted else csv.QUOTE_NONE
    escape = None if unit.reading.escape == '"' else unit.reading.escape  # doubled quotes are always understood
    return csv.reader(
        _lines(blocks, delimiter, escape, not unit.start),
        delimiter=delimiter,
        quoting=quoting,
        escapechar=escape,
        **dialect,
    )


def _column(cells: list[str], name: str) -> int | None:
    for names in (cells, [cell.strip().casefold() for cell in cells]):
        for form in (name, name.casefold()):
            if form in names:
                return names.index(form)
    return None


def _can_be_header(rows: list[list[str]], at: int) -> bool:
    """Whether the rows above are titles, and not a table in which some cell happens to hold the column's name."""
    titles, width = list(filter(any, rows[:at])), len(rows[at])
    if not titles:
        return True
    if width == 1:
        return not any(rows[at - 1]) or titles[-1][0].startswith(("sep=", "#"))
    following = next(filter(any, rows[at + 1 :]), rows[at])
    return len(following) >= width and all(len(title) < width or not any(title[1:]) for title in titles)


def _header(unit: Unit) -> _Header | None:
    """The first row that names the text column, split into most cells. None if the file is blank."""
    reading, given = unit.reading, list(unit.reading.column_names or ())
    head = next((block for block in line_blocks(replace(unit, start=0, stop=None)) if block.strip()), b"")
    usual = "\t" if unit.format == "tsv" else ","
    found, fits, first_rows = [], [], []
    for delimiter in reading.delimiter or dict.fromkeys(usual + DELIMITERS):
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows += itertools.islice(_reader([head], delimiter, replace(unit, start=0)), MAX_TITLE_ROWS)
        first_rows.append(next(filter(any, rows), []))
        naming = [at for at, row in enumerate(rows) if _column(row, reading.column) is not None]
        if not given:
            found += [(at, delimiter, rows[at]) for at in naming if _can_be_header(rows, at)]
        elif fitting := [row for row in rows if len(row) == len(given)]:
            is_spaced = all(cell[:1] == " " for row in fitting for cell in row[1:])
            names = [given[0], *((" " if is_spaced else "") + name for name in given[1:])]
            fits.append((len(fitting), (-1, delimiter, names)))
    if not any(first_rows):
        return None
    fallback = (-1, reading.delimiter or usual, given) if given else (0, usual, max(first_rows, key=len))
    fallback = max(fits, key=lambda fit: fit[0], default=(0, fallback))[1]
    at, delimiter, cells = min(found, key=lambda one: (one[0], -len(one[2])), default=fallback)

    def find(name: str, fix: str = "") -> int:
        if (column := _column(cells, name)) is None:
            names = column_choices(name, {cell[:40]: "text" for cell in cells})
            where, other_fix = (
                ("column_names", "") if given else ("header", " If it has no header, set `column_names`.")
            )
            raise ShardmillError(f"{unit.file.location} has no column {name!r} in its {where}. {fix}{names}{other_fix}")
        return column

    columns = [find(reading.column, "" if unit.view.composer else "Set `column`. ")]
    columns += [find(reading.id_column, "Set `id_column`. ")] if reading.id_column else []
    others = [
        ALL if name == WHOLE_ROW else _column(cells, name) if isinstance(name, IfPresent) else find(name)
        for name in unit.view.columns
    ]
    names = [reading.column if at == columns[0] else cell.strip() for at, cell in enumerate(cells)]
    spaced = len(cells) > 1 and cells[0][:1] != " " and all(cell[:1] == " " for cell in cells[1:])
    return _Header(delimiter if len(cells) > 1 else NO_DELIMITER, at + 1, len(cells), columns, others, names, spaced)


def _record_starts(whole: Unit, header: _Header, target: int) -> Iterator[tuple[int, int]]:
    """Offsets about `target` apart at which a record starts, each with the number of records before it.

    A line feed may lie inside quotes, so the file has to be scanned. A regex does that far faster than parsing.
    """
    delimiter = b"" if header.delimiter == NO_DELIMITER else re.escape(header.delimiter.encode())
    cell = rb'(?:"(?:[^"]++|"")*+"|(?!")[^\n%s]*+)' % delimiter if whole.reading.quoted else rb"[^\n]*+"
    record = re.compile(cell + (rb"(?:%s%s)*+" % (delimiter, cell) if delimiter else b"") + rb"\r*\n")
    held, offset, last, stop = b"", whole.start, whole.start, whole.stop or whole.file.size
    records = header.records + whole.row_range.first if whole.start else 0
    for start in range(whole.start, stop, BATCH_BYTES):
        held += whole.file.location.read(start, min(start + BATCH_BYTES, stop), whole.file.version)
        at = 0
        while found := record.match(held, at):
            at, records = found.end(), records + 1
            if last + target <= offset + at < stop and records > header.records:
                last = offset + at
                yield last, records
        held, offset = held[at:], offset + at
        if len(held) > LONGEST_SCANNED_RECORD:  # broken quoting, which the reader will name; the rest is one unit
            return


def cut(whole: Unit, target: int, most_rows: int | None = None) -> list[Unit]:
    """The file is scanned only as far as `most_rows` reach, and its rest is one unit."""
    header = _header(whole)
    if header is None:
        return []
    whole, divisible = sized(whole, target)
    if (
        not divisible
        or header.spaced
        or whole.reading.escape
        or re.match(rb"[^\n]*\r[^\n]", whole.file.location.read(0, HEAD_BYTES))  # as rows that end with CR are counted
        or whole.reading.encoding != "utf-8"
        or not (header.delimiter.isascii() or header.width == 1)
    ):
        return [whole]
    inner = []
    for offset, records in _record_starts(whole, header, target):
        inner.append((offset, records - header.records))
        if most_rows and inner[-1][1] >= 2 * most_rows:  # some rows may be empty
            break
    edges = [(whole.start, whole.first_row), *inner, (whole.stop or whole.file.size, whole.stop_row)]
    return [
        replace(whole, start=start, stop=stop, size=stop - start, first_row=first_row, stop_row=stop_row)
        for (start, first_row), (stop, stop_row) in itertools.pairwise(edges)
    ]


def _value(cells: list[str], column: int | None, header: _Header) -> Any:
    """An empty cell is null."""
    if column == ALL:
        return {name: cell or None for name, cell in zip(header.names, cells, strict=False)}
    return None if column is None else cells[column] or None


def read(unit: Unit) -> Iterator[Rows]:
    header = _header(unit)
    assert header is not None
    reader = _reader(line_blocks(unit), header.delimiter, unit, strict=True, skipinitialspace=header.spaced)
    gatherer = Gatherer(unit)
    for number in itertools.count(0 if unit.start else -header.records):
        line = reader.line_num + unit.reading.skip_rows
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(line_place(unit, line)) from None
            problem = (
                f"the quotes do not match ({error}); if a backslash escapes them, set `escape: \\`, and if quotes mean "
                "nothing in this file, `quoted: false`"
            )
            if (
                reader.line_num + unit.reading.skip_rows > line + 1
            ):  # it may have swallowed other rows, which could not be counted
                raise ShardmillError(f"{line_place(unit, line)}: {problem}. Otherwise correct the row.") from None
            if number >= 0:
                gatherer.add_broken(number, line, problem)
            continue
        if cells is None:
            yield gatherer.take(number)
            return
        if number < 0 or (len(cells) < 2 and not "".join(cells).strip(" \t\x1a") and (not cells or header.width > 1)):
            continue
        if len(cells) < header.width or any(cells[header.width :]):
            gatherer.add_broken(number, line, f"the row has {len(cells)} cells and the header has {header.width}")
            continue
        cells = [cell.replace(CR_STAND_IN, "\r") for cell in cells]
        text, *name = (cells[column].encode(errors="surrogateescape") for column in header.columns)
        gatherer.add(number, line, text, name[0] if name else None, [_value(cells, at, header) for at in header.others])
        gatherer.size += (
            sum(map(len, cells)) + len(cells) - len(cells[header.columns[0]]) + len(gatherer.texts[-1] or b"")
        )
        if gatherer.size >= BATCH_BYTES:
            yield gatherer.take(number + 1)
