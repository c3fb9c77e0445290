"""Chooses the documents that the trainer sees.

Each document of some units has a seeded key, and the sample is those with the lowest keys that meet the quota. One
pass stores the documents' lengths and sums them by the keys' first byte; a second, over the stored lengths alone,
finds the last key that is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import DamagedFile
from shardmill.hashing import fingerprint, random_keys
from shardmill.sources.documents import read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.stages.catalog import Catalog, sound
from shardmill.stages.context import Waves, in_step, take_until
from shardmill.stages.select import shares
from shardmill.storage import Location
from shardmill.storage.checked import read_arrays, write_arrays
from shardmill.texts import Texts, buffers, character_starts, from_buffers, sizes, take

BINS = 256
BIN_SHIFT = np.uint64(56)
SAMPLE_UNIT_BYTES = 4 << 20
READ_IN_FULL = 1 << 30  # of a larger source, small units are picked from across its files
OVERSAMPLING = 2
USUAL_DOCUMENT_BYTES = 4000
DOCUMENTS, BYTES = 0, 1


class Quota(NamedTuple):
    amount: int
    measure: int  # DOCUMENTS or BYTES
    promised: bool  # the user asked for this much of this source, so falling short deserves a warning


@dataclass(frozen=True, slots=True)
class SampleTask:
    unit: Unit
    seed: tuple[int, int]  # the job's, and the source's number
    step: str = "count"  # or "measure", or "edge"
    key: int | None = None  # to count, the last key that is taken; for the edge, its bin
    unit_bytes: int | None = None  # what the unit was cut to, if not the usual size

    def keys(self, first: int, count: int) -> NDArray[np.uint64]:
        return random_keys(
            np.arange(first, first + count), "sample", *self.seed, self.unit.file_number, self.unit.start
        )

    def __str__(self) -> str:
        return str(self.unit)


class Seen(NamedTuple):
    """Enough to tell of any document that the sample did not hold it."""

    inputs: str
    seed: tuple[int, int] | None  # None if nothing was taken
    unit_bytes: int | None
    last_key: int | None
    end: tuple[int, int, int | None] | None  # of `max_documents`: a file's number, a unit's start, and its documents

    @classmethod
    def of(cls, catalog: Catalog, tasks: Sequence[SampleTask]) -> "Seen":
        inputs = fingerprint(catalog.input.record(), catalog.input.reading.column)
        if not tasks:
            return cls(inputs, None, None, None, None)
        last = catalog.units()[-1] if catalog.source.max_documents else None
        end = (last.file_number, last.start, last.max_documents) if last else None
        return cls(inputs, tasks[0].seed, tasks[0].unit_bytes, tasks[0].key, end)

    def excludes(self, unit: Unit, first: int, count: int) -> NDArray[np.bool_]:
        """For documents of a unit that was cut to `unit_bytes`, numbered from its start."""
        place = (unit.file_number, unit.start)
        if self.seed is None or (self.end and place > tuple(self.end[:2])):
            return np.ones(count, bool)
        excluded = np.zeros(count, bool)
        if self.end and place == tuple(self.end[:2]) and self.end[2]:
            excluded |= np.arange(first, first + count) >= self.end[2]
        if self.last_key is not None:
            excluded |= SampleTask(unit, self.seed).keys(first, count) > np.uint64(self.last_key)
        return excluded


class Measured(NamedTuple):
    tally: Tally
    bins: NDArray[np.int64]  # [DOCUMENTS or BYTES, bin]


def _clipped(texts: Texts, most: int | None) -> Texts:
    """Each text's first `most` bytes, less any character that this would cut."""
    if most is None or sizes(texts).max() <= most:
        return texts
    data, offsets = buffers(texts)
    stops = character_starts(data, np.minimum(offsets[1:], offsets[:-1] + most), offsets[-1])
    kept_and_rest = from_buffers(data, np.stack([offsets[:-1], stops], axis=1).reshape(-1))
    return take(kept_and_rest, np.arange(0, 2 * len(texts), 2))


@dataclass(frozen=True)
class Sampler:
    folder: Location
    max_document_bytes: int | None

    def texts(self, task: SampleTask, tally: Tally) -> Iterator[Texts]:
        for texts, _, _ in read_documents(task.unit, tally):
            if task.step == "count" and task.key is not None:
                texts = take(
                    texts, np.flatnonzero(task.keys(tally.documents - len(texts), len(texts)) <= np.uint64(task.key))
                )
            if len(texts):
                yield _clipped(texts, self.max_document_bytes)

    def _lengths(self, task: SampleTask) -> tuple[Tally, NDArray[Any]]:
        file = self.folder / f"{fingerprint(task.unit.identity(), self.max_document_bytes)}.lengths"
        with suppress(DamagedFile):
            facts, arrays = read_arrays(file)
            return Tally.from_json(facts), arrays["lengths"]
        tally = Tally()
        lengths = np.concatenate(
            [np.zeros(0, "<u4"), *(sizes(texts).astype("<u4") for texts in self.texts(task, tally))]
        )
        write_arrays(file, tally.to_json(), {"lengths": lengths})
        return tally, lengths

    def __call__(self, task: SampleTask) -> Any:
        tally, lengths = self._lengths(task)
        keys = task.keys(0, len(lengths))
        bins = (keys >> BIN_SHIFT).astype(np.int64)
        if task.step == "edge":
            return keys[bins == task.key], lengths[bins == task.key]
        return Measured(tally, np.array([np.bincount(bins, weights, BINS) for weights in (None, lengths)], np.int64))


def _candidates(catalog: Catalog, quota: Quota, seed: tuple[int, int]) -> Waves[list[tuple[SampleTask, Measured]]]:
    """Measures units that hold the quota with room to spare, or else all units."""
    size = quota.amount * (USUAL_DOCUMENT_BYTES if quota.measure == DOCUMENTS else 1)
    wanted = max(OVERSAMPLING * size, READ_IN_FULL)
    if catalog.source.max_documents or catalog.estimated_bytes() <= wanted:
        measured = yield from catalog.everything(lambda unit: SampleTask(unit, seed, "measure"))
        return [(SampleTask(unit, seed), one) for unit, one in measured]
    order = catalog.spread(wanted, "sample", *seed, target=SAMPLE_UNIT_BYTES)
    done: list[tuple[SampleTask, Measured]] = []
    while sum(one.bins[quota.measure].sum() for _, one in done) < quota.amount:
        wave = take_until(order, lambda unit: unit.size, wanted)
        if not wave:
            break
        tasks = [SampleTask(unit, seed, "measure", unit_bytes=SAMPLE_UNIT_BYTES) for unit in wave]
        done += zip(tasks, map(sound, (yield tasks)), strict=True)
    return done


def _sampled(catalog: Catalog, quota: Quota | None, seed: tuple[int, int]) -> Waves[list[Any]]:
    """Returns the results of counting the source's sample."""
    if quota is not None and not quota.amount:
        return []
    by_bytes = quota is not None and quota.measure == BYTES and not catalog.needs_capping
    if quota is None or (by_bytes and OVERSAMPLING * catalog.estimated_bytes() < quota.amount):
        counted = [result for _, result in (yield from catalog.everything(lambda unit: SampleTask(unit, seed)))]
        if quota is None or sum(result.bytes for result in counted) <= quota.amount:  # else the estimate was far off
            return counted
    measured = yield from _candidates(catalog, quota, seed)
    reached = np.cumsum(sum((one.bins[quota.measure] for _, one in measured), np.zeros(BINS, np.int64)))
    last_key = None
    if reached[-1] > quota.amount:
        edge = int(np.searchsorted(reached, quota.amount))
        found = yield [replace(task, step="edge", key=edge) for task, one in measured if one.bins[DOCUMENTS, edge]]
        keys, lengths = map(np.concatenate, zip(*map(sound, found), strict=True))
        order = np.argsort(keys)
        amounts = lengths[order] if quota.measure == BYTES else np.ones(len(keys))
        before = int(reached[edge - 1]) if edge else 0
        last_key = int(keys[order[np.searchsorted(np.cumsum(amounts, dtype=np.int64), quota.amount - before)]])
        measured = [(task, one) for task, one in measured if one.bins[DOCUMENTS, : edge + 1].any()]
    return list(map(sound, (yield [replace(task, step="count", key=last_key) for task, _ in measured])))


def _quotas(
    catalogs: Sequence[Catalog], sample_bytes: int | None, seed: int, run_wave: Callable[[list[Any]], list[Any]]
) -> list[Quota | None]:
    quotas: list[Quota | None] = []
    for catalog in catalogs:
        sample = catalog.source.sample
        if sample is None:
            quotas.append(Quota(0, BYTES, False) if catalog.source.weight == 0 else None)
        else:
            quotas.append(
                Quota(sample.bytes or 0, BYTES, True)
                if sample.documents is None
                else Quota(sample.documents, DOCUMENTS, True)
            )
    sharing = [at for at, quota in enumerate(quotas) if quota is None]
    if sample_bytes is None or not sharing:
        return quotas
    weighted = catalogs[sharing[0]].source.weight is not None
    weights = [catalogs[at].source.weight or 1.0 for at in sharing]
    if not weighted and len(sharing) > 1:
        capping = {
            at: _candidates(catalogs[at], Quota(0, BYTES, False), (seed, at))
            for at in sharing
            if catalogs[at].needs_capping
        }
        known = {at: sum(one.tally.bytes for _, one in measured) for at, measured in in_step(capping, run_wave).items()}
        weights = [max(1, known[at] if at in known else catalogs[at].estimated_bytes()) for at in sharing]
    for at, amount in zip(sharing, shares(sample_bytes, weights), strict=True):
        quotas[at] = Quota(amount, BYTES, weighted and len(sharing) > 1)
    return quotas


def draw_sample(
    catalogs: Sequence[Catalog], sample_bytes: int | None, seed: int, run_wave: Callable[[list[Any]], list[Any]]
) -> list[tuple[Quota | None, list[Any]]]:
    """For each source, its quota and the results of the tasks that counted its sample."""
    quotas = _quotas(catalogs, sample_bytes, seed, run_wave)
    counted = in_step({at: _sampled(catalog, quotas[at], (seed, at)) for at, catalog in enumerate(catalogs)}, run_wave)
    return list(zip(quotas, counted.values(), strict=True))
