"""Compares the documents that share a key, and decides in order which of them are kept."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import mix

Numbers = NDArray[np.int64]
NEAR = 8  # a document is compared with so many of a bucket's first, and with so many before it
CROWD = 25  # different documents in a bucket, which then share boilerplate
COMMON = 5  # of those, that have the same hash in one place, which is then the boilerplate's
LEAST_OWN = 8  # one hash in so many must be a document's own, for its remainder to be judged by them
IS_STRICT, IS_CHAT = 1, 2  # the lowest bits of a wording
ANY_SCOPE = 0


class Buckets(NamedTuple):
    members: Numbers  # rising within each
    bounds: Numbers


class Signed(NamedTuple):
    """Each has a row for each document."""

    hashes: NDArray[np.uint8]  # a conversation's first half is of what is asked. With exact dedup there are none
    wholes: NDArray[np.uint64]  # a digest of the hashes of all the text
    wordings: NDArray[np.uint64]  # 0 if the signature was stored without
    scopes: Numbers


@kernel
def band_keys(
    hashes: NDArray[np.uint8], salts: NDArray[np.uint64], first: int, stop: int, keys: NDArray[np.uint64]
) -> None:
    for document in range(len(hashes)):
        key = mix(salts[document], u(first + 1))
        for start in range(first, stop, 8):
            value = u(0)
            for at in range(start, min(start + 8, stop)):
                value = value << u(8) | u(hashes[document, at])
            key = mix(key, value)
        keys[document] = key


@helper
def _heads(buckets: Buckets, bucket: int, tags: NDArray[np.uint32], heads: Numbers) -> int:
    """Lists its first members that differ, up to a crowd. Returns their number."""
    count = 0
    for member in buckets.members[buckets.bounds[bucket] : buckets.bounds[bucket + 1]]:
        is_new = True
        for at in range(count):
            is_new &= tags[heads[at]] != tags[member]
        heads[count], count = member, count + is_new
        if count == CROWD:
            break
    return count


@kernel
def pass_over_middles(buckets: Buckets, tags: NDArray[np.uint32], heads: Numbers, matters: NDArray[np.bool_]) -> None:
    """Only a bucket's heads and its last members can matter to other partitions."""
    for bucket in range(len(buckets.bounds) - 1):
        for at in range(buckets.bounds[bucket], buckets.bounds[bucket + 1] - NEAR):
            matters[buckets.members[at]] = False
        for at in range(_heads(buckets, bucket, tags, heads)):
            matters[heads[at]] = True


@kernel
def find_needs(
    buckets: Buckets, tags: NDArray[np.uint32], homes: Numbers, settled: int, heads: Numbers, out: Numbers
) -> int:
    """Lists rows of (member, partition that needs it), as far as `out` has room. Returns how many there are."""
    count = 0
    for bucket in range(len(buckets.bounds) - 1):
        low, found = buckets.bounds[bucket], _heads(buckets, bucket, tags, heads)
        for at in range(low, buckets.bounds[bucket + 1]):
            home = homes[buckets.members[at]]
            if home < settled or (at > low and homes[buckets.members[at - 1]] == home):
                continue
            for place in range(-min(NEAR, at - low), found):
                member = buckets.members[at + place] if place < 0 else heads[place]
                if homes[member] < home or (found == CROWD and homes[member] > home):
                    if count < len(out):
                        out[count, 0], out[count, 1] = member, home
                    count += 1
    return count


@kernel
def mark_common(
    hashes: NDArray[np.uint8],
    buckets: Buckets,
    tags: NDArray[np.uint32],
    heads: Numbers,
    counts: NDArray[np.uint8],
    common: NDArray[np.bool_],
) -> None:
    """Marks each document's hashes that a crowd shares. `counts` has 256 zeros for each hash, and is left so."""
    for bucket in range(len(buckets.bounds) - 1):
        if buckets.bounds[bucket + 1] - buckets.bounds[bucket] < CROWD or _heads(buckets, bucket, tags, heads) < CROWD:
            continue
        for head in heads:
            for at in range(len(counts)):
                counts[at, hashes[head, at]] += 1
        for member in buckets.members[buckets.bounds[bucket] : buckets.bounds[bucket + 1]]:
            for at in range(len(counts)):
                common[member, at] |= counts[at, hashes[member, at]] >= COMMON
        for head in heads:
            for at in range(len(counts)):
                counts[at, hashes[head, at]] = 0


@inline
def _are_alike(signed_: Signed, common: NDArray[np.bool_], share: float, one: int, other: int) -> Any:
    """`one` is the later. `share` of their hashes must be equal, and of those that are its own too."""
    wording, others = signed_.wordings[one], signed_.wordings[other]
    size = signed_.hashes.shape[1]
    is_same = wording == others if size and others else signed_.wholes[one] == signed_.wholes[other]
    if (wording | others) & u(IS_STRICT) or (wording ^ others) & u(IS_CHAT):
        return is_same and (size > 0 or wording == others)
    half = size >> signed(wording & u(IS_CHAT) != 0)
    for first in range(0, size, half):
        equal = own = own_equal = 0
        for at in range(first, first + half):
            is_equal, is_own = signed_.hashes[one, u(at)] == signed_.hashes[other, u(at)], not common[one, u(at)]
            equal, own, own_equal = equal + is_equal, own + is_own, own_equal + (is_equal & is_own)
        if equal < share * half or not (is_same or (own * LEAST_OWN >= half and own_equal >= share * own)):
            return False
    return True


@kernel
def find_pairs(
    signed_: Signed,
    buckets: Buckets,
    tags: NDArray[np.uint32],
    common: NDArray[np.bool_],
    share: float,
    first: int,
    stop: int,
    heads: Numbers,
    pairs: Numbers,
) -> int:
    """Lists `document << 32 | an earlier one like it`, for the documents from `first` to `stop`. Returns their number.

    `pairs` has twice NEAR entries for each member.
    """
    count = 0
    for bucket in range(len(buckets.bounds) - 1):
        low, found = buckets.bounds[bucket], min(NEAR, _heads(buckets, bucket, tags, heads))
        for at in range(low + 1, buckets.bounds[bucket + 1]):
            one, near = buckets.members[at], min(NEAR, at - low)
            for place in range(-near, found if first <= one < stop else -near):
                other = buckets.members[at + place] if place < 0 else heads[place]
                is_new = place < 0 or other < buckets.members[at - near]
                in_scope = signed_.scopes[other] in (signed_.scopes[one], ANY_SCOPE)
                if is_new and in_scope and _are_alike(signed_, common, share, one, other):
                    pairs[count], count = one << 32 | other, count + 1
    return count


@kernel
def decide(documents: Numbers, partners: Numbers, removed: NDArray[np.uint8], chosen: NDArray[np.bool_]) -> None:
    """Pairs come in order. A document's first kept partner is its twin. `removed` has a bit for each document."""
    for at in range(len(documents)):
        one, other = documents[at], partners[at]
        chosen[at] = not (removed[one >> 3] >> (one & 7) | removed[other >> 3] >> (other & 7)) & 1
        removed[one >> 3] |= chosen[at] << (one & 7)
