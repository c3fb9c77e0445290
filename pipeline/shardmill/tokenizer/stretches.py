"""Cuts a long text into stretches that `tokenizers` treats as it would the whole. It needs up to a hundred bytes of
memory for each byte that it is given at once.

The normalizers and pre-tokenizers listed here look only at a character's neighbours. So if the library treats the text
around a cut the same with and without it, and ends a piece there, then that holds for the whole text too.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from shardmill.tokenizer.documents import bpe_model, new_document
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.pattern.syntax import PATTERNS
from shardmill.tokenizer.spec import Document, flatten

STRETCH = 1 << 16  # characters
MAX_UNCUT_BYTES = 6 << 20
CONTEXT = 64  # characters on each side of a cut
TRIES = 16  # places in each stretch
LOCAL_NORMALIZERS = {
    *("NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Strip"),
    *("BertNormalizer", "Nmt", "Precompiled"),
}
LOCAL_SPLITTERS = {
    "Whitespace",
    "WhitespaceSplit",
    "BertPreTokenizer",
    "Metaspace",
    "ByteLevel",
    "Punctuation",
    "Digits",
}
RUN_OF_SPACE = re.compile(r"( |\\s)(\+|\{\d+,\})?")
BEFORE_A_WORD = re.compile(r"(?<=\S)\s(?=\S)|(?<=\w)[。、，]")
BEFORE_A_STARTER = re.compile(r"(?<=\S)[\w\s]")  # no combining mark is either


def _has_local_pattern(stage: Document) -> bool:
    pattern = stage.get("pattern", {})
    if "Regex" in pattern:
        return pattern["Regex"] in PATTERNS.values() or bool(RUN_OF_SPACE.fullmatch(pattern["Regex"]))
    return len(pattern.get("String", "")) == 1 or pattern.get("String") in ("``", "''")


def check_uncut(size: int, number: int) -> None:
    if size > MAX_UNCUT_BYTES:
        raise TextRefused(
            f"the text has over {MAX_UNCUT_BYTES >> 20} MiB that `tokenizers` would have to take at once for this "
            "tokenizer, which needs too much memory. Cut the document into several.",
            number,
        )


def library_pipeline(normalizer: Document | None, pre_tokenizer: Document | None = None) -> Any:
    """A `tokenizers.Tokenizer` with only these parts."""
    import tokenizers

    document = new_document(normalizer=normalizer, pre_tokenizer=pre_tokenizer, model=bpe_model())
    return tokenizers.Tokenizer.from_str(json.dumps(document))


class Stretcher:
    """For a normalizer, a pre-tokenizer and the model after it; or, if `pieces_matter` is off, for a normalizer."""

    def __init__(self, document: Document, added: Sequence[str] = (), pieces_matter: bool = True) -> None:
        self._normalizer, self._added, self._pieces_matter = document.get("normalizer"), added, pieces_matter
        stages = flatten(document.get("pre_tokenizer"), "pretokenizers")
        self._splitters = list(
            itertools.takewhile(lambda stage: stage["type"] in LOCAL_SPLITTERS or _has_local_pattern(stage), stages)
        )
        # The later stages work inside one piece, unless they ask whether it is the text's first.
        asks_for_first = any(stage.get("prepend_scheme") == "first" for stage in stages[len(self._splitters) :])
        is_local = all(
            stage["type"] in LOCAL_NORMALIZERS or _has_local_pattern(stage)
            for stage in flatten(self._normalizer, "normalizers")
        )
        self._can_cut = is_local and (not pieces_matter or (bool(self._splitters) and not asks_for_first))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_library"}

    @cached_property
    def _library(self) -> Any:
        return library_pipeline(self._normalizer, {"type": "Sequence", "pretokenizers": self._splitters})

    def _normalized(self, text: str) -> str:
        return self._library.normalizer.normalize_str(text) if self._normalizer else text

    def _pieces(self, normalized: str) -> list[str]:
        return [piece for piece, _ in self._library.pre_tokenizer.pre_tokenize_str(normalized)]

    @cached_property
    def _any_added(self) -> re.Pattern[str]:
        forms = {form for token in self._added for form in (token, self._normalized(token)) if form}
        return re.compile("|".join(map(re.escape, sorted(forms))) or "(?!)")

    def _is_safe(self, text: str, at: int) -> bool:
        reach = CONTEXT + 4 * max(map(len, self._added), default=0)
        sides = text[max(0, at - reach) : at], text[at : at + reach]
        left, right, both = map(self._normalized, (*sides, "".join(sides)))
        if left + right != both or not (left.strip() and right.strip()):
            return False
        if self._any_added.search("".join(sides)) or self._any_added.search(both):
            return False
        return not self._pieces_matter or self._pieces(left) + self._pieces(right) == self._pieces(both)

    def _cuts(self, text: str) -> Iterator[int]:
        pattern = BEFORE_A_WORD if self._pieces_matter else BEFORE_A_STARTER
        for start in range(STRETCH, len(text), STRETCH) if self._can_cut else ():
            places = (
                found.start() for found in itertools.islice(pattern.finditer(text, start, start + STRETCH), TRIES)
            )
            yield from itertools.islice((at for at in places if self._is_safe(text, at)), 1)

    def cut(self, text: str, number: int = 0) -> list[str]:
        """`number` is the text's, for an error."""
        if len(text) <= STRETCH:
            return [text]
        stretches = [text[start:stop] for start, stop in itertools.pairwise([0, *self._cuts(text), len(text)])]
        check_uncut(max(len(one.encode()) if 4 * len(one) > MAX_UNCUT_BYTES else 0 for one in stretches), number)
        return stretches
