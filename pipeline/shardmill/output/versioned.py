"""shardmill's JSON files. Each names its format's version and the release that wrote it."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar

from shardmill import __version__
from shardmill.errors import ShardmillError
from shardmill.records import from_json, to_json
from shardmill.storage import Location

T = TypeVar("T")


def read_versioned(location: Location, kind: type[T], newest: int = 1) -> T | None:
    """None if the file is absent, damaged or another program's."""
    try:
        value = json.loads(location.read_if_present() or b"")
        if not isinstance(value, dict) or "shardmill" not in value or not isinstance(value.get("format_version"), int):
            return None
        if value["format_version"] > newest:
            raise ShardmillError(
                f"{location} was written by shardmill {value['shardmill']} in a newer format. Upgrade."
            )
        return from_json(kind, value)
    except (ValueError, RecursionError):
        return None


def write_versioned(location: Location, record: object, version: int = 1) -> None:
    fields: Mapping[str, Any] = to_json(record)
    text = json.dumps({"format_version": version, "shardmill": __version__, **fields}, indent=1)
    location.write(text.encode() + b"\n", durable=True)
