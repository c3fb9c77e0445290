"""What can be told of a finished file from a few of its bytes. A power cut, or a broken copy, leaves zeros."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from shardmill.output.files import File
from shardmill.output.formats import FORMATS
from shardmill.output.manifest import Manifest, Shard
from shardmill.storage import Location

PEEKED_BYTES = (1 << 8, 1 << 16, 1 << 22)


class Check(NamedTuple):
    file: File
    opening: bytes = b""  # that it must have
    is_whole: bool = False  # whether all of it is read

    def fails(self, folder: Location) -> bool:
        """Many zeros at its start are a reason to read it all."""
        location = folder / self.file.path
        if self.opening:
            return location.read(0, len(self.opening)) != self.opening
        is_in_doubt = self.is_whole or not any(location.read(0, size).strip(b"\0") for size in PEEKED_BYTES)
        return is_in_doubt and self.file.problem(folder) is not None

    def __str__(self) -> str:
        return self.file.path


def tokens_check(manifest: Manifest, shard: Shard) -> Check:
    return Check(shard.tokens_file, FORMATS[manifest.format].header(shard.tokens, np.dtype(manifest.dtype).itemsize))


def quick_checks(manifest: Manifest, whole: Collection[str]) -> Iterator[Check]:
    tokens = {shard.tokens_file.path: tokens_check(manifest, shard) for shard in manifest.shards}
    return (tokens.get(file.path) or Check(file, is_whole=file.path in whole) for file in manifest.files())
