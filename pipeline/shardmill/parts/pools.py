"""The order in which a source is used up: pools of units from all over it. It depends on the source, and not the need.

The first pools are of short stretches, so that a small job reads little, and a shard draws on many places.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from shardmill.engines.runner import take_until
from shardmill.hashing import evenly, permutation
from shardmill.log import log
from shardmill.mixture.slices import BAND_STARTS, BANDS
from shardmill.sources import units as unit_sizes
from shardmill.sources.catalog import Catalog
from shardmill.sources.units import Unit

STRETCHES_PER_UNIT = 32
UNDIVIDED = ("csv", "tsv")  # which would have to be read through once more
DIVIDED_UNITS = 1024  # and so many files are opened at a time
LEAST_UNITS, MOST_UNITS, USUAL_POOLS = 96, 256, 6  # a pool has that share of the units, within those bounds
TASKS_PER_POOL = 64  # or fewer
# A first pool of units that cannot be divided is read by windows of rows, if it is larger than so many usual units.
# With few of them their openings are a poor sample, so more reading is accepted.
MOST_WITH_MANY, MOST_WITH_FEW = 512, 2048
WINDOW_ROWS = (0, 256, 2048, 16384, None)
USUAL_ROW_BYTES = 4000
VALIDATION_UNITS = 128  # the pools that validation is drawn from hold at least so many usual units
GENEROUS_TOKEN_BYTES = 8  # more than a token of text has
SHUFFLED_POOLS = 64
TASKS_IN_ORDER = 4  # to a pool, when nothing is shuffled


class Pool(NamedTuple):
    tasks: list[tuple[Unit, ...]]
    size: float  # as units' sizes count
    bands: range = BANDS

    @classmethod
    def of(cls, tasks: list[tuple[Unit, ...]]) -> "Pool":
        return cls(tasks, sum(unit.size for task in tasks for unit in task))

    def only(self, bands: range) -> "Pool":
        return Pool(self.tasks, self.size * float(BAND_STARTS[bands.stop] - BAND_STARTS[bands.start]), bands)


def _by_place(units: Iterable[Unit]) -> list[Unit]:
    return sorted(units, key=lambda unit: unit.place)


def _tasks(units: Sequence[Unit], size: float) -> list[tuple[Unit, ...]]:
    left = iter(units)
    return [tuple(_by_place(some)) for some in iter(lambda: take_until(left, lambda unit: unit.size, size), [])]


def _windows(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    for first, stop in itertools.pairwise(WINDOW_ROWS):
        assert first is not None
        pool = []
        for unit in units:
            row_bytes = unit.size / unit.rows if unit.rows else USUAL_ROW_BYTES
            size = (unit.size if stop is None else min(unit.size, stop * row_bytes)) - first * row_bytes
            if unit.rows is None or first < unit.rows:
                pool.append(
                    replace(unit, window_start=first, window_rows=stop and stop - first, size=max(1, int(size)))
                )
        if pool:
            yield pool


def _divided(units: list[Unit]) -> list[list[Unit]]:
    """Pools of large units are as large as can be, since each of those is one place."""
    are_large = (whole := sum(unit.size for unit in units)) > len(units) * unit_sizes.UNIT_BYTES / 2
    size = MOST_UNITS if are_large else max(LEAST_UNITS, min(MOST_UNITS, len(units) // USUAL_POOLS))
    count = max(1, round(len(units) / size)) if whole > unit_sizes.UNIT_BYTES else 1
    return [units[len(units) * at // count : len(units) * (at + 1) // count] for at in range(count) if units]


def _stretches(catalog: Catalog, units: Sequence[Unit]) -> list[Unit]:
    tables = [unit for unit in units if unit.format in UNDIVIDED]
    others = [unit for unit in units if unit.format not in UNDIVIDED]
    return _by_place(itertools.chain(tables, *catalog.cut(others, unit_sizes.UNIT_BYTES // STRETCHES_PER_UNIT)))


def _spread(catalog: Catalog, may_use_windows: bool) -> Iterator[list[Unit]]:
    """Files are opened only as the pools reach them."""
    files = evenly(catalog.wholes)
    units = evenly(list(itertools.chain(*catalog.cut(_by_place(files[:DIVIDED_UNITS])))))
    stretches = evenly(_stretches(catalog, units[:DIVIDED_UNITS]))
    most = unit_sizes.UNIT_BYTES * (MOST_WITH_MANY if len(stretches) >= MOST_UNITS else MOST_WITH_FEW)
    if may_use_windows and sum(unit.size for unit in stretches[:MOST_UNITS]) > most:
        log.warning(
            f"The files of source {catalog.source.name} can only be read from their starts, or a large row group's. "
            f"So a small share of it comes from the openings of {len(stretches):,} units, which is fair unless they "
            "are sorted inside."
        )
        yield from _windows(stretches)
    else:
        yield from _divided(stretches)
    yield from _divided(units[DIVIDED_UNITS:])
    for first in range(DIVIDED_UNITS, len(files), DIVIDED_UNITS):
        cuts = catalog.cut(_by_place(files[first : first + DIVIDED_UNITS]), remember=False)
        yield from _divided(evenly(list(itertools.chain(*cuts))))


def spread_pools(catalog: Catalog, may_use_windows: bool = True, units_apart: bool = False) -> Iterator[Pool]:
    """A capped source is one pool, which was encoded to find its end."""
    if catalog.source.max_documents:
        yield from [Pool.of([(unit,) for unit in units])] if (units := catalog.units()) else []
        return
    usual = unit_sizes.UNIT_BYTES
    for units in _spread(catalog, may_use_windows):
        size = sum(unit.size for unit in units)
        task_size = max(usual / 8, min(usual, size / 16), size / TASKS_PER_POOL) if size > usual else math.inf
        yield Pool.of(_tasks(units, 0 if units_apart else task_size))


def in_seeded_order(pools: Iterator[Pool], seed: int) -> Iterator[Pool]:
    """For a job that takes them all."""
    for block in itertools.count():
        if not (some := list(itertools.islice(pools, SHUFFLED_POOLS))):
            return
        yield from (some[at] for at in permutation(len(some), "pools", seed, block))


def pools_in_order(catalog: Catalog) -> Iterator[Pool]:
    """With the units that `spread_pools` has, so that a kept work folder serves both."""
    units = _by_place(unit for pool in spread_pools(catalog, False) for task in pool.tasks for unit in task)
    tasks = _tasks(units, 0 if catalog.source.max_documents else unit_sizes.UNIT_BYTES)
    return (Pool.of(tasks[first : first + TASKS_IN_ORDER]) for first in range(0, len(tasks), TASKS_IN_ORDER))


def with_small_start(pools: Iterator[Pool], tokens: int) -> Iterator[Pool]:
    """If so many tokens are a small part of the first pool, only its first bands are encoded for them."""
    for pool in itertools.islice(pools, 1):
        share = 2 * tokens * GENEROUS_TOKEN_BYTES / max(1, pool.size)
        stop = int(BAND_STARTS.searchsorted(share, "right"))
        yield from [pool.only(BANDS[:stop]), pool.only(BANDS[stop:])] if share < 0.5 else [pool]
    yield from pools


def validation_pools(catalog: Catalog, share: float, max_tokens: int | None) -> list[Pool]:
    """They do not depend on how much is drawn for training."""
    size = max(VALIDATION_UNITS * unit_sizes.UNIT_BYTES, (max_tokens or 0) * GENEROUS_TOKEN_BYTES / share)
    return take_until(spread_pools(catalog), lambda pool: pool.size, size)
