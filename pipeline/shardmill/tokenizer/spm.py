"""SentencePiece's tokenizer.model, and a tokenizer.json for it."""

import base64
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.tokenizer import documents
from shardmill.tokenizer.failures import library_errors
from shardmill.tokenizer.spec import Document

MARKER = "▁"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4  # kinds of piece


def parse_model(data: bytes, where: str) -> Any:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

    with library_errors(f"{where} is not a model that `sentencepiece` can load", "Download it again"):
        SentencePieceProcessor(model_proto=data)
        return sentencepiece_model_pb2.ModelProto.FromString(data)  # type: ignore[attr-defined]


def splits_by_score(proto: Any) -> list[tuple[str, str, int]]:
    """SentencePiece merges any two pieces that spell a third. These are all such pairs, with the rank of its score.

    Within a rank the longest come first, which is how `tokenizers` comes nearest to taking the leftmost.
    """
    scores = {one.piece: one.score for one in proto.pieces if one.type == NORMAL}
    ranks = {score: rank for rank, score in enumerate(sorted(set(scores.values()), reverse=True))}
    splits = [
        (piece[:cut], piece[cut:], ranks[score])
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    return sorted(splits, key=lambda split: (split[2], -len(split[0] + split[1]), -len(split[0])))


def bpe_model_of(proto: Any) -> Document:
    """Without its merges."""
    return documents.bpe_model(
        vocab={one.piece: number for number, one in enumerate(proto.pieces)},
        unk_token=next(one.piece for one in proto.pieces if one.type == UNKNOWN),
        fuse_unk=True,
        byte_fallback=proto.trainer_spec.byte_fallback,
    )


def _model(proto: Any, where: str) -> Document:
    trainer = proto.trainer_spec
    if trainer.model_type == trainer.BPE:
        return bpe_model_of(proto) | {"merges": [[left, right] for left, right, _ in splits_by_score(proto)]}
    if trainer.model_type != trainer.UNIGRAM:
        raise ShardmillError(f"{where} is a SentencePiece model of words or characters. Give a BPE or Unigram one.")
    return {
        "type": "Unigram",
        "vocab": [[one.piece, one.score] for one in proto.pieces],
        "unk_id": [one.type for one in proto.pieces].index(UNKNOWN),
        "byte_fallback": trainer.byte_fallback,
    }


def _replacing(pattern: Document, content: str) -> Document:
    return {"type": "Replace", "pattern": pattern, "content": content}


def document_of(proto: Any, where: str) -> Document:
    rules, normalizers = proto.normalizer_spec, list[Document]()
    if table := rules.precompiled_charsmap:
        normalizers += [{"type": "Precompiled", "precompiled_charsmap": base64.b64encode(table).decode()}]
    if rules.remove_extra_whitespaces:
        normalizers += [_replacing({"Regex": r"\A +| +\z"}, ""), _replacing({"Regex": " {2,}"}, " ")]
    decoders = [_replacing({"String": MARKER}, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if rules.add_dummy_prefix:
        normalizers += [{"type": "Prepend", "prepend": MARKER}]
        decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    return documents.new_document(
        added_tokens=[
            {"id": number, **documents.added_token(one.piece, special=one.type != USER_DEFINED)}
            for number, one in enumerate(proto.pieces)
            if one.type in (UNKNOWN, CONTROL, USER_DEFINED)
        ],
        normalizer={"type": "Sequence", "normalizers": [*normalizers, _replacing({"String": " "}, MARKER)]},
        decoder={"type": "Sequence", "decoders": decoders},
        model=_model(proto, where),
    )
