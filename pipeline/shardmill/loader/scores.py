"""How hard each window is, for curricula. Padding counts in neither score."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardmill.cache import cached_array
from shardmill.engines.base import cores
from shardmill.errors import ShardmillError, choices
from shardmill.hashing import fingerprint
from shardmill.loader.stream import Phase, TokenStream

FORMAT_VERSION = 1
NAMES = ("rarity", "entropy")
STEP_TOKENS = 1 << 21

Scorer = Callable[[NDArray[Any]], NDArray[np.float64]]  # of each row


def count_tokens(stream: TokenStream, starts: range | None = None) -> NDArray[np.int64]:
    """How often each id occurs in the stream, or in the STEP_TOKENS after each of `starts`."""
    starts, threads = starts or range(0, len(stream), STEP_TOKENS), cores()

    def count(thread: int) -> NDArray[np.int64]:
        counts = np.zeros(stream.vocab_size, np.int64)
        for start in starts[thread::threads]:
            tokens = stream[start : start + STEP_TOKENS]
            if tokens.max() >= len(counts):
                raise ShardmillError(
                    f"The shards hold the id {tokens.max()}, which the tokenizer lacks. Run `shardmill verify`."
                )
            counts += np.bincount(tokens, minlength=len(counts))
        return counts

    with ThreadPoolExecutor(threads) as pool:
        return np.sum(list(pool.map(count, range(threads))), axis=0)


def _rarity(stream: TokenStream) -> Scorer:
    """The median of (all tokens / that token's count)."""
    counts = cached_array(f"scores/{fingerprint(FORMAT_VERSION, stream.identity)}", lambda: count_tokens(stream))
    rarities = len(stream) / np.maximum(counts, 1)
    return lambda windows: np.median(rarities[windows], axis=1)


def _entropy(windows: NDArray[Any]) -> NDArray[np.float64]:
    """Shannon entropy in bits, over log2 of the number of distinct tokens; 0 if there is one."""
    count, length = windows.shape
    ordered = np.sort(windows, axis=1)
    fresh = np.ones(ordered.shape, bool)
    fresh[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(fresh)
    shares = np.diff(starts, append=fresh.size) / length
    bits = np.bincount(starts // length, -shares * np.log2(shares), count)
    return bits / np.log2(np.maximum(fresh.sum(axis=1), 2))


def window_scores(
    name: str, stream: TokenStream, phase: Phase, length: int, stride: int, count: int
) -> NDArray[np.float64]:
    """For the phase's first `count` windows, of which only the last may be short."""
    if name not in NAMES:
        raise ShardmillError(f"There is no score {name!r}. {choices(name, NAMES)}")

    def compute() -> NDArray[np.float64]:
        scorer = _rarity(stream) if name == "rarity" else _entropy
        full = min(count, max(0, (phase.stop - phase.start - length) // stride + 1))
        step = max(1, STEP_TOKENS // max(length, stride))

        def score(first: int) -> NDArray[np.float64]:
            tokens = stream.read(
                phase.start + first * stride, phase.start + (min(first + step, full) - 1) * stride + length
            )
            return scorer(sliding_window_view(tokens, length)[::stride])

        with ThreadPoolExecutor(cores()) as pool:
            scores = list(pool.map(score, range(0, full, step)))
        return np.concatenate(
            [
                np.zeros(0),
                *scores,
                *([scorer(stream[phase.start + full * stride : phase.stop][None])] if count > full else []),
            ]
        )

    key = fingerprint(FORMAT_VERSION, stream.identity, phase.start, name, length, stride, count)
    return cached_array(f"scores/{key}", compute)
