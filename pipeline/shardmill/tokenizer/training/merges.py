"""Learns byte-level merges from piece counts."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels import train
from shardmill.tokenizer.training.counts import Counts

STEPS = 50  # times that the loop returns to Python, to show progress and to notice Ctrl-C


def _start(counts: Counts, order: Sequence[int], wanted: int, least: int) -> train.Training:
    size = len(counts.text)
    rows = size // 2 + train.BYTE_PAIRS  # enough for most text
    state = train.Training(
        weights=np.ascontiguousarray(counts.counts),
        nodes=np.empty((size, 4), np.uint32),
        pairs=np.zeros((rows, 4), np.int64),
        places=np.empty(3 * size, np.uint32),
        arrivals=np.empty((size + 2, 2), np.uint32),
        heap=np.empty((rows, 3), np.int64),
        partners=np.zeros((2, 256 + wanted), np.int64),
        sizes=np.zeros(4, np.int64),
        merges=np.empty(wanted, np.int64),
        lengths=np.ones(256 + wanted, np.int64),
    )
    train.start_training(state, np.argsort(order).astype(np.uint8)[counts.text], counts.bounds, least)
    return state


def _doubled(table: NDArray[np.int64]) -> NDArray[np.int64]:
    larger = np.zeros((2 * len(table), table.shape[1]), np.int64)
    larger[: len(table)] = table
    return larger


def learn_merges(
    counts: Counts,
    wanted: int,
    order: Sequence[int] = range(256),
    min_frequency: int = 1,
    reserved: Collection[bytes] = (),
    progress: Callable[[int], None] = lambda merged: None,
    max_token_bytes: int | None = None,
) -> tuple[list[bytes], list[tuple[int, int]]]:
    """The tokens by id, and the pair of ids that makes each one past the first 256.

    `order` lists the bytes by id, which decides ties. No merge spells a `reserved` token.
    `progress` is told how many merges are new.
    """
    least, barred = max(1, min_frequency), list[int]()
    longest = max_token_bytes or len(counts.text)
    while True:
        state = _start(counts, order, wanted, least)
        merged = 0
        for step in range(1, STEPS + 1):
            while not train.continue_training(
                state, wanted * step // STEPS, least, longest, np.array(barred, np.int64)
            ):
                state = state._replace(pairs=_doubled(state.pairs), heap=_doubled(state.heap))
            progress(int(state.sizes[train.MERGED]) - merged)
            merged = int(state.sizes[train.MERGED])
        tokens, pairs = [bytes([byte]) for byte in order], []
        for both in state.merges[:merged].tolist():
            left, right = both >> 32, both & train.NONE
            tokens.append(tokens[left] + tokens[right])
            pairs.append((left, right))
            if tokens[-1] in reserved:  # rare enough to start again for
                barred.append(both)
                break
        else:
            return tokens, pairs
        del state
