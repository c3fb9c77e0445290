"""Estimates a source's size in bytes, documents and tokens from short windows of some of its units."""

import itertools
import math
import time
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.chat.encoding import ChatEncoder
from shardmill.engines import Load
from shardmill.engines.runner import take_until
from shardmill.sources.catalog import Catalog
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.documents import read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import Documents
from shardmill.texts import Texts, buffers, character_starts, from_buffers, sizes, take
from shardmill.tokenizer.encoder import Encoder

WINDOW = 4096
SMALL_UNIT = 4 << 20
WHOLE_UNIT = 128 << 20
MOST_UNITS = 256
LEAST_UNITS = 8
WHOLE_DOCUMENTS = 200


class UnitSample(NamedTuple):
    unit: Unit
    tally: Tally
    measured: Texts  # windows of its text
    spare: Texts  # other windows, for training a stand-in tokenizer
    seconds: float
    first: Documents | None  # a few whole documents

    @property
    def scale(self) -> float:
        """From what was read to the whole unit."""
        return self.unit.size / self.tally.size if self.tally.size else 1


def _windows(texts: Texts, first: int, stride: int) -> Texts:
    """WINDOW bytes from every `stride`, divided where documents end and moved to where characters start."""
    data, offsets = buffers(texts)
    starts = np.arange(offsets[0] + first, offsets[-1], stride)
    edges = np.minimum(np.stack([starts, starts + WINDOW], axis=1).reshape(-1), offsets[-1])
    edges = character_starts(data, edges, offsets[-1])
    bounds = np.union1d(edges, offsets)
    return take(from_buffers(data, bounds), np.flatnonzero(np.searchsorted(edges, bounds[:-1], "right") % 2))


@dataclass(frozen=True)
class _WindowReader:
    most: int  # bytes to read of a unit
    stride: int

    def __call__(self, unit: Unit) -> UnitSample:
        tally, began, found = Tally(), time.thread_time(), ([], [])  # type: ignore[var-annotated]
        first = None
        with closing(read_documents(unit, tally)) as batches:
            for batch in batches:
                texts, first = batch.texts, first or batch.take(np.arange(min(len(batch.rows), WHOLE_DOCUMENTS)))
                before = tally.bytes - int(sizes(texts).sum())
                for windows, phase in zip(found, (0, self.stride // 2), strict=True):
                    windows.append(_windows(texts, (phase - before) % self.stride, self.stride))
                if max(tally.bytes, tally.size) >= self.most:
                    break
            else:
                tally.size = unit.size
        measured, spare = (pa.concat_arrays(windows or [pa.nulls(0, pa.large_string())]) for windows in found)
        return UnitSample(unit, tally, measured, spare, time.thread_time() - began, first)


def sample_units(catalog: Catalog, read_bytes: int, kept_bytes: int) -> list[UnitSample]:
    cap, most = catalog.source.max_documents, read_bytes // LEAST_UNITS
    # Documents' sizes are so uneven that a unit's first rows say little of the rest. Local units are cheap to finish.
    most = most if catalog.remote or catalog.source.filters else max(most, WHOLE_UNIT)
    order = catalog.in_order() if cap else catalog.spread(read_bytes, "plan", target=SMALL_UNIT)
    if cap:  # so that no file past the cap is opened, where files say how many rows they have
        order = iter(take_until(itertools.islice(order, MOST_UNITS), lambda unit: unit.rows or 0, cap))
    units = take_until(itertools.islice(order, MOST_UNITS), lambda unit: min(unit.size, most), read_bytes)
    stride = WINDOW * max(2, sum(min(unit.size, most) for unit in units) // kept_bytes)
    return catalog.runner.results(_WindowReader(most, stride), units, Load(remote=catalog.remote))


def text_bytes(catalog: Catalog) -> float:
    """Stored bytes say little of it where rows carry metadata."""
    samples = sample_units(catalog, WHOLE_UNIT, WINDOW)
    return (
        catalog.estimated_bytes
        * sum(one.tally.bytes * one.scale for one in samples)
        / max(1, sum(one.unit.size for one in samples))
    )


class Estimate(NamedTuple):
    bytes: float
    documents: float
    tokens: float
    error: float  # of the tokens, as a share: two standard errors
    seconds_per_byte: float  # to read and encode, on one core
    tally: Tally  # of what was read


def estimate(catalog: Catalog, samples: list[UnitSample], encoder: Encoder, separators: float) -> Estimate:
    rows, within, encoding, tally = [], 0.0, 0.0, Tally.sum(one.tally for one in samples)
    for one in samples:
        windows = one.measured
        began = time.thread_time()
        tokens, lengths = np.diff(encoder.encode(windows).ends, prepend=0), sizes(windows)
        encoding += time.thread_time() - began
        rate, size = tokens.sum() / max(1, lengths.sum()), one.tally.bytes * one.scale
        within += np.sum((tokens - rate * lengths) ** 2) * (size / max(1, lengths.sum())) ** 2
        documents = one.tally.documents * one.scale
        rows.append((one.unit.size, size, documents, size * rate + documents * separators, one.tally.size))
    nominal, size, documents, tokens, read = np.array(rows, float).reshape(-1, 5).T
    if not tokens.sum():
        return Estimate(0, 0, 0, 0, 0, tally)
    whole = catalog.estimated_bytes
    if cap := catalog.source.max_documents:
        whole = min(whole, nominal.sum() * cap / documents.sum() * tally.documents / tally.documents_read)
    # The ratio estimator's variance between units, which vanishes as the sample comes to hold all of the source.
    residuals = tokens - tokens.sum() / nominal.sum() * nominal
    between = np.sum(residuals**2) * len(rows) / (len(rows) - 1) if len(rows) > 1 else (0.1 * tokens.sum()) ** 2
    unread = 1 - min(whole, read.sum()) / max(whole, read.sum())
    error = 2 * math.sqrt(between * unread + within) / tokens.sum()
    seconds = sum(one.seconds for one in samples) / sum(one.tally.bytes for one in samples)
    seconds += encoding / sum(sizes(one.measured).sum() for one in samples)
    scale = whole / nominal.sum()
    return Estimate(
        size.sum() * scale, documents.sum() * scale, tokens.sum() * scale, float(error), float(seconds), tally
    )


def template_tokens(samples: list[UnitSample], chat: ChatEncoder) -> float:
    """What a conversation has beyond its text's tokens, on average. One that is left out has fewer."""
    batches = [one.first for one in samples if one.first][:LEAST_UNITS]
    rendered = sum(len(chat.encode(one.columns[CONVERSATION], one.texts, {}, True, False).ids) for one in batches)
    plain = sum(len(chat.controls.encoder.encode(one.texts).ids) for one in batches)
    return (rendered - plain) / max(1, sum(len(one.rows) for one in batches))
