"""Decides whether the kernels can serve a tokenizer exactly, and builds what they need."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.cache import cached_array
from shardmill.hashing import fingerprint
from shardmill.texts import from_bytes
from shardmill.tokenizer import vocabularies
from shardmill.tokenizer.bytelevel import unspell
from shardmill.tokenizer.cutting import (
    PREPEND,
    Cutting,
    added_words,
    cutting_of,
    pattern_machine,
    proven_cuts,
    unmarking,
    with_added_tokens,
)
from shardmill.tokenizer.pattern.classes import WHITE_SPACE
from shardmill.tokenizer.pattern.machine import Machine
from shardmill.tokenizer.pattern.syntax import Unsupported
from shardmill.tokenizer.spec import SENTENCEPIECE, Document, Spec, is_byte_level
from shardmill.tokenizer.spm import MARKER, NORMAL, USER_DEFINED, bpe_model_of, parse_model, splits_by_score
from shardmill.tokenizer.tables import Lexicon, Merges, Pair, Vocabulary, lexicon, merge_tables, pair_tables
from shardmill.tokenizer.vocabularies import Merge

NEVER_IN_UTF8 = re.compile(b"[\xc0\xc1\xf5-\xff]")
WITHOUT_MERGES = {
    "Unigram": vocabularies.unigram,
    "WordPiece": vocabularies.word_piece,
    "WordLevel": vocabularies.word_level,
}


class Early(NamedTuple):
    """The merges before the first that joins a word to the space after it, and a splitter that cuts there."""

    merges: Merges
    words: Machine


class BytePlan(NamedTuple):
    cutting: Cutting
    merges: Merges
    wholes: Lexicon  # tokens that merging never reaches, in a tokenizer that first looks the whole piece up
    early: Early | None = None  # if the late merges cross spaces

    def reachable(self) -> NDArray[Any]:
        """At least the ids that the model can give."""
        return np.concatenate([self.merges.made_ids(), self.merges.byte_ids, self.wholes.ids])


class CharacterPlan(NamedTuple):
    cutting: Cutting
    merges: Merges
    vocabulary: Vocabulary

    def reachable(self) -> NDArray[Any]:
        own = self.vocabulary
        return np.concatenate([own.word_ids(), self.merges.made_ids(), own.byte_ids, [own.unknown]])


Plan = BytePlan | CharacterPlan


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
        from shardmill.tokenizer.backends import Backend

        backend = Backend([], merges, lexicon({}), narrowest(max(ids.values()) + 1), slots=1)
        found, ends = backend.encode(from_bytes(tokens))
        return np.flatnonzero((np.diff(ends, prepend=0) != 1) | (found[ends - 1] != [ids[token] for token in tokens]))

    return {
        tokens[at]: ids[tokens[at]] for at in cached_array(f"unreachable/{fingerprint(identity, len(tokens))}", find)
    }


def narrowest(size: int) -> Any:
    """The type in which the ids of a vocabulary are held until they are written."""
    return np.dtype("<u2" if size <= 1 << 16 else "<u4")


def _tiktoken_plan(spec: Spec) -> BytePlan:
    cutting = Cutting([pattern_machine(spec.ranks_notes["pattern"], "tiktoken", False)])
    ids = {token: rank for token, rank in spec.ranks.items() if token}
    pairs = {(ids[left], ids[right]): rank for left, right, rank in splits_of(ids)}
    merges = merge_tables(ids, pairs, range(max(ids.values()) + 1))
    if merges.lacks_bytes:
        raise Unsupported("some bytes have no rank")
    return BytePlan(cutting, merges, lexicon(unreachable(spec.identity, ids, merges)))


def _sentencepiece_plan(spec: Spec) -> CharacterPlan:
    proto = parse_model(data := spec.files[SENTENCEPIECE], spec.origin)
    rules, normal = proto.normalizer_spec, {one.piece for one in proto.pieces if one.type == NORMAL}
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE:
        raise Unsupported(
            "SentencePiece sums its scores over the whole text; its tokenizer.json, alone in a folder, would be fast"
        )
    odd = any(one.type == one.UNUSED or (len(one.piece) == 1 and one.type == one.CONTROL) for one in proto.pieces)
    if odd or not normal.issuperset("".join(normal)) or not rules.escape_whitespaces:
        raise Unsupported("its pieces are not all made of its own characters")
    first = [PREPEND] if rules.add_dummy_prefix else []
    if rules.precompiled_charsmap or rules.remove_extra_whitespaces or proto.trainer_spec.treat_whitespace_as_suffix:
        first = [{"type": "SentencePiece", "model": data}]
    own = {one.piece: (number, 0) for number, one in enumerate(proto.pieces) if one.type == USER_DEFINED}
    added = added_words({piece.replace(MARKER, " "): value for piece, value in own.items() if " " not in piece})
    cutting = Cutting([], (*first, unmarking(MARKER)), normalized_added=added, marker=MARKER, unmarked=True)
    merges = [Merge(*split) for split in splits_by_score(proto)]
    return CharacterPlan(*vocabularies.character_bpe(bpe_model_of(proto), merges, cutting))


def early_merges(ids: Mapping[bytes, int], ranks: Mapping[Pair, int], merged_ids: Sequence[int]) -> Early | None:
    """None unless there is a word of letters that merges with a space, and most merges come before any such."""
    tokens, blanks = {number: token for token, number in ids.items()}, tuple(map(str.encode, WHITE_SPACE))
    crossing = {
        rank: tokens[left]
        for (left, right), rank in ranks.items()
        if tokens.get(right, b"").startswith(b" ") and not tokens.get(left, b" ").endswith(blanks)
    }
    if not any(left[-1:].isalpha() for left in crossing.values()) or min(crossing) < len(merged_ids) // 2:
        return None
    first = min(crossing)
    merges = merge_tables(ids, {pair: rank for pair, rank in ranks.items() if rank < first}, merged_ids[:first])
    return None if merges.lacks_bytes else Early(merges, proven_cuts([(one, " ") for one in WHITE_SPACE], " "))


def _byte_plan(spec: Spec, model: Document, cutting: Cutting) -> BytePlan:
    vocabulary, ids, pairs = model["vocab"], byte_vocabulary(model), merge_list(model)
    ranks = {(vocabulary[left], vocabulary[right]): rank for rank, (left, right) in enumerate(pairs)}
    merged_ids = [vocabulary[left + right] for left, right in pairs]
    merges = merge_tables(ids, ranks, merged_ids)
    if merges.lacks_bytes and (model.get("unk_token") or model.get("byte_fallback")):
        raise Unsupported("it writes other tokens for the bytes that its vocabulary lacks")
    wholes = unreachable(spec.identity, ids, merges) if model.get("ignore_merges") else {}
    return BytePlan(cutting, merges, lexicon(wholes), None if wholes else early_merges(ids, ranks, merged_ids))


def make_plan(spec: Spec) -> Plan:
    """Raises Unsupported for a tokenizer that must run on its own library."""
    if spec.library != "tokenizers":
        return _tiktoken_plan(spec) if spec.library == "tiktoken" else _sentencepiece_plan(spec)
    library, byte_level = spec.tokenizers, is_byte_level(spec.document)
    kind, model = type(library.model).__name__, spec.document["model"]
    # As the library holds it: with today's keys, and with scores that its parser may have rounded otherwise.
    document = spec.document if byte_level else json.loads(library.to_str())
    cutting = with_added_tokens(cutting_of(document), library)
    if kind in WITHOUT_MERGES and not byte_level:
        model = document["model"] if kind == "Unigram" else document["model"] | {"vocab": model["vocab"]}
        return CharacterPlan(cutting, pair_tables({}), WITHOUT_MERGES[kind](model, cutting))
    if kind != "BPE":
        raise Unsupported(f"its model is {kind}, over bytes")
    if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise Unsupported("it marks the parts of words")
    if len(set(model["vocab"].values())) < len(model["vocab"]):
        raise Unsupported("two of its tokens share an id")
    if byte_level:
        return _byte_plan(spec, model, cutting)
    merges = [Merge(left, right, rank) for rank, (left, right) in enumerate(merge_list(model))]
    return CharacterPlan(*vocabularies.character_bpe(model, merges, cutting))
