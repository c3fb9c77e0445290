"""Undoes what Arrow does to nested values, so that they equal those parsed from JSON."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pyarrow as pa

Restore = Callable[[Any], Any]
PART_KIND = re.compile(
    r"(input_|output_)?(text|image|audio|video|file)(_url)?|document|thinking|reasoning|tool_(use|call|result)"
)
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def restored(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def is_json(kind: Any) -> bool:
    """`datasets` gives this type to any field of mixed types."""
    return getattr(kind, "extension_name", None) == "arrow.json"


def holds_json(kind: Any) -> bool:
    return is_json(kind) or any(holds_json(kind.field(at).type) for at in range(kind.num_fields))


def _value(stored: str) -> Any:
    """What is not JSON is taken as text."""
    with suppress(ValueError, RecursionError):
        return json.loads(stored)
    return stored


def json_text(stored: str) -> str | None:
    """Where text is wanted. `datasets` does not quote a text that is valid JSON itself, such as 1.50."""
    return value if isinstance(value := _value(stored), str | None) else stored


def _content(stored: str) -> Any:
    """Of a message: its parts, or its text."""
    value = _value(stored)
    kinds = [isinstance(one, dict) and str(one.get("type")) for one in value] if isinstance(value, list) else []
    return value if kinds and all(kind and PART_KIND.fullmatch(kind) for kind in kinds) else json_text(stored)


def restorer(array: Any) -> Restore | None:
    """For each value that `to_pylist` gives, or None if they need nothing."""
    if is_json(array.type):
        return _value
    if pa.types.is_map(array.type):
        item = restorer(array.items)
        return lambda pairs: {key: restored(item, value) for key, value in pairs}
    if isinstance(array.type, LISTS):
        item = restorer(array.flatten())
        return None if item is None else lambda values: [restored(item, value) for value in values]
    if pa.types.is_struct(array.type):  # every object has the keys of all the others, with nulls
        children = array.flatten()
        fields = dict(zip(array.type.names, map(restorer, children), strict=True))
        for speaker, said in (("role", "content"), ("from", "value")):
            if speaker in fields and fields.get(said) is _value:
                fields[said] = _content
        if any(fields.values()) or any(child.null_count for child in children):
            return lambda one: {key: restored(fields[key], value) for key, value in one.items() if value is not None}
    return None
