"""Reads documents from their sources again, encodes them with the reference library, and compares."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardmill.commands.rereading import documents_at, present_entry, stored_source
from shardmill.hashing import LazyPermutation
from shardmill.job.record import Record
from shardmill.job.steps import StepMaker
from shardmill.loader.shards import Output, ShardStream
from shardmill.log import log
from shardmill.output.folder import TOKENIZER, WORK
from shardmill.output.index import read_index
from shardmill.output.work import WorkFolder
from shardmill.stages.runner import Runner
from shardmill.texts import starts_of
from shardmill.tokenizer.loading import read_spec


def sample_index(output: Output, count: int) -> Iterator[dict[str, Any]]:
    """Rows of the index, chosen evenly among all documents, and the same each time."""
    starts = starts_of([shard.documents for shard in output.manifest.shards])
    chosen = np.sort(LazyPermutation(int(starts[-1]), "index")(np.arange(min(count, starts[-1]))))
    shards = np.searchsorted(starts, chosen, "right") - 1
    for shard in np.unique(shards).tolist():
        yield from read_index(output.folder, shard).take(chosen[shards == shard] - starts[shard]).to_pylist()


def compare_with_source(output: Output, runner: Runner, count: int) -> tuple[int, dict[str, str]]:
    """Returns how many documents were compared, and the problems by path."""
    folder, manifest = output
    spec, stream = read_spec(folder / TOKENIZER), ShardStream([output], "all")
    before, after = (
        [] if one is None else [one] for one in (manifest.tokenizer.begin_token, manifest.tokenizer.end_token)
    )
    settings = {source["name"]: source for source in manifest.config["sources"]}
    record = Record.read(folder, manifest)
    assert record is not None
    last_seen = {
        (name, first.path): last
        for name, files in manifest.inputs.items()
        for first, last in zip(files.files, record.last_seen(name).files, strict=False)
    }
    cut_ends = {manifest.position(at, shard.tokens) for at, shard in enumerate(manifest.shards) if shard.ends_with_cut}
    compared, problems, steps = 0, {}, StepMaker(WorkFolder(folder / WORK, folder, is_named=False))
    rows = sorted(sample_index(output, count), key=lambda row: (row["source"], row["file"]))
    for (name, path), group in itertools.groupby(rows, lambda row: (row["source"], row["file"])):
        if settings[name]["dataset"] or (source := stored_source(settings[name], manifest.inputs[name])).has_callable:
            log.warning(
                f"Source {name}, or a filter of it, was given from Python, so its documents cannot be read again."
            )
            continue
        documents, recorded = list(group), last_seen[name, path]
        if (entry := present_entry(source, recorded)) is None:
            problems[path] = "this input is gone or has changed since the job ran, so it cannot be compared"
            continue
        found = documents_at(runner, source, entry, {row["row"] for row in documents}, steps.rewriting(source))
        texts = {row: batch.texts[0].as_py() for row, batch in found.items()}
        for row in documents:
            expected = [*before, *spec.library_ids([spec.steps.apply(texts.get(row["row"], ""), Counter())])[0], *after]
            start = manifest.position(row["shard"], row["offset"])
            if start + row["length"] in cut_ends:
                expected = expected[: row["length"]]
            compared += 1
            if stream[start : start + row["length"]].tolist() == expected:
                continue
            if entry.version != recorded.version:
                problems[path] = f"this input is gone or has changed since the job ran: row {row['row']} differs"
            else:
                problems[manifest.shards[row["shard"]].tokens_file.path] = (
                    f"the document at offset {row['offset']:,} is not {spec.library}'s encoding of {path}, row "
                    f"{row['row']}"
                )
    return compared, problems
