"""Checks a finished output against its manifest and its index."""

import hashlib
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill import manifest
from shardmill.commands.against_source import compare_with_source
from shardmill.engines import Engine, Load
from shardmill.errors import ShardmillError
from shardmill.job.record import Record
from shardmill.manifest import Manifest, file_problem, read_manifest, size_problem
from shardmill.progress import Meter
from shardmill.shards.formats import FORMATS
from shardmill.shards.index import index_name, read_index
from shardmill.storage import Location

STEP_TOKENS = 1 << 21


class Findings(NamedTuple):
    problems: dict[str, str]  # by path
    carried_in: int | None = None  # tokens before the first document that begins here; None if none does
    carried_out: int = 0  # tokens of the last document that lie in later shards


@dataclass(frozen=True)
class CheckShard:
    folder: Location
    format: str
    dtype: str
    tokenizer: dict[str, Any]

    def _tokens_problems(self, shard: dict[str, Any], marks: dict[str, NDArray[np.int64]] | None) -> Iterator[str]:
        """`marks` has the places at which the index puts a begin token and an end token."""
        file, dtype = shard["files"][0], np.dtype(self.dtype).newbyteorder("<")
        location, header = self.folder / file["path"], FORMATS[self.format].header(shard["tokens"], dtype.itemsize)
        if problem := size_problem(location.stat(), file):
            yield problem
            return
        digest = hashlib.sha256(found := location.read(0, len(header)))
        if found != header or file["size"] != len(header) + shard["tokens"] * dtype.itemsize:
            yield f"its header is not that of {shard['tokens']:,} {self.dtype} tokens in the {self.format} format"
        for start in range(0, shard["tokens"], STEP_TOKENS):
            at = len(header) + start * dtype.itemsize
            digest.update(data := location.read(at, at + STEP_TOKENS * dtype.itemsize))
            tokens = np.frombuffer(data, dtype)
            if tokens.max(initial=0) >= self.tokenizer["vocab_size"]:
                yield f"the id {tokens.max():,} at offset {start + tokens.argmax():,} is outside the vocabulary"
            if marks is not None:
                yield from self._separator_problems(tokens, start, marks)
        if digest.hexdigest() != file["sha256"]:
            yield "its content does not have the manifest's hash"

    def _separator_problems(
        self, tokens: NDArray[Any], start: int, marks: dict[str, NDArray[np.int64]]
    ) -> Iterator[str]:
        expected = np.zeros(len(tokens), bool)
        for key, places in marks.items():
            if self.tokenizer[key] is not None:
                places = places[(places >= start) & (places < start + len(tokens))] - start
                expected[places] = True
                if len(wrong := places[tokens[places] != self.tokenizer[key]]):
                    yield f"the {key} that the index puts at offset {start + wrong[0]:,} is not there"
        begin = self.tokenizer["begin_token"]
        counted = self.tokenizer["separators_reserved"] and begin not in (None, self.tokenizer["end_token"])
        if counted and len(extra := np.flatnonzero((tokens == begin) & ~expected)):
            yield f"the begin token at offset {start + extra[0]:,} lies inside a document"

    def __call__(self, task: tuple[int, dict[str, Any], bool]) -> Findings:
        number, shard, may_be_cut = task
        problems = {
            file["path"]: problem for file in shard["files"][1:] if (problem := file_problem(self.folder, file))
        }
        marks, findings = None, Findings(problems)
        if index_name(number) not in problems:
            table = read_index(self.folder, number, ["shard", "offset", "length"])
            shards, offsets, lengths = (table[name].to_numpy() for name in ("shard", "offset", "length"))
            ends = offsets + lengths
            tiled = (
                np.array_equal(ends[:-1], offsets[1:])
                and np.all(ends[-1:] >= shard["tokens"])
                and np.all(offsets < shard["tokens"])
            )
            if len(table) != shard["documents"] or not tiled or np.any(shards != number):
                problems[index_name(number)] = "its documents do not cover the shard exactly"
            else:
                marks = {"begin_token": offsets, "end_token": ends[: len(ends) - may_be_cut] - 1}
                findings = (
                    Findings(problems, int(offsets[0]), int(ends[-1]) - shard["tokens"]) if len(table) else findings
                )
        # A dict keeps one of each kind of problem, however many stretches have it.
        if found := {problem[:12]: problem for problem in self._tokens_problems(shard, marks)}:
            problems[shard["files"][0]["path"]] = "; ".join(found.values())
        return findings


def _whole_problems(folder: Location, stored: Manifest, findings: list[Findings]) -> Iterator[tuple[str, str]]:
    shards = stored["shards"]
    for key in ("tokens", "documents"):
        if sum(shard[key] for shard in shards) != stored[key]:
            yield manifest.NAME, f"its shards' {key} do not add up to its total"
    if any(shard["tokens"] != stored["shard_tokens"] for shard in shards[:-1]):
        yield manifest.NAME, "a shard before the last is not full"
    carried: int | None = 0
    for number, (shard, found) in enumerate(zip(shards, findings, strict=True)):
        if index_name(number) in found.problems:
            carried = None
        elif carried is not None and (
            carried < shard["tokens"] if found.carried_in is None else carried != found.carried_in
        ):
            yield index_name(number), "it does not go on from where the shard before it ends"
            carried = None
        else:
            carried = found.carried_out if found.carried_in is not None else carried and carried - shard["tokens"]
    listed = {file["path"] for file in manifest.listed_files(stored)}
    for file in Record(stored["config"], {}).files(folder):
        if folder.relative(file) not in listed:
            yield folder.relative(file), "it is named like this job's files but is none of them; remove it"


def verify(folder: Location, engine: Engine, against_source: int = 0) -> dict[str, Any]:
    stored = read_manifest(folder)
    shards, tokenizer = stored["shards"], stored["tokenizer"]
    problems = {file["path"]: problem for file in tokenizer["files"] if (problem := file_problem(folder, file))}
    work = CheckShard(folder, stored["format"], stored["dtype"], tokenizer | {"training": None})
    tasks = [
        (number, shard, number == len(shards) - 1 and shard["ends_with_cut"]) for number, shard in enumerate(shards)
    ]
    findings = [Findings({})] * len(tasks)
    with (
        Meter("verify", {}, len(tasks)) as meter,
        closing(engine.map(work, tasks, len(tasks), Load(folder.remote))) as outcomes,
    ):
        for number, found in outcomes:
            if isinstance(found, ShardmillError):
                raise found
            findings[number] = found
            problems |= found.problems
            meter.advance(1, shards[number]["files"][0]["size"], shards[number]["tokens"])
    problems |= dict(_whole_problems(folder, stored, findings))
    compared = 0
    if against_source and not problems:
        compared, problems = compare_with_source(folder, stored, against_source)

    mendable = sorted(problems.keys() & {manifest.NAME, *(file["path"] for file in manifest.listed_files(stored))})
    with suppress(ShardmillError):  # an output that cannot be written can still be verified
        if mendable:
            manifest.write_versioned(folder / manifest.DAMAGED, {"files": mendable})
        elif (folder / manifest.DAMAGED).stat():
            (folder / manifest.DAMAGED).delete()
    return {
        "ok": not problems,
        "files": sum(1 for _ in manifest.listed_files(stored)),
        "tokens": stored["tokens"],
        "documents": stored["documents"],
        "compared_with_source": compared,
        "problems": [{"file": path, "problem": problems[path]} for path in sorted(problems)],
        "mendable": len(mendable),
    }
