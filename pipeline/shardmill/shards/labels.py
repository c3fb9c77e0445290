"""The index's columns that come from documents' labels: the id, the group, kept columns, and a joined one's files."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.curation.tags import LABEL_END
from shardmill.mixture.slices import Numbers
from shardmill.output.index import FILE, FILES, ROW_BITS
from shardmill.parts.batches import Batch
from shardmill.sources.values import as_text
from shardmill.texts import Texts, integers, sizes, starts_of, take


def _text(values: Texts) -> Texts:
    """An empty one is none."""
    import pyarrow.compute as pc

    return pc.if_else(pa.array(sizes(values) == 0), None, as_text(values)).cast(pa.string())


def _ids(ids: Texts) -> Texts:
    if not sizes(ids).any():
        return pa.nulls(len(ids), pa.string())
    return as_text(ids).cast(pa.string()) if sizes(ids).all() else _text(ids)


def _files(listed: Texts, own: Numbers, starts: Numbers, stops: Numbers, paths: Texts, first_paths: Numbers) -> Any:
    """For each piece of a document, the files that it has tokens of. `own` says which of the `listed` is its."""
    parsed = [json.loads(one or "[]") for one in listed.to_pylist()]
    addresses, ids, firsts, lengths = (
        [row[field] for rows in parsed for row in rows] for field in range(len(FILE) - 1)
    )
    owners = np.repeat(np.arange(len(parsed)), list(map(len, parsed))) << ROW_BITS
    address, first, length = (np.array(one, np.int64) for one in (addresses, firsts, lengths))
    low = np.searchsorted(owners + first, (own << ROW_BITS) + starts, "right") - 1
    low = np.maximum(low, np.searchsorted(owners, own << ROW_BITS))
    counts = np.maximum(0, np.searchsorted(owners + first, (own << ROW_BITS) + stops) - low)
    offsets, pieces = starts_of(counts), np.repeat(np.arange(len(own)), counts)
    places = np.arange(len(pieces)) + (low - offsets[:-1])[pieces]
    fields = [
        take(paths, first_paths[pieces] + (address[places] >> ROW_BITS)).cast(pa.string()),
        integers(address[places] % (1 << ROW_BITS)),
        take(pa.array(ids, pa.string()), places),
        integers(first[places]),
        integers(length[places]),
    ]
    return pa.ListArray.from_arrays(offsets.astype(np.int32), pa.StructArray.from_arrays(fields, fields=list(FILE)))


def label_columns(
    documents: Batch,
    names: Sequence[Sequence[str]],
    starts: Numbers,
    stops: Numbers,
    paths: Texts,
    first_paths: Numbers,
) -> dict[str, Any]:
    """`names` are those of each source's labels after the id. A piece has its document's tokens in a range."""
    if not any(names):
        return {"id": _ids(documents.ids())}
    import pyarrow.compute as pc

    table = documents.table
    _, firsts, own = np.unique(2 * table["id_at"] + (table["id_bytes"] > 0), return_index=True, return_inverse=True)
    labels, owners = documents.take(firsts).ids(), table["owner"][firsts]
    lists, columns = pc.split_pattern(labels, LABEL_END), {}
    values = pa.concat_arrays([lists.flatten(), labels, pa.array([b""], labels.type)])
    offsets = lists.offsets.to_numpy()
    for name in dict.fromkeys(["id", *(name for some in names for name in some)]):
        ranks = np.array([["id", *some].index(name) if name in ("id", *some) else -1 for some in names])[owners]
        places = np.where(ranks < 0, len(values) - 1, offsets[:-1] + ranks)
        if name == "id":  # which is all of the labels in some sources, and may then hold any byte
            is_bare = np.array([not some for some in names])[owners]
            places = np.where(is_bare, offsets[-1] + np.arange(len(labels)), places)
        if name == FILES:
            columns[name] = _files(take(values, places), own, starts, stops, paths, first_paths[table["owner"]])
        else:
            columns[name] = take(_text(take(values, places)), own)
    return columns
