"""The passes over everything that come before a tokenizer: repeated lines and passages, and then duplicates."""

from collections.abc import Collection, Sequence

from shardmill.job.deduplication import Deduplication
from shardmill.job.setting import Job
from shardmill.job.trimming import Trimming
from shardmill.output.files import File
from shardmill.output.journal import Journal
from shardmill.output.manifest import Curation, Run
from shardmill.shards.join import copy_in
from shardmill.sources.catalog import Catalog


class Judging:
    """`catalogs` have their cuts and verdicts."""

    def __init__(
        self,
        job: Job,
        catalogs: Sequence[Catalog],
        runs: Sequence[Run] = (),
        known: Curation | None = None,
        damaged: Collection[str] | None = None,
    ) -> None:
        """With `damaged`, it only restores what is `known`."""
        self._job, known = job, known or Curation([])
        self._trimming = Trimming(job, catalogs, runs, known.trimmed, damaged)
        catalogs = self._trimming.catalogs
        self.dedup = Deduplication(job, catalogs, known.generations, damaged) if job.config.dedup else None
        self.catalogs = self.dedup.catalogs if self.dedup else catalogs

    def store(self, journal: Journal) -> list[File]:
        """Returns the files that are new."""
        return copy_in(self._job.runner, self._trimming.to_copy + (self.dedup.to_copy if self.dedup else []), journal)

    def summary(self, removed: list[File], found_items: Sequence[int]) -> Curation:
        generations = self.dedup.generations if self.dedup else []
        return Curation(
            removed, generations, self._job.steps.summarize_evaluations(found_items), self._trimming.trimmed
        )
