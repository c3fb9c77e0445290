"""Finds where pieces start, by running the DFAs of `pattern.machine` over valid UTF-8."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.kernels.intrinsics import VECTOR, bit_count, copy_vector, high_bits, store_sums, trailing_zeros
from shardmill.tokenizer.kernels.jit import helper, inline, kernel, signed, u
from shardmill.tokenizer.kernels.strings import decode
from shardmill.tokenizer.pattern.machine import CLASS_MASK, CONTINUATION, LAST, STATE_MASK, WIDE

LANES = 8
LANE = 264  # pairs of bytes; not a power of two, so that the lanes fall in different cache sets
BLOCK = 2 * LANES * LANE  # bytes
GROUP = 6 * BLOCK  # short segments are scanned together, in about this many bytes, to stay in the L2 cache
SPARE_CUTS = 264
# For each byte, the places of its set bits come first.
BIT_PLACES = np.array([sorted(range(8), key=lambda bit: not byte >> bit & 1) for byte in range(256)], np.uint8).ravel()


class Scratch(NamedTuple):
    """Each array covers the longest segment, or GROUP bytes if that is more, and two BLOCKs beyond."""

    symbols: NDArray[np.uint8]
    symbol_pairs: NDArray[np.uint16]  # the same memory
    hints: NDArray[np.uint32]  # the backward DFA's entry for each pair
    marks: NDArray[np.uint16]  # the forward DFA's


class Automata(NamedTuple):
    """The arrays of a Machine."""

    classes: NDArray[np.uint8]
    rows: NDArray[np.uint32]
    backward: NDArray[np.uint32]
    forward: NDArray[np.uint16]


@helper
def _write_symbols(text: NDArray[np.uint8], classes: NDArray[np.uint8], size: int, symbols: NDArray[np.uint8]) -> None:
    at = 0
    while at < size:
        copy_vector(symbols, at, text, at)
        wide = high_bits(text, at)
        if wide == 0:
            at += VECTOR
            continue
        at += trailing_zeros(wide)
        while at < size and text[u(at)] >= 0x80:
            point, following = decode(text, at)
            symbols[u(at)] = WIDE | classes[u(point)]
            for later in range(1, 4):  # the next character overwrites any that are too many
                symbols[u(at + later)] = CONTINUATION
            at = following


@inline
def _close(symbols: NDArray[np.uint8], classes: NDArray[np.uint8], end: int) -> None:
    """Marks the character before `end` as the last of its segment."""
    at = end - 1
    while symbols[u(at)] == CONTINUATION:
        at -= 1
    symbol = symbols[u(at)]
    symbols[u(at)] = LAST | (classes[symbol] if symbol < WIDE else symbol & CLASS_MASK)


@inline
def _step(automata: Automata, scratch: Scratch, way: int, at: int, state: Any) -> Any:
    if way < 0:
        row = automata.rows[scratch.symbol_pairs[u(at)]]
        state = u(automata.backward[np.uint32(row + np.uint8(state))])  # in 32 bits, the load and the sum are one step
        scratch.hints[u(at)] = state
    else:
        state = u(automata.forward[(u(scratch.hints[u(at)]) >> u(8)) + (state & u(STATE_MASK))])
        scratch.marks[u(at)] = state
    return state


@inline
def _run(automata: Automata, scratch: Scratch, target: NDArray[Any], blocks: int, way: int) -> None:
    """Runs a DFA over whole blocks, forwards if `way` is 1 and backwards if it is -1. It fills `target`.

    One run is a chain of dependent loads, so eight stretches are run at once, each from a guessed state. Then each
    stretch is run again from its true state until it agrees with the guess, which takes a few bytes in real text.
    """
    state = u(0)
    lane = way * LANE
    for block in range(blocks):
        first = block * LANES * LANE if way > 0 else (blocks - block) * LANES * LANE - 1
        a = state
        b = c = d = e = f = g = h = u(0)
        for offset in range(LANE):
            at = first + way * offset
            a = _step(automata, scratch, way, at, a)
            b = _step(automata, scratch, way, at + lane, b)
            c = _step(automata, scratch, way, at + 2 * lane, c)
            d = _step(automata, scratch, way, at + 3 * lane, d)
            e = _step(automata, scratch, way, at + 4 * lane, e)
            f = _step(automata, scratch, way, at + 5 * lane, f)
            g = _step(automata, scratch, way, at + 6 * lane, g)
            h = _step(automata, scratch, way, at + 7 * lane, h)
        for number in range(1, LANES):
            at = first + number * lane
            state = u(target[u(at - way)])
            for _ in range(LANE):
                guess = target[u(at)]
                state = _step(automata, scratch, way, at, state)
                if state == guess:
                    break
                at += way
        state = u(target[u(first + LANES * lane - way)])


@helper
def _collect(marks: NDArray[np.uint16], size: int, origin: int, cuts: NDArray[np.uint32], count: int) -> int:
    for base in range(0, size, VECTOR):
        starts = high_bits(marks, base // 2) & ~(~u(0) << u(min(VECTOR, size - base)))
        for offset in range(0, VECTOR, 8):
            eight = starts >> u(offset) & u(0xFF)
            store_sums(cuts, count, BIT_PLACES, eight * u(8), origin + base + offset)
            count += bit_count(eight)
    return count


@kernel
def find_pieces(
    text: NDArray[np.uint8],
    bounds: NDArray[np.uint32],
    automata: Automata,
    scratch: Scratch,
    cuts: NDArray[np.uint32],
) -> int:
    """Splits each segment `text[bounds[i]:bounds[i + 1]]`, and returns the number of pieces.

    `cuts` receives each piece's start and the last one's end. It holds one entry a byte and SPARE_CUTS more.
    `text` is readable for a VECTOR past the last bound.
    """
    count = 0
    first = 0
    while first < len(bounds) - 1:
        origin = signed(bounds[first])
        last = first + 1
        while last < len(bounds) - 1 and bounds[last + 1] - origin <= GROUP:
            last += 1
        size = bounds[last] - origin
        blocks = (size + BLOCK - 1) // BLOCK
        _write_symbols(text[origin:], automata.classes, size, scratch.symbols)
        for segment in range(first, last):
            if bounds[segment + 1] > bounds[segment]:
                _close(scratch.symbols, automata.classes, bounds[segment + 1] - origin)
        for at in range(size, blocks * BLOCK):
            scratch.symbols[u(at)] = LAST
        _run(automata, scratch, scratch.hints, blocks, -1)
        _run(automata, scratch, scratch.marks, blocks, 1)
        count = _collect(scratch.marks, size, origin, cuts, count)
        first = last
    cuts[count] = bounds[-1]
    return count
