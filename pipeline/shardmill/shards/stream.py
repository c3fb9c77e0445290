"""A split's shards as one sequence of tokens."""

import functools
import mmap
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError, choices
from shardmill.hashing import fingerprint
from shardmill.manifest import TOKENIZER, Manifest, file_problem, read_manifest, size_problem
from shardmill.shards.formats import FORMATS
from shardmill.storage import Access, Location, locate

if TYPE_CHECKING:
    from shardmill.tokenizer.api import Tokenizer

SPLITS = ("train", "val", "all")
OPEN_SHARDS = 128  # each map holds a file descriptor
BLOCK_TOKENS = 1 << 16
CACHED_BLOCKS = 512
CACHED_INDEXES = 32


class TokenStream(ABC):
    """`len(stream)`, `stream[i]` and `stream[a:b]`. A slice may be a read-only view of a file."""

    dtype: np.dtype[Any]
    identity: str  # changes with any token
    vocab_size: int
    _length: int

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, where: int | slice) -> Any:
        if not isinstance(where, slice):
            at = range(self._length)[operator.index(where)]
            return self.read(at, at + 1)[0]
        start, stop, step = where.indices(self._length)
        if step < 0:
            return self[stop + 1 : start + 1][::step]
        return self.read(start, stop)[::step] if start < stop else np.empty(0, self.dtype)

    @abstractmethod
    def read(self, start: int, stop: int) -> NDArray[Any]:
        """As slicing, for 0 <= start < stop <= len(self)."""

    def document_starts(self, start: int, tokens: NDArray[Any]) -> NDArray[np.int64]:
        """The places in `tokens`, which were read at `start`, at which a document begins."""
        return np.zeros(0, np.int64)

    @property
    def pad_id(self) -> int:
        return 0


class _Synthetic(TokenStream):
    def __init__(self, length: int, vocab_size: int) -> None:
        self._length, self.vocab_size, self.dtype = length, vocab_size, np.dtype(np.uint32)
        self.identity = fingerprint("synthetic", length, vocab_size)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return (np.arange(start, stop) % self.vocab_size).astype(self.dtype)


def synthetic_stream(length: int, vocab_size: int | None = None) -> TokenStream:
    """The ids 0, 1, 2 and on, starting again at `vocab_size`. It is one document, and needs no files."""
    vocab_size = min(max(length, 1), 1 << 31) if vocab_size is None else vocab_size
    if length < 0 or not 0 < vocab_size <= 1 << 32:
        raise ShardmillError(
            f"A stream of {length} tokens from {vocab_size} ids cannot be made. Give positive numbers."
        )
    return _Synthetic(length, vocab_size)


class ShardStream(TokenStream):
    def __init__(self, folder: Location, manifest: Manifest, split: str) -> None:
        """Use `open_shards`."""
        self.manifest = manifest
        self.dtype = np.dtype(manifest["dtype"]).newbyteorder("<")
        self.vocab_size = manifest["tokenizer"]["vocab_size"]
        self._folder = folder
        self._numbers = [at for at, shard in enumerate(manifest["shards"]) if split in ("all", shard["split"])]
        self._shards = [manifest["shards"][at] for at in self._numbers]
        self._shard_tokens = manifest["shard_tokens"]
        self._length = sum(shard["tokens"] for shard in self._shards)
        self._header = len(FORMATS[manifest["format"]].header(0, self.dtype.itemsize))
        self.identity = fingerprint([shard["files"][0]["sha256"] for shard in self._shards])
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_mapped", "_block", "_offsets", "tokenizer")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._mapped = functools.lru_cache(OPEN_SHARDS)(self._map)
        self._block = functools.lru_cache(CACHED_BLOCKS)(self._fetch_block)
        self._offsets = functools.lru_cache(CACHED_INDEXES)(self._read_offsets)

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        from shardmill.tokenizer.api import Tokenizer
        from shardmill.tokenizer.loading import read_spec

        for file in self.manifest["tokenizer"]["files"]:
            if problem := file_problem(self._folder, file):
                raise self._damaged(file, problem)
        return Tokenizer(read_spec(self._folder / TOKENIZER))

    @property
    def pad_id(self) -> int:
        roles = self.tokenizer.roles
        return roles.get("pad", roles.get("eos", 0))

    def _damaged(self, file: Mapping[str, Any], problem: str) -> ShardmillError:
        return ShardmillError(f"{self._folder / file['path']}: {problem}. Run `shardmill verify`, then the job again.")

    def _map(self, shard: int) -> NDArray[Any]:
        file = self._shards[shard]["files"][0]
        location = self._folder / file["path"]
        if problem := size_problem(location.stat(), file):
            raise self._damaged(file, problem)
        with open(location.url, "rb") as opened:
            # A plain array over the map slices several times faster than np.memmap does.
            return np.frombuffer(
                mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ), self.dtype, offset=self._header
            )

    def _fetch(self, shard: int, start: int, stop: int) -> NDArray[Any]:
        file, width = self._shards[shard]["files"][0], self.dtype.itemsize
        data = (self._folder / file["path"]).read(self._header + start * width, self._header + stop * width)
        if len(data) != (stop - start) * width:
            raise self._damaged(file, "it is cut short")
        return np.frombuffer(data, self.dtype)

    def _fetch_block(self, shard: int, block: int) -> NDArray[Any]:
        return self._fetch(shard, block * BLOCK_TOKENS, min((block + 1) * BLOCK_TOKENS, self._shards[shard]["tokens"]))

    def _remote(self, shard: int, start: int, stop: int) -> NDArray[Any]:
        if stop - start > BLOCK_TOKENS:
            return self._fetch(shard, start, stop)
        first, last = start // BLOCK_TOKENS, (stop - 1) // BLOCK_TOKENS
        blocks = (
            self._block(shard, first)
            if first == last
            else np.concatenate([self._block(shard, first), self._block(shard, last)])
        )
        return blocks[start - first * BLOCK_TOKENS : stop - first * BLOCK_TOKENS]

    def read(self, start: int, stop: int) -> NDArray[Any]:
        size = self._shard_tokens
        shard, offset = divmod(start, size)
        end = offset + stop - start
        if end <= size:
            return self._remote(shard, offset, end) if self._folder.remote else self._mapped(shard)[offset:end]
        return np.concatenate(
            [self.read(max(start, edge), min(stop, edge + size)) for edge in range(start - offset, stop, size)]
        )

    def _read_offsets(self, shard: int) -> NDArray[np.int64]:
        from shardmill.shards.index import read_index

        return read_index(self._folder, self._numbers[shard], ["offset"])["offset"].to_numpy()

    def document_starts(self, start: int, tokens: NDArray[Any]) -> NDArray[np.int64]:
        facts, size = self.manifest["tokenizer"], self._shard_tokens
        if facts["separators_reserved"] and facts["begin_token"] != facts["end_token"]:  # so the index is not needed
            if facts["begin_token"] is None:
                return np.flatnonzero(tokens[:-1] == facts["end_token"]) + 1
            return np.flatnonzero(tokens == facts["begin_token"])
        found = []
        for shard in range(start // size, (start + len(tokens) - 1) // size + 1):
            offsets, low = self._offsets(shard), start - shard * size
            found.append(offsets[slice(*np.searchsorted(offsets, [low, low + len(tokens)]))] - low)
        return np.concatenate(found)


def open_shards(
    path: str | os.PathLike[str], split: str = "train", *, storage: Mapping[str, Any] | None = None
) -> ShardStream:
    """The tokens of a finished job, local or on s3://, with its `manifest` and `tokenizer`.

    `split` is "train", "val" or "all". `storage` takes the keys that it has in a config.
    """
    if split not in SPLITS:
        raise ShardmillError(f"There is no split {split!r}. {choices(split, SPLITS)}")
    folder = locate(path, Access(**storage or {}))
    return ShardStream(folder, read_manifest(folder), split)
