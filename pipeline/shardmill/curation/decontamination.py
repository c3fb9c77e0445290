"""`decontaminate`: a document goes when it holds enough of the word 8-grams of one evaluation item."""

import unicodedata
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.curation.assets import Asset
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import Documents
from shardmill.texts import Texts, padded, starts_of, take, untouched

GRAM_WORDS = 8
MAX_GRAMS = 50_000_000
CONTAMINATED = "contaminated"


def grams_of(texts: Texts) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
    """Their hashes, and the bounds of each text's."""
    from shardmill.curation.kernels.characters import folds
    from shardmill.curation.kernels.shingles import find_grams

    text, bounds = padded(texts)
    grams, ends = untouched(len(text), np.uint64), np.zeros_like(bounds)
    find_grams(text, bounds, folds(), GRAM_WORDS, grams, ends[1:])
    return grams[: ends[-1]], ends


class ItemIndex(NamedTuple):
    """Items are numbered through all sets."""

    items: Any  # as the kernel takes them
    sizes: NDArray[np.int64]  # each one's distinct n-grams; 0 if it is too short to judge
    overlaps: NDArray[np.float64]  # the share of them that a document may not reach
    places: dict[str, Any]  # Arrow arrays: each one's source, file, row and id

    @staticmethod
    def of(
        grams: NDArray[np.uint64], counts: NDArray[np.int64], overlaps: NDArray[np.float64], places: dict[str, Any]
    ) -> "ItemIndex":
        from shardmill.curation.kernels.shingles import Items

        owners = np.repeat(np.arange(len(counts), dtype=np.int32), counts)
        order = np.argsort(grams, kind="stable")
        grams, owners = grams[order], owners[order]
        distinct = np.append(True, (grams[1:] != grams[:-1]) | (owners[1:] != owners[:-1]))[: len(grams)]
        grams, owners, bits = grams[distinct], owners[distinct], len(grams).bit_length() + 1
        starts = starts_of(np.bincount((grams >> np.uint64(64 - bits)).astype(np.int64), minlength=1 << bits))
        items = Items(grams, owners, starts.astype(np.int32), 64 - bits)
        return ItemIndex(items, np.bincount(owners, minlength=len(counts)), overlaps, places)


@dataclass(frozen=True, slots=True)
class Decontaminate:
    index: Asset
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return f"decontaminate 1 {unicodedata.unidata_version} {self.index.key}"

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        from shardmill.curation.kernels.shingles import count_overlaps

        index: ItemIndex = self.index.value
        (grams, bounds), met = grams_of(batch.texts), untouched(len(index.items.grams) + 1, bool)
        counts, touched = (untouched(len(index.sizes) + 1, np.int64) for _ in range(2))
        gone, found, best, scores = np.zeros(len(batch.rows), bool), [], [], []
        for at in np.flatnonzero(np.diff(bounds)).tolist():
            if not (listed := count_overlaps(grams[bounds[at] : bounds[at + 1]], index.items, met, counts, touched)):
                continue
            items = np.sort(touched[:listed])
            shares, counts[items] = counts[items] / index.sizes[items], 0
            if (held := shares >= index.overlaps[items]).any():
                gone[at] = True
                found.append(items[held])
                best.append(items[held][shares[held].argmax()])
                scores.append(round(shares[held].max(), 3))
        if not found:
            return batch
        cause = {f"matched_{name}": take(values, np.array(best)) for name, values in index.places.items()}
        reasons = [f"{CONTAMINATED}:{name}" for name in cause["matched_source"].to_pylist()]
        return ledger.remove(batch, gone, reasons, score=pa.array(scores), items=pa.array(found), **cause)
