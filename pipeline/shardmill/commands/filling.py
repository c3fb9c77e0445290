"""Decides what stands where a document was taken down. No other token moves."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.commands.documents import PLACE, Reader
from shardmill.commands.finding import Origin, Stretch
from shardmill.errors import ShardmillError
from shardmill.hashing import random_keys
from shardmill.output.formats import FORMATS
from shardmill.output.index import FILES, GROUP, TAKEN_DOWN, Row, column_or, read_index
from shardmill.tokenizer.controls import UNTRAINED

NEAR_SHARDS = 64  # that are searched for other sources' documents, if its own has none


class Filler:
    """Fills a gap with text of the same source and split, which the output so has twice; or else masks it."""

    def __init__(self, reader: Reader, gone: Collection[Origin]) -> None:
        self._reader, self._manifest, self._gone, self._used = reader, reader.manifest, gone, set[Origin]()
        self._index = functools.lru_cache(8)(functools.partial(read_index, reader.folder))

    def _inside(self, start: int, stop: int) -> tuple[int, int]:
        """Without the separators."""
        marks, stream = self._manifest.tokenizer, self._reader.stream
        start += int(start < stop and stream[start] == marks.begin_token)
        return start, stop - int(start < stop and stream[stop - 1] == marks.end_token)

    def _is_allowed(self, row: Row) -> bool:
        origins = [Origin.of(row), *(Origin.of(row | one) for one in row.get(FILES) or ())]
        return not any(one in self._gone for one in origins)

    def _candidates(self, shard: int, like: Row, size: int) -> Iterator[Row]:
        """The best first: of the group, long enough by themselves, and not yet used."""
        shards = self._manifest.shards
        near = sorted(self._manifest.shards_of(shards[shard].split), key=lambda at: (at == shard, abs(at - shard)))
        own = [at for at in near if like["source"] in shards[at].sources]
        for at, must_be_alike in [*((at, True) for at in own), *((at, False) for at in near[:NEAR_SHARDS])]:
            index = self._index(at)
            rows = np.flatnonzero(~column_or(index, TAKEN_DOWN, False).to_numpy(zero_copy_only=False))
            rows = rows[index["source"].to_numpy()[rows] == like["source"]] if must_be_alike else rows
            lacking = np.maximum(0, size + 2 - index["length"].to_numpy()[rows])
            is_apart = column_or(index, GROUP, "").to_numpy(zero_copy_only=False)[rows] != (like.get(GROUP) or "")
            order = np.lexsort((random_keys(rows, "filler", len(self._used)), lacking, is_apart))
            found = (index[row : row + 1].to_pylist()[0] for row in rows[order].tolist())
            yield from filter(self._is_allowed, found)

    def _text(self, shard: int, like: Row, size: int) -> Iterator[tuple[NDArray[np.uint32], Row]]:
        while size:
            before, stream = size, self._reader.stream
            for row in self._candidates(shard, like, size):
                position = self._manifest.position(row["shard"], row["offset"])
                start, stop = self._inside(position, position + row["length"])
                if Origin.of(row) not in self._used and (stop := min(stop, start + size)) > start:
                    self._used.add(Origin.of(row))
                    size -= stop - start
                    yield stream[start:stop] + np.uint32(UNTRAINED) * ~stream.loss_mask[start:stop], row
                if not size:
                    return
            if size == before and not self._used:
                raise ShardmillError(
                    f"The split {self._manifest.shards[shard].split} has no other document to fill the gap with. "
                    "Nothing was changed. Make the output again, with `exclude`."
                )
            self._used.clear()

    def _placed(self, origin: Origin, start: int, tokens: NDArray[Any], row: Row | None) -> Iterator[Row]:
        while len(tokens):
            shard, offset = self._manifest.locate(start)
            count = self._manifest.shards[shard].tokens - offset
            copied = {f"from_{name}": row and row[name] for name in PLACE}
            yield origin._asdict() | copied | {"shard": shard, "offset": offset, "tokens": tokens[:count]}
            start, tokens = start + count, tokens[count:]

    def fill(self, origin: Origin, start: int, stop: int, like: Row) -> Iterator[Row]:
        shard = self._manifest.locate(start).shard
        for tokens, row in self._text(shard, like, stop - start):
            yield from self._placed(origin, start, tokens, row)
            start += len(tokens)

    def gaps(self, stretch: Stretch) -> Iterator[Row]:
        """Rows for the table of gaps."""
        manifest, (origin, _, document, start, stop) = self._manifest, stretch
        yield origin._asdict() | {"shard": document["shard"], "offset": document["offset"], "tokens": []}
        trains_all = manifest.config["output"].get("train_on_prompts") or not FORMATS[manifest.format].reads_masks
        if start < stop and manifest.shards[document["shard"]].mask and not trains_all:
            pad = self._reader.stream.pad_id if manifest.tokenizer.pad_token is None else manifest.tokenizer.pad_token
            yield from self._placed(origin, start, np.full(stop - start, pad | UNTRAINED, np.uint32), None)
        elif start < stop:
            yield from self.fill(origin, *self._inside(start, stop), document)
