"""Tags: what a document's columns say of its group, its number of copies, and the labels that the index gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.curation.barring import Barred
from shardmill.curation.sql import Expression
from shardmill.hashing import chances, fingerprint
from shardmill.sources.ledger import RowFault
from shardmill.sources.values import as_text
from shardmill.sources.view import Documents
from shardmill.storage.parcels import by_destination
from shardmill.texts import Texts, from_bytes, hashes_of, joined_with, nulls, sizes, take

PERCENTILE = "percentile"
MAX_COPIES, MAX_GROUPS, MAX_GROUP_BYTES = 1000, 10_000, 200
NO_GROUP = "null"
EVERY_GROUP = ""  # for the cut-offs of the whole source
LABEL_END = b"\xff"  # which no UTF-8 has
BARRED = -1  # in place of the number of copies
Cutoffs = Mapping[str, Sequence[float]]  # by group: the values that divide its bytes into equal parts


class Tags(NamedTuple):
    """For each document."""

    copies: NDArray[np.int64]
    groups: Texts | None = None
    kept: Texts | None = None  # the values of `keep_columns`, with LABEL_END between them

    def take(self, places: NDArray[np.int64]) -> "Tags":
        return Tags(self.copies[places], *(None if one is None else take(one, places) for one in self[1:]))

    @classmethod
    def of_all(cls, some: Sequence["Tags"]) -> "Tags":
        copies, *texts = zip(*some, strict=True)
        return cls(np.concatenate(copies), *(None if one[0] is None else pa.concat_arrays(one) for one in texts))


def too_many_groups(source: str) -> str:
    return f"`group_by` gives source {source} over {MAX_GROUPS:,} groups, which is the limit. Give it a coarser one."


def places_by_group(groups: Texts) -> dict[str, NDArray[np.int64]]:
    coded = groups.dictionary_encode()
    names = coded.dictionary.to_pylist()
    return {names[code]: places for code, places in by_destination(coded.indices.to_numpy())}


def percentiles(values: NDArray[np.float64], cutoffs: Sequence[float], ties: NDArray[np.float64]) -> Any:
    """Equal values are spread over the range that they fill, by `ties` from 0 to 1. The result is above 0."""
    low, high = (np.searchsorted(cutoffs, values, side) for side in ("left", "right"))
    ranks = np.where(high > low, low + ties * (high - low), np.interp(values, cutoffs, np.arange(len(cutoffs)) + 0.5))
    return np.clip(ranks / len(cutoffs), 1e-9, 1 - 1e-9)


@dataclass(frozen=True)
class Tagger:
    group_by: Expression | None = None
    rank_by: Expression | None = None
    repeat: Expression | None = None
    keep_columns: tuple[str, ...] = ()
    mask: Callable[[Texts], Texts] | None = None  # for addresses
    cutoffs: Cutoffs = field(default_factory=dict)
    barred: Barred | None = None

    @property
    def columns(self) -> list[str]:
        used = [name for one in (self.group_by, self.rank_by, self.repeat) if one for name in one.columns]
        return [name for name in (*used, *self.keep_columns) if not (self.rank_by and name == PERCENTILE)]

    @cached_property
    def key(self) -> str:
        expressions = [one and one.key for one in (self.group_by, self.rank_by, self.repeat)]
        return fingerprint(expressions, self.keep_columns, self.cutoffs, self.barred and self.barred.key)

    def _masked(self, texts: Texts) -> Texts:
        return self.mask(texts).cast(pa.large_string()) if self.mask else texts

    def groups(self, batch: Documents) -> Texts | None:
        import pyarrow.compute as pc

        if self.group_by is None:
            return None
        names = self._masked(self.group_by.values(batch).cast(pa.large_string()))
        if len(long := np.flatnonzero(sizes(names) > MAX_GROUP_BYTES)):
            problem = f"`group_by` gives a name of over {MAX_GROUP_BYTES} bytes. Give it a column with few values."
            raise RowFault(problem, int(batch.rows[long[0]]))
        absent = nulls(names) | (sizes(names) == 0)
        return pc.if_else(pa.array(absent), NO_GROUP, names) if absent.any() else names

    def ranked_values(self, batch: Documents) -> NDArray[np.float64]:
        """NaN where there is none."""
        assert self.rank_by is not None
        return np.clip(self.rank_by.values(batch).to_numpy(zero_copy_only=False), -1e300, 1e300)

    def _with_percentiles(self, batch: Documents, groups: Texts | None, keys: NDArray[np.uint64]) -> Documents:
        values, ties = self.ranked_values(batch), chances(keys, "ties")
        found = np.full(len(values), np.nan)
        for name, own in ({EVERY_GROUP: slice(None)} if groups is None else places_by_group(groups)).items():
            if cutoffs := self.cutoffs.get(name) or self.cutoffs.get(EVERY_GROUP):
                found[own] = percentiles(values[own], cutoffs, ties[own])
        column = pa.array(found, mask=np.isnan(values) | np.isnan(found))
        return batch._replace(columns={**batch.columns, PERCENTILE: column})

    def _copies(self, batch: Documents, groups: Texts | None) -> NDArray[np.int64]:
        if self.repeat is None:
            return np.ones(len(batch.rows), np.int64)
        keys = hashes_of(batch.texts) if self.rank_by else None
        batch = batch if keys is None else self._with_percentiles(batch, groups, keys)
        wanted = self.repeat.values(batch).to_numpy(zero_copy_only=False)
        if len(wrong := np.flatnonzero(~((wanted >= 0) & (wanted <= MAX_COPIES)))):
            found = "no number" if np.isnan(value := wanted[wrong[0]]) else f"{value:,g}"
            raise RowFault(
                f"`repeat` gives {found}, and a document has from 0 to {MAX_COPIES:,} copies. Correct it; coalesce, "
                "least and greatest can help.",
                int(batch.rows[wrong[0]]),
            )
        fractions, whole = np.modf(wanted)
        if fractions.any():
            whole += chances(hashes_of(batch.texts) if keys is None else keys, "repeat") < fractions
        return whole.astype(np.int64)

    def _kept(self, batch: Documents) -> Texts | None:
        absent = from_bytes([None] * len(batch.rows)) if self.keep_columns else None
        columns = [self._masked(as_text(batch.columns.get(name, absent))) for name in self.keep_columns]
        return joined_with(LABEL_END, columns, len(batch.rows)) if columns else None

    def __call__(self, batch: Documents) -> Tags:
        groups = self.groups(batch)
        copies = self._copies(batch, groups)
        return Tags(np.where(self.barred(batch), BARRED, copies) if self.barred else copies, groups, self._kept(batch))


NO_TAGS = Tagger()
