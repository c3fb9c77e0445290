"""What a run has begun to write, and what of that it has finished. Only files that a record names are ever deleted.

A run that replaces or mends an output writes into a folder of its own, and moves the files once they are all there.
"""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardmill.hashing import fingerprint
from shardmill.output.folder import JOURNAL, STAGED, OutputFolder, in_the_way
from shardmill.output.manifest import Shard
from shardmill.records import from_json, to_json
from shardmill.storage import Location, delete_all

ENTRY = re.compile(r"[0-9a-f]{32}\.json")


@dataclass(frozen=True)
class Entry:
    paths: list[str]  # below the output folder
    shards: list[Shard] = field(default_factory=list)  # once they are whole
    versions: dict[str, str] = field(default_factory=dict)  # of their files, as a listing shows them


def read_entry(location: Location) -> Entry:
    try:
        return from_json(Entry, json.loads(location.read()))
    except ValueError:
        return Entry([])


class Move(NamedTuple):
    source: Location
    target: Location

    def run(self) -> None:
        self.source.move(self.target)

    def __str__(self) -> str:
        return self.target.url


@dataclass(frozen=True)
class Journal:
    out: OutputFolder
    is_staged: bool = False

    @property
    def target(self) -> Location:
        """Where the files go."""
        return self.out / STAGED if self.is_staged else self.out.location

    def _write(self, key: str, paths: Iterable[str], shards: Sequence[Shard], versions: dict[str, str]) -> None:
        entry = Entry([(f"{STAGED}/" if self.is_staged else "") + path for path in paths], list(shards), versions)
        (self.out / JOURNAL / f"{key}.json").write(json.dumps(to_json(entry)).encode(), durable=True)

    def announce(self, paths: Collection[str], key: str | None = None) -> None:
        """Before they are written."""
        if paths:
            self._write(key or fingerprint(sorted(paths), self.is_staged), paths, [], {})

    def confirm(self, key: str, shards: Sequence[Shard]) -> None:
        found = {file.path: (self.target / file.path).stat() for shard in shards for file in shard.files}
        self._write(key, found, shards, {path: entry.version for path, entry in found.items() if entry})

    def entries(self) -> list[Location]:
        return [one.location for one in (self.out / JOURNAL).walk(1) if ENTRY.fullmatch(one.location.name)]

    def moves(self, paths: Collection[str], owned: Collection[str]) -> list[Move]:
        """That put staged files in their places, where no stranger's may be."""
        if strangers := self.out.present(path for path in paths if path not in owned):
            raise in_the_way(self.out / min(strangers))
        Journal(self.out).announce(paths)
        return [Move(self.target / path, self.out / path) for path in paths]

    def delete(self, paths: Collection[str]) -> None:
        delete_all(self.out / path for path in self.out.present(paths))
        for folder in sorted({path[:at] for path in paths for at, one in enumerate(path) if one == "/"}, reverse=True):
            (self.out / folder).tidy(lambda name: folder.startswith(STAGED))  # noqa: B023
            (self.out / folder).prune()

    def clear(self) -> None:
        """Last, when nothing that it names is left over."""
        delete_all(self.entries())
        (self.out / JOURNAL).tidy(lambda name: False)
        (self.out / JOURNAL).prune()
