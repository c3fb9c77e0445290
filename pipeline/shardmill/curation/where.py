"""A source's `where`, as a step."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from shardmill.curation.sql import Expression
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import Documents


@dataclass(frozen=True, slots=True)
class Where:
    condition: Expression
    rewrites: ClassVar[bool] = False

    @classmethod
    def parse(cls, condition: str, source: str, text_column: str | None) -> Self:
        return cls(Expression.parse("where", condition, source, text_column))

    @property
    def key(self) -> str:
        return self.condition.key

    @property
    def columns(self) -> tuple[str, ...]:
        return self.condition.columns

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        gone = np.ones(len(batch.rows), bool)
        gone[self.condition.places(batch)] = False
        return ledger.remove(batch, gone, "where")
