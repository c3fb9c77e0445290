"""The record of which job owns an output folder."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from shardmill.config.schema import Config
from shardmill.output.folder import LAYOUT, RECORD, Naming, OutputFolder
from shardmill.output.manifest import EDITION, InputFiles, Manifest
from shardmill.output.versioned import read_versioned, write_versioned
from shardmill.records import from_json
from shardmill.sources.inputs import Input
from shardmill.tokenizer.encoder import Separators

FORMAT_VERSION = 2


def steps_of(inputs: Sequence[Input]) -> dict[str, str | None]:
    return {one.name: one.steps_key for one in inputs if one.steps_key}


@dataclass(frozen=True)
class Pending:
    """An append that has begun to write."""

    run: str
    shards: int  # with the earlier ones
    phases: int = 1


@dataclass
class Record:
    """A field that is added needs a default, which the records of earlier releases then take."""

    config: dict[str, Any]
    inputs: dict[str, InputFiles]  # as the job first found them
    run: str  # tells this output's receipts from others' in a shared work folder
    tokenizer: str | None = None  # its identity, once it is saved
    separators: Separators | None = None
    shards: int | None = None  # how many are laid out; None if that was not recorded
    moved: dict[str, InputFiles] = field(default_factory=dict)  # where the same content was last found, if elsewhere
    may_change: bool = False  # after a run that stopped on an error before any shard
    appends: int = 0  # that are finished
    pending: Pending | None = None
    steps: dict[str, str | None] = field(default_factory=dict)  # by source, a key of its steps
    template: str | None = None  # a key of the chat template, if the job has conversations
    verdicts: str | None = None  # a key of the duplicates, once they are known
    edition: int = 1

    @classmethod
    def new(cls, config: Config, inputs: Sequence[Input], run: str) -> Self:
        found, steps = {one.name: one.current for one in inputs}, steps_of(inputs)
        return cls(config.model_dump(mode="json"), found, run, shards=0, steps=steps, edition=EDITION)

    @classmethod
    def read(cls, out: OutputFolder, manifest: Manifest | None) -> "Record | None":
        """A finished job's manifest makes up for what its record lacks, or for a lost record."""
        stored = read_versioned(out / RECORD, dict, FORMAT_VERSION) or {}
        try:
            record = from_json(cls, {"may_change": stored.get("binding") is False} | stored)  # its name in version 1
        except ValueError:
            if manifest is None:
                return None
            record = cls(manifest.config, manifest.inputs, uuid.uuid4().hex, manifest.tokenizer.identity)
        if manifest and manifest.appends > record.appends:  # the manifest is written first
            record = cls(manifest.config, manifest.inputs, record.run, record.tokenizer, appends=manifest.appends)
        if manifest:
            record.separators = Separators(manifest.tokenizer.begin_token, manifest.tokenizer.end_token)
            record.shards, record.edition = record.shards or len(manifest.shards), manifest.edition
        return record

    def write(self, out: OutputFolder) -> None:
        write_versioned(out / RECORD, self, FORMAT_VERSION)

    @property
    def naming(self) -> Naming:
        naming = Naming.of(self.config, self.shards)
        return naming._replace(shards=self.pending.shards, phases=self.pending.phases) if self.pending else naming

    @property
    def layout_name(self) -> str:
        return f"{LAYOUT}.{self.appends}" if self.appends else LAYOUT

    def last_seen(self, source: str) -> InputFiles:
        return self.moved.get(source) or self.inputs[source]

    def commits(self, config: Config) -> dict[str, str]:
        """The Hub commits that this job began with, for the sources that still name the same data."""
        before = {(one["name"], one["hub"], one["revision"]) for one in self.config["sources"]}
        same = [one.name for one in config.sources if (one.name, one.hub, one.revision) in before]
        return {name: commit for name in same if (commit := self.inputs[name].commit) and not self.may_change}
