"""Packs a section's documents into rows, a group of slices at a time.

The layout keeps only how many rows each group fills. A shard packs its groups again, which needs only their lengths.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.errors import raise_if_error
from shardmill.hashing import permutation
from shardmill.stages.layout import FIRST_ROW, Section, fragments_of
from shardmill.stages.parts import TOKEN_END, Part
from shardmill.stages.provision import Parts
from shardmill.texts import starts_of

GROUP_ROWS = 1024
LEAST_GROUP_TOKENS, MOST_GROUP_TOKENS = 1 << 21, 1 << 25
Numbers = NDArray[np.int64]


class Pieces(NamedTuple):
    """A group's documents, of which those longer than a row are divided, in their order."""

    documents: Numbers
    starts: Numbers  # in their documents
    sizes: Numbers
    rows: Numbers
    row_count: int


def pack(lengths: Numbers, length: int, seed: tuple[int | str, ...] | None = None) -> Pieces:
    """The longest go first. Rows are then put in a seeded order, or else in that of their first documents."""
    from shardmill.tokenizer.kernels.pack import best_fit

    counts = -(-lengths // length)
    documents = np.repeat(np.arange(len(lengths)), counts)
    starts = (np.arange(len(documents)) - starts_of(counts)[documents]) * length
    sizes = np.minimum(length, lengths[documents] - starts)
    order, (below, found, rows) = np.argsort(-sizes, kind="stable"), np.empty((3, len(sizes)), np.int64)
    count = best_fit(sizes[order], np.full(length + 1, -1), np.zeros(length // 64 + 1, np.uint64), below, found)
    rows[order] = found
    places = (
        permutation(count, "rows", *seed) if seed else np.argsort(np.argsort(np.unique(rows, return_index=True)[1]))
    )
    return Pieces(documents, starts, sizes, places[rows], count)


class _Group(NamedTuple):
    fragments: list[tuple[Part, int, int]]
    length: int

    def lengths(self) -> Numbers:
        by_part: dict[str, list[int]] = {}
        for place, (part, _, _) in enumerate(self.fragments):
            by_part.setdefault(part.location.url, []).append(place)
        tables: dict[int, Numbers] = {}
        for places in by_part.values():
            part = self.fragments[places[0]][0]
            tables |= zip(places, part.tables(self.fragments[place][1:] for place in places), strict=True)
        return np.concatenate([np.diff(tables[place][:, TOKEN_END]) for place in range(len(tables))])

    def rows(self) -> int:
        return pack(self.lengths(), self.length).row_count

    def __str__(self) -> str:
        return f"packing {self.fragments[0][0].location}"


def _group_edges(section: Section, length: int) -> Numbers:
    size, starts = min(MOST_GROUP_TOKENS, max(LEAST_GROUP_TOKENS, GROUP_ROWS * length)), section.slice_starts
    cuts = np.linspace(0, starts[-1], max(1, round(int(starts[-1]) / size)) + 1)
    return np.unique(np.searchsorted(starts, cuts.round().astype(np.int64)))


def _groups(section: Section, parts: Parts, edges: Numbers) -> Iterator[tuple[_Group, Numbers]]:
    use_starts = parts.layout.use_starts()
    for first, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        found = fragments_of(section.slices[first:stop], use_starts)
        yield (
            _Group([(parts.known[use], at, count) for use, at, count in found.tolist()], parts.layout.pack or 0),
            found,
        )


def _packed(section: Section, parts: Parts) -> Section:
    """Its `tokens` include the padding."""
    layout, runner = parts.layout, parts.encode.runner
    assert layout.pack is not None
    edges = _group_edges(section, layout.pack)
    tasks, rows = (group for group, _ in _groups(section, parts, edges)), np.zeros(len(edges) - 1, np.int64)
    for number, outcome in runner.outcomes(
        _Group.rows, tasks, len(rows), Load(parts.encode.maker.folder.remote, light=True)
    ):
        rows[number] = raise_if_error(outcome)
    return replace(section, groups=np.stack([edges, starts_of(rows)], axis=1), tokens=int(rows.sum()) * layout.pack)


def pack_section(section: Section, parts: Parts) -> list[Section]:
    """The documents for validation are packed apart, so that no piece of one is trained on."""
    if not (room := section.validation_shards * parts.layout.shard_tokens):
        return [_packed(section, parts)]
    tokens, starts = room, section.slice_starts
    while True:
        count = max(1, int(np.searchsorted(starts, tokens, "right")) - 1)
        head = _packed(replace(section, slices=section.slices[:count]), parts)
        if head.tokens <= room or count == 1:
            break
        tokens = int(starts[count]) * room // head.tokens
    head.validation_shards = parts.layout.shards_in(head)
    rest = replace(section, slices=section.slices[count:], validation_shards=0, targets=[])
    return [head, _packed(rest, parts)] if len(rest.slices) else [head]


def count_dropped_rows(section: Section, parts: Parts, seed: int | None) -> None:
    """Counts, in the accounts, the documents that begin in the rows after the section's last shard."""
    layout, groups = parts.layout, section.groups
    assert groups is not None and layout.pack is not None
    kept = section.tokens // layout.pack
    groups = groups[np.searchsorted(groups[:, FIRST_ROW], kept, "right") - 1 :]
    for (group, found), (first_slice, first_row) in zip(
        _groups(section, parts, groups[:, 0]), groups.tolist(), strict=False
    ):
        pieces = pack(group.lengths(), layout.pack, None if seed is None else (seed, first_slice))
        uses = np.repeat(found[:, 0], found[:, 2])[
            pieces.documents[(pieces.starts == 0) & (pieces.rows >= kept - first_row)]
        ]
        for use, count in zip(*np.unique(uses, return_counts=True), strict=True):
            layout.accounts[layout.uses[use].source].dropped_last += int(count)
