"""The workers' side of encoding. Of the documents that a task wants, only those in no stored part are encoded."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.chat.encoding import NOTHING_TO_TRAIN, TOO_LONG, ChatEncoder
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.hashing import fingerprint
from shardmill.mixture.grid import EVERYTHING, Grid
from shardmill.records import to_json
from shardmill.sources.conversations import CONVERSATION, Conversations
from shardmill.sources.documents import BAD_ROW, read_documents, row_place, tally_of
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import Documents
from shardmill.stages import parts
from shardmill.stages.parts import ROW, TOKEN_END, Choice, EncodedDocuments, Keying, Part, PartWriter, open_part
from shardmill.stages.read_ahead import read_ahead
from shardmill.stages.removals import recording
from shardmill.stages.runner import MAX_ROUNDS
from shardmill.storage import Location
from shardmill.storage.checked import create_checked
from shardmill.storage.store import get_or_make
from shardmill.texts import Texts, from_buffers, sizes
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.harm import Notes
from shardmill.tokenizer.plan import narrowest

NO_TOKENS = "no_tokens"
LEFT_OUT = (NO_TOKENS, NOTHING_TO_TRAIN, TOO_LONG, BAD_ROW)  # the notes of documents that a part does not have
PEEKED_DOCUMENTS, PEEKED_BYTES = 32, 2048
BINS = 256
LARGE_UNIT_BYTES = 128 << 20
CHECKED_BATCHES = 16  # one in so many is encoded again by the tokenizer's library


@dataclass(frozen=True, slots=True)
class PartTask:
    unit: Unit
    wanted: Grid = EVERYTHING
    # For a layout of release 1: the first documents that hold this many tokens, lone separators included.
    opening: int | None = None
    stored: tuple[str, ...] = ()  # the names of this unit's parts
    orphans: tuple[str, ...] = ()  # those of parts that may be this unit's, from before its file was moved or touched
    uncached: bool = False  # its part goes past the system's cache

    @property
    def keying(self) -> Keying:
        return Keying(self.unit.seed, self.unit.row_range.first)

    @property
    def choice(self) -> Choice:
        return Choice() if self.wanted == EVERYTHING else Choice(self.wanted, self.keying)

    def run(self, cover: "Cover") -> Any:
        raise NotImplementedError

    def __str__(self) -> str:
        return str(self.unit)


@dataclass(frozen=True, slots=True)
class EncodeTask(PartTask):
    def run(self, cover: "Cover") -> Part:
        """One part of just the wanted documents."""
        return cover.gathered()


class Survey(NamedTuple):
    tally: Tally
    documents: NDArray[np.int64]  # in each of BINS equal ranges of keys
    tokens: NDArray[np.int64]
    part: Part | None  # if there is one of just the wanted documents


@dataclass(frozen=True, slots=True)
class SurveyTask(PartTask):
    lowest_key: int = 0
    keys_per_bin: int = 1

    def run(self, cover: "Cover") -> Survey:
        documents, tokens = np.zeros((2, BINS), np.int64)
        for rows, lengths in cover.lengths():
            bins = (self.keying.keys(rows) - self.lowest_key) // self.keys_per_bin
            documents += np.bincount(bins, minlength=BINS)
            tokens += np.bincount(bins, lengths, BINS).astype(np.int64)
        return Survey(cover.pieces[0].part.tally, documents, tokens, cover.exact)


@dataclass(frozen=True, slots=True)
class LengthsTask(PartTask):
    def run(self, cover: "Cover") -> NDArray[np.int64]:
        """A row of (key, tokens) for each wanted document."""
        found = [np.stack([self.keying.keys(rows), lengths], axis=1) for rows, lengths in cover.lengths()]
        return np.concatenate([np.zeros((0, 2), np.int64), *found])


class Done(NamedTuple):
    result: Any
    unit_key: tuple[str, str]  # the first two words of its parts' names
    names: list[str]  # of the parts that the task used or made
    encoded: Part | None


class PartMaker:
    """A part's name is three keys: of the tokenizer and the unit's shape, of its files, and of the chosen documents."""

    def __init__(self, chat: ChatEncoder, folder: Location) -> None:
        self.chat, self.encoder, self.separators, self.folder = chat, chat.controls.encoder, chat.separators, folder
        spec = self.encoder.spec
        wide = ["wide"] * (self.encoder.dtype != narrowest(spec.size))
        self.key = fingerprint(parts.FORMAT_VERSION, spec.identity, spec.versions, self.separators, *wide)

    def unit_key(self, task: PartTask) -> tuple[str, str]:
        is_chat = isinstance(task.unit.view.composer, Conversations) or task.unit.reading.parse_special_tokens
        chat = [self.chat.key] if is_chat else []
        return fingerprint(self.key, task.unit.shape_key, task.opening, *chat), task.unit.files_key

    def location(self, task: PartTask, choice: Choice) -> Location:
        return self.folder / f"{'-'.join(self.unit_key(task))}-{choice_key(choice)}.part"

    def __call__(self, task: PartTask) -> Done:
        for _ in range(MAX_ROUNDS - 1):
            try:
                return self._run(task)
            except DamagedFile as damage:
                (self.folder / damage.url.rpartition("/")[2]).delete()
        return self._run(task)

    def _run(self, task: PartTask) -> Done:
        cover = Cover(self, task)
        result = task.run(cover)
        return Done(result, self.unit_key(task), [part.location.name for part in cover.used], cover.encoded)

    @contextmanager
    def _documents(self, unit: Unit, tally: Tally) -> Iterator[Iterator[Documents]]:
        with recording(self.folder, unit) as on_removed:
            batches = read_documents(unit, tally, on_removed)
            with closing(read_ahead(batches) if unit.size > LARGE_UNIT_BYTES else batches) as batches:
                yield batches

    def encode(self, task: PartTask, choice: Choice) -> Part:
        location, tally = self.location(task, choice), Tally()
        with create_checked(location, task.uncached) as file, self._documents(task.unit, tally) as batches:
            writer = PartWriter(file, self.encoder.dtype)
            chosen = (batch.take(np.flatnonzero(choice.holds(batch.rows))) for batch in batches)
            for number, batch in enumerate(batch for batch in chosen if len(batch.rows)):
                try:
                    self._add(batch, writer, task, check=number % CHECKED_BATCHES == 0)
                except TextRefused as error:
                    raise ShardmillError(f"{row_place(task.unit, int(batch.rows[error.number]))}: {error}") from error
                if number == 0 and not (task.unit.reading.parse_special_tokens or CONVERSATION in batch.columns):
                    writer.spelt_share = self._spelt_share(batch.texts[:PEEKED_DOCUMENTS])
                if task.opening and writer.tokens >= task.opening:
                    break
            return writer.finish(location, tally, choice)

    def _spelt_share(self, texts: Texts) -> float:
        openings = [text.as_buffer()[: min(PEEKED_BYTES, len(text.as_buffer()))].to_pybytes() for text in texts]
        return float(
            np.mean([bool(self.chat.controls.spelling.search(one.decode(errors="ignore"))) for one in openings])
        )

    def _add(self, batch: Documents, writer: PartWriter, task: PartTask, check: bool) -> None:
        notes: Notes = {}
        if CONVERSATION in batch.columns:
            skips_bad = task.unit.reading.on_bad_rows == "skip"
            ids, ends = self.chat.encode(batch.columns[CONVERSATION], batch.texts, notes, skips_bad, check)
        elif task.unit.reading.parse_special_tokens:
            ids, ends = self.chat.encode_rendered(batch, task.unit.view, notes, check)
            notes[NO_TOKENS] = np.diff(ends, prepend=0) == 0
        else:
            ids, ends = self.encoder.encode(batch.texts, self.separators, notes, check)
            notes[NO_TOKENS] = np.diff(ends, prepend=0) <= len(self.separators.ids)
        lengths = np.diff(ends, prepend=0)
        if task.opening:
            kept = (lengths > 0) & (writer.tokens + ends - lengths < task.opening)
        else:
            kept = ~np.any([notes[kind] for kind in LEFT_OUT if kind in notes], axis=0)
            for kind, counts in notes.items():
                writer.note(kind, batch.rows, counts)
        tokens = from_buffers(ids, np.append(0, ends) * ids.itemsize, pa.large_binary())
        writer.add(EncodedDocuments(tokens, sizes(batch.texts), batch.rows, batch.ids).where(kept))


def choice_key(choice: Choice) -> str:
    return "0" if choice.keying is None else fingerprint(to_json(choice))


class Piece(NamedTuple):
    part: Part
    choice: Choice  # what it gives


class Cover:
    """Parts that together give each of a task's documents once. Making one encodes those that no stored part has."""

    def __init__(self, maker: PartMaker, task: PartTask) -> None:
        self.maker, self.task = maker, task
        self.pieces: list[Piece] = []
        self.encoded: Part | None = None
        stored = self._opened(task.stored) or self._with_same_content(self._opened(task.orphans))
        keying = task.choice.keying or next((part.choice.keying for part in stored if part.choice.keying), None)
        missing = task.wanted
        for part in sorted(stored, key=lambda part: (part.choice != task.choice, -part.documents)):
            gives = missing * part.choice.grid
            if part.choice.keying in (None, keying) and (gives or not (missing or self.pieces)):
                self.pieces.append(Piece(part, Choice(gives, keying)))
                missing = missing.without(gives)
        if missing or not self.pieces:
            self.encoded = maker.encode(task, Choice() if missing == EVERYTHING else Choice(missing, keying))
            self.pieces.append(Piece(self.encoded, self.encoded.choice))
        self.used = [piece.part for piece in self.pieces]

    def _opened(self, names: Sequence[str]) -> list[Part]:
        opened = []
        for name in names:
            with suppress(DamagedFile):
                opened.append(open_part(self.maker.folder / name))
        return opened

    def _with_same_content(self, orphans: list[Part]) -> list[Part]:
        if not orphans or self.task.opening:
            return []
        tally = tally_of(self.task.unit)
        return [part for part in orphans if part.tally == tally]

    @property
    def exact(self) -> Part | None:
        return next((part for part in self.used if part.choice == self.task.choice), None)

    def lengths(self) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int64]]]:
        """The documents' rows and their numbers of tokens, in batches."""
        for part, choice in self.pieces:
            for _, table in part.table_in_steps():
                chosen = choice.holds(table[1:, ROW])
                yield table[1:, ROW][chosen], np.diff(table[:, TOKEN_END])[chosen]

    def gathered(self) -> Part:
        if part := self.exact:
            return part if part is self.encoded else open_part(part.location, check_all=True)
        location = self.maker.location(self.task, self.task.choice)
        self.used.append(get_or_make(location, lambda place: open_part(place, check_all=True), self._gather).value)
        return self.used[-1]

    def _gather(self, location: Location) -> Part:
        with create_checked(location) as file:
            writer = PartWriter(file, self.maker.encoder.dtype)
            writer.spelt_share = self.pieces[0].part.spelt_share
            for batch in _in_row_order([part.batches(choice) for part, choice in self.pieces]):
                writer.add(batch)
            for part, choice in self.pieces:
                for kind in part.noted:
                    rows, counts = part.notes(kind).T
                    writer.note(kind, rows, counts * choice.holds(rows))
            return writer.finish(location, self.pieces[0].part.tally, self.task.choice)


def _in_row_order(streams: list[Iterator[EncodedDocuments]]) -> Iterator[EncodedDocuments]:
    """Merges streams that are each in row order."""
    heads = {stream: batch for stream in streams if (batch := next(stream, None))}
    while heads:
        last_row, ready = min(batch.rows[-1] for batch in heads.values()), []
        for stream, batch in list(heads.items()):
            ready.append(batch.where(batch.rows <= last_row))
            rest = batch.where(batch.rows > last_row) if batch.rows[-1] > last_row else next(stream, None)
            if rest is None:
                del heads[stream]
            else:
                heads[stream] = rest
        tokens, text_sizes, rows, ids = zip(*ready, strict=True)
        joined = EncodedDocuments(
            pa.concat_arrays(tokens), np.concatenate(text_sizes), np.concatenate(rows), pa.concat_arrays(ids)
        )
        yield ready[0] if len(ready) == 1 else joined.take(np.argsort(joined.rows))
