"""Compiles a split pattern into two DFAs that together find every piece without stepping back.

The first runs from the end of the text to its start. Its state is the set of NFA nodes from which a match can still
be completed, so it knows the outcome of every look-ahead. The second runs forwards over the first one's output. It
follows the one NFA path that a backtracking engine would settle on, because at each fork it can see which is the
first branch that will succeed. So a scan takes the same time for any pattern and any text.

Both are built for one byte at a time, and then composed to take two. A table has a row for each pair of inputs and an
entry in it for each state, whose low seven bits are the next state.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.pattern import syntax
from shardmill.tokenizer.pattern.classes import CODE_POINTS, members, scalar_values
from shardmill.tokenizer.pattern.syntax import Atom, Dialect, Node, Unsupported

S = TypeVar("S", bound=Hashable)

# Symbols of the backward DFA. ASCII bytes stand for themselves.
WIDE = 0x80  # | class: the first byte of any other character
LAST = 0xC0  # | class: the first byte of a character that no piece may reach past
CLASS_MASK = 0x3F
CONTINUATION = WIDE | CLASS_MASK  # a later byte of a character
MAX_CLASSES = 63
MAX_STATES = 128
STATE_MASK = MAX_STATES - 1
MAX_COLUMNS = 256
MAX_UNMERGED_STATES = 4096
MAX_NODES = 2000

MATCH = 0  # the NFA node that ends a match
FRESH, GAP = -1, -2  # forward states: nothing read yet; inside text that the pattern does not match


class Machine(NamedTuple):
    classes: NDArray[np.uint8]  # code point -> class
    rows: NDArray[np.uint32]  # two symbols, as a little-endian uint16 -> where their row of `backward` starts
    backward: NDArray[np.uint32]  # above the low byte: where the row of `forward` starts
    forward: NDArray[np.uint16]  # the top bit of each byte: whether a piece starts at that byte of the pair
    unmatched: str | None  # a text whose first character the pattern does not match, if there is one


class _Step(NamedTuple):
    """An NFA node: consume `atom`, or test the look-ahead that starts at `test`, or fork."""

    next: tuple[int, ...]
    atom: Atom | None = None
    test: int | None = None
    negated: bool = False


class _Nfa:
    def __init__(self, tree: Node) -> None:
        self.steps = [_Step(())]
        self.start = self._build(tree, MATCH)

    def _add(self, step: _Step) -> int:
        if len(self.steps) >= MAX_NODES:
            raise Unsupported("its pattern is too large")
        self.steps.append(step)
        return len(self.steps) - 1

    def _build(self, node: Node, then: int) -> int:
        match node:
            case syntax.Sequence(items):
                for item in reversed(items):
                    then = self._build(item, then)
                return then
            case syntax.Choice(options):
                return self._add(_Step(tuple(self._build(option, then) for option in options)))
            case syntax.Lookahead(item, negated):
                return self._add(_Step((then,), test=self._build(item, MATCH), negated=negated))
            case syntax.Repeat():
                return self._repeat(node, then)
        return self._add(_Step((then,), atom=node))

    def _repeat(self, node: syntax.Repeat, then: int) -> int:
        # A possessive repeat may stop early only where its character does not follow.
        leave = self._build(syntax.Lookahead(node.item, True), then) if node.mode == "possessive" else then

        def fork(again: int) -> _Step:
            more = self._build(node.item, again)
            return _Step((leave, more) if node.mode == "lazy" else (more, leave))

        if node.most is None:
            at = self._add(_Step(()))
            self.steps[at] = fork(at)
        else:
            at = then
            for _ in range(node.most - node.least):
                at = self._add(fork(at))
        for _ in range(node.least):
            at = self._build(node.item, at)
        return at

    def viable(self, consuming: frozenset[int]) -> Callable[[int], bool]:
        """Whether a match can be completed from a node, given the consuming nodes from which it can."""

        @functools.cache
        def test(node: int) -> bool:
            step = self.steps[node]
            if step.atom is not None:
                return node in consuming
            if step.test is not None and test(step.test) == step.negated:
                return False
            return node == MATCH or any(map(test, step.next))

        return test

    def advance(self, node: int, viable: Callable[[int], bool]) -> tuple[int, bool]:
        """The forward state after one character, and whether a piece starts at that character."""
        if node >= 0 and viable(node):
            while node != MATCH and self.steps[node].atom is None:
                node = next(filter(viable, self.steps[node].next))
            if node != MATCH:
                return self.steps[node].next[0], False
        if viable(self.start):
            return self.advance(self.start, viable)[0], True
        return GAP, node != GAP


def _classes(atoms: list[Atom], dialect: Dialect) -> tuple[NDArray[np.uint8], list[set[Atom]], list[str]]:
    """Groups the characters that no atom tells apart: each one's class, each class's atoms, and an example."""
    sets = [members(atom, dialect) for atom in atoms]
    edges = np.zeros(CODE_POINTS, bool)
    edges[[0, ord("!"), 0xD800, 0xE000]] = True
    for inside in sets:
        edges[1:] |= inside[1:] != inside[:-1]
    starts = np.flatnonzero(edges)
    points = np.where(scalar_values()[starts], starts, 0)
    signatures, numbers = np.unique(np.array([inside[points] for inside in sets]).T, axis=0, return_inverse=True)
    if len(signatures) > MAX_CLASSES:
        raise Unsupported(f"its pattern tells more than {MAX_CLASSES} kinds of character apart")
    examples = [max(map(chr, points[numbers == number][:8]), key=str.isprintable) for number in range(len(signatures))]
    matching = [{atom for atom, has in zip(atoms, row, strict=True) if has} for row in signatures]
    return np.repeat(numbers.astype(np.uint8), np.diff(starts, append=CODE_POINTS)), matching, examples


def _explore(first: S, successors: Callable[[S], Iterator[S]]) -> tuple[list[S], NDArray[np.int64]]:
    """Every state that can be reached from `first`, nearest first, and the table of their successors."""
    states, numbers, rows = [first], {first: 0}, []
    for state in states:
        row = []
        for successor in successors(state):
            if successor not in numbers:
                numbers[successor] = len(states)
                states.append(successor)
            row.append(numbers[successor])
        rows.append(row)
        if len(states) > MAX_UNMERGED_STATES:
            raise Unsupported("its pattern needs too many states")
    return states, np.array(rows)


def _minimal(targets: NDArray[np.int64], outputs: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Merges states that behave alike, keeping state 0 first. Arrays are [state, input], and come back transposed."""
    groups = np.zeros(len(targets), np.int64)
    while True:
        seen: dict[bytes, int] = {}
        finer = np.array([seen.setdefault(row.tobytes(), len(seen)) for row in np.hstack([outputs, groups[targets]])])
        if np.array_equal(finer, groups):
            break
        groups = finer
    if len(seen) > MAX_STATES or outputs.max() >= MAX_COLUMNS:
        raise Unsupported("its pattern needs too many states")
    kept = np.unique(groups, return_index=True)[1]
    return groups[targets[kept]].T, outputs[kept].T


def _twice(targets: NDArray[np.int64], outputs: NDArray[np.int64]) -> tuple[NDArray[np.int64], ...]:
    """Two steps as one, by [later input, earlier input, state]: the last state, and the earlier and later outputs."""
    return targets[:, targets], outputs[None], outputs[:, targets]


@functools.lru_cache(maxsize=16)
def compile_pattern(tree: Node, dialect: Dialect) -> Machine:
    if syntax.can_be_empty(tree):
        raise Unsupported("its pattern can match nothing at all")
    nfa = _Nfa(tree)
    consumers = [(node, step) for node, step in enumerate(nfa.steps) if step.atom is not None]
    classes, matching, examples = _classes(list(dict.fromkeys(s.atom for _, s in consumers if s.atom)), dialect)

    def before(state: frozenset[int]) -> Iterator[frozenset[int]]:
        viable = nfa.viable(state)
        open_ = [(node, step.atom) for node, step in consumers if viable(step.next[0])]
        return (frozenset(node for node, atom in open_ if atom in atoms) for atoms in matching)

    try:
        states, targets = _explore(frozenset[int](), before)
        tests = [nfa.viable(state) for state in states]
        nodes, _ = _explore(FRESH, lambda node: (nfa.advance(node, viable)[0] for viable in tests))
        moves = [[nfa.advance(node, viable) for node in nodes] for viable in tests]
    except RecursionError:
        raise Unsupported("its pattern is too large") from None

    # The backward DFA's output names a column of the forward table. Column 0, for continuation bytes, does nothing.
    columns = {tuple((node, False) for node in nodes): 0}
    inner = np.array([columns.setdefault(tuple(move), len(columns)) for move in moves])
    closing = [columns.setdefault(tuple((FRESH, cut) for _, cut in moves[at]), len(columns)) for at in targets[0]]

    kinds = len(matching)
    shape = (len(states), kinds)
    backward = _minimal(
        np.hstack([targets, np.broadcast_to(targets[0], shape), np.arange(len(states))[:, None]]),
        np.hstack([inner[targets], np.broadcast_to(closing, shape), np.zeros((len(states), 1), int)]),
    )
    meaning = np.full(256, 2 * kinds)
    meaning[:WIDE] = classes[:WIDE]
    meaning[WIDE : WIDE + kinds] = np.arange(kinds)
    meaning[LAST : LAST + kinds] = kinds + np.arange(kinds)

    number = {node: at for at, node in enumerate(nodes)}
    forward = _minimal(
        np.array([[number[node] for node, _ in column] for column in columns]).T,
        np.array([[cut for _, cut in column] for column in columns], int).T,
    )
    unmatched = _unmatched(targets, [viable(nfa.start) for viable in tests], examples)
    return Machine(classes, *_paired(meaning, backward, forward), unmatched)


def _paired(meaning: NDArray[np.int64], backward: Any, forward: Any) -> tuple[Any, Any, Any]:
    (symbols, backward_states), (columns, forward_states) = backward[0].shape, forward[0].shape
    rows = (meaning[None, :] * symbols + meaning[:, None]) * backward_states  # going backwards, the low byte is later
    state, high_column, low_column = _twice(*backward)
    backward_pairs = (high_column * columns + low_column) * forward_states << 8 | state
    state, low_cut, high_cut = _twice(*forward)
    forward_pairs = high_cut << 15 | low_cut << 7 | state
    return (
        rows.astype(np.uint32).ravel(),
        backward_pairs.astype(np.uint32).ravel(),
        forward_pairs.astype(np.uint16).ravel(),
    )


def _unmatched(targets: NDArray[np.int64], starts_match: list[bool], examples: list[str]) -> str | None:
    texts = {0: ""}
    for state, row in enumerate(targets.tolist()):
        for example, target in zip(examples, row, strict=True):
            if not starts_match[target]:
                return example + texts[state]
            texts.setdefault(target, example + texts[state])
    return None
