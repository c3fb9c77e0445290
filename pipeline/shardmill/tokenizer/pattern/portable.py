"""Rewrites a pattern so that tiktoken and tokenizers both read it as its author's engine does."""

import re

import numpy as np

from shardmill.tokenizer.pattern.classes import members
from shardmill.tokenizer.pattern.syntax import (
    END_OF_TEXT,
    Atom,
    Choice,
    Dialect,
    Lookahead,
    Node,
    Repeat,
    Sequence,
    Unsupported,
    parse,
)

# Spellings whose meanings differ only by the engines' Unicode versions, which no rewriting should freeze.
PROPERTY = re.compile(r"\\[pP]\{\w+\}|\\[dDsS]")
# Spellings that the engines define differently, or that only one knows.
DIVERGENT = re.compile(r"\\[wW]|\[:|--|~~|&&|\\[pP](?!\{\w+\})|\\x[89A-Fa-f]|\\U|\\u\{|\\[<>]")


def translate(pattern: str, dialect: Dialect) -> str:
    """The pattern itself if both engines read it alike, else one that both read as `dialect` reads this one."""
    other: Dialect = "tokenizers" if dialect == "tiktoken" else "tiktoken"
    tree = parse(pattern, dialect)
    try:
        if parse(pattern, other) == tree and not any(_diverges(atom, dialect) for atom in _atoms(tree)):
            return pattern
    except Unsupported:
        pass
    return _spell(tree, dialect)


def _atoms(node: Node) -> list[Atom]:
    match node:
        case Sequence(children) | Choice(children):
            return [atom for child in children for atom in _atoms(child)]
        case Repeat(item) | Lookahead(item):
            return _atoms(item)
    return [node]


def _diverges(atom: Atom, dialect: Dialect) -> bool:
    if DIVERGENT.search(atom.source):
        return True
    if dialect == "tokenizers" or not (atom.ignore_case or PROPERTY.search(atom.source)):
        return False
    try:
        theirs = members(atom, "tokenizers")
    except Unsupported:
        return True
    # Below U+0500 Unicode has not changed in years, so a difference there is one of meaning.
    return bool(np.any(theirs[:0x500] != members(atom, dialect)[:0x500]))


def _as_ranges(atom: Atom, dialect: Dialect) -> str:
    edges = np.flatnonzero(np.diff(members(atom, dialect), prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        return r"[^\s\S]"
    ranges = (rf"\x{{{low:X}}}" + (rf"-\x{{{high - 1:X}}}" if high > low + 1 else "") for low, high in edges)
    return f"[{''.join(ranges)}]"


def _spell(node: Node, dialect: Dialect) -> str:
    match node:
        case Sequence(items):
            return "".join(
                _grouped(item, dialect) if isinstance(item, Choice) else _spell(item, dialect) for item in items
            )
        case Choice(options):
            return "|".join(_spell(option, dialect) for option in options)
        case Lookahead(item, negated):
            return r"\z" if node == END_OF_TEXT else f"(?{'!' if negated else '='}{_spell(item, dialect)})"
        case Repeat(item, least, most, mode):
            count = {(0, 1): "?", (0, None): "*", (1, None): "+"}.get((least, most), f"{{{least},{most or ''}}}")
            repeat = (_spell(item, dialect) if isinstance(item, Atom) else _grouped(item, dialect)) + count
            return {"greedy": repeat, "lazy": repeat + "?", "possessive": f"(?>{repeat})"}[mode]
    return _as_ranges(node, dialect) if node.ignore_case or _diverges(node, dialect) else node.source


def _grouped(node: Node, dialect: Dialect) -> str:
    return f"(?:{_spell(node, dialect)})"
