"""Tells whether a job's input is still the same. Where a path or a time differs and the size does not, the content
decides: the units that the job read are read again, and their digests compared."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardmill.engines import Load
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError
from shardmill.job.record import Record
from shardmill.output.manifest import InputFile
from shardmill.sources.documents import tally_of
from shardmill.sources.inputs import Input, entry_of
from shardmill.sources.reads import Read
from shardmill.sources.units import BATCH_BYTES
from shardmill.storage import Entry
from shardmill.storage.local import modified


def listing_changes(record: Record, inputs: Sequence[Input]) -> Iterator[str]:
    """The changes that show without reading anything. Files are paired by their places in their source."""
    for one in inputs:
        if one.name not in record.inputs:
            continue
        old, new = record.last_seen(one.name).files, one.current.files
        before, after = ({file.path: file.size for file in files} for files in (old, new))
        if before.keys() == after.keys() and list(before) != list(after):
            yield f"the files of source {one.name} are in another order"
        elif [file.size for file in old] != [file.size for file in new]:
            for path in before | after:
                if before.get(path) != after.get(path):
                    how = "is new" if path not in before else "has changed" if path in after else "is gone"
                    yield f"the input file {path} {how}"


def step_changes(steps: Mapping[str, str | None], inputs: Sequence[Input]) -> Iterator[str]:
    for one in inputs:
        if steps.get(one.name, one.steps_key) != one.steps_key:
            yield f"a function, model, list or evaluation set that source {one.name} is filtered with has changed"


class Suspect(NamedTuple):
    """A file that has the size that it had, and another path or time."""

    source: int
    number: int


def suspects(record: Record, inputs: Sequence[Input]) -> set[Suspect]:
    return {
        Suspect(source, number)
        for source, one in enumerate(inputs)
        for number, (old, new) in enumerate(zip(record.last_seen(one.name).files, one.current.files, strict=False))
        if old != new
    }


def _gives_the_same(read: Read) -> bool:
    return tally_of(read.unit).digest == read.digest


def content_changes(runner: Runner, doubted: set[Suspect], reads: Sequence[Read]) -> Iterator[str]:
    """A file of which nothing was read has no say in the output."""

    def files_of(read: Read) -> list[Suspect]:
        return [Suspect(read.source, read.unit.file_number + at) for at in range(len(read.unit.files))]

    tasks = list(dict.fromkeys(read for read in reads if doubted.intersection(files_of(read))))
    if not tasks:
        return
    load = Load(remote=any(read.unit.file.location.remote for read in tasks), light=len(tasks) < 64)
    with runner.meter("compare", len(tasks)) as meter:
        meter.note = f"{len(doubted):,} input file(s) with another path or time were read again"
        changed = []
        for number, outcome in runner.outcomes(_gives_the_same, tasks, len(tasks), load):
            meter.advance(1)
            if outcome is not True:
                changed.append((number, outcome))
    for number, outcome in sorted(changed, key=lambda pair: pair[0]):
        unit = tasks[number].unit
        what = f"the input file {unit.file.location}" if len(unit.files) == 1 else f"one of {unit}"
        yield f"{what} has changed" + (
            f", or cannot be read ({outcome})" if isinstance(outcome, ShardmillError) else ""
        )


def _same_bytes(pair: tuple[Entry, Entry]) -> bool:
    old = pair[0].location.stat()
    if old is None or (old.size, modified(old.version)) != (pair[0].size, modified(pair[0].version)):
        return False
    if (pair := (old, pair[1]))[0] == pair[1]:
        return True
    for start in itertools.count(0, BATCH_BYTES):
        ours, theirs = (file.location.read(start, start + BATCH_BYTES, file.version) for file in pair)
        if ours != theirs or not ours:
            break
    return ours == theirs


def copy_changes(runner: Runner, doubted: set[Suspect], record: Record, inputs: Sequence[Input]) -> Iterator[str]:
    """Where there are no digests, a copy is compared with its original, if that is still there."""
    originals: list[InputFile] = [record.last_seen(inputs[at].name).files[number] for at, number in sorted(doubted)]
    pairs = [
        (entry_of(inputs[source].source, original), inputs[source].files[number])
        for (source, number), original in zip(sorted(doubted), originals, strict=True)
    ]
    same = runner.results(_same_bytes, pairs, Load(remote=any(new.location.remote for _, new in pairs), light=True))
    for (_, new), is_same in zip(pairs, same, strict=True):
        if not is_same:
            yield f"the input file {new.location} has changed, or was touched, and the output has no digest to tell by"
