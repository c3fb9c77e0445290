"""Learns merges from counted sequences of ids."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import integers, starts_of
from shardmill.tokenizer.kernels import train
from shardmill.tokenizer.training.counts import Counts

STEPS = 50  # times that the loop returns to Python, to show progress and to notice Ctrl-C
BYTE_PAIRS = 1 << 16


class Sequences(NamedTuple):
    ids: NDArray[Any]
    bounds: NDArray[np.int64]  # from zero
    counts: NDArray[np.int64]

    @classmethod
    def of_bytes(cls, counts: Counts, order: Sequence[int]) -> "Sequences":
        """`order` lists the bytes by id."""
        return cls(np.argsort(order).astype(np.uint8)[counts.text], counts.bounds, counts.counts)

    def without(self, gone: NDArray[np.bool_]) -> "Sequences":
        """Their neighbours meet."""
        return self._replace(ids=self.ids[~gone], bounds=starts_of(~gone)[self.bounds])

    def isolating(self, alone: NDArray[np.bool_]) -> "Sequences":
        places = np.flatnonzero(alone)
        bounds = np.unique(np.concatenate([self.bounds, places, places + 1]))
        return Sequences(self.ids, bounds, self.counts[np.searchsorted(self.bounds, bounds[:-1], "right") - 1])


class Rules(NamedTuple):
    wanted: int  # merges
    min_frequency: int = 1
    reserved: Collection[bytes] = ()  # which no merge may spell
    longest: int | None = None


def _first_pairs(ids: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """The number of the pair that starts at each place, and each number's `left << 32 | right`."""
    if ids.dtype == np.uint8:
        numbers = ids[:-1].astype(np.uint16) << 8 | ids[1:]
        return numbers, np.arange(BYTE_PAIRS) >> 8 << 32 | np.arange(BYTE_PAIRS) & 0xFF
    coded = integers(np.append(ids[:-1].astype(np.int64) << 32 | ids[1:], 0)).dictionary_encode()
    numbers = np.frombuffer(coded.indices.buffers()[1], np.int32, len(coded))
    return numbers, np.frombuffer(coded.dictionary.buffers()[1], np.int64, len(coded.dictionary))


def _start(sequences: Sequences, lengths: Sequence[int], wanted: int, least: int) -> train.Training:
    (numbers, first_pairs), size = _first_pairs(sequences.ids), len(sequences.ids)
    rows = size // 2 + len(first_pairs)  # enough for most text
    state = train.Training(
        weights=np.ascontiguousarray(sequences.counts),
        nodes=np.empty((size, 4), np.uint32),
        pairs=np.zeros((rows, 4), np.int64),
        places=np.empty(3 * size, np.uint32),
        arrivals=np.empty((size + 2, 2), np.uint32),
        heap=np.empty((rows, 3), np.int64),
        partners=np.zeros((2, len(lengths) + wanted), np.int64),
        sizes=np.zeros(4, np.int64),
        merges=np.empty(wanted, np.int64),
        lengths=np.append(lengths, np.zeros(wanted)).astype(np.int64),
    )
    state.pairs[: len(first_pairs), train.TOKENS], state.sizes[train.PAIRS] = first_pairs, len(first_pairs)
    state.nodes[: max(0, size - 1), train.PAIR] = numbers[: max(0, size - 1)]
    train.start_training(state, np.array(sequences.bounds), least)
    return state


def _doubled(table: NDArray[np.int64]) -> NDArray[np.int64]:
    larger = np.zeros((2 * len(table), table.shape[1]), np.int64)
    larger[: len(table)] = table
    return larger


def learn_merges(
    sequences: Sequences,
    known: Sequence[bytes],
    lengths: Sequence[int],
    rules: Rules,
    progress: Callable[[int], None] = lambda merged: None,
) -> tuple[list[bytes], list[tuple[int, int]]]:
    """All tokens by id, from the `known` ones on, and the pair of ids that makes each new one.

    The ids decide ties. `lengths` are the known tokens', for `rules.longest`. `progress` is told how many merges are
    new.
    """
    least, barred = max(1, rules.min_frequency), list[int]()
    while True:
        state, merged = _start(sequences, lengths, rules.wanted, least), 0
        for step in range(1, STEPS + 1):
            while not train.continue_training(
                state, rules.wanted * step // STEPS, least, rules.longest or 1 << 62, np.array(barred, np.int64)
            ):
                state = state._replace(pairs=_doubled(state.pairs), heap=_doubled(state.heap))
            progress(int(state.sizes[train.MERGED]) - merged)
            merged = int(state.sizes[train.MERGED])
        tokens, pairs = list(known), []
        for both in state.merges[:merged].tolist():
            left, right = both >> 32, both & train.NONE
            tokens.append(tokens[left] + tokens[right])
            pairs.append((left, right))
            if tokens[-1] in rules.reserved:  # rare enough to start again for
                barred.append(both)
                break
        else:
            return tokens, pairs
        del state
