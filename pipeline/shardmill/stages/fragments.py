"""The documents that a run of shards is made from, as they lie in the parts. It keeps a few bytes for each."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.engines.base import cores
from shardmill.stages.layout import RunPlan
from shardmill.stages.parts import BYTE_END, ID_END, ROW, TABLE_STEP, TOKEN_END, Part
from shardmill.storage.checked import read_many
from shardmill.texts import buffers, from_buffers, from_bytes, integers, is_utf8, pooled, spans, starts_of, take

LARGE_READ = 1 << 16  # tokens. Such reads wait for the disk, so several are under way at once

Describe = Callable[[NDArray[Any]], list[Any]]  # gives some documents' source, file, row and id

_fetchers = ThreadPoolExecutor(8 * cores())


class Origin(NamedTuple):
    part: Part
    source: int
    files: tuple[str, ...]
    first_row: int
    row_bits: int  # of a row's number in the part. Those above count through the files


class ShardTask(NamedTuple):
    plan: RunPlan
    origins: dict[int, Origin]  # by use

    def __str__(self) -> str:
        first, last = self.plan.shards[0].number, self.plan.shards[-1].number
        return f"shard {first}" if first == last else f"shards {first} to {last}"


def _short_fragments(fragments: NDArray[np.int64]) -> NDArray[np.int64]:
    rows = [
        (use, first + at, min(TABLE_STEP, count - at))
        for use, first, count in fragments.tolist()
        for at in range(0, count, TABLE_STEP)
    ]
    return np.array(rows, np.int64)


class Fragments:
    """Documents are numbered through the plan's fragments."""

    def __init__(self, task: ShardTask, sources: Sequence[str]) -> None:
        self.task, self.source_names = task, sources
        self.fragments = _short_fragments(task.plan.fragments)
        self.origins = [task.origins[use] for use in self.fragments[:, 0].tolist()]
        self.firsts = starts_of(self.fragments[:, 2])  # each fragment's first document
        self.sources = np.array([origin.source for origin in self.origins])

    def _by_part(self, read: Callable[[Part, list[int]], None], are_large: bool = False) -> None:
        """Calls `read` with a part and the places of some of its fragments, until all are done."""
        by_use: dict[int, list[int]] = {}
        for place, use in enumerate(self.fragments[:, 0].tolist()):
            by_use.setdefault(use, []).append(place)
        groups = [
            places[first:last]
            for places in by_use.values()
            for first, last in spans(starts_of(self.fragments[places, 2]), TABLE_STEP)
        ]
        parts = [self.origins[places[0]].part for places in groups]
        list((_fetchers.map if are_large or parts[0].location.remote else map)(read, parts, groups))

    def read_tables(self) -> tuple[NDArray[np.uint32], NDArray[np.uint32]]:
        """Gives each document's tokens and bytes."""
        count, has_ids = int(self.firsts[-1]), any(origin.part.id_bytes for origin in self.origins)
        lengths, text_sizes = np.empty(count, np.uint32), np.empty(count, np.uint32)
        self.id_sizes = np.empty(count, np.uint32) if has_ids else None
        self.rows = np.empty(count, np.min_scalar_type(max(one.part.last_row for one in self.origins)))
        self.openings = np.empty((len(self.fragments), 2), np.int64)  # where its tokens and its ids start in its part

        def read(part: Part, places: list[int]) -> None:
            for place, table in zip(places, part.tables(self.fragments[places, 1:].tolist()), strict=True):
                own, steps = slice(self.firsts[place], self.firsts[place + 1]), table[1:] - table[:-1]
                lengths[own], text_sizes[own], self.rows[own] = steps[:, TOKEN_END], steps[:, BYTE_END], table[1:, ROW]
                self.openings[place] = table[0, TOKEN_END], table[0, ID_END]
                if self.id_sizes is not None:
                    self.id_sizes[own] = steps[:, ID_END]

        self._by_part(read)
        return lengths, text_sizes

    def tokens(self, starts: NDArray[np.int64], count: int, spare: int = 0) -> NDArray[Any]:
        """The first `count`, where each fragment is at its place in `starts`; and room for `spare` more."""
        tokens, edges = pooled(count + spare, self.origins[0].part.dtype), starts.tolist()

        def stretch(at: int) -> tuple[int, NDArray[Any]]:
            low, high = max(0, edges[at]), min(count, max(0, edges[at + 1]))
            return int(self.openings[at, 0]) + low - edges[at], tokens[low:high]

        self._by_part(lambda part, places: part.read_tokens(map(stretch, places)), count > LARGE_READ * len(edges))
        return tokens

    def _ids(self) -> Any:
        if self.id_sizes is None:
            return None
        offsets = starts_of(self.id_sizes)
        data, edges = np.empty(offsets[-1], np.uint8), offsets[self.firsts].tolist()

        def read(part: Part, places: list[int]) -> None:
            wanted = [(part.ids_at + int(self.openings[at, 1]), data[edges[at] : edges[at + 1]]) for at in places]
            read_many(part.location, wanted)

        self._by_part(read)
        return from_buffers(data, offsets, pa.large_binary())

    def describer(self) -> Describe:
        origins, ids = self.task.origins, self._ids()
        names = from_bytes([file.encode(errors="replace") for origin in origins.values() for file in origin.files])
        first_files = dict(zip(origins, starts_of([len(one.files) for one in origins.values()]).tolist(), strict=False))
        by_fragment = np.array(
            [
                (origin.source, first_files[use], origin.row_bits, origin.first_row)
                for use, origin in zip(self.fragments[:, 0].tolist(), self.origins, strict=True)
            ]
        )
        sources = from_bytes([name.encode() for name in self.source_names])

        def describe(chosen: NDArray[Any]) -> list[Any]:
            source, first_file, row_bits, first_row = by_fragment[np.searchsorted(self.firsts, chosen, "right") - 1].T
            rows = self.rows[chosen].astype(np.int64)
            return [
                take(sources, source),
                take(names, first_file + (rows >> row_bits)),
                integers(first_row + rows % (1 << row_bits)),
                pa.nulls(len(chosen), pa.string()) if ids is None else _as_text(take(ids, chosen)),
            ]

        return describe


def _as_text(ids: Any) -> Any:
    """An empty id is none."""
    if is_utf8(ids) and np.diff(buffers(ids)[1]).all():
        return ids.view(pa.large_string())
    return from_bytes([name.decode(errors="replace").encode() or None for name in ids.to_pylist()])
