"""Turns a unit's rows into documents. This is the one place that decides what is skipped, mended or refused."""

from collections import Counter
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.sources.formats import reader
from shardmill.sources.streams import line_place
from shardmill.sources.units import Reading, Rows, Tally, Unit, too_large
from shardmill.texts import MAX_DOCUMENT_BYTES, Texts, from_bytes, is_utf8, nulls, sizes, take

BAD_ROW = "bad_row"
NOT_UTF8 = "the text is not valid in its encoding (set `encoding`, or `on_invalid_text: replace`)"


class Documents(NamedTuple):
    texts: Texts  # valid UTF-8; none null or empty
    rows: NDArray[np.int64]  # counted from the unit's start
    ids: Texts | None


def mend(raw: bytes, reading: Reading, notes: Counter[str]) -> bytes | None:
    """The bytes as valid UTF-8, or None if they are not and may not be mended."""
    kept = raw.decode(errors="ignore").encode()
    if len(kept) == len(raw):
        return raw
    if reading.on_invalid_text == "fail":
        return None
    notes["invalid_bytes"] += len(raw) - len(kept)
    return kept if reading.on_invalid_text == "drop" else raw.decode(errors="replace").encode()


def _valid(rows: Rows, reading: Reading) -> Rows:
    if is_utf8(rows.texts):
        return rows
    broken, mended, texts = dict(rows.broken), dict(rows.mended), []
    for place, raw in enumerate(rows.texts.to_pylist()):
        text = raw and mend(raw, reading, mended.setdefault(place, Counter()))
        if raw and text is None:
            broken[place] = NOT_UTF8
        texts.append(text)
    return rows._replace(texts=from_bytes(texts, pa.large_binary()), broken=broken, mended=mended)


def _place(unit: Unit, rows: Rows, at: int) -> str:
    if rows.lines is not None:
        return line_place(unit, int(rows.lines[at]))
    if unit.format == "files":
        return unit.files[rows.numbers[at]].location.url
    return f"{unit.file.location}, row {(unit.first_row or 0) + rows.numbers[at]} (from 0)"


def read_documents(unit: Unit, tally: Tally) -> Generator[Documents, None, None]:
    """Yields no empty batch. Rows past the unit's `max_documents` are neither counted nor blamed."""
    for rows in reader(unit.format).read(unit):
        rows = _valid(rows, unit.reading)
        absent = nulls(rows.texts)
        lengths = np.where(absent, 0, sizes(rows.texts))
        kept = np.flatnonzero(lengths)
        wanted = None if unit.max_documents is None else unit.max_documents - tally.documents
        finished = wanted is not None and len(kept) >= wanted
        kept = kept[:wanted]
        seen = int(kept[-1]) + 1 if finished else len(lengths)

        broken = sorted(place for place in rows.broken if place < seen)
        if broken and unit.reading.on_bad_rows == "fail":
            raise ShardmillError(
                f"{_place(unit, rows, broken[0])}: {rows.broken[broken[0]]}. "
                "Mend the row, or set `on_bad_rows: skip` to count such rows and go on."
            )
        if lengths[:seen].max(initial=0) > MAX_DOCUMENT_BYTES:
            raise too_large(_place(unit, rows, int(lengths[:seen].argmax())))
        null = int(absent[:seen].sum())
        tally.skipped += Counter({BAD_ROW: len(broken), "null": null - len(broken), "empty": seen - null - len(kept)})
        for place, notes in rows.mended.items():
            if notes and place < seen:
                tally.mended += notes
        tally.rows += seen
        tally.documents += len(kept)
        tally.bytes += int(lengths[:seen].sum())
        tally.size += rows.size
        tally.next_number = rows.next_number

        if len(kept) == len(lengths) > 0:
            yield Documents(rows.texts.view(pa.large_string()), rows.numbers, rows.ids)
        elif len(kept):
            ids = None if rows.ids is None else take(rows.ids, kept)
            yield Documents(take(rows.texts, kept).view(pa.large_string()), rows.numbers[kept], ids)
        if finished:
            return


def check_bad_share(name: str, tally: Tally, share: float, always_allowed: int = 10) -> None:
    bad = tally.skipped[BAD_ROW]
    if bad > max(share * tally.rows, always_allowed if share else 0):
        raise ShardmillError(
            f"Source {name}: {bad:,} of {tally.rows:,} rows are bad, which is over its max_bad_share of {share:g}. "
            "Set `on_bad_rows: fail` to see the first, or raise `max_bad_share`."
        )
