"""The task that turns some units into parts. It leaves a receipt, from which a resumed job plans without encoding."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from shardmill.chat.encoding import TOO_LONG_TOKENS
from shardmill.curation.tags import MAX_GROUPS, Tagger, too_many_groups
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.hashing import fingerprint, random_keys
from shardmill.mixture.slices import BANDS, GROUP_SHIFT, IS_COPY, Slices, band_of, cut_into_slices, joined
from shardmill.parts.accounts import Reads, details_of, read_row
from shardmill.parts.batches import Batch
from shardmill.parts.encoding import PEEKED, SPELT, Encoded, Marks, Turns, UnitEncoder, each_copy, tags_key
from shardmill.parts.store import Part, Store
from shardmill.parts.usage import Usage
from shardmill.records import to_json
from shardmill.sources.units import Tally, Unit
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer

PART_WEIGHT = 1 << 25  # in tokens, with some for each document and its id
DOCUMENT_WEIGHT = 16
REST = ""  # stands for a source's groups that have no lane of their own


@dataclass(frozen=True, slots=True)
class EncodeTask:
    source: int
    units: tuple[Unit, ...]
    in_order: bool = False  # its parts keep the rows' order, and have no bands
    bands: range = BANDS
    is_held_out: bool = False  # which side it is about
    also_held_out: bool = False  # whether the same reading serves the other side's task too
    most_uses: int = 0  # by earlier runs
    known: tuple[int, ...] = ()  # for each unit, the documents that it is known to have, or -1
    lanes: frozenset[str] | None = frozenset()  # the groups that have one; None for all
    step: int = 0  # for its slices
    needs_tokens: bool = False  # else a receipt will do

    @property
    def unit(self) -> Unit:
        return self.units[0]

    def held_out(self) -> "EncodeTask":
        return EncodeTask(self.source, self.units, is_held_out=True, lanes=None)

    def __str__(self) -> str:
        return str(self.unit) + (f" and {len(self.units) - 1} more" if len(self.units) > 1 else "")


class Done(NamedTuple):
    parts: list[Part]
    slices: Slices  # `part` is a place in that list
    step: int
    tally: Tally
    reads: Reads
    lines: list[int]  # in each unit, if it was read
    notes: Counter[str]
    text_bytes: int  # of its parts
    long: list[int]  # the tokens of the conversations that fit no row
    is_stored: bool
    reused: int  # units
    groups: Sequence[str] = ()  # all that its documents have
    lanes: Sequence[str] = (REST,)  # by the number in a slice's tag


def slices_of(parts: list[Part], store: Store, step: int) -> Slices:
    found = [cut_into_slices(store.lengths(part), store.column(part, "tag"), step) for part in parts]
    for number, slices in enumerate(found):
        slices["part"] = number
    return joined(found)


class _Chooser(NamedTuple):
    """Of one unit's documents."""

    task: EncodeTask
    unit: Unit
    usage: Usage | None
    before: int  # documents, in the task's earlier units
    has_copies: bool

    def keys(self, marks: Marks) -> NDArray[np.uint64]:
        """They follow no seed, and in a source of one task not even its files. An append may pass over units."""
        first, numbers = (self.unit, marks.rows) if self.usage else (self.task.unit, self.before + marks.numbers)
        return random_keys(numbers, "draw", first.file_number, first.start, first.window_start)

    def __call__(self, marks: Marks, copy: NDArray[np.int64] | None = None) -> NDArray[np.bool_]:
        """Without `copy`: whether any of a document's copies may be wanted."""
        task, chosen = self.task, marks.is_held_out == self.task.is_held_out
        if task.bands != BANDS:
            bands = band_of(self.keys(marks))
            chosen &= (task.bands.start <= bands) & (bands < task.bands.stop)
        if self.usage and len(chosen) and (copy is not None or not self.has_copies):
            addresses = self.unit.addresses[0] + (marks.rows << self.unit.row_shift)
            chosen &= self.usage.counts(task.source, addresses, 0 if copy is None else copy) <= task.most_uses
        return chosen


def _any(choosers: Sequence[_Chooser], marks: Marks) -> NDArray[np.bool_]:
    return np.logical_or.reduce([choose(marks) for choose in choosers])


class _Side:
    """Gathers the documents of one side of the holdout into parts, and writes their receipt."""

    def __init__(self, task: EncodeTask, key: str, store: Store, receipt: CheckedWriter, source: str) -> None:
        self._source, self._groups, self._lanes = source, set[str](), {REST: 0}
        self.task, self._key, self._store, self._receipt = task, key, store, receipt
        self._batches, self._keys, self._weight = list[Batch](), list[NDArray[np.uint64]](), 0
        self._notes: dict[int, Counter[str]] = defaultdict(Counter)  # by unit
        self._facts: dict[str, Any] = {"parts": [], "long": [], "text_bytes": 0}

    def _lane_numbers(self, encoded: Encoded) -> NDArray[np.int64]:
        if encoded.tags.groups is None:
            return np.zeros(len(encoded.tokens), np.int64)
        coded, named = encoded.tags.groups.dictionary_encode(), self.task.lanes
        self._groups.update(names := coded.dictionary.to_pylist())
        if len(self._groups) > MAX_GROUPS:
            raise ShardmillError(too_many_groups(self._source))
        lanes = (name if named is None or name in named else REST for name in names)
        numbers = np.array([self._lanes.setdefault(lane, len(self._lanes)) for lane in lanes], np.int64)
        return numbers[coded.indices.to_numpy()]

    def add(self, number: int, encoded: Encoded, choose: _Chooser) -> None:
        """A document's copies get keys that are evenly spread, the first of them the lowest."""
        copies = encoded.tags.copies
        places, copy = each_copy(np.where(encoded.copy < 0, copies, encoded.copy < copies))
        copy = np.maximum(copy, encoded.copy[places])
        chosen = choose(encoded.marks.take(places), copy)
        noted = places[chosen & (copy == 0)]
        self._notes[number] += Counter({kind: int(counts[noted].sum()) for kind, counts in encoded.notes.items()})
        if (long := encoded.notes.get(TOO_LONG_TOKENS)) is not None:
            self._facts["long"] += long[noted][long[noted] > 0].tolist()
        chosen &= ~encoded.is_left_out[places]
        places, copy, shares = places[chosen], copy[chosen], copies[places[chosen]].astype(np.uint64)
        keys = choose.keys(encoded.marks)[places] // shares + np.uint64(2**64 - 1) // shares * copy.astype(np.uint64)
        batch = encoded.batch(self._store.dtype).take(places)
        batch.table["copy"] = copy
        batch.table["tag"] = self._lane_numbers(encoded)[places] << GROUP_SHIFT | IS_COPY * (copy > 0)
        while len(table := batch.table):
            weights = np.cumsum(table["tokens"].astype(np.int64) + table["id_bytes"] + DOCUMENT_WEIGHT) + self._weight
            count = min(len(table), int(np.searchsorted(weights, PART_WEIGHT)) + 1)
            own, batch = batch.take(slice(count)).compact(), batch.take(slice(count, None))
            self._keys.append(keys[:count])
            keys = keys[count:]
            own.table["address"] <<= choose.unit.row_shift
            own.table["owner"] = number
            self._batches.append(own)
            self._weight = int(weights[count - 1])
            if self._weight >= PART_WEIGHT:
                self._end_part()

    def _end_part(self) -> None:
        batch, keys, digests = Batch.of_all(self._batches), np.concatenate(self._keys), (xxh3_64(), xxh3_64())
        for one in self._batches:
            for digest, buffer in zip(digests, one.buffers, strict=True):
                digest.update(buffer.data)
        if self.task.in_order:
            batch = batch.take(np.argsort(batch.table["copy"], kind="stable"))
        else:
            tags = batch.table["tag"].astype(np.int64)
            batch.table["tag"] = tags | (bands := band_of(keys))
            batch = batch.take(np.lexsort((keys, tags, bands, tags >> GROUP_SHIFT)))
        digest = xxh3_64(b"".join(one.digest() for one in digests))
        for field in ("address", "owner", "tokens", "id_bytes", "text_bytes", "copy"):
            digest.update(batch.table[field].tobytes())
        name, columns = f"{self._key}-{len(self._facts['parts']):x}", {}
        for field in ("tokens", "tag"):
            values = batch.table[field].astype(np.min_scalar_type(batch.table[field].max()))
            columns[field] = [self._receipt.size, values.dtype.str]
            self._receipt.write(values)
        self._facts["parts"].append(Part(name, f"{self._key}.encoded", columns, len(keys), digest.intdigest()))
        self._facts["text_bytes"] += int(batch.table["text_bytes"].sum(dtype=np.int64))
        self._store.put(name, batch)
        self._batches, self._keys, self._weight = [], [], 0

    def finish(self, tallies: list[Tally | None]) -> None:
        if self._batches:
            self._end_part()
        units = [tally and [to_json(tally), self._notes[number]] for number, tally in enumerate(tallies)]
        self._receipt.footer = self._facts | {
            "units": units,
            "groups": sorted(self._groups),
            "lanes": list(self._lanes),
        }


@dataclass(frozen=True)
class PartMaker:
    encoder: UnitEncoder
    store: Store
    taggers: Mapping[str, Tagger]  # by source, in their order
    usage: Usage | None = None

    def _tagger(self, task: EncodeTask) -> tuple[str, Tagger]:
        return list(self.taggers.items())[task.source]

    def _key(self, task: EncodeTask) -> str:
        units = [(self.encoder.shape_key(one), one.files_key, one.file_number) for one in task.units]
        uses = None if task.is_held_out or not self.usage else (self.usage.key, task.most_uses)
        tags = (
            [tags_key(one, self._tagger(task)[1]) for one in task.units],
            None if task.lanes is None else sorted(task.lanes),
        )
        return fingerprint(units, task.in_order, task.bands.start, task.bands.stop, task.is_held_out, uses, tags)

    def _is_spent(self, task: EncodeTask, number: int) -> bool:
        unit = task.units[number]
        if not (self.usage and task.known) or task.also_held_out or unit.window_rows or unit.window_start:
            return False
        counts = self.usage.between(task.source, *unit.addresses)[:, -1]
        return np.count_nonzero(counts > task.most_uses) == task.known[number]

    def _encode(self, task: EncodeTask) -> tuple[dict[str, Any], int]:
        """Returns its receipt, and how many of its units were kept from an earlier job."""
        turns, tallies, before, reused = Turns(), list[Tally | None](), 0, 0
        source, tagger = self._tagger(task)
        with ExitStack() as stack:
            sides, receipts = [], []
            for one in (task, task.held_out())[: 1 + task.also_held_out]:
                receipts.append(
                    stack.enter_context(create_checked(self.store.receipts / f"{(key := self._key(one))}.encoded"))
                )
                sides.append(_Side(one, key, self.store, receipts[-1], source))
            for number, unit in enumerate(task.units):
                tallies.append(tally := None if self._is_spent(task, number) else Tally())
                if tally is None:
                    continue
                choosers = [
                    _Chooser(one.task, unit, None if one.task.is_held_out else self.usage, before, bool(tagger.repeat))
                    for one in sides
                ]
                marked, earlier_turns = replace(unit, view=unit.view.marking()), turns.count
                with closing(self.encoder.batches(marked, tally, partial(_any, choosers), turns, tagger)) as batches:
                    for encoded in batches:
                        for side, choose in zip(sides, choosers, strict=True):
                            side.add(number, encoded, choose)
                before += tally.documents
                if self.encoder.is_kept and turns.count == earlier_turns:
                    reused += 1
            for side in sides:
                side.finish(tallies)
        return receipts[0].footer, reused

    def __call__(self, task: EncodeTask) -> Done:
        with suppress(DamagedFile):
            receipt = read_footer(self.store.receipts / f"{self._key(task)}.encoded", check_all=True)
            is_stored = all(self.store.has(Part(*part).name, task.needs_tokens) for part in receipt["parts"])
            if is_stored or not task.needs_tokens:
                return self._done(task, receipt, is_stored, len(task.units))
        receipt, reused = self._encode(task)
        return self._done(task, receipt, True, reused)

    def _done(self, task: EncodeTask, receipt: dict[str, Any], is_stored: bool, reused: int) -> Done:
        parts, notes = [Part(*one) for one in receipt["parts"]], Counter[str]()
        rows, details, tallies, lines = [], [], [], []
        for unit, found in zip(task.units, receipt["units"], strict=True):
            lines.append(found[0].get("next_number", 0) if found else -1)
            if found:
                tallies.append(tally := Tally.from_json(found[0]).of_training())
                notes.update(found[1])
                rows.append(read_row(task.source, unit, tally, task.is_held_out, task.bands))
                own = {
                    kind: count
                    for kind, count in sorted(found[1].items())
                    if kind not in (SPELT, PEEKED, TOO_LONG_TOKENS)
                }
                details.append(details_of(tally, own))
        slices, reads = slices_of(parts, self.store, task.step), Reads.of(rows, details)
        facts = receipt["text_bytes"], receipt["long"], is_stored, reused, receipt["groups"], receipt["lanes"]
        return Done(parts, slices, task.step, Tally.sum(tallies), reads, lines, notes, *facts)
