"""The driver's side of encoding: knows which parts are stored, and runs waves of tasks."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from shardmill.engines import Load
from shardmill.mixture.sharding import check_shard_count
from shardmill.progress import Meter
from shardmill.stages.catalog import Catalog
from shardmill.stages.part_maker import Done, EncodeTask, LengthsTask, PartMaker, PartTask, choice_key
from shardmill.stages.parts import Choice
from shardmill.stages.runner import LARGE_WAVE, Runner, RunWave

PART_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{32})-[0-9a-f]+\.part")
CACHED_TEXT_BYTES = 2 << 30  # less has small shards, which read their parts in stretches too short for a disk
MOST_ORPHANS = 8  # files whose parts are tried for one unit


class EncodeStage:
    def __init__(self, runner: Runner, maker: PartMaker, catalogs: Sequence[Catalog]) -> None:
        self.runner, self.maker, self._catalogs = runner, maker, catalogs
        self.remote = maker.folder.remote or any(catalog.remote for catalog in catalogs)
        self._stored: dict[str, dict[str, set[str]]] = defaultdict(dict)  # names, by their first and second keys
        self._left_by_earlier_runs: set[str] = set()  # second keys
        self._pool_has_run = False
        for entry in maker.folder.walk(1):
            if found := PART_NAME.fullmatch(entry.location.name):
                self._stored[found[1]].setdefault(found[2], set()).add(found[0])
                self._left_by_earlier_runs.add(found[2])

    @cached_property
    def _orphaned(self) -> set[str]:
        """The keys of files that had parts made, and that are not among this job's as they are now."""
        if not self._left_by_earlier_runs:
            return set()
        wholes = (whole for one in self._catalogs for catalog in (one, one.with_groups()) for whole in catalog.wholes)
        return self._left_by_earlier_runs - {whole.files_key for whole in wholes}

    def _with_stored(self, task: PartTask) -> PartTask:
        if not self._stored:
            return task
        shape, files = self.maker.unit_key(task)
        by_files = self._stored.get(shape, {})
        if files in by_files:
            return replace(task, stored=tuple(sorted(by_files[files])))
        namesakes_first = sorted(self._orphaned & by_files.keys(), key=lambda key: (key[:8] != files[:8], key))
        return replace(task, orphans=tuple(name for key in namesakes_first[:MOST_ORPHANS] for name in by_files[key]))

    @contextmanager
    def waves(self, shard_tokens: int = 0) -> Iterator[RunWave]:
        """Shows the progress of the waves that are run inside.

        Give `shard_tokens` if all that is encoded will be written, so that too many shards are refused early.
        """
        tokens = 0
        encoded: set[tuple[Any, ...]] = set()
        seen: set[tuple[Any, ...]] = set()

        def run_wave(tasks: list[PartTask]) -> list[Any]:
            is_large = sum(task.unit.size for task in tasks) > CACHED_TEXT_BYTES
            tasks = [self._with_stored(replace(task, uncached=is_large)) for task in tasks]
            # A pool takes seconds to start, which a few units that top up an earlier wave do not repay.
            pooled = sum(map(_may_encode, tasks)) >= (LARGE_WAVE if self._pool_has_run else 1)
            self._pool_has_run |= pooled
            meter.total += sum(task.unit.size for task in tasks)

            def on_result(number: int, done: Done) -> Any:
                nonlocal tokens
                if shard_tokens and tasks[number].unit.max_documents is None:
                    check_shard_count(tokens := tokens + done.result.tokens, shard_tokens)
                shape, files = done.unit_key
                self._stored[shape].setdefault(files, set()).update(done.names)
                unit = tasks[number].unit
                seen.add(name := (files, unit.place))
                encoded.update([name] if done.encoded else [])
                meter.note = f"{len(encoded):,} units encoded, {len(seen) - len(encoded):,} reused"
                _advance(meter, unit.size, done)
                return done.result

            light = all(isinstance(task, LengthsTask) for task in tasks)
            return self.runner.wave(self.maker, tasks, Load(self.remote, light, pooled, waits_for_disk=True), on_result)

        with self.runner.meter("encode") as meter:
            yield run_wave


def _advance(meter: Meter, size: int, done: Done) -> None:
    if part := done.encoded:
        meter.advance(size, part.tally.bytes * part.documents // max(1, part.tally.documents), part.tokens)
    else:
        meter.advance(size)


def _may_encode(task: PartTask) -> bool:
    if not task.stored:
        return True
    if isinstance(task, LengthsTask) or (isinstance(task, EncodeTask) and task.choice.keying):
        return False  # these follow a survey
    endings = tuple(f"-{choice_key(choice)}.part" for choice in (Choice(), task.choice))
    return not any(name.endswith(endings) for name in task.stored)
