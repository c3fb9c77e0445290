"""Lists a shard's documents: in its index, and summed up for the manifest. It holds one row group at a time."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.output.curated import table_of
from shardmill.output.index import COPY, GROUP, PACKED_SCHEMA, SCHEMA, index_chunks
from shardmill.output.manifest import Amount, InputFiles
from shardmill.shards.arrangement import Arrangement
from shardmill.shards.gaps import without_names
from shardmill.shards.labels import label_columns
from shardmill.sources.units import ROW_BITS
from shardmill.texts import Texts, from_bytes, integers, starts_of, take

INDEX_ROWS = 1 << 17


@dataclass(frozen=True)
class IndexedSources:
    """What the index says of them."""

    names: Sequence[str]
    paths: Texts  # of all their files
    first_paths: NDArray[np.int64]
    labels: Sequence[Sequence[str]]  # the names of those after the id
    has_copies: bool

    @classmethod
    def of(
        cls, inputs: Mapping[str, InputFiles], labels: Sequence[Sequence[str]] = (), has_copies: bool = False
    ) -> Self:
        paths = from_bytes([file.path.encode(errors="replace") for one in inputs.values() for file in one.files])
        return cls(list(inputs), paths, starts_of([len(one.files) for one in inputs.values()]), labels, has_copies)

    def origins_of(self, pieces: Arrangement) -> dict[str, Any]:
        owners, addresses = pieces.documents.table["owner"], pieces.documents.table["address"]
        return {
            "source": take(from_bytes([name.encode() for name in self.names]), owners),
            "file": take(self.paths, self.first_paths[owners] + (addresses >> ROW_BITS)),
            "row": integers(addresses % (1 << ROW_BITS)),
        }

    def labels_of(self, pieces: Arrangement) -> dict[str, Any]:
        stops = pieces.skips + pieces.lengths()
        labels = label_columns(pieces.documents, self.labels, pieces.skips, stops, self.paths, self.first_paths)
        return labels | ({COPY: integers(pieces.documents.table["copy"])} if self.has_copies else {})


class Listing:
    def __init__(self, shard: Arrangement, sources: IndexedSources, is_packed: bool, gaps: Any) -> None:
        """`gaps` are those of all shards, if this one has any."""
        self._shard, self._sources, self._gaps = shard, sources, gaps
        self._schema = PACKED_SCHEMA if is_packed else SCHEMA
        self._carried = int(not is_packed and shard.skips[0] > 0)  # an earlier shard's index has that piece
        self._sums = np.zeros((len(sources.names), 3), np.int64)  # of tokens, documents and bytes
        self._group_tokens = Counter[tuple[int, str]]()

    def _row_groups(self) -> Iterator[Arrangement]:
        count = len(self._shard.sizes)
        edges = [0, *range(self._carried + INDEX_ROWS, count, INDEX_ROWS), count]
        return itertools.starmap(self._shard.part, itertools.pairwise(edges))

    def _table(self, pieces: Arrangement) -> Any:
        origins, labels = self._sources.origins_of(pieces), pieces.labels or self._sources.labels_of(pieces)
        if self._gaps is not None:
            labels = without_names(labels, origins["source"], origins["file"], origins["row"], self._gaps)
        places = {
            "shard": integers(np.full(len(pieces.sizes), pieces.number)),
            "offset": integers(pieces.places),
            "length": integers(pieces.lengths()),
            "start": integers(pieces.skips),
        }
        others = [pa.field(name, values.type) for name, values in labels.items() if name != "id"]
        schema = pa.schema([*self._schema, *others], self._schema.metadata)
        return table_of(schema, origins | places | labels, len(pieces.sizes))

    def tables(self) -> Iterator[Any]:
        """Of all pieces, with the index's columns."""
        return map(self._table, self._row_groups())

    def _counted_table(self, pieces: Arrangement) -> Any:
        table, documents, begins = self._table(pieces), pieces.documents.table, pieces.skips == 0
        for sums, values in zip(self._sums.T, (pieces.sizes, begins, documents["text_bytes"] * begins), strict=True):
            sums += np.bincount(documents["owner"], values, len(sums)).astype(np.int64)
        if GROUP in table.schema.names:
            columns = {"owner": integers(documents["owner"]), GROUP: table[GROUP], "size": integers(pieces.sizes)}
            groups = pa.table(columns).drop_null().group_by(["owner", GROUP], use_threads=False)
            for row in groups.aggregate([("size", "sum")]).to_pylist():
                self._group_tokens[row["owner"], row[GROUP]] += row["size_sum"]
        return table

    def index(self) -> Iterator[bytes]:
        tables = map(self._counted_table, self._row_groups())
        first = next(tables).slice(self._carried)
        return index_chunks(first.schema, filter(len, itertools.chain([first], tables)))

    def amounts(self) -> dict[str, Amount]:
        """By source, once the index is written."""
        amounts = [Amount(tokens, documents, size) for tokens, documents, size in self._sums.tolist()]
        for (owner, group), tokens in sorted(self._group_tokens.items()):
            amounts[owner].groups[group] = tokens
        return {name: amount for name, amount in zip(self._sources.names, amounts, strict=True) if amount.tokens}
