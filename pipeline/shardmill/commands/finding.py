"""Finds where some documents lie in the shards: by their ids, and then their exact copies under other ids."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from shardmill.commands.documents import Reader, each_shard
from shardmill.engines.runner import Runner
from shardmill.loader.shards import Output
from shardmill.output.index import FILES, TAKEN_DOWN, Row, column_or, origins_in, read_index
from shardmill.texts import take


class Origin(NamedTuple):
    source: str
    file: str
    row: int

    @classmethod
    def of(cls, row: Row, prefix: str = "") -> "Origin":
        return cls(*(row[prefix + name] for name in cls._fields))


class Stretch(NamedTuple):
    """Some of an input row's tokens. It is empty where an index's row only names it."""

    origin: Origin
    id: str | None
    document: Row  # of the index
    start: int  # a position
    stop: int


def _stretches(document: Row, position: int, is_joined: bool) -> Iterator[Stretch]:
    first, stop, own = position - document.get("start", 0), position + document["length"], Origin.of(document)
    yield Stretch(own, document["id"], document, position, position if is_joined else stop)
    for one in document[FILES] if is_joined else ():
        low, high = max(position, first + one["start"]), min(stop, first + one["start"] + one["length"])
        yield Stretch(Origin.of(document | one), one["id"], document, low, max(low, high))


@dataclass(frozen=True)
class _ByName:
    output: Output
    ids: frozenset[str]
    origins: frozenset[Origin]

    def _are_wanted(self, ids: Any, *origins: Any) -> NDArray[np.bool_]:
        found = pc.is_in(pc.utf8_trim_whitespace(ids), pa.array(self.ids, pa.string()))
        if self.origins:
            wanted = origins_in(*map(pa.array, zip(*self.origins, strict=True)))
            found = pc.or_(found, pc.is_in(origins_in(*origins), wanted))
        return found.to_numpy(zero_copy_only=False)

    def __call__(self, shard: int) -> list[Stretch]:
        folder, manifest = self.output
        index = read_index(folder, shard).combine_chunks()
        ids, sources, *origins = (index[name].combine_chunks() for name in ("id", "source", "file", "row"))
        rows = np.flatnonzero(self._are_wanted(ids, sources, *origins))
        if FILES in index.schema.names:
            lists = index[FILES].combine_chunks()
            owners, (files, numbers, ids, *_) = pc.list_parent_indices(lists).to_numpy(), lists.flatten().flatten()
            rows = np.union1d(rows, owners[self._are_wanted(ids, take(sources, owners), files, numbers)])
        joined = {one["name"] for one in manifest.config["sources"] if one.get("join")}
        return [
            one
            for row in take(index, rows).to_pylist()
            for one in _stretches(row, manifest.position(shard, row["offset"]), row["source"] in joined)
            if (one.id or "").strip() in self.ids or one.origin in self.origins
        ]


def _in_order(found: Iterable[tuple[int, list[Stretch]]]) -> list[Stretch]:
    return [one for _, own in sorted(found, key=lambda pair: pair[0]) for one in own]


def by_name(output: Output, runner: Runner, ids: Collection[str], origins: Collection[Origin] = ()) -> list[Stretch]:
    return _in_order(each_shard(runner, output, _ByName(output, frozenset(ids), frozenset(origins)), "find"))


def tokens_by_origin(reader: Reader, stretches: Sequence[Stretch]) -> dict[Origin, NDArray[Any]]:
    """Of one copy of each."""
    pieces = defaultdict[Origin, dict[int, tuple[int, int]]](dict)
    for one in stretches:
        if one.start < one.stop:
            pieces[one.origin].setdefault(one.document.get("start", 0), (one.start, one.stop))
    return {origin: reader.tokens([own[start] for start in sorted(own)]) for origin, own in pieces.items()}


def _digest(tokens: NDArray[Any]) -> bytes:
    return xxh3_128_digest(tokens.astype(np.uint32).data)


@dataclass(frozen=True)
class _ByTokens:
    reader: Reader
    lengths: list[int]  # of the first pieces
    digests: frozenset[bytes]

    def __call__(self, shard: int) -> list[tuple[Origin, bytes]]:
        begun = self.reader.begun(shard)
        is_gone = column_or(begun.index, TAKEN_DOWN, False).to_numpy(zero_copy_only=False)
        rows = np.flatnonzero(np.isin(begun.lengths, self.lengths) & ~is_gone).tolist()
        digests = ((row, _digest(self.reader.tokens(begun.spans(row)))) for row in rows)
        return [
            (Origin.of(begun.index[row : row + 1].to_pylist()[0]), one) for row, one in digests if one in self.digests
        ]


def exact_copies(reader: Reader, runner: Runner, tokens: dict[Origin, NDArray[Any]]) -> dict[Origin, Origin]:
    """For each, the document that it is a copy of. Only those of the same length are read."""
    digests = {_digest(ids): origin for origin, ids in tokens.items()}
    lengths = sorted({min(len(ids), reader.manifest.pack or len(ids)) for ids in tokens.values()})
    found = each_shard(
        runner, Output(reader.folder, reader.manifest), _ByTokens(reader, lengths, frozenset(digests)), "copies"
    )
    return {origin: digests[digest] for _, own in found for origin, digest in own if origin not in tokens}
