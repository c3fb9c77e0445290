"""A source resolved to its files."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING

from xxhash import xxh3_64_intdigest

from shardmill.hashing import fingerprint
from shardmill.output.manifest import InputFile, InputFiles
from shardmill.output.work import WorkFolder
from shardmill.records import to_json
from shardmill.sources.files import find_files, format_of
from shardmill.sources.formats.whole_files import group
from shardmill.sources.units import UNIT_BYTES, Unit
from shardmill.sources.view import Reading, View
from shardmill.storage import Entry, locate
from shardmill.storage.hub import HubLocation

if TYPE_CHECKING:
    from shardmill.config.schema import Source

FILES_PER_GROUP = 256


@dataclass(frozen=True)
class Input:
    source: "Source"
    view: View
    files: list[Entry]
    commit: str | None = None
    first_seen: InputFiles | None = None  # the same content, as the job found it before it was moved or touched

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def current(self) -> InputFiles:
        if self.source.dataset is not None:  # its files are named by content, in a folder that may move
            return InputFiles(None, [InputFile(file.location.name, file.size, "") for file in self.files])
        return InputFiles(self.commit, [InputFile(file.location.url, file.size, file.version) for file in self.files])

    @property
    def recorded(self) -> InputFiles:
        """What the manifest and the index say of the files."""
        return self.first_seen or self.current

    @property
    def files_key(self) -> str:
        return fingerprint(to_json(self.recorded), self.view.reading.column)

    @property
    def key(self) -> str:
        """Of the source's documents."""
        formats = sorted({whole.format for whole in self.wholes})
        return fingerprint(self.name, self.files_key, self.view.key, formats, self.source.max_documents)

    @cached_property
    def seeds(self) -> list[int]:
        """For each file, from its bare name. So a draw takes the same rows when files move, or others are added."""
        if self.source.document_per == "file":
            return [0] * len(self.files)
        seeds, namesakes = [], Counter[str]()
        for file in self.recorded.files:
            stem = file.path.rpartition("/")[2].partition(".")[0]
            seeds.append(xxh3_64_intdigest(stem.encode(errors="replace"), namesakes[stem]) >> 1)
            namesakes[stem] += 1
        return seeds

    @cached_property
    def wholes(self) -> list[Unit]:
        """One uncut unit for each file, or for each group of files that are one document each."""
        return list(self._groups() if self.source.document_per == "file" else map(self._whole, range(len(self.files))))

    def _whole(self, number: int) -> Unit:
        entry = self.files[number]
        kind = "arrow" if self.source.dataset is not None else format_of(entry.location.name, self.source)
        return Unit(self.view, kind or "arrow", (entry,), number, entry.size, seed=self.seeds[number])

    def _groups(self) -> Iterator[Unit]:
        """A group ends where a file's name says so, so that adding a file changes only its own group."""
        first = size = 0
        for stop, entry in enumerate(self.files, 1):
            size += entry.size
            ends = xxh3_64_intdigest(entry.location.name.encode(errors="replace")) % FILES_PER_GROUP == 0
            if ends or size >= UNIT_BYTES or stop - first >= 8 * FILES_PER_GROUP or stop == len(self.files):
                yield group(Unit(self.view, "files", (), 0, 0), self.files[first:stop], first)
                first, size = stop, 0


def entry_of(source: "Source", file: InputFile) -> Entry:
    """The reverse of an item in `Input.current`."""
    return Entry(HubLocation(file.path) if source.hub else locate(file.path, source.access), file.size, file.version)


def view_of(source: "Source") -> View:
    return View(Reading(**{field.name: getattr(source, field.name) for field in fields(Reading)}))


def resolve(source: "Source", work: WorkFolder, commit: str | None = None) -> Input:
    view = view_of(source)
    if source.hub:
        from shardmill.sources.hub import resolve_hub

        return Input(source, view, *resolve_hub(source, commit))
    if source.dataset is not None:
        from shardmill.sources import in_memory

        files = in_memory.store_dataset(source.dataset, source.name, view, work.inputs, source.max_documents)
        reading = replace(view.reading, column=in_memory.TEXT, id_column=source.id_column and in_memory.ID)
        return Input(source, replace(view, reading=reading), files)
    return Input(source, view, find_files(source, work.out.location))
