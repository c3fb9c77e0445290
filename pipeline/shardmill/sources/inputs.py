"""A source resolved to its files."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_64_intdigest

from shardmill.sources.files import find_files, format_of
from shardmill.sources.units import UNIT_BYTES, Reading, Unit
from shardmill.storage import Entry, Location, locate
from shardmill.storage.hub import HubLocation

if TYPE_CHECKING:
    from shardmill.config.schema import Source

FILES_PER_GROUP = 256


@dataclass(frozen=True)
class Input:
    source: "Source"
    reading: Reading
    files: list[Entry]
    commit: str | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def wholes(self) -> list[Unit]:
        """One uncut unit for each file, or for each group of files that are one document each."""
        return list(self._groups() if self.source.document_per == "file" else map(self._whole, range(len(self.files))))

    def _whole(self, number: int) -> Unit:
        entry = self.files[number]
        kind = "arrow" if self.source.dataset is not None else format_of(entry.location.name, self.source)
        return Unit(self.reading, kind or "arrow", (entry,), number, entry.size)

    def _groups(self) -> Iterator[Unit]:
        """A group ends where a file's name says so, so that adding a file changes only its own group."""
        first = size = 0
        for stop, entry in enumerate(self.files, 1):
            size += entry.size
            ends = xxh3_64_intdigest(entry.location.name.encode(errors="replace")) % FILES_PER_GROUP == 0
            if ends or size >= UNIT_BYTES or stop - first >= 8 * FILES_PER_GROUP or stop == len(self.files):
                yield Unit(self.reading, "files", tuple(self.files[first:stop]), first, size, rows=stop - first)
                first, size = stop, 0

    def record(self) -> dict[str, Any]:
        """What the manifest says of this input, and what a resumed job compares."""
        stored = self.source.dataset is not None  # its files are named by content, in a folder that may move
        files = [
            {
                "path": file.location.name if stored else file.location.url,
                "size": file.size,
                "version": "" if stored else file.version,
            }
            for file in self.files
        ]
        return {"commit": self.commit, "files": files}


def recorded_file(source: "Source", record: dict[str, Any]) -> Entry:
    """The reverse of an entry in `Input.record`."""
    location = HubLocation(record["path"]) if source.hub else locate(record["path"], source.access)
    return Entry(location, record["size"], record["version"])


def reading_of(source: "Source") -> Reading:
    return Reading(**{field.name: getattr(source, field.name) for field in fields(Reading)})


def resolve(source: "Source", output: Location, work: Location, commit: str | None = None) -> Input:
    reading = reading_of(source)
    if source.hub:
        from shardmill.sources.hub import resolve_hub

        return Input(source, reading, *resolve_hub(source, commit))
    if source.dataset is not None:
        from shardmill.sources import in_memory

        files = in_memory.store_dataset(source.dataset, source.name, reading, work / "inputs", source.max_documents)
        return Input(
            source, replace(reading, column=in_memory.TEXT, id_column=reading.id_column and in_memory.ID), files
        )
    return Input(source, reading, find_files(source, output))
