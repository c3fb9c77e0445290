"""Writes a shard, with its index and the files that its format has beside it."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.output.files import File
from shardmill.output.folder import Naming, index_path
from shardmill.output.formats import EDGES, FORMATS, Contents
from shardmill.output.manifest import Shard
from shardmill.output.rows import group_tokens, rows_chunks
from shardmill.output.takedowns import read_gaps
from shardmill.parts.batches import CHUNK_TOKENS, Stretches
from shardmill.shards.arrangement import Arrangement
from shardmill.shards.gaps import filled
from shardmill.shards.listing import IndexedSources, Listing
from shardmill.storage import Location
from shardmill.texts import take
from shardmill.tokenizer.controls import UNTRAINED


def _edges(shard: Arrangement) -> NDArray[np.int64]:
    return np.union1d(np.append(shard.places, shard.tokens), shard.places + shard.sizes)


def _edge_bits(shard: Arrangement) -> Iterator[NDArray[np.uint8]]:
    edges = _edges(shard)
    is_padding = ~np.isin(edges[:-1], shard.places)
    for first in range(0, shard.tokens, CHUNK_TOKENS):
        stop = min(shard.tokens, first + CHUNK_TOKENS)
        low, high = np.searchsorted(edges, first, "right") - 1, np.searchsorted(edges, stop)
        bits, own = np.zeros((stop - first, 2), bool), edges[low : high + 1] - first
        bits[own[:-1][own[:-1] >= 0], 0] = True
        bits[:, 1] = np.repeat(is_padding[low:high], np.diff(np.clip(own, 0, stop - first)).astype(np.int64))
        yield np.packbits(bits)


def _counted(masks: Iterable[Any], counts: list[int]) -> Iterable[Any]:
    for mask in masks:
        counts.append(int(np.count_nonzero(mask)))
        yield mask


@dataclass(frozen=True)
class ShardWriter:
    out: Location
    naming: Naming
    dtype: str
    sources: IndexedSources
    pack: int | None
    pad: int
    tokenizer: str | None  # its name, for a format that records one
    edition: int
    gaps: tuple[Location, str] | None = None  # their file, and its hash

    def paths_of(self, stem: str, number: int, has_mask: bool) -> list[str]:
        kind = FORMATS[self.naming.format]
        suffixes = [
            kind.suffix,
            *kind.sidecars,
            *([kind.mask_suffix] if has_mask else []),
            *([EDGES] if self.pack else []),
            kind.rows_suffix or kind.suffix,
        ]
        return [*(stem + suffix for suffix in dict.fromkeys(suffixes)), index_path(number)]

    def _with_gaps(self, shard: Arrangement) -> tuple[Arrangement, Listing]:
        gaps = read_gaps(*self.gaps).table if self.gaps else None
        if gaps is None or not len(own := take(gaps, np.flatnonzero(gaps["shard"].to_numpy() == shard.number))):
            gaps = own = None
        return shard._replace(gaps=own), Listing(shard, self.sources, bool(self.pack), gaps)

    def _chunks(self, shard: Arrangement, dtype: Any, size: int = CHUNK_TOKENS) -> Iterator[NDArray[Any]]:
        width = shard.documents.dtype.itemsize
        addresses = shard.skips * width
        addresses += shard.documents.table["tokens_at"]
        stretches = Stretches(addresses, shard.sizes, shard.places, shard.documents.dtype)
        chunks = stretches.chunks(shard.tokens, dtype, size, self.pad | UNTRAINED if self.pack else None)
        return chunks if shard.gaps is None else filled(chunks, shard.gaps)

    def _ids(self, shard: Arrangement, has_mask: bool) -> Iterator[NDArray[Any]]:
        dtype = np.dtype(self.dtype).newbyteorder("<")
        if not has_mask:
            return self._chunks(shard, dtype)
        return ((chunk & UNTRAINED - 1).astype(dtype, copy=False) for chunk in self._chunks(shard, np.uint32))

    def _rows(self, shard: Arrangement) -> Iterator[bytes]:
        assert self.pack is not None
        flagged = self._chunks(shard, np.uint32, group_tokens(self.pack))
        pairs = ((chunk & UNTRAINED - 1, (chunk < UNTRAINED).view(np.uint8)) for chunk in flagged)
        return rows_chunks(pairs, _edges(shard), self.pack, self.naming.format, self.edition)

    def write(self, shard: Arrangement, stem: str, has_mask: bool, phase: str | None) -> Shard:
        kind, width, write = FORMATS[self.naming.format], np.dtype(self.dtype).itemsize, partial(File.write, self.out)
        shard, listing = self._with_gaps(shard)
        bounds = np.append(shard.places, shard.tokens).astype(np.uint32)
        contents = Contents(bounds, width, listing.tables, self.tokenizer)
        others, trained = [write(stem + suffix, make(contents)) for suffix, make in kind.sidecars.items()], list[int]()
        index = write(index_path(shard.number), listing.index())
        if has_mask:
            masks = ((chunk < UNTRAINED).view(np.uint8) for chunk in self._chunks(shard, np.uint32))
            others.append(write(stem + kind.mask_suffix, _counted(masks, trained)))
        if self.pack:
            others.append(write(stem + EDGES, _edge_bits(shard)))
        tokens: Iterable[Any] = itertools.chain([kind.header(shard.tokens, width)], self._ids(shard, has_mask))
        if kind.rows_suffix == kind.suffix:
            tokens = self._rows(shard)
        elif kind.rows_suffix:
            others.append(write(stem + kind.rows_suffix, self._rows(shard)))
        amounts = listing.amounts()
        return Shard(
            split=shard.split,
            tokens=shard.tokens,
            documents=sum(amount.documents for amount in amounts.values()),
            ends_with_cut=shard.ends_with_cut,
            sources=amounts,
            phase=phase,
            files=[write(stem + kind.suffix, tokens, uncached=True), *others, index],  # the tokens appear last
            mask=stem + kind.mask_suffix if has_mask else None,
            trained_tokens=sum(trained) if has_mask else None,
            pieces=len(shard.sizes) if self.pack else None,
        )
