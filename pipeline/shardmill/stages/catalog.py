"""A source's units. Files are cut only when something needs them, so a capped job opens only what it reads."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.engines import Load
from shardmill.errors import ShardmillError
from shardmill.hashing import permutation, random_keys
from shardmill.sources import units as unit_sizes
from shardmill.sources.formats import reader
from shardmill.sources.units import Unit
from shardmill.stages.context import Context, Waves, take_until

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input

SIZING_FILES = 200


@dataclass(frozen=True)
class CutFile:
    target: int

    def __call__(self, whole: Unit) -> list[Unit]:
        return reader(whole.format).cut(whole, self.target)


class Catalog:
    def __init__(self, context: Context, resolved: "Input") -> None:
        self.context = context
        self.input = resolved
        self.source = resolved.source
        self.remote = any(file.location.remote for file in resolved.files)
        self._cuts: dict[tuple[int, int], list[Unit]] = {}
        self._capped: list[Unit] | None = None

    def _cut(self, wholes: Sequence[Unit], target: int | None = None) -> list[list[Unit]]:
        target = target or unit_sizes.UNIT_BYTES
        fresh = [whole for whole in wholes if (whole.file_number, target) not in self._cuts]
        load = Load(remote=self.remote, light=True, memory=256 << 20)
        for whole, units in zip(fresh, self.context.results(CutFile(target), fresh, load), strict=True):
            self._cuts[whole.file_number, target] = units
        return [self._cuts[whole.file_number, target] for whole in wholes]

    @property
    def needs_capping(self) -> bool:
        return bool(self.source.max_documents) and self._capped is None

    def units(self) -> list[Unit]:
        assert not self.needs_capping
        return self._capped if self._capped is not None else list(itertools.chain(*self._cut(self.input.wholes)))

    def check_first_file(self) -> None:
        """So that a wrong column or format is reported before any work starts."""
        self._cut(self.input.wholes[:1])

    def estimated_bytes(self) -> float:
        """Of text. For a source of many files, it is scaled up from some of them."""
        if self._capped is not None:
            return sum(unit.size for unit in self._capped)
        wholes = self.input.wholes
        some = [wholes[at] for at in permutation(len(wholes), "size")[:SIZING_FILES]]
        text = sum(unit.size for units in self._cut(some) for unit in units)
        return text * sum(whole.size for whole in wholes) / max(1, sum(whole.size for whole in some))

    def in_order(self) -> Iterator[Unit]:
        wholes, done = self.input.wholes, 0
        while done < len(wholes):
            step = 1 + done // 4  # so at most a quarter more files are opened than are needed
            yield from itertools.chain(*self._cut(wholes[done : done + step]))
            done += step

    def spread(self, wanted: float, *seed: int | str, target: int | None = None) -> Iterator[Unit]:
        """Every unit, in a seeded order whose first `wanted` bytes come evenly from as many files as they can."""
        if self._capped is not None:
            by_file = itertools.groupby(self._capped, lambda unit: unit.file_number)
            yield from _interleaved([list(units) for _, units in by_file], *seed)
            return
        most = target or unit_sizes.UNIT_BYTES
        wholes = (self.input.wholes[at] for at in permutation(len(self.input.wholes), "files", *seed))
        while some := take_until(wholes, lambda whole: min(whole.size, most), max(wanted, 64 * most)):
            yield from _interleaved(self._cut(some, target), *seed)
            wanted *= 2

    def everything(self, task_for: Callable[[Unit], Any]) -> Waves[list[tuple[Unit, Any]]]:
        """Runs a task on each unit, or on those that hold the first `max_documents`. Results have a `tally`."""
        if self.needs_capping:
            done = yield from self._first_documents(task_for)
            self._capped = [unit for unit, _ in done]
            return done
        units = self.units()
        results = yield [task_for(unit) for unit in units]
        return [(unit, sound(result)) for unit, result in zip(units, results, strict=True)]

    def _first_documents(self, task_for: Callable[[Unit], Any]) -> Waves[list[tuple[Unit, Any]]]:
        """Only reading tells how many documents a unit has. So a wave runs on guessed limits, and a unit whose guess
        mattered and was wrong runs again. The waves depend on the data alone."""
        left, units, done = self.source.max_documents or 0, self.in_order(), list[tuple[Unit, Any]]()
        while left:
            size = sum(unit.size for unit, _ in done)
            per_byte = 1.1 * sum(result.tally.documents for _, result in done) / size if size else float(left)
            wave, guess = [], left
            for unit in take_until(units, lambda unit: unit.rows or (unit.size + 1) * per_byte, left):  # noqa: B023
                wave.append(unit if unit.rows and unit.rows < guess else replace(unit, max_documents=guess))
                guess -= unit.rows or 0
            if not wave:
                break
            results = yield [task_for(unit) for unit in wave]
            for unit, result in zip(wave, results, strict=True):
                if left and unit.max_documents != left and not _stands(unit, result, left):
                    unit = replace(unit, max_documents=left)
                    (result,) = yield [task_for(unit)]
                if left:
                    done.append((unit, sound(result)))
                    left -= result.tally.documents
        return done


def _stands(unit: Unit, result: Any, left: int) -> bool:
    """Whether a unit that ran under another limit gave what it would under the right one."""
    if isinstance(result, ShardmillError):
        return False
    return result.tally.documents < min(left, unit.max_documents or left)


def sound(result: Any) -> Any:
    if isinstance(result, ShardmillError):
        raise result
    return result


def is_guess(task: Any) -> bool:
    """Whether a task's error may lie past the source's cap, where it does not count."""
    return task.unit.max_documents is not None


def _interleaved(files: list[list[Unit]], *seed: int | str) -> list[Unit]:
    """Any first share of the result holds about that share of each file's units."""
    places, units = [], []
    for one in filter(None, files):
        phase = int(random_keys(one[0].file_number, "phase", *seed)[0]) / 2**64
        units += [one[at] for at in permutation(len(one), "units", one[0].file_number, *seed)]
        places += [(rank + phase) / len(one) for rank in range(len(one))]
    return [units[at] for at in np.argsort(places, kind="stable")]
