"""One shard's tokens and index, behind caches that all streams of a process share."""

import functools
import mmap
import resource
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.output.checks import Check, tokens_check
from shardmill.output.files import File
from shardmill.output.folder import OutputFolder
from shardmill.output.formats import EDGES, FORMATS
from shardmill.output.manifest import Manifest

MOST_MAPS = 1024
BLOCK_TOKENS = 1 << 16
CACHED_BLOCKS = 512
CACHED_INDEXES = CACHED_ROW_GROUPS = 128
PADDING = -1  # in place of a source's number


def damaged(folder: OutputFolder, file: File, problem: str) -> ShardmillError:
    return ShardmillError(f"{folder / file.path}: {problem}. Run `shardmill verify`, then the job again.")


class ShardFiles:
    def __init__(self, folder: OutputFolder, manifest: Manifest, number: int) -> None:
        self.folder, self.manifest, self.number = folder, manifest, number
        self.entry = manifest.shards[number]
        self.dtype = np.dtype(manifest.dtype).newbyteorder("<")
        self._last_read, self._group_tokens, self._checked = (0, 0), 0, set[str]()
        self._mask = next((one for one in self.entry.files if one.path == self.entry.mask), None)
        self._edges = next((one for one in self.entry.files if one.path.endswith(EDGES)), None)

    def check(self, file: File) -> None:
        if file.path not in self._checked:
            check = tokens_check(self.manifest, self.entry) if file is self.entry.tokens_file else Check(file)
            if check.fails(self.folder.location):
                raise damaged(self.folder, file, "it does not begin as it should")
            self._checked.add(file.path)

    def _bytes(self, file: File, start: int, stop: int) -> NDArray[np.uint8]:
        data = (self.folder / file.path).read(start, stop)
        if len(data) != stop - start:
            raise damaged(self.folder, file, "it is cut short")
        if data[:1] == data[-1:] == b"\0" and data == bytes(len(data)):
            self.check(file)
        return np.frombuffer(data, np.uint8)

    @property
    def header_bytes(self) -> int:
        return len(FORMATS[self.manifest.format].header(0, self.dtype.itemsize))

    def fetch(self, start: int, stop: int) -> NDArray[Any]:
        if self.manifest.format == "parquet":
            return self._from_row_groups(start, stop)
        file, width = self.entry.tokens_file, self.dtype.itemsize
        return self._bytes(file, self.header_bytes + start * width, self.header_bytes + stop * width).view(self.dtype)

    def _from_row_groups(self, start: int, stop: int) -> NDArray[Any]:
        size = len(_row_group(self, 0)) if not self._group_tokens else self._group_tokens
        self._group_tokens, groups = size, range(start // size, -(-stop // size))
        return np.concatenate([_row_group(self, at)[max(0, start - at * size) : stop - at * size] for at in groups])

    def mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        return self._bytes(self._mask, start, stop).view(bool) if self._mask else np.ones(stop - start, bool)

    def edges(self, start: int, stop: int) -> NDArray[np.bool_]:
        """Of a packed shard. For each token: whether a piece or padding starts there, and whether it is padding."""
        if self._edges:
            bits = np.unpackbits(self._bytes(self._edges, start // 4, -(-stop // 4))).view(bool).reshape(-1, 2)
            return bits[start % 4 :][: stop - start]
        bounds, sources, _ = stretches_of(self)  # in an output of release 0.2
        own = slice(int(np.searchsorted(bounds, start, "right")) - 1, int(np.searchsorted(bounds, stop)))
        found, starts = np.zeros((stop - start, 2), bool), bounds[own] - start
        found[starts[starts >= 0], 0] = True
        found[:, 1] = np.repeat(
            sources[own] == PADDING, np.diff(np.clip(bounds[own.start : own.stop + 1], start, stop)).astype(np.int64)
        )
        return found

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """A short remote read that goes on from the last fetches whole blocks, which serve those that follow it."""
        if self.manifest.format == "parquet":
            return self.fetch(start, stop)
        if not self.folder.location.remote:
            return mapped(self)[start:stop]
        last_start, last_stop = self._last_read
        self._last_read = start, stop
        if stop - start > BLOCK_TOKENS or not last_start <= start <= last_stop:
            return self.fetch(start, stop)
        first, last = start // BLOCK_TOKENS, (stop - 1) // BLOCK_TOKENS
        blocks = _block(self, first) if first == last else np.concatenate([_block(self, first), _block(self, last)])
        return blocks[start - first * BLOCK_TOKENS : stop - first * BLOCK_TOKENS]

    def index(self, columns: list[str] | None = None) -> Any:
        from shardmill.output.index import read_index  # here, since it imports pyarrow

        return read_index(self.folder, self.number, columns)


def _most_maps() -> int:
    """Each map holds a file descriptor, and the program needs most of those for itself."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MOST_MAPS if limit == resource.RLIM_INFINITY else min(MOST_MAPS, limit // 4)


@functools.lru_cache(_most_maps())
def mapped(shard: ShardFiles) -> NDArray[Any]:
    file = shard.entry.tokens_file
    location = shard.folder / file.path
    if problem := file.size_problem(location.stat()):
        raise damaged(shard.folder, file, problem)
    shard.check(file)
    with open(location.url, "rb") as opened:
        # A plain array over the map slices several times faster than np.memmap does.
        memory = mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(memory, shard.dtype, offset=shard.header_bytes)


@functools.lru_cache(CACHED_BLOCKS)
def _block(shard: ShardFiles, block: int) -> NDArray[Any]:
    return shard.fetch(block * BLOCK_TOKENS, min((block + 1) * BLOCK_TOKENS, shard.entry.tokens))


@functools.lru_cache(CACHED_ROW_GROUPS)
def _row_group(shard: ShardFiles, number: int) -> NDArray[Any]:
    from shardmill.output.curated import opened

    with opened(shard.folder / shard.entry.tokens_file.path) as file:
        rows = file.read_row_group(number, ["input_ids"], use_threads=False)["input_ids"]
    return rows.combine_chunks().flatten().to_numpy().astype(shard.dtype)


class Stretches(NamedTuple):
    """A shard's documents, or the stretches of them that lie in it. The first may have begun in an earlier shard."""

    bounds: NDArray[np.int64]
    sources: NDArray[np.int32]  # numbers, in the manifest's order; or PADDING
    carried: int  # 1 if the first began earlier


@functools.lru_cache(CACHED_INDEXES)
def stretches_of(shard: ShardFiles) -> Stretches:
    from shardmill.texts import as_numpy  # here, since it imports pyarrow

    index, names = shard.index(["source", "offset", "length"]), list(shard.manifest.sources)
    coded = index["source"].combine_chunks().dictionary_encode()
    sources = np.array([names.index(name) for name in coded.dictionary.to_pylist()], np.int32)[as_numpy(coded.indices)]
    bounds = np.append(as_numpy(index["offset"]), shard.entry.tokens)
    if shard.manifest.pack:
        ends = bounds[:-1] + as_numpy(index["length"])
        padded = np.flatnonzero(ends < bounds[1:])
        return Stretches(np.insert(bounds, padded + 1, ends[padded]), np.insert(sources, padded + 1, PADDING), 0)
    if not bounds[0]:
        return Stretches(bounds, sources, 0)
    listed = np.bincount(sources, np.diff(bounds), len(names))
    owner = next(name for name, amount in shard.entry.sources.items() if amount.tokens > listed[names.index(name)])
    return Stretches(np.append(0, bounds), np.append(np.int32(names.index(owner)), sources), 1)


class SourceRuns(NamedTuple):
    """Where one source's stretches lie: in the shard, and among that source's tokens there."""

    offsets: NDArray[np.int64]
    starts: NDArray[np.int64]  # one more than there are runs
    carried: int


@functools.lru_cache(CACHED_INDEXES)
def runs_of(shard: ShardFiles, source: str) -> SourceRuns:
    bounds, sources, carried = stretches_of(shard)
    name, group = (source, None) if source in shard.manifest.sources else shard.manifest.groups[source]
    own = sources == list(shard.manifest.sources).index(name)
    if group is not None:
        listed = np.flatnonzero(sources != PADDING)[carried:]
        own[listed] &= shard.index(["group"])["group"].to_numpy() == group
        own[:carried] = np.diff(bounds)[listed][own[listed]].sum() < shard.entry.sources[name].groups[group]
    return SourceRuns(bounds[:-1][own], np.append(0, np.cumsum(np.diff(bounds)[own])), carried if own[0] else 0)
