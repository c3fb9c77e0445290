"""The record of which job owns an output folder."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from shardmill.config.schema import Config
from shardmill.output.files import File
from shardmill.output.folder import LAYOUT, MANIFEST, RECORD, Naming, OutputFolder
from shardmill.output.manifest import EDITION, InputFiles, Manifest, Run
from shardmill.output.versioned import read_versioned, write_versioned
from shardmill.records import from_json
from shardmill.sources.inputs import Input
from shardmill.tokenizer.encoder import Separators

FORMAT_VERSION = 3


def steps_of(inputs: Sequence[Input]) -> dict[str, str | None]:
    return {one.name: one.steps_key for one in inputs if one.steps_key}


@dataclass
class Record:
    """A field that is added needs a default, which the records of earlier releases then take."""

    config: dict[str, Any]
    inputs: dict[str, InputFiles]  # as the job first found them
    run: str  # tells this job's work from others' in a shared work folder
    tokenizer: str | None = None  # its identity, once it is saved
    separators: Separators | None = None
    moved: dict[str, InputFiles] = field(default_factory=dict)  # where the same content was last found, if elsewhere
    may_change: bool = False  # after a first run that stopped on an error in its input or its settings
    is_of_earlier_release: bool = False  # and unfinished
    appends: int = 0  # that are finished
    is_appending: bool = False
    steps: dict[str, str | None] = field(default_factory=dict)  # by source, a key of its steps
    template: str | None = None  # a key of the chat template, if the job has conversations
    verdicts: str | None = None  # a key of the duplicates, once they are known
    edition: int = 1
    runs: list[Run] = field(default_factory=list)  # that are finished
    files: list[str] = field(default_factory=list)  # that those wrote. The journal has an unfinished run's
    gaps: File | None = None

    @classmethod
    def new(cls, config: Config, inputs: Sequence[Input], run: str) -> Self:
        found, steps = {one.name: one.current for one in inputs}, steps_of(inputs)
        return cls(config.model_dump(mode="json"), found, run, steps=steps, edition=EDITION)

    @classmethod
    def read(cls, out: OutputFolder, manifest: Manifest | None) -> "Record | None":
        """A finished job's manifest makes up for what its record lacks, or for a lost record."""
        stored = read_versioned(out / RECORD, dict, FORMAT_VERSION) or {}
        try:
            record: Record = from_json(cls, stored)
        except ValueError:
            if manifest is None:
                return None
            record = cls(manifest.config, manifest.inputs, uuid.uuid4().hex, manifest.tokenizer.identity)
        if manifest and manifest.appends > record.appends:  # the manifest is written first
            record = cls(
                manifest.config,
                manifest.inputs,
                record.run,
                record.tokenizer,
                appends=manifest.appends,
                files=record.files,
            )
        if not (manifest and manifest.runs) and stored.get("format_version", 0) < FORMAT_VERSION:
            from shardmill.job.released import converted

            record = converted(record, stored, out, manifest)
        if manifest is None:
            return record
        return replace(
            record,
            separators=Separators(manifest.tokenizer.begin_token, manifest.tokenizer.end_token),
            may_change=False,
            edition=manifest.edition,
            gaps=manifest.gaps,
            runs=manifest.runs or record.runs,
            files=sorted({MANIFEST, *record.files, *(file.path for file in manifest.files())}),
        )

    def write(self, out: OutputFolder) -> None:
        write_versioned(out / RECORD, self, FORMAT_VERSION)

    @property
    def naming(self) -> Naming:
        return Naming.of(self.config)

    @property
    def layout(self) -> str:
        return f"{LAYOUT}.{self.appends}" if self.appends else LAYOUT

    def last_seen(self, source: str) -> InputFiles:
        return self.moved.get(source) or self.inputs[source]

    def commits(self, config: Config) -> dict[str, str]:
        """The Hub commits that this job began with, for the sources that still name the same data."""
        before = {(one["name"], one["hub"], one["revision"]) for one in self.config["sources"]}
        same = [one.name for one in config.sources if (one.name, one.hub, one.revision) in before]
        return {name: commit for name in same if (commit := self.inputs[name].commit) and not self.may_change}
