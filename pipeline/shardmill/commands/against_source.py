"""Reads documents from their sources again, encodes them with the reference library, and compares."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.config.schema import Source
from shardmill.hashing import LazyPermutation
from shardmill.job.record import Record
from shardmill.loader.shards import Output, ShardStream
from shardmill.log import log
from shardmill.output.folder import TOKENIZER
from shardmill.output.index import read_index
from shardmill.sources.documents import read_documents
from shardmill.sources.inputs import Input, entry_of, view_of
from shardmill.sources.units import BATCH_BYTES, Tally
from shardmill.stages.catalog import Catalog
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


def _texts_at(catalog: Catalog, rows: set[int]) -> dict[int, str]:
    """From a catalog of one file."""
    units = catalog.numbering.number(catalog.cut(catalog.input.wholes, BATCH_BYTES)[0])
    firsts, found = [unit.first_row or 0 for unit in units], {}
    for at in sorted({bisect.bisect_right(firsts, row) - 1 for row in rows} - {-1}):
        with closing(read_documents(units[at], Tally())) as batches:
            for batch in batches:
                numbers = batch.rows + firsts[at]
                for place in np.flatnonzero(np.isin(numbers, list(rows))):
                    found[int(numbers[place])] = batch.texts[place].as_py()
                if numbers[-1] >= max(rows):
                    break
    return found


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
    compared, problems = 0, {}
    rows = sorted(sample_index(output, count), key=lambda row: (row["source"], row["file"]))
    for (name, path), group in itertools.groupby(rows, lambda row: (row["source"], row["file"])):
        if settings[name]["dataset"]:
            log.warning(f"Source {name} was given from Python, so its documents cannot be read again.")
            continue
        source, documents = Source.model_validate(settings[name] | manifest.inputs[name].settings), list(group)
        recorded = entry_of(source, last_seen[name, path])
        entry = recorded if source.hub else recorded.location.stat()
        if entry is None or entry.size != recorded.size:
            problems[path] = "this input is gone or has changed since the job ran, so it cannot be compared"
            continue
        source = source.model_copy(update={"max_documents": None})
        view = view_of(source)
        view = replace(view, reading=replace(view.reading, on_bad_rows="skip"))  # a bad row nearby is no matter here
        texts = _texts_at(Catalog(runner, Input(source, view, [entry])), {row["row"] for row in documents})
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
