"""Every setting, with its default and its limits. docs/config.md says what each one does."""

import codecs
import datetime
import json
import os
import re
import typing
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    JsonValue,
    ValidationInfo,
    field_serializer,
    field_validator,
    model_validator,
)

from shardmill.config.base import Inert, Path, Paths, Positive, Section, Share, Size, Stored, Text, listed
from shardmill.config.filters import CALLABLE, Dedup, Filters
from shardmill.errors import choices

MAX_SHARD_TOKENS = 2**31 - 1  # the llmc header and Megatron's index count in int32
BLANK_LINE = "blank_line"
MAX_ROW_TOKENS = 1 << 22
MAX_PHASES = 1000
MAX_EXPRESSION = 1_000_000
MAX_VOCABULARY = 2_000_000
MAX_PIECE_BYTES = 2_000_000_000  # the merge loop numbers twice as many pairs in uint32


def _tokens(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"[>\]][, ]+[<\[]", value):
        raise ValueError("give several tokens as a list, like ['<|bos|>', '<|eos|>']")
    return listed(value)


def _typed(value: Any) -> Any:
    """A config's values are all text, and a template takes the text `false` for true."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    is_literal = isinstance(value, str) and re.fullmatch(r"(?i)true|false|-?(0|[1-9]\d{0,17})", value)
    return json.loads(value.lower()) if is_literal else value


def _tab(value: Any) -> Any:
    return "\t" if value in ("\\t", "tab") else value


def _separator(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    line = re.sub(r"^(\s|\\[rn])+|(\s|\\[rn])+$", "", value)
    if "\n" in line:
        raise ValueError(f"give the one line that stands between documents, or {BLANK_LINE}")
    return BLANK_LINE if re.fullmatch(r"((blank|empty)([ _-]lines?)?)?", line) else line


class Sample(Section):
    documents: Size | None = None
    bytes: Size | None = None

    @model_validator(mode="after")
    def _one(self) -> Self:
        if (self.documents is None) == (self.bytes is None):
            raise ValueError("give either `documents` or `bytes`")
        return self


class Source(Stored):
    name: Text
    path: Annotated[Paths | None, Inert] = None
    hub: Text | None = None
    dataset: Any = None
    config: Text | None = None
    split: Text = "train"
    revision: Text | None = None
    column: Text = "text"
    id_column: Text | None = None
    format: Literal["auto", "parquet", "jsonl", "json", "csv", "tsv", "arrow", "text"] = "auto"
    document_per: Literal["line", "file"] = "line"
    delimiter: Annotated[str, Field(min_length=1, max_length=1), BeforeValidator(_tab)] | None = None
    quoted: bool = True
    escape: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    column_names: Annotated[list[str], Field(min_length=1), BeforeValidator(listed)] | None = None
    skip_rows: Size = 0
    field: Text | None = None
    document_separator: Annotated[str, BeforeValidator(_separator)] | None = None
    encoding: Text = "utf-8"
    on_invalid_text: Literal["fail", "replace", "drop"] = "fail"
    on_bad_rows: Literal["fail", "skip"] = "fail"
    max_bad_share: Annotated[Share, Field(le=1), Inert] = 0.05
    where: Annotated[str, Field(min_length=1, max_length=MAX_EXPRESSION)] | None = None
    template: Annotated[str, Field(min_length=1, max_length=MAX_EXPRESSION)] | None = None
    messages: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None
    tools: Text | None = None
    as_chat: bool | None = None
    chat_template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(_typed)] = {}
    parse_special_tokens: bool = False
    filters: Filters = []
    weight: Share | None = None
    max_epochs: Annotated[float, Field(ge=1, le=10_000)] = 1
    max_documents: Size | None = None
    sample: Sample | None = None

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is no text encoding. Give one like utf-8, shift_jis or cp1252") from None
        return codecs.lookup(name).name.removesuffix("-sig")

    @property
    def text_column(self) -> str | None:
        """None if the text is made from several."""
        return None if self.template or self.is_chat else self.column

    @property
    def is_chat(self) -> bool:
        return bool(self.messages or self.prompt)

    @property
    def has_callable(self) -> bool:
        """For a stored config: whether it only names a function that was given from Python."""
        return any(one.python and str(one.python.function).startswith(CALLABLE) for one in self.filters)

    @property
    def separating_line(self) -> str | None:
        return "" if self.document_separator == BLANK_LINE else self.document_separator

    @field_serializer("dataset")
    def _dataset_kind(self, dataset: Any) -> str | None:
        return None if dataset is None else type(dataset).__module__.partition(".")[0]

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if sum(origin is not None for origin in (self.path, self.hub, self.dataset)) != 1:
            raise ValueError("give either `path` or `hub`, or from Python a `dataset`")
        if self.dataset is not None and not hasattr(self.dataset, "iter_batches") and not hasattr(self.dataset, "iter"):
            raise ValueError("`dataset` takes a datasets.Dataset or a ray.data.Dataset. For a Hub name, use `hub`")
        if not self.hub:
            self._refuse(("revision",), "applies only to a `hub` source")
        if self.dataset is not None:
            self._refuse(("config",), "applies only to a Hub dataset")
        if self.escape and self.escape in (self.delimiter, "\n", "\r"):
            raise ValueError("`escape` cannot be the delimiter or a line's end. It is usually a backslash")
        return self

    @model_validator(mode="after")
    def _one_text(self) -> Self:
        if bool(self.prompt) != bool(self.completion):
            raise ValueError("give `prompt` and `completion` together")
        ways = [key for key in ("template", "messages", "prompt") if getattr(self, key)]
        if ways:
            self._refuse(("column", *ways[1:]), f"has no say beside `{ways[0]}`")
        if not self.prompt:
            self._refuse(("as_chat",), "needs `prompt` and `completion`")
        if not self.is_chat:
            self._refuse(("tools", "chat_template_kwargs"), "needs `messages`, or `prompt` and `completion`")
        elif any(one.c4 for one in self.filters):
            raise ValueError("the filter c4 drops lines, and cannot be used on conversations. Remove it")
        else:
            self._refuse(("parse_special_tokens",), "is for text that was rendered beforehand")
        return self


class Evaluation(Source):
    overlap: Annotated[Share, Field(gt=0, le=1)] = 0.5

    @model_validator(mode="after")
    def _no_mixture(self) -> Self:
        self._refuse(("weight", "max_epochs", "sample"), "means nothing for an evaluation set")
        return self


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


class Output(Stored):
    path: Annotated[Path, Inert]
    trainer: (
        Literal[
            "olmo-core", "llm.c", "llm.c-llama3", "modded-nanogpt", "nanogpt", "megatron", "nanotron", "transformers"
        ]
        | None
    ) = None
    shard_tokens: Annotated[Positive, Field(le=MAX_SHARD_TOKENS)] | None = None  # written `auto`
    format: Literal["llmc", "raw", "npy", "megatron", "datatrove", "olmo", "parquet"] = "llmc"
    dtype: Literal["uint32", "uint16"] = "uint32"
    begin_token: Text | None = "auto"
    end_token: Text | None = None
    validation_shards: Size = 1
    shuffle: bool = True
    total_tokens: Positive | None = None
    drop_last: bool = False
    pack: Annotated[Positive, Field(ge=2, le=MAX_ROW_TOKENS)] | None = None
    long_conversations: Literal["skip", "cut"] = "skip"

    @property
    def least_shard_tokens(self) -> int:
        return 12_000_000 if self.trainer == "modded-nanogpt" else 1  # which validates on one shard

    @model_validator(mode="after")
    def _rows_fit(self) -> Self:
        if not (self.pack or self.format == "parquet" or self.trainer == "transformers"):
            self._refuse(("long_conversations",), "needs `pack`")
        if (self.pack or 0) > (self.shard_tokens or MAX_SHARD_TOKENS):
            raise ValueError("a shard holds whole rows, so `shard_tokens` must be at least `pack`")
        return self

    @field_validator("shard_tokens", mode="before")
    @classmethod
    def _auto(cls, value: Any) -> Any:
        return None if value == "auto" else value

    @field_validator("begin_token", "end_token")
    @classmethod
    def _no_switch(cls, token: str | None) -> str | None:
        if token and token.lower() in ("none", "no", "off", "false", "yes", "on", "true"):  # each is a token somewhere
            raise ValueError(f"{token!r} would be taken for a token's text. Write null for no token, or auto")
        return token

    @field_serializer("shard_tokens")
    def _as_written(self, value: int | None) -> int | str:
        return value or "auto"


class Holdout(Section):
    share: Annotated[Share, Field(gt=0, lt=1)] = 0.005
    max_tokens: Positive | None = None


class Phase(Section):
    name: Text
    tokens: Positive | None = None
    weights: dict[str, Share] | None = None

    @field_validator("weights")
    @classmethod
    def _some_share(cls, weights: dict[str, float] | None) -> dict[str, float] | None:
        if weights is not None and not any(weights.values()):
            raise ValueError("every weight is 0. Give at least one source a share")
        return weights


class Execution(Section):
    engine: Literal["auto", "ray", "inline"] = "auto"
    workers: Annotated[Positive, Field(le=100_000)] | None = None
    work_dir: Path | None = None


class Config(Section):
    """A whole job. Build one with `shardmill.load_config`, or from keyword arguments shaped like the YAML."""

    name: str = "data"
    seed: Annotated[int, Field(ge=0)] = 0
    sources: Annotated[list[Source], Field(min_length=1)]
    dedup: Dedup | None = None
    decontaminate: list[Evaluation] = []
    holdout: Holdout | None = None
    phases: Annotated[list[Phase], Field(min_length=1, max_length=MAX_PHASES)] | None = None
    tokenizer: TokenizerConfig = Field(default=None, validate_default=True)
    output: Output
    execution: Annotated[Execution, Inert] = Field(default_factory=Execution)

    def __init__(self, /, **settings: Any) -> None:
        from shardmill.config.messages import explained

        with explained("The config", settings):
            super().__init__(**settings)

    @property
    def has_masks(self) -> bool:
        return bool(self.output.pack) or any(source.is_chat for source in self.sources)

    @field_validator("name")
    @classmethod
    def _file_name(cls, name: str) -> str:
        if not (name.isprintable() and re.fullmatch(r"[^./\\][^/\\]*", name) and len(name.encode()) <= 200):
            raise ValueError("it starts the shards' file names, so give up to 200 bytes with no slash or leading dot")
        return name

    @field_validator("execution", mode="before")
    @classmethod
    def _empty_section(cls, given: Any) -> Any:
        return {} if given is None else given

    @field_validator("dedup", mode="before")
    @classmethod
    def _dedup_shorthand(cls, given: Any) -> Any:
        word = str(given).lower()
        return {"method": word} if word in ("exact", "minhash") else {"true": {}, "false": None}.get(word, given)

    @field_validator("sources", "decontaminate", mode="before")
    @classmethod
    def _named(cls, items: Any, info: ValidationInfo) -> Any:
        stem = "source" if info.field_name == "sources" else "evaluation"
        if not isinstance(items, list):
            return [] if items is None and stem == "evaluation" else items
        return [{"name": f"{stem}{n}", **one} if isinstance(one, dict) else one for n, one in enumerate(items, 1)]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for kind, items in (("evaluation sets", self.decontaminate), ("sources", self.sources)):
            names = [one.name for one in items]
            if len(set(names)) < len(names):
                raise ValueError(f"two {kind} are named {max(names, key=names.count)!r}. Give each its own name")
        weights = [source.weight for source in self.sources]
        if None in weights and any(weight is not None for weight in weights):
            raise ValueError(f"source {names[weights.index(None)]!r} has no weight. Give every source one, or none")
        if all(weight == 0 for weight in weights):
            raise ValueError("every weight is 0. Give at least one source a share")
        if self.holdout and self.output.validation_shards > 1:
            raise ValueError("with `holdout`, the val shards hold what is held out. Remove output.validation_shards")
        return self

    @model_validator(mode="after")
    def _phases_fit(self) -> Self:
        if self.phases and (self.output.total_tokens or self.sources[0].weight is not None):
            raise ValueError(
                "`phases` stand in place of the sources' `weight` and of output.total_tokens. Remove those"
            )
        phases, sources = [phase.name for phase in self.phases or ()], [source.name for source in self.sources]
        if len(set(phases)) < len(phases):
            raise ValueError(f"two phases are named {max(phases, key=phases.count)!r}. Give each its own name")
        for phase in self.phases or ():
            if unknown := [name for name in phase.weights or () if name not in sources]:
                raise ValueError(
                    f"phase {phase.name}: {unknown[0]!r} is no source. {choices(unknown[0], sources)[:-1]}"
                )
        return self


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a key holds, alone or in a list, if it holds one."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)
