"""Typed records to and from JSON values."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")


def fields_of(record: Any) -> dict[str, Any]:
    """A field that has its default is left out. So a field can be added without changing what older jobs store."""
    return {name: value for name, default in _defaults(record.__class__) if (value := getattr(record, name)) != default}


def to_json(value: Any) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if dataclasses.is_dataclass(value):
        return {name: to_json(item) for name, item in fields_of(value).items()}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value]


@functools.cache
def _defaults(kind: Any) -> list[tuple[str, Any]]:
    return [
        (field.name, field.default if field.default_factory is dataclasses.MISSING else field.default_factory())
        for field in dataclasses.fields(kind)
    ]


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter  # here, since workers make records but read none

    return TypeAdapter(kind)


def from_json(kind: type[T], value: Any) -> T:
    """Ignores keys that `kind` does not have. Raises ValueError if the value has another shape."""
    return _adapter(cast(Any, kind)).validate_python(value)
