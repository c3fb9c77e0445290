"""Settles whose an output folder is: this job resumes there, is refused, or takes the folder over."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from shardmill.config.comparing import changed_keys
from shardmill.errors import ShardmillError
from shardmill.job import changes
from shardmill.job.chat import check_chat, template_key
from shardmill.job.record import Record
from shardmill.job.separators import check_before_training, find_separators, separators_of_release_1
from shardmill.job.setting import Job
from shardmill.job.tokenizers import Recipe, read_note, saved_tokenizer, vocab_size
from shardmill.job.trainers import check_masks, check_phases, check_separators, warn_of_bare_format
from shardmill.mixture.sharding import check_shard_count
from shardmill.mixture.targets import known_tokens
from shardmill.output.folder import LAYOUT, OutputFolder
from shardmill.output.manifest import Manifest
from shardmill.sources.inputs import Input
from shardmill.stages.layout import Layout
from shardmill.stages.layout_file import load_layout
from shardmill.stages.reads import Read
from shardmill.tokenizer.spec import Spec

DIFFERENCES_SHOWN = 6


def refuse_if(differences: Sequence[str], out: OutputFolder, appends: bool = False) -> None:
    if differences:
        more = len(differences) - DIFFERENCES_SHOWN
        listed = "; ".join(differences[:DIFFERENCES_SHOWN]) + (f"; and {more:,} more" if more > 0 else "")
        hint = " To add phases to it, pass --append." * any(one.startswith("phases was") for one in differences)
        advice = f"Choose another output.path, or pass --overwrite to replace it.{hint}"
        if appends:
            advice = "An append keeps the job's settings and old files, so restore them."
        raise ShardmillError(f"{out} holds a different job: {listed}. Nothing was changed. {advice}")


def check_recipe(job: Job, recipe: Recipe) -> None:
    name = job.config.name
    if job.config.output.format == "npy" and ("train" in name or "val" in name):
        raise ShardmillError(
            f"The readers of npy shards take any file with 'train' or 'val' in its name for that split, and `name` is "
            f"{name!r}. Choose another."
        )
    check_chat(job.config, recipe)
    check_masks(job.config)
    check_phases(job.config)
    warn_of_bare_format(job.config.output, vocab_size(job.config, recipe))
    if job.config.output.shard_tokens:
        check_shard_count(known_tokens(job.phases), job.config.output.shard_tokens)
    if isinstance(recipe, Spec):
        check_separators(job.config.output, find_separators(job.config.output, recipe), recipe)
    else:
        assert job.config.tokenizer.train is not None
        check_before_training(job.config.output, job.config.tokenizer.train, recipe)


class Ownership:
    """`record`, `inputs`, `manifest` and `layout` are this job's; the last two only if an earlier run got that far."""

    def __init__(self, job: Job, inputs: Sequence[Input], recipe: Recipe, overwrite: bool, append: bool) -> None:
        self.job, self.out, self.inputs, self._appends = job, job.out, list(inputs), append
        self.record = replace(Record.new(job.config, inputs, job.steps.run), template=template_key(job.config, recipe))
        self.manifest: Manifest | None = None
        self.layout: Layout | None = None
        self._replaced: Record | None = None  # a job whose shards stay until this one's layout exists
        manifest = self.out.find_manifest()
        old = Record.read(self.out, manifest)
        if old and not (overwrite or old.may_change):
            self.manifest = manifest
            self._resume(old, recipe)
            return
        self.out.check_room(self.record.naming, old.naming if old else None)
        self._replaced = old
        if not (old and (manifest or self.out.shard_paths(old.naming))):
            self._take_over()

    @property
    def is_waiting(self) -> bool:
        """Whether the folder still holds the job that this one replaces."""
        return self._replaced is not None

    def _refuse_if(self, differences: Iterable[str]) -> None:
        refuse_if(list(differences), self.out, self._appends)

    def _resume(self, record: Record, recipe: Recipe) -> None:
        differences = [
            *changed_keys(record.config, self.record.config).values(),
            *changes.listing_changes(record, self.inputs),
        ]
        if record.edition > 1 or not self.job.config.decontaminate:  # whose key was one of another index
            differences = differences or list(changes.step_changes(record.steps, self.inputs))
        if record.template not in (None, self.record.template) and not differences:
            differences.append("the chat template is a different one")
        if isinstance(recipe, Spec) and record.tokenizer not in (None, recipe.identity):
            differences.append("the tokenizer is a different one")
        self._refuse_if(differences)
        self.record = record
        self._settle_separators(recipe)
        self._settle_inputs()

    def _settle_separators(self, recipe: Recipe) -> None:
        record, output = self.record, self.job.config.output
        if record.tokenizer and record.separators is None:  # release 1 did not record them
            saved = saved_tokenizer(self.out)
            if isinstance(spec := saved.spec if saved else recipe, Spec):
                record.separators = separators_of_release_1(output, spec)
        if isinstance(recipe, Spec) and record.separators not in (None, separators_of_release_1(output, recipe)):
            now = find_separators(output, recipe)
            if now != record.separators:
                self._refuse_if([f"the separators' ids were {tuple(record.separators or ())} and are now {tuple(now)}"])

    def _settle_inputs(self) -> None:
        record, runner = self.record, self.job.runner
        doubted = changes.suspects(record, self.inputs)
        as_first_seen = [replace(one, first_seen=record.inputs[one.name]) for one in self.inputs]
        self.layout = load_layout(
            self.out / record.layout_name, as_first_seen, self.job.config.output.validation_shards
        )
        if doubted:
            note = read_note(self.out) if record.tokenizer else None
            if self._has_no_digests(trained_without=bool(note and note.report and not note.reads)):
                self._refuse_if(changes.copy_changes(runner, doubted, record, self.inputs))
            else:
                reads = [Read.from_row(row, as_first_seen) for row in (note.reads if note else [])]
                reads += self.layout.reads if self.layout else []
                self._refuse_if(changes.content_changes(runner, doubted, reads))
        if self.layout or self.manifest:  # the index goes on naming the files as it began to
            self.inputs = as_first_seen
            record.moved = {one.name: one.current for one in self.inputs if one.current != one.recorded}
        else:
            record.inputs, record.moved = {one.name: one.current for one in self.inputs}, {}
        if doubted:
            record.write(self.out)

    def adopt(self, inputs: Sequence[Input]) -> None:
        """The same inputs, with their verdicts. The layout's units need those."""
        self.inputs = list(inputs)
        if self.layout:
            stored = self.out / self.record.layout_name
            self.layout = load_layout(stored, self.inputs, self.job.config.output.validation_shards)

    def _has_no_digests(self, trained_without: bool) -> bool:
        if self.layout:
            return trained_without or any(use.is_opening for use in self.layout.uses)
        return trained_without or self.manifest is not None

    def _take_over(self) -> None:
        if old := self._replaced:
            old.write(self.out)  # so that a crash while deleting still leaves a record of whose files these are
            self.out.delete_job(old.naming)
            self.job.work.delete_receipts(old.run)
        (self.out / LAYOUT).delete()
        self._replaced = None
        self.record.write(self.out)

    def begin_writing(self, layout: Layout) -> None:
        """For a new layout. Only now does a job that is overwritten go, and so do shards of a layout that was lost."""
        self._replaced = self._replaced or replace(self.record)
        self.out.check_room(self.record.naming, self._replaced.naming)
        self.record.shards = layout.shards
        self._take_over()

    @contextmanager
    def open_to_corrections(self) -> Iterator[None]:
        """An error before the first shard leaves a job that may be run again with any changes."""
        try:
            yield
        except ShardmillError:
            with suppress(ShardmillError):
                self.job.runner.check_claim()
                if not (self.is_waiting or self.manifest or self.out.shard_paths(self.record.naming)):
                    self.record.may_change = True
                    self.record.write(self.out)
            raise
