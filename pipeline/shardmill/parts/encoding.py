"""Reads and encodes one unit. A work folder that the user named keeps the result, for any later job."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.chat.encoding import NOTHING_TO_TRAIN, TOO_LONG, ChatEncoder
from shardmill.curation.removals import recording
from shardmill.errors import DamagedFile, ShardmillError
from shardmill.hashing import fingerprint
from shardmill.parts.batches import DOCUMENT, Batch, address_of
from shardmill.sources.conversations import CONVERSATION, Conversations
from shardmill.sources.documents import BAD_ROW, read_documents, row_place, tally_of
from shardmill.sources.holdout import IS_HELD_OUT
from shardmill.sources.read_ahead import read_ahead
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import Documents
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.parcels import Parcel, put
from shardmill.texts import Texts, buffers, from_buffers, integers, nulls, sizes
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.harm import Notes

FORMAT_VERSION = 3
NO_TOKENS = "no_tokens"
LEFT_OUT = (NO_TOKENS, NOTHING_TO_TRAIN, TOO_LONG, BAD_ROW)  # the notes of documents that no part has
SPELT, PEEKED = "spelt", "peeked"  # notes on a few documents: whether one spells out a special token
PEEKED_DOCUMENTS, PEEKED_BYTES = 32, 2048
LARGE_UNIT_BYTES = 128 << 20
CHECKED_BATCHES = 16  # one in so many is encoded again by the tokenizer's library


class Marks(NamedTuple):
    """What documents are chosen by."""

    rows: NDArray[np.int64]
    numbers: NDArray[np.int64]  # among the unit's documents
    is_held_out: NDArray[np.bool_]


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

    @property
    def is_left_out(self) -> NDArray[np.bool_]:
        return np.any([self.notes[kind] for kind in LEFT_OUT if kind in self.notes], axis=0)

    def batch(self, dtype: np.dtype[Any]) -> Batch:
        table, (data, offsets) = np.zeros(len(self.tokens), DOCUMENT), buffers(self.tokens)
        table["tokens_at"], table["tokens"] = address_of(data) + offsets[:-1], np.diff(offsets) // dtype.itemsize
        table["address"], table["text_bytes"] = self.marks.rows, self.text_bytes
        if self.ids is not None:
            data, offsets = buffers(self.ids)
            table["id_at"], table["id_bytes"] = address_of(data) + offsets[:-1], np.diff(offsets) * ~nulls(self.ids)
        return Batch(table, dtype, [self.tokens, self.ids])

    def to_table(self) -> Any:
        numbers = {"text_bytes": self.text_bytes, **self.marks._asdict(), **self.notes}
        texts = {"tokens": self.tokens} | ({} if self.ids is None else {"ids": self.ids})
        return pa.table(texts | {name: integers(values) for name, values in numbers.items()})

    @classmethod
    def from_table(cls, table: Any) -> "Encoded":
        columns = {name: table[name].combine_chunks() for name in table.schema.names}
        tokens, ids = columns.pop("tokens"), columns.pop("ids", None)
        notes = {name: values.to_numpy() for name, values in columns.items()}
        marks = Marks(notes.pop("rows"), notes.pop("numbers"), notes.pop("is_held_out") > 0)
        return cls(tokens, notes.pop("text_bytes"), marks, ids, notes)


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
        return fingerprint(FORMAT_VERSION, tokenizer, unit.shape_key)

    def encode(self, batch: Documents, unit: Unit, check: bool) -> Encoded:
        chat, notes = self.chat, Notes()
        try:
            if CONVERSATION in batch.columns:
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
            raise ShardmillError(f"{row_place(unit, int(batch.rows[error.number]))}: {error}") from error
        as_bytes = from_buffers(tokens, np.append(0, ends) * tokens.itemsize, pa.large_binary())
        return Encoded(as_bytes, sizes(batch.texts), marks_of(batch), batch.ids, notes)

    def _peek(self, texts: Texts) -> Notes:
        spelt = np.zeros(len(texts), bool)
        for at, text in enumerate(texts[:PEEKED_DOCUMENTS]):
            opening = text.as_buffer()[: min(PEEKED_BYTES, len(text.as_buffer()))].to_pybytes()
            spelt[at] = bool(self.chat.controls.spelling.search(opening.decode(errors="ignore")))
        return {SPELT: spelt, PEEKED: np.arange(len(texts)) < PEEKED_DOCUMENTS}

    def _fresh(self, unit: Unit, tally: Tally, choose: Choose | None, turns: Turns) -> Iterator[Encoded]:
        with recording(self.folder, unit) as on_removed:
            batches, count = read_documents(unit, tally, on_removed), 0
            with closing(read_ahead(batches) if unit.size > LARGE_UNIT_BYTES else batches) as batches:
                for batch in batches:
                    marks, count = marks_of(batch, count), count + len(batch.rows)
                    tally.held_out += int(marks.is_held_out.sum())
                    if len(places := np.flatnonzero(choose(marks)) if choose else np.arange(len(batch.rows))):
                        encoded = self.encode(batch.take(places), unit, check=turns.is_due())
                        yield encoded._replace(
                            marks=Marks(marks.rows[places], marks.numbers[places], marks.is_held_out[places])
                        )

    def _find_kept(self, unit: Unit, location: Location, link: Location) -> tuple[Location, dict[str, Any]] | None:
        """The link names the last file with this name and size that was encoded. Its content may be the same."""
        with suppress(DamagedFile):
            return location, read_footer(location, check_all=True)
        with suppress(DamagedFile):
            footer = read_footer(other := self.folder / read_footer(link)["name"], check_all=True)
            if footer["tally"]["digest"] == (now := tally_of(unit)).digest:
                return other, footer | {"tally": now.to_json() | {"held_out": footer["tally"]["held_out"]}}
        return None

    def batches(self, unit: Unit, tally: Tally, choose: Choose, turns: Turns) -> Generator[Encoded, None, None]:
        """They hold at least the chosen documents."""
        if not self.is_kept:
            yield from self._fresh(unit, tally, choose, turns)
            return
        location = self.folder / f"{fingerprint(shape := self.shape_key(unit), unit.files_key)}.unit"
        link = self.folder / f"{fingerprint(shape, unit.file.location.name)}.link"
        if found := self._find_kept(unit, location, link):
            tally.restore(found[1]["tally"])
            yield from (Encoded.from_table(Parcel(found[0], *bounds).read()) for bounds in found[1]["parcels"])
            return
        writer: CheckedWriter
        with create_checked(location) as writer:
            parcels = []
            for encoded in self._fresh(unit, tally, None, turns):
                parcels.append(put(writer, encoded.to_table()))
                yield encoded
            writer.footer = {"parcels": parcels, "tally": tally.to_json()}
        with create_checked(link) as writer:
            writer.footer = {"name": location.name}
