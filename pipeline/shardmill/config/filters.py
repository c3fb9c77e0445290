"""The settings of filters and of deduplication. docs/curation.md says what each one does."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)

from shardmill.config.base import Inert, Path, Paths, Positive, Section, Share, Size, Stored, Text, listed
from shardmill.errors import choices

MAX_FILTERS = 100
CALLABLE = "<callable>:"
Fraction = Annotated[Share, Field(le=1)]
Texts = Annotated[list[Text], Field(min_length=1), BeforeValidator(listed)]
ByLength = dict[Annotated[int, Field(ge=1, le=100)], Share]


class Rules(Section):
    """Only the keys that are given are stored, since the others' values depend on the language."""

    language: Text | None = None

    @model_serializer(mode="wrap")
    def _only_given(self, dump: Any) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key in self.model_fields_set}


class GopherQuality(Rules):
    min_words: Size | None = 50
    max_words: Positive | None = 100_000
    min_mean_word_length: Share | None = 3
    max_mean_word_length: Share | None = 10
    max_symbols_per_word: Share | None = 0.1
    max_bullet_lines: Fraction | None = 0.9
    max_ellipsis_lines: Fraction | None = 0.3
    min_alphabetic_words: Fraction | None = 0.8
    min_stop_words: Size | None = 2
    stop_words: Texts = ["the", "be", "to", "of", "and", "that", "have", "with"]

    @model_validator(mode="after")
    def _attainable(self) -> Self:
        if (self.min_stop_words or 0) > len(set(self.stop_words)):
            raise ValueError("`min_stop_words` is more than there are `stop_words`, so nothing would pass. Lower it")
        return self


class GopherRepetition(Rules):
    max_repeated_paragraphs: Fraction | None = 0.3
    max_repeated_paragraph_characters: Fraction | None = 0.2
    max_repeated_lines: Fraction | None = 0.3
    max_repeated_line_characters: Fraction | None = 0.2
    max_top_ngrams: ByLength | None = {2: 0.2, 3: 0.18, 4: 0.16}
    max_repeated_ngrams: ByLength | None = {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}


class C4(Rules):
    max_word_length: Positive | None = 1000
    remove_citations: bool = True
    require_end_punctuation: bool = True
    min_line_words: Size | None = 3
    lorem_ipsum: bool = True
    javascript: bool = True
    curly_bracket: bool = True
    policy: bool = True
    min_sentences: Size | None = 5


class FineWeb(Rules):
    min_punctuated_lines: Fraction | None = 0.12
    short_line_length: Size = 30
    max_short_lines: Fraction | None = 0.67
    max_repeated_line_characters: Fraction | None = 0.01
    max_newlines_per_word: Share | None = 0.3


class Language(Stored):
    keep: Texts
    min_score: Fraction = 0.65
    model: Annotated[Path | None, Inert] = None


class Classifier(Stored):
    model: Annotated[Path, Inert]
    label: Text
    min_score: Fraction | None = None
    max_score: Fraction | None = None
    score_column: Text | None = Field(None, alias="as")

    @model_serializer(mode="wrap")
    def _as_written(self, dump: Any) -> dict[str, Any]:
        return {"as" if key == "score_column" else key: value for key, value in dump(self).items()}


class Url(Stored):
    block: Annotated[Paths, Inert]
    column: Text = "url"


class MaskPii(Section):
    email: str | None = "email@example.com"
    ip: str | None = "192.0.2.1"


class Python(Section):
    function: Any
    columns: Annotated[list[Text], BeforeValidator(listed)] | None = None
    files: Annotated[list[Path] | None, BeforeValidator(listed), Inert] = None

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        return {"function": given} if isinstance(given, str) or callable(given) else given

    @field_validator("function")
    @classmethod
    def _named_or_callable(cls, function: Any) -> Any:
        if not (callable(function) or (isinstance(function, str) and all(function.rpartition(":")))):
            raise ValueError("give `my_module:function` or `path/to/file.py:function`, or from Python a callable")
        return function

    @field_serializer("function")
    def _name(self, function: Any) -> str:
        if isinstance(function, str):
            return function
        named = function if hasattr(function, "__qualname__") else type(function)
        return CALLABLE + named.__qualname__


class Filter(Section):
    """Just one of these is given."""

    url: Url | None = None
    language: Language | None = None
    classifier: Classifier | None = None
    gopher_quality: GopherQuality | None = None
    gopher_repetition: GopherRepetition | None = None
    c4: C4 | None = None
    fineweb: FineWeb | None = None
    mask_pii: MaskPii | None = None
    python: Python | None = None

    @model_validator(mode="before")
    @classmethod
    def _shorthand(cls, given: Any) -> Any:
        if callable(given):
            return {"python": given}
        given = {given: None} if isinstance(given, str) else given
        if not isinstance(given, dict):
            return given
        if len(given) != 1:
            raise ValueError("give each filter as an item of the list, with its settings indented under its name")
        ((name, settings),) = given.items()
        if name not in cls.model_fields:
            raise ValueError(f"there is no filter {name!r}. {choices(str(name), cls.model_fields)[:-1]}")
        return {name: {} if settings is None else settings}

    @property
    def name(self) -> str:
        return next(iter(self.model_fields_set))

    @model_serializer(mode="wrap")
    def _only_the_one(self, dump: Any) -> dict[str, Any]:
        return {self.name: dump(self)[self.name]}


def _filter_list(given: Any) -> Any:
    return [] if given is None else given if isinstance(given, list | tuple) else [given]


def _urls_first(given: list[Filter]) -> list[Filter]:
    return sorted(given, key=lambda one: not one.url)


Filters = Annotated[
    list[Filter], Field(max_length=MAX_FILTERS), BeforeValidator(_filter_list), AfterValidator(_urls_first)
]


def _switch(given: Any) -> Any:
    return {"true": {}, "false": None}.get(str(given).lower(), given)


class Lines(Section):
    max_documents: Annotated[Positive, Field(le=10**9)] = 6


class Substrings(Section):
    min_bytes: Annotated[Positive, Field(ge=50, le=100_000)] = 500


Switch = BeforeValidator(_switch)  # `true` stands for the defaults


class Dedup(Section):
    method: Literal["minhash", "exact"] = "minhash"
    threshold: Annotated[Share, Field(ge=0.5, le=1)] = 0.8
    scope: Literal["all", "source"] = "all"
    against: Annotated[list[Path], BeforeValidator(listed), Inert] = []

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.method == "exact":
            self._refuse(("threshold",), "needs `method: minhash`")
        return self
