"""Typed records to and from JSON values."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, TypeVar, cast

T = TypeVar("T")


def to_json(value: Any) -> Any:
    """A field that has its default is left out. So a field can be added without changing what older jobs store."""
    if isinstance(value, str | int | float | None):
        return value
    if dataclasses.is_dataclass(value):
        fields = [field for field in dataclasses.fields(value) if getattr(value, field.name) != _default(field)]
        return {field.name: to_json(getattr(value, field.name)) for field in fields}
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value]


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


@functools.cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter  # here, since workers make records but read none

    return TypeAdapter(kind)


def from_json(kind: type[T], value: Any) -> T:
    """Ignores keys that `kind` does not have. Raises ValueError if the value has another shape."""
    return _adapter(cast(Any, kind)).validate_python(value)
