"""Finds text in the shards, however it was tokenized. A match lies within one document."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shardmill.commands.decoding import Decoding
from shardmill.commands.documents import Begun, Reader, each_shard
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError, first_line
from shardmill.loader.shards import Output
from shardmill.output.folder import TOKENIZER
from shardmill.output.index import Row
from shardmill.texts import as_numpy, buffers, from_bytes, take
from shardmill.tokenizer.decoder import Decoder
from shardmill.tokenizer.loading import read_spec
from shardmill.tokenizer.spec import Spec, is_byte_level

CONTEXT_BYTES, MOST_SHOWN_BYTES = 80, 400
OPENS, CLOSES = 0xFE, 0xFF  # put around each match. No UTF-8 has them


class Found(NamedTuple):
    """In one shard."""

    counts: Counter[Any]
    documents: int
    matches: list[Row]


@dataclass(frozen=True)
class Searcher:
    decoding: Decoding

    @property
    def reader(self) -> Reader:
        return self.decoding.reader

    def place(self, position: int) -> Row:
        manifest = self.reader.manifest
        shard = manifest.shards[(place := manifest.locate(position)).shard]
        where = {"position": manifest.position_in_split(place), "split": shard.split, "phase": shard.phase}
        return where | place._asdict() | self.reader.origin(position, self.reader.stream.document_at(position))


@dataclass(frozen=True)
class _PatternSearcher(Searcher):
    pattern: str
    limit: int

    def _matches(self, begun: Begun, row: int, text: bytes, edges: NDArray[np.int64]) -> Iterator[Row]:
        positions = self.decoding.positions(begun, row, edges[:, 0])
        for (start, stop), position in zip(edges.tolist(), positions, strict=True):
            parts = text[max(0, start - CONTEXT_BYTES) : start], text[start:stop], text[stop : stop + CONTEXT_BYTES]
            passage = [one[:MOST_SHOWN_BYTES].decode(errors="ignore") for one in parts]
            yield self.place(position) | dict(zip(("before", "match", "after"), passage, strict=True))

    def __call__(self, shard: int) -> Found:
        begun, counts, documents, matches = self.reader.begun(shard), Counter[str](), 0, list[Row]()
        for first, texts in self.decoding.texts(begun):
            hit = np.flatnonzero(as_numpy(pc.match_substring_regex(texts, self.pattern)))
            around = bytes([OPENS]) + rb"\0" + bytes([CLOSES])
            data, offsets = buffers(pc.replace_substring_regex(take(texts, hit), self.pattern, around))
            marks = np.flatnonzero(data[: offsets[-1]] >= OPENS)
            bounds = np.searchsorted(marks, offsets)
            sources = take(begun.index["source"], first + hit).to_pylist()
            for source, count in zip(sources, (np.diff(bounds) // 2).tolist(), strict=True):
                counts[source] += count
            documents += len(hit)
            for at, row in enumerate(hit[: self.limit - len(matches)].tolist()):
                own = marks[bounds[at] : bounds[at + 1]] - offsets[at]
                edges = (own - np.arange(len(own))).reshape(-1, 2)[: self.limit - len(matches)]
                matches += self._matches(begun, first + row, texts[row].as_buffer().to_pybytes(), edges)
        return Found(counts, documents, matches)


def _pattern(text: str, is_regex: bool, spec: Spec, decoder: Decoder) -> str:
    """A tokenizer that changes text, as by lower case, has changed what is sought too."""
    if not is_regex and (not is_byte_level(spec.document) or spec.document.get("normalizer")):
        (ids,) = spec.library_ids([spec.steps.apply(text, Counter())])
        spelt = decoder(np.array(ids, np.uint32))[0].as_buffer().to_pybytes().decode(errors="ignore")
        text = spelt if text[:1].isspace() else spelt.lstrip(" ")
    pattern = text if is_regex else re.sub(r"[\x00-/:-@\[-`{-\x7f]", lambda found: rf"\x{ord(found[0]):02x}", text)
    try:
        matches_nothing = pc.match_substring_regex(from_bytes([b""]), pattern)[0].as_py()
    except (pa.ArrowInvalid, UnicodeError) as error:
        raise ShardmillError(f"{first_line(error)}. Write it in RE2's syntax, which has no look-around.") from None
    if matches_nothing:
        raise ShardmillError("That would match an empty text, and so everywhere. Give at least one character.")
    return pattern


def search(output: Output, runner: Runner, text: str, is_regex: bool, limit: int) -> dict[str, Any]:
    decoding = Decoding(Reader(output), spec := read_spec(output.folder / TOKENIZER))
    searcher = _PatternSearcher(decoding, _pattern(text, is_regex, spec, decoding.decoder), limit)
    sources, phases, documents, matches = Counter[str](), Counter[str](), 0, list[Row]()
    for number, found in each_shard(runner, output, searcher, "search"):
        shard = output.manifest.shards[number]
        sources, documents = sources + found.counts, documents + found.documents
        phases += Counter({"val" if shard.split == "val" else shard.phase or "train": found.counts.total()})
        matches = sorted(matches + found.matches, key=lambda one: (one["shard"], one["offset"]))[:limit]
    counts = {"sources": dict(sorted(sources.items())), "phases": dict(sorted(phases.items()))}
    return {"count": sources.total(), "documents": documents, **counts, "matches": matches}
