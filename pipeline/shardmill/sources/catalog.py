"""A source's units. Files are cut only when something needs them, so a capped job opens only what it reads."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np

from shardmill.engines import Load
from shardmill.engines.runner import Runner, UnitTask, Waves, ask, ask_despite_errors, take_until
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.hashing import permutation, random_keys
from shardmill.sources import units as unit_sizes
from shardmill.sources.formats import reader
from shardmill.sources.formats.small_files import grouped, has_many_small
from shardmill.sources.formats.whole_files import group
from shardmill.sources.numbering import Numbering
from shardmill.sources.units import Place, Tally, Unit
from shardmill.sources.values import as_python

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input

SEARCHED_FILES = 32
SIZING_FILES = 200


class HasTally(Protocol):
    @property
    def tally(self) -> Tally: ...


Tallied = TypeVar("Tallied", bound=HasTally)


@dataclass(frozen=True)
class CutFile:
    target: int
    max_documents: int | None = None

    def __call__(self, whole: Unit) -> list[Unit]:
        if whole.format in ("csv", "tsv"):  # the only ones that must be read through to be cut
            return reader(whole.format).cut(whole, self.target, self.max_documents)
        return reader(whole.format).cut(whole, self.target)


class Catalog:
    def __init__(self, runner: Runner, resolved: "Input", wholes: Sequence[Unit] | None = None) -> None:
        self._wholes = wholes
        self.runner = runner
        self.input = resolved
        self.source = resolved.source
        self.remote = any(file.location.remote for file in resolved.files)
        self.numbering = Numbering(runner)
        self._cuts: dict[tuple[Place, int], list[Unit]] = {}
        self._capped: list[Unit] | None = None

    @property
    def wholes(self) -> Sequence[Unit]:
        return self._wholes or self.input.wholes

    def between(self, *file_counts: int) -> "Catalog":
        """Of the files from the first count up to the last. Small ones share a unit, but not across a count."""
        wholes = list[Unit]()
        for first, stop in itertools.pairwise(file_counts):
            own = (
                replace(self.input, files=self.input.files[:stop]).wholes
                if stop < len(self.input.files)
                else self.input.wholes
            )
            own = [
                unit if unit.file_number >= first else group(unit, unit.files[first - unit.file_number :], first)
                for unit in own
                if unit.file_number + len(unit.files) > first
            ]
            wholes += grouped(own) if has_many_small(own) else own
        return self if self.source.max_documents else self.with_input(self.input, wholes)

    def with_input(self, resolved: "Input", wholes: Sequence[Unit] | None = None) -> "Catalog":
        """For the same files, whose lines need not be counted again."""
        catalog = Catalog(self.runner, resolved, wholes)
        catalog.numbering = self.numbering
        return catalog

    def cut(self, wholes: Sequence[Unit], target: int | None = None, remember: bool = True) -> list[list[Unit]]:
        """Divides each of some files or units."""
        target = target or unit_sizes.UNIT_BYTES
        keys = [(whole.place, target) for whole in wholes]
        fresh = {key: whole for key, whole in zip(keys, wholes, strict=True) if key not in self._cuts}
        load = Load(remote=self.remote, light=True, memory=256 << 20)
        cuts = self.runner.results(CutFile(target, self.source.max_documents), list(fresh.values()), load)
        self.numbering.expect(itertools.chain(*cuts))
        if self.input.verdicts or self.input.cuts:
            numbered = iter(self.numbering.number(list(itertools.chain(*cuts))))
            cuts = [[self.input.with_verdicts(next(numbered)) for _ in units] for units in cuts]
        found = dict(zip(fresh, cuts, strict=True))
        self._cuts |= found if remember else {}
        return [found[key] if key in found else self._cuts[key] for key in keys]

    @property
    def needs_capping(self) -> bool:
        return bool(self.source.max_documents) and self._capped is None

    def units(self) -> list[Unit]:
        assert not self.needs_capping
        return self._capped if self._capped is not None else list(itertools.chain(*self.cut(self.wholes)))

    def check_first_file(self, columns: Iterable[str]) -> None:
        """So that a wrong column or format is reported before any work starts."""
        self.cut(self.wholes[:1])
        for name in columns:
            if not self.opens_with(name):
                self._require(str(name))

    def _require(self, column: str) -> None:
        """Raises the first file's own error, unless one of some files has the column."""
        errors = []
        for listed in self.wholes[:: -(-len(self.wholes) // SEARCHED_FILES)]:
            whole = replace(
                listed, view=replace(listed.view.without_steps(), extra_columns=(column,), later_columns=())
            )
            try:
                for unit in reader(whole.format).cut(whole, unit_sizes.UNIT_BYTES)[:1]:
                    deque(reader(unit.format).read(unit), 0)
                return
            except ShardmillError as error:
                errors.append(error)
        made_by = {"percentile": "rank_by", "duplicates": "dedup"}.get(column)
        raise ShardmillError(f"{errors[0]} To have shardmill make it, set `{made_by}`.") if made_by else errors[0]

    def opens_with(self, column: str) -> bool:
        """Whether some of its first rows have a value there. It is one of the view's columns."""
        batches = (rows for unit in self.in_order() for rows in reader(unit.format).read(unit) if len(rows.numbers))
        columns = (rows.columns[column] for rows in itertools.islice(batches, 1) if column in rows.columns)
        return any(value is not None for values in columns for value in as_python(values))

    @property
    def estimated_bytes(self) -> float:
        """Of text. For a source of many files, it is scaled up from some of them."""
        return self._scaled_up if self._capped is None else sum(unit.size for unit in self._capped)

    @cached_property
    def _scaled_up(self) -> float:
        wholes = self.wholes
        some = [wholes[at] for at in permutation(len(wholes), "size")[:SIZING_FILES]]
        text = sum(unit.size for units in self.cut(some) for unit in units)
        return text * sum(whole.size for whole in wholes) / max(1, sum(whole.size for whole in some))

    def in_order(self) -> Iterator[Unit]:
        wholes, done = self.wholes, 0
        while done < len(wholes):
            step = 1 + done // 4  # so at most a quarter more files are opened than are needed
            yield from itertools.chain(*self.cut(wholes[done : done + step]))
            done += step

    def spread(self, wanted: float, *seed: int | str, target: int | None = None) -> Iterator[Unit]:
        """Every unit, in a seeded order whose first `wanted` bytes come evenly from as many files as they can."""
        if self._capped is not None:
            by_file = itertools.groupby(self._capped, lambda unit: unit.file_number)
            yield from _interleaved([list(units) for _, units in by_file], *seed)
            return
        most = target or unit_sizes.UNIT_BYTES
        wholes = (self.wholes[at] for at in permutation(len(self.wholes), "files", *seed))
        while some := take_until(wholes, lambda whole: min(whole.size, most), max(wanted, 64 * most)):
            yield from _interleaved(self.cut(some, target), *seed)
            wanted *= 2

    def everything(self, task_for: Callable[[Unit], UnitTask[Tallied]]) -> Waves[list[tuple[Unit, Tallied]]]:
        """Runs a task on each unit, or on those that hold the first `max_documents`."""
        if self.needs_capping:
            done = yield from self._first_documents(task_for)
            self._capped = [unit for unit, _ in done]
            return done
        units = self.units()
        results = yield from ask([task_for(unit) for unit in units])
        return list(zip(units, results, strict=True))

    def _first_documents(self, task_for: Callable[[Unit], UnitTask[Tallied]]) -> Waves[list[tuple[Unit, Tallied]]]:
        """Only reading tells how many documents a unit has. So a wave runs on guessed limits, and a unit whose guess
        mattered and was wrong runs again. The waves depend on the data alone."""
        left, units = self.source.max_documents or 0, self.in_order()
        done: list[tuple[Unit, Tallied]] = []
        while left:
            size = sum(unit.size for unit, _ in done)
            per_byte = 1.1 * sum(result.tally.documents_read for _, result in done) / size if size else float(left)
            wave, guess = [], left
            for unit in take_until(units, lambda unit: unit.rows or (unit.size + 1) * per_byte, left):  # noqa: B023
                wave.append(unit if unit.rows and unit.rows < guess else replace(unit, max_documents=guess))
                guess -= unit.rows or 0
            if not wave:
                break
            outcomes = yield from ask_despite_errors([task_for(unit) for unit in wave])
            for unit, outcome in zip(wave, outcomes, strict=True):
                if left and unit.max_documents != left and not _guess_was_harmless(unit, outcome, left):
                    unit = replace(unit, max_documents=left)
                    (outcome,) = yield from ask([task_for(unit)])
                if left:
                    done.append((unit, result := raise_if_error(outcome)))
                    left -= result.tally.documents_read
        return done


def _guess_was_harmless(unit: Unit, outcome: HasTally | ShardmillError, left: int) -> bool:
    """Whether a unit that ran under another limit gave what it would under the right one."""
    if isinstance(outcome, ShardmillError):
        return False
    return outcome.tally.documents_read < min(left, unit.max_documents or left)


def _interleaved(files: list[list[Unit]], *seed: int | str) -> list[Unit]:
    """Any first share of the result holds about that share of each file's units."""
    places, units = [], []
    for one in filter(None, files):
        phase = int(random_keys(one[0].file_number, "phase", *seed)[0]) / 2**64
        units += [one[at] for at in permutation(len(one), "units", one[0].file_number, *seed)]
        places += [(rank + phase) / len(one) for rank in range(len(one))]
    return [units[at] for at in np.argsort(places, kind="stable")]
