"""Decides whether the kernels can serve a tokenizer exactly, and builds what they need."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.cache import cached_array
from shardmill.hashing import fingerprint
from shardmill.texts import from_bytes
from shardmill.tokenizer.bytelevel import unspell
from shardmill.tokenizer.pattern.classes import DIGITS
from shardmill.tokenizer.pattern.machine import Machine, compile_pattern
from shardmill.tokenizer.pattern.syntax import PATTERNS, Dialect, Repeat, Unsupported, parse
from shardmill.tokenizer.spec import Document, Spec, flatten
from shardmill.tokenizer.tables import Lexicon, Merges, lexicon, merge_tables

NEVER_IN_UTF8 = re.compile(b"[\xc0\xc1\xf5-\xff]")
SPECIAL = 0xFFFFFFFF  # in place of an added token's id: the library finds it, and then leaves it as text


class Cutting(NamedTuple):
    """All that happens to a text before merging, in order."""

    raw_added: Lexicon | None
    normalizer: str | None  # as JSON
    normalized_added: Lexicon | None
    prefix_space: bool
    machines: list[Machine]


class Plan(NamedTuple):
    cutting: Cutting
    merges: Merges
    wholes: Lexicon  # tokens that merging never reaches, in a tokenizer that first looks the whole piece up


def _machine(pattern: str, dialect: Dialect, keeps_gaps: bool) -> Machine:
    machine = compile_pattern(parse(pattern, dialect), dialect)
    if machine.unmatched is not None and not keeps_gaps:
        raise Unsupported("its pattern drops characters")
    return machine


def _machines(stages: list[Document]) -> Iterator[Machine]:
    for stage in stages[:-1]:
        if stage["type"] == "Digits":
            yield compile_pattern(DIGITS if stage["individual_digits"] else Repeat(DIGITS, 1, None), "tokenizers")
        elif stage["type"] == "Split" and "Regex" in stage["pattern"]:
            if stage["behavior"] != "Isolated" and not (stage["behavior"] == "Removed" and stage["invert"]):
                raise Unsupported(f"it has a Split that is {stage['behavior']}")
            yield _machine(stage["pattern"]["Regex"], "tokenizers", stage["behavior"] == "Isolated")
        else:
            raise Unsupported(f"it has the pre-tokenizer {stage['type']}")
    if stages[-1].get("use_regex", True):
        yield _machine(PATTERNS["gpt2"], "tokenizers", True)


def cutting_of(document: Document) -> Cutting:
    """Leaves added tokens out, as training does."""
    stages = flatten(document.get("pre_tokenizer"), "pretokenizers")
    if not stages or stages[-1]["type"] != "ByteLevel":
        raise Unsupported("it is not byte-level")
    if stages[-1]["add_prefix_space"] and len(stages) > 1:
        raise Unsupported("it adds a prefix space after another split")
    normalizers = flatten(document.get("normalizer"), "normalizers")
    normalizer = json.dumps({"type": "Sequence", "normalizers": normalizers}) if normalizers else None
    return Cutting(None, normalizer, None, stages[-1]["add_prefix_space"], list(_machines(stages)))


def _added(library: Any, normalized: bool) -> Lexicon | None:
    words = {}
    for number, token in library.get_added_tokens_decoder().items():
        if token.normalized != normalized:
            continue
        if not token.special and (token.single_word or token.lstrip or token.rstrip):
            raise Unsupported(f"its added token {token.content!r} strips spaces or must stand alone")
        text = library.normalizer.normalize_str(token.content) if normalized and library.normalizer else token.content
        if not text or text.encode() in words:
            raise Unsupported(f"its added token {token.content!r} is empty or repeated once normalized")
        words[text.encode()] = SPECIAL if token.special else number
    return lexicon(words) if any(number != SPECIAL for number in words.values()) else None


def merge_list(model: Document) -> list[list[str]]:
    merges = [merge for merge in model["merges"] if not (isinstance(merge, str) and merge.startswith("#version"))]
    return [merge.split(" ") if isinstance(merge, str) else merge for merge in merges]


def byte_vocabulary(model: Document) -> dict[bytes, int]:
    return {token: number for name, number in model["vocab"].items() if (token := unspell(name))}


def splits_of(ranks: Mapping[bytes, int]) -> Iterator[tuple[bytes, bytes, int]]:
    """tiktoken merges any two tokens that spell a third. These are all such pairs, and the third's rank."""
    for token, rank in ranks.items():
        for cut in range(1, len(token)):
            if token[:cut] in ranks and token[cut:] in ranks:
                yield token[:cut], token[cut:], rank


def unreachable(identity: str, ids: Mapping[bytes, int], merges: Merges) -> dict[bytes, int]:
    """The tokens whose own bytes do not merge into them."""
    tokens = [token for token in ids if not NEVER_IN_UTF8.search(token)]

    def find() -> NDArray[np.int64]:
        from shardmill.tokenizer.bpe import Bpe

        found, ends = Bpe([], merges, lexicon({}), narrowest(max(ids.values()) + 1), slots=1).encode(from_bytes(tokens))
        return np.flatnonzero((np.diff(ends, prepend=0) != 1) | (found[ends - 1] != [ids[token] for token in tokens]))

    return {
        tokens[at]: ids[tokens[at]] for at in cached_array(f"unreachable/{fingerprint(identity, len(tokens))}", find)
    }


def narrowest(size: int) -> Any:
    """The type in which the ids of a vocabulary are held until they are written."""
    return np.dtype("<u2" if size <= 1 << 16 else "<u4")


def _tiktoken_plan(spec: Spec) -> Plan:
    cutting = Cutting(None, None, None, False, [_machine(spec.ranks_notes["pattern"], "tiktoken", False)])
    ids = {token: rank for token, rank in spec.ranks.items() if token}
    pairs = {(ids[left], ids[right]): rank for left, right, rank in splits_of(ids)}
    merges = merge_tables(ids, pairs, range(max(ids.values()) + 1))
    if merges.lacks_bytes:
        raise Unsupported("some bytes have no rank")
    return Plan(cutting, merges, lexicon(unreachable(spec.identity, ids, merges)))


def make_plan(spec: Spec) -> Plan:
    """Raises Unsupported for a tokenizer that must run on its own library."""
    if spec.library == "tiktoken":
        return _tiktoken_plan(spec)
    model, library = spec.document["model"], spec.tokenizers
    if (kind := type(library.model).__name__) != "BPE":
        raise Unsupported(f"its model is {kind}")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported("it marks the parts of words")
    cutting = cutting_of(spec.document)._replace(
        raw_added=_added(library, False), normalized_added=_added(library, True)
    )
    vocabulary, ids, pairs = model["vocab"], byte_vocabulary(model), merge_list(model)
    if len(set(vocabulary.values())) < len(vocabulary):
        raise Unsupported("two of its tokens share an id")
    ranks = {(vocabulary[left], vocabulary[right]): rank for rank, (left, right) in enumerate(pairs)}
    merges = merge_tables(ids, ranks, [vocabulary[left + right] for left, right in pairs])
    if merges.lacks_bytes and (model.get("unk_token") or model.get("byte_fallback")):
        raise Unsupported("it writes other tokens for the bytes that its vocabulary lacks")
    return Plan(cutting, merges, lexicon(unreachable(spec.identity, ids, merges) if model.get("ignore_merges") else {}))
