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
        with (folder / path).create(durable=True, uncached=uncached) as sink:
            for chunk in chunks:
                digest.update(chunk)
                sink.write(chunk)
                size += memoryview(chunk).nbytes
        return cls(path, size, digest.hexdigest())

    @classmethod
    def of(cls, folder: Location, path: str) -> Self:
        """Reads the whole file."""
        digest, size = hashlib.sha256(), 0
        with (folder / path).lending() as borrow:
            while True:
                digest.update(data := borrow(size, size + HASHED_BYTES))
                size += len(data)
                if len(data) < HASHED_BYTES:
                    return cls(path, size, digest.hexdigest())

    def size_problem(self, entry: Entry | None) -> str | None:
        if entry is None:
            return "it is missing"
        return None if entry.size == self.size else f"it has {entry.size:,} bytes, not {self.size:,}"

    def problem(self, folder: Location) -> str | None:
        """Reads the whole file."""
        if problem := self.size_problem((folder / self.path).stat()):
            return problem
        return None if self.of(folder, self.path) == self else "its content does not have the manifest's hash"
