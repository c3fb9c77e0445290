"""Hands each stage what it needs of the job, and stores what must outlast a crash before the next one starts."""

from collections.abc import Sequence
from dataclasses import replace

from shardmill.errors import ShardmillError
from shardmill.job import separators, tokenizers, trainers
from shardmill.job.chat import chat_encoder, part_dtype
from shardmill.job.deduplication import Deduplication
from shardmill.job.ownership import Ownership, refuse_if
from shardmill.job.setting import Job
from shardmill.job.summary import summarize, summarize_tokenizer, warn_of_harm
from shardmill.log import log
from shardmill.mixture.sharding import whole_rows
from shardmill.mixture.targets import Phase
from shardmill.output.files import File
from shardmill.output.manifest import Curation, Manifest, Shard
from shardmill.output.rows import saved_dataset_files
from shardmill.sources.units import Tally
from shardmill.stages.assemble import ShardWriter
from shardmill.stages.catalog import Catalog
from shardmill.stages.encode import EncodeStage
from shardmill.stages.join import join_shards
from shardmill.stages.lay_out import LayoutBuilder, count_dropped
from shardmill.stages.layout import Layout
from shardmill.stages.layout_file import save_layout
from shardmill.stages.part_maker import PartMaker
from shardmill.stages.provision import Parts
from shardmill.stages.removals import UnitRemovals, removals_of, write_removed
from shardmill.stages.runner import retry_if_corrupt
from shardmill.stages.write import WriteStage
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.exports import complete
from shardmill.tokenizer.spec import Spec


class Production:
    tokenizer: tokenizers.JobTokenizer
    tokenizer_files: list[File]

    def __init__(self, job: Job, owner: Ownership, catalogs: Sequence[Catalog]) -> None:
        self.job, self.owner, self.record, self.out = job, owner, owner.record, job.out
        self.catalogs = [
            next((catalog for catalog in catalogs if catalog.input == one), None) or Catalog(job.runner, one)
            for one in owner.inputs
        ]
        self._dedup: Deduplication | None = None
        self._earlier = (owner.manifest and owner.manifest.curation) or Curation([])
        self.damaged = self.out.damaged(owner.manifest) if owner.manifest else set()
        if self.damaged:
            log.info(f"Mending {len(self.damaged):,} damaged file(s).")
            self.out.note_damage(self.damaged)  # so that they stay in doubt until this run has ended well

    def deduplicate(self) -> None:
        if self.job.config.dedup:
            self._dedup = Deduplication(self.job, self.catalogs, self._earlier.generations, self.damaged)
            self.catalogs = self._dedup.catalogs
            self._adopt_verdicts(self._dedup.key)

    def _adopt_verdicts(self, key: str) -> None:
        if self.record.verdicts not in (None, key) and self.owner.layout:
            refuse_if(["other documents are duplicates now, as happens when dedup.against changes"], self.out)
        self.record.verdicts = key
        self.owner.adopt([catalog.input for catalog in self.catalogs])

    def prepare_tokenizer(self, recipe: tokenizers.Recipe) -> EncodeStage:
        self.tokenizer = tokenizers.get_tokenizer(self.job, self.catalogs, recipe, self.record.tokenizer)
        spec = self.tokenizer.spec
        encoder = Encoder(spec, self.job.runner.engine.cores_per_process, part_dtype(self.job.config, spec.size))
        if spec is recipe:
            complete(encoder)
        if encoder.slow_reason:
            log.info(f"This tokenizer runs on `{spec.library}`, which is slower, because {encoder.slow_reason}.")
        self.record.separators = self.record.separators or separators.find_separators(self.job.config.output, spec)
        separators.announce(self.record.separators, spec, any(one.is_chat for one in self.job.config.sources))
        if not isinstance(recipe, Spec) and not self.owner.manifest:  # a loaded one was checked at the start
            trainers.check_separators(self.job.config.output, self.record.separators, spec)
        maker = PartMaker(
            chat_encoder(self.job.config, encoder, self.record.separators, self.job.edition), self.job.work.parts
        )
        if not self.owner.is_waiting:
            self._install_tokenizer()
        return EncodeStage(self.job.runner, maker, self.catalogs)

    def _install_tokenizer(self) -> None:
        self.tokenizer_files = tokenizers.install(self.out, self.tokenizer, self.record.tokenizer)
        self.record.tokenizer = self.tokenizer.spec.identity
        self.record.write(self.out)

    def lay_out(self, encode: EncodeStage) -> Parts:
        if layout := self.owner.layout:
            parts = Parts(layout, encode)
            if layout.from_release_1 and not self.owner.manifest:
                count_dropped(layout.sections[0], parts)
            return parts
        if self.record.appends:
            raise self._cannot_mend()
        parts = retry_if_corrupt(lambda: self._new_layout(encode))
        if not self.owner.manifest:  # else it was lost, and is stored once it has proved to give the same shards
            was_waiting = self.owner.is_waiting
            self.owner.begin_writing(parts.layout)
            if was_waiting:
                self._install_tokenizer()
            save_layout(parts.layout, self.out / self.record.layout_name)
        elif (parts.layout.shards, parts.layout.shard_tokens) != (self.record.shards, self.owner.manifest.shard_tokens):
            raise self._cannot_mend()
        return parts

    def _new_layout(self, encode: EncodeStage) -> Parts:
        output = self.job.config.output
        parts = Parts(Layout(whole_rows(output.shard_tokens or 0, output.pack), [], pack=output.pack), encode)
        self._add_phases(parts, self.job.phases)
        return parts

    def _add_phases(self, parts: Parts, phases: Sequence[Phase]) -> None:
        config = self.job.config
        LayoutBuilder(self.catalogs, config.output, config.seed, parts).add(phases, config.holdout)
        validation = parts.layout.validation_sizes()
        trainers.check_shards(config.output, validation, parts.layout.shards - len(validation))

    def _cannot_mend(self) -> ShardmillError:
        return ShardmillError(
            f"{self.out / self.record.layout_name} is lost, and cannot be made again as it was, so no shard can be "
            "mended or added. Restore that file, or start anew with --overwrite."
        )

    def _tokenizer_name(self) -> str | None:
        if self.owner.manifest:
            return self.owner.manifest.tokenizer.name
        return tokenizers.public_name(self.job) if self.job.config.output.trainer == "nanotron" else None

    def _joined_files(self, shards: Sequence[Shard]) -> list[File]:
        if self.job.config.output.format == "llama-factory":
            return [File.write(self.out.location, path, [data]) for path, data in saved_dataset_files(shards).items()]
        earlier = self.owner.manifest.joined_files if self.owner.manifest else []
        if earlier and self.damaged.isdisjoint(file.path for file in earlier):
            return earlier
        return join_shards(self.job.runner, self.out.location, self.record.naming.joined, shards)

    def write_shards(self, parts: Parts) -> list[Shard]:
        config, earlier = self.job.config, self.owner.manifest.shards if self.owner.manifest else []
        writer = ShardWriter(
            out=self.out.location,
            receipts=self.job.work.receipts(self.record.run),
            naming=self.record.naming,
            dtype=config.output.dtype,
            seed=config.seed if config.output.shuffle else None,
            sources=[source.name for source in config.sources],
            tokenizer=self._tokenizer_name(),
            has_masks=config.has_masks,
            phases=[phase.name for phase in self.job.phases],
            edition=self.job.edition,
            pad=separators.pad_token(self.tokenizer.spec),
        )
        kept = {at: one for at, one in enumerate(earlier) if self.damaged.isdisjoint(file.path for file in one.files)}
        shards = WriteStage(writer, parts, self.owner.inputs).run(kept)
        if earlier and not self.owner.layout:
            if [shard.tokens_file for shard in shards] != [shard.tokens_file for shard in earlier]:
                raise self._cannot_mend()
            save_layout(parts.layout, self.out / self.record.layout_name)
        if not any(shard.split == "train" for shard in shards):
            log.warning(
                f"There is no train shard: all {sum(shard.tokens for shard in shards):,} tokens fit in the validation "
                "shards. Lower output.shard_tokens or output.validation_shards."
            )
        return shards

    def _removals(self, layout: Layout) -> list[UnitRemovals]:
        pairs = zip(self.catalogs, layout.accounts, strict=False)
        return [one for catalog, account in pairs for one in removals_of(catalog, account.units)]

    def _removed_files(self, parts: Parts) -> list[File]:
        if self._earlier.removed and self.damaged.isdisjoint(file.path for file in self._earlier.removed):
            return self._earlier.removed
        return write_removed(self.job.runner, self.job.work.parts, self.out.location, self._removals(parts.layout))

    def _curation(self, parts: Parts) -> Curation | None:
        if not self.record.naming.curates:
            return None
        if self._dedup:
            self._dedup.store()
        found = Tally.sum(account.tally for account in parts.layout.accounts).found
        generations = self._dedup.generations if self._dedup else []
        return Curation(self._removed_files(parts), generations, self.job.steps.summarize_evaluations(found))

    def _seconds(self) -> dict[str, float]:
        """Mending keeps the first run's."""
        return self.owner.manifest.seconds if self.owner.manifest else self.job.runner.seconds

    def write_manifest(self, parts: Parts, shards: list[Shard]) -> Manifest:
        earlier = self.owner.manifest
        tokenizer = summarize_tokenizer(self.tokenizer, self.tokenizer_files, parts.encode.maker, parts.layout)
        tokenizer = replace(tokenizer, name=self._tokenizer_name())
        if earlier and parts.layout.from_release_1:  # whose layout lacks some of the counts
            manifest = replace(earlier, shards=shards, tokenizer=replace(earlier.tokenizer, files=tokenizer.files))
        else:
            seconds = self._seconds()
            manifest = summarize(self.record, self.owner.inputs, parts.layout, shards, tokenizer, seconds)
        manifest = replace(manifest, joined_files=self._joined_files(shards), curation=self._curation(parts))
        warn_of_harm(manifest)
        self.job.runner.check_claim()
        self.out.write_manifest(manifest)
        return manifest
