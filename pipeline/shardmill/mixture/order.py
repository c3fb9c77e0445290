"""Orders slices of documents into one stream. A pure function of their lengths, the targets and the seed.

A slice is a run of whole documents of one source. Documents are numbered through all sources, and slices are cut by
their place in the source's tokens, so the result does not depend on files, formats or units.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.hashing import permutation
from shardmill.mixture.targets import shortage

SLICE = np.dtype([("first", "<i8"), ("documents", "<u4"), ("tokens", "<u4")])
SLICES_PER_SHARD = 256
SEARCHED = 32  # slices, or single documents, that are searched for those that fill the last of a target

Slices = NDArray[Any]
Seed = tuple[int | str, ...]
Lengths = Callable[[int, int], NDArray[np.int64]]  # the tokens of each of `count` documents from `first`


class Share(NamedTuple):
    name: str
    passes: list[Slices]  # each in the source's order. A later one uses documents again
    target: int
    spare: Slices  # if they lack some of an exact target, one more document that is longer than that
    max_epochs: float | None = None  # if given, the one pass is all that the source has, and is to be repeated


class Stream(NamedTuple):
    slices: Slices  # the last document may reach past `tokens`, and is then cut
    tokens: int
    repeats: list[int]  # for each source, the documents that were added by repeating its pass
    spares_used: list[bool]


def total(slices: Slices, field: str = "tokens") -> int:
    return int(slices[field].sum(dtype=np.int64))


def _ends(slices: Slices) -> NDArray[np.int64]:
    return np.cumsum(slices["tokens"], dtype=np.int64)


def _singles(slices: Slices, lengths: Lengths) -> Slices:
    """A slice for each document."""
    rows = [
        (first + at, 1, tokens)
        for first, count, _ in slices.tolist()
        for at, tokens in enumerate(lengths(first, count).tolist())
    ]
    return np.array(rows, SLICE)


def _joined(singles: Slices) -> Slices:
    """Joins slices whose documents follow one another."""
    if not len(singles):
        return singles
    heads = np.flatnonzero(np.append(True, singles["first"][1:] != singles["first"][:-1] + singles["documents"][:-1]))
    joined = singles[heads]
    for field in ("documents", "tokens"):
        joined[field] = np.add.reduceat(singles[field], heads)
    return joined


def first_fit(lengths: NDArray[np.int64], room: int) -> NDArray[np.bool_]:
    """Takes, in turn, each document that still fits."""
    fits = np.zeros(len(lengths), bool)
    for number, tokens in enumerate(lengths.tolist()):
        if tokens <= room:
            fits[number], room = True, room - tokens
    return fits


def _fit(slices: Slices, target: int, lengths: Lengths) -> tuple[Slices, Slices]:
    """Whole documents, from the front, that come as near to `target` as they can without passing it; and some that
    were passed over, which hold more than is still lacking."""
    whole = int(np.searchsorted(_ends(slices), target, "right"))
    lacking, kept, spare = target - total(slices[:whole]), [slices[:whole]], [slices[:0]]
    for at in range(whole, min(len(slices), whole + SEARCHED)):
        if not lacking:
            break
        singles = _singles(slices[at : at + 1], lengths)
        fits = first_fit(singles["tokens"], lacking)
        lacking -= total(singles[fits])
        kept.append(_joined(singles[fits]))
        spare.append(singles[~fits])
    return kept[0] if len(kept) == 1 else np.concatenate(kept), np.concatenate(spare)


@dataclass
class _Lane:
    """One source's slices in the order in which they are used."""

    share: Share
    slices: Slices
    placed: int = 0  # tokens that already stand in the stream, before these slices

    def places(self, shuffle: bool, number: int) -> NDArray[np.float64]:
        """How far through its own target each slice's middle lies. Sorting by this spreads every source evenly."""
        if not shuffle:
            return np.full(len(self.slices), float(number))
        places = _ends(self.slices).astype(np.float64)
        places += self.placed - self.slices["tokens"] / 2
        places /= max(1, self.share.target)
        return places


def _interleave(lanes: Sequence[_Lane], shuffle: bool) -> NDArray[np.int64]:
    return np.argsort(np.concatenate([lane.places(shuffle, at) for at, lane in enumerate(lanes)]), kind="stable")


def _set_aside(lanes: Sequence[_Lane], edge: int, shuffle: bool, lengths: Lengths) -> list[Slices]:
    """Takes the documents that begin before `edge` off their lanes, so that no later epoch repeats them."""
    if not edge:
        return []
    owners = np.repeat(np.arange(len(lanes)), [len(lane.slices) for lane in lanes])
    order = _interleave(lanes, shuffle)
    merged = np.concatenate([lane.slices for lane in lanes])[order]
    count = min(len(merged), int(np.searchsorted(_ends(merged), edge)) + 1)
    owners, last = owners[order[:count]], _singles(merged[count - 1 : count], lengths)
    early = int(np.searchsorted(_ends(last), edge - total(merged[: count - 1]))) + 1
    head = np.concatenate([merged[: count - 1], _joined(last[:early])])
    for at, lane in enumerate(lanes):
        rest = [_joined(last[early:])] if at == owners[-1] else []
        lane.slices = np.concatenate([*rest, lane.slices[int((owners == at).sum()) :]])
        lane.placed = total(head[owners == at])
    return [head[at : at + 1] for at in range(len(head))]


def _repeat(lane: _Lane, number: int, shuffle: bool, seed: Seed) -> None:
    name, (slices,), target, _, max_epochs = lane.share
    pool, have = lane.slices, total(slices)
    if problem := shortage(name, target, have, have - total(pool), max_epochs or 1):
        raise ShardmillError(problem)
    epochs = range(1, 1 - (have - target) // total(pool))
    lane.slices = np.concatenate(
        [pool, *(pool[permutation(len(pool), "epoch", *seed, number, epoch)] if shuffle else pool for epoch in epochs)]
    )


def _first_order(share: Share, number: int, shuffle: bool, seed: Seed) -> Slices:
    passes = [
        slices[permutation(len(slices), "slices", *seed, number, *([at] if at else []))] if shuffle else slices
        for at, slices in enumerate(share.passes)
    ]
    return passes[0] if len(passes) == 1 else np.concatenate([np.zeros(0, SLICE), *passes])


def order_slices(
    shares: Sequence[Share], lengths: Lengths, *, shuffle: bool, seed: Seed, edge: int, exact: bool
) -> Stream:
    """`edge` is where the validation shards end. If `exact`, the stream has just the sum of the targets."""
    lanes = [_Lane(share, _first_order(share, number, shuffle, seed)) for number, share in enumerate(shares)]
    repeated = [number for number, share in enumerate(shares) if share.max_epochs]
    head = _set_aside(lanes, edge, shuffle, lengths) if repeated and any(len(lane.slices) for lane in lanes) else []
    spares = [share.spare for share in shares]
    repeats, spares_used = [0] * len(shares), [False] * len(shares)
    for number in repeated:
        lane = lanes[number]
        once = total(lane.slices, "documents")
        _repeat(lane, number, shuffle, seed)
        lane.slices, spares[number] = _fit(lane.slices, lane.share.target - lane.placed, lengths)
        repeats[number] = total(lane.slices, "documents") - once

    # Each source now lacks less than any of its spare documents. One from each of the neediest makes up the total.
    lacks = [lane.share.target - lane.placed - total(lane.slices) for lane in lanes]
    lacking, tail = sum(lacks) if exact else 0, []
    for number in sorted(range(len(lanes)), key=lambda number: -lacks[number]):
        if lacking > 0:
            spare = spares[number][[spares[number]["tokens"].argmin()]]
            lacking -= total(spare)
            if number in repeated:
                repeats[number] += 1
            else:
                spares_used[number] = True
            if lacking < 0:
                tail.append(spare)
            else:
                lanes[number].slices = np.concatenate([lanes[number].slices, spare])

    order, body = _interleave(lanes, shuffle), np.concatenate([lane.slices for lane in lanes])
    lanes.clear()  # at tens of millions of slices, each copy counts
    stream = np.empty(len(head) + len(body) + len(tail), SLICE)
    np.take(body, order, out=stream[len(head) : len(head) + len(body)], mode="clip")
    for at, slices in (*enumerate(head), *enumerate(tail, len(head) + len(body))):
        stream[at] = slices[0]
    return Stream(stream, total(stream) + min(0, lacking), repeats, spares_used)
