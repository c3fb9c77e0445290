"""Copies files into one: above all each split's shards, for a trainer that reads no more."""

from collections.abc import Sequence
from typing import NamedTuple

from shardmill.engines import Load
from shardmill.engines.runner import Runner
from shardmill.errors import DamagedFile
from shardmill.output.files import HASHED_BYTES, File
from shardmill.output.folder import Naming
from shardmill.output.journal import Journal
from shardmill.output.manifest import Shard
from shardmill.output.rows import saved_dataset_files
from shardmill.storage import Location


class JoinTask(NamedTuple):
    out: Location
    path: str
    folder: Location  # of the files
    files: list[File]

    def __str__(self) -> str:
        return self.path


def _join(task: JoinTask) -> File:
    chunks = (
        (task.folder / file.path).read(start, start + HASHED_BYTES)
        for file in task.files
        for start in range(0, file.size, HASHED_BYTES)
    )
    return File.write(task.out, task.path, chunks)


def join_files(runner: Runner, tasks: Sequence[JoinTask]) -> list[File]:
    return runner.results(_join, tasks, Load(remote=any(task.out.remote or task.folder.remote for task in tasks)))


def write_whole_files(
    runner: Runner, journal: Journal, naming: Naming, folder: Location, shards: Sequence[Shard]
) -> list[File]:
    """Those that are about all shards of a split, which lie in `folder`. Joined shards have no headers."""
    if naming.format == "llama-factory":
        journal.announce(files := saved_dataset_files(shards))
        return [File.write(journal.target, path, [data]) for path, data in files.items()]
    journal.announce(naming.joined.values())
    tasks = [
        JoinTask(journal.target, path, folder, [shard.tokens_file for shard in shards if shard.split == split])
        for split, path in naming.joined.items()
    ]
    return join_files(runner, tasks)


def copy_in(runner: Runner, tasks: Sequence[JoinTask], journal: Journal) -> list[File]:
    """Each task copies one work file into the output."""
    journal.announce([task.path for task in tasks])
    copies = join_files(runner, [task._replace(out=journal.target) for task in tasks])
    for task, copy in zip(tasks, copies, strict=True):
        if copy.sha256 != task.files[0].sha256:
            raise DamagedFile((task.folder / task.files[0].path).url)
    return copies
