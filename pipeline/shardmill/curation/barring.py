"""Keeps documents out by their ids: those that `exclude` lists, and those that were taken down, with their copies."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.assets import Asset
from shardmill.curation.pii import stored_ids
from shardmill.curation.similarity import Method, similar_pairs
from shardmill.hashing import fingerprint
from shardmill.output.takedowns import Takedown
from shardmill.sources.layout import LAYOUT, Layout
from shardmill.sources.ledger import Ledger
from shardmill.sources.values import as_text
from shardmill.sources.view import UNCUT, Documents
from shardmill.texts import Texts, from_bytes, hashes_of

EXCLUDED = "excluded"
MINHASH = Method("minhash", 0.8, by_source=False, has_earlier=False)


def _are_among(ids: Texts | None, wanted: Collection[str], count: int) -> NDArray[np.bool_]:
    if ids is None:
        return np.zeros(count, bool)
    return np.array([one is not None and one.strip() in wanted for one in as_text(ids).to_pylist()], bool)


@dataclass(frozen=True, slots=True)
class Exclude:
    ids: Asset
    waits_for_verdicts: bool  # so that the copies which are removed in their favour stay out
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    @property
    def key(self) -> str:
        return f"exclude {self.ids.key}"

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        return ledger.remove(batch, _are_among(batch.ids, self.ids.value, len(batch.rows)), EXCLUDED)


class Barred:
    def __init__(self, takedowns: Sequence[Takedown], sources: Iterable[Mapping[str, Any]] = ()) -> None:
        """The `sources` may mask their ids."""
        self._ids = stored_ids([one.id for one in takedowns], sources)
        self._signatures = [bytes.fromhex(own) for one in takedowns for own in one.signatures]
        self._hashes = np.array([int(own, 16) for one in takedowns for own in one.hashes], np.uint64)
        self.key = fingerprint([(one.id, one.signatures, *one.hashes) for one in takedowns])

    @staticmethod
    def _signed(signatures: Sequence[bytes]) -> Any:
        return MINHASH.signed(from_bytes(signatures), np.zeros(len(signatures), np.int64))

    @cached_property
    def _keys(self) -> tuple[NDArray[np.uint64], NDArray[np.int64]]:
        """In order, each with its signature's number."""
        keys = np.concatenate(list(MINHASH.keys(self._signed(self._signatures))))
        return keys[order := np.argsort(keys)], order % len(self._signatures)

    def _are_copies(self, batch: Documents) -> NDArray[np.bool_]:
        (known, owners), signatures = self._keys, list(map(bytes, MINHASH.signatures(batch)))
        keys = np.stack(list(MINHASH.keys(self._signed(signatures))))
        places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
        is_shared, found = known[places] == keys, np.zeros(len(signatures), bool)
        for at in np.flatnonzero(is_shared.any(axis=0)).tolist():
            near = [self._signatures[one] for one in np.unique(owners[places[is_shared[:, at], at]])]
            pairs = similar_pairs(MINHASH, self._signed([*near, signatures[at]]), len(near), len(near) + 1)
            found[at] = len(pairs[0])
        return found

    def __call__(self, batch: Documents) -> NDArray[np.bool_]:
        """A joined document is barred if one of its files is."""
        found = _are_among(batch.ids, self._ids, len(batch.rows))
        if LAYOUT in batch.columns:
            layout = Layout.of(batch, np.arange(len(found)))
            found[layout.owners[_are_among(layout.ids, self._ids, len(layout.owners))]] = True
        if len(self._hashes):
            found |= np.isin(hashes_of(batch.texts), self._hashes)
            if UNCUT in batch.columns:  # only the same bytes count there: a site's pages may be alike in what is cut
                found |= np.isin(hashes_of(batch.columns[UNCUT]), self._hashes)
        return found | self._are_copies(batch) if self._signatures else found
