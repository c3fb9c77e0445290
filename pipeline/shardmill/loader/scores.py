"""How hard each window is, for curricula. Padding counts in neither score."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from shardmill.cache import cached_array
from shardmill.engines.base import cores
from shardmill.errors import ShardmillError, choices
from shardmill.hashing import fingerprint
from shardmill.loader.stream import TokenStream

FORMAT_VERSION = 2
NAMES = ("rarity", "entropy")
STEP_TOKENS = 1 << 21

Scorer = Callable[[NDArray[Any]], NDArray[np.float64]]  # of each row


def real_tokens(stream: TokenStream, start: int, stop: int) -> NDArray[Any]:
    tokens = stream.read(start, stop)
    return tokens[~stream.padding(start, stop)] if stream.is_packed else tokens


def count_tokens(stream: TokenStream, starts: range | None = None) -> NDArray[np.int64]:
    """How often each id occurs in the stream, or in the STEP_TOKENS after each of `starts`."""
    starts, threads = starts or range(0, len(stream), STEP_TOKENS), cores()

    def count(thread: int) -> NDArray[np.int64]:
        counts = np.zeros(stream.vocab_size, np.int64)
        for start in starts[thread::threads]:
            tokens = real_tokens(stream, start, min(len(stream), start + STEP_TOKENS))
            if tokens.max(initial=0) >= len(counts):
                raise ShardmillError(
                    f"The shards hold the id {tokens.max()}, which the tokenizer lacks. Run `shardmill verify`."
                )
            counts += np.bincount(tokens, minlength=len(counts))
        return counts

    with ThreadPoolExecutor(threads) as pool:
        return np.sum(list(pool.map(count, range(threads))), axis=0)


def _rarity(stream: TokenStream) -> Scorer:
    """The median of (all tokens / that token's count)."""
    counts = cached_array(f"scores/{fingerprint(FORMAT_VERSION, stream.content)}", lambda: count_tokens(stream))
    rarities = counts.sum() / np.maximum(counts, 1)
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
    name: str, stream: TokenStream, span_of: Callable[[int], tuple[int, int]], count: int, length: int, stride: int
) -> NDArray[np.float64]:
    """`span_of` gives a window's start and stop. Unless the stream is packed, only the last one may be short."""
    if name not in NAMES:
        raise ShardmillError(f"There is no score {name!r}. {choices(name, NAMES)}")

    def compute() -> NDArray[np.float64]:
        scorer = _rarity(stream) if name == "rarity" else _entropy
        step = max(1, STEP_TOKENS // max(length, stride))

        def score(first: int) -> Sequence[float] | NDArray[np.float64]:
            numbers = range(first, min(first + step, count))
            (start, _), (last, stop) = span_of(numbers[0]), span_of(numbers[-1])
            if not stream.is_packed and stop - last == length:
                return scorer(sliding_window_view(stream.read(start, stop), length)[::stride])
            windows = (real_tokens(stream, *span_of(number)) for number in numbers)
            return [scorer(tokens[None])[0] if len(tokens) else 0.0 for tokens in windows]

        with ThreadPoolExecutor(cores()) as pool:
            return np.concatenate([np.zeros(0), *pool.map(score, range(0, count, step))])

    key = fingerprint(FORMAT_VERSION, stream.content, count and span_of(0), name, length, stride, count)
    return cached_array(f"scores/{key}", compute)
