"""Says what a job will give, from a small sample and without writing anything."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.commands.estimates import Estimate, UnitSample, estimate, layout_tokens, sample_units, template_tokens
from shardmill.config.schema import Config, Holdout
from shardmill.curation.ranks import find_cutoffs
from shardmill.engines.base import cores
from shardmill.engines.inline import InlineEngine
from shardmill.errors import ShardmillError, choices
from shardmill.job import tokenizers
from shardmill.job.chat import chat_encoder, part_dtype
from shardmill.job.engine_choice import FILTERS, RAY_SECONDS, choose_engine
from shardmill.job.ownership import check_recipe
from shardmill.job.recipes import tagger_of, with_holdout, with_its_end
from shardmill.job.separators import find_separators
from shardmill.job.setting import Job
from shardmill.job.source_checks import MOST_WARNINGS
from shardmill.job.summary import funnel
from shardmill.job.trainers import fitted
from shardmill.mixture.sharding import auto_shard_tokens, whole_rows
from shardmill.mixture.targets import (
    divided,
    epochs_needed,
    in_validation,
    known_tokens,
    overall_weights,
    shortage,
    targets,
)
from shardmill.output.trainers import least_auto_shard_tokens
from shardmill.parts.tasks import REST
from shardmill.sources.catalog import Catalog
from shardmill.sources.cuts import STEPS
from shardmill.sources.documents import why_empty
from shardmill.sources.ledger import Ledger
from shardmill.sources.units import Tally
from shardmill.sources.verdicts import DUPLICATES
from shardmill.sources.view import Documents
from shardmill.texts import from_bytes, integers
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.training.blueprint import Blueprint
from shardmill.tokenizer.training.pieces import PieceFinder

LOCAL_BYTES, REMOTE_BYTES = 1 << 30, 128 << 20  # read, of all sources together
FILTERED_BYTES, SLOWLY_FILTERED_BYTES = 128 << 20, 16 << 20
FAST_BYTES, SLOW_BYTES = 48 << 20, 2 << 20  # encoded, by the kernels or by a library
STAND_IN_ERROR = 0.04
INDEX_BYTES, TABLE_BYTES = 16, 40  # for each document: in the index, about; and in its part
WRITE_BYTES_PER_SECOND = 500e6  # on one core


def _stand_in(config: Config, blueprint: Blueprint, samples: Sequence[Sequence[UnitSample]]) -> Spec:
    """The config's tokenizer, trained on windows that are not among those measured."""
    from shardmill.tokenizer.training.models import fit

    assert config.tokenizer.train is not None
    finder = PieceFinder(blueprint)
    batches = [finder.prepare(one.spare, Counter()) for source in samples for one in source]
    counts, _ = finder.count(batches).result()
    return fit(blueprint, config.tokenizer.train, counts, (batch.to_pylist() for batch in batches))[0]


@dataclass(frozen=True)
class _Unique:
    """A step in place of deduplication, since no sample can tell how many duplicates a document has."""

    key: str = "unique"
    columns: tuple[str, ...] = ()
    rewrites: bool = False

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        return batch._replace(columns={**batch.columns, DUPLICATES: integers(batch.rows * 0)})


def _samples(catalogs: Sequence[Catalog], fast: bool, has_dedup: bool) -> Iterator[list[UnitSample]]:
    """Each source's part follows its size, with a floor, so that a stand-in sees a fair mixture."""
    sizes = np.array([1 + sum(file.size for file in catalog.input.files) for catalog in catalogs])
    for catalog, part in zip(catalogs, 0.75 * sizes / sizes.sum() + 0.25 / len(sizes), strict=True):
        read, kept = REMOTE_BYTES if catalog.remote else LOCAL_BYTES, FAST_BYTES if fast else SLOW_BYTES
        if filters := {one.name for one in catalog.source.filters}:
            read = SLOWLY_FILTERED_BYTES if filters.intersection(FILTERS) else FILTERED_BYTES
        read = min(read, FILTERED_BYTES) if catalog.input.extractor else read
        tagger = tagger_of(catalog.source)
        if has_dedup:
            resolved = replace(
                catalog.input, view=replace(catalog.input.view, steps=(*catalog.input.view.steps, _Unique()))
            )
            catalog = catalog.with_input(resolved)
        if catalog.source.rank_by:
            tagger = replace(tagger, cutoffs=find_cutoffs(with_its_end(catalog), tagger))
        yield sample_units(catalog, int(part * read), int(part * kept) + 1, tagger)


def _estimates(job: Job, catalogs: Sequence[Catalog], recipe: tokenizers.Recipe) -> list[Estimate]:
    if isinstance(recipe, Spec):
        encoder = Encoder(recipe)
        samples = list(_samples(catalogs, encoder.plan is not None and not recipe.steps, bool(job.config.dedup)))
    else:
        samples = list(_samples(catalogs, recipe.trainer == "bytes" and not recipe.steps, bool(job.config.dedup)))
        encoder = Encoder(_stand_in(job.config, recipe, samples))
    encoder.encode(from_bytes([b"loads the kernels, which is no part of the rate"]))
    output, found = job.config.output, []
    separators = Separators(*(None if token is None else 0 for token in (output.begin_token, output.end_token)))
    chat = chat_encoder(job.config, encoder, find_separators(output, encoder.spec)) if job.config.has_chat else None
    for catalog, own in zip(catalogs, samples, strict=True):
        source, added = catalog.source, float(len(separators.ids))
        if chat and source.is_chat:
            added = template_tokens(own, chat)
        elif source.join or source.fim:
            added = layout_tokens(own, source, encoder, separators)
        found.append(estimate(catalog, own, encoder, added))
    return found


class _Lane(NamedTuple):
    source: int
    group: str
    name: str
    supply: int
    size: float  # in bytes


def _lanes(job: Job, estimates: Sequence[Estimate]) -> list[_Lane]:
    """As a run divides its sources."""
    lanes = []
    for at, (source, one) in enumerate(zip(job.config.sources, estimates, strict=True)):
        named = {group for phase in job.phases for number, group in phase.groups if number == at}
        own = {
            group: one.groups.get(group, 0) for group in {*named, *(() if source.temperature is None else one.groups)}
        }
        own[REST] = sum(tokens for group, tokens in one.groups.items() if group == REST or group not in own)
        for group, tokens in sorted(own.items()):
            name = f"{source.name}/{group}" if group else source.name
            lanes.append(_Lane(at, group, name, round(tokens), one.bytes * tokens / max(1, one.tokens)))
    return lanes


def _targets(job: Job, lanes: Sequence[_Lane]) -> list[list[int]]:
    """By phase and lane."""
    by_phase, left = [], [lane.supply for lane in lanes]
    for phase in job.phases:
        mixture = divided(phase, [lane[:2] for lane in lanes], [one.temperature for one in job.config.sources])
        by_phase.append(targets(mixture, left, lambda: [lane.size for lane in lanes]))
        left = [max(0, supply - spent) for supply, spent in zip(left, by_phase[-1], strict=True)]
    return by_phase


def _held_out_tokens(supply: int, holdout: Holdout | None) -> int:
    """`supply` is what is left for training."""
    return round(min(supply * holdout.share / (1 - holdout.share), holdout.max_tokens or math.inf)) if holdout else 0


def _shares_left(config: Config, name: str, tally: Tally) -> dict[str, float]:
    left = funnel(config.model_copy(update={"dedup": None}).model_dump(mode="json"), name, tally)
    left = {step: count for step, count in left.items() if step not in STEPS}
    return {step: round(count / max(1, tally.documents_read), 4) for step, count in left.items() if step != "read"}


def _lane_warnings(lanes: Sequence[tuple[_Lane, int, int]], max_epochs: float, groups: Sequence[str]) -> list[str]:
    """Each comes with the tokens that are wanted of it, and those in the validation shards."""
    found = []
    for lane, wanted, validation in lanes:
        if lane.group and lane.group not in groups:
            found.append(
                f"The weights name {lane.name}, and the sample has no such group. {choices(lane.group, groups)}"
            )
        elif problem := shortage(lane.name, wanted, lane.supply, validation, max_epochs):
            found.append(f"Source {lane.name} looks too small for its share. By this estimate: {problem}")
    return found


def plan(config: Config) -> dict[str, Any]:
    job = Job.of(config := with_holdout(config), InlineEngine())
    recipe = tokenizers.read_recipe(job)
    job.config = fitted(config, tokenizers.vocab_size(config, recipe))
    output = job.config.output
    check_recipe(job, recipe)
    job.check_holdout_column(catalogs := job.open_catalogs())
    if isinstance(recipe, Blueprint) and (saved := tokenizers.saved_tokenizer(job.out)):
        recipe = saved.spec if saved.note.training == tokenizers.train_stage(job, catalogs, recipe).key else recipe
    stand_in = isinstance(recipe, Blueprint)
    estimates = _estimates(job, catalogs, recipe)

    supplies = [round(one.tokens) for one in estimates]
    if not any(supplies):
        fix = why_empty(one.tally for one in estimates) or "Check `path` and `column`."
        raise ShardmillError(f"The sample of the sources holds no documents. {fix}")
    by_phase = _targets(job, lanes := _lanes(job, estimates))
    wanted, owners = [sum(column) for column in zip(*by_phase, strict=True)], [lane.source for lane in lanes]
    used = np.bincount(owners, wanted).astype(int).tolist()
    sized_by = known_tokens(job.phases) if all(phase.mixture.tokens for phase in job.phases) else sum(by_phase[0])
    shard_tokens = whole_rows(
        output.shard_tokens or auto_shard_tokens(sized_by, least_auto_shard_tokens(output.trainer)), output.pack
    )
    validation_shards = 0 if config.holdout else output.validation_shards
    validation = in_validation(by_phase[0], [lane.supply for lane in lanes], validation_shards * shard_tokens)
    held_out = sum(_held_out_tokens(supply, config.holdout) for supply in supplies)
    tokens, weights = sum(used) + held_out, overall_weights(job.phases)

    sources, warnings, seconds, encoded, documents = {}, [], 0.0, 0.0, 0.0
    for at, (catalog, one) in enumerate(zip(catalogs, estimates, strict=True)):
        source, share = catalog.source, used[at] / max(1, supplies[at])
        own = [(lane, wanted[place], validation[place]) for place, lane in enumerate(lanes) if lane.source == at]
        epochs = max(epochs_needed(need, lane.supply, head) for lane, need, head in own)
        sources[source.name] = {
            "files": len(catalog.input.files),
            "stored_bytes": sum(file.size for file in catalog.input.files),
            "bytes": round(one.bytes),
            "documents": round(one.documents),
            "tokens": supplies[at],
            "uncertainty": round(math.hypot(one.error, STAND_IN_ERROR * stand_in), 4),
            "used_tokens": used[at],
            "funnel": _shares_left(config, source.name, one.tally),
            "epochs": round(epochs if math.isfinite(epochs) else share, 3),
            "groups": {group: round(tokens) for group, tokens in one.groups.items() if group},
        }
        if weights and weights[at] and not supplies[at]:
            warnings.append(f"Source {source.name} looks empty. Check it, or set its weight to 0.")
        else:
            warnings += _lane_warnings(own, source.max_epochs, list(one.groups))[:MOST_WARNINGS]
        seconds += one.seconds_per_byte * one.bytes * (min(1, share) + stand_in + bool(config.dedup))
        encoded += min(used[at], one.tokens)
        documents += one.documents * share
    shards, phases = 0, []
    for phase, by_lane in zip(job.phases, by_phase, strict=True):
        count = sum(by_lane) // shard_tokens if output.drop_last else -(-sum(by_lane) // shard_tokens)
        by_source = {lane.name: one for lane, one in zip(lanes, by_lane, strict=True) if one}
        phases.append(
            {"name": phase.name, "tokens": sum(by_lane), "first_shard": shards, "shards": count, "sources": by_source}
        )
        shards += count
    shards += -(-held_out // shard_tokens)
    if config.dedup:
        warnings.append("No sample can tell how many documents are duplicates. These figures count them all.")
    if any(one.dedup_lines or one.dedup_substrings for one in config.sources):
        warnings.append("No sample can tell how much text is repeated. These figures count all of it.")
    if shards <= validation_shards:
        warnings.append("There will be no train shard. Lower output.shard_tokens or output.validation_shards.")
    written, workers = tokens * np.dtype(output.dtype).itemsize, config.execution.workers or cores()
    engine = choose_engine(config, [one.input for one in catalogs], recipe, tokens).engine
    part_width = part_dtype(config, tokenizers.vocab_size(config, recipe)).itemsize
    start_up = RAY_SECONDS if engine == "ray" else 0
    return {
        "sources": sources,
        "stand_in_tokenizer": stand_in,
        "tokens": tokens,
        "shard_tokens": shard_tokens,
        "shards": shards,
        "phases": phases if config.phases else [],
        "held_out_tokens": held_out,
        "output_bytes": round(written + documents * INDEX_BYTES),
        "work_bytes": round(encoded * part_width + documents * TABLE_BYTES),
        "workers": workers,
        "seconds": round((seconds + written / WRITE_BYTES_PER_SECOND) / workers + start_up, 1),
        "warnings": warnings,
    }
