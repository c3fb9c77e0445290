"""Finds the data files that a path, folder or glob names, and tells their formats."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from wcmatch import glob

from shardmill import signatures
from shardmill.errors import ShardmillError
from shardmill.log import log
from shardmill.output.folder import ANY_JOBS_FILE, DOCUMENTS_FILE, MARKS, OutputFolder, unfinished_curation
from shardmill.sources import compression
from shardmill.sources.cards import follow_card
from shardmill.sources.lists import listed_files
from shardmill.sources.splits import choose_split, chosen_splits
from shardmill.sources.streams import check_content
from shardmill.sources.tables import check_is_plain
from shardmill.storage import Entry, Location, locate

if TYPE_CHECKING:
    from shardmill.config.source import Source

SUFFIXES = {
    "parquet": ("parquet", "parq", "pq"),
    "jsonl": ("jsonl", "ndjson", "jsonlines"),
    "json": ("json",),
    "csv": ("csv",),
    "tsv": ("tsv", "tab"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "text": ("txt", "text"),
    "warc": ("warc", "wet"),
}
FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
KINDRED = {"json": "jsonl", "jsonl": "json"}  # either holds its rows under the other's names too
WILDCARD = re.compile(r"[*?\[]")
# Files and folders that stand beside data. A name such as __init__.py or _part-0.parquet is not one of them.
CLUTTER = re.compile(
    r"\..*|~\$.*|_[a-z]+(_[a-z0-9]+)*(\.crc)?|__(macosx|pycache)__|thumbs\.db|desktop\.ini"
    r"|(readme|licen[cs]e|notice)(\.(md|txt|rst))?"
    r"|(dataset_infos?|dataset_dict|state|manifest|metadata)\.json",
    re.IGNORECASE,
)
CLUTTER_FOLDERS = re.compile(r"\..*|__(macosx|pycache)__|_temporary|_delta_log|_spark_metadata", re.IGNORECASE)
ARCHIVE = re.compile(r".*\.(zip|7z|rar|tgz|tar(\.\w+)?)", re.IGNORECASE)


@dataclass
class Found:
    files: list[Entry] = field(default_factory=list)
    commit: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # keys of the source that its dataset's card sets
    passed_over: dict[str, str] = field(default_factory=dict)  # the reason for each file that is not read

    def keep(self, entries: Iterable[Entry], test: Callable[[Entry], object], reason: str) -> list[Entry]:
        kept = []
        for entry in entries:
            if test(entry):
                kept.append(entry)
            else:
                self.passed_over[entry.location.url] = reason
        return kept


def format_by_name(name: str) -> str | None:
    stem, _, suffix = name.lower().rpartition(".")
    return format_by_name(stem) if f".{suffix}" in compression.SUFFIXES else FORMATS.get(suffix) if stem else None


def format_of(name: str, source: "Source") -> str | None:
    if source.document_per == "file":
        return "files"
    return format_by_name(name) if source.format == "auto" else source.format


def _composed(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS may store é as two characters


def _matcher(patterns: Sequence[str]) -> Callable[[str], bool]:
    """For paths below a folder. The ending matches in any case, so *.jsonl.gz finds A.JSONL.GZ."""
    pattern = "/".join(patterns).replace("\\", "\\\\")  # a backslash is an ordinary character
    pattern = re.sub(
        r"(\.[A-Za-z0-9]+)+$",
        lambda ending: "".join(f"[{one.lower()}{one.upper()}]" if one.isalpha() else one for one in ending[0]),
        pattern,
    )
    return glob.compile(pattern, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.CASE).match


class _Listing(NamedTuple):
    folder: Location
    patterns: Sequence[str]
    is_full: bool  # to any depth
    entries: list[Entry]
    matches: list[Entry]

    def name(self, entry: Entry) -> str:
        return _composed(self.folder.relative(entry.location))

    def is_clutter(self, entry: Entry) -> bool:
        """What is asked for by name is none."""
        *folders, name = self.name(entry).split("/")
        clutter = [*filter(CLUTTER_FOLDERS.fullmatch, folders), *filter(CLUTTER.fullmatch, [name])]
        return not set(clutter) <= set(self.patterns)


def _listing(folder: Location, patterns: Sequence[str]) -> _Listing:
    is_full, matches = "**" in patterns, _matcher(patterns)
    listing = _Listing(folder, patterns, is_full, list(folder.walk(None if is_full else len(patterns))), [])
    return listing._replace(matches=[entry for entry in listing.entries if matches(listing.name(entry))])


def _listing_of(place: Location) -> _Listing:
    """Of a folder, or else of a glob, which may match folders."""
    listing, root, patterns = _listing(place, ["**", "*"]), place, list[str]()
    while not listing.matches and WILDCARD.search(root.url) and not (patterns and any(root.walk())):
        root, patterns = root.parent, [_composed(root.name), *patterns]
    if patterns and all(map((listing := _listing(root, patterns)).is_clutter, listing.matches)):
        return _listing(root, [*patterns, "**", "*"])
    return listing


def _saved_dataset(folder: Location, source: "Source") -> list[Entry] | None:
    """The files of a `save_to_disk` folder, in its own order. Those of its cache lie beside them."""
    try:
        folders = [folder]
        if (index := folder / "dataset_dict.json").stat():
            folders = [folder / split for split in chosen_splits(source, json.loads(index.read())["splits"], folder)]
        if not all((one / "state.json").stat() for one in folders):
            return None
        states = [(one, json.loads((one / "state.json").read())) for one in folders]
        files = [one / file["filename"] for one, state in states for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        return None
    return [file.stat() or Entry(file, -1, "missing") for file in files]


def _without_clutter(listing: _Listing, output: Location, found: Found) -> list[Entry]:
    """The job's own output is not even counted, since it grows as the job runs."""
    own = f"{output}/"
    is_inside = f"{listing.folder}/".startswith(own)
    outputs = {f"{entry.location.parent}/" for entry in listing.entries if entry.location.name in MARKS}

    def is_written_in(folders: Iterable[str], entry: Entry) -> bool:
        url = entry.location.url
        return any(url.startswith(folder) and ANY_JOBS_FILE.fullmatch(url, len(folder)) for folder in folders)

    entries = [one for one in listing.matches if is_inside or not one.location.url.startswith(own)]
    entries = [one for one in entries if not is_written_in(outputs & {own}, one)]
    entries = found.keep(entries, lambda entry: not is_written_in(outputs, entry), "shardmill_output")
    entries = found.keep(entries, lambda entry: not listing.is_clutter(entry), "clutter")
    return sorted(entries, key=lambda entry: _composed(entry.location.url))


def _of_the_format(entries: list[Entry], source: "Source", found: Found) -> list[Entry]:
    """With a `format` that no name tells, all files are taken to have it."""
    wanted = set(SUFFIXES) if source.format == "auto" else {source.format, KINDRED.get(source.format, source.format)}
    if source.document_per == "file" or not entries:
        return entries
    if any(format_by_name(entry.location.name) in wanted for entry in entries):
        return found.keep(entries, lambda entry: format_by_name(entry.location.name) in wanted, "other_format")
    if source.format == "auto":
        raise _unknown_format(entries[0])
    return entries


def _unknown_format(entry: Entry) -> ShardmillError:
    if ARCHIVE.fullmatch(entry.location.name):
        return ShardmillError(f"{entry.location} {signatures.ARCHIVE}.")
    check_content(entry)
    return ShardmillError(
        f"The name of {entry.location} does not tell its format. Set `format` ({', '.join(SUFFIXES)}), "
        "or `document_per: file` to read each file as one document."
    )


def _expand(path: str, source: "Source", output: Location, found: Found) -> list[Entry]:
    place = locate(path, source.access)
    if entry := place.stat():
        if source.config:
            raise ShardmillError(
                f"Source {source.name}: `config` applies to a dataset's folder, and {place} is a file."
            )
        entries = listed_files(place, source.access) if place.name.endswith((".paths", ".paths.gz")) else [entry]
        if unknown := next((one for one in entries if format_of(one.location.name, source) is None), None):
            raise _unknown_format(unknown)
        return entries
    if (saved := _saved_dataset(place, source)) is not None:
        listed = {entry.location.url for entry in saved}
        found.keep(place.walk(), lambda entry: entry.location.url in listed, "not_in_the_split")
        return saved
    listing = _listing_of(place)
    entries = _of_the_format(_without_clutter(listing, output, found), source, found)
    if entries:
        split = choose_split(source, listing.folder, [listing.name(entry) for entry in entries])
        names = set(split.names)
        entries = found.keep(entries, lambda entry: listing.name(entry) in names, "not_in_the_split")
        found.settings |= follow_card(source, split.options, f"The dataset in {listing.folder}")
        check_is_plain(entries, listing.entries, listing.folder if listing.is_full else None)
    return entries


def _check_curation_is_finished(files: Iterable[Entry]) -> None:
    locations = (file.location for file in files)
    folders = {
        one.parent.parent.parent for one in locations if DOCUMENTS_FILE.fullmatch("/".join(one.url.split("/")[-3:]))
    }
    for folder in map(OutputFolder, folders):
        if (curated := folder.find_curated()) and not curated.curation:
            raise unfinished_curation(folder)


def find_files(source: "Source", output: Location) -> Found:
    """Paths in the order given, and the files of each by name. A file that is named twice is read once."""
    found, files = Found(), dict[str, Entry]()
    for path in source.path or ():
        if not (entries := _expand(path, source, output, found)):
            raise ShardmillError(
                f"Source {source.name}: no data file matches {locate(path)}. Check `path`; "
                "a relative one starts from the working directory."
            )
        files |= {entry.location.url: entry for entry in entries}
    for entry in files.values():
        if source.document_per != "file" and ARCHIVE.fullmatch(entry.location.name):
            raise _unknown_format(entry)
        if entry.size < 0:
            raise ShardmillError(
                f"{entry.location} is missing, or is a link to nothing. Restore it or remove the link."
            )
    found.files = list(files.values())
    _check_curation_is_finished(found.files)
    found.passed_over = {url: why for url, why in sorted(found.passed_over.items()) if url not in files}
    for reason in dict.fromkeys(found.passed_over.values()):
        urls = [url for url, why in found.passed_over.items() if why == reason]
        log.info(f"Source {source.name}: {len(urls):,} file(s) are passed over ({reason}), such as {urls[0]}")
    return found
