"""Reads some rows of a finished job's input again."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.config.source import Source
from shardmill.curation.joining import Joiner
from shardmill.curation.pii import masking_view
from shardmill.job.recipes import later_columns, tagger_of
from shardmill.job.record import Record
from shardmill.job.steps import StepMaker
from shardmill.loader.shards import Output
from shardmill.output.folder import WORK, OutputFolder
from shardmill.output.index import FILES, ROW_BITS, Row, paths_of
from shardmill.output.manifest import InputFile, InputFiles
from shardmill.output.work import WorkFolder
from shardmill.shards.rereading import documents_at, joined_at, members_of
from shardmill.sources.cuts import SourceCuts
from shardmill.sources.inputs import Input, entry_of, view_of
from shardmill.sources.rereading import rows_of
from shardmill.sources.units import Unit
from shardmill.sources.view import Documents, Step
from shardmill.storage import Entry
from shardmill.texts import Texts
from shardmill.tokenizer.spec import Spec


def stored_source(settings: Mapping[str, Any], files: InputFiles) -> Source:
    """A source or an evaluation set of a stored config, which is to be read wherever its rows are wanted."""
    known = {key: value for key, value in settings.items() if key in Source.model_fields}
    return Source.model_validate(known | files.settings | {"max_documents": None, "on_bad_rows": "skip"})


def present_entry(source: Source, file: InputFile) -> Entry | None:
    """The file as it is now, if it still has its size."""
    recorded = entry_of(source, file)
    entry = recorded if source.hub else recorded.location.stat()
    return entry if entry and entry.size == recorded.size else None


def masker_of(source: Source) -> Callable[[Texts], Texts] | None:
    return masking_view(source.model_dump(mode="json", include={"filters"})).masker


def document_at(
    source: Source,
    entry: Entry,
    row: int,
    steps: tuple[Step, ...] = (),
    cuts: SourceCuts | None = None,
    number: int = 0,
) -> Documents | None:
    """As a batch of one. Cuts need the file's `number`."""
    resolved = Input(source, view_of(source, steps), [entry], cuts=cuts)
    batches = rows_of(resolved.with_verdicts(replace(resolved.wholes[0], file_number=number)), np.array([row]))
    return next((batch for _, batch in batches), None)


def rewriting_steps(folder: OutputFolder) -> Callable[[Source], tuple[Step, ...]]:
    return StepMaker(WorkFolder(folder / WORK, folder, is_named=False)).for_rereading


class Sources:
    def __init__(self, output: Output) -> None:
        folder, self._manifest = output
        record = Record.read(folder, self._manifest)
        assert record is not None
        self._record, self.paths = record, paths_of(self._manifest.inputs)
        self._folder, self._steps = folder, rewriting_steps(folder)
        self.absent: set[str] = set()
        self.touched: set[str] = set()

    def source(self, name: str) -> Source | None:
        settings = next(one for one in self._manifest.config["sources"] if one["name"] == name)
        source = None if settings["dataset"] else stored_source(settings, self._manifest.inputs[name])
        return None if source is None or source.has_callable else source

    def units(self, source: Source, paths: set[str]) -> dict[int, Unit]:
        """By file number, for those that are there."""
        view, found = view_of(source, self._steps(source), None, later_columns(source)), {}
        curation = self._manifest.curation
        cuts = SourceCuts.stored(self._folder, curation.trimmed if curation else (), source.name)
        for path in paths:
            recorded = self._record.last_seen(source.name).files[number := self.paths[source.name][path]]
            if (entry := present_entry(source, recorded)) is None:
                self.absent.add(path)
                continue
            self.touched |= {path} if entry.version != recorded.version else set()
            found[number] = cuts.attach(replace(Input(source, view, [entry]).wholes[0], file_number=number))
        return found

    def documents(self, source: Source, rows: list[Row], spec: Spec) -> Iterator[tuple[Row, Documents | None]]:
        """Each as a batch of one."""
        paths = self.paths[source.name]
        named = [{row["file"], *(one["file"] for one in row.get(FILES) or ())} for row in rows]
        units = self.units(source, set().union(*named))
        rows = [row for row, own in zip(rows, named, strict=True) if not own & self.absent]
        addresses = [(paths[row["file"]] << ROW_BITS) + row["row"] for row in rows]
        found = documents_at(units, np.array(addresses, np.int64))
        if source.join and rows:
            members = [members_of(address, row[FILES], paths) for address, row in zip(addresses, rows, strict=True)]
            found = joined_at(units, Joiner.of(source, spec.special_tokens, tagger_of(source).columns), members)
        documents = {
            at: one.batch.take(np.array([place]))
            for one in found
            for at, place in zip(one.wanted, one.places, strict=True)
        }
        return ((row, documents.get(at)) for at, row in enumerate(rows))
