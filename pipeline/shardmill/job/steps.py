"""Turns a source's `where` and `filters`, and the config's evaluation sets, into steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128_hexdigest

from shardmill.config import filters
from shardmill.config.source import Evaluation, Source
from shardmill.curation import decontamination, models
from shardmill.curation.assets import Asset, pickled_asset
from shardmill.curation.functions import PythonFilter, function_asset
from shardmill.curation.pii import MaskPii
from shardmill.curation.rules import Rules
from shardmill.curation.where import Where
from shardmill.engines import InlineEngine, Load
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.log import log
from shardmill.output.curated import PLACE, columns_of, table_of
from shardmill.output.manifest import EvaluationSummary
from shardmill.output.work import WorkFolder
from shardmill.sources.documents import read_documents
from shardmill.sources.inputs import Input, resolve
from shardmill.sources.units import Tally, Unit
from shardmill.sources.values import WHOLE_ROW
from shardmill.sources.view import Step
from shardmill.stages.catalog import Catalog
from shardmill.stages.removals import Origin
from shardmill.stages.runner import Runner, run_waves_together
from shardmill.texts import integers, starts_of

PLACES = pa.schema(PLACE)
REWRITING = ("c4", "mask_pii", "python")


class _ReadItems(NamedTuple):
    tally: Tally
    batches: list[tuple[Any, Any, Any]]  # the n-grams, how many each item has, and a table of the rows and ids


@dataclass(frozen=True)
class _ItemsTask:
    unit: Unit

    def run(self, _: None = None) -> _ReadItems:
        found = _ReadItems(Tally(), [])
        for batch in read_documents(self.unit, found.tally):
            grams, bounds = decontamination.grams_of(batch.texts)
            table = pa.table({"row": integers(batch.rows)} | ({} if batch.ids is None else {"id": batch.ids}))
            found.batches.append((grams.copy(), np.diff(bounds), table))
            if sum(len(one[0]) for one in found.batches) > decontamination.MAX_GRAMS:
                raise _too_many_items(self.unit)
        return found

    def __str__(self) -> str:
        return str(self.unit)


def _too_many_items(what: object) -> ShardmillError:
    return ShardmillError(
        f"With {what}, the evaluation sets have over {decontamination.MAX_GRAMS:,} words, which is the limit. "
        "Check that `decontaminate` names no training corpus."
    )


def _items_of(resolved: Input) -> list[tuple[Any, Any, Any]]:
    catalog, total = Catalog(Runner(InlineEngine()), resolved), 0

    def run_wave(tasks: list[_ItemsTask]) -> list[Any]:
        def on_result(_: int, result: _ReadItems) -> _ReadItems:
            nonlocal total
            if (total := total + sum(len(one[0]) for one in result.batches)) > decontamination.MAX_GRAMS:
                raise _too_many_items(resolved.name)
            return result

        return catalog.runner.wave(_ItemsTask.run, tasks, Load(catalog.remote), on_result)

    done = run_waves_together({0: catalog.everything(_ItemsTask)}, run_wave)[0]
    return [
        (grams, counts, table_of(PLACES, Origin.of(resolved, unit).placed(table), len(table)))
        for unit, (_, one) in zip(catalog.numbering.number([unit for unit, _ in done]), done, strict=True)
        for grams, counts, table in one.batches
    ]


class _Evaluations(NamedTuple):
    step: decontamination.Decontaminate
    inputs: list[Input]
    firsts: Any  # each set's first item


class StepMaker:
    """It remembers the assets of the steps that it has made, which workers on other nodes need."""

    def __init__(self, work: WorkFolder, evaluations: Sequence[Evaluation] = ()) -> None:
        self._work, self._sets = work, evaluations
        self.assets: dict[str, Asset] = {}
        self._models: dict[str, Asset] = {}

    def _kept(self, asset: Asset) -> Asset:
        return self.assets.setdefault(asset.key, asset)

    def _model(self, settings: filters.Language | filters.Classifier, source: Source) -> Asset | None:
        if settings.model and settings.model not in self._models:
            access = settings.access if settings.storage else source.access
            self._models[settings.model] = self._kept(
                models.fasttext_asset(settings.model, access, self._work.curation)
            )
        return self._models.get(settings.model or "")

    def _filter(self, given: filters.Filter, source: Source) -> Step:
        settings, what = getattr(given, given.name), f"The filter {given.name} of source {source.name}"
        if isinstance(settings, filters.Language):
            labels = models.known_labels(model := self._model(settings, source), settings.keep, what)
            return models.ModelFilter(given.name, model, labels, settings.min_score, None)
        if isinstance(settings, filters.Classifier):
            labels = models.known_labels(model := self._model(settings, source), [settings.label], what)
            return models.ModelFilter(given.name, model, labels, settings.min_score, settings.max_score)
        if isinstance(settings, filters.MaskPii):
            return MaskPii(settings.email, settings.ip)
        if isinstance(settings, filters.Python):
            function, text_key = function_asset(settings.function, self._work.curation), source.text_column or "text"
            columns = [WHOLE_ROW] if settings.columns is None else settings.columns
            return PythonFilter(self._kept(function), text_key, tuple(name for name in columns if name != text_key))
        return Rules(given.name, settings.model_dump_json())

    def _own(self, source: Source) -> tuple[Step, ...]:
        where = [Where.parse(source.where, source.name, source.text_column)] if source.where else []
        return (*where, *(self._filter(one, source) for one in source.filters))

    def all_of(self, source: Source) -> tuple[Step, ...]:
        return (*self._own(source), self._evaluations.step) if self._sets else self._own(source)

    def rewriting(self, source: Source) -> tuple[Step, ...]:
        """Those that can have changed the text of a document that was kept."""
        return tuple(self._filter(one, source) for one in source.filters if one.name in REWRITING)

    @cached_property
    def _evaluations(self) -> _Evaluations:
        inputs = [resolve(one, self._work, steps=self._own(one)) for one in self._sets]
        by_set = [_items_of(one) for one in inputs]
        for one, batches in zip(inputs, by_set, strict=True):
            if not batches:
                raise ShardmillError(f"The evaluation set {one.name} has no items. Check its `column` and `split`.")
            if not any(len(grams) for grams, _, _ in batches):
                log.warning(f"No item of the evaluation set {one.name} has 8 words, so none can be found.")
        grams, counts, tables = zip(*(batch for batches in by_set for batch in batches), strict=True)
        if sum(map(len, grams)) > decontamination.MAX_GRAMS:
            raise _too_many_items(inputs[-1].name)
        sizes, places = (
            [sum(len(one[1]) for one in batches) for batches in by_set],
            columns_of(pa.concat_tables(tables)),
        )
        overlaps = np.repeat([one.overlap for one in self._sets], sizes)
        index = decontamination.ItemIndex.of(np.concatenate(grams), np.concatenate(counts), overlaps, places)
        digests = [xxh3_128_hexdigest(array.tobytes()) for array in (index.items.grams, index.items.owners, overlaps)]
        key = fingerprint(
            digests, [one.name for one in inputs], sizes, places["row"].to_pylist(), places["id"].to_pylist()
        )
        step = decontamination.Decontaminate(self._kept(pickled_asset(key, self._work.curation, index)))
        return _Evaluations(step, inputs, starts_of(sizes))

    def summarize_evaluations(self, found: Sequence[int]) -> dict[str, EvaluationSummary]:
        """`found` are the numbers of the items that documents were removed for, in order."""
        if not self._sets:
            return {}
        step, inputs, firsts = self._evaluations
        short = np.add.reduceat(step.index.value.sizes == 0, firsts[:-1], dtype=np.int64)
        items, hits = np.diff(firsts), np.diff(np.searchsorted(found, firsts))
        return {
            one.name: EvaluationSummary(int(items[at]), int(short[at]), int(hits[at]), one.current)
            for at, one in enumerate(inputs)
        }
