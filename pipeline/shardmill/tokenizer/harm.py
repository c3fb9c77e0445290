"""Counts what a tokenizer does to a text without a word: characters that vanish or become unknown, and special ids."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.pattern.classes import CODE_POINTS
from shardmill.tokenizer.plan import NEVER_IN_UTF8, BytePlan, Plan, byte_vocabulary
from shardmill.tokenizer.spec import Spec, flatten, is_byte_level

DROPPED = "dropped_characters"
UNKNOWN = "unknown_tokens"
SPECIAL_INSIDE = "special_tokens_inside_documents"
SEPARATOR_INSIDE = "separator_inside_document"
CONTROL_SPELLINGS = "control_tokens_spelt_in_messages"
LOST_THOUGHTS = "earlier_reasoning_left_out"
WARNINGS = {
    DROPPED: "character(s) have no token, and were dropped",
    UNKNOWN: "stretch(es) of text became the unknown token",
    SPECIAL_INSIDE: "special token(s) arose from ordinary text",
    SEPARATOR_INSIDE: "separator(s) arose from ordinary text, where a trainer will see a document's edge",
}
LOSSLESS_NORMALIZERS = {"NFC", "NFD", "NFKC", "NFKD", "Lowercase", "Prepend"}

Notes = dict[str, NDArray[Any]]  # for each kind of note, a count for each text


def _unknown_id(spec: Spec) -> int | None:
    if spec.library == "tiktoken":
        return None
    model = spec.document["model"]
    return model.get("unk_id") if "unk_id" in model else spec.tokenizers.token_to_id(model.get("unk_token") or "")


def _lacking_bytes(spec: Spec) -> bytes:
    """Those that a byte-level vocabulary drops."""
    model = spec.document["model"]
    if (
        spec.library == "tiktoken"
        or not is_byte_level(spec.document)
        or "merges" not in model
        or model.get("unk_token")
    ):
        return b""
    known = byte_vocabulary({"vocab": {token: 0 for token in model["vocab"] if len(token) == 1}})
    return NEVER_IN_UTF8.sub(b"", bytes(byte for byte in range(256) if bytes([byte]) not in known))


class _Risks(NamedTuple):
    unknown: int | None
    lacking: bytes
    possible_specials: set[int]  # those that a text can be encoded to
    loses_only_bytes: bool


def _risks(spec: Spec, plan: Plan | None) -> _Risks:
    by_bytes = isinstance(plan, BytePlan)
    specials = spec.special_ids.intersection(plan.reachable().tolist()) if plan else spec.special_ids
    normalizers = {stage["type"] for stage in flatten(spec.document.get("normalizer"), "normalizers")}
    is_lossless = by_bytes and normalizers <= LOSSLESS_NORMALIZERS
    return _Risks(None if by_bytes else _unknown_id(spec), _lacking_bytes(spec), specials, is_lossless)


class Harm:
    def __init__(self, spec: Spec, plan: Plan | None) -> None:
        self._spec, risks = spec, spec.cached(f"risks, fast: {bool(plan)}", lambda: _risks(spec, plan))
        self.unknown, self._lacking, self.possible_specials, self._loses_only_bytes = risks
        self._fates: NDArray[np.uint8] | None = None  # by code point

    def _is_lost(self, character: str) -> bool:
        """A tokenizer that only parts words at white space does not lose it."""
        if set(character.encode()).intersection(self._lacking):
            return True
        if character.isspace() or self._loses_only_bytes:
            return False
        try:
            alone, nothing = self._spec.library_ids([character, " "])
        except TextRefused:  # it is known only inside words
            return False
        return not alone or (alone == nothing and self.unknown not in alone)

    def _dropped(self, texts: Texts) -> NDArray[np.int64]:
        from shardmill.tokenizer.kernels.strings import KEPT, LOST, SEEN, count_marked

        if self._fates is None:
            self._fates = np.zeros(CODE_POINTS, np.uint8)
        counts, fates = np.zeros(len(texts), np.int64), self._fates
        while count_marked(*buffers(texts), fates, counts):
            for point in np.flatnonzero(fates == SEEN).tolist():
                fates[point] = LOST if self._is_lost(chr(point)) else KEPT
        return counts

    def dropped(self, texts: Texts) -> Notes:
        return {DROPPED: self._dropped(texts)} if self._lacking or not self._loses_only_bytes else {}

    def notes(self, texts: Texts, ids: NDArray[Any], ends: NDArray[np.int64], separators: list[int]) -> Notes:
        """`ids` have the `separators` around each text."""
        notes = self.dropped(texts)
        watched: dict[str, set[Any]] = {
            UNKNOWN: {self.unknown} - {None},
            SPECIAL_INSIDE: self.possible_specials - {self.unknown},
            SEPARATOR_INSIDE: set() if self.never_gives(separators) else set(separators),
        }
        for kind, tokens in watched.items():
            if tokens:
                places = np.flatnonzero(np.isin(ids, list(tokens)))
                counts = np.bincount(np.searchsorted(ends, places, "right"), minlength=len(texts))
                notes[kind] = counts - sum(token in tokens for token in separators)
        return notes

    def never_gives(self, tokens: list[int]) -> bool:
        """Whether it is certain that no text is encoded to one of these."""
        return (self._spec.special_ids - self.possible_specials).issuperset(tokens)
