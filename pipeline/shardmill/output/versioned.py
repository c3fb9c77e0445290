"""shardmill's JSON files. Each names its format's version and the release that wrote it."""

import json
from typing import TypeVar

from shardmill import __version__
from shardmill.errors import ShardmillError
from shardmill.records import fields_of, from_json, to_json
from shardmill.storage import Location

T = TypeVar("T")
LONG_LIST = 100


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
    """The items of a long list, such as a manifest's shards, stand on a line each."""
    with location.create(durable=True) as sink:
        sink.write(f'{{\n "format_version": {version},\n "shardmill": {json.dumps(__version__)}'.encode())
        for name, value in fields_of(record).items():
            if name in ("format_version", "shardmill"):
                continue
            sink.write(f",\n {json.dumps(name)}: ".encode())
            if isinstance(value, list) and len(value) > LONG_LIST:
                for at, item in enumerate(value):
                    sink.write(f"{',' if at else '['}\n  {json.dumps(to_json(item))}".encode())
                sink.write(b"\n ]")
            else:
                sink.write(json.dumps(to_json(value), indent=1).replace("\n", "\n ").encode())
        sink.write(b"\n}\n")
