"""Where a shard's documents go: one after another, or packed into rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill.hashing import permutation
from shardmill.mixture.sections import RunPlan, ShardPlan
from shardmill.mixture.slices import Numbers
from shardmill.parts.batches import Batch
from shardmill.shards.packing import pack
from shardmill.texts import starts_of


class Arrangement(NamedTuple):
    """A shard's documents, or the pieces of them that it has, in their order. What lies between them is padding."""

    number: int
    split: str
    tokens: int
    documents: Batch
    skips: Numbers  # where each piece starts in its document
    sizes: Numbers
    places: Numbers  # and in the shard
    overhang: int = 0  # the last one's tokens in later shards
    ends_with_cut: bool = False
    labels: dict[str, Any] | None = None  # `id` and the index's optional columns, if they are known
    gaps: Any = None  # a table of those that takedowns have left in it

    def lengths(self) -> Numbers:
        """As the index has them."""
        return np.append(self.sizes[:-1], self.sizes[-1] + self.overhang)

    def part(self, first: int, stop: int) -> "Arrangement":
        """Some of its pieces."""
        own = slice(first, stop)
        return self._replace(
            documents=self.documents.take(own),
            skips=self.skips[own],
            sizes=self.sizes[own],
            places=self.places[own],
            overhang=self.overhang if stop >= len(self.sizes) else 0,
            labels=self.labels and {name: values[own] for name, values in self.labels.items()},
        )


class _Span(NamedTuple):
    """Of a shard, among the documents of its run."""

    documents: slice
    carried: int  # the first one's tokens in earlier shards
    overhang: int


def _spans(plans: Sequence[ShardPlan], documents: Batch) -> list[_Span]:
    starts, spans = starts_of(documents.table["tokens"]), []
    for plan in plans:
        end = plan.skip + plan.tokens
        first, stop = int(np.searchsorted(starts, plan.skip, "right")) - 1, int(np.searchsorted(starts, end))
        spans.append(_Span(slice(first, stop), plan.skip - int(starts[first]), int(starts[stop]) - end))
    return spans


def _stream(plan: ShardPlan, run: Batch, span: _Span, seed: int | None) -> Arrangement:
    """Shuffles the shard's documents in place, apart from those that it shares with another."""
    documents, carried, overhang = run.take(span.documents), span.carried, span.overhang
    if seed is not None:
        whole = documents.take(slice(int(carried > 0), len(documents.table) - (overhang > 0)))
        whole.reorder(permutation(len(whole.table), "documents", seed, plan.number))
    skips, sizes = np.zeros(len(documents.table), np.int64), documents.table["tokens"].astype(np.int64)
    skips[0] = carried
    sizes[0] -= carried
    sizes[-1] -= overhang
    later = min(overhang, plan.remaining - plan.tokens)
    pieces = documents, skips, sizes, starts_of(sizes)[:-1]
    return Arrangement(plan.number, plan.split, plan.tokens, *pieces, later, overhang > 0 and not later)


def _rows(plan: ShardPlan, documents: Batch, pieces: Numbers, length: int, seed: int | None) -> Arrangement:
    rows, count = pieces[-1] - plan.skip // length, plan.tokens // length
    own = np.flatnonzero((rows >= 0) & (rows < count))
    rows = rows[own] if seed is None else permutation(count, "shard's rows", seed, plan.number)[rows[own]]
    order = np.argsort(rows, kind="stable")
    (numbers, skips, sizes), rows = pieces[:-1, own[order]], rows[order]
    starts = starts_of(sizes)[:-1]
    places = rows * length + starts - starts[np.searchsorted(rows, rows)]
    return Arrangement(plan.number, plan.split, plan.tokens, documents.take(numbers), skips, sizes, places)


def arrange(plan: RunPlan, documents: Batch, length: int | None, seed: int | None) -> list[Arrangement]:
    """`documents` are those of the run's slices, and `length` is a row's, if it is packed."""
    if length is None:
        spans = _spans(plan.shards, documents)
        return [_stream(shard, documents, span, seed) for shard, span in zip(plan.shards, spans, strict=True)]
    lengths = documents.table["tokens"].astype(np.int64)
    found, first, first_row = [], 0, 0
    for number, count in plan.groups:
        one = pack(lengths[first : first + count], length, None if seed is None else (seed, number))
        found.append(np.stack([one.documents + first, one.starts, one.sizes, one.rows + first_row]))
        first, first_row = first + count, first_row + one.row_count
    pieces = np.concatenate(found, axis=1)
    return [_rows(shard, documents, pieces, length, seed) for shard in plan.shards]
