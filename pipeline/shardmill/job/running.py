"""`run` and `train`."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shardmill import manifest
from shardmill.config.loading import load_config
from shardmill.config.schema import Config
from shardmill.engines import make_engine
from shardmill.errors import ShardmillError
from shardmill.job import tokenizers
from shardmill.job.record import LAYOUT, Record, delete_all, refusal, take_over
from shardmill.job.summary import summarize
from shardmill.manifest import Manifest
from shardmill.progress import say, warn
from shardmill.shards import index
from shardmill.sources.documents import check_bad_share
from shardmill.sources.inputs import resolve
from shardmill.sources.units import Tally
from shardmill.stages.catalog import Catalog
from shardmill.stages.context import DEFAULT_WORK, Context, despite_damage
from shardmill.stages.encode import Encoding
from shardmill.stages.layout import Layout, lay_out
from shardmill.stages.parts import Part
from shardmill.stages.select import select
from shardmill.stages.shards import Writing
from shardmill.storage import Location
from shardmill.storage.claims import claim
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.exports import complete
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.training.blueprint import Blueprint, make_blueprint

ConfigLike = str | os.PathLike[str] | Mapping[str, Any] | Config


def open_catalogs(context: Context, record: Record | None = None) -> list[Catalog]:
    """Resolves each source, and opens its first file, so that a wrong path or column is reported at once."""
    catalogs = []
    for source in context.config.sources:
        if hasattr(source.dataset, "map_batches"):
            context.engine.start()  # before the dataset starts a Ray of its own
        commit = record.commit_for(source) if record and record.binding else None
        catalogs.append(Catalog(context, resolve(source, context.out, context.work, commit)))
        catalogs[-1].check_first_file()
    return catalogs


@contextmanager
def _claimed(context: Context, catalogs: Sequence[Catalog], packages: Sequence[str]) -> Iterator[None]:
    """Holds the output, proves that it and the work folder can be written, and has every worker look for both."""
    with claim(context.out) as context.check_claim:
        probes = {context.out / DEFAULT_WORK, context.work}
        files = [folder / f"probe-{uuid.uuid4().hex}" for folder in probes]
        try:
            for file in files:
                file.write(b"shardmill\n")
            inputs = [catalog.input.files[0] for catalog in catalogs if catalog.input.files and not catalog.source.hub]
            context.engine.require([*filter(None, (file.stat() for file in files)), *inputs], packages)
            yield
        finally:
            with suppress(ShardmillError):
                delete_all(files)
                (context.out / DEFAULT_WORK).prune()


def _remove_work(context: Context) -> None:
    folder = context.out / DEFAULT_WORK
    if not (context.config.execution.work_dir and f"{context.work}/".startswith(f"{folder}/")):
        delete_all(entry.location for entry in folder.walk())


def _damaged(out: Location, finished: Manifest) -> set[str]:
    """The files that `verify` has named, and those that a listing shows to be wrong."""
    present = {
        out.relative(entry.location): entry
        for folder in (out, out / index.FOLDER, out / manifest.TOKENIZER)
        for entry in folder.walk(1)
    }
    damaged = {
        file["path"]
        for file in manifest.listed_files(finished)
        if manifest.size_problem(present.get(file["path"]), file)
    }
    return damaged | set((manifest.read_versioned(out / manifest.DAMAGED) or {}).get("files", ()))


def _encode_and_lay_out(
    context: Context, catalogs: Sequence[Catalog], encoding: Encoding
) -> tuple[Layout, dict[int, Part]]:
    with context.meter("encode") as meter:
        selection = select(catalogs, context.config.output.total_tokens, lambda tasks: encoding.run(tasks, meter))
    for catalog, supply, target in zip(catalogs, *selection, strict=True):
        source, tally = catalog.source, Tally.sum(part.tally for _, part in supply)
        check_bad_share(source.name, tally, source.max_bad_share)
        if not target and source.weight is None and not context.config.output.total_tokens:
            warn(f"Source {source.name} has no documents.")
        elif supply and tally.documents < (source.max_documents or 0):
            warn(
                f"Source {source.name} has only {tally.documents:,} of the {source.max_documents:,} documents asked "
                "for."
            )
    with context.meter("layout"):
        return lay_out(context, selection)


def _produce(
    context: Context, catalogs: Sequence[Catalog], tokenizer: Spec | Blueprint, record: Record, kept: dict[int, Any]
) -> Manifest:
    """Every stage, each of which skips what an earlier run finished. `kept` has the shards known to be sound."""
    out, training = context.out, None
    if isinstance(tokenizer, Blueprint):
        tokenizer, training = tokenizers.trained_tokenizer(context, catalogs, tokenizer, record.tokenizer, mending=True)
    encoder = Encoder(tokenizer, context.engine.cores_per_process)
    if training is None:
        complete(encoder)
        tokenizers.keep(tokenizer, out, {}, record.tokenizer)
    if encoder.slow_reason:
        say(f"This tokenizer runs on `{tokenizer.library}`, which is slower, because {encoder.slow_reason}.")
    record.tokenizer = tokenizer.identity
    record.write(out)
    separators = tokenizers.separators(context.config.output, tokenizer)
    encoding = Encoding(context, encoder, *separators, remote=any(catalog.remote for catalog in catalogs))

    layout, parts = (
        Layout.load(out / LAYOUT, record.identity, [catalog.input for catalog in catalogs]),
        dict[int, Part](),
    )
    if layout is None:
        layout, parts = despite_damage(lambda: _encode_and_lay_out(context, catalogs, encoding))
        layout.save(out / LAYOUT, record.identity)
    writing = Writing(context, layout, encoding, record.run)
    shards = writing.complete(writing.finished() | kept, parts)
    if shards[-1]["split"] != "train":
        warn(
            f"There is no train shard: all {layout.facts['tokens']:,} tokens fit in the validation shards. "
            "Lower output.shard_tokens or output.validation_shards."
        )
    context.check_claim()
    summary = summarize(record, layout, shards, encoding.work, training)
    seconds = (manifest.find_manifest(out) or {}).get("seconds") or context.seconds  # mending keeps the first run's
    finished = manifest.write_versioned(out / manifest.NAME, {"seconds": seconds, **summary})
    (out / manifest.DAMAGED).delete()
    delete_all(entry.location for entry in writing.work.receipts.walk(1))
    writing.work.receipts.prune()
    return finished


def _own_output(context: Context, catalogs: Sequence[Catalog], tokenizer: Spec | Blueprint, overwrite: bool) -> Record:
    old, new = Record.read(context.out), Record.of(context.config, [catalog.input for catalog in catalogs])
    new.tokenizer = tokenizer.identity if isinstance(tokenizer, Spec) else None
    differences = old.differences(context.config, new) if old else []
    if old and old.binding and not overwrite:
        if differences:
            raise refusal(context.out, differences)
        return old
    new.tokenizer = None  # until it is saved
    take_over(context.out, old, new)
    return new


def prepare_tokenizer(config: Config, out: Location, record: Record | None) -> Spec | Blueprint:
    if config.tokenizer.train is None:
        resumed = record.config["tokenizer"]["load"] if record and record.tokenizer else None
        spec = tokenizers.load_tokenizer(config, out, resumed)
        tokenizers.separators(config.output, spec)
        return spec
    blueprint = make_blueprint(config.tokenizer.train, config.tokenizer.access)
    tokenizers.check_blueprint(config, blueprint)
    return blueprint


def _packages(tokenizer: Spec | Blueprint) -> list[str]:
    return list(tokenizer.versions) if isinstance(tokenizer, Spec) else ["tokenizers", *tokenizer.steps.packages()]


def run(config: ConfigLike, *overrides: str, overwrite: bool = False) -> Manifest:
    """Trains a tokenizer if the config asks for one, encodes the sources and writes the shards.

    Running it again resumes the job, or mends what `verify` found damaged. Returns the manifest, as a dict.
    """
    config = load_config(config, *overrides)
    with make_engine(config.execution.engine, config.execution.workers) as engine:
        context = Context(config, engine)
        out = context.out
        earlier = None if overwrite else Record.read(out)
        tokenizer = prepare_tokenizer(config, out, earlier)
        if config.output.format == "npy" and ("train" in config.name or "val" in config.name):
            warn(
                f"build-nanogpt takes any file with 'train' or 'val' in its name for that split, as {config.name!r} "
                "has."
            )
        catalogs = open_catalogs(context, earlier)
        with _claimed(context, catalogs, _packages(tokenizer)):
            record, kept = _own_output(context, catalogs, tokenizer, overwrite), {}
            if finished := manifest.find_manifest(out):
                if not (damaged := _damaged(out, finished)):
                    say(f"Nothing to do: {out} already holds this job, finished.")
                    _remove_work(context)
                    return finished
                say(f"Mending {len(damaged):,} damaged file(s).")
                kept = {
                    at: shard
                    for at, shard in enumerate(finished["shards"])
                    if not any(file["path"] in damaged for file in shard["files"])
                }
            try:
                finished = _produce(context, catalogs, tokenizer, record, kept)
            except ShardmillError:
                with suppress(ShardmillError):
                    context.check_claim()
                    if not finished and not record.files(out):
                        record.binding = False
                        record.write(out)
                raise
            record.tidy(out)
            _remove_work(context)
            return finished


def train(config: ConfigLike, *overrides: str) -> dict[str, Any]:
    """Trains only the tokenizer, into the `tokenizer` folder of the output. Returns its path, size and sample."""
    config = load_config(config, *overrides)
    if config.tokenizer.train is None:
        raise ShardmillError(
            "This config loads a tokenizer, so there is none to train. Give `tokenizer.train` in place of `load`."
        )
    blueprint = make_blueprint(config.tokenizer.train, config.tokenizer.access)
    with make_engine(config.execution.engine, config.execution.workers) as engine:
        context = Context(config, engine)
        catalogs = open_catalogs(context, Record.read(context.out))
        with _claimed(context, catalogs, _packages(blueprint)):
            record = Record.read(context.out)
            owner = record.tokenizer if record and record.binding else None
            spec, report = tokenizers.trained_tokenizer(context, catalogs, blueprint, owner, mending=False)
            if record is None or manifest.find_manifest(context.out):  # else an unfinished run's parts are there
                _remove_work(context)
    return {
        "path": (context.out / manifest.TOKENIZER).url,
        "vocab_size": spec.size,
        "seconds": context.seconds,
        **report,
    }
