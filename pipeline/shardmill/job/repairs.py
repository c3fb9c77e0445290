"""Makes a finished output's damaged files again. Each is written aside, and compared, before it takes its place."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from shardmill.curation.joining import Joiner
from shardmill.curation.removals import write_removed
from shardmill.engines import Load
from shardmill.engines.runner import take_until
from shardmill.errors import ShardmillError
from shardmill.job import released
from shardmill.job.appending import cutoffs_of, progress_of
from shardmill.job.flow import Flow, Progress
from shardmill.job.production import Production
from shardmill.job.tokenizers import Recipe
from shardmill.log import log
from shardmill.mixture.sections import RUN_TOKENS
from shardmill.output.files import File
from shardmill.output.folder import index_path
from shardmill.output.formats import FORMATS
from shardmill.output.manifest import Manifest, Shard
from shardmill.parts.accounts import Account
from shardmill.shards.mending import Mender, MendTask
from shardmill.shards.rereading import input_changed

LIBRARY_BYTES = (".parquet", ".arrow", ".gz")  # of files that another version of a library may write differently


class Repair:
    def __init__(self, production: Production, damaged: Collection[str]) -> None:
        self.production, self.job, self.owner, self.damaged = production, production.job, production.owner, damaged
        assert self.owner.manifest is not None
        self.manifest, self.shards = self.owner.manifest, list(self.owner.manifest.shards)
        self._load = Load(remote=self.job.out.location.remote or any(one.remote for one in production.catalogs))

    def _stem(self, number: int) -> str:
        return self.shards[number].tokens_file.path.removesuffix(FORMATS[self.manifest.format].suffix)

    def _put(self, files: Sequence[File]) -> None:
        self.owner.move([file.path for file in files], self.production.journal)

    def _take(self, made: Mapping[int, Shard]) -> None:
        taken = []
        for number, new in made.items():
            old, files = self.shards[number], {file.path: file for file in new.files}
            counts = [
                {name: (one.tokens, one.documents) for name, one in shard.sources.items()} for shard in (old, new)
            ]
            if counts[0] != counts[1] or any(
                files.get(file.path) != file and not file.path.endswith(LIBRARY_BYTES) for file in old.files
            ):
                raise input_changed(f"The input of {old.tokens_file.path}")
            self.shards[number] = replace(
                old, files=[files[one.path] if one.path in self.damaged else one for one in old.files]
            )
            taken += [file for file in new.files if file.path in self.damaged]
        self._put(taken)

    def _announce(self, numbers: Collection[int]) -> None:
        paths_of = self.production.tools.writer.paths_of
        self.production.journal.announce([path for at in numbers for path in paths_of(self._stem(at), at, True)])

    def _by_layout(self, numbers: Collection[int]) -> None:
        """For an earlier release's shards."""
        config = self.job.config
        tools = self.production.tools
        stems = {number: self._stem(number) for number in numbers}
        inputs = [catalog.input for catalog in self.production.catalogs]
        tasks = list(released.remakings(self.owner.old_layout(), self.manifest, inputs, stems))
        writer = replace(tools.writer, out=self.production.journal.target)
        self._announce(numbers)
        seeds = list(map(released.seeds_of, inputs))
        remaker = released.Remaker(writer, tools.encoder, config.seed if config.output.shuffle else None, seeds)
        made = self.job.runner.results(remaker, tasks, self._load)
        self._take(dict(zip(sorted(numbers), made, strict=True)))

    def _by_running_again(self, numbers: Collection[int], needs_accounts: bool) -> list[Account]:
        """Only the run that made it can tell what a lost index file held, or what was read."""
        production, runs, accounts = self.production, self.owner.record.runs, list[Account]()
        edges = [*(run.first_shard for run in runs), len(self.shards)]
        phases = progress_of(self.manifest, self.job.phases[0].name).phases
        for at, (run, (first, stop)) in enumerate(zip(runs, itertools.pairwise(edges), strict=True)):
            own = {number for number in numbers if first <= number < stop}
            if run.layout:
                if own:
                    self._by_layout(own)
                accounts = (
                    released.accounts(self.owner.old_layout(), self.owner.inputs, self.job.runner)
                    if needs_accounts
                    else []
                )
            elif own or needs_accounts:
                earlier = [phase for phase in phases if phase.first_shard < first]
                progress = Progress(self.manifest.shard_tokens, self.shards[:first], earlier, accounts=accounts)
                progress.cutoffs = cutoffs_of(self.manifest)
                made = Flow(self.job, production.tools, production.catalogs, runs[: at + 1], progress).make(
                    production.journal, {}, own
                )
                self._take({number: made[number] for number in own if number in made})
                if own - made.keys():
                    raise input_changed("The input")
        return accounts

    def _by_index(self, numbers: Sequence[int]) -> None:
        tools, left = self.production.tools, (MendTask.of(self.manifest, number) for number in numbers)
        tasks = list(iter(lambda: take_until(left, lambda task: task.shard.tokens, 4 * RUN_TOKENS), []))
        writer = replace(tools.writer, out=self.production.journal.target)
        specials = tools.encoder.chat.controls.spec.special_tokens
        joiners = [Joiner.of(one.source, specials) if one.source.join else None for one in self.owner.inputs]
        inputs = [replace(one.input, verdicts=None) for one in self.production.catalogs]
        files = [list(map(one.with_verdicts, one.file_units)) for one in inputs]
        mender = Mender(self.job.out, writer, tools.encoder, tools.paths, files, joiners)
        self._announce(numbers)
        with self.job.runner.meter("mend"):
            made = self.job.runner.results(mender, tasks, self._load)
        self._take(dict(zip(numbers, itertools.chain(*made), strict=True)))

    def _is_hit(self, files: Sequence[File]) -> bool:
        return any(file.path in self.damaged for file in files)

    def run(self) -> Manifest:
        production, manifest, curation = self.production, self.manifest, self.manifest.curation
        hit = [number for number, shard in enumerate(self.shards) if self._is_hit(shard.files)]
        unknown = {number for number in hit if index_path(number) in self.damaged}
        needs_accounts = self._is_hit([manifest.accounts] if manifest.accounts else [])
        accounts = self._by_running_again(unknown, needs_accounts)
        if needs_accounts:
            production.note_scans(accounts)
            self._put([file := production.write_accounts(accounts)])
            self.owner.manifest = manifest = replace(manifest, accounts=file)
        if known := [number for number in hit if number not in unknown]:
            self._by_index(known)
        if self._is_hit(manifest.joined_files) or (manifest.format == "llama-factory" and hit):
            self._put(joined := production.write_joined(self.shards))
            manifest = replace(manifest, joined_files=joined)
        self._put(production.judging.store(production.journal))
        if curation and self._is_hit(curation.removed):
            removals = production.removals(self.owner.accounts())
            self._put(removed := write_removed(self.job.runner, self.job.work.parts, production.journal, removals))
            manifest = replace(manifest, curation=replace(curation, removed=removed))
        return replace(
            manifest, shards=self.shards, tokenizer=replace(manifest.tokenizer, files=production.tokenizer_files)
        )


def mend(production: Production, recipe: Recipe, damaged: Collection[str]) -> Manifest:
    manifest = production.owner.manifest
    assert manifest is not None
    if manifest.gaps and manifest.gaps.path in damaged:
        raise ShardmillError(f"{production.out / manifest.gaps.path} is damaged, and cannot be made again. Restore it.")
    log.info(f"Mending {len(damaged):,} damaged file(s).")
    production.out.note_damage(damaged)  # so that they stay in doubt until this run has ended well
    to_scan = set(damaged)
    if manifest.curation and manifest.accounts and manifest.accounts.path in damaged:  # which has the scans' digests
        to_scan |= {file.path for file in manifest.curation.verdicts()}
    production.deduplicate(manifest.curation, to_scan)
    production.prepare_tokenizer(recipe)
    production.owner.finish(manifest := Repair(production, damaged).run())
    return manifest
