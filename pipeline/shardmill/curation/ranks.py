"""Finds the cut-offs behind `percentile`, from a sample that grows until they are within a point."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.tags import EVERY_GROUP, MAX_GROUPS, Tagger, places_by_group, too_many_groups
from shardmill.engines import Load
from shardmill.errors import ShardmillError
from shardmill.hashing import chances, evenly
from shardmill.log import log
from shardmill.sources import units as unit_sizes
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import naming_rows, read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.texts import sizes

CUTOFFS = 500
POINTS = 500  # that stand for a unit's documents of one group
LEAST_UNITS, MOST_UNITS = 32, 8192
GREATEST_ERROR = 0.01 / 3  # as a standard error
Floats = NDArray[np.float64]


class Points(NamedTuple):
    values: Floats
    sizes: Floats  # the bytes that each stands for


def _spread(points: Points, count: int, offset: float = 0.5) -> Floats:
    """The values at evenly spaced bytes."""
    order = np.argsort(points.values, kind="stable")
    ends = np.cumsum(points.sizes[order])
    return points.values[order][np.searchsorted(ends, (np.arange(count) + offset) / count * ends[-1])]


def _together(some: list[Points]) -> Points:
    return Points(*map(np.concatenate, zip(*some, strict=True)))


@dataclass(frozen=True)
class _Sampler:
    tagger: Tagger

    def __call__(self, unit: Unit) -> dict[str, Points]:
        found = defaultdict[str, list[Points]](list)
        for batch in read_documents(unit, Tally()):
            with naming_rows(unit):
                values, groups = self.tagger.ranked_values(batch), self.tagger.groups(batch)
            everything = {EVERY_GROUP: np.arange(len(values))}
            for name, own in (everything if groups is None else places_by_group(groups)).items():
                if len(own := own[~np.isnan(values[own])]):
                    found[name].append(Points(values[own], sizes(batch.texts)[own].astype(float)))
        (offset,), by_group = chances([unit.file_number], unit.start), {}
        for name, points in zip(found, map(_together, found.values()), strict=True):
            few = Points(_spread(points, POINTS, offset), np.full(POINTS, points.sizes.sum() / POINTS))
            by_group[name] = points if len(points.values) <= POINTS else few
        return by_group


def _error(by_unit: list[Points]) -> float:
    """The greatest standard error of a decile. A unit's documents may well be alike, so it counts as one draw."""
    points = _together(by_unit)
    owners, errors = np.repeat(np.arange(len(by_unit)), [len(one.values) for one in by_unit]), []
    totals = np.bincount(owners, points.sizes)
    for cutoff in _spread(points, 10):
        below = np.bincount(owners, points.sizes * (points.values < cutoff))
        errors.append(np.linalg.norm(below - below.sum() / totals.sum() * totals) / totals.sum())
    return float(max(errors)) if len(by_unit) >= LEAST_UNITS // 2 else 0.5


def _units(catalog: Catalog) -> tuple[list[Unit], bool]:
    """Short stretches from all over it, and whether they are all."""
    if catalog.source.max_documents:
        return catalog.units(), True
    files = evenly(catalog.wholes)
    cuts = catalog.cut(sorted(files[: MOST_UNITS // 8], key=lambda one: one.place), unit_sizes.UNIT_BYTES // 8)
    units = evenly(list(itertools.chain(*cuts)))
    return units[:MOST_UNITS], len(units) <= MOST_UNITS and len(files) <= MOST_UNITS // 8


def find_cutoffs(catalog: Catalog, tagger: Tagger) -> dict[str, list[float]]:
    (units, are_all), name = _units(catalog), catalog.source.name
    by_group, done, unsure = defaultdict[str, list[Points]](list), 0, [EVERY_GROUP]
    with catalog.runner.meter("rank") as meter:
        while done < len(units) and (unsure or not by_group):
            wave = [replace(one, view=one.view.both_sides()) for one in units[done : max(LEAST_UNITS, 2 * done)]]
            for found in catalog.runner.results(_Sampler(tagger), wave, Load(catalog.remote)):
                for group, points in found.items():
                    by_group[group].append(points)
            if len(by_group) > MAX_GROUPS:
                raise ShardmillError(too_many_groups(name))
            done += len(wave)
            unread = 1 - are_all * done / len(units)
            unsure = [group for group, own in by_group.items() if _error(own) * unread**0.5 > GREATEST_ERROR]
        meter.note = f"{done:,} units of source {name}"
    if not by_group:
        raise ShardmillError(f"The `rank_by` of source {name} gives no document a number. Check its columns.")
    if unsure:
        which = f" in {len(unsure):,} group(s), such as {unsure[0]}" if tagger.group_by else ""
        log.warning(f"After {done:,} units of source {name}, a percentile may still be over a point off{which}.")
    by_group[EVERY_GROUP] = [points for own in by_group.values() for points in own]
    return {group: _spread(_together(by_group[group]), CUTOFFS).tolist() for group in sorted(by_group)}
