"""Writes a shard as a takedown has left it: with other tokens in the gaps, and an index that names no removed id."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.output.index import COPY, FILE, FILES, GROUP, TAKEN_DOWN, origins_in
from shardmill.texts import take


def filled(chunks: Iterable[NDArray[Any]], gaps: Any) -> Iterator[NDArray[Any]]:
    """`gaps` are those of the chunks' shard."""
    first = 0
    stretches = [(at.as_py(), one.values.to_numpy()) for at, one in zip(gaps["offset"], gaps["tokens"], strict=True)]
    for chunk in chunks:
        for offset, tokens in stretches:
            low, high = max(offset, first), min(offset + len(tokens), first + len(chunk))
            if low < high:
                chunk[low - first : high - first] = tokens[low - offset : high - offset]
        first += len(chunk)
        yield chunk


def without_names(labels: dict[str, Any], sources: Any, files: Any, rows: Any, gaps: Any) -> dict[str, Any]:
    """Takes each piece's source, file and row."""
    import pyarrow.compute as pc

    gone = origins_in(*(gaps[name].combine_chunks() for name in ("source", "file", "row")))
    is_gone = pc.is_in(origins_in(sources, files, rows), gone)
    labels = {
        name: values if name in (GROUP, COPY, FILES, TAKEN_DOWN) else pc.if_else(is_gone, None, values)
        for name, values in labels.items()
    }
    is_changed = is_gone.to_numpy(zero_copy_only=False)
    if FILES in labels:
        lists = pa.concat_arrays([labels[FILES]])  # whose offsets start at zero
        owners = pc.list_parent_indices(lists).to_numpy()
        fields = dict(zip(FILE.names, lists.flatten().flatten(), strict=True))
        is_gone = pc.is_in(origins_in(take(sources, owners), fields["file"], fields["row"]), gone)
        fields["id"] = pc.if_else(is_gone, None, fields["id"])
        labels[FILES] = pa.ListArray.from_arrays(
            lists.offsets, pa.StructArray.from_arrays(fields.values(), fields=list(FILE))
        )
        is_changed = is_changed | np.isin(np.arange(len(lists)), owners[is_gone.to_numpy(zero_copy_only=False)])
    return labels | {TAKEN_DOWN: pa.array(is_changed)}
