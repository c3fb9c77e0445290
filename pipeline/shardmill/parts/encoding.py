"""Reads and encodes one unit. A work folder that the user named keeps the result, for any later job."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.chat.encoding import NOTHING_TO_TRAIN, TOO_LONG, ChatEncoder
from shardmill.curation.removals import recording
from shardmill.curation.tags import BARRED, LABEL_END, NO_TAGS, Tagger, Tags
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.hashing import fingerprint
from shardmill.parts.batches import DOCUMENT, Batch, address_of
from shardmill.parts.layouts import encode_layout, lay_out
from shardmill.sources.conversations import CONVERSATION, Conversations
from shardmill.sources.documents import BAD_ROW, naming_rows, read_documents, row_place, tally_of
from shardmill.sources.holdout import IS_HELD_OUT
from shardmill.sources.layout import LAYOUT
from shardmill.sources.read_ahead import read_ahead
from shardmill.sources.units import Tally, Unit
from shardmill.sources.values import as_text
from shardmill.sources.view import NO_COPIES, TAKEN_DOWN, Documents
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.parcels import Parcel, put
from shardmill.texts import Texts, buffers, from_buffers, integers, joined_with, nulls, sizes, take
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.harm import Notes

FORMAT_VERSION = 4
NO_TOKENS = "no_tokens"
LEFT_OUT = (NO_TOKENS, NOTHING_TO_TRAIN, TOO_LONG, BAD_ROW)  # the notes of documents that no part has
SPELT, PEEKED = "spelt", "peeked"  # notes on a few documents: whether one spells out a special token
PEEKED_DOCUMENTS, PEEKED_BYTES = 32, 2048
LARGE_UNIT_BYTES = 128 << 20
EVERY_COPY = -1
CHECKED_BATCHES = 16  # one in so many is encoded again by the tokenizer's library


class Marks(NamedTuple):
    """What documents are chosen by."""

    rows: NDArray[np.int64]
    numbers: NDArray[np.int64]  # among the unit's documents
    is_held_out: NDArray[np.bool_]

    def take(self, places: NDArray[np.int64]) -> "Marks":
        return Marks(self.rows[places], self.numbers[places], self.is_held_out[places])


Choose = Callable[[Marks], NDArray[np.bool_]]


@dataclass
class Turns:
    """Counts the batches that a task encodes."""

    count: int = 0

    def is_due(self) -> bool:
        self.count += 1
        return self.count % CHECKED_BATCHES == 1


class Encoded(NamedTuple):
    """Some of a unit's documents, in row order."""

    tokens: Texts  # as bytes
    text_bytes: NDArray[np.int64]
    marks: Marks
    ids: Texts | None
    notes: Notes
    tags: Tags
    copy: NDArray[np.int64]  # which of its copies each is, or EVERY_COPY
    files: Texts | None = None  # of joined documents, as JSON

    @property
    def labels(self) -> Texts | None:
        """The id, and after it whatever else the index is to have."""
        if not (others := [one for one in (self.tags.groups, self.tags.kept, self.files) if one is not None]):
            return self.ids
        return joined_with(LABEL_END, [b"" if self.ids is None else as_text(self.ids), *others], len(self.tokens))

    @property
    def is_left_out(self) -> NDArray[np.bool_]:
        return np.any([self.notes[kind] for kind in LEFT_OUT if kind in self.notes], axis=0)

    def batch(self, dtype: np.dtype[Any]) -> Batch:
        table, (data, offsets) = np.zeros(len(self.tokens), DOCUMENT), buffers(self.tokens)
        table["tokens_at"], table["tokens"] = address_of(data) + offsets[:-1], np.diff(offsets) // dtype.itemsize
        table["address"], table["text_bytes"] = self.marks.rows, self.text_bytes
        if (labels := self.labels) is not None:
            data, offsets = buffers(labels)
            table["id_at"], table["id_bytes"] = address_of(data) + offsets[:-1], np.diff(offsets) * ~nulls(labels)
        return Batch(table, dtype, [self.tokens, labels])

    def to_table(self) -> Any:
        numbers = {"text_bytes": self.text_bytes, "copy": self.copy, "copies": self.tags.copies}
        numbers |= {**self.marks._asdict(), **self.notes}
        texts = {"tokens": self.tokens, "ids": self.ids, "files": self.files}
        texts |= {"groups": self.tags.groups, "kept": self.tags.kept}
        texts = {name: values for name, values in texts.items() if values is not None}
        return pa.table(texts | {name: integers(values) for name, values in numbers.items()})

    @classmethod
    def from_table(cls, table: Any) -> "Encoded":
        columns = {name: table[name].combine_chunks() for name in table.schema.names}
        tokens, ids, files, *tags = (columns.pop(name, None) for name in ("tokens", "ids", "files", "groups", "kept"))
        notes = {name: values.to_numpy() for name, values in columns.items()}
        marks = Marks(notes.pop("rows"), notes.pop("numbers"), notes.pop("is_held_out") > 0)
        size, copies, copy = (notes.pop(name) for name in ("text_bytes", "copies", "copy"))
        return cls(tokens, size, marks, ids, notes, Tags(copies, *tags), copy, files)


def each_copy(counts: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each copy: its document's place, and its own number."""
    places = np.repeat(np.arange(len(counts)), counts)
    return places, np.arange(len(places)) - (np.cumsum(counts) - counts)[places]


def _tagged(unit: Unit, batch: Documents, marks: Marks, tagger: Tagger, tally: Tally) -> Tags:
    """What is held out has one copy, so that mixtures can share their validation data."""
    with naming_rows(unit):
        tags = tagger(batch)
    is_held_out = marks.is_held_out & (tags.copies != BARRED)
    copies = np.where(is_held_out, 1, tags.copies)
    tally.held_out += int(is_held_out.sum())
    tally.unwanted += Counter({NO_COPIES: int((copies == 0).sum()), TAKEN_DOWN: int((copies == BARRED).sum())})
    return tags._replace(copies=copies)


def tags_key(unit: Unit, tagger: Tagger) -> str | None:
    matches = unit.view.verdicts and unit.view.verdicts.counts_duplicates and unit.view.verdicts.matches_key
    return None if tagger == NO_TAGS else fingerprint(tagger.key, unit.files_key, matches)


def marks_of(batch: Documents, first: int = 0) -> Marks:
    count = len(batch.rows)
    return Marks(batch.rows, np.arange(first, first + count), batch.columns.get(IS_HELD_OUT, np.zeros(count, bool)))


@dataclass(frozen=True)
class UnitEncoder:
    chat: ChatEncoder
    folder: Location  # for what the steps remove
    is_kept: bool  # and for the units' tokens

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.chat.controls.encoder.dtype

    def shape_key(self, unit: Unit) -> str:
        spec = self.chat.controls.encoder.spec
        is_chat = isinstance(unit.view.composer, Conversations) or unit.reading.parse_special_tokens
        tokenizer = spec.identity, spec.versions, self.chat.separators, self.dtype.str, is_chat and self.chat.key
        return fingerprint(FORMAT_VERSION, tokenizer, unit.shape_key, unit.view.fim)

    def encode(self, batch: Documents, unit: Unit, check: bool, places: Any = None, copy: Any = None) -> Encoded:
        """Of the documents at some `places`, without their tags. With `fim`, those may repeat, for each `copy`."""
        places = np.arange(len(batch.rows)) if places is None else places
        copy = np.full(len(places), EVERY_COPY) if copy is None else copy
        chat, notes, files = self.chat, Notes(), None
        marks, ids = marks_of(batch).take(places), None if batch.ids is None else take(batch.ids, places)
        is_laid_out, text_bytes = unit.view.fim or LAYOUT in batch.columns, sizes(batch.texts)[places]
        batch = batch if is_laid_out else batch.take(places)
        try:
            if is_laid_out:
                layout = lay_out(batch, places, copy, unit.view.fim, chat.controls.spec)
                (tokens, ends), files = encode_layout(chat.controls.encoder, layout, chat.separators, check)
                notes |= chat.controls.encoder.harm.notes(layout.documents, tokens, ends, chat.separators.ids)
                notes[NO_TOKENS] = np.diff(ends, prepend=0) <= len(chat.separators.ids)
            elif CONVERSATION in batch.columns:
                skips_bad = unit.reading.on_bad_rows == "skip"
                tokens, ends = chat.encode(batch.columns[CONVERSATION], batch.texts, notes, skips_bad, check)
            elif unit.reading.parse_special_tokens:
                tokens, ends = chat.encode_rendered(batch, unit.view, notes, check)
                notes[NO_TOKENS] = np.diff(ends, prepend=0) == 0
            else:
                tokens, ends = chat.controls.encoder.encode(batch.texts, chat.separators, notes, check)
                notes[NO_TOKENS] = np.diff(ends, prepend=0) <= len(chat.separators.ids)
                notes |= self._peek(batch.texts) if check else {}
        except TextRefused as error:
            raise ShardmillError(f"{row_place(unit, int(marks.rows[error.number]))}: {error}") from error
        as_bytes = from_buffers(tokens, np.append(0, ends) * tokens.itemsize, pa.large_binary())
        return Encoded(as_bytes, text_bytes, marks, ids, notes, Tags(np.ones(len(places), np.int64)), copy, files)

    def _peek(self, texts: Texts) -> Notes:
        spelt = np.zeros(len(texts), bool)
        for at, text in enumerate(texts[:PEEKED_DOCUMENTS]):
            opening = text.as_buffer()[: min(PEEKED_BYTES, len(text.as_buffer()))].to_pybytes()
            spelt[at] = bool(self.chat.controls.spelling.search(opening.decode(errors="ignore")))
        return {SPELT: spelt, PEEKED: np.arange(len(texts)) < PEEKED_DOCUMENTS}

    def _read(self, unit: Unit, tally: Tally, tagger: Tagger) -> Generator[tuple[Documents, Marks, Tags], None, None]:
        with recording(self.folder, unit) as on_removed:
            batches, count = read_documents(unit, tally, on_removed), 0
            with closing(read_ahead(batches) if unit.size > LARGE_UNIT_BYTES else batches) as batches:
                for batch in batches:
                    marks, count = marks_of(batch, count), count + len(batch.rows)
                    yield batch, marks, _tagged(unit, batch, marks, tagger, tally)

    def _fresh(
        self, unit: Unit, tally: Tally, tagger: Tagger, choose: Choose | None, turns: Turns
    ) -> Iterator[Encoded]:
        """Without `choose`, it encodes those too that have no copy in this mixture."""
        with closing(self._read(unit, tally, tagger)) as batches:
            for batch, marks, tags in batches:
                counts = np.maximum(0, tags.copies) * choose(marks) if choose else tags.copies + (tags.copies == 0)
                places, copy = each_copy(np.maximum(0, counts)) if unit.view.fim else (np.flatnonzero(counts > 0), None)
                if len(places):
                    encoded = self.encode(batch, unit, turns.is_due(), places, copy)
                    yield encoded._replace(marks=marks.take(places), tags=tags.take(places))

    def _find_kept(self, unit: Unit, location: Location, link: Location) -> tuple[Location, dict[str, Any]] | None:
        """The link names the last file with this name and size that was encoded. Its content may be the same."""
        with suppress(DamagedFile):
            return location, read_footer(location, check_all=True)
        with suppress(DamagedFile):
            footer = read_footer(other := self.folder / read_footer(link)["name"], check_all=True)
            if footer["tally"]["digest"] == (now := tally_of(unit)).digest:
                return other, footer | {"tally": now.to_json() | {"held_out": footer["tally"]["held_out"]}}
        return None

    def _reused(self, unit: Unit, tally: Tally, tagger: Tagger, location: Location, footer: Any) -> Iterator[Encoded]:
        """A unit that was kept with other tags is read again, and not encoded."""
        stored = (Encoded.from_table(Parcel(location, *bounds).read()) for bounds in footer["parcels"])
        if footer["tags"] == tags_key(unit, tagger):
            tally.restore(footer["tally"])
            yield from stored
        elif found := [tags for _, _, tags in self._read(unit, tally, tagger)]:
            tags = Tags.of_all(found)
            yield from (one._replace(tags=tags.take(one.marks.numbers)) for one in stored)

    def batches(
        self, unit: Unit, tally: Tally, choose: Choose, turns: Turns, tagger: Tagger = NO_TAGS
    ) -> Generator[Encoded, None, None]:
        """They hold at least the chosen documents."""
        if not self.is_kept:
            yield from self._fresh(unit, tally, tagger, choose, turns)
            return
        shape = self.shape_key(unit), unit.view.fim and tags_key(unit, tagger), tagger.barred and tagger.barred.key
        location = self.folder / f"{fingerprint(shape, unit.files_key)}.unit"
        link = self.folder / f"{fingerprint(shape, unit.file.location.name)}.link"
        if found := self._find_kept(unit, location, link):
            yield from self._reused(unit, tally, tagger, *found)
            return
        writer: CheckedWriter
        with create_checked(location) as writer:
            parcels = []
            for encoded in self._fresh(unit, tally, tagger, None, turns):
                parcels.append(put(writer, encoded.to_table()))
                yield encoded
            writer.footer = {"parcels": parcels, "tally": tally.to_json(), "tags": tags_key(unit, tagger)}
        with create_checked(link) as writer:
            writer.footer = {"name": location.name}
