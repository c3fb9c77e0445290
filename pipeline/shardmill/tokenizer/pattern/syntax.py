"""Parses the structure of a split pattern. What a single-character atom matches is left to the library."""

import re
from dataclasses import dataclass
from typing import Literal

Dialect = Literal["tiktoken", "tokenizers"]  # Rust's fancy-regex, and Oniguruma in its Ruby syntax

MAX_NESTING = 50
MAX_REPEAT = 1000

PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    "cl100k": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    "o200k": (
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}


class Unsupported(Exception):
    """The fast path cannot serve this. The message completes "because ..."."""


@dataclass(frozen=True)
class Atom:
    """One character from a set, spelt as in the pattern."""

    source: str
    ignore_case: bool = False


@dataclass(frozen=True)
class Sequence:
    items: tuple["Node", ...]


@dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclass(frozen=True)
class Repeat:
    item: "Node"
    least: int
    most: int | None
    mode: Literal["greedy", "lazy", "possessive"] = "greedy"


@dataclass(frozen=True)
class Lookahead:
    item: "Node"
    negated: bool


Node = Atom | Sequence | Choice | Repeat | Lookahead

ANY = Atom(r"[\s\S]")
END_OF_TEXT = Lookahead(ANY, negated=True)
END_OF_LINE = Lookahead(Atom(r"[^\n]"), negated=True)

# Escapes that stand for one character in both engines. Oniguruma reads \xE9 as a byte and \pL as two letters.
ESCAPE = re.compile(
    r"\\(?:[pP]\{[^}]+\}|x\{[0-9A-Fa-f]+\}|x[0-7][0-9A-Fa-f]|u[0-9A-Fa-f]{4}|[dDsSwWnrtfva]|[^0-9A-Za-z<>])"
)
RUST_ESCAPE = re.compile(r"\\(?:[pP][A-Z]|x[0-9A-Fa-f]{2}|U[0-9A-Fa-f]{8}|u\{[0-9A-Fa-f]+\})")
QUANTIFIER = re.compile(r"([?*+])|\{([0-9]+)(,([0-9]*))?\}")
GROUP = re.compile(r"\((\?(?::|i:|-i:|=|!|>|P?<\w+>))?")
# Oniguruma matches these with one character when case is ignored, as "ss" with "ß".
LIGATURES = re.compile("ss|st|ff|fi|fl", re.IGNORECASE)


def can_be_empty(node: Node) -> bool:
    match node:
        case Sequence(items):
            return all(map(can_be_empty, items))
        case Choice(options):
            return any(map(can_be_empty, options))
        case Repeat(item, least):
            return least == 0 or can_be_empty(item)
    return isinstance(node, Lookahead)


def parse(pattern: str, dialect: Dialect) -> Node:
    """The tree of a pattern that the dialect's own library accepts."""
    parser = _Parser(pattern, dialect)
    ignore_case = parser.take("(?i)")
    tree = parser.choice(ignore_case, 0)
    if parser.at < len(pattern):
        raise parser.refuse("an unmatched bracket")
    return tree


class _Parser:
    def __init__(self, pattern: str, dialect: Dialect) -> None:
        self.pattern = pattern
        self.dialect = dialect
        self.at = 0

    def refuse(self, what: str) -> Unsupported:
        return Unsupported(f"its pattern has {what} near character {self.at + 1}")

    def take(self, text: str) -> bool:
        found = self.pattern.startswith(text, self.at)
        self.at += len(text) * found
        return found

    def match(self, form: re.Pattern[str]) -> re.Match[str] | None:
        found = form.match(self.pattern, self.at)
        self.at = found.end() if found else self.at
        return found

    def choice(self, ignore_case: bool, depth: int) -> Node:
        if depth > MAX_NESTING:
            raise self.refuse(f"more than {MAX_NESTING} nested groups")
        options = [self.sequence(ignore_case, depth)]
        while self.take("|"):
            options.append(self.sequence(ignore_case, depth))
        return options[0] if len(options) == 1 else Choice(tuple(options))

    def sequence(self, ignore_case: bool, depth: int) -> Node:
        items, start = [], self.at
        while self.at < len(self.pattern) and self.pattern[self.at] not in "|)":
            items.append(self.repeated(self.item(ignore_case, depth)))
        if ignore_case and self.dialect == "tokenizers":
            spelt = re.sub(r"\\[sSdDnrt]", "0", self.pattern[start : self.at])
            if not spelt.isascii() or re.search(r"\\\w|\[\^", spelt) or LIGATURES.search(re.sub(r"\W", "", spelt)):
                raise self.refuse("a case-blind part that one character may match as several")
        return items[0] if len(items) == 1 else Sequence(tuple(items))

    def item(self, ignore_case: bool, depth: int) -> Node:
        start = self.at
        if group := self.match(GROUP):
            return self.group(group[1], ignore_case, depth)
        if self.take("$"):
            return END_OF_TEXT if self.dialect == "tiktoken" else END_OF_LINE
        if self.take(r"\z"):
            return END_OF_TEXT
        if self.pattern[start] in "^?*+{":
            raise self.refuse(f"{self.pattern[start]!r}, an anchor, flag or look-behind,")
        if self.take("["):
            self.bracket()
        else:
            self.character()
        return Atom(self.pattern[start : self.at], ignore_case)

    def group(self, kind: str | None, ignore_case: bool, depth: int) -> Node:
        inner = self.choice({"?i:": True, "?-i:": False}.get(kind or "", ignore_case), depth + 1)
        if not self.take(")"):
            raise self.refuse("an unmatched bracket")
        if kind in ("?=", "?!"):
            return Lookahead(inner, negated=kind == "?!")
        return self.atomic(inner) if kind == "?>" else inner

    def atomic(self, inner: Node) -> Node:
        if isinstance(inner, Repeat) and isinstance(inner.item, Atom) and inner.mode != "lazy":
            return Repeat(inner.item, inner.least, inner.most, "possessive")
        raise self.refuse("an atomic or possessive group of more than one character")

    def character(self) -> None:
        if not self.pattern.startswith("\\", self.at):
            self.at += 1
        elif not (self.match(ESCAPE) or (self.dialect == "tiktoken" and self.match(RUST_ESCAPE))):
            raise self.refuse(f"the escape {self.pattern[self.at : self.at + 2]}")

    def bracket(self) -> None:
        """Skip to the end of a set whose "[" has been taken."""
        depth, opened = 1, True
        while depth:
            if opened:
                self.take("^")
                self.take("]")  # a "]" that comes first is a member
            if self.at >= len(self.pattern):
                raise self.refuse("an unmatched bracket")
            if opened := self.take("["):
                depth += 1
            elif self.take("]"):
                depth -= 1
            elif not (self.take(r"\<") or self.take(r"\>")):
                self.character()

    def repeated(self, item: Node) -> Node:
        found = self.match(QUANTIFIER)
        if not found:
            return item
        if found[1]:
            least, most = {"?": (0, 1), "*": (0, None), "+": (1, None)}[found[1]]
        else:
            least = int(found[2])
            most = least if not found[3] else int(found[4]) if found[4] else None
        if max(least, most or 0) > MAX_REPEAT or (most is not None and most < max(least, 1)):
            raise self.refuse(f"the repeat {found[0]}")
        if can_be_empty(item):
            raise self.refuse("a repeat of something that can be empty")
        repeat = Repeat(item, least, most)
        # Oniguruma reads X{1,3}+ as (?:X{1,3})+ and X{2}? as (?:X{2})?.
        counted = self.dialect == "tokenizers" and not found[1]
        if counted and (self.pattern.startswith("+" if found[3] else ("+", "?"), self.at)):
            return self.repeated(repeat)
        if self.take("?"):
            return Repeat(item, least, most, "lazy")
        return self.atomic(repeat) if self.take("+") else repeat
