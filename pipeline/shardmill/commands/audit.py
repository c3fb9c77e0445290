"""Answers from the index: totals by a column, what became of some ids, and the documents of a training step."""

import json
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from shardmill.commands.documents import Reader, each_shard
from shardmill.commands.finding import by_name
from shardmill.commands.inspect import Inspector
from shardmill.commands.removed import removals_with
from shardmill.curation.pii import stored_ids
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError, choices, first_line
from shardmill.loader.sampler import Origin, WindowSampler
from shardmill.loader.shards import Output, ShardStream
from shardmill.loader.windows import Windows
from shardmill.output.index import COPY, GROUP, Row, column_or, kept_name, read_index
from shardmill.output.takedowns import read_takedowns
from shardmill.texts import integers

MAX_VALUES, MAX_PLACES = 1_000_000, 20  # of a column; and for one id


@dataclass(frozen=True)
class _Totals:
    output: Output
    column: str
    split: str

    def __call__(self, number: int) -> list[Row]:
        if self.split not in ("all", (shard := self.output.manifest.shards[number]).split):
            return []
        index = read_index(self.output.folder, number)
        values = index[self.column] if self.column in index.schema.names else pa.nulls(len(index), pa.string())
        if self.column in ("split", "phase") and self.column not in index.schema.names:
            values = pa.array([getattr(shard, self.column)] * len(index), pa.string())
        begins = integers(column_or(index, "start", 0).to_numpy() == 0)
        table = pa.table({"value": values, "documents": begins, "tokens": index["length"]})
        return (
            table.group_by("value", use_threads=False).aggregate([("documents", "sum"), ("tokens", "sum")]).to_pylist()
        )


def totals_by(output: Output, runner: Runner, column: str, split: str) -> dict[str, Any]:
    sources = output.manifest.config["sources"]
    known = [
        "source",
        "file",
        "split",
        "phase",
        *(kept_name(name) for one in sources for name in one.get("keep_columns", ())),
    ]
    known += [name for name, key in ((GROUP, "group_by"), (COPY, "repeat")) if any(one.get(key) for one in sources)]
    output.manifest.shards_of(split)
    if column not in known:
        raise ShardmillError(
            f"The index has no column {column!r}; a source's `keep_columns` adds one. {choices(column, known)}"
        )
    documents, tokens = Counter[Any](), Counter[Any]()
    for _, rows in each_shard(runner, output, _Totals(output, column, split), "count"):
        documents.update({row["value"]: row["documents_sum"] for row in rows})
        tokens.update({row["value"]: row["tokens_sum"] for row in rows})
        if len(tokens) > MAX_VALUES:
            raise ShardmillError(f"{column} has over {MAX_VALUES:,} values. Query {output.folder}/index with DuckDB.")
    values = sorted(tokens, key=lambda value: (-tokens[value], str(value)))
    return {
        "by": column,
        "totals": [{"value": one, "documents": documents[one], "tokens": tokens[one]} for one in values],
    }


def named(inspector: Inspector, runner: Runner, ids: Sequence[str]) -> dict[str, Any]:
    """The opening of each document with one of the ids, and why each of the others is not there."""
    folder, manifest = output = inspector.output
    if not any(source["id_column"] for source in manifest.config["sources"]):
        raise ShardmillError("This job kept no ids. Set a source's `id_column`, or look a document up by position.")
    places, seen = [], Counter[str | None]()
    given = stored_ids(ids, manifest.config["sources"])
    for one in by_name(output, runner, given):
        if one.start < one.stop and seen[name := given[(one.id or "").strip()]] < MAX_PLACES:
            seen[name] += 1
            places.append(inspector.opening(one.document, one.start, one.stop))
    absent = [
        {"id": one.id, "reason": f"taken down on {one.date}: {one.reason}"}
        for one in read_takedowns(folder)
        if one.id in ids
    ]
    absent += [one | {"id": given[one["id"]]} for one in removals_with(*output, "id", given)]
    unknown = [name for name in ids if name not in seen and not any(one["id"] == name for one in absent)]
    if len(unknown) == len(ids):
        raise ShardmillError(
            f"No document in {folder} has the id {ids[0]!r}. It may have been skipped, not needed, or taken down "
            "as a copy."
        )
    return {"places": places, "removed": absent, "unknown": unknown}


def read_state(path: str) -> Mapping[str, Any]:
    """A loader's, as JSON or in a checkpoint of PyTorch."""
    try:
        if zipfile.is_zipfile(path):
            import torch

            stored = torch.load(path, map_location="meta", weights_only=True)
        else:
            with open(path, "rb") as file:
                stored = json.load(file)
    except Exception as error:  # PyTorch raises many kinds
        raise ShardmillError(
            f"{path} cannot be read: {first_line(error)}. Save the loader's state_dict() as JSON."
        ) from None
    wanted = {"step", "phases", "global_batch_size", "seed", "shuffle", "drop_last", "length", "stride"}
    for one in (stored, *stored.values()) if isinstance(stored, dict) else ():
        if isinstance(one, dict) and wanted <= one.keys():
            return one
    raise ShardmillError(f"{path} holds no state of shardmill's loader. Save its state_dict() as JSON.")


def _windows(stream: ShardStream, state: Mapping[str, Any]) -> Windows:
    ways: tuple[Literal["drop", "pad"], ...] = "drop", "pad"
    for last in ways:
        windows = Windows(stream, state["length"], stride=state.get("stride"), last=last, labels=True, pad_id=0)
        windows = windows.selected(json.loads(selection := state.get("selection", "[]")))
        known = list(state.get("phases", ()))
        if windows.identities[: len(known)] == known and json.dumps(windows.selection) == selection:
            return windows
    raise ShardmillError(
        "The state is not of all sources of this split, as they are now. Check the output, and --split."
    )


def _documents_in(reader: Reader, start: int, stop: int) -> Iterator[Row]:
    while start < stop:
        row = reader.stream.document_at(start)
        end = min(stop, reader.manifest.position(row["shard"], row["offset"]) + row["length"])
        if start < end:
            yield row | reader.origin(start, row) | {"tokens": end - start}
        else:
            end = start + int(np.argmin(np.append(reader.stream.padding(start, stop), False)))
        start = end


def step_documents(output: Output, split: str, step: int | None, state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` is a loader's, or has at least its length, batch size and seed. By default, the step is its next."""
    reader, windows = Reader(output), _windows(stream := ShardStream([output], split), state)
    settings = {name: state[name] for name in ("seed", "shuffle", "drop_last") if name in state}
    sampler = WindowSampler(windows.phase_sizes, state["global_batch_size"], epochs=None, **settings)
    step, origin = state["step"] if step is None else step, Origin(*state.get("origin", ()))
    if step < origin.step:
        raise ShardmillError(f"The batch size changed at step {origin.step:,}. Give a state from before that.")
    sampler.start_at(step, origin)
    documents = []
    for number, window in enumerate(next(iter(sampler))):
        first, last = windows.start(window), min(len(stream), windows.start(window) + windows.length) - 1
        ends = [output.manifest.position(*output.manifest.locate_in_split(split, at)) for at in (first, last)]
        found = _documents_in(reader, ends[0], ends[1] + 1)
        documents += [{"window": number, "position": first} | one for one in found]
    return {"step": step, "documents": documents}
