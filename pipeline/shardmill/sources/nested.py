"""Undoes what Arrow does to nested values, so that they equal those parsed from JSON."""

import json
from collections.abc import Callable
from typing import Any

import pyarrow as pa

Restore = Callable[[Any], Any]
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def restored(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)


def _content(stored: str) -> Any:
    """Of a message. `datasets` does not quote a text that is valid JSON itself, such as a number or a tool's result."""
    value = json.loads(stored)
    has_parts = isinstance(value, list) and value and all(isinstance(one, dict) and "type" in one for one in value)
    return value if has_parts or value is None or isinstance(value, str) else stored


def restorer(array: Any) -> Restore | None:
    """For each value that `to_pylist` gives, or None if they need nothing. It raises ValueError for invalid JSON."""
    if getattr(array.type, "extension_name", None) == "arrow.json":  # `datasets` stores mixed types so
        return json.loads
    if pa.types.is_map(array.type):
        item = restorer(array.items)
        return lambda pairs: {key: restored(item, value) for key, value in pairs}
    if isinstance(array.type, LISTS):
        item = restorer(array.flatten())
        return None if item is None else lambda values: [restored(item, value) for value in values]
    if pa.types.is_struct(array.type):  # every object has the keys of all the others, with nulls
        children = array.flatten()
        fields = dict(zip(array.type.names, map(restorer, children), strict=True))
        if "role" in fields and fields.get("content") is json.loads:
            fields["content"] = _content
        if any(fields.values()) or any(child.null_count for child in children):
            return lambda one: {key: restored(fields[key], value) for key, value in one.items() if value is not None}
    return None
