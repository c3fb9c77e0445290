"""Text files with one entry on a line: ids, domains, and the `.paths` that name a crawl's files."""

from collections.abc import Iterator

from shardmill.errors import ShardmillError
from shardmill.sources.streams import line_blocks
from shardmill.sources.units import Unit
from shardmill.sources.view import View
from shardmill.storage import Access, Entry, Location, locate

MAX_LIST_BYTES = 1 << 30


def read_lines(location: Location) -> Iterator[str]:
    """Without the white space around each. Empty ones are left out."""
    if (entry := location.stat()) is None:
        raise ShardmillError(f"{location} is not there. Give a text file with one entry on a line.")
    size = before = 0
    for block in line_blocks(Unit(View(), "text", (entry,), 0, entry.size)):
        if (size := size + len(block)) > MAX_LIST_BYTES:
            raise ShardmillError(f"{location} is over the limit of 1 GiB for a list. Cut it into several.")
        try:
            lines = block.decode().replace("\ufeff", "").replace("\r", "\n").split("\n")
        except UnicodeDecodeError as error:
            line = before + block.count(b"\n", 0, error.start) + 1
            raise ShardmillError(f"{location}, line {line}: this is not UTF-8. Save the file so.") from None
        before += block.count(b"\n")
        yield from filter(None, map(str.strip, lines))


def _root(listing: Location, path: str) -> Location:
    """Common Crawl's paths start from its bucket, in which the list lies some folders down."""
    folder = listing.parent
    while not (folder / path).stat():
        if folder.url == "/" or not folder.parent.url.partition("://")[2 * folder.remote]:
            raise ShardmillError(
                f"{listing} names {path}, which is in no folder above it. Keep the list with its files, or begin each "
                "of its lines with their folder or s3://bucket/."
            )
        folder = folder.parent
    return folder


def listed_files(listing: Location, access: Access) -> list[Entry]:
    locations, root = [], None
    for path in read_lines(listing):
        if path.startswith("/") or "://" in path:
            locations.append(locate(path, access))
        else:
            locations.append((root := root or _root(listing, path)) / path.removeprefix("./"))
    found = {entry.location: entry for folder in {one.parent for one in locations} for entry in folder.walk(1)}
    if missing := next((one for one in locations if one not in found), None):
        raise ShardmillError(f"{listing} names {missing}, which is not there. Fetch it, or remove its line.")
    return [found[one] for one in locations]
