"""Checks a finished output against its manifest and its index."""

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.commands.against_source import compare_with_source
from shardmill.engines import Engine, Load
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.job.record import Record
from shardmill.loader.shards import Output
from shardmill.output.files import File
from shardmill.output.folder import MANIFEST, Naming, OutputFolder, index_path
from shardmill.output.formats import FORMATS
from shardmill.output.index import read_index
from shardmill.output.manifest import Curated, Manifest, Shard, TokenizerSummary
from shardmill.stages.runner import Runner
from shardmill.storage import Location

STEP_TOKENS = 1 << 21
STRAY = "it is named like this job's files but is none of them; remove it"


class Findings(NamedTuple):
    problems: dict[str, str]  # by path
    carried_in: int | None = None  # tokens before the first document that begins here; None if none does
    carried_out: int = 0  # tokens of the last document that lie in later shards


class Marks(NamedTuple):
    """The offsets at which the index puts a begin token and an end token."""

    begins: NDArray[np.int64]
    ends: NDArray[np.int64]
    possible_ends: list[int]  # where the index of this shard alone cannot tell


class ShardCheck(NamedTuple):
    number: int
    shard: Shard

    def __str__(self) -> str:
        return self.shard.tokens_file.path


@dataclass(frozen=True)
class CheckShard:
    folder: OutputFolder
    format: str
    dtype: str
    tokenizer: TokenizerSummary

    def _tokens_problems(self, shard: Shard, marks: Marks | None) -> Iterator[str]:
        file, dtype = shard.tokens_file, np.dtype(self.dtype).newbyteorder("<")
        location, header = self.folder / file.path, FORMATS[self.format].header(shard.tokens, dtype.itemsize)
        if problem := file.size_problem(location.stat()):
            yield problem
            return
        digest = hashlib.sha256(found := location.read(0, len(header)))
        if found != header or file.size != len(header) + shard.tokens * dtype.itemsize:
            yield f"its header is not that of {shard.tokens:,} {self.dtype} tokens in the {self.format} format"
        for start in range(0, shard.tokens, STEP_TOKENS):
            at = len(header) + start * dtype.itemsize
            digest.update(data := location.read(at, at + STEP_TOKENS * dtype.itemsize))
            tokens = np.frombuffer(data, dtype)
            if tokens.max(initial=0) >= self.tokenizer.vocab_size:
                yield f"the id {tokens.max():,} at offset {start + tokens.argmax():,} is outside the vocabulary"
            if marks is not None:
                yield from self._separator_problems(tokens, start, marks)
        if digest.hexdigest() != file.sha256:
            yield "its content does not have the manifest's hash"

    def _separator_problems(self, tokens: NDArray[Any], start: int, marks: Marks) -> Iterator[str]:
        def inside(offsets: Any) -> NDArray[np.int64]:
            places = np.array(offsets, np.int64) - start
            return places[(places >= 0) & (places < len(tokens))]

        expected = np.zeros(len(tokens), bool)
        kinds = [("begin", self.tokenizer.begin_token, marks.begins), ("end", self.tokenizer.end_token, marks.ends)]
        kinds = [(name, token, inside(offsets)) for name, token, offsets in kinds if token is not None]
        for name, token, places in kinds:
            expected[places] = True
            if len(wrong := places[tokens[places] != token]):
                yield f"the {name} token that the index puts at offset {start + wrong[0]:,} is not there"
        if self.tokenizer.end_token is not None:
            expected[inside(marks.possible_ends)] = True
        for name, token, _ in kinds if self.tokenizer.separators_reserved else ():
            if len(stray := np.flatnonzero((tokens == token) & ~expected)):
                yield f"a stray {name} token at offset {start + stray[0]:,} lies inside a document"

    def __call__(self, task: ShardCheck) -> Findings:
        number, shard = task
        problems = {file.path: problem for file in shard.files[1:] if (problem := file.problem(self.folder.location))}
        marks, findings = None, Findings(problems)
        if index_path(number) not in problems:
            table = read_index(self.folder, number, ["shard", "offset", "length"])
            shards, offsets, lengths = (table[name].to_numpy() for name in ("shard", "offset", "length"))
            ends = offsets + lengths
            tiled = (
                np.array_equal(ends[:-1], offsets[1:])
                and np.all(ends[-1:] >= shard.tokens)
                and np.all(offsets < shard.tokens)
            )
            if len(table) != shard.documents or not tiled or np.any(shards != number):
                problems[index_path(number)] = "its documents do not cover the shard exactly"
            elif len(table):
                whole_ends = np.append(offsets[0], ends[: len(ends) - shard.ends_with_cut])
                marks = Marks(offsets, whole_ends - 1, [])
                findings = Findings(problems, int(offsets[0]), int(ends[-1]) - shard.tokens)
            else:
                marks = Marks(offsets, ends, [shard.tokens - 1])
        # A dict keeps one of each kind of problem, however many stretches have it.
        if found := {problem[:12]: problem for problem in self._tokens_problems(shard, marks)}:
            problems[shard.tokens_file.path] = "; ".join(found.values())
        return findings


def _count_problems(manifest: Manifest) -> Iterator[str]:
    shards = manifest.shards
    for key in ("tokens", "documents"):
        if sum(getattr(shard, key) for shard in shards) != getattr(manifest, key):
            yield f"its shards' {key} do not add up to its total"
    for before, shard in itertools.pairwise(shards):
        may_end = manifest.format_version > 1 and (before.split, before.phase) != (shard.split, shard.phase)
        if before.tokens != manifest.shard_tokens and not may_end:
            yield "a shard before the last of its phase is not full"
    for phase in manifest.phases:
        own = [at for at, shard in enumerate(shards) if shard.phase == phase.name]
        numbers = list(range(phase.first_shard, phase.first_shard + phase.shards))
        if own != numbers or sum(shards[at].tokens for at in own) != phase.tokens:
            yield f"the shards of phase {phase.name} are not those that it lists"
    for name, source in manifest.sources.items():
        written = sum(shard.sources[name].documents for shard in shards if name in shard.sources)
        if source.unaccounted or written != source.documents:
            yield f"the rows of source {name} are not all in the shards or counted under a reason"


def _joint_problems(manifest: Manifest, findings: list[Findings]) -> Iterator[str]:
    """The index files at which a document that crosses a shard's end does not go on as it should."""
    carried: int | None = 0
    for number, (shard, found) in enumerate(zip(manifest.shards, findings, strict=True)):
        if index_path(number) in found.problems:
            carried = None
        elif carried is not None and (
            carried < shard.tokens if found.carried_in is None else carried != found.carried_in
        ):
            yield index_path(number)
            carried = None
        else:
            carried = found.carried_out if found.carried_in is not None else carried and carried - shard.tokens


def _check_shards(output: Output, runner: Runner) -> list[Findings]:
    folder, manifest = output
    work = CheckShard(folder, manifest.format, manifest.dtype, replace(manifest.tokenizer, training=None))
    tasks = [ShardCheck(number, shard) for number, shard in enumerate(manifest.shards)]
    findings = [Findings({})] * len(tasks)
    with (
        runner.meter("verify", len(tasks)) as meter,
        closing(runner.outcomes(work, tasks, len(tasks), Load(folder.location.remote))) as outcomes,
    ):
        for number, outcome in outcomes:
            findings[number] = raise_if_error(outcome)
            meter.advance(1, tasks[number].shard.tokens_file.size, tasks[number].shard.tokens)
    return findings


def _file_problems(folder: OutputFolder, files: Sequence[File], runner: Runner) -> dict[str, str]:
    found = runner.results(partial(File.problem, folder=folder.location), files, Load(folder.location.remote))
    return {file.path: problem for file, problem in zip(files, found, strict=True) if problem}


def _verdict(folder: OutputFolder, listed: set[str], problems: dict[str, str], **facts: Any) -> dict[str, Any]:
    mendable = problems.keys() & {MANIFEST, *listed}
    with suppress(ShardmillError):  # an output that cannot be written can still be verified
        folder.note_damage(mendable)
    return {
        "ok": not problems,
        "files": len(listed),
        **facts,
        "problems": [{"file": path, "problem": problems[path]} for path in sorted(problems)],
        "mendable": len(mendable),
    }


def _verify_curated(folder: OutputFolder, curated: Curated, runner: Runner) -> dict[str, Any]:
    listed, problems = {file.path for file in curated.files()}, _file_problems(folder, list(curated.files()), runner)
    problems |= dict.fromkeys(set(folder.curated_paths()) - listed, STRAY)
    documents = sum(source.documents for source in curated.sources.values())
    return _verdict(folder, listed, problems, tokens=0, documents=documents, phases={}, compared_with_source=0)


def verify(location: Location, engine: Engine, against_source: int = 0) -> dict[str, Any]:
    folder, runner = OutputFolder(location), Runner(engine)
    if isinstance(manifest := folder.read_result(), Curated):
        return _verify_curated(folder, manifest, runner)
    output, listed = Output(folder, manifest), {file.path for file in manifest.files()}
    others = [
        *manifest.tokenizer.files,
        *manifest.joined_files,
        *(manifest.curation.files() if manifest.curation else ()),
    ]
    problems = _file_problems(folder, others, runner)
    findings = _check_shards(output, runner)
    for found in findings:
        problems |= found.problems
    if wrong_counts := dict.fromkeys(_count_problems(manifest)):
        problems[MANIFEST] = "; ".join(wrong_counts)
    problems |= dict.fromkeys(
        _joint_problems(manifest, findings), "it does not go on from where the shard before it ends"
    )
    record = Record.read(folder, manifest)
    for path in set(folder.shard_paths(Naming.of(manifest.config))) - listed:
        if not (record and record.pending and record.naming.fits(path)):  # else an unfinished append wrote it
            problems[path] = STRAY
    compared = 0
    if against_source and not problems:
        compared, problems = compare_with_source(output, runner, against_source)

    totals = {"tokens": manifest.tokens, "documents": manifest.documents}
    phases = {phase.name: phase.tokens for phase in manifest.phases}
    return _verdict(folder, listed, problems, **totals, phases=phases, compared_with_source=compared)
