"""Encodes documents that are joined, or have their middles moved."""

import json
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.sources.layout import NONE, Layout, Numbers, with_fim
from shardmill.sources.view import Documents, Fim
from shardmill.texts import Texts, buffers, from_buffers, from_bytes, take
from shardmill.tokenizer.encoded import AFTER, BEFORE, Encoded, marks_for
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.spec import Spec


def lay_out(batch: Documents, places: Numbers, copies: Numbers, fim: Fim | None, spec: Spec) -> Layout:
    layout = Layout.of(batch, places)
    return with_fim(layout, fim, [spec.special_tokens[one] for one in fim.tokens], copies) if fim else layout


def _files(layout: Layout, starts: Numbers, ends: Numbers) -> Texts:
    """For each document, as JSON: the address, id, first token and number of tokens of each of its files."""
    places = np.flatnonzero(layout.addresses != NONE)
    owners, found = layout.owners[places], defaultdict[int, list[Any]](list)
    stops = np.where(np.diff(owners, append=-1) == 0, np.roll(starts[places], -1), ends[owners])
    rows = layout.addresses[places].tolist(), take(layout.ids, places).to_pylist(), starts[places].tolist()
    for owner, *row in zip(owners.tolist(), *rows, (stops - starts[places]).tolist(), strict=True):
        found[owner].append(row)
    return from_bytes([json.dumps(rows).encode() for rows in found.values()], pa.large_binary())


def encode_layout(
    encoder: Encoder, layout: Layout, separators: Separators, check: bool
) -> tuple[Encoded, Texts | None]:
    """Also lists the documents' files, if they are joined."""
    (data, offsets), bounds, (begin, end) = buffers(layout.texts), layout.bounds, separators.marks
    texts = from_buffers(data, np.insert(offsets, bounds[:-1], offsets[bounds[:-1]]))  # an empty one for each begin
    marks, edges = marks_for(len(texts)), bounds + np.arange(len(bounds))
    marks[:, BEFORE], marks[edges[1:] - 1, AFTER] = np.insert(layout.tokens, bounds[:-1], begin), end
    try:
        ids, ends = encoder.encode_marked(texts, marks, check, np.insert(layout.tokens == NONE, bounds[:-1], True))
    except TextRefused as error:
        raise TextRefused(str(error), int(np.searchsorted(edges, error.number, "right")) - 1) from error
    starts, encoded = np.append(0, ends), Encoded(ids, ends[edges[1:] - 1])
    if (layout.addresses == NONE).all():
        return encoded, None
    own = np.delete(starts[:-1], edges[:-1]) - starts[edges[:-1]][layout.owners]
    return encoded, _files(layout, own, np.diff(starts[edges]) - (separators.end is not None))
