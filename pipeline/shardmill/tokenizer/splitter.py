"""Cuts texts into pieces with a chain of compiled patterns."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, spans
from shardmill.tokenizer.kernels.intrinsics import VECTOR
from shardmill.tokenizer.kernels.scan import BLOCK, SPARE_CUTS, Automata, Scratch, find_pieces
from shardmill.tokenizer.pattern.machine import Machine

SPAN_BYTES = 1 << 20


class Pieces(NamedTuple):
    """Some adjoining texts, cut. The arrays are good until the splitter makes the next."""

    first: int  # the number of the first text
    text: NDArray[np.uint8]  # a copy, padded so that kernels can read whole vectors
    bounds: NDArray[np.uint32]  # of the texts
    cuts: NDArray[np.uint32]  # of the pieces


class _Buffers:
    def __init__(self, size: int) -> None:
        self.text = np.zeros(size + VECTOR, np.uint8)
        self.cuts = np.empty(size + SPARE_CUTS, np.uint32)
        pairs = size // 2 + BLOCK
        symbols = np.empty(pairs, np.uint16)
        self.scratch = Scratch(symbols.view(np.uint8), symbols, np.empty(pairs, np.uint32), np.empty(pairs, np.uint16))


class Splitter:
    """For one thread at a time."""

    def __init__(self, machines: Sequence[Machine]) -> None:
        self._machines = [Automata(*machine[:-1]) for machine in machines]
        self._buffers = _Buffers(SPAN_BYTES)

    def split(self, texts: Texts, empty_pieces: int = 0) -> Iterator[Pieces]:
        """`texts` are valid UTF-8, each below 4 GB. The cuts end with this many `empty_pieces`, to look ahead into."""
        data, offsets = buffers(texts)
        for first, last in spans(offsets, SPAN_BYTES):
            size = int(offsets[last] - offsets[first])
            held = self._buffers if size <= SPAN_BYTES else _Buffers(size)
            held.text[:size] = data[offsets[first] : offsets[last]]
            bounds = (offsets[first : last + 1] - offsets[first]).astype(np.uint32)
            cuts = bounds if self._machines else np.unique(bounds)
            count = len(cuts) - 1
            for automata in self._machines:
                segments = cuts if cuts is bounds else cuts.copy()
                count = find_pieces(held.text, segments, automata, held.scratch, held.cuts)
                cuts = held.cuts[: count + 1]
            if not self._machines:
                held.cuts[: count + 1] = cuts
            held.cuts[count : count + empty_pieces + 1] = size
            yield Pieces(first, held.text, bounds, held.cuts[: count + empty_pieces + 1])
