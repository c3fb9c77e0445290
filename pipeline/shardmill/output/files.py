"""A file of the output as the manifest lists it, and how to tell whether it is still so."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from shardmill.storage import Entry, Location

HASHED_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class File:
    path: str  # below the output folder
    size: int
    sha256: str

    @classmethod
    def holding(cls, path: str, data: bytes) -> Self:
        return cls(path, len(data), hashlib.sha256(data).hexdigest())

    @classmethod
    def write(cls, folder: Location, path: str, chunks: Iterable[Any], uncached: bool = False) -> Self:
        digest, size = hashlib.sha256(), 0
        with (folder / path).create(uncached=uncached) as sink:
            for chunk in chunks:
                digest.update(chunk)
                sink.write(chunk)
                size += memoryview(chunk).nbytes
        return cls(path, size, digest.hexdigest())

    def size_problem(self, entry: Entry | None) -> str | None:
        if entry is None:
            return "it is missing"
        return None if entry.size == self.size else f"it has {entry.size:,} bytes, not {self.size:,}"

    def problem(self, folder: Location) -> str | None:
        """Reads the whole file."""
        location = folder / self.path
        if problem := self.size_problem(location.stat()):
            return problem
        digest = hashlib.sha256()
        with location.lending() as borrow:
            for start in range(0, self.size, HASHED_BYTES):
                digest.update(borrow(start, start + HASHED_BYTES))
        return None if digest.hexdigest() == self.sha256 else "its content does not have the manifest's hash"
