"""Where a shard's documents go: one after another, or packed into rows."""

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


def _stream(plan: ShardPlan, documents: Batch, starts: Numbers, seed: int | None) -> Arrangement:
    first = int(np.searchsorted(starts, plan.skip, "right")) - 1
    stop = int(np.searchsorted(starts, plan.skip + plan.tokens))
    carried, overhang = int(starts[first] < plan.skip), int(starts[stop]) - plan.skip - plan.tokens
    order = np.arange(first, stop)
    if seed is not None:
        whole = order[carried : max(carried, len(order) - (overhang > 0))]
        whole[:] = whole[permutation(len(whole), "documents", seed, plan.number)]
    skips = np.maximum(0, plan.skip - starts[order])
    sizes = np.minimum(starts[order + 1], plan.skip + plan.tokens) - starts[order] - skips
    later = min(overhang, plan.remaining - plan.tokens)
    pieces = documents.take(order), skips, sizes, starts_of(sizes)[:-1]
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
    lengths = documents.table["tokens"].astype(np.int64)
    if length is None:
        starts = starts_of(lengths)
        return [_stream(shard, documents, starts, seed) for shard in plan.shards]
    found, first, first_row = [], 0, 0
    for number, count in plan.groups:
        one = pack(lengths[first : first + count], length, None if seed is None else (seed, number))
        found.append(np.stack([one.documents + first, one.starts, one.sizes, one.rows + first_row]))
        first, first_row = first + count, first_row + one.row_count
    pieces = np.concatenate(found, axis=1)
    return [_rows(shard, documents, pieces, length, seed) for shard in plan.shards]
