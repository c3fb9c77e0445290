"""Vocabularies as the arrays that the kernels read. Built on the driver."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.pattern.syntax import Unsupported

ID_BITS = 21
RANK_BITS = 22
LABEL_BITS = 9  # of a trie's node, below its id
NO_RANK = (1 << RANK_BITS) - 1
UNBRIDGED = NO_RANK + 1  # two bytes that stand side by side in no token, so that no merge can join them
ABSENT = 0xFFFFFFFF  # in place of the id of a byte that the vocabulary lacks
PAIR_HASH = 0x9E3779B97F4A7C15
PAIRS_PER_PILOT = 3
BPE, UNIGRAM, WORD_PIECE, WORD_LEVEL = range(4)
Pair = tuple[int, int]


class Merges(NamedTuple):
    byte_ids: NDArray[np.uint32]
    byte_ranks: NDArray[np.uint32]  # first byte << 8 | second byte -> rank, NO_RANK or UNBRIDGED
    # A perfect hash table of (left id << ID_BITS | right id) << RANK_BITS | rank, small enough for the L2 cache. A
    # pair's hash picks a pilot, and the two together pick the only slot that can hold it.
    pilots: NDArray[np.uint16]
    pairs: NDArray[np.uint64]
    merged_ids: NDArray[np.uint32]  # rank -> id, or ABSENT if the pairs of that rank make different tokens
    ties: NDArray[np.uint64]  # those pairs in order, each with the id that it makes in place of its rank
    lacks_bytes: bool  # of those that UTF-8 can hold
    ranks_are_ids: bool  # then a pair's rank is the id that it makes, which spares a load

    def made_ids(self) -> NDArray[np.int64]:
        """Those that a merge can make, and perhaps ABSENT."""
        return np.concatenate([self.merged_ids, (self.ties & np.uint64(NO_RANK)).astype(np.int64)])


class Vocabulary(NamedTuple):
    """Of a model that works on characters."""

    model: int
    trie: NDArray[np.uint64]
    unknown: int  # its id, or -1
    byte_ids: NDArray[np.uint32]  # for byte fallback
    drops_space: bool
    prefix: NDArray[np.uint8]  # for a word that lacks it; padded
    prefix_size: int
    scores: NDArray[np.float64]  # Unigram's, by id
    unknown_score: float = 0.0
    inner_root: int = 0  # WordPiece's: the node from which a word is continued
    longest_word: int = 0  # in characters
    fuses: bool = False  # BPE's: whether adjoining unknown characters are one token
    whole_first: bool = False

    def word_ids(self) -> NDArray[np.int64]:
        """For each node of the trie: the id of the word that ends there, or -1."""
        return (self.trie.astype(np.uint32) >> LABEL_BITS).astype(np.int64) - 1


class Lexicon(NamedTuple):
    """Byte strings in sorted order, each with an id."""

    text: NDArray[np.uint8]
    bounds: NDArray[np.int64]
    ids: NDArray[np.uint32]


def lexicon(ids: Mapping[bytes, int]) -> Lexicon:
    words = sorted(ids)
    return Lexicon(
        np.frombuffer(bytearray(b"".join(words)), np.uint8),
        np.cumsum([0, *map(len, words)], dtype=np.int64),
        np.array([ids[word] for word in words], np.uint32),
    )


def _pick(hashes: NDArray[np.uint64], choices: int) -> NDArray[np.int64]:
    return ((hashes >> 32) * np.uint64(choices) >> 32).astype(np.int64)


def _perfect(entries: NDArray[np.uint64]) -> tuple[NDArray[np.uint16], NDArray[np.uint64]]:
    """Tries pilots in turn for the pairs that share one, the largest groups first, until all their slots are free."""
    vacant = np.uint64(2**64 - 1)  # reads as a pair with NO_RANK
    pilots = np.zeros(len(entries) // PAIRS_PER_PILOT + 1, np.uint16)
    table = np.full(len(entries) * 4 // 3 + 64, vacant)
    hashes = (entries >> RANK_BITS) * np.uint64(PAIR_HASH)
    hashes = (hashes ^ hashes >> 32) * np.uint64(PAIR_HASH)
    groups = _pick(hashes, len(pilots))
    order = np.argsort(groups)
    sizes = np.bincount(groups)[groups[order]]
    for size in np.unique(sizes)[::-1]:
        waiting = order[sizes == size].reshape(-1, size)
        for pilot in range(1 << 16):
            slots = _pick((hashes[waiting] ^ np.uint64(pilot << 16)) * np.uint64(PAIR_HASH), len(table))
            free = (table[slots] == vacant).all(axis=1)
            table[slots[free]] = entries[waiting[free]]
            placed = (table[slots] == entries[waiting]).all(axis=1)  # the others lost a slot to a rival just now
            table[slots[free]] = vacant
            table[slots[placed]] = entries[waiting[placed]]
            pilots[groups[waiting[placed, 0]]] = pilot
            if not len(waiting := waiting[~placed]):
                break
        else:
            raise Unsupported("its merges fit no hash table")
    return pilots, table


def _last_pair(tokens: list[int], ranks: Mapping[Pair, int], merged_ids: Sequence[int]) -> Pair | None:
    """The two tokens that merging leaves of these, if it gets that far."""
    found = [ranks.get(pair, NO_RANK) for pair in itertools.pairwise(tokens)]
    while len(found) > 1 and (rank := min(found)) < NO_RANK:
        at = found.index(rank)
        tokens[at : at + 2], first = [merged_ids[rank]], max(at - 1, 0)
        found[first : at + 2] = [ranks.get(pair, NO_RANK) for pair in itertools.pairwise(tokens[first : at + 2])]
    return (tokens[0], tokens[1]) if len(tokens) == 2 else None


def _usable(
    ids: Mapping[bytes, int], byte_ids: list[int], ranks: Mapping[Pair, int], merged_ids: Sequence[int]
) -> dict[Pair, int]:
    """A token's bytes merge in the same order wherever it is made, so only one pair ever makes it. Vocabularies that
    come from tiktoken list all, which more than doubles the table."""
    makers = Counter(merged_ids[rank] for rank in ranks.values())
    last = {
        number: _last_pair([byte_ids[byte] for byte in token], ranks, merged_ids)
        for token, number in ids.items()
        if makers[number] > 1
    }
    return {pair: rank for pair, rank in ranks.items() if last.get(merged_ids[rank], pair) == pair}


def merge_tables(ids: Mapping[bytes, int], ranks: Mapping[Pair, int], merged_ids: Sequence[int]) -> Merges:
    """`ranks` orders the pairs of ids that merge, and `merged_ids` gives what each rank makes."""
    if max(ids.values(), default=0) + 1 >> ID_BITS or len(merged_ids) >= NO_RANK:
        raise Unsupported(f"it has more than {(1 << ID_BITS) - 1:,} ids")
    byte_ids = [ids.get(bytes([byte]), ABSENT) for byte in range(256)]
    ranks = _usable(ids, byte_ids, ranks, merged_ids)
    made = [merged_ids[rank] for rank in sorted(ranks.values())]
    if ranks_are_ids := all(earlier < later for earlier, later in itertools.pairwise(made)):
        ranks = {pair: merged_ids[rank] for pair, rank in ranks.items()}

    spelt = np.frombuffer(b"\xff".join(ids), np.uint8).astype(np.int64)
    byte_ranks = np.full(1 << 16, UNBRIDGED, np.uint32)
    for both in np.unique(spelt[:-1] << 8 | spelt[1:]).tolist():
        byte_ranks[both] = ranks.get((byte_ids[both >> 8], byte_ids[both & 0xFF]), NO_RANK)

    entries = [(left << ID_BITS | right) << RANK_BITS | rank for (left, right), rank in ranks.items()]
    pilots, pairs = _perfect(np.array(entries, np.uint64))
    lacks_bytes = ABSENT in byte_ids[:0xC0] + byte_ids[0xC2:0xF5]
    return Merges(
        np.array(byte_ids, np.uint32),
        byte_ranks,
        pilots,
        pairs,
        np.array(merged_ids, np.uint32),
        np.zeros(0, np.uint64),
        lacks_bytes,
        ranks_are_ids,
    )


def pair_tables(pairs: Mapping[Pair, tuple[int, int]]) -> Merges:
    """For BPE that does not start from bytes. `pairs` gives each pair's rank and the id that it makes."""
    keys = np.array([(left << ID_BITS | right) << RANK_BITS for left, right in pairs], np.uint64)
    ranks, made = np.array(list(pairs.values()), np.uint64).reshape(-1, 2).T
    if ranks.max(initial=0) >= NO_RANK:
        raise Unsupported(f"it has more than {NO_RANK:,} merges")
    merged_ids = np.zeros(int(ranks.max(initial=0)) + 1, np.uint32)
    merged_ids[ranks] = made
    merged_ids[ranks[merged_ids[ranks] != made]] = ABSENT
    ties, unused = np.sort((keys | made)[merged_ids[ranks] == ABSENT]), np.zeros(0, np.uint32)
    return Merges(unused, unused, *_perfect(keys | ranks), merged_ids, ties, False, False)
