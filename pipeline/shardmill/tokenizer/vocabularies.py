"""The models that work on characters, as the arrays that their kernels read."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardmill.texts import PADDING
from shardmill.tokenizer import tables
from shardmill.tokenizer.cutting import CLAUSE_MARKS, Cutting, proven_cuts
from shardmill.tokenizer.pattern.syntax import Unsupported
from shardmill.tokenizer.spec import Document
from shardmill.tokenizer.tables import ABSENT, ID_BITS, Merges, Vocabulary, lexicon, pair_tables

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
UNKNOWN_PENALTY = 10.0
UTF8_BYTES = [*range(0xC0), *range(0xC2, 0xF5)]


class Merge(NamedTuple):
    left: str
    right: str
    rank: int  # of equals, the leftmost in the text is taken


def _as_text(token: str, cutting: Cutting) -> str:
    """Empty if no text can hold it."""
    if not cutting.marker:
        return token
    return "" if " " in token else token.replace(cutting.marker, " ")


def _trie(ids: Mapping[str, int], cutting: Cutting) -> Any:
    from shardmill.tokenizer.kernels.trie import make_trie

    if max(ids.values(), default=0) + 1 >> ID_BITS:
        raise Unsupported(f"it has more than {(1 << ID_BITS) - 1:,} ids")
    spelt = {text.encode(): number for token, number in ids.items() if (text := _as_text(token, cutting))}
    return make_trie(lexicon(spelt))


def _vocabulary(model: int, ids: Mapping[str, int], cutting: Cutting, unknown: int, **others: Any) -> Vocabulary:
    prefix = cutting.word_prefix.encode()
    return Vocabulary(
        model=model,
        trie=_trie(ids, cutting),
        unknown=unknown,
        drops_space=cutting.drops_space,
        prefix=np.frombuffer(bytearray(prefix.ljust(PADDING, b"\0")), np.uint8),
        prefix_size=len(prefix),
        **{"byte_ids": np.full(256, ABSENT, np.uint32), "scores": np.zeros(0), **others},
    )


def _byte_ids(ids: Mapping[str, int], cutting: Cutting, falls_back: bool) -> Any:
    if falls_back and cutting.marker and cutting.marker not in ids:
        raise Unsupported(f"it would spell {cutting.marker} in bytes")
    return np.array([ids.get(f"<0x{byte:02X}>", ABSENT) if falls_back else ABSENT for byte in range(256)], np.uint32)


def _unknown(model: Document) -> int:
    if model["unk_token"] not in model["vocab"]:
        raise Unsupported("its vocabulary lacks its unknown token")
    return model["vocab"][model["unk_token"]]


def word_level(model: Document, cutting: Cutting) -> Vocabulary:
    return _vocabulary(tables.WORD_LEVEL, model["vocab"], cutting, _unknown(model))


def word_piece(model: Document, cutting: Cutting) -> Vocabulary:
    from shardmill.tokenizer.kernels.trie import find_node

    longest = min(model["max_input_chars_per_word"], 1 << 32)
    vocabulary = _vocabulary(tables.WORD_PIECE, model["vocab"], cutting, _unknown(model), longest_word=longest)
    prefix = bytearray(_as_text(model["continuing_subword_prefix"], cutting).encode())
    return vocabulary._replace(inner_root=int(find_node(vocabulary.trie, np.frombuffer(prefix, np.uint8))))


def unigram(model: Document, cutting: Cutting) -> Vocabulary:
    if model["unk_id"] is None:
        raise Unsupported("it has no unknown token")
    ids = {token: number for number, (token, _) in enumerate(model["vocab"])}
    scores = np.array([score for _, score in model["vocab"]], np.float64)
    return _vocabulary(
        tables.UNIGRAM,
        ids,
        cutting,
        model["unk_id"],
        scores=scores,
        unknown_score=float(scores.min()) - UNKNOWN_PENALTY,
        byte_ids=_byte_ids(ids, cutting, model["byte_fallback"]),
    )


def character_bpe(model: Document, merges: Sequence[Merge], cutting: Cutting) -> tuple[Cutting, Merges, Vocabulary]:
    """A text that nothing splits is cut where the merges prove that no token crosses."""
    ids, whole_first = model["vocab"], bool(model.get("ignore_merges"))
    byte_ids, unknown = _byte_ids(ids, cutting, bool(model.get("byte_fallback"))), model.get("unk_token")
    vocabulary = _vocabulary(
        tables.BPE,
        ids if whole_first else {token: number for token, number in ids.items() if len(token) == 1},
        cutting,
        -1 if unknown is None else _unknown(model),
        byte_ids=byte_ids,
        fuses=bool(model.get("fuse_unk")),
        whole_first=whole_first,
    )
    spells_all = ABSENT not in byte_ids[UTF8_BYTES]
    parts = {part for merge in merges for part in merge[:2]}
    # A dropped character would let its neighbours meet, and a token that stands for others hides what they are.
    provable = (
        (spells_all or unknown is not None) and unknown not in parts and not any(map(BYTE_TOKEN.fullmatch, parts))
    )
    if provable and not (cutting.machines or whole_first):
        bridges = {(_as_text(left[-1:], cutting), _as_text(right[:1], cutting)) for left, right, _ in merges}
        certain = [one for one in " " + CLAUSE_MARKS if spells_all or cutting.word(one) in ids]
        cutting = cutting._replace(machines=[proven_cuts(bridges, certain)])
    pairs = {(ids[left], ids[right]): (rank, ids[left + right]) for left, right, rank in merges}
    return cutting, pair_tables(pairs), vocabulary
