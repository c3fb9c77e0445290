"""Which units of a source were read, and what became of their rows. A row counts once, however often it was read."""

import itertools
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DamagedFile, ShardmillError
from shardmill.records import to_json
from shardmill.sources.reads import FIELDS, WIDTH, Read, unit_from_row, unit_to_row
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import NO_COPIES, OTHER_SIDE, TAKEN_DOWN
from shardmill.storage import Location
from shardmill.storage.checked import Arrays, read_arrays, write_arrays

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input

FORMAT_VERSION = 4
NO_DIGEST = -1
# A row is a unit's, and then these. The last three say which of its documents were encoded.
DIGEST, REMOVED, SIDE, FIRST_BAND, STOP_BAND = range(WIDTH, WIDTH + 5)
FILE, FILES = 2, 3
START, STOP, CAP, WINDOW, WINDOW_ROWS = (
    5 + FIELDS.index(name) for name in ("start", "stop", "max_documents", "window_start", "window_rows")
)


def read_row(source: int, unit: Unit, tally: Tally, is_held_out: bool, bands: range) -> list[int]:
    has_scan = unit.view.verdicts or unit.view.cuts or unit.view.joined  # which has the digest
    digest = NO_DIGEST if has_scan else tally.digest
    removed = tally.removed.total() - sum(tally.removed[one] for one in (OTHER_SIDE, NO_COPIES, TAKEN_DOWN))
    row = unit_to_row(source, replace(unit, view=unit.view.both_sides()))
    return [*row, digest, removed, is_held_out, bands.start, bands.stop]


class Reads(NamedTuple):
    rows: NDArray[np.int64]
    details: bytes  # a line of JSON for each: its tally, and what encoding noted

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], details: Sequence[str]) -> "Reads":
        return cls(np.array(rows, np.int64).reshape(-1, STOP_BAND + 1), "".join(f"{one}\n" for one in details).encode())


def _outermost(rows: NDArray[np.int64], one_side: NDArray[np.int64] | None = None) -> NDArray[np.bool_]:
    """Units lie apart, or one inside another. Of equal ones, the first counts. Within `one_side`, so do bands."""

    def column(at: int, default: int = -1) -> NDArray[np.int64]:
        values = rows[:, at] if one_side is None else rows[one_side, at]
        return np.where(values < 0, default, values) * (at < FIRST_BAND or one_side is not None)

    if not (count := len(column(FILE))):
        return np.zeros(0, bool)
    end = 1 << 61
    last_row = np.minimum(column(CAP, end), np.minimum(end, column(WINDOW) + column(WINDOW_ROWS, end)))
    lows = [column(at) for at in (FILE, START, WINDOW, FIRST_BAND)]
    highs = np.stack([lows[0] + column(FILES), column(STOP, end), last_row, column(STOP_BAND)])
    by_high, ranks = np.lexsort(highs[::-1]), np.empty(count, np.int64)
    ranks[by_high] = np.cumsum(np.append(True, np.diff(highs[:, by_high]).any(axis=0)))
    order, kept = np.lexsort((-ranks, *lows[::-1])), np.empty(count, bool)
    kept[order] = np.diff(np.maximum.accumulate(ranks[order]), prepend=0) > 0
    return kept


class Totals(NamedTuple):
    tally: Tally
    notes: tuple[Counter[str], Counter[str]]  # of the documents for training, and of those held out


@dataclass
class Account:
    _rows: list[NDArray[np.int64]] = field(default_factory=list)
    details: list[bytes] = field(default_factory=list)  # compressed
    others: list[NDArray[np.int64]] = field(default_factory=list)  # reads that only vouch for the input, as rows

    def add(self, reads: Sequence[Reads]) -> None:
        self._rows.append(np.concatenate([one.rows for one in reads]))
        self.details.append(zlib.compress(b"".join(one.details for one in reads), 1))

    @property
    def rows(self) -> NDArray[np.int64]:
        if len(self._rows) != 1:
            self._rows = [np.concatenate([*self._rows, Reads.of([], []).rows])]
        return self._rows[0]

    def _details(self, wanted: NDArray[np.bool_]) -> Iterator[Any]:
        lines = (line for block in self.details for line in zlib.decompress(block).splitlines())
        return map(json.loads, itertools.compress(lines, wanted.tolist()))

    def totals(self) -> Totals:
        rows, notes = self.rows, (Counter[str](), Counter[str]())
        counted, noted = _outermost(rows), np.zeros(len(rows), bool)
        for side in (rows[:, SIDE] == 0, rows[:, SIDE] == 1):
            noted[side] = _outermost(rows, np.flatnonzero(side))

        def tallies() -> Iterator[Tally]:
            for at, (tally, own) in zip(np.flatnonzero(counted | noted), self._details(counted | noted), strict=True):
                if own and noted[at]:
                    notes[rows[at, SIDE]].update(own)
                if counted[at]:
                    yield Tally.from_json(tally)

        return Totals(Tally.sum(tallies()), notes)

    def documents_by_unit(self, left_out: Sequence[str]) -> dict[tuple[int, ...], int]:
        """For the units whose side for training was encoded whole: how many documents they give. See `unit_name`."""
        rows = self.rows
        whole = (
            (rows[:, SIDE] == 0)
            & (rows[:, FIRST_BAND] == 0)
            & (rows[:, STOP_BAND] == rows[:, STOP_BAND].max(initial=0))
        )
        return {
            tuple(name): tally.get("documents", 0) - sum(notes.get(kind, 0) for kind in left_out)
            for name, (tally, notes) in zip(
                rows[whole][:, [FILE, FILES, START, STOP, CAP, WINDOW]].tolist(), self._details(whole), strict=True
            )
        }

    def removals(self, resolved: "Input") -> list[tuple[Unit, int]]:
        """The units that lost documents, without their verdicts, and how many."""
        rows, plain = self.rows, [replace(resolved, verdicts=None)]
        rows = rows[_outermost(rows) & (rows[:, REMOVED] > 0)].tolist()
        return [(unit_from_row([0, *row[1:WIDTH]], plain)[1], row[REMOVED]) for row in rows]

    def vouchers(self, inputs: Sequence["Input"]) -> Iterator[Read]:
        for rows in (self.rows[:, : DIGEST + 1], *self.others):
            yield from (Read.from_row(row, inputs) for row in rows.tolist() if row[DIGEST] != NO_DIGEST)


def details_of(tally: Tally, notes: Mapping[str, int]) -> str:
    return json.dumps([to_json(Tally.sum([tally])), notes], separators=(",", ":"), sort_keys=True)


def unit_name(unit: Unit) -> tuple[int, ...]:
    return unit.file_number, len(unit.files), unit.start, unit.stop or -1, unit.max_documents or -1, unit.window_start


def save_accounts(accounts: Sequence[Account], location: Location) -> None:
    arrays = {}
    for at, account in enumerate(accounts):
        arrays[f"rows {at}"] = account.rows
        arrays[f"details {at}"] = np.frombuffer(b"".join(account.details), np.uint8)
        arrays[f"blocks {at}"] = np.cumsum([0, *map(len, account.details)])
        arrays[f"others {at}"] = np.concatenate([np.zeros((0, DIGEST + 1), np.int64), *account.others])
    write_arrays(location, {"format_version": FORMAT_VERSION, "sources": len(accounts)}, arrays, durable=True)


def read_layout(location: Location) -> Arrays | None:
    """Of any version. None if it is absent or damaged."""
    try:
        stored = read_arrays(location)
    except DamagedFile:
        return None
    if stored.notes["format_version"] > FORMAT_VERSION:
        raise ShardmillError(f"{location} was written in a newer format. Upgrade shardmill.")
    return stored


def accounts_in(stored: Arrays) -> list[Account]:
    notes, arrays = stored
    accounts = []
    for at in range(notes["sources"]):
        blocks = [
            arrays[f"details {at}"][start:stop].tobytes() for start, stop in itertools.pairwise(arrays[f"blocks {at}"])
        ]
        accounts.append(Account([arrays[f"rows {at}"]], blocks, [arrays[f"others {at}"]]))
    return accounts
