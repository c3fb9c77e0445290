"""What the sections of a config are made of."""

import os
import re
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from shardmill.config.sizes import parse_size
from shardmill.storage import Access


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def listed(value: Any) -> Any:
    return [value] if isinstance(value, str | os.PathLike) else value


def _share(value: Any) -> Any:
    return float(value[:-1]) / 100 if isinstance(value, str) and re.fullmatch(r"\d*\.?\d+ ?%", value) else value


Size = Annotated[int, BeforeValidator(parse_size)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(parse_size)]
Text = Annotated[str, Field(min_length=1)]
Path = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
Paths = Annotated[list[Path], Field(min_length=1), BeforeValidator(listed)]
Share = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_share)]


class Inert:
    """Marks a key that cannot change a byte of the output, or that is compared by what it leads to."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, defer_build=True)

    def _refuse(self, keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].get_default(call_default_factory=True):
                raise ValueError(f"`{key}` {reason}. Remove it")


class Storage(Section):
    endpoint_url: Text | None = None
    profile: Text | None = None
    anonymous: bool = False
    requester_pays: bool = False

    @field_validator("endpoint_url")
    @classmethod
    def _plain_address(cls, url: str | None) -> str | None:
        if url and (urlsplit(url).scheme not in ("http", "https") or "@" in url or "?" in url):
            raise ValueError("give an address like https://host:9000, and keep credentials in the environment")
        return url


class Stored(Section):
    storage: Annotated[Storage | None, Inert] = None

    @property
    def access(self) -> Access:
        return Access(**self.storage.model_dump()) if self.storage else Access()


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a key holds, alone or in a list, if it holds one."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, get_args(annotation))), None)
