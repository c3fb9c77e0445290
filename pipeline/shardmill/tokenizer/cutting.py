"""Reads from a tokenizer.json all that happens to a text before its model, in the form that the kernels take."""

from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.tokenizer.pattern.classes import DIGITS, PUNCTUATION, WHITE_SPACE, WORD, one_of
from shardmill.tokenizer.pattern.machine import Machine, compile_pattern
from shardmill.tokenizer.pattern.syntax import (
    ANY,
    PATTERNS,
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
from shardmill.tokenizer.spec import Document, flatten
from shardmill.tokenizer.tables import Lexicon, lexicon

SPECIAL = 0xFFFFFFFF  # in place of an added token's id: the library finds it, and then leaves it as text
STRIPS_LEFT, STRIPS_RIGHT = 1, 2
CLAUSE_MARKS = ',.;:!?()[]{}"\n，。、'  # before which a cut is worth trying
PREPEND: Document = {"type": "Prepend", "prepend": " "}
SPACE, BLANK = Atom(" "), one_of(WHITE_SPACE)


class Added(NamedTuple):
    words: Lexicon
    strips: NDArray[np.uint8]  # for each word, the sides on which it takes in white space


class Cutting(NamedTuple):
    """The machines come last; all else happens in this order.

    A tokenizer that writes each space as a `marker` cannot tell the two apart. So here each marker becomes a space, in
    the text and in the vocabulary alike, which keeps most text ASCII.
    """

    machines: list[Machine]
    normalizers: tuple[Document, ...] = ()
    raw_added: Added | None = None  # found before the normalizers
    normalized_added: Added | None = None
    marker: str = ""
    unmarked: bool = False  # whether the last normalizer does that, and not a step after the added tokens
    prefix_space: Literal["never", "first", "always"] = "never"  # for which segments that begin with none
    drops_space: bool = False  # then a piece is some white space, which has no token, and a word after it
    word_prefix: str = ""  # for each word that lacks it

    def word(self, piece: str) -> str:
        """What the model is given for a piece, as its vocabulary spells that."""
        word = piece.lstrip(WHITE_SPACE) if self.drops_space else piece.replace(" ", self.marker or " ")
        return self.word_prefix + word.removeprefix(self.word_prefix) if word else ""


def pattern_machine(pattern: str, dialect: Dialect, keeps_gaps: bool) -> Machine:
    machine = compile_pattern(parse(pattern, dialect), dialect)
    if machine.unmatched is not None and not keeps_gaps:
        raise Unsupported("its pattern drops characters")
    return machine


def _machine(tree: Node) -> Machine:
    return compile_pattern(tree, "tokenizers")


def _all_but(*atoms: Atom) -> Node:
    return Sequence((*(Lookahead(atom, negated=True) for atom in atoms), ANY))


def _run(node: Node) -> Node:
    return Repeat(node, 1, None)


def _words(*shapes: Node) -> Machine:
    """A single space goes with the word after it, which halves the number of pieces."""
    return _machine(Choice((Sequence((Repeat(SPACE, 0, 1), Choice(shapes))), _run(BLANK))))


WORD_SHAPES: dict[str, tuple[Node, ...]] = {
    "WhitespaceSplit": (_run(_all_but(BLANK)),),
    "Whitespace": (_run(WORD), _run(_all_but(WORD, BLANK))),
    "BertPreTokenizer": (PUNCTUATION, _run(_all_but(PUNCTUATION, BLANK))),
}


def _splitters(stages: list[Document]) -> Iterator[Machine]:
    """For stages that keep every character."""
    for stage in stages:
        if stage["type"] == "Digits":
            yield _machine(DIGITS if stage["individual_digits"] else _run(DIGITS))
        elif stage["type"] == "Punctuation" and stage.get("behavior", "Isolated") == "Isolated":
            yield _machine(PUNCTUATION)
        elif stage["type"] == "Split" and "Regex" in stage["pattern"]:
            if stage["behavior"] != "Isolated" and not (stage["behavior"] == "Removed" and stage["invert"]):
                raise Unsupported(f"it has a Split that is {stage['behavior']}")
            yield pattern_machine(stage["pattern"]["Regex"], "tokenizers", stage["behavior"] == "Isolated")
        else:
            raise Unsupported(f"it has the pre-tokenizer {stage['type']} where the kernels cannot follow it")


def _byte_level(stages: list[Document]) -> Cutting:
    *earlier, last = stages
    if last["add_prefix_space"] and earlier:
        raise Unsupported("it adds a prefix space after another split")
    own = [pattern_machine(PATTERNS["gpt2"], "tokenizers", True)] if last.get("use_regex", True) else []
    return Cutting([*_splitters(earlier), *own], prefix_space="always" if last["add_prefix_space"] else "never")


def _without_space(first: Document, later: list[Document]) -> Cutting:
    if [first["type"], *(stage["type"] for stage in later)] == ["WhitespaceSplit", "Metaspace"]:
        if later[0]["prepend_scheme"] != "always" or not later[0]["split"]:
            raise Unsupported("it marks only some of its words")
        mark = one_of(later[0]["replacement"])
        shapes = Sequence((Repeat(mark, 0, 1), _run(_all_but(BLANK, mark)))), mark
        return Cutting([_words(*shapes)], drops_space=True, word_prefix=later[0]["replacement"])
    if any(stage["type"] == "Split" for stage in later):
        raise Unsupported("it has a pattern after a split at white space")
    return Cutting([_words(*WORD_SHAPES[first["type"]]), *_splitters(later)], drops_space=True)


def _with_marker(marker: str, stages: list[Document]) -> Cutting:
    machines = list(_splitters(stages))
    if any(machine.classes[ord(" ")] != machine.classes[ord(marker)] for machine in machines):
        raise Unsupported(f"its pattern tells {marker} from a space")
    return Cutting(machines, marker=marker)


def _metaspace(first: Document, later: list[Document], normalized: bool) -> Cutting:
    if first["prepend_scheme"] == "first" and normalized:
        raise Unsupported("it marks only a text's first word, and after a normalizer")
    cutting = _with_marker(first["replacement"], later)
    word = Choice((Sequence((SPACE, Repeat(_all_but(SPACE), 0, None))), _run(_all_but(SPACE))))
    own = [_machine(word)] if first["split"] else []
    return cutting._replace(machines=own + cutting.machines, prefix_space=first["prepend_scheme"])


def cutting_of(document: Document) -> Cutting:
    """Leaves added tokens out, as training does. Its Metaspace, if it has one, is spelt as the library now saves it."""
    stages = flatten(document.get("pre_tokenizer"), "pretokenizers")
    normalizers = flatten(document.get("normalizer"), "normalizers")
    kinds, last = [stage["type"] for stage in stages], normalizers[-1] if normalizers else {}
    if kinds[-1:] == ["ByteLevel"]:
        cutting = _byte_level(stages)
    elif kinds and kinds[0] in WORD_SHAPES:
        cutting = _without_space(stages[0], stages[1:])
    elif kinds[:1] == ["Metaspace"]:
        cutting = _metaspace(stages[0], stages[1:], bool(normalizers))
    elif last.get("pattern") == {"String": " "} and len(last["content"]) == 1 and last["content"] != " ":
        idle = [stage for stage in stages if stage.get("pattern") == last["pattern"] and not stage["invert"]]
        cutting = _with_marker(last["content"], [stage for stage in stages if stage not in idle])
        cutting = cutting._replace(unmarked=True)
        normalizers = [
            stage | {"prepend": " "} if stage is normalizers[-2] and stage.get("prepend") == last["content"] else stage
            for stage in normalizers[:-1]
        ]
        normalizers += [unmarking(last["content"])]
    else:
        cutting = Cutting(list(_splitters(stages)))
    return cutting._replace(normalizers=tuple(normalizers))


def unmarking(marker: str) -> Document:
    return {"type": "Replace", "pattern": {"String": marker}, "content": " "}


def proven_cuts(bridges: Collection[tuple[str, str]], certain: Collection[str]) -> Machine:
    """Cuts before spaces and clause marks, except after a character that some merge joins to one of those.

    `bridges` are the characters that meet in each merge. Only the `certain` characters never become the unknown token.
    """
    cuts = []
    for marks in (set(" ").intersection(certain), set(CLAUSE_MARKS).intersection(certain)):
        joined = {left for left, right in bridges if right in marks}
        cuts.append(Lookahead(Sequence((_all_but(one_of(joined)), one_of(marks))), negated=True))
    return _machine(Sequence((Repeat(Sequence((*cuts, ANY)), 0, None), ANY)))


def added_words(tokens: dict[str, tuple[int, int]]) -> Added | None:
    """From each token's id and the sides that it strips."""
    if all(number == SPECIAL for number, _ in tokens.values()):
        return None
    if any(sides & STRIPS_RIGHT for _, sides in tokens.values()) and any(text[0] in WHITE_SPACE for text in tokens):
        raise Unsupported("one of its added tokens strips the spaces that another begins with")
    strips = [tokens[text][1] for text in sorted(tokens, key=str.encode)]
    return Added(lexicon({text.encode(): number for text, (number, _) in tokens.items()}), np.array(strips, np.uint8))


def _added(library: Any, normalized: bool, marker: str) -> Added | None:
    tokens = {}
    for number, token in library.get_added_tokens_decoder().items():
        if token.normalized != normalized:
            continue
        sides = 0 if token.special else STRIPS_LEFT * token.lstrip | STRIPS_RIGHT * token.rstrip
        if (token.single_word and not token.special) or (sides and marker):
            raise Unsupported(f"its added token {token.content!r} must stand alone, or strips marked spaces")
        text = library.normalizer.normalize_str(token.content) if normalized and library.normalizer else token.content
        text = text.replace(marker, " ") if marker else text
        if not text or text in tokens:
            raise Unsupported(f"its added token {token.content!r} is empty or repeated once normalized")
        tokens[text] = SPECIAL if token.special else number, sides
    return added_words(tokens)


def with_added_tokens(cutting: Cutting, library: Any) -> Cutting:
    return cutting._replace(
        raw_added=_added(library, False, ""), normalized_added=_added(library, True, cutting.marker * cutting.unmarked)
    )
