"""Turns a unit's rows into documents. This is the one place that decides what is skipped, repaired or refused."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64

from shardmill.errors import ShardmillError
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.formats import reader
from shardmill.sources.keeping import Batches, kept_batches, place_of
from shardmill.sources.ledger import Ledger, OnRemoved, RowFault
from shardmill.sources.streams import line_place
from shardmill.sources.units import JOINED, ROW_BITS, Rows, Tally, Unit, too_large
from shardmill.sources.view import OTHER_SIDE, UNCUT, Documents, Reading
from shardmill.texts import MAX_DOCUMENT_BYTES, buffers, from_bytes, is_utf8, nulls, sizes

BAD_ROW = "bad_row"
BAD_ROWS_ALLOWED = 10  # however few rows there are, unless the share is 0
NOT_UTF8 = "the text is not valid in its encoding (set `encoding`, or `on_invalid_text: replace`)"


def repair_utf8(raw: bytes, reading: Reading, notes: Counter[str]) -> bytes | None:
    """The bytes as valid UTF-8, or None if they are not and may not be repaired."""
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
    broken, repaired, texts = dict(rows.broken), dict(rows.repaired), []
    for place, raw in enumerate(rows.texts.to_pylist()):
        text = raw and repair_utf8(raw, reading, repaired.setdefault(place, Counter()))
        if raw and text is None:
            broken[place] = NOT_UTF8
        texts.append(text)
    return rows._replace(texts=from_bytes(texts, pa.large_binary()), broken=broken, repaired=repaired)


def row_place(unit: Unit, number: int) -> str:
    """Names a row that is counted from the unit's start."""
    if unit.format == JOINED:
        return f"The document joined from row {number % (1 << ROW_BITS)} of file {number >> ROW_BITS} (from 0)"
    if unit.is_group:
        return row_place(unit.member(number >> ROW_BITS), number % (1 << ROW_BITS))
    if unit.format in ("jsonl", "text"):
        return line_place(unit, number)
    if unit.format == "files":
        return unit.files[number].location.url
    return f"{unit.file.location}, row {(unit.first_row or 0) + number} (from 0)"


@contextmanager
def naming_rows(unit: Unit) -> Iterator[None]:
    try:
        yield
    except RowFault as fault:
        raise ShardmillError(f"{row_place(unit, fault.row)}: {fault.problem}") from None


def _place(unit: Unit, rows: Rows, at: int) -> str:
    if rows.lines is None:
        return row_place(unit, int(rows.numbers[at]))
    return line_place(unit.member(int(rows.numbers[at]) >> ROW_BITS) if unit.is_group else unit, int(rows.lines[at]))


def _unchanged_rows(unit: Unit) -> Generator[Rows, None, None]:
    """A batch is given only once its file is known to be as it was listed. A change also explains any error."""

    def check() -> None:
        for file in unit.files:
            file.check_unchanged()

    try:
        for rows in reader(unit.format).read(unit):
            check()
            yield rows
    except Exception:
        check()
        raise
    check()


def _documents(rows: Rows, unit: Unit, tally: Tally) -> Documents:
    """Counts the rows in the tally. Those outside the unit's window, or past its cap, are not counted or blamed."""
    absent = nulls(rows.texts)
    lengths = np.where(absent, 0, sizes(rows.texts))
    first = int(np.searchsorted(rows.numbers, unit.window_start))
    stop = (
        len(lengths)
        if unit.window_rows is None
        else int(np.searchsorted(rows.numbers, unit.window_start + unit.window_rows))
    )
    kept = first + np.flatnonzero(lengths[first:stop])
    if unit.max_documents is not None and len(kept) >= (wanted := unit.max_documents - tally.documents_read):
        kept = kept[:wanted]
        stop = int(kept[-1]) + 1

    broken = sorted(place for place in rows.broken if first <= place < stop)
    if broken and unit.reading.on_bad_rows == "fail":
        raise ShardmillError(
            f"{_place(unit, rows, broken[0])}: {rows.broken[broken[0]]}. "
            f"{'Or' if unit.format == 'files' else 'Correct the row, or'} set `on_bad_rows: skip` to count such rows "
            "and go on."
        )
    if lengths[kept].max(initial=0) > MAX_DOCUMENT_BYTES:
        raise too_large(_place(unit, rows, int(kept[lengths[kept].argmax()])))
    null = int(absent[first:stop].sum())
    reasons = Counter(reason for place, reason in rows.skipped.items() if first <= place < stop)
    tally.rows += stop - first + rows.joined
    tally.skipped += reasons + Counter(
        {
            BAD_ROW: len(broken),
            "null": null - len(broken) - reasons.total(),
            "empty": stop - first - null - len(kept),
            JOINED: rows.joined,
        }
    )
    for place, notes in rows.repaired.items():
        if notes and first <= place < stop:
            tally.mended += notes
    tally.size += rows.size
    tally.next_number = rows.next_number
    return rows.documents().take(kept)


class _Digest:
    """Each kind of value has a hash of its own, so that the result does not depend on where batches end."""

    def __init__(self) -> None:
        self._hashes = {name: xxh3_64() for name in ("rows", "texts", "texts sizes", "ids", "ids sizes")}

    def add(self, batch: Documents) -> None:
        self._hashes["rows"].update(np.ascontiguousarray(batch.rows).data)
        if CONVERSATION in batch.columns:
            outlines = "".join([one.outline for one in batch.columns[CONVERSATION]])
            self._hashes.setdefault(CONVERSATION, xxh3_64()).update(outlines.encode())
        for name, values in (("texts", batch.texts), ("ids", batch.ids)):
            if values is not None:
                data, offsets = buffers(values)
                self._hashes[name].update(data[offsets[0] : offsets[-1]].data)
                self._hashes[f"{name} sizes"].update(np.diff(offsets).data)

    def result(self) -> int:
        return xxh3_64(b"".join(one.digest() for one in self._hashes.values())).intdigest() >> 1


def _after_first_steps(unit: Unit, tally: Tally, ledger: Ledger) -> Batches:
    view, extractor = unit.view, unit.extractor
    holdout = view.keeping.holdout if view.keeping else view.holdout
    with closing(_unchanged_rows(unit)) as batches:
        for rows in batches:
            rows = _valid(view.composer(rows) if view.composer and len(rows.numbers) else rows, unit.reading)
            batch = _documents(extractor(rows, unit) if extractor else rows, unit, tally)
            batch = batch if batch.ids is None else batch._replace(ids=view.masked_ids(batch.ids))
            batch = holdout.marked(batch) if holdout and len(batch.rows) else batch
            yield _after(view.first_steps, batch, unit, ledger)
            past_window = unit.window_rows is not None and rows.next_number >= unit.window_start + unit.window_rows
            if past_window or tally.documents_read == unit.max_documents:
                break


def _after(
    steps: Iterable[Callable[[Documents, Ledger], Documents]], batch: Documents, unit: Unit, ledger: Ledger
) -> Documents:
    with naming_rows(unit):
        for step in steps:
            batch = step(batch, ledger) if len(batch.rows) else batch
    return batch


def read_documents(unit: Unit, tally: Tally, on_removed: OnRemoved | None = None, is_scan: bool = False) -> Batches:
    """The unit's documents after its view's steps, in batches that are not empty. Other passes follow a scan."""
    digest, ledger, kept = _Digest(), Ledger(tally, on_removed), place_of(unit)
    steps: list[Any] = [*(partial(cut, unit=unit) for cut in unit.view.cuts), *unit.view.last_steps]
    first = partial(kept_batches, kept, _after_first_steps) if kept and (is_scan or kept.stat()) else _after_first_steps
    with closing(first(unit, tally, ledger)) as batches:
        for batch in batches:
            batch = batch._replace(columns={**batch.columns, UNCUT: batch.texts}) if unit.view.cuts else batch
            batch = _after(steps, batch, unit, ledger)
            ledger.end_batch()
            tally.documents += len(batch.rows)
            tally.bytes += int(sizes(batch.texts).sum())
            if len(batch.rows):
                digest.add(batch)
                yield batch
    tally.digest = digest.result()


def tally_of(unit: Unit) -> Tally:
    """Reads the unit only to count it, and for its digest."""
    tally = Tally()
    for _ in read_documents(unit, tally):
        pass
    return tally


def check_bad_share(name: str, tally: Tally, share: float) -> None:
    bad = tally.skipped[BAD_ROW]
    if bad > max(share * tally.rows, BAD_ROWS_ALLOWED if share else 0):
        raise ShardmillError(
            f"Source {name}: {bad:,} of {tally.rows:,} rows are bad, which is over its max_bad_share of {share:g}. "
            "Set `on_bad_rows: fail` to see the first, or raise `max_bad_share`."
        )


def why_empty(tallies: Iterable[Tally]) -> str:
    """For an error: what was removed, if anything was."""
    removed = Tally.sum(tallies).removed
    reasons = ", ".join(f"{count:,} by {reason}" for reason, count in removed.most_common(5) if reason != OTHER_SIDE)
    return reasons and f"All were removed: {reasons}. Loosen those settings."
