"""Reads some rows of a file again, as a finished job's index names them."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from shardmill.engines import InlineEngine
from shardmill.engines.runner import Runner
from shardmill.sources.documents import read_documents
from shardmill.sources.formats import reader
from shardmill.sources.ledger import Ledger
from shardmill.sources.numbering import Numbering
from shardmill.sources.units import BATCH_BYTES, Tally, Unit
from shardmill.sources.view import Documents, makes_column


@dataclass(frozen=True)
class _Only:
    """Spares the other steps the rows that are not asked for."""

    rows: NDArray[np.int64] = field(compare=False)
    key: ClassVar[str] = "only"
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        return batch.take(np.flatnonzero(np.isin(batch.rows, self.rows)))


def rows_of(whole: Unit, rows: NDArray[np.int64]) -> Iterator[tuple[Unit, Documents]]:
    """`rows` rise. Those of a batch count from its unit's `first_row`. No step that only removes is applied."""
    units = Numbering(Runner(InlineEngine(1))).number(reader(whole.format).cut(whole, BATCH_BYTES))
    steps = tuple(step for step in whole.view.steps if step.rewrites or makes_column(step))
    view = replace(
        whole.view, reading=replace(whole.reading, on_bad_rows="skip"), holdout=None, verdicts=None, keeping=None
    )
    edges = np.searchsorted(rows, [unit.first_row or 0 for unit in units[1:]])
    for unit, own in zip(units, np.split(rows, edges), strict=False):
        if len(own := own - (unit.first_row or 0)):
            unit = replace(
                unit,
                view=replace(
                    view,
                    steps=(_Only(own), *steps),
                    extractor=replace(view.extractor, blockers=(), only=own),
                ),
            )
            with closing(read_documents(unit, Tally())) as batches:
                for batch in batches:
                    yield unit, batch
                    if batch.rows[-1] == own[-1]:
                        break
