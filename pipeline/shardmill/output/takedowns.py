"""What was taken down, and what stands in its place. Neither file has any of its text."""

import functools
import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from shardmill.errors import ShardmillError
from shardmill.output.curated import FORMAT_VERSION, VERSION_KEY, opened
from shardmill.output.folder import TAKEDOWNS, OutputFolder
from shardmill.output.manifest import Manifest
from shardmill.output.versioned import read_versioned, write_versioned
from shardmill.storage import Location

NOTES_KEY = b"shardmill.notes"
ORIGIN = [("source", pa.string()), ("file", pa.string()), ("row", pa.int64())]
# A stretch of one shard: the row that was there, what is there now, and the row that this was copied from, if any.
# A token's top bit says that it is not trained on. A gap with no tokens stands for a mention in that shard's index.
GAPS = pa.schema(
    [
        *ORIGIN,
        *[("shard", pa.int64()), ("offset", pa.int64()), ("tokens", pa.large_list(pa.uint32()))],
        *((f"from_{name}", kind) for name, kind in (*ORIGIN, ("id", pa.string()))),
    ],
    {VERSION_KEY: FORMAT_VERSION},
)


@dataclass(frozen=True)
class Takedown:
    id: str
    date: str
    reason: str
    signatures: list[str]  # MinHash, in hex. None, if it matched no document
    hashes: list[str] = field(default_factory=list)  # XXH3-64 in hex: of its text before the filters and the cuts too


@dataclass(frozen=True)
class _Takedowns:
    takedowns: list[Takedown]


def read_takedowns(out: OutputFolder, least: int = 0) -> list[Takedown]:
    """They outlive the job, so that no later one in this folder lets the documents back in."""
    found = read_versioned(out / TAKEDOWNS, _Takedowns)
    if len(found.takedowns if found else ()) < least or (found is None and (out / TAKEDOWNS).stat()):
        raise ShardmillError(f"{out / TAKEDOWNS} is missing or damaged, and says what must stay out. Restore it.")
    return found.takedowns if found else []


def write_takedowns(out: OutputFolder, takedowns: list[Takedown]) -> None:
    write_versioned(out / TAKEDOWNS, _Takedowns(takedowns))


def check_none_is_pending(out: OutputFolder, manifest: Manifest) -> None:
    if len(read_takedowns(out, manifest.takedowns)) > manifest.takedowns:
        raise ShardmillError(f"`shardmill remove` was stopped before it had finished with {out}. Run it again first.")


class Gaps(NamedTuple):
    table: Any
    takedowns: int  # that they follow from
    first_hashes: dict[str, str]  # by path: of the tokens as they were, by which a loader's state knows them

    def to_table(self) -> Any:
        return self.table.replace_schema_metadata(GAPS.metadata | {NOTES_KEY: json.dumps(self[1:])})


@functools.lru_cache(2)
def read_gaps(location: Location, sha256: str) -> Gaps:
    """The hash tells the files that have had this name apart."""
    with opened(location) as file:
        return Gaps(file.read(use_threads=False), *json.loads(file.schema_arrow.metadata[NOTES_KEY]))
