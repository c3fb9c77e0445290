"""Folders whose files are not simply the data: a log says which of them count, or they are copies of one another."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from shardmill.errors import ShardmillError
from shardmill.storage import Entry, Location

_EXPORT = "Export its live rows to plain parquet, or pass them from Python as a `dataset`"
_LOAD = "Give the dataset's name as `hub`, or load it and pass it from Python as a `dataset`"
# The subfolder that marks a table, the files in it, and what such a table is called.
TABLES = (
    ("_delta_log", re.compile(r".*\.(json|parquet)"), "a Delta table"),
    (".hoodie", re.compile(r"hoodie\.properties"), "a Hudi table"),
    ("metadata", re.compile(r".*\.metadata\.json(\.gz)?"), "an Iceberg table"),
)
DERIVED = re.compile(r"cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow")  # by `map` or `filter`
CACHED_BUILD = re.compile(r"(.*)/[^/]+/\d+\.\d+\.\d+/[0-9a-f]{16,64}/[^/]+\.arrow")  # NAME/CONFIG/VERSION/HASH
SNAPSHOT = re.compile(r"(.*/datasets--[^/]+/snapshots)/[0-9a-f]{40}(?=/)")


def _folders_above(file: Location) -> Iterator[Location]:
    while (file := file.parent).url.partition("://")[2] or (file.url.startswith("/") and file.url != "/"):
        yield file


def _marks(folder: Location) -> list[Entry]:
    with suppress(ShardmillError):  # rights may end at the source's own folder
        return [entry for name, _, _ in TABLES for entry in (folder / name).walk(1)]
    return []


def _refuse_tables(files: Sequence[Entry], listing: Sequence[Entry], fully_listed: Location | None) -> None:
    parquet = {file.location.parent: file.location for file in files if file.location.name.endswith(".parquet")}
    above = {folder for file in parquet.values() for folder in _folders_above(file)}
    unlisted = [one for one in above if not (fully_listed and f"{one}/".startswith(f"{fully_listed}/"))]
    for mark in (*listing, *(entry for folder in unlisted for entry in _marks(folder))) if above else ():
        holder = mark.location.parent
        for name, pattern, kind in TABLES:
            if holder.name == name and holder.parent in above and pattern.fullmatch(mark.location.name):
                raise ShardmillError(
                    f"{holder.parent} is {kind}, whose files also hold rows that were deleted or replaced. {_EXPORT}."
                )


def _refuse_caches(files: Sequence[Entry]) -> None:
    versions: dict[str, str] = {}
    for file in files:
        url, folder = file.location.url, file.location.parent
        if DERIVED.fullmatch(file.location.name):
            raise ShardmillError(f"{folder} holds a `datasets` cache, whose files repeat the same rows. {_LOAD}.")
        if found := CACHED_BUILD.fullmatch(url) or SNAPSHOT.match(url):
            version = folder.url if found.re is CACHED_BUILD else found[0]
            if versions.setdefault(found[1], version) != version:
                raise ShardmillError(
                    f"{found[1]} is a `datasets` cache with several versions of a dataset. Give one of them as `path`, "
                    f"such as {version}."
                )


def check_is_plain(files: Sequence[Entry], listing: Sequence[Entry], fully_listed: Location | None) -> None:
    """`files` are to be read, and were chosen from `listing`. That holds all below `fully_listed`, if it is given."""
    _refuse_tables(files, listing, fully_listed)
    _refuse_caches(files)
