"""`run` and `train`: a job's stages, in order."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from shardmill.config.comparing import changed_keys
from shardmill.config.loading import load_config
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError
from shardmill.job import appending, tokenizers
from shardmill.job.continuation import Continuation, continuation
from shardmill.job.engine_choice import choose_engine
from shardmill.job.flow import Progress
from shardmill.job.judging import Judging
from shardmill.job.local_work import keep_parts_local
from shardmill.job.ownership import Ownership, check_no_phase_is_lost, check_recipe
from shardmill.job.production import Production
from shardmill.job.recipes import with_holdout
from shardmill.job.record import Record
from shardmill.job.repairs import mend
from shardmill.job.setting import Job
from shardmill.job.source_checks import warn_if_none_is_excluded
from shardmill.job.trainers import fitted
from shardmill.loader.shards import Output
from shardmill.log import log
from shardmill.mixture.targets import known_tokens
from shardmill.output.folder import TOKENIZER
from shardmill.output.manifest import Manifest
from shardmill.output.pasting import lines_to_paste
from shardmill.output.takedowns import check_none_is_pending
from shardmill.records import to_json
from shardmill.sources.catalog import Catalog
from shardmill.tokenizer.warming import compile_ahead

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config


@contextmanager
def _opened(job: Job, config: Config, recipe: tokenizers.Recipe, earlier: Record | None) -> Iterator[list[Catalog]]:
    """Opens the sources, chooses an engine for them, and claims the output."""
    catalogs = job.open_catalogs(earlier.commits(config) if earlier else None)
    job.use_engine(*choose_engine(config, [one.input for one in catalogs], recipe, known_tokens(job.phases)))
    with job.claimed(catalogs, tokenizers.packages_of(recipe)):
        yield catalogs


def run_job(config: Config, overwrite: bool = False, append: bool = False) -> Output:
    if append and (overwrite or not config.phases):
        raise ShardmillError("--append adds the config's new `phases` to an output. Give some, and no --overwrite.")
    with Job.started(config) as job:
        earlier = Record.read(job.out, manifest := job.out.find_manifest())
        if manifest:
            check_none_is_pending(job.out, manifest)
        if overwrite:
            check_no_phase_is_lost(earlier, config, job.out)
        replaced, earlier = (earlier, None) if overwrite else (None, earlier)
        recipe = tokenizers.read_recipe(job, earlier)
        kept = None if earlier is None or earlier.may_change else earlier
        config = with_holdout(config, kept.config if kept else None)
        job.config = fitted(config, tokenizers.vocab_size(config, recipe), kept.config["output"] if kept else None)
        if kept:
            job.edition, job.steps.run = kept.edition, kept.run
        else:
            check_recipe(job, recipe)
        compile_ahead(recipe.document, tokenizers.vocab_size(config, recipe))
        if append:
            job.out.read_manifest()  # there must be a finished job
        with _opened(job, config, recipe, earlier) as catalogs:
            if not kept:
                job.check_holdout_column(catalogs)
            keep_parts_local(job, [one.input for one in catalogs])
            plan = _continuation(job, catalogs, append) if append or (earlier and earlier.appends) else None
            job.config, inputs = plan.before if plan else (job.config, [catalog.input for catalog in catalogs])
            owner = Ownership(job, inputs, recipe, overwrite, append)
            if replaced and replaced.tokenizer:
                tokenizers.warn_of_change(job, catalogs, recipe, replaced)
            return Output(job.out, _finished(job, owner, catalogs, recipe, plan))


def _produce(production: Production, recipe: tokenizers.Recipe) -> Manifest:
    """Each stage skips what an earlier run finished. If only the manifest is lost, each finished run is done again."""
    production.deduplicate()  # scan and match, if the config asks for that
    production.prepare_tokenizer(recipe)  # sample, count and merge, if it is trained
    runs, progress = production.record.runs or [production.new_run(0, len(production.job.phases))], Progress()
    for count in range(len(runs)):
        production.write_shards(runs[: count + 1], progress)  # encode, blend and write
    return production.publish(runs, progress)


def _finished(
    job: Job, owner: Ownership, catalogs: Sequence[Catalog], recipe: tokenizers.Recipe, plan: Continuation | None
) -> Manifest:
    damaged = owner.damaged(is_thorough=bool(plan and plan.new_phases))
    if not owner.manifest:
        with owner.open_to_corrections():
            manifest = _produce(Production(job, owner, catalogs, is_staged=owner.is_replacing), recipe)
        warn_if_none_is_excluded(job.config, manifest.sources.values())
    elif damaged:
        mend(Production(job, owner, catalogs, is_staged=True), recipe, damaged)
    elif not (plan and plan.new_phases):
        log.info(f"Nothing to do: {job.out} already holds this job, finished.")
        owner.clean_up()
    if plan and plan.new_phases:
        appending.append(job, owner, catalogs, plan, recipe)
    assert owner.manifest is not None
    return owner.manifest


def _continuation(job: Job, catalogs: Sequence[Catalog], append: bool) -> Continuation | None:
    """An output that was appended to is also resumed and mended by the config that did that."""
    record = Record.read(job.out, manifest := job.out.find_manifest())
    if record is None or not job.config.phases:
        return None
    plan = continuation(job, record, manifest.tokens if manifest else None, [one.input for one in catalogs])
    if plan.new_phases and not append:
        raise ShardmillError(f"The config has phases that {job.out} lacks. Pass --append to add them.")
    if not plan.new_phases and [one.files for one in plan.before.inputs] != [one.files for one in plan.after.inputs]:
        raise ShardmillError(f"The config has sources or files that {job.out} lacks. Append a phase that uses them.")
    return plan


def run(config: ConfigLike, *overrides: str, overwrite: bool = False, append: bool = False) -> dict[str, Any]:
    """Trains a tokenizer if the config asks for one, encodes the sources and writes the shards.

    Running it again resumes the job, or mends what `verify` found damaged. With `append`, it adds the config's new
    phases to a finished output. Returns the manifest, as a dict.
    """
    folder, manifest = run_job(load_config(config, *overrides), overwrite, append)
    if lines := lines_to_paste(folder, manifest):
        log.info("\n".join(lines))
    return to_json(manifest)


def train(config: ConfigLike, *overrides: str) -> dict[str, Any]:
    """Trains only the tokenizer, into the `tokenizer` folder of the output. Returns its path, size and sample."""
    config = with_holdout(load_config(config, *overrides))
    if config.tokenizer.train is None:
        raise ShardmillError(
            "This config loads a tokenizer, so there is none to train. Give `tokenizer.train` in place of `load`."
        )
    with Job.started(config) as job:
        recipe, earlier = tokenizers.read_recipe(job), Record.read(job.out, None)
        with _opened(job, config, recipe, earlier) as catalogs:
            manifest = job.out.find_manifest()
            record = Record.read(job.out, manifest)
            owner = record.tokenizer if record and not record.may_change else None
            changed = changed_keys(record.config, config.model_dump(mode="json")) if record else {}
            if owner and any(key.startswith("tokenizer.") for key in changed):
                raise tokenizers.irreplaceable(job.out)
            catalogs = Judging(job, catalogs).catalogs
            tokenizer = tokenizers.get_tokenizer(job, catalogs, recipe, None, record.runs if record else ())
            tokenizers.install(job.out, tokenizer, owner)
            if record is None or manifest:  # else an unfinished run's parts are there
                job.work.clear()
    path, report = (job.out / TOKENIZER).url, tokenizer.note.report or {}
    return {"path": path, "vocab_size": tokenizer.spec.size, "seconds": job.runner.seconds, **report}
