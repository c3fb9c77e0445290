"""The `tokenizer` section: one to load, or how to train one."""

import datetime
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from shardmill.config.base import Inert, Path, Positive, Section, Share, Size, Stored, Text, listed

MAX_VOCABULARY = 2_000_000
MAX_PIECE_BYTES = 2_000_000_000  # the merge loop numbers twice as many pairs in uint32


def _tokens(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[>\]][, ]+[<\[]", value):
        raise ValueError("give several tokens as a list, like ['<|bos|>', '<|eos|>']")
    return listed(value)


class Roles(Section):
    bos: Text | None = None
    eos: Text | None = None
    pad: Text | None = None
    unk: Text | None = None


class Train(Section):
    vocab_size: Annotated[Positive, Field(le=MAX_VOCABULARY)] = 32768
    model: Literal["bytes", "characters", "words"] = "bytes"
    like: Path | None = None
    extend: Path | None = None
    pattern: Annotated[str, Field(min_length=1, max_length=100_000)] = "cl100k"
    special_tokens: Annotated[list[Text], BeforeValidator(_tokens)] = ["<|endoftext|>"]
    roles: Roles | None = None
    id_order: Literal["tiktoken", "huggingface"] = "tiktoken"
    min_frequency: Size = 1
    pad_to_multiple_of: Annotated[Positive, Field(le=1 << 18)] | None = None
    add_bos: bool = False
    add_eos: bool = False
    padding_side: Literal["left", "right"] = "right"
    lowercase: bool = False
    alphabet_limit: Positive | None = None
    character_coverage: Annotated[Share, Field(gt=0, le=1)] | None = None
    mark_word_starts: bool = False
    steps: Annotated[list[Literal["python_format", "python_layout", "python_words"]], BeforeValidator(listed)] = []
    layout_tokens: bool = True
    sample_bytes: Positive | None = 4_000_000_000
    max_document_bytes: Positive | None = None
    max_token_bytes: Positive | None = None
    max_piece_bytes: Annotated[Positive, Field(le=MAX_PIECE_BYTES)] = 250_000_000

    @property
    def padded_size(self) -> int:
        return self.vocab_size + -self.vocab_size % (self.pad_to_multiple_of or 1)

    @model_validator(mode="before")
    @classmethod
    def _with_unknown(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("model") in ("characters", "words"):
            return {"special_tokens": ["<|endoftext|>", "<unk>"]} | given
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.special_tokens)) < len(self.special_tokens):
            raise ValueError("`special_tokens` lists a token twice. Remove one")
        if self.extend:
            self._refuse(("like", "id_order"), "cannot go with `extend`")
        if self.like or self.extend:
            pipeline = (
                "model",
                "pattern",
                "special_tokens",
                "roles",
                "add_bos",
                "add_eos",
                "padding_side",
                "lowercase",
            )
            self._refuse(
                (*pipeline, "steps"), f"is taken from the tokenizer under `{'like' if self.like else 'extend'}`"
            )
        if self.model != "characters":
            self._refuse(("alphabet_limit", "character_coverage", "mark_word_starts"), "needs `model: characters`")
        if self.model != "bytes":
            self._refuse(("pattern",), "needs `model: bytes`")
        if self.alphabet_limit and self.character_coverage:
            raise ValueError("give either `alphabet_limit` or `character_coverage`")
        for step, model in (("python_layout", "characters"), ("python_words", "words")):
            if step in self.steps and (self.model != model or self.steps.index(step) < len(self.steps) - 1):
                raise ValueError(f"the step {step} must come last, and needs `model: {model}`")
        if "python_words" in self.steps:
            self._refuse(("lowercase",), "is part of the step python_words")
        return self


class TokenizerConfig(Stored):
    load: Annotated[Path | None, Inert] = None
    train: Train | None = None
    add_special_tokens: Annotated[list[Text], Field(max_length=100_000), BeforeValidator(_tokens)] = []
    chat_template: Annotated[Path | None, Inert] = None
    chat_date: datetime.date = datetime.date(2026, 1, 1)

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike):
            return {"load": given}
        if given is None or (isinstance(given, dict) and given.get("load") is None and given.get("train") is None):
            return {**(given or {}), "train": {}}
        return given

    @model_validator(mode="after")
    def _one(self) -> Self:
        if self.load and self.train:
            raise ValueError("give either `load` or `train`")
        return self
