"""Takes a job through its stages, and publishes what they made. Until the manifest is replaced, readers see the old."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from shardmill.curation.removals import UnitRemovals, removals_of, without_listed, write_removed
from shardmill.hashing import fingerprint
from shardmill.job import separators, tokenizers, trainers
from shardmill.job.chat import chat_encoder, part_dtype
from shardmill.job.flow import Flow, Progress, Tools
from shardmill.job.judging import Judging
from shardmill.job.ownership import Ownership, refuse_if
from shardmill.job.recipes import check_no_separator, labels_of
from shardmill.job.setting import Job
from shardmill.job.summary import summarize, summarize_tokenizer, warn_of_harm
from shardmill.log import log
from shardmill.output.files import File
from shardmill.output.index import paths_of
from shardmill.output.journal import Journal
from shardmill.output.manifest import Curation, Manifest, Run, RunPhase, RunSource, Shard
from shardmill.output.takedowns import read_gaps, read_takedowns
from shardmill.parts.accounts import DIGEST, Account, save_accounts
from shardmill.parts.encoding import UnitEncoder
from shardmill.shards.join import write_whole_files
from shardmill.shards.listing import IndexedSources
from shardmill.shards.writing import ShardWriter
from shardmill.sources.catalog import Catalog
from shardmill.sources.reads import Read
from shardmill.sources.units import Tally
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.exports import complete
from shardmill.tokenizer.spec import Spec


class Production:
    tokenizer: tokenizers.JobTokenizer
    tokenizer_files: list[File]
    tools: Tools
    judging: Judging

    def __init__(self, job: Job, owner: Ownership, catalogs: Sequence[Catalog], is_staged: bool) -> None:
        self.job, self.owner, self.record, self.out = job, owner, owner.record, job.out
        self.journal = Journal(job.out, is_staged)
        self.catalogs = [
            next((catalog for catalog in catalogs if catalog.input == one), None) or Catalog(job.runner, one)
            for one in owner.inputs
        ]

    def deduplicate(self, known: Curation | None = None, damaged: Collection[str] | None = None) -> None:
        """With `damaged`, it only restores what is `known`."""
        self.judging = Judging(self.job, self.catalogs, self.record.runs, known, damaged)
        self.catalogs = self.judging.catalogs
        if dedup := self.judging.dedup:
            if not known and self.record.runs and self.record.verdicts not in (None, dedup.key):
                refuse_if(["other documents are duplicates now, as happens when dedup.against changes"], self.out)
            self.record.verdicts = dedup.key

    def prepare_tokenizer(self, recipe: tokenizers.Recipe) -> None:
        job, record, output = self.job, self.record, self.job.config.output
        self.tokenizer = tokenizers.get_tokenizer(job, self.catalogs, recipe, record.tokenizer, record.runs)
        spec, earlier = self.tokenizer.spec, self.owner.manifest
        encoder = Encoder(spec, job.runner.engine.cores_per_process, part_dtype(job.config, spec.size))
        if spec is recipe:
            complete(encoder)
        if encoder.slow_reason:
            log.info(f"This tokenizer runs on `{spec.library}`, which is slower, because {encoder.slow_reason}.")
        record.separators = record.separators or separators.find_separators(output, spec)
        check_no_separator(
            job.config, [spec.token_text(one) for one in record.separators.ids if one in spec.special_ids]
        )
        separators.announce(record.separators, spec, job.config.has_chat)
        if not isinstance(recipe, Spec) and not earlier:  # a loaded one was checked at the start
            trainers.check_separators(output, record.separators, spec)
        name = (
            earlier.tokenizer.name if earlier else tokenizers.public_name(job) if output.trainer == "nanotron" else None
        )
        paths = [[file.path for file in one.files] for one in record.inputs.values()]
        labels = [labels_of(one.source) for one in self.owner.inputs]
        writer = ShardWriter(
            self.out.location,
            record.naming,
            output.dtype,
            IndexedSources.of(record.inputs, labels, any(one.source.repeat for one in self.owner.inputs)),
            pack=output.pack,
            pad=separators.pad_token(spec),
            tokenizer=name,
            edition=job.edition,
            gaps=(self.out / record.gaps.path, record.gaps.sha256) if record.gaps else None,
        )
        chat = chat_encoder(job.config, encoder, record.separators, job.edition)
        key = fingerprint(
            writer.naming, writer.dtype, list(record.inputs), paths, writer.pack, writer.pad, name, job.edition
        )
        self.tools = Tools(UnitEncoder(chat, job.work.parts, job.work.is_named), writer, paths_of(record.inputs), key)
        if not self.owner.is_replacing:
            self._install_tokenizer()

    def _install_tokenizer(self) -> None:
        self.tokenizer_files = tokenizers.install(self.out, self.tokenizer, self.record.tokenizer)
        self.record.tokenizer = self.tokenizer.spec.identity
        if not self.owner.manifest:
            self.record.write(self.out)

    def new_run(self, first_shard: int, phases: int) -> Run:
        """Of the config's last `phases`."""
        sources = [
            RunSource(len(one.files), float(one.source.max_epochs), one.source.max_documents)
            for one in self.owner.inputs
        ]
        mixtures = [
            RunPhase(
                tokens, list(map(float, weights)) if weights else None, [(*name, one) for name, one in groups.items()]
            )
            for _, (tokens, weights, _), groups in self.job.phases[-phases:]
        ]
        config = self.job.config.model_dump(mode="json", exclude={"execution": True, "output": {"path", "storage"}})
        takedowns = len(read_takedowns(self.out))
        return Run(first_shard, sources, mixtures, self.job.config.has_masks, takedowns=takedowns, config=config)

    def write_shards(self, runs: Sequence[Run], progress: Progress) -> None:
        """Of the last of the runs."""
        Flow(self.job, self.tools, self.catalogs, runs, progress).make(
            self.journal, self.owner.whole_shards(self.journal)
        )
        self.note_scans(progress.accounts)
        validation = [shard.tokens for shard in progress.shards if shard.split == "val"]
        trainers.check_shards(self.job.config.output, validation, len(progress.shards) - len(validation))
        if len(validation) == len(progress.shards):
            log.warning(
                f"There is no train shard: all {sum(validation):,} tokens fit in the validation shards. Lower "
                "output.shard_tokens or output.validation_shards."
            )

    def note_scans(self, accounts: Sequence[Account]) -> None:
        """All that was scanned for duplicates has a say, whichever of it is then read."""
        for at, (catalog, account) in enumerate(zip(self.catalogs, accounts, strict=False)):
            if (scans := catalog.input.scans) is not None:
                rows = np.array([Read(at, *scan).to_row() for scan in scans], np.int64).reshape(-1, DIGEST + 1)
                account.others = [np.unique(np.concatenate([*account.others, rows]), axis=0)]

    def removals(self, accounts: Sequence[Account]) -> list[UnitRemovals]:
        pairs = zip(self.catalogs, accounts, strict=False)
        return [one for catalog, account in pairs for one in removals_of(catalog, account.removals(catalog.input))]

    def write_joined(self, shards: Sequence[Shard]) -> list[File]:
        folder = self.out.location if self.owner.manifest else self.journal.target
        return write_whole_files(self.job.runner, self.journal, self.record.naming, folder, shards)

    def write_accounts(self, accounts: Sequence[Account]) -> File:
        self.journal.announce([name := self.record.layout])
        save_accounts(accounts, self.journal.target / name)
        return File.of(self.journal.target, name)

    def _curation(
        self, accounts: Sequence[Account], found: list[int], listed: Sequence[UnitRemovals]
    ) -> Curation | None:
        if not self.record.naming.curates:
            return None
        self.judging.store(self.journal)
        old = self.owner.manifest.curation.removed if self.owner.manifest and self.owner.manifest.curation else []
        new = list(without_listed(self.removals(accounts), listed))
        removed = old + write_removed(self.job.runner, self.job.work.parts, self.journal, new, len(old))
        return self.judging.summary(removed, found)

    def _with_takedowns(self, manifest: Manifest) -> Manifest:
        manifest = replace(manifest, takedowns=manifest.runs[-1].takedowns, gaps=self.record.gaps)
        if manifest.gaps is None:
            return manifest
        _, count, hashes = read_gaps(self.out / manifest.gaps.path, manifest.gaps.sha256)
        shards = [replace(one, first_sha256=hashes.get(one.tokens_file.path)) for one in manifest.shards]
        return replace(manifest, takedowns=max(count, manifest.takedowns), shards=shards)

    def publish(self, runs: Sequence[Run], progress: Progress, listed: Sequence[UnitRemovals] = ()) -> Manifest:
        """`listed` are the removals that the output has already."""
        earlier, totals = self.owner.manifest, [account.totals() for account in progress.accounts]
        named = [self.job.work.location.url] if self.job.work.is_named else []
        seconds = Counter(earlier.seconds if earlier else {}) + Counter(self.job.runner.seconds)
        tokenizer = summarize_tokenizer(self.tokenizer, self.tools, self.job.config, totals, earlier)
        manifest = replace(
            summarize(self.record, self.owner.inputs, progress, totals, tokenizer),
            seconds={stage: round(one, 3) for stage, one in seconds.items()},
            joined_files=self.write_joined(progress.shards),
            curation=self._curation(progress.accounts, Tally.sum(one.tally for one in totals).found, listed),
            runs=list(runs),
            work_dirs=sorted({*(earlier.work_dirs if earlier else ()), *named}),
            accounts=self.write_accounts(progress.accounts),
        )
        if self.owner.is_replacing:
            self.owner.replace_output([file.path for file in manifest.files()], self.journal)
            self._install_tokenizer()
        manifest = self._with_takedowns(replace(manifest, tokenizer=replace(tokenizer, files=self.tokenizer_files)))
        warn_of_harm(manifest)
        self.owner.finish(manifest)
        return manifest
