"""Settles whose an output folder is: this job resumes there, is refused, or takes the folder over."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from shardmill.config.comparing import changed_keys
from shardmill.config.schema import Config
from shardmill.engines import Load
from shardmill.errors import DamagedFile, Interruption, ShardmillError
from shardmill.job import changes, released
from shardmill.job.chat import check_chat, template_key
from shardmill.job.recipes import check_tokens
from shardmill.job.record import Record
from shardmill.job.separators import check_before_training, find_separators
from shardmill.job.setting import Job
from shardmill.job.tokenizers import Recipe, read_note, special_tokens, vocab_size
from shardmill.job.trainers import check_masks, check_phases, check_separators, warn_of_bare_format
from shardmill.log import log
from shardmill.mixture.sharding import check_shard_count
from shardmill.mixture.targets import known_tokens
from shardmill.output.checks import Check, quick_checks
from shardmill.output.files import File
from shardmill.output.folder import MANIFEST, TOKENIZER, OutputFolder
from shardmill.output.journal import Entry, Journal, Move, read_entry
from shardmill.output.manifest import Manifest, Shard
from shardmill.parts.accounts import Account, accounts_in, read_layout
from shardmill.sources.inputs import Input
from shardmill.sources.reads import Read
from shardmill.storage.checked import Arrays
from shardmill.tokenizer.spec import Spec

DIFFERENCES_SHOWN = 6


def refuse_if(differences: Sequence[str], out: OutputFolder, appends: bool = False) -> None:
    if differences:
        more = len(differences) - DIFFERENCES_SHOWN
        listed = "; ".join(differences[:DIFFERENCES_SHOWN]) + (f"; and {more:,} more" if more > 0 else "")
        hint = " To add phases to it, pass --append." * any(one.startswith("phases was") for one in differences)
        advice = f"Choose another output.path, or pass --overwrite to replace it.{hint}"
        if appends:
            advice = "An output that is appended to keeps its settings and old files, so restore them."
        raise ShardmillError(f"{out} holds a different job: {listed}. Nothing was changed. {advice}")


def check_recipe(job: Job, recipe: Recipe) -> None:
    name = job.config.name
    if job.config.output.format == "npy" and ("train" in name or "val" in name):
        raise ShardmillError(
            f"The readers of npy shards take any file with 'train' or 'val' in its name for that split, and `name` is "
            f"{name!r}. Choose another."
        )
    check_chat(job.config, recipe)
    check_tokens(job.config, special_tokens(recipe), bool(recipe.steps))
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


def check_no_phase_is_lost(record: Record | None, config: Config, out: OutputFolder) -> None:
    """The config of an append may list only its own phases, and so is no recipe for the whole output."""
    listed = {phase.name for phase in config.phases or ()}
    if (
        record
        and record.appends
        and (lost := [one["name"] for one in record.config["phases"] if one["name"] not in listed])
    ):
        raise ShardmillError(
            f"--overwrite would delete the phase(s) {', '.join(lost)} of {out}, which the config does not list. "
            "Nothing was changed. List them too, choose another output.path, or delete the folder yourself."
        )


def read_journal(job: Job) -> dict[str, Entry]:
    """By key."""
    locations = Journal(job.out).entries()
    entries = job.runner.results(read_entry, locations, Load(job.out.location.remote, light=True))
    return {location.name.partition(".")[0]: entry for location, entry in zip(locations, entries, strict=True)}


def move_into_place(job: Job, paths: Collection[str], journal: Journal, owned: Collection[str]) -> None:
    job.runner.results(Move.run, journal.moves(paths, owned), Load(job.out.location.remote, light=True))


class Ownership:
    """`record`, `inputs` and `manifest` are this job's; the last only if it has been finished."""

    def __init__(self, job: Job, inputs: Sequence[Input], recipe: Recipe, overwrite: bool, append: bool) -> None:
        self.job, self.out, self.inputs = job, job.out, list(inputs)
        self.record = replace(Record.new(job.config, inputs, job.steps.run), template=template_key(job.config, recipe))
        self.manifest: Manifest | None = None
        self.is_replacing = False  # a finished job, which stays until this one's shards are all written
        manifest = self.out.find_manifest()
        old, self._entries = Record.read(self.out, manifest), read_journal(job)
        self.files = {*(path for entry in self._entries.values() for path in entry.paths), *(old.files if old else ())}
        if old and not (overwrite or old.may_change):
            self.manifest = manifest
            self._resume(old, recipe, append or bool(old.appends))
        else:
            self.record.files, self.is_replacing = old.files if old else [], manifest is not None
        if not self.manifest:
            self.out.check_room(self.record.naming, self.files | ({MANIFEST} if old else set()))
        if old and old.is_of_earlier_release:
            log.info(f"An earlier release left the job in {self.out} unfinished. It starts again, in another order.")
        if self.record is not old and not self.is_replacing:
            self.record.write(self.out)

    def _resume(self, record: Record, recipe: Recipe, appends: bool) -> None:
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
        is_released = any(run.layout for run in record.runs)  # whose rules for separators were others
        if isinstance(recipe, Spec) and record.separators and not (differences or is_released):
            now = find_separators(self.job.config.output, recipe)
            if now != record.separators:
                differences.append(f"the separators' ids were {tuple(record.separators)} and are now {tuple(now)}")
        refuse_if(differences, self.out, appends)
        self.record = record
        refuse_if(list(self._input_changes()), self.out, appends)
        before = record.inputs, record.moved
        if record.runs:  # the index goes on naming the files as it began to
            self.inputs = self._as_first_seen()
            record.moved = {one.name: one.current for one in self.inputs if one.current != one.recorded}
        else:
            record.inputs, record.moved = {one.name: one.current for one in self.inputs}, {}
        if before != (record.inputs, record.moved):
            record.write(self.out)

    def _as_first_seen(self) -> list[Input]:
        return [replace(one, first_seen=self.record.inputs[one.name]) for one in self.inputs]

    def _vouchers(self, inputs: Sequence[Input]) -> list[Read] | None:
        """What the tokenizer and the finished runs have read, if all of it has digests."""
        note = read_note(self.out) if self.record.tokenizer else None
        reads = [Read.from_row(row, inputs) for row in (note.reads if note else [])]
        if note and note.report and not reads:
            return None
        if not self.record.runs:  # what an unfinished one made of a changed file is known by its key
            return reads
        if (layout := read_layout(self.out / self.record.layout)) is None:
            return None
        if len(self.record.runs) > 1 or not self.record.runs[0].layout:
            return reads + [read for account in accounts_in(layout) for read in account.vouchers(inputs)]
        rows = released.vouchers(layout)
        return None if rows is None else reads + [Read.from_row(row, inputs) for row in rows.tolist()]

    def _input_changes(self) -> Iterable[str]:
        if not (doubted := changes.suspects(self.record, self.inputs)):
            return ()
        if (reads := self._vouchers(self._as_first_seen())) is None:
            return changes.copy_changes(self.job.runner, doubted, self.record, self.inputs)
        return changes.content_changes(self.job.runner, doubted, reads)

    def old_layout(self) -> Arrays:
        if layout := read_layout(location := self.out / str(self.record.runs[0].layout)):
            return layout
        raise ShardmillError(
            f"{location} is lost, and an earlier release wrote it, so it cannot be made again. Without it no index "
            "file can be mended, and nothing appended. Restore it from a copy."
        )

    def accounts(self) -> list[Account]:
        if not (self.manifest and self.manifest.accounts):
            return released.accounts(self.old_layout(), self.inputs, self.job.runner)
        layout = read_layout(location := self.out / self.manifest.accounts.path)
        if layout is None:
            raise DamagedFile(location.url)
        return accounts_in(layout)

    def damaged(self, is_thorough: bool) -> set[str]:
        """The files that `verify` has named, or that a listing or their first bytes show to be wrong. An append reads
        all of those that it builds on. A manifest that is wrong is taken to be lost."""
        damaged = self.out.damaged(self.manifest) if self.manifest else {MANIFEST}
        if MANIFEST in damaged:
            if any(run.layout for run in self.record.runs):
                raise ShardmillError(
                    f"{self.out / MANIFEST} is damaged, and an earlier release began it. Restore it from a copy."
                )
            self.manifest = None
            return set()
        assert self.manifest is not None
        needed = {file.path for file in self.manifest.needed_to_append()} if is_thorough else set()
        checks = [check for check in quick_checks(self.manifest, needed) if check.file.path not in damaged]
        checks = [check for check in checks if check.is_whole or not self.out.location.remote]  # S3 keeps no zeros
        load = Load(self.out.location.remote, light=True)
        found = self.job.runner.results(partial(Check.fails, folder=self.out.location), checks, load)
        return damaged | {check.file.path for check, fails in zip(checks, found, strict=True) if fails}

    def whole_shards(self, journal: Journal) -> Mapping[str, list[Shard]]:
        """By their task's key. A file is read only if a listing shows that it was touched since it was written."""
        done = {key: entry for key, entry in self._entries.items() if entry.shards}
        folder = OutputFolder(journal.target)
        present = folder.present(path for entry in done.values() for path in entry.versions)
        files = {key: [file for shard in entry.shards for file in shard.files] for key, entry in done.items()}
        files = {
            key: own for key, own in files.items() if not any(one.size_problem(present.get(one.path)) for one in own)
        }
        touched = list(
            {
                file
                for key, own in files.items()
                for file in own
                if present[file.path].version != done[key].versions.get(file.path)
            }
        )
        problems = self.job.runner.results(
            partial(File.problem, folder=journal.target), touched, Load(journal.target.remote)
        )
        damaged = {file for file, problem in zip(touched, problems, strict=True) if problem}
        return {key: done[key].shards for key, own in files.items() if damaged.isdisjoint(own)}

    def move(self, paths: Collection[str], journal: Journal) -> None:
        move_into_place(self.job, paths, journal, self.files)

    def replace_output(self, paths: Collection[str], journal: Journal) -> None:
        self.job.runner.check_claim()
        self.out.check_room(self.record.naming, self.files)
        Journal(self.out).announce(self.record.files)
        self.out.withdraw()
        self.record.write(self.out)
        self.is_replacing = False
        self.move(paths, journal)

    def finish(self, manifest: Manifest) -> None:
        """Files that no finished run lists go first, so that a reader which lists the folder finds no others."""
        self.job.runner.check_claim()
        before = {file.path for file in self.manifest.files()} if self.manifest else set()
        self._delete_all_but({*before, *(file.path for file in manifest.files())})
        self.out.write_manifest(manifest)
        self.manifest, self.record.runs = manifest, manifest.runs or self.record.runs
        self.clean_up(has_changed=True)

    def _delete_all_but(self, kept: set[str]) -> None:
        if self.record.is_appending:
            return
        self.files |= {path for entry in read_journal(self.job).values() for path in entry.paths}
        kept |= {MANIFEST, *(run.layout for run in self.record.runs if run.layout)}
        Journal(self.out).delete([path for path in self.files - kept if not path.startswith(f"{TOKENIZER}/")])
        self.files &= kept

    def clean_up(self, has_changed: bool = False) -> None:
        assert self.manifest is not None
        self.out.tidy([self.record.naming])
        if self.record.is_appending:
            log.warning(f"An append to {self.out} is unfinished. Run it again to resume it.")
            return
        self._delete_all_but(listed := {file.path for file in self.manifest.files()})
        if has_changed or self._entries:
            self.record.files = sorted(listed)
            self.record.write(self.out)
        Journal(self.out).clear()
        self._entries = {}
        self.job.work.clear()

    @contextmanager
    def appending(self, old: Record) -> Iterator[None]:
        """The old record says so, unless the append stops on an error before it has written anything."""
        replace(old, is_appending=True).write(self.out)
        try:
            yield
        except ShardmillError:
            with suppress(ShardmillError):
                if not Journal(self.out).entries():
                    old.write(self.out)
            raise

    @contextmanager
    def open_to_corrections(self) -> Iterator[None]:
        """After an error in the input or the settings, an unfinished job may be run again with any changes."""
        try:
            yield
        except ShardmillError as error:
            with suppress(ShardmillError):
                self.job.runner.check_claim()
                if not (isinstance(error, Interruption) or self.is_replacing or self.record.runs):
                    replace(self.record, may_change=True).write(self.out)
            raise
