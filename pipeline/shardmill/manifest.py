"""The manifest: written last, it says what a finished output holds. docs/shards.md describes its keys."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.storage import Entry, Location

NAME = "manifest.json"
FORMAT_VERSION = 1
TOKENIZER = "tokenizer"
REPORT = "report.html"
DAMAGED = "_damaged.json"  # left by a failed `verify` for the next run: the files to make again
HASHED_BYTES = 8 << 20

Manifest = dict[str, Any]


def read_versioned(location: Location, newest: int = FORMAT_VERSION) -> dict[str, Any] | None:
    """One of shardmill's JSON files, or None if it is absent, damaged or something else."""
    try:
        value = json.loads(location.read_if_present() or b"")
    except (ValueError, RecursionError):
        return None
    if not isinstance(value, dict) or "shardmill" not in value or not isinstance(value.get("format_version"), int):
        return None
    if value["format_version"] > newest:
        raise ShardmillError(f"{location} was written by shardmill {value['shardmill']} in a newer format. Upgrade.")
    return value


def write_versioned(location: Location, value: Mapping[str, Any]) -> dict[str, Any]:
    from shardmill import __version__

    text = json.dumps({"format_version": FORMAT_VERSION, "shardmill": __version__, **value}, indent=1)
    location.write(text.encode() + b"\n", durable=True)
    return json.loads(text)


def find_manifest(folder: Location) -> Manifest | None:
    manifest = read_versioned(folder / NAME)
    whole = manifest is not None and manifest.keys() >= {"config", "inputs", "tokenizer", "sources", "shards", "dtype"}
    return manifest if whole else None


def read_manifest(folder: Location) -> Manifest:
    if manifest := find_manifest(folder):
        return manifest
    if (folder / NAME).stat():
        raise ShardmillError(f"{folder / NAME} is damaged, or is not shardmill's. Run the job again to write it anew.")
    raise ShardmillError(
        f"{folder} has no {NAME}, so it holds no finished job. Check the path, or run the job to its end."
    )


def listed_files(manifest: Manifest) -> Iterator[dict[str, Any]]:
    yield from manifest["tokenizer"]["files"]
    for shard in manifest["shards"]:
        yield from shard["files"]


def described(path: str, data: bytes) -> dict[str, Any]:
    return {"path": path, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def size_problem(entry: Entry | None, file: Mapping[str, Any]) -> str | None:
    if entry is None:
        return "it is missing"
    return None if entry.size == file["size"] else f"it has {entry.size:,} bytes, not {file['size']:,}"


def file_problem(folder: Location, file: Mapping[str, Any]) -> str | None:
    """How a file differs from its entry, if it does."""
    location = folder / file["path"]
    if problem := size_problem(location.stat(), file):
        return problem
    digest = hashlib.sha256()
    for start in range(0, file["size"], HASHED_BYTES):
        digest.update(location.read(start, start + HASHED_BYTES))
    return None if digest.hexdigest() == file["sha256"] else "its content does not have the manifest's hash"
