"""Finds the data files that a path, folder or glob names, and tells their formats."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from wcmatch import glob

from shardmill.errors import ShardmillError, choices
from shardmill.log import log
from shardmill.output.folder import ANY_JOBS_FILE, MARKS
from shardmill.sources.streams import COMPRESSED_SUFFIXES
from shardmill.storage import Entry, Location, locate

if TYPE_CHECKING:
    from shardmill.config.schema import Source

SUFFIXES = {
    "parquet": ("parquet", "parq", "pq"),
    "jsonl": ("jsonl", "ndjson", "jsonlines"),
    "json": ("json",),
    "csv": ("csv",),
    "tsv": ("tsv", "tab"),
    "arrow": ("arrow", "arrows", "feather", "ipc"),
    "text": ("txt", "text"),
}
FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes}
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


def format_by_name(name: str) -> str | None:
    stem, _, suffix = name.lower().rpartition(".")
    return format_by_name(stem) if f".{suffix}" in COMPRESSED_SUFFIXES else FORMATS.get(suffix) if stem else None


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


def _below(folder: Location, patterns: Sequence[str], depth: int | None) -> list[Entry]:
    found, entries, matches = [], list(folder.walk(depth)), _matcher(patterns)
    outputs = {f"{entry.location.parent.url}/" for entry in entries if entry.location.name in MARKS}
    for entry in entries:
        url = entry.location.url
        if any(url.startswith(output) and ANY_JOBS_FILE.fullmatch(url, len(output)) for output in outputs):
            continue
        names = _composed(folder.relative(entry.location)).split("/")
        clutter = [name for name in names[:-1] if CLUTTER_FOLDERS.fullmatch(name)]
        clutter += names[-1:] if CLUTTER.fullmatch(names[-1]) else []
        if set(clutter) <= set(patterns) and matches("/".join(names)):  # what is asked for by name is no clutter
            found.append(entry)
    return found


def _saved_dataset(folder: Location, split: str) -> list[Entry] | None:
    """The files of a `save_to_disk` folder, in its own order. Those of its cache lie beside them."""
    try:
        if (index := folder / "dataset_dict.json").stat():
            splits = json.loads(index.read())["splits"]
            if split not in splits:
                raise ShardmillError(f"{folder} has no split {split!r}. Set `split`. {choices(split, splits)}")
            folder /= split
        if not (state := folder / "state.json").stat():
            return None
        files = [folder / one["filename"] for one in json.loads(state.read())["_data_files"]]
    except (ValueError, KeyError, TypeError):
        return None
    return [file.stat() or Entry(file, -1, "missing") for file in files]


def _data_among(entries: Iterable[Entry], source: "Source", path: str, output: Location) -> list[Entry]:
    inside = path.startswith(output.url + "/") or path == output.url
    entries = [entry for entry in entries if inside or not entry.location.url.startswith(output.url + "/")]
    entries.sort(key=lambda entry: _composed(entry.location.url))
    if source.document_per == "file":
        return entries
    formats = [format_by_name(entry.location.name) for entry in entries]
    wanted = set(SUFFIXES) if source.format == "auto" else {source.format} if source.format in formats else {*formats}
    others = [entry for entry, kind in zip(entries, formats, strict=True) if kind not in wanted]
    if others and len(others) == len(entries):
        raise _unknown_format(others[0])
    if others:
        log.info(
            f"Source {source.name}: passing over {len(others):,} file(s) of other kinds, such as {others[0].location}"
        )
    return [entry for entry, kind in zip(entries, formats, strict=True) if kind in wanted]


def _unknown_format(entry: Entry) -> ShardmillError:
    if ARCHIVE.fullmatch(entry.location.name):
        return ShardmillError(f"{entry.location} is an archive of files. Unpack it, and give those as `path`.")
    return ShardmillError(
        f"The name of {entry.location} does not tell its format. Set `format` ({', '.join(SUFFIXES)}), "
        "or `document_per: file` to read each file as one document."
    )


def _expand(path: str, source: "Source", output: Location) -> list[Entry]:
    place = locate(path, source.access)
    if entry := place.stat():
        if format_of(place.name, source) is None:
            raise _unknown_format(entry)
        return [entry]
    if (saved := _saved_dataset(place, source.split)) is not None:
        return saved
    found = _below(place, ["**", "*"], None)
    if not found:
        root, patterns = place, list[str]()
        while WILDCARD.search(root.url) and not (patterns and any(root.walk())):
            root, patterns = root.parent, [_composed(root.name), *patterns]
        found = _below(root, patterns, None if "**" in patterns else len(patterns)) if patterns else []
        if patterns and not found:
            found = _below(root, [*patterns, "**", "*"], None)  # it may match folders
    return _data_among(found, source, place.url, output)


def find_files(source: "Source", output: Location) -> list[Entry]:
    """Paths in the order given, and the files of each by name. A file that is named twice is read once."""
    files: dict[str, Entry] = {}
    for path in source.path or ():
        found = _expand(path, source, output)
        if not found:
            raise ShardmillError(
                f"Source {source.name}: no data file matches {locate(path)}. Check `path`; "
                "a relative one starts from the working directory."
            )
        files |= {entry.location.url: entry for entry in found}
    for entry in files.values():
        if source.document_per != "file" and ARCHIVE.fullmatch(entry.location.name):
            raise _unknown_format(entry)
        if entry.size < 0:
            raise ShardmillError(
                f"{entry.location} is missing, or is a link to nothing. Restore it or remove the link."
            )
    return list(files.values())
