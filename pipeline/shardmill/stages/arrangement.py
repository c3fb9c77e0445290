"""Where a shard's documents go: one after another, or packed into rows. It keeps about 24 bytes for each."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.hashing import permutation
from shardmill.output.index import PACKED_SCHEMA, SCHEMA
from shardmill.output.manifest import Amount
from shardmill.stages.fragments import Describe, Fragments
from shardmill.stages.layout import RunPlan, ShardPlan
from shardmill.stages.packing import Numbers, pack
from shardmill.texts import integers, starts_of
from shardmill.tokenizer.controls import UNTRAINED

CHUNK_TOKENS = 1 << 18  # widened, hashed and written while it is in the CPU's cache
INDEX_ROWS = 1 << 17
Places = NDArray[np.uint32]


class Arrangement(ABC):
    """The shard is `tokens[starts[i]:stops[i]]` for each i of `order`, where `tokens` are those that `read` gives."""

    starts: Places
    stops: Places
    order: Places
    placed: Places  # where each of `order` starts in the shard, and the shard's end
    bounds: Places  # the same for the documents, or their stretches, each with any padding after it
    amounts: dict[str, Amount]
    carried = 0  # 1 if the first document began in an earlier shard
    ends_with_cut = False

    def __init__(self, plan: ShardPlan, fragments: Fragments) -> None:
        self.plan, self.fragments = plan, fragments

    @abstractmethod
    def read(self) -> NDArray[Any]:
        """It serves all the shards of the run."""

    @abstractmethod
    def index_tables(self, describe: Describe, start: int) -> Iterator[Any]:
        """The index's rows, from the document at place `start` in the shard."""

    def split_off_mask(self, tokens: NDArray[Any]) -> NDArray[np.uint8]:
        """Leaves plain ids in what `read` gave, and says for each whether it is trained on."""
        if tokens.itemsize < 4:
            return np.ones(len(tokens), np.uint8)
        trained = tokens < UNTRAINED
        tokens &= UNTRAINED - 1
        return trained.view(np.uint8)

    def chunks(self, values: NDArray[Any], dtype: Any, size: int = CHUNK_TOKENS) -> Iterator[NDArray[Any]]:
        """The tokens or their masks, as they stand in the shard. Each chunk is good until the next."""
        from shardmill.tokenizer.kernels.gather import gather_tokens

        chunk, firsts = np.empty(size, dtype), np.arange(0, self.plan.tokens, size, dtype=np.uint32)
        for first, place in zip(
            firsts.tolist(), (np.searchsorted(self.placed, firsts, "right") - 1).tolist(), strict=True
        ):
            out = chunk[: self.plan.tokens - first]
            gather_tokens(values, self.starts, self.stops, self.order[place:], first - int(self.placed[place]), out)
            yield out

    def _place(self) -> None:
        self.placed = np.zeros(len(self.order) + 1, np.uint32)
        np.cumsum((self.stops - self.starts)[self.order], out=self.placed[1:])

    def _amounts(self, sources: NDArray[Any], *counts: NDArray[Any]) -> dict[str, Amount]:
        """From the tokens, documents and bytes of some stretches."""
        found = {at: Amount(*(int(one[sources == at].sum()) for one in counts)) for at in np.unique(sources).tolist()}
        return {self.fragments.source_names[at]: amount for at, amount in found.items() if amount.tokens}

    def _table(self, schema: Any, described: list[Any], *numbers: NDArray[Any]) -> Any:
        columns = [*described, *map(integers, (np.full(len(numbers[0]), self.plan.number), *numbers))]
        return pa.Table.from_arrays(
            [one.cast(field.type) for one, field in zip(columns, schema, strict=True)], schema=schema
        )


class Stream(Arrangement):
    def __init__(self, plan: ShardPlan, fragments: Fragments, seed: int | None) -> None:
        super().__init__(plan, fragments)
        (lengths, text_sizes), firsts = self.fragments.read_tables(), self.fragments.firsts
        starts = starts_of(lengths) - self.plan.skip
        self._fragment_starts = starts[firsts]
        clipped = np.clip(starts, 0, self.plan.tokens).astype(np.uint32)
        self.starts, self.stops = clipped[:-1], clipped[1:]
        first, stop = int(np.searchsorted(starts, 0, "right")) - 1, int(np.searchsorted(starts, self.plan.tokens))
        self.carried = int(starts[first] < 0)
        self._overhang = int(starts[stop]) - self.plan.tokens  # the last one's tokens past this shard
        self.ends_with_cut = self.plan.remaining == self.plan.tokens and self._overhang > 0
        text_sizes[: first + self.carried] = text_sizes[stop:] = 0
        self.amounts = self._amounts(
            self.fragments.sources,
            np.diff(clipped[firsts]),
            np.diff(np.clip(firsts, first + self.carried, stop)),
            np.add.reduceat(text_sizes, firsts[:-1], dtype=np.int64),
        )
        del starts, lengths, text_sizes
        self.order = np.arange(first, stop, dtype=np.uint32)
        whole = self.order[self.carried : max(self.carried, len(self.order) - (self._overhang > 0))]
        if seed is not None:
            whole[:] = whole[permutation(len(whole), "documents", seed, plan.number)]
        self._place()
        self.bounds = self.placed

    def read(self) -> NDArray[Any]:
        return self.fragments.tokens(self._fragment_starts, self.plan.tokens)

    def index_tables(self, describe: Describe, start: int) -> Iterator[Any]:
        for first in range(start, len(self.order), INDEX_ROWS):
            bounds = self.placed[first : first + INDEX_ROWS + 1]
            lengths = np.diff(bounds).astype(np.int64)
            if first + INDEX_ROWS >= len(self.order):
                lengths[-1] += min(self._overhang, self.plan.remaining - self.plan.tokens)
            yield self._table(SCHEMA, describe(self.order[first : first + INDEX_ROWS]), bounds[:-1], lengths)


class _Packed(NamedTuple):
    """A run's groups."""

    length: int  # of a row
    document_starts: Numbers
    text_sizes: NDArray[np.uint32]
    pieces: Numbers  # a column for each: its document, where it starts in that, its size and its row


def _pack_groups(plan: RunPlan, length: int, fragments: Fragments, seed: int | None) -> _Packed:
    lengths, text_sizes = fragments.read_tables()
    found, first, first_row = [], 0, 0
    for first_slice, documents in plan.groups:
        own = lengths[first : first + documents].astype(np.int64)
        one = pack(own, length, None if seed is None else (seed, first_slice))
        found.append(np.stack([one.documents + first, one.starts, one.sizes, one.rows + first_row]))
        first, first_row = first + documents, first_row + one.row_count
    return _Packed(length, starts_of(lengths), text_sizes, np.concatenate(found, axis=1))


class Rows(Arrangement):
    """What `read` gives ends with a row of padding."""

    def __init__(self, plan: ShardPlan, fragments: Fragments, seed: int | None, packed: _Packed, pad: int) -> None:
        super().__init__(plan, fragments)
        self._length, self._pad, document_starts = packed.length, pad, packed.document_starts
        self._fragment_starts = document_starts[self.fragments.firsts]
        self._documents, self._offsets, sizes, rows = self._own(packed.pieces, seed)
        begins, owners = self._offsets == 0, np.searchsorted(self.fragments.firsts, self._documents, "right") - 1
        self.amounts = self._amounts(
            self.fragments.sources[owners], sizes, begins, packed.text_sizes[self._documents] * begins
        )
        gaps = self._length - np.bincount(rows, sizes).astype(np.int64)
        padded = np.flatnonzero(gaps)
        starts = np.append(document_starts[self._documents] + self._offsets, np.full(len(padded), document_starts[-1]))
        self.starts, self.stops = starts.astype(np.uint32), (starts + np.append(sizes, gaps[padded])).astype(np.uint32)
        self.order = np.argsort(np.append(rows, padded), kind="stable").astype(np.uint32)
        self._place()
        self.bounds = self.placed[np.append(self.order < len(sizes), True)]

    def _own(self, pieces: Numbers, seed: int | None) -> list[Numbers]:
        """Those in this shard, in their order."""
        rows, count = pieces[-1] - self.plan.skip // self._length, self.plan.tokens // self._length
        places = np.flatnonzero((rows >= 0) & (rows < count))
        rows = (
            rows[places] if seed is None else permutation(count, "shard's rows", seed, self.plan.number)[rows[places]]
        )
        order = np.argsort(rows, kind="stable")
        return [*pieces[:-1, places[order]], rows[order]]

    def read(self) -> NDArray[Any]:
        tokens = self.fragments.tokens(self._fragment_starts, int(self._fragment_starts[-1]), self._length)
        tokens[-self._length :] = self._pad
        return tokens

    def split_off_mask(self, tokens: NDArray[Any]) -> NDArray[np.uint8]:
        trained = super().split_off_mask(tokens)
        trained[-self._length :] = 0
        return trained

    def index_tables(self, describe: Describe, start: int) -> Iterator[Any]:
        sizes = self.stops - self.starts
        for first in range(start, len(self._documents), INDEX_ROWS):
            own = slice(first, min(first + INDEX_ROWS, len(self._documents)))
            yield self._table(
                PACKED_SCHEMA, describe(self._documents[own]), self.bounds[own], sizes[own], self._offsets[own]
            )


def arrange(plan: RunPlan, fragments: Fragments, seed: int | None, pad: int) -> list[Arrangement]:
    if plan.pack is None:
        return [Stream(shard, fragments, seed) for shard in plan.shards]
    packed = _pack_groups(plan, plan.pack, fragments, seed)
    return [Rows(shard, fragments, seed, packed, pad) for shard in plan.shards]
