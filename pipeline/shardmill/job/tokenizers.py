"""Gets a job its tokenizer: loads, reuses or trains one, and keeps it in the output folder."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from shardmill import manifest
from shardmill.config.schema import Config, Output
from shardmill.errors import ShardmillError, choices
from shardmill.progress import say
from shardmill.stages.catalog import Catalog
from shardmill.stages.context import Context, despite_damage
from shardmill.stages.train import Training
from shardmill.storage import Location
from shardmill.tokenizer.encoder import NO_TOKEN, Encoder
from shardmill.tokenizer.exports import complete
from shardmill.tokenizer.loading import is_named, load_spec, read_spec, save_spec
from shardmill.tokenizer.spec import FILE_NAMES, RANKS, Spec
from shardmill.tokenizer.training.blueprint import Blueprint

NOTE = "_tokenizer.json"  # the hashes of the saved files and, for a trained tokenizer, what it was trained on
UINT16_IDS = 1 << 16


def file_entries(spec: Spec) -> list[dict[str, Any]]:
    return [
        manifest.described(f"{manifest.TOKENIZER}/{name}", spec.files[name])
        for name in FILE_NAMES
        if name in spec.files
    ]


def saved_tokenizer(out: Location) -> tuple[Spec, dict[str, Any]] | None:
    """The tokenizer that an earlier run saved, and its note, if it is just as that run left it."""
    note = manifest.read_versioned(out / NOTE)
    if note and not any(manifest.file_problem(out, file) for file in note["files"]):
        return read_spec(out / manifest.TOKENIZER), note
    return None


def load_tokenizer(config: Config, out: Location, resumed_name: str | None) -> Spec:
    """A resumed job keeps the tokenizer that it began with, even if the Hub's has changed."""
    name = config.tokenizer.load
    assert name is not None
    if name == resumed_name and is_named(name) and (saved := saved_tokenizer(out)):
        return saved[0]
    return load_spec(name, config.tokenizer.access if config.tokenizer.storage else config.output.access)


def _separator_names(output: Output, roles: Any) -> dict[str, str | None]:
    names = {"begin_token": output.begin_token, "end_token": output.end_token}
    for key, order in (("begin_token", ("bos", "eos")), ("end_token", ("eos", "bos"))):
        if names[key] == "auto":
            names[key] = roles.get(order[0]) or roles.get(order[1])
            if names[key] is None:
                raise ShardmillError(
                    f"The tokenizer has no bos or eos token. Set output.{key} to a token's text, or to null."
                )
    return names


def _check_width(output: Output, size: int) -> None:
    if output.dtype == "uint16" and size > UINT16_IDS:
        raise ShardmillError(
            f"The tokenizer's ids go up to {size - 1:,}, which uint16 cannot hold. Set output.dtype to uint32."
        )


def separators(output: Output, spec: Spec) -> tuple[int, int]:
    """The ids before and after each document."""
    _check_width(output, spec.size)
    ids = []
    for key, name in _separator_names(output, spec.roles).items():
        found = (
            [NO_TOKEN]
            if name is None
            else [spec.vocabulary[name]]
            if name in spec.vocabulary
            else spec.library_ids([name])[0]
        )
        if len(found) != 1:
            specials = map(spec.tokenizers.id_to_token, sorted(spec.special_ids))
            raise ShardmillError(f"output.{key} is {name!r}, which is not one token. {choices(str(name), specials)}")
        ids += found
    return ids[0], ids[1]


def check_blueprint(config: Config, blueprint: Blueprint) -> None:
    """What `separators` will ask of the tokenizer, asked before it is trained."""
    assert config.tokenizer.train is not None
    size, multiple = config.tokenizer.train.vocab_size, config.tokenizer.train.pad_to_multiple_of or 1
    _check_width(config.output, size + -size % multiple)
    for key, name in _separator_names(config.output, blueprint.roles).items():
        if name is not None and name not in blueprint.reserved and len(name.encode()) > 1:
            raise ShardmillError(
                f"output.{key} is {name!r}, which is not among the special tokens. {choices(name, blueprint.reserved)}"
            )


def _back_up(out: Location) -> None:
    files = {
        name: data for name in FILE_NAMES if (data := (out / manifest.TOKENIZER / name).read_if_present()) is not None
    }
    if files:
        backups = (out / f"{manifest.TOKENIZER}.backup-{number}" for number in itertools.count(1))
        backup = next(folder for folder in backups if next(folder.walk(1), None) is None)
        for name, data in files.items():
            (backup / name).write(data, durable=True)
        say(f"The tokenizer that was there is kept as {backup}.")


def _irreplaceable(out: Location) -> ShardmillError:
    return ShardmillError(
        f"The shards in {out} were made with another tokenizer, which will not be replaced. "
        "Choose another output.path, or `run` with --overwrite."
    )


def keep(spec: Spec, out: Location, note: dict[str, Any], owner: str | None) -> None:
    """Saves a tokenizer, and backs up a different one that is there. `owner` is that of the folder's shards."""
    if owner and owner != spec.identity:
        raise _irreplaceable(out)
    folder, same = out / manifest.TOKENIZER, bool(owner)
    with suppress(ShardmillError):
        same = same or read_spec(folder).identity == spec.identity
    if not same:
        _back_up(out)
    save_spec(spec, folder)
    manifest.write_versioned(out / NOTE, {"files": file_entries(spec), "training": None, "report": None, **note})


def trained_tokenizer(
    context: Context, catalogs: Sequence[Catalog], blueprint: Blueprint, owner: str | None, mending: bool
) -> tuple[Spec, dict[str, Any]]:
    """Also returns the report of its sample. If `mending`, it is meant to come out as the `owner` of the shards."""
    training, saved = Training(context, catalogs, blueprint), saved_tokenizer(context.out)
    if saved and saved[1]["training"] == training.identity:
        say(
            f"The tokenizer in {context.out / manifest.TOKENIZER} was trained with these settings on this sample, and "
            "is reused."
        )
        return saved[0], saved[1]["report"]
    if owner and not mending:
        raise _irreplaceable(context.out)
    spec, report = despite_damage(training.run)
    if RANKS not in spec.files and blueprint.trainer == "bytes":
        complete(Encoder(spec))
    keep(spec, context.out, {"training": training.identity, "report": report}, owner)
    return spec, report
