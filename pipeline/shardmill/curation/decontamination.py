"""`decontaminate`: a document goes when it holds enough of one part of an evaluation item."""

import unicodedata
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.curation.assets import Asset
from shardmill.curation.items import ItemIndex, grams_of
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import ONLY_FOR_WORK, Documents
from shardmill.texts import Texts, take, untouched

CONTAMINATED = "contaminated"


class Matches(NamedTuple):
    """With an entry for each text that holds an item."""

    places: list[int]
    items: list[NDArray[np.int64]]
    best: list[int]  # the item of which it holds most
    scores: list[float]


def find_items(texts: Texts, index: ItemIndex) -> Matches:
    from shardmill.curation.kernels.items import count_overlaps

    found = Matches([], [], [], [])
    if not index.ns:
        return found
    (grams, bounds), met = grams_of(texts, index.ns), untouched(len(index.grams.hashes) + 1, bool)
    counts, touched = (untouched(len(index.sizes) + 1, np.int64) for _ in range(2))
    for at in np.flatnonzero(np.diff(bounds)).tolist():
        if not (listed := count_overlaps(grams[bounds[at] : bounds[at + 1]], index.grams, met, counts, touched)):
            continue
        parts = np.sort(touched[:listed])
        held, counts[parts] = counts[parts], 0
        if (is_enough := held >= index.needed[parts]).any():
            items, shares = index.items[parts[is_enough]], (held / index.sizes[parts])[is_enough]
            found.places.append(at)
            found.items.append(np.unique(items))
            found.best.append(items[shares.argmax()])
            found.scores.append(round(shares.max(), 3))
    return found


@dataclass(frozen=True, slots=True)
class Decontaminate:
    index: Asset
    items: str  # a key of them that does not depend on where their files lie
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return f"decontaminate 2 {unicodedata.unidata_version} {self.items}{ONLY_FOR_WORK}{self.index.key}"

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        found = find_items(batch.texts, index := self.index.value)
        if not found.places:
            return batch
        cause = {f"matched_{name}": take(values, np.array(found.best)) for name, values in index.places.items()}
        reasons = [f"{CONTAMINATED}:{name}" for name in cause["matched_source"].to_pylist()]
        gone = np.isin(np.arange(len(batch.rows)), found.places)
        return ledger.remove(batch, gone, reasons, score=pa.array(found.scores), items=pa.array(found.items), **cause)
