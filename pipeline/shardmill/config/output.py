"""The `output` section: where the shards go, and in what form."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_serializer, field_validator, model_validator

from shardmill.config.base import Inert, Path, Positive, Size, Stored, Text

MAX_SHARD_TOKENS = 2**31 - 1  # the llmc header and Megatron's index count in int32
MAX_ROW_TOKENS = 1 << 22
ROW_READERS = frozenset(("parquet", "transformers", "axolotl", "llama-factory"))  # formats and trainers


class Output(Stored):
    path: Annotated[Path, Inert]
    trainer: (
        Literal[
            "olmo-core",
            "llm.c",
            "llm.c-llama3",
            "modded-nanogpt",
            "nanogpt",
            "megatron",
            "nanotron",
            "transformers",
            "axolotl",
            "llama-factory",
        ]
        | None
    ) = None
    shard_tokens: Annotated[Positive, Field(le=MAX_SHARD_TOKENS)] | None = None  # written `auto`
    format: Literal["llmc", "raw", "npy", "megatron", "datatrove", "olmo", "parquet", "axolotl", "llama-factory"] = (
        "llmc"
    )
    dtype: Literal["uint32", "uint16"] = "uint32"
    begin_token: Text | None = "auto"
    end_token: Text | None = None
    validation_shards: Size = 1
    shuffle: bool = True
    total_tokens: Positive | None = None
    drop_last: bool = False
    pack: Annotated[Positive, Field(ge=2, le=MAX_ROW_TOKENS)] | None = None
    long_conversations: Literal["skip", "skip_few", "cut"] = "skip"
    train_on_prompts: bool = False

    @property
    def needs_rows(self) -> bool:
        """Whether documents are packed even without `pack`."""
        return not ROW_READERS.isdisjoint((self.format, self.trainer))

    @model_validator(mode="after")
    def _rows_fit(self) -> Self:
        if not (self.pack or self.needs_rows):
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
