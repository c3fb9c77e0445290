"""Draws a number of tokens from a source: a fair sample, of which little more is encoded than is taken.

Documents are taken in the order of `pools`, and inside a pool by key. Neither depends on the seed, so a new seed
encodes nothing again.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.mixture.grid import EVERYTHING, KEYS, NOTHING, Grid
from shardmill.mixture.order import SEARCHED, first_fit
from shardmill.sources.units import Place, Tally, Unit
from shardmill.stages.catalog import Catalog
from shardmill.stages.part_maker import BINS, EncodeTask, LengthsTask, SurveyTask
from shardmill.stages.parts import Part
from shardmill.stages.pools import is_one_pool, pools
from shardmill.stages.runner import Waves, ask

NEVER_AGAIN = 1 << 30  # the count of a validation document
UNLIMITED = 1 << 62
NEARLY_ALL = 0.9  # of a pool. Past this it is encoded whole, which spares gathering its parts again
MOST_GROWTH = 64  # of the surveyed keys, from one wave to the next

Usage = Mapping[int, Grid]  # by file: how often earlier phases used each document


class Wanted(NamedTuple):
    unit: Unit
    grid: Grid


class Taken(NamedTuple):
    unit: Unit
    grid: Grid
    part: Part


@dataclass
class Pass:
    """Documents of a source, each once."""

    taken: list[Taken] = field(default_factory=list)
    tokens: int = 0
    spare: Taken | None = None  # one more document, which did not fit
    reads: list[tuple[Unit, Tally]] = field(default_factory=list)
    is_all: bool = False  # whether no document was left

    def add(self, taken: Sequence[Taken]) -> None:
        self.taken += taken
        self.tokens += sum(one.part.tokens for one in taken)
        self.reads += [(one.unit, one.part.tally) for one in taken]


class Drawer:
    def __init__(
        self,
        catalog: Catalog,
        usage: Usage,
        source_pools: Callable[[], Iterator[list[Unit]]] | None = None,
        tokens_per_byte: float = 1.0,
    ) -> None:
        """`tokens_per_byte` is a first guess."""
        self.catalog, self.usage, self._first_guess = catalog, usage, tokens_per_byte
        self._pools = source_pools or (lambda: pools(catalog))
        self._parts: dict[tuple[Place, Grid], Part] = {}
        self._everything: Pass | None = None

    @property
    def parts(self) -> Iterable[Part]:
        """One of each unit that was read."""
        return {place: part for (place, _), part in self._parts.items()}.values()

    def everything(self) -> Waves[Pass]:
        if self._everything is None:
            done = yield from self.catalog.everything(EncodeTask)
            self._everything = Pass(is_all=True)
            self._everything.add([self._remember(Wanted(unit, EVERYTHING), part) for unit, part in done])
        return self._everything

    def unused(self, most_tokens: int | None = None) -> Waves[Pass]:
        """The documents that no phase has used, or as many of them as fit."""
        if self.catalog.needs_capping:
            yield from self.everything()
        return (yield from self._pass(0, most_tokens or UNLIMITED, exact=False))

    def draw(self, target: int, exact: bool) -> Waves[list[Pass]]:
        """Documents that come as near to `target` as they can without passing it. If the total is to be `exact`, the
        last pass has a spare. A source that no phase has used gives one pass, and its repeats are left to the order."""
        if self.catalog.needs_capping:
            yield from self.everything()
        if self._everything and self._everything.tokens <= target and not self.usage:
            return [self._everything]
        passes = [(yield from self._pass(0, target, exact))]
        lacking = target - passes[0].tokens
        if self.usage and passes[0].is_all and lacking:
            yield from self._check_epochs(target, passes[0].tokens)
            while lacking and passes[-1].is_all:
                passes.append((yield from self._pass(len(passes), lacking, exact)))
                lacking -= passes[-1].tokens
        return passes

    def _remember(self, wanted: Wanted, part: Part) -> Taken:
        self._parts[wanted.unit.place, wanted.grid] = part
        self.catalog.numbering.learn(wanted.unit, part.tally)
        return Taken(*wanted, part)

    def _take(self, wanted: Sequence[Wanted]) -> Waves[list[Taken]]:
        fresh = [one for one in wanted if (one.unit.place, one.grid) not in self._parts]
        for one, part in zip(fresh, (yield from ask([EncodeTask(*one) for one in fresh])), strict=True):
            self._remember(one, part)
        return [Taken(*one, self._parts[one.unit.place, one.grid]) for one in wanted]

    def _where(self, pool: Sequence[Unit], test: Callable[[NDArray[np.int64]], NDArray[np.bool_]]) -> list[Wanted]:
        """Each unit's documents whose count of earlier uses passes the test."""
        if not self.usage:
            return [Wanted(unit, EVERYTHING) for unit in pool]
        wanted = []
        for unit in self.catalog.numbering.number(pool):
            file_number, first, stop = unit.row_range
            wanted.append(Wanted(unit, self.usage.get(file_number, NOTHING).part(first, stop).where(test)))
        return wanted

    def _pass(self, most_uses: int, target: int, exact: bool) -> Waves[Pass]:
        """Over the documents that earlier phases used at most so often."""
        found, nominal = Pass(), 0
        reads_all = not most_uses and is_one_pool(self.catalog)  # then even spent units are read, for their counts
        upcoming = (
            [one for one in self._where(pool, lambda uses: uses <= most_uses) if one.grid or reads_all]
            for pool in self._pools()
        )
        held: list[list[Wanted]] = []
        while found.tokens < target:
            tokens_per_byte = found.tokens / nominal if found.tokens else self._first_guess
            # One wave takes all the pools that are likely to fit.
            room = (target - found.tokens) / tokens_per_byte
            likely = []
            for pool in itertools.chain(held, upcoming):
                room -= sum(one.unit.size for one in pool)
                likely.append(pool)
                if room < 0:
                    break
            if not likely:
                found.is_all = True
                break
            fitting = likely if room >= 0 else likely[:-1]
            yield from self._take([one for pool in fitting for one in pool])
            held = [*likely, *held[len(likely) :]]
            for pool in fitting or likely:
                del held[0]
                taken = (yield from self._take(pool)) if fitting else None
                if taken is None or found.tokens + sum(one.part.tokens for one in taken) > target:
                    taken = yield from self._by_key(pool, target - found.tokens, tokens_per_byte, exact, found)
                    if taken is None:
                        return found
                found.add(taken)
                nominal += sum(one.unit.size for one in pool)
                if found.tokens == target:
                    break
        return found

    def _by_key(
        self, pool: list[Wanted], room: int, tokens_per_byte: float, exact: bool, found: Pass
    ) -> Waves[list[Taken] | None]:
        """Adds to `found` the pool's first documents that fit in `room`. If all fit, it returns them instead."""
        if not any(one.grid for one in pool):
            return (yield from self._take(pool))
        units = self.catalog.numbering.number([one.unit for one in pool])
        pool = [Wanted(unit, one.grid) for unit, one in zip(units, pool, strict=True)]
        low = min(one.grid.lowest_key for one in pool if one.grid)
        share = room / tokens_per_byte / max(1, sum(unit.size for unit in units))
        while True:
            high = KEYS if low + share * KEYS > NEARLY_ALL * KEYS else low + math.ceil(share * KEYS)
            width, below = -(-(high - low) // BINS), Grid.of_keys([(0, high)])
            tasks = [SurveyTask(unit, grid * below, lowest_key=low, keys_per_bin=width) for unit, grid in pool]
            surveys = yield from ask(tasks)
            for task, survey in zip(tasks, surveys, strict=True):
                if survey.part:
                    self._remember(Wanted(task.unit, task.wanted), survey.part)
            documents = np.cumsum(sum(survey.documents for survey in surveys))
            tokens = np.cumsum(sum(survey.tokens for survey in surveys))
            if high == KEYS and tokens[-1] <= room:
                return (yield from self._take(pool))
            edge = int(np.searchsorted(tokens, room, "right"))  # the bin in which the room runs out
            if high == KEYS or (edge < BINS and documents[-1] - documents[edge] >= SEARCHED):
                break
            share *= _growth(room, int(tokens[-1]), int(documents[-1]))

        start = low + edge * width
        stop = min(high, low + (int(np.searchsorted(documents, documents[edge] + SEARCHED)) + 1) * width)
        near = Grid.of_keys([(start, stop)])
        lengths = yield from ask([LengthsTask(unit, grid * near) for unit, grid in pool])
        chosen, spare = _choose(lengths, room - (int(tokens[edge - 1]) if edge else 0))
        wanted = [Wanted(unit, grid * chosen[at]) for at, (unit, grid) in enumerate(pool)]
        spares = [Wanted(units[spare.unit], Grid.of_keys([(spare.key, spare.key + 1)]))] if exact else []
        taken = yield from self._take([*wanted, *spares])
        found.add(taken[: len(wanted)])
        found.spare = taken[-1] if exact else None
        return None

    def _check_epochs(self, target: int, unused: int) -> Waves[None]:
        """Over all phases, the documents that may be repeated are used at most `max_epochs` times on average."""
        source, supply, used = self.catalog.source, unused, 0
        counts = {value for grid in self.usage.values() for band in grid.values for value in band}
        for count in sorted(one for one in counts if 0 < one < NEVER_AGAIN) if source.max_epochs > 1 else ():
            wanted = [one for pool in self._pools() for one in self._where(pool, partial(np.equal, count)) if one.grid]
            tokens = sum(one.part.tokens for one in (yield from self._take(wanted)))
            supply, used = supply + tokens, used + count * tokens
        if used + target > source.max_epochs * supply:
            enough = f"to {math.ceil(100 * (used + target) / supply) / 100:g} or more" if used else "above 1"
            raise ShardmillError(
                f"Source {source.name} has {unused:,} tokens that no earlier phase used, and this one needs "
                f"{target:,} of it. Set its max_epochs {enough}, or lower its weight or the phase's tokens."
            )


def _growth(room: int, tokens: int, documents: int) -> float:
    """By how much to widen a survey that found too little. The margin makes another wave unlikely."""
    if not tokens:
        return MOST_GROWTH
    margin = 1.02 + 1 / math.sqrt(documents)
    return min(MOST_GROWTH, max(1, room / tokens) * margin + 1.25 * SEARCHED / documents)


class Spare(NamedTuple):
    unit: int
    key: int


def _choose(lengths: Sequence[NDArray[np.int64]], room: int) -> tuple[list[Grid], Spare]:
    """From each unit's (key, tokens) around the edge: all keys up to the first document that does not fit, and those
    of the next few that do. Also the shortest of the others."""
    units = np.repeat(np.arange(len(lengths)), [len(one) for one in lengths])
    keys, tokens = np.concatenate(lengths).T
    order = np.argsort(keys, kind="stable")
    first = int(np.searchsorted(np.cumsum(tokens[order]), room, "right"))
    later = order[first : first + SEARCHED]
    fits = first_fit(tokens[later], room - int(tokens[order[:first]].sum()))
    opening = (0, int(keys[later[0]]))
    chosen = [Grid.of_keys([opening])] * len(lengths)
    for unit in set(units[later[fits]].tolist()):
        own = keys[later[fits & (units[later] == unit)]].tolist()
        chosen[unit] = Grid.of_keys([opening, *((key, key + 1) for key in own)])
    shortest = later[~fits][tokens[later[~fits]].argmin()]
    return chosen, Spare(int(units[shortest]), int(keys[shortest]))
