"""A stream as windows of tokens: a map-style dataset that needs no PyTorch."""

import bisect
import copy
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.hashing import LazyPermutation
from shardmill.loader.scores import window_scores
from shardmill.loader.stream import Phase, TokenStream
from shardmill.log import log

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


@dataclass(frozen=True, slots=True)
class _Run:
    """The windows of one phase. None reaches into the next, so adding a phase changes none of them."""

    phase: Phase
    all: int
    count: int  # of those, in this dataset
    scores: dict[str, NDArray[np.float64]]  # of all
    edges: NDArray[np.int64] | None  # of all, where they are no stride apart
    numbers: Callable[[Any], Any] | None = None  # from a place here to a window of the phase

    def all_numbers(self) -> NDArray[np.int64]:
        places = np.arange(self.count)
        return self.numbers(places) if self.numbers else places


class Windows:
    """Windows of `length` tokens that start every `stride` tokens, back to back by default.

    An item is a dict of int64 arrays: always "input_ids", and those of "labels", "attention_mask" and "position_ids"
    that are asked for. Each name in `scores` adds a float. A short last window is dropped, or padded with `pad_id`.

    With `labels=True` each label is the next token. `labels="unshifted"` is for models that shift them themselves, as
    those of transformers do. `origins` adds the window's "position" in the stream, and the "source" there.

    A label is -100 where the stream's loss mask is off. With `separate_documents`, which is the default for a stream
    with masks, so is that of each document's first token. `position_ids` are the default for such a stream too.
    """

    def __init__(
        self,
        stream: TokenStream,
        length: int,
        *,
        stride: int | None = None,
        last: Literal["drop", "pad"] = "drop",
        pad_id: int | None = None,
        labels: bool | Literal["unshifted"] = False,
        attention_mask: bool = False,
        masked_ids: Collection[int] = (),
        position_ids: bool | None = None,
        scores: str | Sequence[str] = (),
        origins: bool = False,
        separate_documents: bool | None = None,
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
        if labels not in (True, False, "unshifted"):
            raise ShardmillError(f"`labels` is True, False or 'unshifted', not {labels!r}.")
        self._labels, self._origins = labels, origins
        self.has_position_ids = stream.has_masks if position_ids is None else position_ids
        self._separates = stream.has_masks if separate_documents is None else separate_documents
        self._stop = stream.lacking_stop if separate_documents is None else None
        row, edges = stream.row_length, stream.row_edges()
        self._row_edges = edges if self.length == self.stride == row else None
        if row and self._row_edges is None and (self.length % row or self.stride % row or edges is not None):
            log.warning(f"The output has rows of {row:,} tokens, and these windows cut through them.")
        self._stopless_every = row if row and edges is None else 1 << 62  # a row's first document follows none
        self.selection: list[list[Any]] = []  # how these were split and sorted, for a loader's state
        self._reach = self.length + (bool(labels) and labels != "unshifted")
        self._masked_ids = list(masked_ids) if attention_mask or len(masked_ids) else None
        self._set_runs(
            [self._run(phase, last, [scores] if isinstance(scores, str) else scores) for phase in stream.phases]
        )
        is_short = self._row_edges is not None or any(
            (run.all - 1) * stride + length > run.phase.stop - run.phase.start for run in self._runs if run.all
        )
        self._pad_id = stream.pad_id if pad_id is None and is_short else pad_id

    def _run(self, phase: Phase, last: str, scores: Sequence[str]) -> _Run:
        tokens, length, stride = phase.stop - phase.start, self.length, self.stride
        full = max(0, (tokens - length) // stride + 1)
        uncovered = tokens > max(full * stride, (full - 1) * stride + length if full else 0)
        count = full + (last == "pad" and uncovered)
        if (edges := self._row_edges) is not None:
            edges = edges[(phase.start <= edges) & (edges <= phase.stop)]
            count = len(edges) - 1
        run = _Run(phase, count, count, {}, edges)
        return replace(run, scores={name: self._scores_of(name, run) for name in scores})

    def _span(self, run: _Run, number: int, reach: int) -> tuple[int, int]:
        if run.edges is not None:
            return int(run.edges[number]), int(run.edges[number + 1])
        return (start := run.phase.start + number * self.stride), min(start + reach, run.phase.stop)

    def _set_runs(self, runs: list[_Run]) -> None:
        self._runs, self._firsts = runs, list(itertools.accumulate((run.count for run in runs), initial=0))
        self._places = range(self._firsts[-1])

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, self._places)

    @property
    def phase_sizes(self) -> list[int]:
        """How many of the windows each phase has, in their order."""
        return [run.count for run in self._runs]

    @property
    def identities(self) -> list[str]:
        """For each phase, as a loader's state has them."""
        return [f"{run.phase.identity} {run.count}" for run in self._runs]

    def _locate(self, at: int) -> tuple[_Run, int, tuple[int, int]]:
        """A window's run, its number among all of that phase, and the range of the stream that it needs."""
        at = self._places[at]
        place = bisect.bisect_right(self._firsts, at) - 1
        run, at = self._runs[place], at - self._firsts[place]
        number = int(run.numbers(at)) if run.numbers else at
        return run, number, self._span(run, number, self._reach)

    def start(self, at: int) -> int:
        """Where a window starts in the stream."""
        return self._locate(operator.index(at))[2][0]

    def __getitem__(self, at: int) -> dict[str, Any]:
        run, number, (start, stop) = self._locate(at)
        return self._item(run, number, start, self.stream.read(start, stop))

    def __getitems__(self, places: Sequence[int]) -> list[dict[str, Any]]:
        """For PyTorch's DataLoader. Remote windows are fetched together."""
        found = [self._locate(at) for at in places]
        tokens = self.stream.read_many([span for _, _, span in found])
        return [self._item(run, number, span[0], own) for (run, number, span), own in zip(found, tokens, strict=True)]

    def _item(self, run: _Run, number: int, start: int, tokens: NDArray[Any]) -> dict[str, Any]:
        real = tokens[: self.length] if self._labels else tokens
        item: dict[str, Any] = {"input_ids": self._padded(real, self._pad_id)}
        starts = (
            self.stream.document_starts(start, tokens)
            if self.has_position_ids or (self._labels and self._separates)
            else None
        )
        if self._labels:
            labels = tokens if starts is None and not self.stream.has_masks else self._trained(start, tokens, starts)
            item["labels"] = self._padded(labels[: self.length] if self._labels == "unshifted" else labels[1:], IGNORED)
        if self._masked_ids is not None:
            attended = ~np.isin(real, self._masked_ids) & ~self.stream.padding(start, start + len(real))
            item["attention_mask"] = self._padded(attended, 0)
        if starts is not None and self.has_position_ids:
            openings = np.zeros(len(tokens), np.int64)
            openings[starts] = starts
            item["position_ids"] = self._padded(np.arange(len(real)) - np.maximum.accumulate(openings[: len(real)]), 0)
        if self._origins:
            item["position"], item["source"] = start, self.stream.source_at(start)
        for name in run.scores:
            item[name] = float(run.scores[name][number])
        return item

    def _trained(self, start: int, tokens: NDArray[Any], starts: NDArray[np.int64] | None) -> NDArray[np.int64]:
        labels = tokens.astype(np.int64)
        if self.stream.has_masks:
            labels[~self.stream.read_mask(start, start + len(tokens))] = IGNORED
        if self._separates:
            labels[starts] = IGNORED
        if self._separates and self._stop is not None and starts is not None:
            labels[starts[(start + starts) % self._stopless_every > 0]] = self._stop
        return labels

    def _padded(self, values: NDArray[Any], filler: Any) -> NDArray[np.int64]:
        if len(values) == self.length:
            return values.astype(np.int64)
        return np.concatenate([values.astype(np.int64), np.full(self.length - len(values), filler)])

    def _view(self, runs: list[_Run], *how: Any) -> Self:
        view = copy.copy(self)
        view.selection = [*self.selection, list(how)]
        view._set_runs(runs)
        return view

    def selected(self, selection: Sequence[Sequence[Any]]) -> Self:
        """Splits and sorts these as some others were."""
        windows = self
        for how, *given in selection:
            if how == "split":
                windows = windows.split(given[0], seed=given[1])[given[2]]
            else:
                windows = windows.sorted_by(given[0], descending=given[1])
        return windows

    def split(self, fractions: float | Sequence[float], *, seed: int = 0) -> list[Self]:
        """Divides the windows at random: `train, val = windows.split(0.8, seed=3407)`, or `[0.8, 0.1, 0.1]`.

        Windows that overlap go in blocks, and those between blocks are left out, so that no token is in two splits.
        """
        given = np.asarray(fractions, float).tolist()
        shares = given if isinstance(given, list) else [given, 1 - given]
        if min(shares) < 0 or abs(sum(shares) - 1) > 1e-6:
            raise ShardmillError(f"Give a fraction from 0 to 1, or several that add up to 1, not {fractions}.")
        if self._runs[0].numbers:
            raise ShardmillError(
                "These windows are already split or sorted. Split first, giving every fraction at once."
            )
        by_run = [self._split(run, shares, ("split", seed, *([at] if at else []))) for at, run in enumerate(self._runs)]
        return [
            self._view(list(runs), "split", shares, int(seed), at) for at, runs in enumerate(zip(*by_run, strict=True))
        ]

    def _split(self, run: _Run, shares: list[float], seed: tuple[int | str, ...]) -> list[_Run]:
        gap = self.length // self.stride if self.stride < self.length else 0  # reaches past the last label too
        span = run.all + gap
        blocks = max(1, span // (BLOCK_PER_GAP * gap), min(10, span // (4 * gap))) if gap else max(1, span)
        kept = max(1, span // blocks - gap)
        usable = max(0, min(run.all, blocks * kept) - gap * (len(shares) - 1))
        edges = [round(usable * share) for share in itertools.accumulate(shares[:-1], initial=0)] + [usable]
        order = LazyPermutation(blocks, *seed)
        return [
            replace(run, numbers=_Blocks(order, span, kept, first + gap * number), count=stop - first)
            for number, (first, stop) in enumerate(itertools.pairwise(edges))
        ]

    def _scores_of(self, name: str, run: _Run) -> NDArray[np.float64]:
        span_of = partial(self._span, run, reach=self.length)
        return window_scores(name, self.stream, span_of, run.all, self.length, self.stride)

    def _own_scores(self, name: str, run: _Run) -> NDArray[np.float64]:
        return self._scores_of(name, run)[run.all_numbers()]

    def scores(self, name: str) -> NDArray[np.float64]:
        """Each window's "rarity" or "entropy". They are computed once, and kept in the user's cache."""
        return np.concatenate([self._own_scores(name, run) for run in self._runs])

    def sorted_by(self, name: str, *, descending: bool = False) -> Self:
        """The same windows, in order of a score inside each phase."""
        orders = [
            np.argsort(self._own_scores(name, run) * (-1 if descending else 1), kind="stable") for run in self._runs
        ]
        runs = [replace(run, numbers=run.all_numbers()[one].take) for run, one in zip(self._runs, orders, strict=True)]
        return self._view(runs, "sorted", name, bool(descending), self.stream.content)
