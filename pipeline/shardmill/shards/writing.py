"""Writes a shard, with its index and the files that its format has beside it."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.output.curated import table_of
from shardmill.output.files import File
from shardmill.output.folder import Naming, index_path
from shardmill.output.formats import EDGES, FORMATS, Contents
from shardmill.output.index import COPY, GROUP, PACKED_SCHEMA, SCHEMA, index_chunks
from shardmill.output.manifest import Amount, InputFiles, Shard
from shardmill.output.rows import group_tokens, rows_chunks
from shardmill.output.takedowns import read_gaps
from shardmill.parts.batches import CHUNK_TOKENS, Stretches
from shardmill.shards.arrangement import Arrangement
from shardmill.shards.gaps import filled, without_names
from shardmill.shards.labels import label_columns
from shardmill.sources.units import ROW_BITS
from shardmill.storage import Location
from shardmill.texts import Texts, from_bytes, integers, starts_of, take
from shardmill.tokenizer.controls import UNTRAINED

INDEX_ROWS = 1 << 17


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


def paths_for_index(inputs: Mapping[str, InputFiles]) -> tuple[Texts, NDArray[np.int64]]:
    """A writer's `paths` and `first_paths`."""
    paths = [file.path.encode(errors="replace") for one in inputs.values() for file in one.files]
    return from_bytes(paths), starts_of([len(one.files) for one in inputs.values()])


@dataclass(frozen=True)
class ShardWriter:
    out: Location
    naming: Naming
    dtype: str
    sources: Sequence[str]
    paths: Texts  # of all sources' files
    first_paths: NDArray[np.int64]  # by source
    pack: int | None
    pad: int
    tokenizer: str | None  # its name, for a format that records one
    edition: int
    labels: Sequence[Sequence[str]] = ()  # by source: the names of those after the id
    has_copies: bool = False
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

    def _labelled(self, shard: Arrangement) -> Arrangement:
        stops = shard.skips + shard.sizes
        stops[-1] += shard.overhang
        labels = label_columns(shard.documents, self.labels, shard.skips, stops, self.paths, self.first_paths)
        copies = {COPY: integers(shard.documents.table["copy"])} if self.has_copies else {}
        return shard._replace(labels=labels | copies)

    def _origins(self, table: NDArray[Any]) -> dict[str, Any]:
        sources = from_bytes([name.encode() for name in self.sources])
        owners = table["owner"]
        addresses = table["address"]
        return {
            "source": take(sources, owners),
            "file": take(self.paths, self.first_paths[owners] + (addresses >> ROW_BITS)),
            "row": integers(addresses % (1 << ROW_BITS)),
        }

    def _with_gaps(self, shard: Arrangement) -> Arrangement:
        gaps = self.gaps and read_gaps(*self.gaps).table
        if gaps is None or not len(own := take(gaps, np.flatnonzero(gaps["shard"].to_numpy() == shard.number))):
            return shard
        origins = self._origins(shard.documents.table)
        labels = without_names(shard.labels or {}, origins["source"], origins["file"], origins["row"], gaps)
        return shard._replace(labels=labels, gaps=own)

    def _schema(self, shard: Arrangement) -> Any:
        schema = PACKED_SCHEMA if self.pack else SCHEMA
        others = [pa.field(name, values.type) for name, values in (shard.labels or {}).items() if name != "id"]
        return pa.schema([*schema, *others], schema.metadata)

    def _index_tables(self, shard: Arrangement, start: int) -> Iterator[Any]:
        schema = self._schema(shard)
        for first in range(start, len(shard.sizes), INDEX_ROWS):
            table = shard.documents.table[own := slice(first, first + INDEX_ROWS)]
            lengths = shard.sizes[own].copy()
            lengths[-1] += shard.overhang if own.stop >= len(shard.sizes) else 0
            columns = self._origins(table) | {
                "shard": integers(np.full(len(lengths), shard.number)),
                "offset": integers(shard.places[own]),
                "length": integers(lengths),
                "start": integers(shard.skips[own]),
            }
            labels = {name: values[own] for name, values in (shard.labels or {}).items()}
            yield table_of(schema, columns | labels, len(lengths))

    def _amounts(self, shard: Arrangement) -> dict[str, Amount]:
        table, begins = shard.documents.table, shard.skips == 0
        sums = (np.bincount(table["owner"], values) for values in (shard.sizes, begins, table["text_bytes"] * begins))
        found = zip(self.sources, *(one.astype(np.int64).tolist() for one in sums), strict=False)
        amounts = {name: Amount(tokens, documents, size) for name, tokens, documents, size in found if tokens}
        if shard.labels and GROUP in shard.labels:
            columns = {"owner": integers(table["owner"]), GROUP: shard.labels[GROUP], "size": integers(shard.sizes)}
            totals = (
                pa.table(columns).drop_null().group_by(["owner", GROUP], use_threads=False).aggregate([("size", "sum")])
            )
            for row in totals.sort_by(GROUP).to_pylist():
                amounts[self.sources[row["owner"]]].groups[row[GROUP]] = row["size_sum"]
        return amounts

    def _chunks(self, shard: Arrangement, dtype: Any, size: int = CHUNK_TOKENS) -> Iterator[NDArray[Any]]:
        width = shard.documents.dtype.itemsize
        addresses = shard.documents.table["tokens_at"] + shard.skips * width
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
        shard = self._with_gaps(shard if shard.labels else self._labelled(shard))
        bounds = np.append(shard.places, shard.tokens).astype(np.uint32)
        contents = Contents(bounds, width, lambda: self._index_tables(shard, 0), self.tokenizer)
        others, trained = [write(stem + suffix, make(contents)) for suffix, make in kind.sidecars.items()], list[int]()
        carried = int(not self.pack and shard.skips[0] > 0)
        index = write(index_path(shard.number), index_chunks(self._schema(shard), self._index_tables(shard, carried)))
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
        amounts = self._amounts(shard)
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
