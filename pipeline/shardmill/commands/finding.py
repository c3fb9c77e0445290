"""Finds where some documents lie in the shards: by their ids, and then their exact copies under other ids."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from shardmill.commands.decoding import Decoding
from shardmill.commands.documents import Begun, Reader, Span, each_shard
from shardmill.engines.runner import Runner
from shardmill.loader.shards import Output
from shardmill.output.index import COPY, FILES, Row, origins_in, read_index
from shardmill.texts import as_numpy, take

WHITE_SPACE = b" \t\r\n"
MOST_UNKNOWN = 1 / 3  # of its tokens. With more, other texts in that script may decode alike
SPARE_TOKENS = np.arange(-1, 4)  # for separators, and a space that a tokenizer puts first


class Origin(NamedTuple):
    source: str
    file: str
    row: int

    @classmethod
    def of(cls, row: Row, prefix: str = "") -> "Origin":
        return cls(*(row[prefix + name] for name in cls._fields))


class Stretch(NamedTuple):
    """Some of an input row's tokens. It is empty where an index's row only names it."""

    origin: Origin
    id: str | None
    document: Row  # of the index
    start: int  # a position
    stop: int


def _stretches(document: Row, position: int, is_joined: bool) -> Iterator[Stretch]:
    first, stop, own = position - document.get("start", 0), position + document["length"], Origin.of(document)
    yield Stretch(own, document["id"], document, position, position if is_joined else stop)
    for one in document[FILES] if is_joined else ():
        low, high = max(position, first + one["start"]), min(stop, first + one["start"] + one["length"])
        yield Stretch(Origin.of(document | one), one["id"], document, low, max(low, high))


@dataclass(frozen=True)
class _ByName:
    output: Output
    ids: frozenset[str]
    origins: frozenset[Origin]

    def _are_wanted(self, ids: Any, *origins: Any) -> NDArray[np.bool_]:
        found = pc.is_in(pc.utf8_trim_whitespace(ids), pa.array(self.ids, pa.string()))
        if self.origins:
            wanted = origins_in(*map(pa.array, zip(*self.origins, strict=True)))
            found = pc.or_(found, pc.is_in(origins_in(*origins), wanted))
        return found.to_numpy(zero_copy_only=False)

    def __call__(self, shard: int) -> list[Stretch]:
        folder, manifest = self.output
        index = read_index(folder, shard).combine_chunks()
        ids, sources, *origins = (index[name].combine_chunks() for name in ("id", "source", "file", "row"))
        rows = np.flatnonzero(self._are_wanted(ids, sources, *origins))
        if FILES in index.schema.names:
            lists = index[FILES].combine_chunks()
            owners, (files, numbers, ids, *_) = pc.list_parent_indices(lists).to_numpy(), lists.flatten().flatten()
            rows = np.union1d(rows, owners[self._are_wanted(ids, take(sources, owners), files, numbers)])
        joined = {one["name"] for one in manifest.config["sources"] if one.get("join")}
        return [
            one
            for row in take(index, rows).to_pylist()
            for one in _stretches(row, manifest.position(shard, row["offset"]), row["source"] in joined)
            if (one.id or "").strip() in self.ids or one.origin in self.origins
        ]


def _in_order(found: Iterable[tuple[int, list[Stretch]]]) -> list[Stretch]:
    return [one for _, own in sorted(found, key=lambda pair: pair[0]) for one in own]


def by_name(output: Output, runner: Runner, ids: Collection[str], origins: Collection[Origin] = ()) -> list[Stretch]:
    return _in_order(each_shard(runner, output, _ByName(output, frozenset(ids), frozenset(origins)), "find"))


def tokens_by_origin(reader: Reader, stretches: Sequence[Stretch]) -> dict[Origin, NDArray[Any]]:
    """Of each one's longest copy, since the end of a phase may have cut one short."""
    copies, found = defaultdict[tuple[Origin, int], dict[int, Span]](dict), dict[Origin, NDArray[Any]]()
    for one in stretches:
        pieces, start = copies[one.origin, one.document.get(COPY) or 0], one.document.get("start", 0)
        pieces[start] = max(pieces.get(start, (0, 0)), (one.start, one.stop), key=lambda span: span[1] - span[0])
    for (origin, _), pieces in copies.items():
        spans = [span for _, span in sorted(pieces.items()) if span[0] < span[1]]
        if sum(stop - start for start, stop in spans) > len(found.get(origin, ())):
            found[origin] = reader.tokens(spans)
    return found


class Sought(NamedTuple):
    tokens: NDArray[Any]
    text: bytes  # as they are decoded
    ids: set[str]  # that its copies go for


def _digest(text: bytes, ignored: bytes) -> bytes:
    return xxh3_128_digest(text.translate(None, ignored))


@dataclass(frozen=True)
class _ByText:
    decoding: Decoding
    lengths: list[int]  # that a plain copy's first piece may have
    digests: frozenset[bytes]
    ignored: bytes

    def _rows(self, begun: Begun) -> Iterator[tuple[Origin, NDArray[Any]]]:
        """Each row of the input that may be a copy, with its tokens."""
        reader, sources = self.decoding.reader, self.decoding.reader.manifest.config["sources"]
        laid_out = pa.array([one["name"] for one in sources if one.get("join") or one.get("fim")], pa.string())
        may_be = np.isin(begun.lengths, self.lengths) | as_numpy(pc.is_in(begun.index["source"], laid_out))
        for row in np.flatnonzero(may_be).tolist():
            ids = reader.tokens(begun.spans(row))
            origin = Origin(*(begun.index[name][row].as_py() for name in Origin._fields))
            for file in (files := begun.files(row)):
                yield Origin(origin.source, file["file"], file["row"]), ids[file["start"] :][: file["length"]]
            if not files:
                yield origin, ids

    def __call__(self, shard: int) -> list[tuple[Origin, bytes]]:
        rows = self._rows(self.decoding.reader.begun(shard))
        digests = (
            (origin, _digest(self.decoding.text_of_row(ids, origin.source), self.ignored)) for origin, ids in rows
        )
        return [(origin, digest) for origin, digest in digests if digest in self.digests]


def exact_copies(decoding: Decoding, runner: Runner, sought: Iterable[Sought]) -> dict[Origin, set[str]]:
    """The rows that have one of the texts, each with that text's ids. Plain ones of other lengths are not read."""
    reader, names, lengths = decoding.reader, defaultdict[bytes, set[str]](set), set[int]()
    tokenizer = reader.stream.tokenizer
    ignored = b"" if decoding.text_of_row(tokenizer.encode("a")) == b"a" else WHITE_SPACE  # which it adds at a cut
    for tokens, text, ids in sought:
        if text.strip() and np.mean(tokens == tokenizer.roles.get("unk", -1)) <= MOST_UNKNOWN:
            names[_digest(text, ignored)] |= ids
            sizes = np.add.outer([len(tokens), len(tokenizer.encode(text.decode(errors="ignore")))], SPARE_TOKENS)
            lengths |= set(np.minimum(sizes, reader.manifest.pack or sizes).ravel().tolist())
    finder = _ByText(decoding, sorted(lengths), frozenset(names), ignored)
    found = each_shard(runner, Output(reader.folder, reader.manifest), finder, "copies") if names else ()
    return {origin: names[digest] for _, own in found for origin, digest in own}
