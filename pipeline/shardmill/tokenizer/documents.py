"""The parts of a tokenizer.json that shardmill writes."""

from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.tokenizer.pattern.syntax import PATTERNS
from shardmill.tokenizer.spec import Document


def byte_level(use_regex: bool = True) -> Document:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": use_regex}


def split(pattern: str) -> Document:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def chain(*stages: Document) -> Document:
    return {"type": "Sequence", "pretokenizers": list(stages)}


def bpe_model(**fields: Any) -> Document:
    unused = dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    off = dict.fromkeys(("fuse_unk", "byte_fallback", "ignore_merges"), False)
    return {"type": "BPE", **unused, **off, "vocab": {}, "merges": [], **fields}


def new_document(**parts: Any) -> Document:
    absent = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "decoder"))
    return {"version": "1.0", "truncation": None, "padding": None, "added_tokens": [], **absent, **parts}


def byte_level_document(pattern: str, **model: Any) -> Document:
    splitter = byte_level() if pattern == PATTERNS["gpt2"] else chain(split(pattern), byte_level(use_regex=False))
    return new_document(
        pre_tokenizer=splitter, post_processor=byte_level(), decoder=byte_level(), model=bpe_model(**model)
    )


def added_token(content: str, special: bool = True) -> Document:
    """Without its id."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"content": content, **flags, "special": special}


def without_id(token: Document) -> Document:
    return {key: value for key, value in token.items() if key != "id"}


def template(before: Sequence[str], after: Sequence[str]) -> Document:
    """A post-processor that puts tokens around each text. transformers ignores `add_eos_token`, and follows this."""

    def around(name: str, kind: int) -> list[Document]:
        marks = [[{"SpecialToken": {"id": token, "type_id": kind}} for token in side] for side in (before, after)]
        return [*marks[0], {"Sequence": {"id": name, "type_id": kind}}, *marks[1]]

    tokens = {token: {"id": token, "ids": [], "tokens": [token]} for token in (*before, *after)}
    pair = around("A", 0) + around("B", 1)
    return {"type": "TemplateProcessing", "single": around("A", 0), "pair": pair, "special_tokens": tokens}


def renumbered(processor: Document | None, ids: Mapping[str, int]) -> Document | None:
    """The post-processor with the ids of a new vocabulary."""
    if processor is None:
        return None
    changed = {key: [processor[key][0], ids[processor[key][0]]] for key in ("cls", "sep") if key in processor}
    if "processors" in processor:
        return processor | {"processors": [renumbered(member, ids) for member in processor["processors"]]}
    if "special_tokens" in processor:
        marks = processor["special_tokens"].items()
        return processor | {"special_tokens": {k: v | {"ids": [ids[t] for t in v["tokens"]]} for k, v in marks}}
    return processor | changed
