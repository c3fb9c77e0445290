"""Chooses the documents that the trainer sees.

Each document of some units has a seeded key, and the sample is those with the lowest keys that meet the quota. One
pass stores the documents' lengths and sums them by the keys' first byte; a second, over the stored lengths alone,
finds the last key that is needed.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmill.engines.runner import RunWave, UnitTask, Waves, ask, run_waves_together, take_until
from shardmill.hashing import fingerprint, random_keys
from shardmill.mixture.targets import shares
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import naming_rows, read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.storage import Location
from shardmill.storage.store import get_or_make_arrays
from shardmill.texts import Texts, buffers, character_starts, from_buffers, sizes, take
from shardmill.training.unwanted import Unwanted

BINS = 256
BIN_SHIFT = np.uint64(56)
SAMPLE_UNIT_BYTES = 4 << 20
READ_IN_FULL = 1 << 30  # of a larger source, small units are picked from across its files
OVERSAMPLING = 2
USUAL_DOCUMENT_BYTES = 4000
DOCUMENTS, BYTES = 0, 1

Seed = tuple[int, int]  # the job's, and the source's number


class Quota(NamedTuple):
    amount: int
    measure: int  # DOCUMENTS or BYTES
    promised: bool  # the user asked for this much of this source, so falling short deserves a warning


class Sampled(NamedTuple):
    """The documents of a unit that are in the sample."""

    unit: Unit
    seed: Seed
    last_key: int | None = None  # None for all of them
    unit_bytes: int | None = None  # what the unit was cut to, if not the usual size

    def keys(self, first: int, count: int) -> NDArray[np.uint64]:
        numbers = np.arange(first, first + count)
        return random_keys(numbers, "sample", *self.seed, self.unit.file_number, self.unit.start)


class Seen(NamedTuple):
    """Enough to tell of any document that the sample did not hold it."""

    inputs: str
    seed: Seed | None  # None if nothing was taken
    unit_bytes: int | None
    last_key: int | None
    end: tuple[int, int, int | None] | None  # of `max_documents`: a file's number, a unit's start, and its documents
    holdout: float | None = None  # the share that was held out
    curation: str | None = None  # a key of the steps, after which the documents were numbered
    holdout_rule: str | None = None

    @classmethod
    def of(cls, catalog: Catalog, sampled: Sequence[Sampled]) -> "Seen":
        if not sampled:
            return cls(catalog.input.files_key, None, None, None, None)
        last = catalog.units()[-1] if catalog.source.max_documents else None
        end = (last.file_number, last.start, last.max_documents) if last else None
        first, holdout = sampled[0], catalog.input.view.holdout
        return cls(
            catalog.input.files_key,
            first.seed,
            first.unit_bytes,
            first.last_key,
            end,
            holdout.share if holdout else None,
            catalog.input.curation_key,
            holdout.rule if holdout else None,
        )

    def excludes(self, unit: Unit, first: int, count: int) -> NDArray[np.bool_]:
        """For documents of a unit that was cut to `unit_bytes`, numbered from its start."""
        place = (unit.file_number, unit.start)
        if self.seed is None or (self.end and place > tuple(self.end[:2])):
            return np.ones(count, bool)
        excluded = np.zeros(count, bool)
        if self.end and place == tuple(self.end[:2]) and self.end[2]:
            excluded |= np.arange(first, first + count) >= self.end[2]
        if self.last_key is not None:
            excluded |= Sampled(unit, self.seed).keys(first, count) > np.uint64(self.last_key)
        return excluded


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
    unwanted: Mapping[int, Unwanted]  # by source

    def key_of(self, sampled: Sampled) -> str:
        unwanted = self.unwanted.get(sampled.seed[1])
        return fingerprint(sampled.unit.key, sampled.unit.files_key, unwanted.key) if unwanted else sampled.unit.key

    def texts(self, sampled: Sampled, tally: Tally) -> Iterator[Texts]:
        """Those that are unwanted are empty, so that the others keep their numbers."""
        import pyarrow.compute as pc

        for batch in read_documents(sampled.unit, tally):
            texts = batch.texts
            if unwanted := self.unwanted.get(sampled.seed[1]):
                with naming_rows(sampled.unit):
                    texts = pc.if_else(unwanted(batch), "", texts)
            if sampled.last_key is not None:
                keys = sampled.keys(tally.documents - len(texts), len(texts))
                texts = take(texts, np.flatnonzero(keys <= np.uint64(sampled.last_key)))
            if len(texts):
                yield _clipped(texts, self.max_document_bytes)

    def lengths(self, sampled: Sampled) -> tuple[Tally, NDArray[Any]]:
        def measure() -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
            tally = Tally()
            found = [sizes(texts).astype("<u4") for texts in self.texts(sampled, tally)]
            return tally.to_json(), {"lengths": np.concatenate([np.zeros(0, "<u4"), *found])}

        name = f"{fingerprint(self.key_of(sampled), self.max_document_bytes)}.lengths"
        notes, arrays = get_or_make_arrays(self.folder / name, measure)
        return Tally.from_json(notes), arrays["lengths"]


@dataclass(frozen=True, slots=True)
class SampleTask:
    sampled: Sampled

    @property
    def unit(self) -> Unit:
        return self.sampled.unit

    def __str__(self) -> str:
        return str(self.unit)


class Measured(NamedTuple):
    tally: Tally
    bins: NDArray[np.int64]  # [DOCUMENTS or BYTES, bin]


@dataclass(frozen=True, slots=True)
class MeasureTask(SampleTask):
    def run(self, sampler: Sampler) -> Measured:
        tally, lengths = sampler.lengths(self.sampled)
        bins = (self.sampled.keys(0, len(lengths)) >> BIN_SHIFT).astype(np.int64)
        return Measured(tally, np.array([np.bincount(bins, one, BINS) for one in (lengths > 0, lengths)], np.int64))


@dataclass(frozen=True, slots=True)
class EdgeTask(SampleTask):
    bin: int

    def run(self, sampler: Sampler) -> tuple[NDArray[np.uint64], NDArray[Any]]:
        """The keys and the lengths of the documents in a bin."""
        lengths = sampler.lengths(self.sampled)[1]
        keys = self.sampled.keys(0, len(lengths))
        inside = (keys >> BIN_SHIFT == self.bin) & (lengths > 0)
        return keys[inside], lengths[inside]


class Taken(Protocol):
    """What the task that takes a unit's sample must report."""

    @property
    def tally(self) -> Tally: ...

    @property
    def bytes(self) -> int: ...


Result = TypeVar("Result", bound=Taken)


def _candidates(catalog: Catalog, quota: Quota, seed: Seed) -> Waves[list[tuple[Sampled, Measured]]]:
    """Measures units that hold the quota with room to spare, or else all units."""
    size = quota.amount * (USUAL_DOCUMENT_BYTES if quota.measure == DOCUMENTS else 1)
    wanted = max(OVERSAMPLING * size, READ_IN_FULL)
    if catalog.source.max_documents or catalog.estimated_bytes <= wanted:
        measured = yield from catalog.everything(lambda unit: MeasureTask(Sampled(unit, seed)))
        return [(Sampled(unit, seed), one) for unit, one in measured]
    order = catalog.spread(wanted, "sample", *seed, target=SAMPLE_UNIT_BYTES)
    done: list[tuple[Sampled, Measured]] = []
    while sum(one.bins[quota.measure].sum() for _, one in done) < quota.amount:
        units = take_until(order, lambda unit: unit.size, wanted)
        if not units:
            break
        wave = [Sampled(unit, seed, unit_bytes=SAMPLE_UNIT_BYTES) for unit in units]
        done += zip(wave, (yield from ask([MeasureTask(one) for one in wave])), strict=True)
    return done


def _sample(
    catalog: Catalog, quota: Quota | None, seed: Seed, task_for: Callable[[Sampled], UnitTask[Result]]
) -> Waves[list[Result]]:
    if quota is not None and not quota.amount:
        return []
    by_bytes = quota is not None and quota.measure == BYTES and not catalog.needs_capping
    if quota is None or (by_bytes and OVERSAMPLING * catalog.estimated_bytes < quota.amount):
        results = [one for _, one in (yield from catalog.everything(lambda unit: task_for(Sampled(unit, seed))))]
        if quota is None or sum(one.bytes for one in results) <= quota.amount:  # else the estimate was far off
            return results
    measured = yield from _candidates(catalog, quota, seed)
    reached = np.cumsum(sum((one.bins[quota.measure] for _, one in measured), np.zeros(BINS, np.int64)))
    last_key = None
    if reached[-1] > quota.amount:
        edge = int(np.searchsorted(reached, quota.amount))
        found = yield from ask([EdgeTask(sampled, edge) for sampled, one in measured if one.bins[DOCUMENTS, edge]])
        keys, lengths = map(np.concatenate, zip(*found, strict=True))
        order = np.argsort(keys)
        amounts = lengths[order] if quota.measure == BYTES else np.ones(len(keys))
        before = int(reached[edge - 1]) if edge else 0
        last_key = int(keys[order[np.searchsorted(np.cumsum(amounts, dtype=np.int64), quota.amount - before)]])
        measured = [(sampled, one) for sampled, one in measured if one.bins[DOCUMENTS, : edge + 1].any()]
    return (yield from ask([task_for(sampled._replace(last_key=last_key)) for sampled, _ in measured]))


def _own_quota(catalog: Catalog, weight: float | None) -> Quota | None:
    sample = catalog.source.sample
    if sample is None:
        return Quota(0, BYTES, promised=False) if weight == 0 else None
    if sample.documents is None:
        return Quota(sample.bytes or 0, BYTES, promised=True)
    return Quota(sample.documents, DOCUMENTS, promised=True)


@dataclass(frozen=True)
class SamplePlan:
    seed: int
    size: int | None  # bytes, shared among the sources that have no quota of their own
    weights: Sequence[float] | None

    def _quotas(self, catalogs: Sequence[Catalog], run_wave: RunWave) -> list[Quota | None]:
        quotas = [_own_quota(one, self.weights[at] if self.weights else None) for at, one in enumerate(catalogs)]
        sharing = [at for at, quota in enumerate(quotas) if quota is None]
        if self.size is None or not sharing:
            return quotas
        weights = [self.weights[at] if self.weights else 1.0 for at in sharing]
        if not self.weights and len(sharing) > 1:
            capped = [at for at in sharing if catalogs[at].needs_capping]
            waves = {at: _candidates(catalogs[at], Quota(0, BYTES, False), (self.seed, at)) for at in capped}
            known = {
                at: sum(one.tally.bytes for _, one in measured)
                for at, measured in run_waves_together(waves, run_wave).items()
            }
            weights = [max(1, known[at] if at in known else catalogs[at].estimated_bytes) for at in sharing]
        for at, amount in zip(sharing, shares(self.size, weights), strict=True):
            quotas[at] = Quota(amount, BYTES, promised=bool(self.weights) and len(sharing) > 1)
        return quotas

    def draw(
        self, catalogs: Sequence[Catalog], task_for: Callable[[Sampled], UnitTask[Result]], run_wave: RunWave
    ) -> list[tuple[Quota | None, list[Result]]]:
        """For each source, its quota and the results of the tasks on its sample."""
        quotas = self._quotas(catalogs, run_wave)
        waves = {at: _sample(catalog, quotas[at], (self.seed, at), task_for) for at, catalog in enumerate(catalogs)}
        return list(zip(quotas, run_waves_together(waves, run_wave).values(), strict=True))
