"""A packed shard as a table with labels, in the columns by which each trainer keeps documents apart."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.hashing import fingerprint
from shardmill.output.folder import SAVED_INDEX, SAVED_INFO, SAVED_SPLITS, SAVED_STATE
from shardmill.output.index import Outlet, parquet_chunks
from shardmill.output.manifest import Shard

IGNORED = -100
GROUP_TOKENS = 1 << 18
Numbers = NDArray[np.int64]


class Packed(NamedTuple):
    """Some whole rows."""

    tokens: NDArray[Any]
    mask: NDArray[Any]
    edges: Numbers  # where each document or stretch of padding starts, and the end
    length: int  # of a row

    @property
    def rows(self) -> Numbers:
        return np.arange(0, len(self.tokens) + 1, self.length)

    @property
    def labels(self) -> NDArray[np.int32]:
        labels = np.where(self.mask, self.tokens.astype(np.int32), np.int32(IGNORED))
        labels[self.edges[:-1]] = IGNORED  # nothing predicts a document's first token
        return labels

    @property
    def positions(self) -> Numbers:
        return np.arange(len(self.tokens)) - self.spread(self.edges[:-1])

    @property
    def are_documents(self) -> NDArray[np.bool_]:
        """For each stretch. Only padding has nothing to train on."""
        return np.logical_or.reduceat(self.mask, self.edges[:-1])

    def spread(self, values: NDArray[Any]) -> NDArray[Any]:
        """From a value for each stretch to one for each token."""
        return np.repeat(values, np.diff(self.edges))


def group_tokens(length: int) -> int:
    """Of a row group."""
    return max(1, GROUP_TOKENS // length) * length


def _lists(bounds: NDArray[Any], values: NDArray[Any]) -> Any:
    arrays = (np.ascontiguousarray(one, np.int32) for one in (bounds, values))
    return pa.ListArray.from_arrays(
        *(pa.Array.from_buffers(pa.int32(), len(one), [None, pa.py_buffer(one)]) for one in arrays)
    )


def _for_transformers(packed: Packed, edition: int) -> dict[str, Any]:
    columns = {
        "input_ids": _lists(packed.rows, packed.tokens),
        "labels": _lists(packed.rows, packed.labels),
        "seq_lengths": _lists(np.searchsorted(packed.edges, packed.rows), np.diff(packed.edges)),
    }
    return columns | ({"position_ids": _lists(packed.rows, packed.positions)} if edition > 1 else {})


def _for_axolotl(packed: Packed, _: int) -> dict[str, Any]:
    """It keeps apart only what it has packed itself, so each document is a row. One without a label is no use."""
    kept = np.logical_or.reduceat((labels := packed.labels) != IGNORED, packed.edges[:-1])
    bounds, own = np.append(0, np.cumsum(np.diff(packed.edges)[kept])), packed.spread(kept)
    columns = {"input_ids": packed.tokens[own], "attention_mask": np.ones(bounds[-1]), "labels": labels[own]}
    return {name: _lists(bounds, values) for name, values in columns.items()}


def _for_llama_factory(packed: Packed, _: int) -> dict[str, Any]:
    """Its attention mask numbers a row's documents from 1, and is 0 at padding."""
    firsts = np.searchsorted(packed.edges, packed.edges[:-1] // packed.length * packed.length)
    numbers = (np.arange(len(firsts)) - firsts + 1) * packed.are_documents
    columns = {
        "input_ids": packed.tokens,
        "attention_mask": packed.spread(numbers),
        "position_ids": packed.positions,
        "labels": packed.labels,
    }
    return {name: _lists(packed.rows, values) for name, values in columns.items()}


COLUMNS = {"parquet": _for_transformers, "axolotl": _for_axolotl, "llama-factory": _for_llama_factory}


def rows_table(packed: Packed, format: str, edition: int) -> Any:
    return pa.table(COLUMNS[format](packed, edition), metadata={"shardmill.format_version": "1"})


def edges_between(edges: NDArray[Any], start: int, stop: int) -> Numbers:
    low, high = np.searchsorted(edges, np.array([start, stop], edges.dtype))
    return edges[low : high + 1].astype(np.int64) - start


def _stream_chunks(schema: Any, tables: Iterable[Any]) -> Iterator[bytes]:
    outlet = Outlet()
    with pa.ipc.new_stream(outlet, schema) as writer:
        for table in tables:
            writer.write_table(table)
            yield outlet.drain()
    yield outlet.drain()


def rows_chunks(
    groups: Iterable[tuple[NDArray[Any], NDArray[Any]]], edges: NDArray[Any], length: int, format: str, edition: int
) -> Iterator[bytes]:
    """`groups` are each row group's tokens and mask."""
    starts = range(0, int(edges[-1]), group_tokens(length))
    tables = (
        rows_table(Packed(tokens, mask, edges_between(edges, start, start + len(tokens)), length), format, edition)
        for start, (tokens, mask) in zip(starts, groups, strict=True)
    )
    first = next(tables)
    if format == "llama-factory":
        return _stream_chunks(first.schema, itertools.chain([first], tables))
    options = {"use_dictionary": False, "write_statistics": False, "compression": "snappy", "write_batch_size": 1 << 16}
    return parquet_chunks(first.schema, itertools.chain([first], tables), **options)


def saved_dataset_files(shards: Sequence[Shard]) -> dict[str, bytes]:
    """By path: what makes the Arrow files a folder that `datasets.load_from_disk` opens."""
    files: dict[str, Any] = {SAVED_INDEX: {"splits": []}}
    for split, name in SAVED_SPLITS.items():
        if own := [
            one for shard in shards if shard.split == split for one in shard.files if one.path.endswith(".arrow")
        ]:
            files[SAVED_INDEX]["splits"].append(name)
            files[f"{name}/{SAVED_INFO}"] = {}
            files[f"{name}/{SAVED_STATE}"] = {
                "_data_files": [{"filename": one.path.rpartition("/")[2]} for one in own],
                "_fingerprint": fingerprint([one.sha256 for one in own]),
                "_format_columns": None,
                "_format_kwargs": {},
                "_format_type": None,
                "_output_all_columns": False,
                "_split": name,
            }
    return {path: json.dumps(value, indent=2).encode() for path, value in files.items()}
