"""Trains a tokenizer on the driver, from the counts that the cluster makes."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shardmill.engines import Load
from shardmill.engines.runner import LARGE_WAVE, Runner
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.hashing import fingerprint
from shardmill.log import log, printable
from shardmill.output.folder import COUNTS
from shardmill.output.work import WorkFolder
from shardmill.progress import brief_bytes
from shardmill.records import to_json
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import check_bad_share, why_empty
from shardmill.sources.reads import reads_of
from shardmill.sources.units import Tally
from shardmill.storage import Location
from shardmill.storage.checked import read_arrays, write_arrays
from shardmill.storage.store import get_or_make
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.training.blueprint import Blueprint
from shardmill.tokenizer.training.pieces import PieceFinder
from shardmill.training.count import Counted, CountFile, CountTask, SampleCounter, sum_counts
from shardmill.training.sample import BYTES, EdgeTask, Quota, SamplePlan, Seen
from shardmill.training.unwanted import Unwanted

if TYPE_CHECKING:
    from shardmill.config.tokenizer import Train
    from shardmill.tokenizer.training.counts import Counts


class Trained(NamedTuple):
    spec: Spec
    report: dict[str, Any]  # of its sample
    reads: list[list[int]]  # the sample's, as rows


class _Summed(NamedTuple):
    counts: "Counts"
    files: list[CountFile]  # which the library's trainers read the text from
    report: dict[str, Any]
    reads: list[list[int]]


class TrainStage:
    def __init__(
        self,
        catalogs: Sequence[Catalog],
        work: WorkFolder,
        blueprint: Blueprint,
        train: "Train",
        sample: SamplePlan,
        unwanted: Mapping[int, Unwanted],
    ) -> None:
        self.catalogs, self.work, self.blueprint, self.train, self.sample = catalogs, work, blueprint, train, sample
        self.runner: Runner = catalogs[0].runner
        self.counter = SampleCounter(work.counts, train.max_document_bytes, unwanted, PieceFinder(blueprint))
        sources = [(one.input.key, one.source.sample and one.source.sample.model_dump()) for one in catalogs]
        left_out = [(at, one.key) for at, one in unwanted.items()]
        self.counts_key = fingerprint(self.counter.key, sources, to_json(sample), train.max_piece_bytes, *left_out)
        self.key = fingerprint(self.counts_key, blueprint.key, train.model_dump(exclude_defaults=True))

    def run(self) -> Trained:
        from shardmill.tokenizer.training.models import fit, prove

        counts, files, report, reads = self._summed()
        _describe(report)
        with self.runner.meter("train", self.train.vocab_size) as meter:
            texts = (batch for file in files for batch in file.texts())
            spec, learnt, words = fit(self.blueprint, self.train, counts, texts, meter.advance)
            prove(spec, counts)
            reserved = self.blueprint.reserved
            meter.note = f"{spec.size:,} ids"
            if reserved:
                meter.note += f", with {printable(' '.join(reserved[:4]))}{' …' * (len(reserved) > 4)}"
        if learnt < self.train.vocab_size and not words:
            log.warning(
                f"The sample fills only {learnt:,} of the {self.train.vocab_size:,} ids asked for. "
                "Give it more text, or lower vocab_size or min_frequency."
            )
        return Trained(spec, report | ({"words": words} if words else {}), reads)

    def _summed(self) -> _Summed:
        """The counts are kept, so that another vocabulary size costs only the merge loop."""
        location = self.work.counts / f"{self.counts_key}.kept" if self.work.is_named else self.work.out / COUNTS
        return get_or_make(location, self._read_kept, self._count_and_keep).value

    def _read_kept(self, location: Location) -> _Summed:
        from shardmill.tokenizer.training.counts import Counts

        notes, arrays = read_arrays(location)
        if notes["sample"] != self.counts_key:
            raise DamagedFile(location.url)  # they are another sample's, and so no better than none
        log.info("The sample's counts are kept from an earlier run.")
        return _Summed(Counts(**arrays), [], notes["report"], notes["reads"])

    def _count_and_keep(self, location: Location) -> _Summed:
        drawn = self._count()
        sources = {
            catalog.source.name: _source_report(catalog, *sample)
            for catalog, sample in zip(self.catalogs, drawn, strict=True)
        }
        if not any(source["documents"] for source in sources.values()):
            fix = (
                why_empty(one.tally for _, results in drawn for one in results)
                or "Check `path`, `column` and `sample`."
            )
            raise ShardmillError(f"The sample holds no documents to train on. {fix}")
        files = [one.file for _, results in drawn for one in results]
        reads = [
            read.to_row()
            for at, (catalog, (_, results)) in enumerate(zip(self.catalogs, drawn, strict=True))
            for read in reads_of(at, catalog.input, [(one.sampled.unit, one.tally.digest) for one in results])
        ]
        with self.runner.meter("sum"):
            counts, dropped = sum_counts(self.runner, files, self.train.max_piece_bytes)
        report = {"sources": sources} | dropped
        if self.blueprint.trainer != "library":
            write_arrays(location, {"sample": self.counts_key, "report": report, "reads": reads}, counts._asdict())
        return _Summed(counts, files, report, reads)

    def _count(self) -> list[tuple[Quota | None, list[Counted]]]:
        if reason := self.counter.finder.slow_reason:
            log.info(f"The sample is split by `tokenizers`, which is slower, because {reason}.")
        remote = self.work.location.remote or any(catalog.remote for catalog in self.catalogs)
        units: Counter[bool] = Counter()  # by whether they were reused

        def run_wave(tasks: list[Any]) -> list[Any]:
            def on_result(number: int, result: Any) -> Any:
                if isinstance(result, Counted):
                    units[result.reused] += 1
                    meter.note = f"{units[False]:,} units counted, {units[True]:,} reused"
                counted_now = isinstance(result, Counted) and not result.reused
                meter.advance(tasks[number].unit.size, result.bytes if counted_now else 0)
                return result

            meter.total += sum(task.unit.size for task in tasks)
            pooled = sum(isinstance(task, CountTask) for task in tasks) >= (LARGE_WAVE if units else 1)
            light = all(isinstance(task, EdgeTask) for task in tasks)
            return self.runner.wave(self.counter, tasks, Load(remote, light, pooled), on_result)

        with self.runner.meter("count") as meter:
            return self.sample.draw(self.catalogs, CountTask, run_wave)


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
        "seen": Seen.of(catalog, [one.sampled for one in counted])._asdict(),
        "skipped": dict(tally.skipped + tally.removed),
        "mended": dict(tally.mended),
    }


def _describe(report: dict[str, Any]) -> None:
    for name, source in report["sources"].items():
        log.info(f"sample  {name}: {source['documents']:,} documents, {brief_bytes(source['bytes'])}")
        for measure, asked in (source["short_of"] or {}).items():
            log.warning(
                f"Source {name} falls short: it gives the sample {source[measure]:,} of {asked:,} {measure}. Training "
                "goes on with that. To keep the sources' proportions, lower sample_bytes or their quotas."
            )
    if report["dropped_pieces"]:
        log.warning(
            f"To stay within max_piece_bytes, the {report['dropped_pieces']:,} pieces seen fewer than "
            f"{report['least_count']:,} times were left out of training."
        )
