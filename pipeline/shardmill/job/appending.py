"""Adds phases to a finished output. It stays the old one, for every reader, until the new manifest replaces its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from shardmill.errors import ShardmillError
from shardmill.job.chat import check_chat, template_key
from shardmill.job.continuation import Continuation
from shardmill.job.flow import Progress
from shardmill.job.ownership import Ownership
from shardmill.job.production import Production
from shardmill.job.recipes import check_tokens
from shardmill.job.record import steps_of
from shardmill.job.setting import Job
from shardmill.job.tokenizers import Recipe, special_tokens
from shardmill.job.trainers import check_masks, check_phases
from shardmill.log import log
from shardmill.output.manifest import Manifest, PhaseSummary
from shardmill.sources.catalog import Catalog
from shardmill.sources.inputs import Input


def _as_first_seen(one: Input, earlier: Sequence[Input]) -> Input:
    old = next((known.recorded for known in earlier if known.name == one.name), None)
    return replace(one, first_seen=old and replace(old, files=old.files + one.current.files[len(old.files) :]))


def _check(job: Job, owner: Ownership, plan: Continuation, recipe: Recipe) -> None:
    if owner.record.naming.joined:
        raise ShardmillError("nanoGPT's train.bin is one file, which an append would change. Use another output.")
    if plan.after.config.has_masks != job.config.has_masks and job.config.output.trainer == "olmo-core":
        raise ShardmillError("OLMo-core needs a mask for every shard, and the old ones have none. Use another output.")
    check_phases(plan.after.config)
    if not job.config.has_chat:
        check_masks(plan.after.config)
    check_chat(plan.after.config, recipe)
    check_tokens(plan.after.config, special_tokens(recipe), bool(recipe.steps))


def cutoffs_of(manifest: Manifest) -> dict[str, dict[str, list[float]]]:
    return {name: one.cutoffs for name, one in manifest.sources.items() if one.cutoffs}


def progress_of(manifest: Manifest, first_phase: str | None) -> Progress:
    """What was made without phases becomes the first."""
    targets = Counter({name: one.target_tokens for name, one in manifest.sources.items()})
    progress = Progress(
        manifest.shard_tokens, list(manifest.shards), list(manifest.phases), targets, manifest.dropped_tokens
    )
    progress.cutoffs = cutoffs_of(manifest)
    if not manifest.phases:
        own = [
            at
            for at, shard in enumerate(manifest.shards)
            if shard.split == "train" or not manifest.config.get("holdout")
        ]
        held_out, tokens = Counter[str](), sum(manifest.shards[at].tokens for at in own)
        for at, shard in enumerate(manifest.shards):
            if own[0] <= at <= own[-1]:
                progress.shards[at] = replace(shard, phase=first_phase)
            else:
                held_out.update({name: amount.tokens for name, amount in shard.sources.items()})
        progress.phases = [PhaseSummary(first_phase or "", tokens, own[0], len(own), dict(targets - held_out))]
    return progress


def append(job: Job, owner: Ownership, catalogs: Sequence[Catalog], plan: Continuation, recipe: Recipe) -> Manifest:
    """`owner` is the finished job's."""
    _check(job, owner, plan, recipe)
    old, manifest, accounts = owner.record, owner.manifest, owner.accounts()
    assert manifest is not None
    job.config, inputs = plan.after.config, [_as_first_seen(one, owner.inputs) for one in plan.after.inputs]
    names = ", ".join(str(phase.name) for phase in job.phases[-plan.new_phases :])
    log.info(f"Appending the phase(s) {names} to {job.out}.")
    owner.inputs = inputs
    owner.record = replace(
        old,
        config=job.config.model_dump(mode="json"),
        inputs={one.name: one.recorded for one in inputs},
        moved={one.name: one.current for one in inputs if one.current != one.recorded},
        appends=old.appends + 1,
        is_appending=False,
        steps=steps_of(inputs),
        template=template_key(job.config, recipe),
    )
    job.out.check_room(owner.record.naming, owner.files)
    production = Production(job, owner, catalogs, is_staged=False)
    production.deduplicate(manifest.curation)
    production.prepare_tokenizer(recipe)
    progress = replace(progress_of(manifest, job.phases[0].name), accounts=accounts)
    done = [*old.runs[:-1], replace(old.runs[-1], config=old.runs[-1].config or old.config)]
    runs, listed = [*done, production.new_run(len(manifest.shards), plan.new_phases)], production.removals(accounts)
    with owner.appending(old):
        production.write_shards(runs, progress)
    return production.publish(runs, progress, listed)
