"""Decides how many tokens each source gives, and encodes little more than that.

The choice of documents depends on the data and the mixture, and not on the seed, so a new seed re-encodes nothing.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError
from shardmill.sources.units import Unit
from shardmill.stages.catalog import Catalog, sound
from shardmill.stages.context import Waves, in_step, take_until
from shardmill.stages.encode import EncodeTask
from shardmill.stages.parts import Part

SPREAD_UNITS = 64  # a small need takes the opening of this many units, not all of a few
BYTES_PER_TOKEN = 4

Supply = list[tuple[Unit, Part]]


class Selection(NamedTuple):
    supplies: list[Supply]  # in the source's order
    targets: list[int]


def tokens_in(supply: Supply) -> int:
    return sum(part.tokens for _, part in supply)


def shares(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to the weights that add up to `total`."""
    sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction(0)))
    return [after - before for before, after in itertools.pairwise(round(total * one / sums[-1]) for one in sums)]


class _Partial:
    """A source's units in an order that is spread over its files, each with a limit in proportion to its size."""

    def __init__(self, catalog: Catalog, need: int) -> None:
        order = catalog.spread(need * BYTES_PER_TOKEN, "tokens")
        first = list(itertools.islice(order, SPREAD_UNITS))
        self.per_byte = need / max(1, sum(unit.size for unit in first))
        self.tasks = map(self._task, itertools.chain(first, order))
        self.taken: dict[tuple[int, int], tuple[EncodeTask, Part]] = {}  # by the unit's place in the source

    def _task(self, unit: Unit) -> EncodeTask:
        return EncodeTask(unit, None if self.per_byte >= 1 else max(1, math.ceil(unit.size * self.per_byte)))

    def next_wave(self, short: int) -> list[EncodeTask]:
        """Tasks that should bring about `short` more tokens, and rather fewer than more."""
        spent = [(task, part) for task, part in self.taken.values() if part.tokens < (task.tokens or math.inf)]
        size = sum(task.unit.size for task, _ in spent)
        rate = sum(part.tokens for _, part in spent) / size if size else 1.0
        if wave := take_until(self.tasks, lambda task: min(task.tokens or math.inf, task.unit.size * rate), short):
            return wave
        # Every unit has been opened, and some were short. Go further into others.
        unspent = (pair for pair in self.taken.values() if pair[1].tokens >= (pair[0].tokens or math.inf))
        deeper = take_until(unspent, lambda pair: max(1, pair[0].unit.size * rate - pair[1].tokens), short)
        return [EncodeTask(task.unit, part.tokens + short) for task, part in deeper]


def _some(catalog: Catalog, need: int) -> Waves[Supply]:
    """At least `need` tokens from across the source, or else all that it has."""
    partial = _Partial(catalog, need)
    taken = partial.taken
    while (short := need - sum(part.tokens for _, part in taken.values())) > 0 and (wave := partial.next_wave(short)):
        for task, part in zip(wave, (yield wave), strict=True):
            taken[task.unit.file_number, task.unit.start] = task, sound(part)
    return [(taken[place][0].unit, taken[place][1]) for place in sorted(taken)]


def _supply(catalog: Catalog, need: int | None) -> Waves[Supply]:
    if need == 0:
        return []
    if need is None or catalog.source.max_documents:
        return (yield from catalog.everything(EncodeTask))
    return (yield from _some(catalog, need))


class _Selector:
    def __init__(self, catalogs: Sequence[Catalog], run_wave: Callable[[list[Any]], list[Any]]) -> None:
        self.catalogs, self.run_wave = catalogs, run_wave
        self.supplies: list[Supply] = [[] for _ in catalogs]
        self.whole: set[int] = set()  # the sources of which everything has been encoded

    def fetch(self, needs: Mapping[int, int | None]) -> list[int]:
        """Returns each source's supply of tokens."""
        needs = {at: need for at, need in needs.items() if at not in self.whole}
        for at, supply in in_step(
            {at: _supply(self.catalogs[at], need) for at, need in needs.items()}, self.run_wave
        ).items():
            self.supplies[at] = supply
            need = needs[at]
            if need is None or tokens_in(supply) < need or (need and self.catalogs[at].source.max_documents):
                self.whole.add(at)
        return [tokens_in(supply) for supply in self.supplies]

    def sizes(self, wanted: Sequence[int]) -> list[float]:
        """Estimated bytes of the sources that are `wanted`. Those of a capped source are known only by reading it."""
        self.fetch({at: None for at in wanted if self.catalogs[at].source.max_documents})
        return [
            sum(part.tally.bytes for _, part in self.supplies[at])
            if at in self.whole
            else catalog.estimated_bytes()
            if at in wanted
            else 0
            for at, catalog in enumerate(self.catalogs)
        ]

    def largest(self, weights: list[float]) -> list[int]:
        """The largest mixture that repeats nothing."""
        live = [at for at, weight in enumerate(weights) if weight]
        sizes = self.sizes(live)
        have = self.fetch({min(live, key=lambda at: sizes[at] / weights[at]): None})

        def targets() -> list[int]:
            scale = min(have[at] / Fraction(weights[at]) for at in self.whole)
            return [math.floor(scale * Fraction(weight)) for weight in weights]

        have = self.fetch(dict(enumerate(targets())))
        for at in live:
            if at in self.whole and not have[at]:
                raise ShardmillError(
                    f"Source {self.catalogs[at].source.name} has no documents. Check it, or set its weight to 0."
                )
        return targets()

    def by_size(self, total: int) -> list[int]:
        """Shares by size. What one source lacks the others make up, and only then is anything repeated."""
        sizes, spent = self.sizes(range(len(self.catalogs))), dict[int, int]()
        while len(spent) < len(sizes):
            open_sizes = [0 if at in spent else max(1, size) for at, size in enumerate(sizes)]
            targets = [spent.get(at, share) for at, share in enumerate(shares(total - sum(spent.values()), open_sizes))]
            have = self.fetch(dict(enumerate(targets)))
            if not (short := {at: have[at] for at, target in enumerate(targets) if have[at] < target}):
                return targets
            spent |= short
        return shares(total, have) if any(have) else have


def select(catalogs: Sequence[Catalog], total: int | None, run_wave: Callable[[list[Any]], list[Any]]) -> Selection:
    selector = _Selector(catalogs, run_wave)
    weights = [catalog.source.weight or 0 for catalog in catalogs]
    if total is None:
        targets = selector.largest(weights) if any(weights) else selector.fetch(dict.fromkeys(range(len(catalogs))))
    elif any(weights):
        selector.fetch(dict(enumerate(targets := shares(total, weights))))
    else:
        targets = selector.by_size(total)
    if not any(targets):
        raise ShardmillError(
            "The sources hold no documents: every row is null, empty or skipped. Check `path` and `column`."
        )
    return Selection(selector.supplies, targets)
