"""What every command that reads a config's sources starts from."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from shardmill.config.schema import Config
from shardmill.curation.barring import Barred
from shardmill.curation.where import Where
from shardmill.engines import Engine, make_engine
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError
from shardmill.job.recipes import later_columns, required_columns
from shardmill.job.steps import StepMaker
from shardmill.log import log
from shardmill.mixture.targets import Mixture, Phase, most_needed
from shardmill.output.folder import WORK, OutputFolder
from shardmill.output.manifest import EDITION
from shardmill.output.takedowns import read_takedowns
from shardmill.output.work import WorkFolder
from shardmill.sources.catalog import Catalog
from shardmill.sources.holdout import Holdout
from shardmill.sources.inputs import resolve
from shardmill.storage import locate
from shardmill.storage.claims import claim
from shardmill.storage.retrying import forget_outages


@dataclass
class Job:
    config: Config
    runner: Runner
    out: OutputFolder
    work: WorkFolder
    steps: StepMaker
    edition: int = EDITION

    @classmethod
    def of(cls, config: Config, engine: Engine) -> "Job":
        forget_outages()
        out, named = OutputFolder(locate(config.output.path, config.output.access)), config.execution.work_dir
        work = WorkFolder(locate(named, config.output.access) if named else out / WORK, out, is_named=bool(named))
        return cls(config, Runner(engine), out, work, StepMaker(work, config))

    @classmethod
    @contextmanager
    def started(cls, config: Config) -> Iterator["Job"]:
        """With the config's engine. `auto` begins in threads, until `use_engine` is called."""
        name = config.execution.engine
        job = cls.of(config, make_engine("inline" if name == "auto" else name, config.execution.workers))
        try:
            yield job
        finally:
            job.runner.engine.close()

    def use_engine(self, name: str, reason: str) -> None:
        if self.config.execution.engine == "auto" and self.runner.engine.shares_memory:
            log.info(f"engine  {name}, because {reason}")
            self.runner.engine = make_engine(name, self.config.execution.workers)

    @property
    def phases(self) -> list[Phase]:
        config = self.config
        if config.phases is None:
            weights = [source.weight or 0 for source in config.sources]
            return [Phase(None, Mixture(config.output.total_tokens, weights if any(weights) else None))]
        phases = []
        for one in config.phases:
            named = {
                found: weight for name, weight in (one.weights or {}).items() if (found := config.find_group(name))
            }
            weights = [0.0] * len(config.sources)
            for (source, _), weight in named.items():
                weights[source] += weight
            groups = named if any(group for _, group in named) else {}
            phases.append(Phase(one.name, Mixture(one.tokens, weights if named else None), groups))
        return phases

    def uses_source(self, number: int) -> bool:
        """With a holdout, every source gives validation documents."""
        return bool(self.holdout) or most_needed([phase.mixture for phase in self.phases], number) != 0

    @property
    def holdout(self) -> Holdout | None:
        given = self.config.holdout
        return Holdout(given.share, given.by, as_read=self.edition > 1) if given else None

    def barred(self, count: int | None = None) -> Barred | None:
        """By the output's first takedowns, or by all."""
        if count == 0:
            return None
        takedowns = read_takedowns(self.out, count or 0)[:count]
        return Barred(takedowns, self.config.stored_sources) if takedowns else None

    def open_catalogs(self, commits: Mapping[str, str] | None = None, columns: tuple[str, ...] = ()) -> list[Catalog]:
        """Resolves each source, and opens its first file, so that a wrong path or column is reported at once.

        `commits` pins Hub sources, by name. A source from Python is stored with the `columns`, besides those it needs.
        """
        catalogs = []
        for source in self.config.sources:
            if hasattr(source.dataset, "map_batches"):
                self.use_engine("ray", "a source is a Ray dataset")
                self.runner.engine.start()  # before the dataset starts a Ray of its own
            commit = (commits or {}).get(source.name)
            steps, later = self.steps.all_of(source), later_columns(source)
            catalogs.append(
                Catalog(self.runner, resolve(source, self.work, commit, self.holdout, steps, columns, later))
            )
            conditions = (name for step in steps if isinstance(step, Where) for name in step.columns)
            catalogs[-1].check_first_file([*conditions, *required_columns(source, bool(self.config.dedup))])
        return catalogs

    def check_holdout_column(self, catalogs: Sequence[Catalog]) -> None:
        if (by := self.holdout and self.holdout.by) and not any(catalog.opens_with(by) for catalog in catalogs):
            raise ShardmillError(f"holdout.by is {by!r}, and no source's first rows have that column. Correct it.")

    @contextmanager
    def claimed(self, catalogs: Sequence[Catalog], packages: Sequence[str]) -> Iterator[None]:
        """Keeps other runs off the output, and has every worker check that it sees what the driver sees."""
        with claim(self.out.location) as self.runner.check_claim, self.work.probed() as probes:
            inputs = [one.input.files[0] for one in catalogs if one.input.files and not one.source.hub]
            self.runner.engine.require([*probes, *inputs], packages)
            self.out.tidy()
            self.work.tidy()
            self.publish_assets()
            yield

    def publish_assets(self) -> None:
        for asset in () if self.runner.engine.shares_memory else self.steps.assets.values():
            asset.publish()
