"""Turns pydantic's findings into one message that names the key, its line and the fix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel, ValidationError

from shardmill.config.base import section_in
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError, choices

Place = tuple[str | int, ...]


def _homes(key: str, model: type[BaseModel] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if name == key:
            yield prefix + name
        if name != "decontaminate" and (inner := section_in(field.annotation)):  # whose keys are a source's
            yield from _homes(key, inner, f"{prefix}{name}.")


def _unknown_key(place: Place) -> str:
    model: type[BaseModel] = Config
    for key in place[:-1]:
        if isinstance(key, str):
            model = section_in(model.model_fields[key].annotation) or model
    if homes := list(_homes(str(place[-1]))):
        return f"no such key here. Did you mean {' or '.join(homes)}?"
    keys = [field.alias or name for name, field in model.model_fields.items()]
    return f"no such key. {choices(str(place[-1]), keys)}"


def _problem(finding: Any) -> str:
    kind, given = finding["type"], finding["input"]
    if kind == "extra_forbidden":
        return _unknown_key(finding["loc"])
    if kind == "missing":
        return "this key is required. Add it."
    if kind == "too_short":
        return "this list is empty. Give it at least one item."
    if isinstance(given, str) and given.lower() == "none":
        return f"{given!r} is read as text. For no value, write null."
    if kind == "string_type" and isinstance(given, list):
        return f"it should be text, not the list {repr(given)[:60]}. Put text that starts with a bracket in quotes."
    if kind == "literal_error":
        options = [option.strip("'") for option in finding["ctx"]["expected"].replace(" or ", ", ").split(", ")]
        return f"{given!r} is not allowed. {choices(str(given), options)}"
    if kind == "value_error":
        return f"{finding['ctx']['error']}."
    wanted = "should be a section of `key: value` lines" if kind == "model_type" else finding["msg"].partition(" ")[2]
    return f"it {wanted}, not {repr(given)[:60]}."


def _dotted(place: Place, settings: dict[str, Any]) -> str:
    keys = list(place)
    if len(keys) > 1 and keys[0] in ("sources", "phases", "decontaminate") and isinstance(keys[1], int):
        item = settings[str(keys[0])][keys[1]]
        keys[1] = item.get("name") or keys[1] if isinstance(item, dict) else keys[1]
    return ".".join(map(str, keys))


@contextmanager
def explained(origin: str, settings: dict[str, Any], locate: Callable[[Place], str] = lambda _: "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        # A misspelt key also leaves the right one missing, and is the better thing to hear about.
        finding = min(error.errors(), key=lambda finding: finding["type"] != "extra_forbidden")
        parts = (origin + locate(finding["loc"]), _dotted(finding["loc"], settings), _problem(finding))
        raise ShardmillError(": ".join(filter(None, parts))) from None
