"""What a loader needs of a manifest, in a form that opens quickly however many shards there are."""

import json
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DamagedFile
from shardmill.output.manifest import Manifest, Shard
from shardmill.records import from_json, to_json
from shardmill.storage import Location
from shardmill.storage.checked import read_arrays, write_arrays

FORMAT_VERSION = 1
LEAST_SHARDS = 1000  # with fewer, the manifest itself is quick
BLOCK_SHARDS = 32
OPENING_BYTES = 1024  # of the manifest, which has the run's timings there


class Columns(NamedTuple):
    """With an entry for each shard."""

    tokens: NDArray[np.int64]
    by_source: NDArray[np.int32]  # a row of its tokens
    is_train: NDArray[np.bool_]
    has_mask: NDArray[np.bool_]
    phases: NDArray[np.int32]  # a place among the manifest's, or -1
    hashes: NDArray[np.uint8]  # a row for its tokens' file

    @classmethod
    def of(cls, manifest: Manifest) -> "Columns":
        shards, phases = manifest.shards, {phase.name: at for at, phase in enumerate(manifest.phases)}
        amounts = [
            one.sources[name].tokens if name in one.sources else 0 for one in shards for name in manifest.sources
        ]
        hashes = (one.first_sha256 or one.tokens_file.sha256 for one in shards)
        return cls(
            np.array([one.tokens for one in shards], np.int64),
            np.array(amounts, np.int32).reshape(len(shards), len(manifest.sources)),
            np.array([one.split == "train" for one in shards], bool),
            np.array([bool(one.mask) for one in shards], bool),
            np.array([phases.get(one.phase or "", -1) for one in shards], np.int32),
            np.frombuffer(bytes.fromhex("".join(hashes)), np.uint8).reshape(-1, 32),
        )


class _PackedShards(Sequence[Shard]):
    def __init__(self, data: NDArray[np.uint8], starts: NDArray[np.int64], count: int) -> None:
        self._data, self._starts, self._count = data, starts, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        block, place = divmod(range(self._count)[number], BLOCK_SHARDS)
        return from_json(
            Shard, json.loads(zlib.decompress(self._data[self._starts[block] : self._starts[block + 1]].data))[place]
        )


def _stamp(manifest_file: Location) -> list[Any]:
    entry = manifest_file.stat()
    return [entry and entry.size, entry and manifest_file.read(0, OPENING_BYTES).hex()]


def write_brief(location: Location, manifest: Manifest, manifest_file: Location) -> None:
    shards, head = manifest.shards, replace(manifest, shards=[], inputs={}, curation=None)
    blocks = [
        zlib.compress(json.dumps(to_json(shards[first : first + BLOCK_SHARDS])).encode())
        for first in range(0, len(shards), BLOCK_SHARDS)
    ]
    packed = {"data": np.frombuffer(b"".join(blocks), np.uint8), "starts": np.cumsum([0, *map(len, blocks)])}
    notes = {"format_version": FORMAT_VERSION, "stamp": _stamp(manifest_file), "manifest": to_json(head)}
    write_arrays(location, notes, Columns.of(manifest)._asdict() | packed, durable=True)


def read_brief(location: Location, manifest_file: Location) -> tuple[Manifest, Columns] | None:
    """The manifest lacks `inputs` and `curation`. None if the brief is absent, damaged, or of another manifest."""
    try:
        notes, arrays = read_arrays(location)
    except DamagedFile:
        return None
    if notes["format_version"] != FORMAT_VERSION or notes["stamp"] != _stamp(manifest_file):
        return None
    shards: Any = _PackedShards(arrays.pop("data"), arrays.pop("starts"), len(arrays["tokens"]))
    return replace(from_json(Manifest, notes["manifest"]), shards=shards), Columns(**arrays)
