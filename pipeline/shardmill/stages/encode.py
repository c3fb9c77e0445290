"""Encodes units into parts. A part is named by all that decides its content, so none is ever made twice."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from shardmill.engines import Load
from shardmill.errors import DamagedFile
from shardmill.hashing import fingerprint
from shardmill.progress import Meter
from shardmill.sources.documents import Documents, read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.stages import parts
from shardmill.stages.catalog import is_guess
from shardmill.stages.context import LARGE_WAVE, Context
from shardmill.stages.parts import Part, PartWriter, open_part
from shardmill.storage import Location
from shardmill.storage.checked import create_checked
from shardmill.texts import buffers, spans
from shardmill.tokenizer.encoder import Encoder

PART_NAME = re.compile(r"([0-9a-f]{32})(?:-(\d+))?\.part")
NO_TOKENS = "no_tokens"
STEPS_PER_LIMIT = 16


@dataclass(frozen=True, slots=True)
class EncodeTask:
    unit: Unit
    tokens: int | None = None  # stop at the first document's end after this many
    stored: str | None = None  # a part that should already hold them

    def __str__(self) -> str:
        return str(self.unit)


def _in_steps(batches: Iterator[Documents], most: int) -> Iterator[Documents]:
    for texts, rows, ids in batches:
        for first, last in spans(buffers(texts)[1], most):
            yield Documents(texts[first:last], rows[first:last], None if ids is None else ids[first:last])


@dataclass(frozen=True)
class Encode:
    encoder: Encoder
    begin: int
    end: int
    folder: Location
    settings: str

    def name(self, unit: Unit) -> str:
        return fingerprint(self.settings, unit.identity())

    def __call__(self, task: EncodeTask) -> Part:
        if task.stored:
            with suppress(DamagedFile):
                return open_part(self.folder / task.stored).first_tokens(task.tokens)
            (self.folder / task.stored).delete()
        return self._encode(task)

    def _encode(self, task: EncodeTask) -> Part:
        location = self.folder / f"{self.name(task.unit)}{f'-{task.tokens}' if task.tokens else ''}.part"
        tally, whole = Tally(), True
        with create_checked(location) as file, closing(read_documents(task.unit, tally)) as batches:
            writer = PartWriter(file, self.encoder.dtype)
            steps = _in_steps(batches, task.tokens * 4 // STEPS_PER_LIMIT) if task.tokens else batches
            for number, (texts, rows, ids) in enumerate(steps):
                tokens, ends = self.encoder.encode(texts, self.begin, self.end, tally.mended, check=number % 16 == 0)
                if empty := writer.add(tokens, ends, texts, rows, ids):
                    tally.skipped[NO_TOKENS] += empty
                if task.tokens and writer.tokens >= task.tokens:
                    whole = False
                    break
            part = writer.finish(location, tally, whole and tally.documents != task.unit.max_documents)
        return part.first_tokens(task.tokens)


class Encoding:
    """The driver's side: knows which parts exist, and runs waves of tasks."""

    def __init__(self, context: Context, encoder: Encoder, begin: int, end: int, remote: bool) -> None:
        spec = encoder.spec
        settings = fingerprint(parts.FORMAT_VERSION, spec.identity, spec.versions, begin, end)
        self.context = context
        self.work = Encode(encoder, begin, end, context.work / "parts", settings)
        self.encoded = self.reused = 0
        self._remote = remote or context.work.remote
        self._stored: dict[str, tuple[float, str]] = {}
        for entry in self.work.folder.walk(1):
            self._note(entry.location.name)

    def _note(self, name: str, whole: bool = False) -> None:
        if found := PART_NAME.fullmatch(name):
            holds = int(found[2]) if found[2] and not whole else math.inf
            self._stored[found[1]] = max(self._stored.get(found[1], (0, "")), (holds, name))

    def _with_stored(self, task: EncodeTask) -> EncodeTask:
        holds, name = self._stored.get(self.work.name(task.unit), (0, ""))
        return replace(task, stored=name) if holds >= (task.tokens or math.inf) else task

    def run(self, tasks: list[EncodeTask], meter: Meter) -> list[Any]:
        tasks = [self._with_stored(task) for task in tasks]
        fresh = sum(task.stored is None for task in tasks)
        # A pool takes seconds to start, which a few units that top up an earlier wave do not repay.
        load = Load(remote=self._remote, pooled=fresh >= (LARGE_WAVE if self.encoded else 1))
        meter.total += sum(task.unit.size for task in tasks)

        def seen(task: EncodeTask, part: Part) -> None:
            self._note(part.location.name, part.whole)
            self.reused += part.reused
            self.encoded += not part.reused
            meter.note = f"{self.encoded:,} units encoded, {self.reused:,} reused"
            meter.advance(task.unit.size, *(() if part.reused else (part.tally.bytes, part.tokens)))

        return self.context.results(self.work, tasks, load, seen, is_guess)
