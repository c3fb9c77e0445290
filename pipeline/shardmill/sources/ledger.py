"""Where steps record what they do to a unit's documents, so that nothing disappears unseen."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.sources.units import Tally
from shardmill.sources.view import OTHER_SIDE, Documents
from shardmill.texts import Texts, from_bytes, integers, sizes, take

REWRITTEN, BYTES_CUT = "rewritten_by_", "bytes_cut_by_"
OnRemoved = Callable[[Any], None]  # takes a batch's output.curated.REMOVALS, before its other documents are given


class RowFault(ShardmillError):
    """A step cannot go on. The reader, which knows the file, names the place."""

    def __init__(self, problem: str, row: int) -> None:
        super().__init__(problem, row)
        self.problem, self.row = problem, row


class Ledger:
    def __init__(self, tally: Tally, on_removed: OnRemoved | None = None) -> None:
        self._tally, self._on_removed = tally, on_removed
        self._tables: list[Any] = []

    def end_batch(self) -> None:
        if self._on_removed and self._tables:
            self._on_removed(pa.concat_tables(self._tables).sort_by("row"))
            self._tables = []

    def add_removed(self, tables: Sequence[Any]) -> None:
        """Those that another ledger recorded, and that the tally counts already."""
        self._tables += tables if self._on_removed else ()

    def remove(
        self, batch: Documents, gone: NDArray[np.bool_], reasons: str | Sequence[str], **cause: Any
    ) -> Documents:
        """`reasons`, and the Arrow arrays of `cause`, have an entry for each document that is gone."""
        if not len(places := np.flatnonzero(gone)):
            return batch
        reasons = [reasons] * len(places) if isinstance(reasons, str) else reasons
        self._tally.removed.update(reasons)
        if "items" in cause and len(items := cause["items"].flatten()):
            self._tally.found = sorted({*self._tally.found, *items.to_pylist()})
        if self._on_removed and reasons[0] != OTHER_SIDE:
            from shardmill.output.curated import REMOVALS, table_of

            cause |= {"row": integers(batch.rows[places]), "reason": from_bytes([one.encode() for one in reasons])}
            cause |= {} if batch.ids is None else {"id": take(batch.ids, places)}
            self._tables.append(table_of(REMOVALS, cause, len(places)))
        return batch.take(np.flatnonzero(~gone))

    def rewrite(self, batch: Documents, texts: Texts, step: str) -> Documents:
        """A document of which nothing is left is removed."""
        import pyarrow.compute as pc

        self._tally.mended += Counter({REWRITTEN + step: pc.not_equal(batch.texts, texts).true_count})
        return self.remove(batch._replace(texts=texts), sizes(texts) == 0, f"{step}:empty")

    def shorten(self, batch: Documents, texts: Texts, step: str) -> Documents:
        self._tally.mended += Counter({BYTES_CUT + step: int((sizes(batch.texts) - sizes(texts)).sum())})
        return self.remove(batch._replace(texts=texts), sizes(texts) == 0, f"{step}:empty")
