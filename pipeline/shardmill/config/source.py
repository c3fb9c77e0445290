"""The settings of a source, and of an evaluation set."""

import codecs
import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, field_serializer, field_validator, model_validator

from shardmill.config.base import Inert, Paths, Section, Share, Size, Stored, Text, listed
from shardmill.config.filters import CALLABLE, Filters, Lines, Substrings, Switch

BLANK_LINE = "blank_line"
MAX_EXPRESSION = 1_000_000
MAX_KEPT_COLUMNS = 100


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


def _off(value: Any) -> Any:
    return False if str(value).lower() == "false" else value


def _switch_or_tokens(value: Any) -> Any:
    return [value] if isinstance(value, str) and not value.isalnum() else value


Expression = Annotated[str, Field(min_length=1, max_length=MAX_EXPRESSION)]
ColumnOrOff = Annotated[Text | Literal[False] | None, BeforeValidator(_off)]


class Sample(Section):
    documents: Size | None = None
    bytes: Size | None = None

    @model_validator(mode="after")
    def _one(self) -> Self:
        if (self.documents is None) == (self.bytes is None):
            raise ValueError("give either `documents` or `bytes`")
        return self


class Join(Section):
    by: Text
    order_by: Text | None = None
    header: Annotated[str, Field(max_length=MAX_EXPRESSION)] = ""
    each: Expression | None = None


class Fim(Section):
    rate: Annotated[Share, Field(le=1)] = 0.5
    spm_rate: Annotated[Share, Field(le=1)] = 0.5
    prefix: Text = "<fim_prefix>"
    suffix: Text = "<fim_suffix>"
    middle: Text = "<fim_middle>"

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({self.prefix, self.suffix, self.middle}) < 3:
            raise ValueError("`prefix`, `suffix` and `middle` must be three different tokens")
        return self


class Source(Stored):
    name: Text
    path: Annotated[Paths | None, Inert] = None
    hub: Text | None = None
    dataset: Any = None
    config: Text | None = None
    split: Annotated[Text, Inert] = "train"
    revision: Text | None = None
    column: Text = "text"
    id_column: Text | None = None
    format: Literal["auto", "parquet", "jsonl", "json", "csv", "tsv", "arrow", "text", "warc"] = "auto"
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
    max_removed_share: Annotated[Share, Field(le=1), Inert] = 0.9
    where: Expression | None = None
    template: Expression | None = None
    messages: Text | None = None
    prompt: Text | None = None
    completion: Text | None = None
    tools: ColumnOrOff = None
    system: ColumnOrOff = None
    history: ColumnOrOff = None
    as_chat: bool | None = None
    chat_template_kwargs: Annotated[dict[str, JsonValue], BeforeValidator(_typed)] = {}
    parse_special_tokens: Annotated[bool | list[Text], BeforeValidator(_switch_or_tokens)] = False
    extract: Literal["resiliparse", "trafilatura"] | None = None
    filters: Filters = []
    dedup_lines: Annotated[Lines | None, Switch] = None
    dedup_substrings: Annotated[Substrings | None, Switch] = None
    join: Join | None = None
    fim: Annotated[Fim | None, Switch] = None
    group_by: Expression | None = None
    temperature: Annotated[Share, Field(le=1)] | None = None
    rank_by: Expression | None = None
    repeat: Expression | None = None
    keep_columns: Annotated[list[Text], Field(max_length=MAX_KEPT_COLUMNS), BeforeValidator(listed)] = []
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
    def is_evaluation(self) -> bool:
        return isinstance(self, Evaluation)

    @property
    def is_chat(self) -> bool:
        return bool(self.messages or self.prompt)

    @property
    def score_columns(self) -> list[str]:
        """Those that its classifiers make."""
        return [one.classifier.score_column for one in self.filters if one.classifier and one.classifier.score_column]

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
            self._refuse(("column", "extract", *ways[1:]), f"has no say beside `{ways[0]}`")
        if not self.prompt:
            self._refuse(("as_chat",), "needs `prompt` and `completion`")
        if not self.is_chat:
            keys = ("tools", "system", "history", "chat_template_kwargs")
            self._refuse(keys, "needs `messages`, or `prompt` and `completion`")
        elif any(one.c4 for one in self.filters):
            raise ValueError("the filter c4 drops lines, and cannot be used on conversations. Remove it")
        else:
            self._refuse(("parse_special_tokens",), "is for text that was rendered beforehand")
        return self

    @model_validator(mode="after")
    def _recipe_fits(self) -> Self:
        if not self.group_by:
            self._refuse(("temperature",), "needs `group_by`")
        if not self.repeat:
            self._refuse(("rank_by",), "only gives `repeat` a percentile, and there is no `repeat`")
        if self.is_chat or self.parse_special_tokens:
            self._refuse(
                ("join", "fim", "dedup_lines", "dedup_substrings"),
                "is for plain text, not for conversations or `parse_special_tokens`",
            )
        return self


class Evaluation(Source):
    overlap: Annotated[Share, Field(gt=0, le=1)] = 0.5

    @model_validator(mode="after")
    def _no_mixture(self) -> Self:
        keys = ("weight", "max_epochs", "sample", "join", "fim", "group_by", "repeat", "keep_columns")
        self._refuse((*keys, "dedup_lines", "dedup_substrings"), "means nothing for an evaluation set")
        return self
