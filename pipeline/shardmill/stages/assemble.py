"""Assembles one shard from stretches of parts, and writes it with its index."""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.hashing import permutation
from shardmill.output.files import File
from shardmill.output.folder import Naming, index_path
from shardmill.output.formats import FORMATS, Contents
from shardmill.output.index import SCHEMA, index_bytes
from shardmill.output.manifest import Amount, Shard
from shardmill.records import to_json
from shardmill.stages.layout import ShardPlan
from shardmill.stages.parts import BYTE_END, ROW, TOKEN_END, Part
from shardmill.storage import Location
from shardmill.texts import buffers, from_buffers, from_bytes, integers, pooled, spans, starts_of, take

CHUNK_TOKENS = 1 << 17  # widened, hashed and written while it is in the CPU's cache
INDEX_ROWS = 1 << 17
FETCHES = 8


class Origin(NamedTuple):
    part: Part
    source: int
    files: tuple[str, ...]  # several if each is one document
    first_row: int


class ShardTask(NamedTuple):
    number: int
    plan: ShardPlan
    origins: dict[int, Origin]  # by use

    def __str__(self) -> str:
        return f"shard {self.number}"


class _Assembly:
    """Arrays have an entry for each document of the fragments. `order` lists those in the shard, as they stand."""

    def __init__(self, task: ShardTask, settings: "ShardWriter") -> None:
        self.task, self.plan, self.settings = task, task.plan, settings
        plan = task.plan
        self.origins = [task.origins[key] for key in plan.fragments[:, 0].tolist()]
        self.tables = self._by_part(lambda part, places: part.tables(plan.fragments[places, 1:].tolist()))
        self.fragment = np.repeat(np.arange(len(self.origins)), plan.fragments[:, 2])
        self.starts = starts_of(self._steps(TOKEN_END)) - plan.skip
        self.bounds = np.clip(self.starts, 0, plan.tokens)
        self.order = np.flatnonzero(np.diff(self.bounds))
        if settings.seed is not None:
            inside = (self.starts[self.order] >= 0) & (self.starts[self.order + 1] <= plan.tokens)
            self.order[inside] = self.order[inside][
                permutation(int(inside.sum()), "documents", settings.seed, task.number)
            ]
        self.placed = starts_of(np.diff(self.bounds)[self.order])
        self.carried = int(self.starts[self.order[0]] < 0)  # whether the first began in an earlier shard
        self.sources = np.array([origin.source for origin in self.origins])[self.fragment]

    def _by_part(self, read: Callable[[Part, list[int]], Any]) -> list[Any]:
        """Calls `read` with each part and the places of its fragments. Puts any results in the fragments' order."""
        groups: dict[int, list[int]] = {}
        for place, key in enumerate(self.plan.fragments[:, 0].tolist()):
            groups.setdefault(key, []).append(place)
        parts, found = [self.task.origins[key].part for key in groups], dict[int, Any]()
        with ThreadPoolExecutor(FETCHES) as pool:
            results = (pool.map if parts[0].location.remote else map)(read, parts, groups.values())
            for places, result in zip(groups.values(), results, strict=True):
                found.update(zip(places, result or (), strict=False))
        return [found[place] for place in sorted(found)]

    def _steps(self, column: int) -> NDArray[np.int64]:
        return np.concatenate([np.diff(table[:, column]) for table in self.tables])

    def _gather(self) -> NDArray[Any]:
        tokens = pooled(self.plan.tokens, self.origins[0].part.dtype)
        edges = self.starts[starts_of(self.plan.fragments[:, 2])].tolist()

        def stretch(at: int) -> tuple[int, NDArray[Any]]:
            low, high = max(0, edges[at]), max(0, edges[at + 1])
            return int(self.tables[at][0, TOKEN_END]) + low - edges[at], tokens[low:high]

        self._by_part(lambda part, places: part.read_tokens(map(stretch, places)))
        return tokens

    def chunks(self, dtype: Any) -> Iterator[NDArray[Any]]:
        tokens = self._gather()
        documents = from_buffers(tokens, self.bounds * tokens.itemsize, pa.large_binary())
        for first, last in spans(self.placed, CHUNK_TOKENS):
            if self.settings.seed is None or last == first + 1:
                run = tokens[self.bounds[self.order[first]] : self.bounds[self.order[last - 1] + 1]]
            else:
                data, offsets = buffers(take(documents, self.order[first:last]))
                run = data[: offsets[-1]].view(tokens.dtype)
            for start in range(0, len(run), CHUNK_TOKENS):
                yield run[start : start + CHUNK_TOKENS].astype(dtype, copy=False)

    @cached_property
    def _ids(self) -> Any:
        ids = pa.concat_arrays(self._by_part(lambda part, places: part.ids([self.tables[at] for at in places])))
        if not ids.total_values_length:
            return pa.nulls(len(ids), pa.string())
        return from_bytes([name.decode(errors="replace").encode() or None for name in ids.to_pylist()])

    @cached_property
    def _places(self) -> tuple[Any, NDArray[np.int64], NDArray[np.int64]]:
        """The files' names, and each document's file and row."""
        rows = np.concatenate([table[1:, ROW] for table in self.tables])
        counts = [len(origin.files) for origin in self.task.origins.values()]
        firsts = dict(zip(self.task.origins, starts_of(counts).tolist(), strict=False))
        by_fragment = [
            (firsts[key], len(origin.files) > 1, origin.first_row)
            for key, origin in zip(self.plan.fragments[:, 0].tolist(), self.origins, strict=True)
        ]
        first_file, one_per_file, first_row = np.array(by_fragment, np.int64)[self.fragment].T
        names = [file.encode(errors="replace") for origin in self.task.origins.values() for file in origin.files]
        files = np.where(one_per_file, first_file + rows, first_file)
        return from_bytes(names), files, np.where(one_per_file, 0, first_row + rows)

    def describe(self, first: int = 0, last: int | None = None) -> Any:
        chosen, (names, files, rows) = self.order[first:last], self._places
        columns = [
            take(from_bytes([name.encode() for name in self.settings.sources]), self.sources[chosen]),
            take(names, files[chosen]),
            integers(rows[chosen]),
            take(self._ids, chosen),
            integers(np.full(len(chosen), self.task.number)),
            integers(self.placed[:-1][first:last]),
            integers(np.minimum(self.starts[chosen + 1], self.plan.remaining) - self.starts[chosen]),
        ]
        return pa.Table.from_arrays(
            [column.cast(field.type) for column, field in zip(columns, SCHEMA, strict=True)], schema=SCHEMA
        )

    def amounts(self) -> dict[str, Amount]:
        begun, counts = self.order[self.carried :], {}
        sizes = self._steps(BYTE_END)[begun]
        for source in np.unique(self.sources[self.order]).tolist():
            own = self.sources[begun] == source
            tokens = np.diff(self.placed)[self.sources[self.order] == source].sum()
            counts[self.settings.sources[source]] = Amount(int(tokens), int(own.sum()), int(sizes[own].sum()))
        return counts


@dataclass(frozen=True)
class ShardWriter:
    out: Location
    receipts: Location
    naming: Naming
    dtype: str
    seed: int | None  # None for no shuffle
    sources: Sequence[str]

    def __call__(self, task: ShardTask) -> Shard:
        """Returns the shard's entry in the manifest, and leaves a copy as a receipt for a resumed run."""
        shard, kind, plan = _Assembly(task, self), FORMATS[self.naming.format], task.plan
        stem, dtype = self.naming.stem(task.number, plan.split), np.dtype(self.dtype).newbyteorder("<")

        def content() -> Iterator[Any]:
            yield kind.header(plan.tokens, dtype.itemsize)
            yield from shard.chunks(dtype)

        contents = Contents(shard.placed, dtype.itemsize, shard.describe)
        rows = (
            shard.describe(first, first + INDEX_ROWS) for first in range(shard.carried, len(shard.order), INDEX_ROWS)
        )
        others = [File.write(self.out, stem + suffix, [make(contents)]) for suffix, make in kind.sidecars.items()]
        others.append(File.write(self.out, index_path(task.number), [index_bytes(rows)]))
        entry = Shard(
            split=plan.split,
            tokens=plan.tokens,
            documents=len(shard.order) - shard.carried,
            ends_with_cut=bool(plan.remaining == plan.tokens < shard.starts[shard.order[-1] + 1]),
            sources=shard.amounts(),
            files=[File.write(self.out, stem + kind.suffix, content()), *others],  # the tokens appear last
        )
        (self.receipts / f"{task.number}.json").write(json.dumps(to_json(entry)).encode())
        return entry
