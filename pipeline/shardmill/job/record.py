"""The record of which job owns an output folder, and the care of the files there."""

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from shardmill import manifest
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.shards import index
from shardmill.shards.formats import FORMATS
from shardmill.sources.inputs import Input
from shardmill.stages.context import DEFAULT_WORK
from shardmill.storage import Location

NAME = "_job.json"
LAYOUT = "_layout"
DIFFERENCES_SHOWN = 6
# These cannot change a byte of the output, or are compared by what they lead to.
UNCOMPARED = re.compile(
    r"execution\..*|output\.path|(.*\.)?storage(\..*)?|tokenizer\.load|sources\..*\.(path|max_bad_share)"
)


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    def leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict):
            for name, item in value.items():
                yield from leaves(item, f"{key}.{name}" if key else name)
        elif not UNCOMPARED.fullmatch(key):
            yield key, value

    sources = {source["name"]: source for source in config["sources"]}
    return {"sources": list(sources), **dict(leaves(config | {"sources": sources}, ""))}


def _input_differences(name: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    before, after = ({file["path"]: file for file in side["files"]} for side in (old, new))
    for path in before | after:
        if before.get(path) != after.get(path):
            yield f"the input file {path} " + (
                "is new" if path not in before else "has changed" if path in after else "is gone"
            )
    if before == after and old["files"] != new["files"]:
        yield f"the files of source {name} are in another order"


@dataclass
class Record:
    config: dict[str, Any]
    inputs: dict[str, Any]
    tokenizer: str | None = None  # its identity, once there is one
    binding: bool = True  # False after a run that stopped on an error before any shard: its input may be mended freely
    run: str = ""  # tells this output's receipts from others' in a shared work folder

    @classmethod
    def of(cls, config: Config, inputs: Sequence[Input]) -> "Record":
        return cls(config.model_dump(mode="json"), {one.name: one.record() for one in inputs}, run=uuid.uuid4().hex)

    @classmethod
    def read(cls, out: Location) -> "Record | None":
        if (stored := manifest.read_versioned(out / NAME)) and stored.keys() >= cls.__annotations__.keys():
            return cls(**{key: stored[key] for key in cls.__annotations__})
        if finished := manifest.find_manifest(out):
            return cls(finished["config"], finished["inputs"], finished["tokenizer"]["identity"], run=uuid.uuid4().hex)
        return None

    def write(self, out: Location) -> None:
        manifest.write_versioned(out / NAME, vars(self))

    @property
    def identity(self) -> str:
        return fingerprint(_flat(self.config), self.inputs, self.tokenizer)

    def commit_for(self, source: Any) -> str | None:
        """The Hub commit that this job began with, if the source still names the same data."""
        for old in self.config["sources"]:
            if (old["name"], old["hub"], old["revision"]) == (source.name, source.hub, source.revision):
                return self.inputs[source.name]["commit"]
        return None

    def differences(self, config: Config, new: "Record") -> list[str]:
        before, after = _flat(self.config), _flat(new.config)
        # A key that this record's release did not have counts only if it has been set.
        keys = before | _flat(config.model_dump(mode="json", exclude_defaults=True))
        found = [
            f"{key} was {before.get(key)!r} and is now {after.get(key)!r}"
            for key in keys
            if before.get(key) != after.get(key)
        ]
        for name in self.inputs.keys() & new.inputs.keys():
            found += _input_differences(name, self.inputs[name], new.inputs[name])
        if self.tokenizer and new.tokenizer and self.tokenizer != new.tokenizer:
            found.append("the tokenizer is a different one")
        return found

    def owns(self, path: str) -> bool:
        """Whether a path below the output folder is one of this job's shards or index files."""
        suffixes = "|".join(map(re.escape, FORMATS[self.config["output"]["format"]].suffixes))
        shard = rf"{re.escape(self.config['name'])}_(train|val)_\d{{6}}({suffixes})"
        return re.fullmatch(rf"{shard}|{index.FOLDER}/\d{{6}}\.parquet", path) is not None

    def files(self, out: Location) -> list[Location]:
        entries = [*out.walk(1), *(out / index.FOLDER).walk(1)]
        return [entry.location for entry in entries if self.owns(out.relative(entry.location))]

    def tidy(self, out: Location) -> None:
        out.tidy(lambda path: self.owns(path) or path.startswith(f"{DEFAULT_WORK}/"))
        for folder in () if out.remote else (index.FOLDER, manifest.TOKENIZER):
            (out / folder).tidy(self.owns)


def refusal(out: Location, differences: Sequence[str]) -> ShardmillError:
    more = len(differences) - DIFFERENCES_SHOWN
    listed = "; ".join(differences[:DIFFERENCES_SHOWN]) + (f"; and {more:,} more" if more > 0 else "")
    return ShardmillError(
        f"{out} holds a different job: {listed}. Nothing was changed. Choose another output.path, "
        "or pass --overwrite to replace it."
    )


def delete_all(files: Iterable[Location]) -> None:
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda file: file.delete(), files))


def take_over(out: Location, old: Record | None, new: Record) -> None:
    """Clears what describes or holds the old job's shards, and only that, and records the new job."""
    strangers = [file for file in new.files(out) if old is None or not old.owns(out.relative(file))]
    if old is None and (out / manifest.NAME).stat():
        strangers.append(out / manifest.NAME)
    if strangers:
        raise ShardmillError(
            f"{strangers[0]} is in the way, and no record says that shardmill wrote it. Move it, or choose another "
            "output.path."
        )
    if old is not None:
        old.write(out)  # so that a crash while deleting still leaves a record of whose files these are
        for name in (manifest.NAME, manifest.DAMAGED, LAYOUT):
            (out / name).delete()
        delete_all(old.files(out))
        if (report := out / manifest.REPORT).stat() and b"shardmill report</title>" in report.read(0, 4096):
            report.delete()
    new.write(out)
