"""Reads the documents that some rows of an index name, as they were before they were encoded."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.curation.joining import Joiner
from shardmill.errors import ShardmillError
from shardmill.mixture.slices import Numbers
from shardmill.sources.rereading import rows_of
from shardmill.sources.units import JOINED, ROW_BITS, Unit
from shardmill.sources.view import Documents
from shardmill.storage.parcels import by_destination


def input_changed(what: object) -> ShardmillError:
    return ShardmillError(
        f"{what} no longer gives the tokens that it gave, so the output cannot be mended. Restore the input and the "
        "packages that the job ran with, or restore the damaged files from a copy."
    )


class Found(NamedTuple):
    unit: Unit
    batch: Documents
    wanted: Numbers  # which of the rows that were asked for it has
    places: Numbers  # and where in the batch


def documents_at(files: Mapping[int, Unit] | Sequence[Unit], addresses: Numbers) -> Iterator[Found]:
    """Of one source. Those that are no longer documents are not given."""
    for file, own in by_destination(addresses >> ROW_BITS):
        rows = addresses[own] % (1 << ROW_BITS)
        own, rows = own[order := np.argsort(rows, kind="stable")], rows[order]
        for unit, batch in rows_of(files[file], np.unique(rows)):
            has = batch.rows + (unit.first_row or 0)
            near = np.arange(np.searchsorted(rows, has[0]), np.searchsorted(rows, has[-1], "right"))
            near = near[np.isin(rows[near], has)]
            yield Found(unit, batch, own[near], np.searchsorted(has, rows[near]))


def joined_at(
    files: Mapping[int, Unit] | Sequence[Unit], joiner: Joiner, members: Sequence[Sequence[int]]
) -> Iterator[Found]:
    """`members` are the addresses of each document's files."""
    addresses = np.array([address for own in members for address in own])
    found = list(documents_at(files, np.unique(addresses)))
    if sum(len(one.wanted) for one in found) == len(np.unique(addresses)):
        table = pa.concat_tables([joiner.table(one.batch, one.unit) for one in found]).combine_chunks()
        places = np.searchsorted(table["address"].to_numpy(), addresses)
        rows, every = joiner.rows(table, places, np.array(list(map(len, members)))), np.arange(len(members))
        yield Found(replace(found[0].unit, format=JOINED), rows.documents(), every, every)


def members_of(address: int, listed: Sequence[Mapping[str, Any]], paths: Mapping[str, int]) -> list[int]:
    """A piece lists only the files that it has tokens of. The header needs the document's first."""
    return list(dict.fromkeys([address, *((paths[one["file"]] << ROW_BITS) + one["row"] for one in listed)]))


def start_among(start: int, listed: Sequence[Mapping[str, Any]], starts: Sequence[int]) -> int:
    """Where a piece starts in the document of its `members_of`, whose files' tokens have those `starts`."""
    return start - listed[0]["start"] + starts[-len(listed)] if listed else start
