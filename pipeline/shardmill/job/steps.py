"""Turns a source's `where` and `filters`, and the config's evaluation sets, into steps."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

from xxhash import xxh3_128_hexdigest

from shardmill.config import filters, schema
from shardmill.config.schema import Config
from shardmill.config.source import Source
from shardmill.curation import models
from shardmill.curation.assets import Asset, pickled_asset
from shardmill.curation.barring import Exclude
from shardmill.curation.functions import PythonFilter, files_key, function_asset
from shardmill.curation.pii import MaskPii, stored_ids
from shardmill.curation.rules import Rules
from shardmill.curation.urls import UrlFilter, read_block_lists
from shardmill.curation.where import Where
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.job.evaluations import Evaluations
from shardmill.output.manifest import EvaluationSummary
from shardmill.output.work import WorkFolder
from shardmill.sources.inputs import resolve
from shardmill.sources.lists import read_lines
from shardmill.sources.values import WHOLE_ROW
from shardmill.sources.view import Step
from shardmill.storage import Access, locate


def excluded_ids(given: schema.Exclude, usual: Access, sources: Iterable[Mapping[str, Any]]) -> frozenset[str]:
    """As the documents of the `sources` bear them."""
    lists = {path: list(read_lines(locate(path, given.access if given.storage else usual))) for path in given.ids}
    if empty := next((path for path, listed in lists.items() if not listed), None):
        raise ShardmillError(f"{empty} lists no id. Write it again, or remove it from `exclude`.")
    return frozenset(stored_ids([one for listed in lists.values() for one in listed], sources))


class StepMaker:
    """It remembers the assets of the steps that it has made, which workers on other nodes need."""

    def __init__(self, work: WorkFolder, config: Config | None = None) -> None:
        self._work, self._config, self._sets = work, config, config.decontaminate if config else []
        self.assets: dict[str, Asset] = {}
        self._loaded: dict[str, Asset] = {}
        self.run = uuid.uuid4().hex  # a job that is resumed sets its own, before any step is made

    def _kept(self, asset: Asset) -> Asset:
        return self.assets.setdefault(asset.key, asset)

    def _model(self, settings: filters.Language | filters.Classifier, source: Source) -> Asset | None:
        if settings.model and settings.model not in self._loaded:
            access = settings.access if settings.storage else source.access
            self._loaded[settings.model] = self._kept(
                models.fasttext_asset(settings.model, access, self._work.curation)
            )
        return self._loaded.get(settings.model or "")

    def _url(self, settings: filters.Url, source: Source) -> UrlFilter:
        access = settings.access if settings.storage else source.access
        if (name := repr(settings.block)) not in self._loaded:
            entries = read_block_lists(locate(path, access) for path in settings.block)
            self._loaded[name] = self._kept(
                pickled_asset(xxh3_128_hexdigest(entries.data), self._work.curation, entries)
            )
        return UrlFilter(self._loaded[name], settings.column)

    def _python(self, settings: filters.Python, source: Source) -> PythonFilter:
        function, text_key = function_asset(settings.function, self._work.curation), source.text_column or "text"
        columns = tuple(
            name for name in ([WHOLE_ROW] if settings.columns is None else settings.columns) if name != text_key
        )
        if settings.files is None:
            return PythonFilter(self._kept(function), text_key, columns, run=self.run)
        return PythonFilter(self._kept(function), text_key, columns, files=files_key(settings.files, source.access))

    def _filter(self, given: filters.Filter, source: Source) -> Step:
        settings, what = getattr(given, given.name), f"The filter {given.name} of source {source.name}"
        if isinstance(settings, filters.Language):
            labels = models.known_labels(model := self._model(settings, source), settings.keep, what)
            guides_c4 = any(one.c4 and not one.c4.language for one in source.filters) and len(labels) > 1
            return models.ModelFilter(given.name, model, labels, settings.min_score, None, rewrites=guides_c4)
        if isinstance(settings, filters.Classifier):
            labels = models.known_labels(model := self._model(settings, source), [settings.label], what)
            bounds = settings.min_score, settings.max_score
            return models.ModelFilter(given.name, model, labels, *bounds, score_column=settings.score_column)
        if isinstance(settings, filters.Url):
            return self._url(settings, source)
        if isinstance(settings, filters.MaskPii):
            return MaskPii(settings.email, settings.ip)
        if isinstance(settings, filters.Python):
            return self._python(settings, source)
        at = next(at for at, one in enumerate(source.filters) if one is given)
        before = [one.language.keep for one in source.filters[:at] if one.language]
        after = [one.language.keep for one in source.filters[at:] if one.language]
        return Rules.of(given.name, settings, (before[-1:] or after or [["en"]])[0], what, is_told=bool(before))

    def _own(self, source: Source) -> tuple[Step, ...]:
        where = [Where.parse(source.where, source.name, source.text_column)] if source.where else []
        return (*where, *(self._filter(one, source) for one in source.filters))

    def all_of(self, source: Source) -> tuple[Step, ...]:
        steps = (*self._own(source), self._evaluations.step) if self._sets else self._own(source)
        return (*steps, self._exclusion) if source.id_column and self._exclusion else steps

    @cached_property
    def _exclusion(self) -> Exclude | None:
        if not ((config := self._config) and config.exclude):
            return None
        ids = excluded_ids(config.exclude, config.output.access, config.stored_sources)
        return Exclude(
            self._kept(pickled_asset(fingerprint(sorted(ids)), self._work.curation, ids)), bool(config.dedup)
        )

    def for_rereading(self, source: Source) -> tuple[Step, ...]:
        """Those that can have changed the text of a document that was kept, or given it a column."""
        names = ("c4", "mask_pii", "python", *["language"] * any(one.c4 for one in source.filters))
        wanted = (
            one for one in source.filters if one.name in names or (one.classifier and one.classifier.score_column)
        )
        return tuple(self._filter(one, source) for one in wanted)

    @cached_property
    def _evaluations(self) -> Evaluations:
        inputs = [resolve(one, self._work, steps=self._own(one)) for one in self._sets]
        found = Evaluations(inputs, [one.overlap for one in self._sets], self._work.curation)
        self._kept(found.step.index)
        return found

    def summarize_evaluations(self, found: Sequence[int]) -> dict[str, EvaluationSummary]:
        return self._evaluations.summarize(found) if self._sets else {}
