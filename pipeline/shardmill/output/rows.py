"""The format `parquet`: a packed shard as rows of input_ids, labels and seq_lengths."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.output.index import parquet_chunks

IGNORED = -100
GROUP_TOKENS = 1 << 18
SCHEMA = pa.schema(
    [(name, pa.list_(pa.int32())) for name in ("input_ids", "labels", "seq_lengths")], {"shardmill.format_version": "1"}
)


def group_tokens(length: int) -> int:
    """Of a row group."""
    return max(1, GROUP_TOKENS // length) * length


def _int32(values: NDArray[Any]) -> Any:
    return pa.Array.from_buffers(pa.int32(), len(values), [None, pa.py_buffer(values.astype(np.int32))])


def rows_table(tokens: NDArray[Any], mask: NDArray[Any], edges: NDArray[np.int64], length: int) -> Any:
    """`edges` are where each document or stretch of padding starts, and the end."""
    labels = np.where(mask, tokens.astype(np.int32), np.int32(IGNORED))
    labels[edges[:-1]] = IGNORED  # nothing predicts a document's first token
    rows = np.arange(0, len(tokens) + 1, length)
    columns = [(rows, tokens), (rows, labels), (np.searchsorted(edges, rows), np.diff(edges))]
    return pa.Table.from_arrays([pa.ListArray.from_arrays(*map(_int32, one)) for one in columns], schema=SCHEMA)


def edges_between(edges: NDArray[Any], start: int, stop: int) -> NDArray[np.int64]:
    low, high = np.searchsorted(edges, np.array([start, stop], edges.dtype))
    return edges[low : high + 1].astype(np.int64) - start


def rows_chunks(
    groups: Iterable[tuple[NDArray[Any], NDArray[Any]]], edges: NDArray[Any], length: int
) -> Iterator[bytes]:
    """`groups` are each row group's tokens and mask."""
    starts = range(0, int(edges[-1]), group_tokens(length))
    tables = (
        rows_table(tokens, mask, edges_between(edges, start, start + len(tokens)), length)
        for start, (tokens, mask) in zip(starts, groups, strict=True)
    )
    return parquet_chunks(
        SCHEMA, tables, use_dictionary=False, write_statistics=False, compression="snappy", write_batch_size=1 << 16
    )
