"""The manifest: written last, it says what a finished output holds. docs/shards.md describes its keys."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, choices
from shardmill.output.files import File

SPLITS = ("train", "val", "all")
FIRST_PHASE = "main"  # the name that a job without phases takes, beside others
# An output keeps the edition that it began with. Edition 1 holds out by the text that the filters leave, has no
# position_ids in its parquet rows, and gives nanotron all phases in one folder.
EDITION = 2


@dataclass(frozen=True, slots=True)
class Amount:
    tokens: int
    documents: int
    bytes: int
    groups: dict[str, int] = field(default_factory=dict)  # the tokens of each


@dataclass(frozen=True, slots=True)
class Shard:
    split: str
    tokens: int
    documents: int  # that begin here
    ends_with_cut: bool
    sources: dict[str, Amount]
    files: list[File]  # the tokens, then any sidecars, then the index
    phase: str | None = None
    mask: str | None = None  # the path of one of its files. Without one, every token is trained on
    trained_tokens: int | None = None
    pieces: int | None = None  # if it is packed: its documents, or pieces of them
    first_sha256: str | None = None  # of its tokens, if a takedown has changed them

    @property
    def index_rows(self) -> int:
        return self.documents if self.pieces is None else self.pieces

    @property
    def padding(self) -> int:
        return self.tokens - sum(amount.tokens for amount in self.sources.values())

    @property
    def tokens_file(self) -> File:
        return self.files[0]


@dataclass(frozen=True)
class SourceSummary:
    rows: int
    documents: int
    bytes: int
    tokens: int
    target_tokens: int
    repeats: int
    skipped: dict[str, int]
    mended: dict[str, int]
    altered: dict[str, int] = field(default_factory=dict)  # what the tokenizer did to the text
    files_passed_over: dict[str, int] = field(default_factory=dict)
    funnel: dict[str, int] = field(default_factory=dict)  # the documents read, and those left after each step
    groups: dict[str, int] = field(default_factory=dict)  # the tokens of each
    cutoffs: dict[str, list[float]] = field(default_factory=dict)  # of `rank_by`, by group

    @property
    def unaccounted(self) -> int:
        """Rows that are neither in the output nor counted under a reason. It must be 0."""
        return self.rows + self.repeats - self.documents - sum(self.skipped.values())


@dataclass(frozen=True)
class PhaseSummary:
    name: str
    tokens: int
    first_shard: int
    shards: int
    target_tokens: dict[str, int]  # by source


@dataclass(frozen=True)
class TokenizerSummary:
    identity: str
    vocab_size: int
    begin_token: int | None
    end_token: int | None
    separators_reserved: bool  # whether there are separators, and none stands inside a document
    library: str
    versions: dict[str, str]
    fast_path: bool
    slow_reason: str | None
    training: dict[str, Any] | None
    files: list[File]
    begin_text: str | None = None
    end_text: str | None = None
    pad_token: int | None = None
    name: str | None = None  # for `AutoTokenizer`, where the shards' own files name it


@dataclass(frozen=True, slots=True)
class InputFile:
    path: str
    size: int
    version: str


@dataclass(frozen=True)
class InputFiles:
    commit: str | None
    files: list[InputFile]
    settings: dict[str, Any] = field(default_factory=dict)  # keys of the source that its dataset's card set


@dataclass(frozen=True)
class EvaluationSummary:
    items: int
    too_short: int
    found: int
    inputs: InputFiles
    without_text: int = 0  # rows, which are no items


@dataclass(frozen=True)
class Generation:
    """The documents that were deduplicated together: by the first run, or by an append."""

    input_files: dict[str, int]  # by source: how many of its files this and the earlier ones cover
    files: list[File]


@dataclass(frozen=True)
class CutsFile:
    file: File
    first: int  # addresses
    stop: int


@dataclass(frozen=True)
class Trimmed:
    """What a step cut from the files that one run brought to a source."""

    source: str
    step: str
    input_files: int  # how many of the source's this and the earlier ones cover
    files: list[CutsFile]


@dataclass(frozen=True)
class Curation:
    removed: list[File]
    generations: list[Generation] = field(default_factory=list)
    evaluations: dict[str, EvaluationSummary] = field(default_factory=dict)
    trimmed: list[Trimmed] = field(default_factory=list)

    def verdicts(self) -> list[File]:
        cuts = [listed.file for one in self.trimmed for listed in one.files]
        return [*(file for generation in self.generations for file in generation.files), *cuts]

    def files(self) -> list[File]:
        return [*self.removed, *self.verdicts()]


@dataclass(frozen=True)
class Curated:
    """What `curate` leaves in place of a manifest. It has no `curation` until it is finished."""

    config: dict[str, Any]
    inputs: dict[str, InputFiles]
    steps: dict[str, str | None]  # by source, a key of its steps
    sources: dict[str, SourceSummary] = field(default_factory=dict)
    documents: list[File] = field(default_factory=list)
    curation: Curation | None = None
    run: str = ""

    def files(self) -> Iterator[File]:
        yield from self.documents
        yield from self.curation.files() if self.curation else ()


@dataclass(frozen=True)
class RunSource:
    files: int
    max_epochs: float
    max_documents: int | None


@dataclass(frozen=True)
class RunPhase:
    tokens: int | None
    weights: list[float] | None  # by source
    groups: list[tuple[int, str, float]] = field(default_factory=list)  # all weights, if any names a group


@dataclass(frozen=True)
class Run:
    """The first run, or an append: what it was given, so that it can be done again."""

    first_shard: int
    sources: list[RunSource]
    phases: list[RunPhase]  # none, for all that an earlier release made
    has_masks: bool
    layout: str | None = None  # the file in which that release recorded its shards' content
    takedowns: int = 0  # that there were
    config: dict[str, Any] = field(default_factory=dict)


class Place(NamedTuple):
    shard: int
    offset: int


@dataclass(frozen=True)
class Manifest:
    """A position counts tokens through all shards, in their order."""

    format_version: int
    shardmill: str
    seconds: dict[str, float]
    format: str
    dtype: str
    shard_tokens: int
    tokens: int
    dropped_tokens: int
    documents: int
    cut_documents: int
    sources: dict[str, SourceSummary]
    tokenizer: TokenizerSummary
    config: dict[str, Any]
    inputs: dict[str, InputFiles]
    shards: list[Shard]
    joined_files: list[File] = field(default_factory=list)  # about whole splits, for a trainer that needs them
    phases: list[PhaseSummary] = field(default_factory=list)
    appends: int = 0
    pack: int | None = None  # the tokens in a row
    padding_tokens: int = 0  # which are among `tokens`
    trained_tokens: int | None = None  # if not all are
    curation: Curation | None = None
    edition: int = 1
    runs: list[Run] = field(default_factory=list)
    accounts: File | None = None  # of what was read, which an append needs
    takedowns: int = 0  # that it obeys
    gaps: File | None = None
    work_dirs: list[str] = field(default_factory=list)  # that its runs named, and that may hold its text

    def files(self) -> Iterator[File]:
        yield from self.tokenizer.files
        yield from self.joined_files
        yield from filter(None, [self.accounts, self.gaps])
        yield from self.curation.files() if self.curation else ()
        for shard in self.shards:
            yield from shard.files

    def needed_to_append(self) -> Iterator[File]:
        yield from filter(None, [self.accounts])
        yield from self.curation.verdicts() if self.curation else ()
        yield from (shard.files[-1] for shard in self.shards)

    @cached_property
    def _starts(self) -> list[int]:
        return list(itertools.accumulate((shard.tokens for shard in self.shards), initial=0))

    @cached_property
    def groups(self) -> dict[str, tuple[str, str]]:
        """For each `source/group`, those two."""
        return {f"{name}/{group}": (name, group) for name, one in self.sources.items() for group in one.groups}

    def locate(self, position: int) -> Place:
        shard = bisect.bisect_right(self._starts, position) - 1
        return Place(shard, position - self._starts[shard])

    def position(self, shard: int, offset: int = 0) -> int:
        return self._starts[shard] + offset

    def shards_of(self, split: str) -> list[int]:
        if split not in SPLITS:
            raise ShardmillError(f"There is no split {split!r}. {choices(split, SPLITS)}")
        return [number for number, shard in enumerate(self.shards) if split in ("all", shard.split)]

    def tokens_of(self, split: str) -> int:
        return sum(self.shards[number].tokens for number in self.shards_of(split))

    def locate_in_split(self, split: str, position: int) -> Place:
        """For a position that counts only that split's tokens."""
        offset = position
        for number in self.shards_of(split):
            if 0 <= offset < self.shards[number].tokens:
                return Place(number, offset)
            offset -= self.shards[number].tokens
        raise ShardmillError(
            f"The split {split} has {self.tokens_of(split):,} tokens, counted from 0. {position:,} is not one."
        )

    def position_in_split(self, place: Place) -> int:
        split = self.shards[place.shard].split
        return place.offset + sum(shard.tokens for shard in self.shards[: place.shard] if shard.split == split)
