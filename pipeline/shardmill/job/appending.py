"""Adds phases to a finished output. It stays the old one, for every reader, until the new manifest replaces its own."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from xxhash import xxh3_128_hexdigest

from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.job.chat import check_chat, template_key
from shardmill.job.continuation import Continuation
from shardmill.job.ownership import Ownership
from shardmill.job.production import Production
from shardmill.job.record import Pending, steps_of
from shardmill.job.setting import Job
from shardmill.job.tokenizers import Recipe
from shardmill.job.trainers import check_masks, check_phases
from shardmill.log import log
from shardmill.output.files import File
from shardmill.output.manifest import Manifest, Shard
from shardmill.sources.inputs import Input
from shardmill.stages.catalog import Catalog
from shardmill.stages.encode import EncodeStage
from shardmill.stages.lay_out import count_dropped
from shardmill.stages.layout import Layout
from shardmill.stages.layout_file import load_layout, save_layout
from shardmill.stages.provision import Parts
from shardmill.stages.removals import UnitRemovals, without_listed, write_removed
from shardmill.stages.runner import retry_if_corrupt
from shardmill.storage import delete_all


def _as_first_seen(one: Input, earlier: Sequence[Input]) -> Input:
    old = next((known.recorded for known in earlier if known.name == one.name), None)
    return replace(one, first_seen=old and replace(old, files=old.files + one.current.files[len(old.files) :]))


class Appending(Production):
    def __init__(self, job: Job, owner: Ownership, catalogs: Sequence[Catalog], plan: Continuation) -> None:
        """`owner` is the finished job's."""
        if owner.record.naming.joined:
            raise ShardmillError("nanoGPT's train.bin is one file, which an append would change. Use another output.")
        if plan.after.config.has_masks != job.config.has_masks and job.config.output.trainer == "olmo-core":
            raise ShardmillError(
                "OLMo-core needs a mask for every shard, and the old ones have none. Use another output."
            )
        check_phases(plan.after.config)
        if not job.config.has_chat:
            check_masks(plan.after.config)
        self.old_record, self._old_inputs = owner.record, owner.inputs
        job.config, owner.inputs = plan.after.config, [_as_first_seen(one, owner.inputs) for one in plan.after.inputs]
        super().__init__(job, owner, catalogs)
        self._verdicts: str | None = None
        self._listed: list[UnitRemovals] = []
        self._new_phases = job.phases[-plan.new_phases :]
        log.info(f"Appending the phase(s) {', '.join(str(phase.name) for phase in self._new_phases)} to {self.out}.")

    def prepare_tokenizer(self, recipe: Recipe) -> EncodeStage:
        check_chat(self.job.config, recipe)
        self._template = template_key(self.job.config, recipe)
        return super().prepare_tokenizer(recipe)

    def _adopt_verdicts(self, key: str) -> None:
        self._verdicts, self.owner.inputs = key, [catalog.input for catalog in self.catalogs]
        pairs = zip(self._old_inputs, self.owner.inputs, strict=False)
        self._old_inputs = [replace(old, verdicts=new.verdicts) for old, new in pairs]

    def _removed_files(self, parts: Parts) -> list[File]:
        old, new = self._earlier.removed, list(without_listed(self._removals(parts.layout), self._listed))
        return old + write_removed(self.job.runner, self.job.work.parts, self.out.location, new, len(old))

    def _extended(self, encode: EncodeStage) -> Parts:
        stored = self.out / self.old_record.layout_name
        if not (layout := load_layout(stored, self._old_inputs, self.job.config.output.validation_shards)):
            raise self._cannot_mend()
        parts, self._listed = Parts(layout, encode), self._removals(layout)
        if layout.from_release_1:
            count_dropped(layout.sections[0], parts)
            layout.from_release_1 = False
        for section in layout.sections:
            section.phase = None if section.is_held_out else section.phase or self.job.phases[0].name
        self._add_phases(parts, self._new_phases)
        return parts

    def _run_of(self, layout: Layout) -> str:
        """The same for the same new shards, so that a resumed append keeps them and another does not."""
        slices = [xxh3_128_hexdigest(section.slices.tobytes()) for section in layout.sections]
        uses = [(use.source, use.unit.key, use.tokens, repr(use.grid)) for use in layout.uses]
        sizes = [(section.phase, section.tokens) for section in layout.sections]
        return fingerprint(self.old_record.run, slices, uses, sizes, [one.name for one in self.owner.inputs])

    def _make_room(self, pending: Pending) -> None:
        old = self.old_record
        self.out.check_room(old.naming, old.naming)
        if old.pending and old.pending != pending:
            finished = old.naming._replace(shards=old.shards)
            delete_all(self.out / path for path in self.out.shard_paths(old.naming) if not finished.fits(path))
            self.job.work.delete_receipts(old.pending.run)
        old.pending = pending
        old.write(self.out)

    def lay_out(self, encode: EncodeStage) -> Parts:
        parts = retry_if_corrupt(lambda: self._extended(encode))
        self._make_room(pending := Pending(self._run_of(parts.layout), parts.layout.shards, len(self.job.phases)))
        inputs = self.owner.inputs
        self.record = replace(
            self.old_record,
            config=self.job.config.model_dump(mode="json"),
            inputs={one.name: one.recorded for one in inputs},
            moved={one.name: one.current for one in inputs if one.current != one.recorded},
            run=pending.run,
            shards=pending.shards,
            appends=self.old_record.appends + 1,
            pending=None,
            steps=steps_of(inputs),
            template=self._template,
            verdicts=self._verdicts,
        )
        self.owner.layout = parts.layout
        save_layout(parts.layout, self.out / self.record.layout_name)
        return parts

    def _seconds(self) -> dict[str, float]:
        return {
            stage: round(one, 3)
            for stage, one in (Counter(super()._seconds()) + Counter(self.job.runner.seconds)).items()
        }

    def write_manifest(self, parts: Parts, shards: list[Shard]) -> Manifest:
        phases = [one.phase for one in parts.layout.sections for _ in range(parts.layout.shards_in(one))]
        named = [replace(shard, phase=phase) for shard, phase in zip(shards, phases, strict=True)]
        manifest = super().write_manifest(parts, named)
        self.record.write(self.out)
        self.owner.record = self.record
        return manifest
