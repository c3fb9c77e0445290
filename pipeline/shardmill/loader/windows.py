"""A stream as windows of tokens: a map-style dataset that needs no PyTorch."""

import copy
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.hashing import LazyPermutation
from shardmill.loader.scores import window_scores
from shardmill.loader.stream import TokenStream

IGNORED = -100  # the label that PyTorch's cross-entropy skips
BLOCK_PER_GAP = 32  # of overlapping windows, about one in this many is given up to keep splits apart


@dataclass(frozen=True)
class _Blocks:
    """Numbers the windows block by block, in a seeded order of blocks, leaving out a gap after each block."""

    order: LazyPermutation
    span: int  # all windows, and one gap
    kept: int  # of each block
    first: int

    def __call__(self, at: Any) -> Any:
        block, offset = divmod(at + self.first, self.kept)
        block, (size, extra) = self.order(block), divmod(self.span, self.order.size)
        return block * size + block - (block - extra) * (block > extra) + offset  # the first `extra` are one longer


class Windows:
    """Windows of `length` tokens that start every `stride` tokens, back to back by default.

    An item is a dict of int64 arrays: always "input_ids", and those of "labels", "attention_mask" and "position_ids"
    that are asked for. Each name in `scores` adds a float. A short last window is dropped, or padded with `pad_id`.
    """

    def __init__(
        self,
        stream: TokenStream,
        length: int,
        *,
        stride: int | None = None,
        last: Literal["drop", "pad"] = "drop",
        pad_id: int | None = None,
        labels: bool = False,
        attention_mask: bool = False,
        masked_ids: Collection[int] = (),
        position_ids: bool = False,
        scores: str | Sequence[str] = (),
    ) -> None:
        stride = length if stride is None else stride
        if not isinstance(stream, TokenStream):
            raise ShardmillError(f"Windows take a stream, not {type(stream).__name__}. Get one from open_shards.")
        if strays := [one for one in (length, stride, *masked_ids) if not hasattr(one, "__index__")]:
            raise ShardmillError(
                f"The length, the stride and the masked ids are whole numbers, and {strays[0]!r} is none. "
                "For a token's id, use stream.tokenizer.token_to_id."
            )
        if length < 1 or stride < 1 or last not in ("drop", "pad"):
            raise ShardmillError("Windows need a length and a stride of at least 1, and `last` is 'drop' or 'pad'.")
        self.stream, self.length, self.stride = stream, operator.index(length), operator.index(stride)
        self._tokens = len(stream)
        full = max(0, (self._tokens - length) // stride + 1)
        uncovered = self._tokens > max(full * stride, (full - 1) * stride + length if full else 0)
        self._all = self._count = full + (last == "pad" and uncovered)
        self._pad_id = stream.pad_id if pad_id is None and self._all > full else pad_id
        self._labels, self._position_ids = labels, position_ids
        self._masked_ids = list(masked_ids) if attention_mask or len(masked_ids) else None
        self._numbers: Callable[[Any], Any] | None = None  # from a place here to a window of the stream
        self._scores = {name: self._all_scores(name) for name in ([scores] if isinstance(scores, str) else scores)}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(self._count))

    def start(self, at: int) -> int:
        """Where a window starts in the stream."""
        at = range(self._count)[operator.index(at)]
        return (int(self._numbers(at)) if self._numbers else at) * self.stride

    def __getitem__(self, at: int) -> dict[str, Any]:
        start, length = self.start(at), self.length
        tokens = self.stream.read(start, min(start + length + self._labels, self._tokens))
        real = tokens[:length] if self._labels else tokens
        item: dict[str, Any] = {"input_ids": self._padded(real, self._pad_id)}
        if self._labels:
            item["labels"] = self._padded(tokens[1:], IGNORED)
        if self._masked_ids is not None:
            item["attention_mask"] = self._padded(~np.isin(real, self._masked_ids), 0)
        if self._position_ids:
            origins = np.zeros(len(real), np.int64)
            starts = self.stream.document_starts(start, real)
            origins[starts] = starts
            item["position_ids"] = self._padded(np.arange(len(real)) - np.maximum.accumulate(origins), 0)
        for name, scores in self._scores.items():
            item[name] = float(scores[start // self.stride])
        return item

    def _padded(self, values: NDArray[Any], filler: Any) -> NDArray[np.int64]:
        if len(values) == self.length:
            return values.astype(np.int64)
        return np.concatenate([values.astype(np.int64), np.full(self.length - len(values), filler)])

    def _view(self, numbers: Callable[[Any], Any], count: int) -> Self:
        view = copy.copy(self)
        view._numbers, view._count = numbers, count
        return view

    def split(self, fractions: float | Sequence[float], *, seed: int = 0) -> list[Self]:
        """Divides the windows at random: `train, val = windows.split(0.8, seed=3407)`, or `[0.8, 0.1, 0.1]`.

        Windows that overlap go in blocks, and those between blocks are left out, so that no token is in two splits.
        """
        shares = list(fractions) if isinstance(fractions, Sequence) else [fractions, 1 - fractions]
        if min(shares) < 0 or abs(sum(shares) - 1) > 1e-6:
            raise ShardmillError(f"Give a fraction from 0 to 1, or several that add up to 1, not {fractions}.")
        if self._numbers:
            raise ShardmillError(
                "These windows are already split or sorted. Split first, giving every fraction at once."
            )
        gap = self.length // self.stride if self.stride < self.length else 0  # reaches past the last label too
        span = self._all + gap
        blocks = max(1, span // (BLOCK_PER_GAP * gap), min(10, span // (4 * gap))) if gap else max(1, span)
        kept = max(1, span // blocks - gap)
        usable = max(0, min(self._all, blocks * kept) - gap * (len(shares) - 1))
        edges = [round(usable * share) for share in itertools.accumulate(shares[:-1], initial=0)] + [usable]
        order = LazyPermutation(blocks, "split", seed)
        return [
            self._view(_Blocks(order, span, kept, first + gap * number), stop - first)
            for number, (first, stop) in enumerate(itertools.pairwise(edges))
        ]

    def _all_scores(self, name: str) -> NDArray[np.float64]:
        return window_scores(name, self.stream, self.length, self.stride, self._all)

    def _all_numbers(self) -> NDArray[np.int64]:
        places = np.arange(self._count)
        return self._numbers(places) if self._numbers else places

    def scores(self, name: str) -> NDArray[np.float64]:
        """Each window's "rarity" or "entropy". They are computed once, and kept in the user's cache."""
        return self._all_scores(name)[self._all_numbers()]

    def sorted_by(self, name: str, *, descending: bool = False) -> Self:
        """The same windows, in order of a score."""
        order = np.argsort(self.scores(name) * (-1 if descending else 1), kind="stable")
        return self._view(self._all_numbers()[order].take, self._count)
