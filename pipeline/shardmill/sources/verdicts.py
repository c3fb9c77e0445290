"""What deduplication decided about a source's rows, and the step that applies it.

A verdict is named by an address, which is its file's number and its row there, since stages cut files differently.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from shardmill.hashing import fingerprint
from shardmill.sources.units import Unit
from shardmill.sources.view import Documents
from shardmill.storage import Location
from shardmill.texts import integers, nulls, take

if TYPE_CHECKING:
    from shardmill.sources.ledger import Ledger

DUPLICATES = "duplicates"


class Block(NamedTuple):
    """Some adjoining documents of a source."""

    source: str
    first: int  # addresses
    stop: int
    removed: str  # a digest of which of them go, and why; empty if none does
    matches: str  # and of what they matched, and how many the others were matched by
    is_rewritten: bool  # whether a filter changed any text of its unit


class StoredBlock(NamedTuple):
    block: Block
    location: Location
    row_group: int


@functools.lru_cache(16)
def _read(stored: StoredBlock) -> dict[str, Any]:
    from shardmill.output.curated import CAUSE, columns_of, opened

    names = ["address", DUPLICATES, "items", *(name for name, _ in CAUSE)]
    with opened(stored.location) as file:
        return columns_of(file.read_row_group(stored.row_group, names, use_threads=False))


@dataclass(frozen=True, slots=True)
class UnitVerdicts:
    """Removes what the scan's filters removed too, so that only those which rewrite text have to run again."""

    first: int  # the address of the unit's first row
    shift: int
    blocks: tuple[StoredBlock, ...]
    counts_duplicates: bool = False
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    @property
    def key(self) -> str:
        """It holds nothing of other units, so a change elsewhere encodes nothing here again."""
        return fingerprint([(one.first - self.first, one.removed) for one, *_ in self.blocks if one.removed])

    @property
    def matches_key(self) -> str:
        return fingerprint([one.block.matches for one in self.blocks])

    @property
    def is_rewritten(self) -> bool:
        return any(one.block.is_rewritten for one in self.blocks)

    def __call__(self, batch: Documents, ledger: "Ledger") -> Documents:
        low, high = (self.first + (int(row) << self.shift) for row in batch.rows[[0, -1]])
        counts = np.zeros(len(batch.rows), np.int64)
        for stored in self.blocks:
            block = stored.block
            if block.stop <= low or high < block.first or not (block.removed or self.counts_duplicates):
                continue
            judged, addresses = _read(stored), self.first + (batch.rows << self.shift)
            inside = (block.first <= addresses) & (addresses < block.stop)
            places = np.searchsorted(judged["address"].to_numpy(), addresses[inside])
            is_kept, gone = nulls(judged["reason"])[places], inside.copy()
            gone[inside] = ~is_kept
            counts[inside] = judged[DUPLICATES].to_numpy()[places]
            counts = counts[~gone]
            cause = {name: take(values, places[~is_kept]) for name, values in judged.items()}
            batch = ledger.remove(batch, gone, cause.pop("reason").to_pylist(), **cause)
        if self.counts_duplicates:
            return batch._replace(columns={**batch.columns, DUPLICATES: integers(counts)})
        return batch


@dataclass(frozen=True)
class SourceVerdicts:
    blocks: Sequence[StoredBlock]  # in order
    scans: Sequence[tuple[Unit, int]] = ()  # the units that this run scanned, each with its digest

    @functools.cached_property
    def key(self) -> str:
        return fingerprint([(one.first, one.removed) for one, *_ in self.blocks])

    def attach(self, unit: Unit) -> Unit:
        """`unit` has its rows numbered."""
        first, stop = unit.addresses
        low = bisect.bisect_right(self.blocks, first, key=lambda one: one.block.stop)
        high = bisect.bisect_left(self.blocks, stop, key=lambda one: one.block.first)
        verdicts = UnitVerdicts(
            first, unit.row_shift, tuple(self.blocks[low:high]), DUPLICATES in unit.view.later_columns
        )
        return replace(unit, view=replace(unit.view, verdicts=verdicts))
