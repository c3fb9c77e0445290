"""Estimates a source's size in bytes, documents and tokens from short windows of some of its units."""

import itertools
import math
import time
from collections import Counter, defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.chat.encoding import ChatEncoder
from shardmill.config.source import Source
from shardmill.curation.joining import Joiner
from shardmill.curation.tags import NO_TAGS, Tagger, places_by_group
from shardmill.engines import Load
from shardmill.engines.runner import take_until
from shardmill.parts.layouts import encode_layout, lay_out
from shardmill.sources.catalog import Catalog
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.documents import naming_rows, read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import Documents
from shardmill.texts import Texts, buffers, character_starts, from_buffers, sizes, take
from shardmill.tokenizer.encoder import Encoder, Separators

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
    groups: list[str]  # of each measured window
    copies: Counter[tuple[str, str]]  # for each group, the "bytes" and the "documents" of all its copies

    @property
    def scale(self) -> float:
        """From what was read to the whole unit."""
        return self.unit.size / self.tally.size if self.tally.size else 1


def _windows(texts: Texts, first: int, stride: int) -> tuple[Texts, NDArray[np.int64]]:
    """WINDOW bytes from every `stride`, divided where documents end; and each one's document."""
    data, offsets = buffers(texts)
    starts = np.arange(offsets[0] + first, offsets[-1], stride)
    edges = np.minimum(np.stack([starts, starts + WINDOW], axis=1).reshape(-1), offsets[-1])
    edges = character_starts(data, edges, offsets[-1])
    bounds = np.union1d(edges, offsets)
    inside = np.flatnonzero(np.searchsorted(edges, bounds[:-1], "right") % 2)
    return take(from_buffers(data, bounds), inside), np.searchsorted(offsets, bounds[inside], "right") - 1


@dataclass(frozen=True)
class _WindowReader:
    most: int  # bytes to read of a unit
    stride: int
    tagger: Tagger

    def __call__(self, unit: Unit) -> UnitSample:
        tally, began, found = Tally(), time.thread_time(), ([], [])  # type: ignore[var-annotated]
        first, groups, copies = None, list[str](), Counter[tuple[str, str]]()
        with closing(read_documents(unit, tally)) as batches:
            for batch in batches:
                texts, first = batch.texts, first or batch.take(np.arange(min(len(batch.rows), WHOLE_DOCUMENTS)))
                before = tally.bytes - int(sizes(texts).sum())
                with naming_rows(unit):
                    counts, names, _ = self.tagger(batch)
                names = pa.repeat("", len(texts)) if names is None else names
                for name, own in places_by_group(names).items():
                    copies[name, "bytes"] += int(sizes(texts)[own] @ counts[own])
                    copies[name, "documents"] += int(counts[own].sum())
                for kept, phase in zip(found, (0, self.stride // 2), strict=True):
                    windows, owners = _windows(texts, (phase - before) % self.stride, self.stride)
                    kept.append(windows)
                    groups += [] if phase else take(names, owners).to_pylist()
                if max(tally.bytes, tally.size) >= self.most:
                    break
            else:
                tally.size = unit.size
        measured, spare = (pa.concat_arrays(windows or [pa.nulls(0, pa.large_string())]) for windows in found)
        return UnitSample(unit, tally, measured, spare, time.thread_time() - began, first, groups, copies)


def sample_units(catalog: Catalog, read_bytes: int, kept_bytes: int, tagger: Tagger = NO_TAGS) -> list[UnitSample]:
    cap, most = catalog.source.max_documents, read_bytes // LEAST_UNITS
    # Documents' sizes are so uneven that a unit's first rows say little of the rest. Local units are cheap to finish.
    most = most if catalog.remote or catalog.source.filters or catalog.input.extractor else max(most, WHOLE_UNIT)
    order = catalog.in_order() if cap else catalog.spread(read_bytes, "plan", target=SMALL_UNIT)
    if cap:  # so that no file past the cap is opened, where files say how many rows they have
        order = iter(take_until(itertools.islice(order, MOST_UNITS), lambda unit: unit.rows or 0, cap))
    units = take_until(itertools.islice(order, MOST_UNITS), lambda unit: min(unit.size, most), read_bytes)
    stride = WINDOW * max(2, sum(min(unit.size, most) for unit in units) // kept_bytes)
    return catalog.runner.results(_WindowReader(most, stride, tagger), units, Load(remote=catalog.remote))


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
    groups: dict[str, float]  # the tokens of each. These and the others count all copies, but for `bytes`


def estimate(catalog: Catalog, samples: list[UnitSample], encoder: Encoder, separators: float) -> Estimate:
    rows, within, encoding, tally = [], 0.0, 0.0, Tally.sum(one.tally for one in samples)
    by_group, group_tokens, group_bytes = (defaultdict[Any, float](float) for _ in range(3))
    for one in samples:
        windows = one.measured
        began = time.thread_time()
        tokens, lengths = np.diff(encoder.encode(windows).ends, prepend=0), sizes(windows)
        encoding += time.thread_time() - began
        for name, count, length in zip(one.groups, tokens.tolist(), lengths.tolist(), strict=True):
            group_tokens[name] += count
            group_bytes[name] += length
        for key, count in one.copies.items():
            by_group[key] += count * one.scale
        size, documents = (
            one.scale * sum(count for (_, kind), count in one.copies.items() if kind == wanted)
            for wanted in ("bytes", "documents")
        )
        rate = tokens.sum() / max(1, lengths.sum())
        within += np.sum((tokens - rate * lengths) ** 2) * (size / max(1, lengths.sum())) ** 2
        total = size * rate + documents * separators
        rows.append((one.unit.size, one.tally.bytes * one.scale, documents, total, one.tally.size))
    nominal, size, documents, tokens, read = np.array(rows, float).reshape(-1, 5).T
    if not tokens.sum():
        return Estimate(0, 0, 0, 0, 0, tally, {})
    whole = catalog.estimated_bytes
    if cap := catalog.source.max_documents:
        whole = min(whole, nominal.sum() * cap / sum(one.tally.documents_read * one.scale for one in samples))
    # The ratio estimator's variance between units, which vanishes as the sample comes to hold all of the source.
    residuals = tokens - tokens.sum() / nominal.sum() * nominal
    between = np.sum(residuals**2) * len(rows) / (len(rows) - 1) if len(rows) > 1 else (0.1 * tokens.sum()) ** 2
    unread = 1 - min(whole, read.sum()) / max(whole, read.sum())
    error = 2 * math.sqrt(between * unread + within) / tokens.sum()
    seconds = sum(one.seconds for one in samples) / sum(one.tally.bytes for one in samples)
    seconds += encoding / sum(sizes(one.measured).sum() for one in samples)
    scale = whole / nominal.sum()
    usual = sum(group_tokens.values()) / max(1, sum(group_bytes.values()))
    groups = {
        name: by_group[name, "bytes"] * (group_tokens[name] / group_bytes[name] if group_bytes[name] else usual)
        + by_group[name, "documents"] * separators
        for name in sorted({name for name, _ in by_group})
    }
    groups = {name: own * scale * tokens.sum() / sum(groups.values()) for name, own in groups.items()}
    totals = size.sum() * scale, documents.sum() * scale, tokens.sum() * scale
    return Estimate(*totals, float(error), float(seconds), tally, groups)


def layout_tokens(samples: list[UnitSample], source: Source, encoder: Encoder, separators: Separators) -> float:
    """What a file has beyond its text's tokens, on average, once it is joined or its middle is moved."""
    added = files = 0
    for one in [one for one in samples if one.first][:LEAST_UNITS]:
        batch, unit = cast(Documents, one.first), replace(one.unit, first_row=0)
        added, files = added - len(encoder.encode(batch.texts).ids), files + len(batch.rows)
        if source.join:
            joiner = Joiner.of(source, encoder.spec.special_tokens)
            table = joiner.table(batch, unit).sort_by("key")
            counts = table["key"].combine_chunks().value_counts().field("counts").to_numpy()
            batch = joiner.rows(table, np.arange(len(table)), counts).documents()
        every = np.arange(len(batch.rows))
        layout = lay_out(batch, every, every * 0, unit.view.fim, encoder.spec)
        added += len(encode_layout(encoder, layout, separators, check=False)[0].ids)
    return added / max(1, files)


def template_tokens(samples: list[UnitSample], chat: ChatEncoder) -> float:
    """What a conversation has beyond its text's tokens, on average. One that is left out has fewer."""
    batches = [one.first for one in samples if one.first][:LEAST_UNITS]
    rendered = sum(len(chat.encode(one.columns[CONVERSATION], one.texts, {}, True, False).ids) for one in batches)
    plain = sum(len(chat.controls.encoder.encode(one.texts).ids) for one in batches)
    return (rendered - plain) / max(1, sum(len(one.rows) for one in batches))
