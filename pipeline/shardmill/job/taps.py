"""A tap is all that one run draws from one source."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from shardmill.config.output import Output
from shardmill.curation.tags import NO_TAGS, Tagger
from shardmill.job import source_checks
from shardmill.job.feeds import Feed
from shardmill.mixture.lanes import Lane, Used
from shardmill.output.manifest import Run
from shardmill.parts.tasks import REST
from shardmill.parts.usage import SourceUse
from shardmill.sources.catalog import Catalog

UNUSED = SourceUse(0, 0, 0, [])


def as_last_found(catalog: Catalog, source: int, runs: Sequence[Run]) -> Catalog:
    """As the last of the runs found it."""
    then, whole = runs[-1].sources[source], catalog.input
    settings = whole.source.model_copy(update={"max_epochs": then.max_epochs, "max_documents": then.max_documents})
    own = catalog.with_input(replace(whole, source=settings, files=whole.files[: then.files]))
    return own.between(*sorted({0, *(run.sources[source].files for run in runs if source < len(run.sources))}))


@dataclass
class Tap:
    number: int
    catalog: Catalog
    need: int | None  # the most tokens, if that is known
    named: frozenset[str]  # the groups that have weights
    earlier_groups: set[str]  # those that earlier runs wrote
    is_new_to_validation: bool
    use: SourceUse = UNUSED
    tagger: Tagger = NO_TAGS
    lanes: list[Lane] = field(default_factory=list)
    validation: Feed | None = None
    validated: int = 0  # documents
    feed: Feed = field(init=False)

    @property
    def name(self) -> str:
        return self.catalog.source.name

    @property
    def has_temperature(self) -> bool:
        return self.catalog.source.temperature is not None

    def used(self, group: str, others: Collection[str]) -> Used:
        if group != REST:
            return Used(*self.use.groups.get(group, (0, 0)))
        apart = [self.used(name, ()) for name in others if name != REST]
        return Used(
            self.use.tokens - sum(one.tokens for one in apart),
            self.use.distinct_tokens - sum(one.distinct_tokens for one in apart),
        )

    def check(self, output: Output, is_in_order: bool, feed: Feed) -> None:
        """After its first pool, and after its last."""
        if feed.is_all_read:
            source_checks.check_whole(feed, output)
            source_checks.check_groups(feed, self.named, self.earlier_groups)
        elif not is_in_order:
            source_checks.check_early(feed, output)
