"""A whole config, and the rules that span its sections. docs/config.md says what each setting does."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from shardmill.config.base import Inert, Path, Paths, Positive, Section, Share, Stored, Text
from shardmill.config.filters import Dedup
from shardmill.config.output import Output
from shardmill.config.source import Evaluation, Source
from shardmill.config.tokenizer import TokenizerConfig
from shardmill.errors import choices

MAX_PHASES = 1000


class Holdout(Section):
    share: Annotated[Share, Field(gt=0, lt=1)] = 0.005
    max_tokens: Positive | None = None
    by: Text | None = None


class Exclude(Stored):
    ids: Annotated[Paths, Inert]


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
    engine: Literal["auto", "ray", "inline", "processes"] = "auto"
    workers: Annotated[Positive, Field(le=100_000)] | None = None
    work_dir: Path | None = None


class Config(Section):
    """A whole job. Build one with `shardmill.load_config`, or from keyword arguments shaped like the YAML."""

    name: str = "data"
    seed: Annotated[int, Field(ge=0)] = 0
    sources: Annotated[list[Source], Field(min_length=1)]
    dedup: Dedup | None = None
    decontaminate: list[Evaluation] = []
    exclude: Exclude | None = None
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
    def has_chat(self) -> bool:
        return any(source.is_chat for source in self.sources)

    @property
    def has_masks(self) -> bool:
        return bool(self.output.pack) or self.has_chat

    @property
    def stored_sources(self) -> list[dict[str, Any]]:
        return self.model_dump(mode="json", include={"sources"})["sources"]

    def find_group(self, name: str) -> tuple[int, str] | None:
        """For `source/group` or `source`: the source's number, and the group or an empty text."""
        for at, source in sorted(enumerate(self.sources), key=lambda pair: -len(pair[1].name)):
            if name == source.name or (source.group_by and re.match(f"(?s){re.escape(source.name)}/.", name)):
                return at, name[len(source.name) + 1 :]
        return None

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
        if self.exclude and not any(source.id_column for source in self.sources):
            raise ValueError("`exclude` lists ids, and no source has an `id_column`. Give one")
        weights = [source.weight for source in self.sources]
        if None in weights and any(weight is not None for weight in weights):
            raise ValueError(f"source {names[weights.index(None)]!r} has no weight. Give every source one, or none")
        if all(weight == 0 for weight in weights):
            raise ValueError("every weight is 0. Give at least one source a share")
        if self.holdout and self.output.validation_shards > 1:
            raise ValueError("with `holdout`, the val shards hold what is held out. Remove output.validation_shards")
        if self.output.validation_shards > 1 and any(source.repeat for source in self.sources):
            raise ValueError("with `repeat`, set the size of validation by `holdout`. Remove output.validation_shards")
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
            if unknown := next((name for name in phase.weights or () if not self.find_group(name)), None):
                if (source := unknown.partition("/")[0]) in sources:
                    raise ValueError(
                        f"phase {phase.name}: {unknown!r} names a group. Give source {source} a `group_by`"
                    )
                raise ValueError(f"phase {phase.name}: {unknown!r} is no source. {choices(unknown, sources)[:-1]}")
        return self
