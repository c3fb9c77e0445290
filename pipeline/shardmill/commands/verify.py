"""Checks a finished output against its manifest and its index."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from shardmill.commands.against_source import compare_with_source
from shardmill.commands.shard_checks import CheckShard, Findings, ShardCheck
from shardmill.engines import Engine, Load
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.job.record import Record
from shardmill.loader.shards import Output
from shardmill.output.files import File
from shardmill.output.folder import MANIFEST, RECORD, Naming, OutputFolder, index_path
from shardmill.output.journal import Journal, read_entry
from shardmill.output.manifest import Curated, Manifest
from shardmill.output.takedowns import check_none_is_pending
from shardmill.parts.accounts import read_layout
from shardmill.storage import Location

STRAY = "it is named like this job's files but is none of them; remove it"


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
    chat = [one["name"] for one in manifest.config["sources"] if one.get("messages") or one.get("prompt")]
    tokenizer = replace(manifest.tokenizer, training=None)
    work = CheckShard(folder, manifest.format, manifest.dtype, tokenizer, manifest.pack, chat, manifest.edition)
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
    is_whole_copy = (folder / RECORD).stat() is not None  # else it is one for readers, who need no more
    if is_whole_copy:
        check_none_is_pending(folder, manifest)
    others = [
        *manifest.tokenizer.files,
        *manifest.joined_files,
        *filter(None, [manifest.accounts, manifest.gaps] if is_whole_copy else []),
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
    unfinished = {path for entry in map(read_entry, Journal(folder).entries()) for path in entry.paths}
    strays = (
        set(folder.shard_paths(Naming.of(manifest.config))) - listed - unfinished - set(record.files if record else ())
    )
    problems |= dict.fromkeys(strays, STRAY)
    for run in record.runs if record and is_whole_copy else ():
        if run.layout and read_layout(folder / run.layout) is None:
            problems[run.layout] = "an append needs it, and it is missing or damaged; restore it from a copy"
    compared = 0
    if against_source and not problems:
        compared, problems = compare_with_source(output, against_source)

    totals = {"tokens": manifest.tokens, "documents": manifest.documents}
    phases = {phase.name: phase.tokens for phase in manifest.phases}
    return _verdict(folder, listed, problems, **totals, phases=phases, compared_with_source=compared)
