"""Trains a tokenizer on the driver, from the counts that the cluster makes."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardmill.engines import Load
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.hashing import fingerprint
from shardmill.progress import brief_bytes, printable, say, warn
from shardmill.sources.documents import check_bad_share
from shardmill.sources.units import Tally
from shardmill.stages import count
from shardmill.stages.catalog import Catalog, is_guess
from shardmill.stages.context import LARGE_WAVE, Context
from shardmill.stages.count import Count, Counted, CountFile, sum_counts
from shardmill.stages.sample import BYTES, Quota, Sampler, SampleTask, Seen, draw_sample
from shardmill.storage.checked import read_arrays, write_arrays
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.training.blueprint import Blueprint
from shardmill.tokenizer.training.pieces import PieceFinder

KEPT_COUNTS = "_counts"


class Training:
    def __init__(self, context: Context, catalogs: Sequence[Catalog], blueprint: Blueprint) -> None:
        config = context.config
        assert config.tokenizer.train is not None
        self.context, self.catalogs, self.blueprint, self.train = context, catalogs, blueprint, config.tokenizer.train
        pipeline = [blueprint.document.get(key) for key in ("normalizer", "pre_tokenizer")]
        self.settings = fingerprint(
            count.FORMAT_VERSION, blueprint.trainer, pipeline, blueprint.steps.to_json(), self.train.max_document_bytes
        )
        sources = [
            (
                one.source.model_dump(
                    exclude={"path", "storage", "revision", "max_epochs", "id_column"}, exclude_defaults=True
                ),
                one.input.record(),
            )
            for one in catalogs
        ]
        self.sample = fingerprint(
            self.settings, sources, config.seed, self.train.sample_bytes, self.train.max_piece_bytes
        )
        self.identity = fingerprint(
            self.sample, self.train.model_dump(exclude_defaults=True), blueprint.document, dict(blueprint.roles)
        )

    def _count(self) -> tuple[list[CountFile], dict[str, Any]]:
        context, finder = self.context, PieceFinder(self.blueprint)
        if finder.slow_reason:
            say(f"The sample is split by `tokenizers`, which is slower, because {finder.slow_reason}.")
        work = Count(finder, Sampler(context.work / "counts", self.train.max_document_bytes), self.settings)
        remote = context.work.remote or any(catalog.remote for catalog in self.catalogs)
        units: Counter[bool] = Counter()  # by whether they were reused
        with context.meter("count") as meter:

            def seen(task: SampleTask, result: Any) -> None:
                if isinstance(result, Counted):
                    units[result.reused] += 1
                    meter.note = f"{units[False]:,} units counted, {units[True]:,} reused"
                meter.advance(task.unit.size, result.bytes if isinstance(result, Counted) and not result.reused else 0)

            def run_wave(tasks: list[SampleTask]) -> list[Any]:
                meter.total += sum(task.unit.size for task in tasks)
                counting = sum(task.step == "count" for task in tasks)
                light = all(task.step == "edge" for task in tasks)
                return context.results(
                    work, tasks, Load(remote, light, pooled=counting >= (LARGE_WAVE if units else 1)), seen, is_guess
                )

            drawn = draw_sample(self.catalogs, self.train.sample_bytes, context.config.seed, run_wave)
        report = {
            catalog.source.name: _source_report(catalog, *sample)
            for catalog, sample in zip(self.catalogs, drawn, strict=True)
        }
        if not any(source["documents"] for source in report.values()):
            raise ShardmillError("The sample holds no documents to train on. Check `path`, `column` and `sample`.")
        return [result.file for _, counted in drawn for result in counted], {"sources": report}

    def _counts(self) -> tuple[Any, list[CountFile], dict[str, Any]]:
        """The summed counts, from the copy that an earlier run kept if there is one."""
        from shardmill.tokenizer.training.counts import Counts

        context, keeps = self.context, self.blueprint.trainer != "library"
        kept = (
            context.work / f"counts/{self.sample}.kept"
            if context.config.execution.work_dir
            else context.out / KEPT_COUNTS
        )
        with suppress(DamagedFile):
            facts, arrays = read_arrays(kept)
            if facts["sample"] == self.sample:
                say("The sample's counts are kept from an earlier run.")
                return Counts(**arrays), [], facts["report"]
        files, report = self._count()
        with context.meter("sum"):
            counts, dropped = sum_counts(context, files, self.train.max_piece_bytes)
        report |= dropped
        if keeps:
            write_arrays(kept, {"sample": self.sample, "report": report}, counts._asdict())
        return counts, files, report

    def run(self) -> tuple[Spec, dict[str, Any]]:
        """The tokenizer, and a report of its sample."""
        from shardmill.tokenizer.training.models import fit, prove

        counts, files, report = self._counts()
        _describe(report)
        with self.context.meter("train", self.train.vocab_size) as meter:
            texts = (batch for file in files for batch in file.texts())
            spec, learnt, words = fit(self.blueprint, self.train, counts, texts, meter.advance)
            prove(spec, counts)
            reserved = self.blueprint.reserved
            meter.note = f"{spec.size:,} ids"
            if reserved:
                meter.note += f", with {printable(' '.join(reserved[:4]))}{' …' * (len(reserved) > 4)}"
        if learnt < self.train.vocab_size and not words:
            warn(
                f"The sample fills only {learnt:,} of the {self.train.vocab_size:,} ids asked for. "
                "Give it more text, or lower vocab_size or min_frequency."
            )
        return spec, report | ({"words": words} if words else {})


def _source_report(catalog: Catalog, quota: Quota | None, counted: Sequence[Counted]) -> dict[str, Any]:
    tally = Tally.sum(result.tally for result in counted)
    check_bad_share(catalog.source.name, tally, catalog.source.max_bad_share)
    report: dict[str, Any] = {
        "documents": sum(one.documents for one in counted),
        "bytes": sum(one.bytes for one in counted),
    }
    measure = "bytes" if quota and quota.measure == BYTES else "documents"
    asked = quota.amount if quota and quota.promised else (quota is None and catalog.source.max_documents) or 0
    return report | {
        "short_of": {measure: asked} if report[measure] < asked else None,
        "seen": Seen.of(catalog, [one.task for one in counted])._asdict(),
        "skipped": dict(tally.skipped),
        "mended": dict(tally.mended),
    }


def _describe(report: dict[str, Any]) -> None:
    for name, source in report["sources"].items():
        say(f"sample  {name}: {source['documents']:,} documents, {brief_bytes(source['bytes'])}")
        for measure, asked in (source["short_of"] or {}).items():
            warn(
                f"Source {name} falls short: it gives the sample {source[measure]:,} of {asked:,} {measure}. Training "
                "goes on with that. To keep the sources' proportions, lower sample_bytes or their quotas."
            )
    if report["dropped_pieces"]:
        warn(
            f"To stay within max_piece_bytes, the {report['dropped_pieces']:,} pieces seen fewer than "
            f"{report['least_count']:,} times were left out of training."
        )
