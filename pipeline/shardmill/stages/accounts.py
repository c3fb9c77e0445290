"""What became of a source's rows. Each number is counted by the stage that decides it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import OTHER_SIDE
from shardmill.stages.part_maker import LEFT_OUT
from shardmill.stages.parts import Part


def _seen_from_training(unit: Unit, tally: Tally) -> Tally:
    if not unit.view.is_held_out:
        return tally
    removed = Counter({**tally.removed, OTHER_SIDE: tally.documents})
    return replace(tally, documents=tally.removed[OTHER_SIDE], removed=removed)


@dataclass
class Account:
    tally: Tally = field(default_factory=Tally)  # reading: the sum over `units`
    noted: Counter[str] = field(default_factory=Counter)  # encoding, of the documents drawn
    not_needed: int = 0  # drawing
    repeats: int = 0  # drawing and ordering
    dropped_last: int = 0  # cutting into shards
    validated: int = 0  # drawing, of the documents held out
    units: list[tuple[Unit, Tally]] = field(default_factory=list)  # that were read; none lies inside another

    def _by_scope(self) -> dict[int, list[Unit]]:
        units = defaultdict(list)
        for unit, _ in self.units:
            units[unit.scope].append(unit)
        return units

    def has_read(self, unit: Unit) -> bool:
        return any(old.covers(unit) for old, _ in self.units)

    def count_reads(self, reads: Iterable[tuple[Unit, Tally]]) -> None:
        """A row counts once, however many phases read it."""
        known, places = self._by_scope(), {(unit.place, unit.max_documents) for unit, _ in self.units}
        new = [one for one in reads if (one[0].place, one[0].max_documents) not in places]  # the usual case, quickly
        new = [(unit, tally) for unit, tally in new if not any(old.covers(unit) for old in known[unit.scope])]
        if not new:
            return
        covered = {old for unit, _ in new for old in known[unit.scope] if unit.covers(old)}
        self.units = [(unit, tally) for unit, tally in self.units if unit not in covered]
        self.units += [(unit, _seen_from_training(unit, tally)) for unit, tally in new]
        before, self.tally = self.tally, Tally.sum(tally for _, tally in self.units)
        self.not_needed += self.tally.documents - before.documents

    def count_first_use(self, part: Part, is_held_out: bool) -> None:
        noted = Counter({kind: one.total for kind, one in part.noted.items()})
        self.noted = Counter(dict(sorted((self.noted + noted).items())))
        documents = part.documents + sum(noted[kind] for kind in LEFT_OUT)
        if is_held_out:
            self.validated += documents
        else:
            self.not_needed -= documents
