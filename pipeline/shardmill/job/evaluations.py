"""Reads the config's evaluation sets into the step that looks for their items."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from shardmill.curation.assets import pickled_asset
from shardmill.curation.decontamination import Decontaminate
from shardmill.curation.items import ItemIndex, Parts, joined, parts_of, without_stock
from shardmill.curation.removals import Origin
from shardmill.engines import InlineEngine, Load
from shardmill.engines.runner import Runner, run_waves_together
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.log import log
from shardmill.output.curated import PLACE, columns_of, table_of
from shardmill.output.manifest import EvaluationSummary
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import read_documents
from shardmill.sources.inputs import Input
from shardmill.sources.units import Tally, Unit
from shardmill.storage import Location
from shardmill.texts import integers, starts_of

MAX_GRAMS = 100_000_000
PLACES = pa.schema(PLACE)


class _Read(NamedTuple):
    tally: Tally
    parts: list[Parts]
    places: list[Any]  # a table of each batch's


def _check_size(parts: Sequence[Parts], what: object) -> None:
    if sum(len(one.grams) for one in parts) > MAX_GRAMS:
        raise ShardmillError(
            f"With {what}, the evaluation sets have over {MAX_GRAMS // 2:,} words, which is the limit. "
            "Check that `decontaminate` names no training corpus."
        )


@dataclass(frozen=True)
class _ItemsTask:
    unit: Unit

    def run(self, _: None = None) -> _Read:
        found = _Read(Tally(), [], [])
        for batch in read_documents(self.unit, found.tally):
            found.parts.append(parts_of(batch, self.unit.view))
            found.places.append(
                pa.table({"row": integers(batch.rows)} | ({} if batch.ids is None else {"id": batch.ids}))
            )
            _check_size(found.parts, self.unit)
        return found

    def __str__(self) -> str:
        return str(self.unit)


def _read(resolved: Input) -> _Read:
    catalog, so_far = Catalog(Runner(InlineEngine()), resolved), list[Parts]()

    def on_result(_: int, result: _Read) -> _Read:
        so_far.extend(result.parts)
        _check_size(so_far, resolved.name)
        return result

    def run_wave(tasks: list[_ItemsTask]) -> list[Any]:
        return catalog.runner.wave(_ItemsTask.run, tasks, Load(catalog.remote), on_result)

    done = run_waves_together({0: catalog.everything(_ItemsTask)}, run_wave)[0]
    if not so_far:
        raise ShardmillError(f"The evaluation set {resolved.name} has no items. Check its `column` and `split`.")
    places = [
        table_of(PLACES, Origin.of(resolved, unit).placed(table), len(table))
        for unit, (_, one) in zip(catalog.numbering.number([unit for unit, _ in done]), done, strict=True)
        for table in one.places
    ]
    parts = without_stock(joined([parts for _, one in done for parts in one.parts]))
    return _Read(Tally.sum(one.tally for _, one in done), [parts], places)


class Evaluations:
    def __init__(self, inputs: Sequence[Input], overlaps: Sequence[float], folder: Location) -> None:
        self._inputs, sets = inputs, list(map(_read, inputs))
        _check_size(by_set := [one.parts[0] for one in sets], inputs[-1].name)
        self._tallies, sizes = [one.tally for one in sets], [one.tally.documents for one in sets]
        self._firsts = starts_of(sizes)
        for resolved, parts, tally in zip(inputs, by_set, self._tallies, strict=True):
            if lacking := tally.skipped.total():
                log.warning(
                    f"{lacking:,} of the {tally.rows:,} rows of the evaluation set {resolved.name} have no text."
                )
            if not len(parts.grams):
                log.warning(f"Every item of the evaluation set {resolved.name} is too short or too common to be found.")
        places = columns_of(pa.concat_tables([table for one in sets for table in one.places]))
        self.index = index = ItemIndex.of(joined(by_set), np.repeat(overlaps, sizes), places)
        arrays = (index.grams.hashes, index.grams.owners, index.needed, index.items)
        digests, names = [xxh3_128_hexdigest(one.tobytes()) for one in arrays], [one.name for one in inputs]
        key = fingerprint(digests, names, sizes, places["row"].to_pylist(), places["id"].to_pylist())
        self.step = Decontaminate(
            pickled_asset(fingerprint(key, places["file"].unique().to_pylist()), folder, index), key
        )

    def summarize(self, found: Sequence[int]) -> dict[str, EvaluationSummary]:
        """`found` are the numbers of the items that documents were removed for, in order."""
        has_none = np.bincount(self.index.items, self.index.sizes) == 0
        short, hits = np.add.reduceat(has_none, self._firsts[:-1], dtype=np.int64), np.searchsorted(found, self._firsts)
        return {
            one.name: EvaluationSummary(
                tally.documents, int(short[at]), int(hits[at + 1] - hits[at]), one.current, tally.skipped.total()
            )
            for at, (one, tally) in enumerate(zip(self._inputs, self._tallies, strict=True))
        }
