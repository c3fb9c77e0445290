"""Reads documents from their sources again, encodes them with the reference library, and compares."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np

from shardmill.config.schema import Source
from shardmill.hashing import LazyPermutation
from shardmill.manifest import TOKENIZER, Manifest
from shardmill.progress import warn
from shardmill.shards.index import read_index
from shardmill.shards.stream import ShardStream
from shardmill.sources.documents import read_documents
from shardmill.sources.formats import reader
from shardmill.sources.inputs import Input, reading_of, recorded_file
from shardmill.sources.streams import lines_starting
from shardmill.sources.units import BATCH_BYTES, Tally, Unit
from shardmill.storage import Location
from shardmill.texts import starts_of
from shardmill.tokenizer.loading import read_spec


def sample_index(folder: Location, stored: Manifest, count: int) -> Iterator[dict[str, Any]]:
    """Rows of the index, chosen evenly among all documents, and the same each time."""
    starts = starts_of([shard["documents"] for shard in stored["shards"]])
    chosen = np.sort(LazyPermutation(int(starts[-1]), "index")(np.arange(min(count, starts[-1]))))
    shards = np.searchsorted(starts, chosen, "right") - 1
    for shard in np.unique(shards).tolist():
        yield from read_index(folder, shard).take(chosen[shards == shard] - starts[shard]).to_pylist()


def _texts_at(whole: Unit, rows: set[int]) -> dict[int, str]:
    units = reader(whole.format).cut(whole, BATCH_BYTES)
    firsts = [0]
    for before, unit in itertools.pairwise(units):
        if firsts[-1] > max(rows):
            break
        counted = unit.first_row is None
        firsts.append(firsts[-1] + lines_starting(unit.file, before.start, unit.start) if counted else unit.first_row)
    found: dict[int, str] = {}
    for at in sorted({int(np.searchsorted(firsts, row, "right")) - 1 for row in rows}):
        with closing(read_documents(units[at], Tally())) as batches:
            for texts, numbers, _ in batches:
                numbers = numbers + firsts[at]
                found |= {
                    int(numbers[place]): texts[place].as_py() for place in np.flatnonzero(np.isin(numbers, list(rows)))
                }
                if numbers[-1] >= max(rows):
                    break
    return found


def compare_with_source(folder: Location, stored: Manifest, count: int) -> tuple[int, dict[str, str]]:
    """Returns how many documents were compared, and the problems by path."""
    spec, stream = read_spec(folder / TOKENIZER), ShardStream(folder, stored, "all")
    before, after = ([] if (one := stored["tokenizer"][key]) is None else [one] for key in ("begin_token", "end_token"))
    settings = {source["name"]: source for source in stored["config"]["sources"]}
    records = {(name, file["path"]): file for name, one in stored["inputs"].items() for file in one["files"]}
    compared, problems = 0, {}
    rows = sorted(sample_index(folder, stored, count), key=lambda row: (row["source"], row["file"]))
    for (name, path), group in itertools.groupby(rows, lambda row: (row["source"], row["file"])):
        if settings[name]["dataset"]:
            warn(f"Source {name} was given from Python, so its documents cannot be read again.")
            continue
        source, documents = Source.model_validate(settings[name]), list(group)
        entry = recorded_file(source, records[name, path])
        if not source.hub and entry.location.stat() != entry:
            problems[path] = "this input is gone or has changed since the job ran, so it cannot be compared"
            continue
        # A bad row beside the document is not this check's business.
        reading = reading_of(source.model_copy(update={"on_bad_rows": "skip"}))
        texts = _texts_at(Input(source, reading, [entry]).wholes[0], {row["row"] for row in documents})
        for row in documents:
            expected = [*before, *spec.library_ids([spec.steps.apply(texts.get(row["row"], ""), Counter())])[0], *after]
            start = row["shard"] * stored["shard_tokens"] + row["offset"]
            if stored["cut_documents"] and start + row["length"] == len(stream):
                expected = expected[: row["length"]]
            compared += 1
            if stream[start : start + row["length"]].tolist() != expected:
                problems[stored["shards"][row["shard"]]["files"][0]["path"]] = (
                    f"the document at offset {row['offset']:,} is not {spec.library}'s encoding of {path}, row "
                    f"{row['row']}"
                )
    return compared, problems
