"""`curate`: a config's steps without a tokenizer, which leave the kept documents as parquet."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from shardmill.config.comparing import changed_keys
from shardmill.config.loading import load_config
from shardmill.config.schema import Config
from shardmill.curation.export import NEW_TEXT, Exported, Exporter, ExportTask, TypesTask, schema_of, unified
from shardmill.curation.losses import check_losses
from shardmill.curation.removals import removals_of, write_removed
from shardmill.engines import Load
from shardmill.engines.runner import run_waves_together
from shardmill.errors import ShardmillError, raise_if_error
from shardmill.job.changes import step_changes
from shardmill.job.engine_choice import choose_engine
from shardmill.job.judging import Judging
from shardmill.job.ownership import move_into_place, read_journal, refuse_if
from shardmill.job.record import steps_of
from shardmill.job.running import ConfigLike
from shardmill.job.setting import Job
from shardmill.job.source_checks import warn_if_none_is_excluded
from shardmill.job.summary import curated_source
from shardmill.log import log
from shardmill.output.folder import CURATED, CURATION, MANIFEST, RECORD, documents_path, in_the_way
from shardmill.output.journal import Journal
from shardmill.output.manifest import Curated, InputFiles
from shardmill.output.versioned import write_versioned
from shardmill.records import to_json
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import why_empty
from shardmill.sources.units import Tally
from shardmill.sources.values import WHOLE_ROW
from shardmill.storage.local import modified


def _without_mixture(config: Config) -> Config:
    """Every source is curated whole, and nothing is held out."""
    unused = dict.fromkeys(("weight", "sample", "join", "fim", "group_by", "temperature", "rank_by", "repeat"))
    sources = [one.model_copy(update=unused | {"max_epochs": 1, "keep_columns": []}) for one in config.sources]
    return config.model_copy(update={"sources": sources, "phases": None, "holdout": None})


def _take_folder(
    job: Job, catalogs: Sequence[Catalog], old: Curated | None, overwrite: bool
) -> tuple[Curated, set[str]]:
    """Returns this job's record, and the files here that are ours. A finished result stays until a new one is whole."""
    inputs = [one.input for one in catalogs]
    files = {one.name: one.current for one in inputs}
    new = Curated(job.config.model_dump(mode="json"), files, steps_of(inputs), run=job.steps.run)
    if any((job.out / name).stat() for name in (RECORD, MANIFEST)):
        raise ShardmillError(f"{job.out} holds a job's shards. Give `curate` another output.path.")
    owned = {path for entry in read_journal(job).values() for path in entry.paths}
    owned |= {file.path for file in old.files()} if old else set()
    if old and old.curation and not overwrite:
        changed = changed_keys(old.config, new.config).items()
        differences = [how for key, how in changed if key.startswith(("sources", "dedup", "decontaminate", "exclude"))]
        differences += [
            f"the files of source {name} have changed"
            for name, own in files.items()
            if not _are_the_same(old.inputs.get(name, own), own)
        ]
        refuse_if(differences or list(step_changes(old.steps, inputs)), job.out)
        return old, owned
    folders = {documents_path(one.name, 0).rpartition("/")[0] for one in inputs} | {*CURATION}
    for path in job.out.curated_paths():
        if path not in owned and path.rpartition("/")[0] in folders:
            raise in_the_way(job.out / path)
    if not (old and old.curation):
        write_versioned(job.out / CURATED, replace(new, documents=list(old.files()) if old else []))
    return new, owned


def _are_the_same(old: InputFiles, new: InputFiles) -> bool:
    """An earlier release recorded no change times."""
    return old in (new, replace(new, files=[replace(file, version=modified(file.version)) for file in new.files]))


def _tasks(job: Job, catalogs: Sequence[Catalog]) -> list[list[ExportTask]]:
    """By source. All of a source's files get the same columns, so JSON is read once more, for its types."""
    load = Load(remote=any(one.remote for one in catalogs))
    waves = {
        at: one.everything(partial(TypesTask, reads_all=bool(one.source.max_documents)))
        for at, one in enumerate(catalogs)
    }
    surveys = run_waves_together(waves, lambda tasks: job.runner.wave(TypesTask.run, tasks, load, lambda _, one: one))
    by_source = []
    for catalog, done in zip(catalogs, surveys.values(), strict=True):
        name, text_column = catalog.source.name, NEW_TEXT if catalog.source.template else catalog.source.text_column
        scores = dict.fromkeys(catalog.source.score_columns, pa.float64())
        schema = schema_of(unified(one.types for _, one in done) | scores, catalog.input.view, text_column)
        by_source.append(
            [ExportTask(unit, documents_path(name, at), schema, text_column) for at, (unit, _) in enumerate(done)]
        )
    return by_source


def _export(job: Job, tasks: Sequence[ExportTask], journal: Journal) -> dict[str, Exported]:
    journal.announce([task.path for task in tasks])
    exporter, done = Exporter(job.work.parts, journal.target), {}
    load = Load(remote=job.out.location.remote or any(task.unit.file.location.remote for task in tasks))
    with job.runner.meter("write", sum(task.unit.size for task in tasks)) as meter:
        for at, outcome in job.runner.outcomes(exporter, tasks, len(tasks), load):
            done[tasks[at].path] = raise_if_error(outcome)
            meter.advance(tasks[at].unit.size, done[tasks[at].path].tally.bytes)
    return done


def _produce(job: Job, catalogs: Sequence[Catalog], record: Curated, journal: Journal) -> Curated:
    judging = Judging(job, catalogs)
    catalogs = [one.between(0, len(one.input.files)) for one in judging.catalogs]
    by_source = _tasks(job, catalogs)
    done = _export(job, [task for tasks in by_source for task in tasks], journal)
    sources, removals, tallies = {}, [], []
    for catalog, tasks in zip(catalogs, by_source, strict=True):
        read = [(task.unit, done[task.path].tally) for task in tasks]
        for unit, tally in read:
            catalog.numbering.learn(unit, tally.next_number)
        tallies.append(Tally.sum(tally for _, tally in read))
        check_losses(catalog, tallies[-1])
        if not tallies[-1].documents:
            log.warning(f"Source {catalog.source.name} has no documents. {why_empty(tallies[-1:])}".strip())
        sources[catalog.source.name] = curated_source(record.config, catalog.input, tallies[-1])
        removals += removals_of(catalog, [(unit, tally.removed.total()) for unit, tally in read])
    removed = write_removed(job.runner, job.work.parts, journal, removals)
    judging.store(journal)
    documents = [file for tasks in by_source for task in tasks if (file := done[task.path].file)]
    curation = judging.summary(removed, Tally.sum(tallies).found)
    return replace(record, sources=sources, documents=documents, curation=curation)


def _delete_unlisted(job: Job, record: Curated, owned: set[str]) -> None:
    written = owned | {path for entry in read_journal(job).values() for path in entry.paths}
    Journal(job.out).delete(written - {file.path for file in record.files()})


def _publish(job: Job, record: Curated, journal: Journal, owned: set[str]) -> Curated:
    job.runner.check_claim()
    if journal.is_staged:
        Journal(job.out).announce(owned)
        write_versioned(job.out / CURATED, replace(record, curation=None, documents=[]))
        move_into_place(job, [file.path for file in record.files()], journal, owned)
    _delete_unlisted(job, record, owned)
    write_versioned(job.out / CURATED, record)
    job.out.note_damage([])
    return record


def curate(config: ConfigLike, *overrides: str, overwrite: bool = False) -> dict[str, Any]:
    """Filters, decontaminates and deduplicates the sources, and writes the kept documents as parquet.

    Running it again resumes it. Returns what `_curated.json` holds.
    """
    with Job.started(_without_mixture(load_config(config, *overrides))) as job:
        if (earlier := job.out.find_curated()) and not overwrite:
            job.steps.run = earlier.run
        catalogs = job.open_catalogs(columns=(WHOLE_ROW,))
        job.use_engine(*choose_engine(job.config, [one.input for one in catalogs], None, 0))
        with job.claimed(catalogs, ()):
            record, owned = _take_folder(job, catalogs, old := job.out.find_curated(), overwrite)
            if record.curation and not job.out.damaged(record):
                log.info(f"Nothing to do: {job.out} already holds this job, finished.")
            else:
                journal = Journal(job.out, is_staged=bool(old and old.curation))
                record = _publish(job, _produce(job, catalogs, record, journal), journal, owned)
                warn_if_none_is_excluded(job.config, record.sources.values())
            _delete_unlisted(job, record, owned)
            Journal(job.out).clear()
            job.out.tidy_curated(record)
            job.work.clear()
    return to_json(record)
