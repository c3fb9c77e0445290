"""Copies each split's shards into one file, for a trainer that reads no more."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardmill.engines import Load
from shardmill.output.files import HASHED_BYTES, File
from shardmill.output.manifest import Shard
from shardmill.stages.runner import Runner
from shardmill.storage import Location


class JoinTask(NamedTuple):
    out: Location
    path: str
    files: list[File]

    def __str__(self) -> str:
        return self.path


def _join(task: JoinTask) -> File:
    chunks = (
        (task.out / file.path).read(start, start + HASHED_BYTES)
        for file in task.files
        for start in range(0, file.size, HASHED_BYTES)
    )
    return File.write(task.out, task.path, chunks)


def join_shards(runner: Runner, out: Location, paths: Mapping[str, str], shards: Sequence[Shard]) -> list[File]:
    """`paths` are by split. The shards have no headers."""
    tasks = [
        JoinTask(out, path, [shard.tokens_file for shard in shards if shard.split == split])
        for split, path in paths.items()
    ]
    return runner.results(_join, tasks, Load(remote=out.remote))
