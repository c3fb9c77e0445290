"""Compares two configs, as stored in JSON, by the keys that decide the output."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from shardmill.config.base import Inert, section_in
from shardmill.config.schema import Config

GIVEN = object()  # stands for a whole section


def _shown(value: Any) -> str:
    return "given" if value is GIVEN else "not given" if value is None else repr(value)


def _deciding(stored: Mapping[str, Any], model: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Dotted keys and their values. A key that the storing release did not have takes its default."""
    for own_name, field in model.model_fields.items():
        name = field.alias or own_name
        if Inert in field.metadata:
            continue
        value = stored[name] if name in stored else to_jsonable_python(field.get_default(call_default_factory=True))
        section = section_in(field.annotation)
        if section and isinstance(value, list):
            names = [item.get("name") or next(iter(item)) for item in value]  # a filter's is its one key
            yield prefix + name, names
            for at, item in enumerate(value):
                yield from _deciding(item, section, f"{prefix}{name}.{item.get('name', at)}.")
        elif section and value is not None:
            yield prefix + name, GIVEN
            yield from _deciding(value, section, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def changed_keys(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, str]:
    """For each dotted key that differs, a clause that says how. A section that only one has is named once."""
    before, after = dict(_deciding(old, Config)), dict(_deciding(new, Config))
    return {
        key: f"{key} was {_shown(value)} and is now {_shown(after[key])}"
        for key, value in before.items()
        if key in after and value != after[key]
    }
