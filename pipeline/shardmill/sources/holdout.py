"""Which documents are held out. A hash of what was read decides, so that no filter moves one to the other side."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.ledger import Ledger
from shardmill.sources.messages import is_missing
from shardmill.sources.values import IfPresent, as_python, spelt
from shardmill.sources.view import OTHER_SIDE, Documents
from shardmill.texts import buffers

HASHES = "shardmill holdout"  # the column that carries them through the steps
IS_HELD_OUT = "shardmill held out"


@dataclass(frozen=True, slots=True)
class Holdout:
    """The last step."""

    share: float
    by: str | None = None  # a column. A row without it goes by its text
    as_read: bool = True  # else by the whole text that the steps leave, as the outputs of edition 1 do
    keeps_held_out: bool | None = False  # None keeps both sides, and marks them in a column
    joined_by: str | None = None  # a column that stands in where a row lacks `by`
    rewrites: ClassVar[bool] = False

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(IfPresent(name) for name in dict.fromkeys([self.by, self.joined_by]) if name)

    @property
    def rule(self) -> str | None:
        """Under one rule, a larger share contains a smaller."""
        return f"as read, by {' or '.join(self.columns) or 'text'}" if self.as_read else None

    @property
    def key(self) -> str:
        return " ".join(filter(None, [f"holdout {self.share!r} {self.keeps_held_out}", self.rule]))

    def _hashes(self, batch: Documents) -> NDArray[np.uint64]:
        if self.as_read and CONVERSATION in batch.columns:
            keys = [one.first_prompt.encode() for one in batch.columns[CONVERSATION]]
        else:
            data, offsets = buffers(batch.texts)
            keys = [data.data[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
        for name in (name for name in self.columns[::-1] if name in batch.columns):
            values = [None if is_missing(one) else spelt(one) for one in as_python(batch.columns[name])]
            keys = [value or key for value, key in zip(values, keys, strict=True)]
        return np.fromiter(map(xxh3_64_intdigest, keys), np.uint64)

    def marked(self, batch: Documents) -> Documents:
        """Before the first step."""
        return batch._replace(columns={**batch.columns, HASHES: self._hashes(batch)}) if self.as_read else batch

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        hashes = batch.columns[HASHES] if self.as_read else self._hashes(batch)
        is_held_out = hashes < np.uint64(self.share * 2**64)
        if self.keeps_held_out is None:
            return batch._replace(columns={**batch.columns, IS_HELD_OUT: is_held_out})
        return ledger.remove(batch, is_held_out != self.keeps_held_out, OTHER_SIDE)
