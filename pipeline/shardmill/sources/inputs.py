"""A source resolved to its files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.output.manifest import InputFile, InputFiles
from shardmill.output.work import WorkFolder
from shardmill.records import to_json
from shardmill.sources.conversations import Conversations
from shardmill.sources.cuts import SourceCuts
from shardmill.sources.files import Found, find_files, format_of
from shardmill.sources.formats.whole_files import group, group_ranges
from shardmill.sources.holdout import Holdout
from shardmill.sources.pages import Extractor
from shardmill.sources.template import Template
from shardmill.sources.units import UNIT_BYTES, Unit
from shardmill.sources.verdicts import SourceVerdicts
from shardmill.sources.view import ONLY_FOR_WORK, Composer, Fim, Reading, Step, View
from shardmill.storage import Entry, locate
from shardmill.storage.hub import HubLocation
from shardmill.storage.local import modified

if TYPE_CHECKING:
    from shardmill.config.source import Source

FILES_PER_GROUP = 256
# A key that only some formats have must not be given in vain.
FORMATS_WITH_KEY = {
    "field": ("json", "jsonl"),
    "skip_rows": ("csv", "tsv", "jsonl", "json", "text"),
    "column_names": ("csv", "tsv"),
    "escape": ("csv", "tsv"),
    "document_separator": ("text",),
}


@dataclass(frozen=True)
class Input:
    source: "Source"
    view: View
    files: list[Entry]
    commit: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # from a card. `source` already has them
    passed_over: Counter[str] = field(default_factory=Counter)  # files, by reason
    first_seen: InputFiles | None = None  # the same content, as the job found it before it was moved or touched
    verdicts: SourceVerdicts | None = None
    cuts: SourceCuts | None = None

    @property
    def name(self) -> str:
        return self.source.name

    @cached_property
    def current(self) -> InputFiles:
        if self.source.dataset is not None:  # its files are named by content, in a folder that may move
            return InputFiles(None, [InputFile(file.location.name, file.size, "") for file in self.files])
        files = [InputFile(file.location.url, file.size, file.version) for file in self.files]
        return InputFiles(self.commit, files, self.settings)

    @property
    def recorded(self) -> InputFiles:
        """What the manifest and the index say of the files."""
        return self.first_seen or self.current

    @property
    def files_key(self) -> str:
        composer = [self.view.composer.key] if self.view.composer else []
        files = [replace(file, version=modified(file.version)) for file in self.recorded.files]
        return fingerprint(to_json(replace(self.recorded, files=files)), self.view.reading.column, *composer)

    @property
    def key(self) -> str:
        """Of the source's documents."""
        formats = sorted({whole.format for whole in self.wholes})
        verdicts = [one.key for one in (self.verdicts, self.cuts, self.extractor) if one]
        versions = [file.version for file in self.recorded.files]
        return fingerprint(
            self.name, self.files_key, versions, self.view.key, formats, self.source.max_documents, *verdicts
        )

    @property
    def steps_key(self) -> str | None:
        """It also follows what the config only names: models, functions and evaluation items."""
        return (
            fingerprint([step.key.partition(ONLY_FOR_WORK)[0] for step in self.view.steps]) if self.view.steps else None
        )

    @property
    def curation_key(self) -> str | None:
        keys = [one.key for one in (self.verdicts, self.cuts, self.extractor) if one]
        return fingerprint(self.steps_key, *keys) if keys else self.steps_key

    @property
    def extractor(self) -> Extractor | None:
        return next((whole.extractor for whole in self.wholes if whole.extractor), None)

    @property
    def scans(self) -> Sequence[tuple[Unit, int]] | None:
        """The units of the first pass over everything, each with its digest. None if the source needs no such pass."""
        first = self.cuts or self.verdicts
        return first.scans if first else None

    def with_verdicts(self, unit: Unit) -> Unit:
        """And with its cuts."""
        unit = self.cuts.attach(unit) if self.cuts else unit
        return self.verdicts.attach(unit) if self.verdicts else unit

    @cached_property
    def wholes(self) -> list[Unit]:
        """One uncut unit for each file, or for each group of files that are one document each."""
        return list(self._groups() if self.source.document_per == "file" else map(self._whole, range(len(self.files))))

    @property
    def file_units(self) -> list[Unit]:
        """One for each file, whatever its format."""
        if self.source.document_per != "file":
            return self.wholes
        return [group(Unit(self.view, "files", (), 0, 0), [file], at) for at, file in enumerate(self.files)]

    def _whole(self, number: int) -> Unit:
        entry = self.files[number]
        kind = "arrow" if self.source.dataset is not None else format_of(entry.location.name, self.source)
        return Unit(self.view, kind or "arrow", (entry,), number, entry.size)

    def _groups(self) -> Iterator[Unit]:
        for first, stop in group_ranges(self.files, FILES_PER_GROUP, UNIT_BYTES):
            yield group(Unit(self.view, "files", (), 0, 0), self.files[first:stop], first)


def entry_of(source: "Source", file: InputFile) -> Entry:
    """The reverse of an item in `Input.current`."""
    return Entry(HubLocation(file.path) if source.hub else locate(file.path, source.access), file.size, file.version)


def _composer(source: "Source") -> Composer | None:
    if source.is_chat:
        return Conversations.of(source)
    return Template.parse(source.template, source.name, source.is_evaluation) if source.template else None


def view_of(
    source: "Source", steps: tuple[Step, ...] = (), holdout: Holdout | None = None, later_columns: tuple[str, ...] = ()
) -> View:
    composer, parsed = _composer(source), source.parse_special_tokens
    reading = replace(
        Reading(**{one.name: getattr(source, one.name) for one in fields(Reading)}),
        column=composer.columns[0] if composer else source.column,
        column_names=tuple(source.column_names) if source.column_names else None,
        document_separator=source.separating_line,
        parse_special_tokens=tuple(parsed) if isinstance(parsed, list) else parsed,
    )
    holdout = replace(holdout, joined_by=source.join.by) if holdout and source.join else holdout
    given = source.fim
    fim = Fim(given.rate, given.spm_rate, (given.prefix, given.suffix, given.middle)) if given else None
    blockers = tuple(step.blocks for step in steps if hasattr(step, "blocks"))
    extractor = Extractor(source.extract or Extractor.library, bool(source.extract), blockers)
    return View(reading, steps, holdout, composer, later_columns=later_columns, fim=fim, extractor=extractor)


def _check_keys(resolved: Input) -> None:
    for key, formats in FORMATS_WITH_KEY.items():
        misfits = (whole for whole in resolved.wholes if whole.format not in formats)
        if getattr(resolved.source, key) and (misfit := next(misfits, None)):
            raise ShardmillError(
                f"Source {resolved.name}: `{key}` applies to the formats {', '.join(formats)}, and not to how "
                f"{misfit.file.location} is read. Remove it, or give such files a source of their own."
            )
    if resolved.source.field and resolved.source.skip_rows:
        raise ShardmillError(f"Source {resolved.name} has `field` and `skip_rows`, which do not go together. Keep one.")


def _found(source: "Source", view: View, work: WorkFolder, commit: str | None) -> Found:
    if source.hub:
        from shardmill.sources.hub import resolve_hub

        return resolve_hub(source, commit)
    if source.dataset is not None:
        from shardmill.sources.in_memory import store_dataset

        return Found(store_dataset(source.dataset, source.name, view, work.inputs, source.max_documents))
    return find_files(source, work.out.location)


def resolve(
    source: "Source",
    work: WorkFolder,
    commit: str | None = None,
    holdout: Holdout | None = None,
    steps: tuple[Step, ...] = (),
    extra_columns: tuple[str, ...] = (),
    later_columns: tuple[str, ...] = (),
) -> Input:
    view = view_of(source, steps, holdout, later_columns)
    found = _found(source, replace(view, extra_columns=extra_columns), work, commit)
    source = source.model_copy(update=found.settings)
    view = view_of(source, steps, holdout, later_columns)
    if source.dataset is not None:
        from shardmill.sources.in_memory import stored_view

        view = stored_view(replace(view, extra_columns=extra_columns))
    resolved = Input(source, view, found.files, found.commit, found.settings, Counter(found.passed_over.values()))
    _check_keys(resolved)
    return resolved
