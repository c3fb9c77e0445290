"""An output's documents, whole, for the commands that go through them shard by shard."""

import functools
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.engines.runner import Runner
from shardmill.errors import raise_if_error
from shardmill.loader.shards import Output, ShardStream
from shardmill.mixture.slices import Numbers
from shardmill.output.folder import OutputFolder
from shardmill.output.index import COPY, FILES, TAKEN_DOWN, Row, column_or, origins_in, read_index
from shardmill.output.takedowns import read_gaps
from shardmill.shards.packing import most_group_tokens
from shardmill.texts import as_numpy, joined_with, spans, starts_of, take

T = TypeVar("T")
Span = tuple[int, int]  # positions, which count through all shards
PLACE = ("source", "file", "row", "id")
CHUNK_TOKENS, REMOTE_CHUNK_TOKENS = 1 << 19, 1 << 21  # what stays in a cache; what is worth a request


def each_shard(runner: Runner, output: Output, work: Callable[[int], T], stage: str) -> Iterator[tuple[int, T]]:
    """In the order in which they finish."""
    shards, load = output.manifest.shards, Load(output.folder.location.remote)
    with (
        runner.meter(stage, len(shards)) as meter,
        closing(runner.outcomes(work, range(len(shards)), len(shards), load)) as done,
    ):
        for number, outcome in done:
            meter.advance(1, 0, shards[number].tokens)
            yield number, raise_if_error(outcome)


def _names(index: Any) -> list[bytes]:
    origins = origins_in(*(index[name].combine_chunks() for name in PLACE[:3]))
    return joined_with(b"\0", [origins, column_or(index, COPY, 0).cast(pa.string())], len(index)).to_pylist()


@functools.lru_cache(256)
def _later_pieces(folder: OutputFolder, shard: int, sha256: str) -> dict[tuple[bytes, int], tuple[int, int, Any]]:
    """The offset, length and files of each, by its document's name and its start there."""
    index = read_index(folder, shard)
    index = take(index, np.flatnonzero(as_numpy(index["start"])))
    starts, offsets, lengths = (index[name].to_pylist() for name in ("start", "offset", "length"))
    files = index[FILES] if FILES in index.schema.names else pa.nulls(len(index))
    return dict(zip(zip(_names(index), starts, strict=True), zip(offsets, lengths, files, strict=True), strict=True))


class Piece(NamedTuple):
    start: int  # a position
    stop: int
    files: Any  # as the index lists them


class Begun(NamedTuple):
    """The documents that begin in a shard."""

    index: Any
    firsts: Numbers  # positions
    lengths: Numbers
    later: dict[int, list[Piece]]  # by row: the other pieces of one that is packed

    def spans(self, row: int) -> list[Span]:
        first = int(self.firsts[row]), int(self.firsts[row] + self.lengths[row])
        return [first, *((one.start, one.stop) for one in self.later.get(row, ()))]

    def files(self, row: int) -> list[Row]:
        """Those that were joined into it."""
        if FILES not in self.index.schema.names:
            return []
        lists = [self.index[FILES][row], *(one.files for one in self.later.get(row, ()))]
        return list({file["start"]: file for listed in lists for file in listed.as_py() or ()}.values())

    def position(self, row: int, token: int) -> int:
        for start, stop in self.spans(row):
            if token < stop - start:
                break
            token -= stop - start
        return start + token


class Reader:
    """Can be sent to workers."""

    def __init__(self, output: Output) -> None:
        self.folder, self.manifest = output
        self.stream = ShardStream([output], "all")

    def _pieces_after(self, name: bytes, shard: int, pack: int) -> Iterator[Piece]:
        """They lie in the group that the document was packed with."""
        manifest, start, length = self.manifest, 0, pack
        reach = -(-most_group_tokens(pack) // manifest.shard_tokens) + 1
        while length == pack:
            start, near = start + pack, range(max(0, shard - reach), min(len(manifest.shards), shard + reach + 1))
            for at in sorted(near, key=lambda one: abs(one - shard)):
                if found := _later_pieces(self.folder, at, manifest.shards[at].files[-1].sha256).get((name, start)):
                    break
            else:
                return
            shard, first, length = at, manifest.position(at, found[0]), found[1]
            yield Piece(first, first + length, found[2])

    def begun(self, shard: int) -> Begun:
        index, pack, later = read_index(self.folder, shard), self.manifest.pack, {}
        if pack:
            index = take(index, np.flatnonzero(as_numpy(index["start"]) == 0))
            long = np.flatnonzero(as_numpy(index["length"]) == pack)
            names = zip(long.tolist(), _names(take(index, long)), strict=True)
            later = {row: list(self._pieces_after(name, shard, pack)) for row, name in names}
        return Begun(index, as_numpy(index["offset"]) + self.manifest.position(shard), as_numpy(index["length"]), later)

    def tokens(self, spans: list[Span]) -> NDArray[Any]:
        return np.concatenate(self.stream.read_many(spans))

    def chunks(self, begun: Begun) -> Iterator[tuple[int, NDArray[Any], Numbers]]:
        """The first row of each, its documents' ids, and their bounds there."""
        lengths = begun.lengths.copy()
        for row, pieces in begun.later.items():
            lengths[row] += sum(one.stop - one.start for one in pieces)
        most = REMOTE_CHUNK_TOKENS if self.folder.location.remote else CHUNK_TOKENS
        for first, stop in spans(bounds := starts_of(lengths), most):
            low, high = int(begun.firsts[first]), int(begun.firsts[stop - 1] + begun.lengths[stop - 1])
            ids = self.stream.read(low, high)
            if self.manifest.pack:
                wanted = [one for row in range(first, stop) for one in begun.spans(row)]
                far = [(start, end) for start, end in wanted if not low <= start < high]
                others = dict(zip(far, self.stream.read_many(far), strict=True))
                ids = np.concatenate([others.get(one, ids[one[0] - low : one[1] - low]) for one in wanted])
            yield first, ids, bounds[first : stop + 1] - bounds[first]

    def origin(self, position: int, row: Row) -> Row:
        """Of a token in that row of the index: a joined document's own file, or what fills a gap."""
        if row.get(TAKEN_DOWN) and (file := self.manifest.gaps):
            gaps, place = read_gaps(self.folder / file.path, file.sha256).table, self.manifest.locate(position)
            for gap in take(gaps, np.flatnonzero(as_numpy(gaps["shard"]) == place.shard)).to_pylist():
                if 0 <= place.offset - gap["offset"] < len(gap["tokens"]) and gap["from_source"]:
                    return {name: gap[f"from_{name}"] for name in PLACE} | {"fills_a_gap": True}
        start = row.get("start", 0) + position - self.manifest.position(row["shard"], row["offset"])
        files = [one for one in row.get(FILES) or () if one["start"] <= start]
        return {name: (row | (files[-1] if files else {}))[name] for name in PLACE}
