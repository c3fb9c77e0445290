"""The stretches that `dedup_lines` and `dedup_substrings` found in a source, and the step that cuts them out."""

import bisect
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.hashing import fingerprint
from shardmill.output.folder import OutputFolder
from shardmill.output.manifest import CutsFile, Trimmed
from shardmill.sources.units import Unit
from shardmill.sources.view import Documents
from shardmill.storage import Location
from shardmill.texts import Texts, as_numpy, buffers, character_starts, from_buffers, starts_of, take

if TYPE_CHECKING:
    from shardmill.sources.ledger import Ledger

LINES, SUBSTRINGS = STEPS = "dedup_lines", "dedup_substrings"  # in the order in which they run
Numbers = NDArray[np.int64]


class StoredCuts(NamedTuple):
    location: Location
    listed: CutsFile


@functools.lru_cache(8)
def _read(stored: StoredCuts) -> Numbers:
    """Rows of addresses, starts and stops."""
    from shardmill.output.curated import opened

    with opened(stored.location) as file:
        table = file.read(["address", "start", "stop"], use_threads=False)
    return np.stack([as_numpy(column) for column in table.columns])


def without(texts: Texts, owners: Numbers, starts: Numbers, stops: Numbers) -> Texts:
    """The stretches are in order. One keeps any character that it has only a part of."""
    import pyarrow.compute as pc

    data, offsets = buffers(texts)
    starts, stops = (np.minimum(offsets[owners] + places, offsets[owners + 1]) for places in (starts, stops))
    for _ in range(3):
        starts = starts + (character_starts(data, starts, offsets[-1]) != starts)
    stops = np.maximum(starts, character_starts(data, stops, offsets[-1]))
    edges = np.concatenate([offsets[:1], np.stack([starts, stops], axis=1).reshape(-1), offsets[-1:]])
    kept, _ = buffers(take(from_buffers(data, edges), np.arange(0, len(edges), 2)))
    lost = np.bincount(owners, stops - starts, len(texts)).astype(np.int64)
    left = from_buffers(kept, offsets - offsets[0] - starts_of(lost))
    if (is_blank := as_numpy(pc.ascii_is_space(left)) & (lost > 0)).any():
        blanks = np.flatnonzero(is_blank)
        return without(left, blanks, blanks * 0, np.diff(buffers(left)[1])[blanks])
    return left


@dataclass(frozen=True, slots=True)
class CutStep:
    name: str
    files: tuple[StoredCuts, ...]
    key: str

    def stretches(self, addresses: Numbers) -> tuple[Numbers, Numbers, Numbers]:
        """Of the documents at those addresses, which rise: each one's place among them, start and stop."""
        found = [np.zeros((3, 0), np.int64)]
        for stored in self.files:
            if stored.listed.first <= addresses[-1] and addresses[0] < stored.listed.stop:
                rows = _read(stored)
                found.append(rows[:, slice(*np.searchsorted(rows[0], [addresses[0], addresses[-1] + 1]))])
        named, starts, stops = np.concatenate(found, axis=1)
        is_there = addresses[owners := np.searchsorted(addresses, named)] == named
        return owners[is_there], starts[is_there], stops[is_there]

    def __call__(self, batch: Documents, ledger: "Ledger", unit: Unit) -> Documents:
        owners, starts, stops = self.stretches(unit.addresses[0] + (batch.rows << unit.row_shift))
        return ledger.shorten(batch, without(batch.texts, owners, starts, stops), self.name) if len(owners) else batch


@dataclass(frozen=True)
class SourceCuts:
    by_step: dict[str, list[StoredCuts]]  # each in order
    scans: Sequence[tuple[Unit, int]] = ()  # the units that this run scanned, each with its digest

    @classmethod
    def stored(cls, out: OutputFolder, trimmed: Iterable[Trimmed], source: str) -> "SourceCuts":
        by_step: dict[str, Any] = {}
        for one in (one for one in trimmed if one.source == source):
            by_step.setdefault(one.step, []).extend(StoredCuts(out / file.file.path, file) for file in one.files)
        return cls(by_step)

    @functools.cached_property
    def key(self) -> str:
        return fingerprint([one.listed.file.sha256 for files in self.by_step.values() for one in files])

    def before(self, step: str) -> "SourceCuts":
        return SourceCuts({name: own for name, own in self.by_step.items() if STEPS.index(name) < STEPS.index(step)})

    def attach(self, unit: Unit) -> Unit:
        """`unit` has its rows numbered."""
        (first, stop), steps = unit.addresses, []
        for name, files in self.by_step.items():
            low = bisect.bisect_right(files, first, key=lambda one: one.listed.stop)
            own = files[low : bisect.bisect_left(files, stop, key=lambda one: one.listed.first)]
            steps.append(CutStep(name, tuple(own), fingerprint(name, first, [one.listed.file.sha256 for one in own])))
        return replace(unit, view=replace(unit.view, cuts=tuple(steps)))
