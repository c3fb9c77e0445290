"""Gets a job's sources their verdicts: from the output's `dedup/`, or else by scanning and matching."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from shardmill.curation.losses import check_removed_share
from shardmill.curation.similarity import Method
from shardmill.dedup.match import DUPLICATE, match
from shardmill.dedup.partitions import Stored, only_written, partitions_of, stored_blocks
from shardmill.dedup.scan import Scanner, scan
from shardmill.engines import Load
from shardmill.engines.runner import retry_if_corrupt
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.job.setting import Job
from shardmill.output.files import File
from shardmill.output.folder import OutputFolder, dedup_path
from shardmill.output.manifest import Curated, Generation, Manifest
from shardmill.shards.join import JoinTask
from shardmill.sources.catalog import Catalog
from shardmill.sources.units import Unit
from shardmill.sources.verdicts import SourceVerdicts, StoredBlock
from shardmill.storage import locate


def _earlier_outputs(job: Job) -> Iterator[tuple[OutputFolder, Manifest | Curated]]:
    assert job.config.dedup is not None
    for path in job.config.dedup.against:
        folder, method = OutputFolder(locate(path, job.config.output.access)), job.config.dedup.method
        if folder == job.out:
            raise ShardmillError(f"dedup.against names {folder}, which is this job's own output. Remove it.")
        result = folder.read_result()
        if (result.config.get("dedup") or {}).get("method") != method:
            raise ShardmillError(
                f"dedup.against names {folder}, which was not made with `dedup: {method}`, so it lacks those "
                "signatures. Use the same method in both jobs."
            )
        yield folder, result


def _new_files(catalog: Catalog, first: int, stop: int) -> Catalog:
    """Of some of a source's files, with the documents on both sides of the holdout."""
    whole = catalog.input
    resolved = replace(whole, files=whole.files[:stop], view=whole.view.both_sides(), verdicts=None)
    return catalog.with_input(resolved).between(first, stop)


class Deduplication:
    """`catalogs` have their verdicts. `generations` describe the output's files once `to_copy` is done."""

    def __init__(
        self,
        job: Job,
        catalogs: Sequence[Catalog],
        known: Sequence[Generation] = (),
        damaged: Collection[str] | None = None,
    ) -> None:
        """With `damaged`, it only restores the `known` generations."""
        settings = job.config.dedup
        assert settings is not None
        self._job, self._catalogs = job, catalogs
        self._method = Method(settings.method, settings.threshold, settings.scope == "source", bool(settings.against))
        self._within = Counter[str]()  # by source: the documents that go for another of its own
        self._scanned = Counter[str]()
        self.generations: list[Generation] = []
        self._stored: list[Stored] = []
        self.to_copy: list[JoinTask] = []
        self._scans: dict[str, list[tuple[Unit, int]]] = {one.source.name: [] for one in catalogs}
        for generation in known:
            self._restore(generation, damaged or ())
        wanted = {one.source.name: len(one.input.files) for at, one in enumerate(catalogs) if job.uses_source(at)}
        if damaged is None and any(count > self._covered.get(name, 0) for name, count in wanted.items()):
            self._add(self._covered | wanted)
        self.catalogs = self._with_verdicts()
        for catalog in self.catalogs if settings.method == "minhash" and damaged is None else ():
            name = catalog.source.name
            check_removed_share(catalog, DUPLICATE, self._within[name], self._scanned[name])

    @property
    def _covered(self) -> dict[str, int]:
        return self.generations[-1].input_files if self.generations else {}

    @property
    def key(self) -> str:
        return fingerprint([one.input.verdicts and one.input.verdicts.key for one in self.catalogs])

    def _restore(self, generation: Generation, damaged: Collection[str]) -> None:
        if any(file.path in damaged for file in generation.files):
            self._add(generation.input_files)
            if self.generations[-1] != generation:
                raise ShardmillError(
                    f"A file in {self._job.out}/dedup is damaged, and cannot be made again as it was. Restore it "
                    "from a copy."
                )
        else:
            self.generations.append(generation)
            self._stored += [Stored(self._job.out / file.path, file.sha256) for file in generation.files]

    def _foreign(self, earlier: Sequence[tuple[OutputFolder, Manifest | Curated]]) -> Iterator[Stored]:
        for folder, result in earlier:
            assert result.curation is not None
            files = [file for generation in result.curation.generations for file in generation.files]
            stored = [Stored(folder / file.path, file.sha256, is_foreign=True) for file in files]
            yield from (
                stored
                if isinstance(result, Curated)
                else only_written(self._job.runner, stored, folder, result, self._job.work.curation)
            )

    def _add(self, input_files: dict[str, int]) -> None:
        job, work, earlier = self._job, self._job.work.curation, list(_earlier_outputs(self._job))
        ranges = [
            (one, self._covered.get(one.source.name, 0), input_files.get(one.source.name, 0)) for one in self._catalogs
        ]
        catalogs = {_new_files(one, first, stop): first for one, first, stop in ranges if stop > first}

        def judge() -> tuple[list[File], Counter[str]]:
            scans = scan(job.runner, Scanner(work, self._method), catalogs)
            for name, one in scans.items():
                self._scans[name] += one.digests
                self._scanned[name] = one.documents
            fresh = partitions_of([stretch for one in scans.values() for stretch in one.stretches])
            return match(job.runner, work, self._method, [*self._foreign(earlier), *self._stored], fresh)

        made, within = retry_if_corrupt(judge)
        self._within += within
        files = [replace(file, path=dedup_path(at)) for at, file in enumerate(made, len(self._stored))]
        self.generations.append(Generation(input_files, files))
        self._stored += [Stored(work / file.path, file.sha256) for file in made]
        self.to_copy += [
            JoinTask(job.out.location, to.path, work, [file]) for file, to in zip(made, files, strict=True)
        ]

    def _with_verdicts(self) -> list[Catalog]:
        locations = [one.location for one in self._stored]
        load = Load(remote=any(one.remote for one in locations), light=True)
        blocks: dict[str, list[StoredBlock]] = {name: [] for name in self._covered}
        for one in itertools.chain(*self._job.runner.results(stored_blocks, locations, load)):
            blocks[one.block.source].append(one)
        return [
            one.with_input(replace(one.input, verdicts=SourceVerdicts(blocks[name], self._scans[name])))
            if (name := one.source.name) in blocks
            else one
            for one in self._catalogs
        ]
