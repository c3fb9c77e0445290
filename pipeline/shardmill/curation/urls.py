"""The filter `url`: lists of domains and addresses, held as sorted hashes."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmill.curation.assets import Asset
from shardmill.errors import ShardmillError
from shardmill.sources.ledger import Ledger
from shardmill.sources.lists import read_lines
from shardmill.sources.values import Column, as_text
from shardmill.sources.view import Documents
from shardmill.storage import Location

BLOCKED = "url:blocked"
MAX_PARTS = 16  # of a host and of a path, in an entry
PLAIN_DOMAIN = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
ADDRESS = re.compile(r"(?:[a-z][a-z0-9+.-]*://|//)?(?:[^/?#]*@)?(\[[^\]]*\]|[^/?#:]*)(?::\d*)?([^#]*)", re.DOTALL)
HOST = re.compile(r"[\w.-]+|\[[0-9a-f:.]+\]")
COMMENT = re.compile(r"(?:^[#!]|^\[Adblock|\s+#).*")
HOSTS_ADDRESS = re.compile(r"^(?:[\d.]+|[0-9a-f]*:[0-9a-f:]+(?:%\w+)?)\s+")  # before the names on a hosts file's line
# What lists put around a name: an ad blocker's marks, and wildcards.
DRESSING = re.compile(r"^\|\||^\*?\.|\^\|?(?:\$(?:all|doc|document|important))?$|(?<=/)\*$")


def _host_and_path(address: str) -> tuple[str, str]:
    found = ADDRESS.match(address.strip().lower())
    assert found is not None
    host = found[1].rstrip(".")
    with suppress(UnicodeError):
        host = host if host.isascii() else host.encode("idna").decode()
    return host, unquote(found[2]).lower().rstrip("/")


def _entries(line: str, location: Location) -> list[str]:
    if PLAIN_DOMAIN.fullmatch(line):
        return [line]
    names, is_hosts_line = HOSTS_ADDRESS.subn("", COMMENT.sub("", line))
    return [_entry(name, location) for name in (names.split() if is_hosts_line else [names]) if name]


def _entry(line: str, location: Location) -> str:
    host, path = _host_and_path(address := DRESSING.sub("", line))
    is_pattern = (
        "*" in path or re.search(r"#[@?$%]*#", line) or (line.startswith("||") and re.search(r"[$^|]", address))
    )
    if not HOST.fullmatch(host) or is_pattern or max(host.count("."), path.count("/")) >= MAX_PARTS:
        raise ShardmillError(
            f"{location}: {line[:200]!r} is no domain or address of under {MAX_PARTS} parts. Write one on each line."
        )
    return host.removeprefix("www.") + path if path else host


def _hashes(names: Iterable[str]) -> NDArray[np.uint64]:
    return np.fromiter((xxh3_64_intdigest(name.encode()) for name in names), np.uint64)


def _hashed_list(location: Location) -> NDArray[np.uint64]:
    if not len(hashes := _hashes(name for line in read_lines(location) for name in _entries(line, location))):
        raise ShardmillError(f"{location} lists no domain or address. Fetch it again, or remove it from `block`.")
    return hashes


def read_block_lists(locations: Iterable[Location]) -> NDArray[np.uint64]:
    return np.sort(np.concatenate(list(map(_hashed_list, locations))))


def _names(address: str) -> Iterator[str]:
    """The entries that would block it."""
    host, path = _host_and_path(address)
    labels, ends = host.split(".")[-MAX_PARTS:], [found.start() for found in re.finditer(r"[/?]", path)]
    paths = {"", path, *(path[:end] for end in ends[: MAX_PARTS + 1])}
    return (".".join(labels[at:]) + one for at in range(len(labels)) for one in paths)


@dataclass(frozen=True, slots=True)
class UrlFilter:
    entries: Asset
    column: str
    rewrites: ClassVar[bool] = False

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    @property
    def key(self) -> str:
        return f"url {self.column} {self.entries.key}"

    def blocks(self, columns: Mapping[str, Column]) -> NDArray[np.bool_]:
        names = [list(_names(address)) if address else [] for address in as_text(columns[self.column]).to_pylist()]
        hashes, entries = _hashes(name for own in names for name in own), self.entries.value
        is_listed = np.searchsorted(entries, hashes, "right") > np.searchsorted(entries, hashes)
        return np.bincount(np.repeat(np.arange(len(names)), list(map(len, names))), is_listed, len(names)) > 0

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        return ledger.remove(batch, self.blocks(batch.columns), BLOCKED)
