"""The output folder: the names of its files, the states that it can be in, and what may be deleted there."""

import itertools
import posixpath
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from shardmill.errors import DamagedFile, ShardmillError
from shardmill.output import brief
from shardmill.output.formats import FORMATS
from shardmill.output.manifest import Curated, Manifest
from shardmill.output.trainers import JOINED
from shardmill.output.versioned import read_versioned, write_versioned
from shardmill.storage import Entry, Location
from shardmill.storage.checked import read_footer

MANIFEST_VERSION = 3
MANIFEST = "manifest.json"
REPORT = "report.html"
CURATED = "_curated.json"
INDEX, REMOVED, DEDUP, DOCUMENTS = "index", "removed", "dedup", "documents"
CUTS = "cuts"
CURATION = (REMOVED, DEDUP, CUTS)
TOKENIZER = "tokenizer"
RECORD = "_job.json"  # which job owns the folder
LAYOUT = "_layout"  # an append's has its number after a dot
TOKENIZER_NOTE = "_tokenizer.json"  # the hashes of the tokenizer's files, and what it was trained on
COUNTS = "_counts"
TAKEDOWNS, GAPS = "takedowns.json", "_gaps"  # the second has the number of takedowns after a dot
BRIEF = "_brief"
DAMAGE_NOTE = "_damaged.json"  # left by a failed `verify` for the next run
WORK, JOURNAL, STAGED = "_work", "_journal", "_staged"
SAVED_SPLITS = {"train": "train", "val": "validation"}  # the folders of a `save_to_disk` dataset, and its files:
SAVED_INDEX, SAVED_STATE, SAVED_INFO = "dataset_dict.json", "state.json", "dataset_info.json"

# For readers of folders that may hold an output: one of these marks it, and the pattern fits what any job leaves.
MARKS = (RECORD, TOKENIZER_NOTE, CURATED)
CURATION_FILE = re.compile(rf"({REMOVED}|{DEDUP}|{CUTS})/\d{{6}}\.parquet")
DOCUMENTS_FILE = re.compile(rf"{DOCUMENTS}/[^/]+/\d{{6}}\.parquet")
ANY_JOBS_FILE = re.compile(
    rf"_\w+\.json|_claim|{BRIEF}|({LAYOUT}|{GAPS})(\.\d+)?|{COUNTS}|{TAKEDOWNS}|{MANIFEST}|{REPORT}"
    rf"|{INDEX}/\d{{6}}\.parquet"
    rf"|({WORK}|{JOURNAL}|{STAGED}|{TOKENIZER}(\.backup-\d+)?)/.*|((train(-\d+)?|val|validation)/)?[^/]*_(train|val)_\d{{6}}\.[^/]*|(train|val)\.bin"
    rf"|{CURATION_FILE.pattern}"
)


def _is_numbered_parquet(name: str) -> bool:
    return bool(CURATION_FILE.fullmatch(f"{REMOVED}/{name}"))


def index_path(shard: int) -> str:
    return f"{INDEX}/{shard:06}.parquet"


def removed_path(number: int) -> str:
    return f"{REMOVED}/{number:06}.parquet"


def dedup_path(number: int) -> str:
    return f"{DEDUP}/{number:06}.parquet"


def cuts_path(number: int) -> str:
    return f"{CUTS}/{number:06}.parquet"


def documents_path(source: str, number: int) -> str:
    """Characters that mean something in a path are spelt as in a URL."""
    name = re.sub(r"^[._]|[/\\%\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", source)
    return f"{DOCUMENTS}/{name}/{number:06}.parquet"


def curates(config: Mapping[str, Any]) -> bool:
    """Whether a stored config has any step."""
    has_steps = any(
        one.get(key) for one in config["sources"] for key in ("where", "filters", "dedup_lines", "dedup_substrings")
    )
    return bool(has_steps or config.get("dedup") or config.get("decontaminate") or config.get("exclude"))


class Naming(NamedTuple):
    """What a job's shards and index files are called."""

    name: str
    format: str
    trainer: str | None = None
    curates: bool = False
    phases: int = 1

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        output, phases = config["output"], len(config.get("phases") or [None])
        return cls(config["name"], output["format"], output.get("trainer"), curates(config), phases)

    def _folder(self, split: str, phase: int) -> str:
        """nanotron reads all of a folder, so there each split and each phase has its own."""
        if self.trainer == "nanotron":
            return f"{split}-{phase + 1}" if phase and split == "train" else split
        return SAVED_SPLITS[split] if self.format == "llama-factory" else ""

    @property
    def folders(self) -> list[str]:
        names = [self._folder("val", 0), *(self._folder("train", phase) for phase in range(self.phases))]
        return list(dict.fromkeys(filter(None, names)))

    @property
    def joined(self) -> Mapping[str, str]:
        """By split: the file that holds all of it."""
        return JOINED if self.trainer == "nanogpt" else {}

    @property
    def _whole_files(self) -> list[str]:
        """Those that are about all shards of a split."""
        if self.format == "llama-factory":
            return [SAVED_INDEX, *(f"{one}/{name}" for one in self.folders for name in (SAVED_STATE, SAVED_INFO))]
        return list(self.joined.values())

    def stem(self, split: str, phase: int = 0) -> str:
        """A shard's path, up to its number."""
        return posixpath.join(self._folder(split, phase), f"{self.name}_{split}_")

    def fits(self, path: str) -> bool:
        if path in self._whole_files or (self.curates and CURATION_FILE.fullmatch(path)):
            return True
        folder = r"(?:train(?:-\d+)?|val|validation)/" if self._folder("train", 0) else ""
        suffixes = "|".join(map(re.escape, FORMATS[self.format].suffixes))
        name = re.escape(self.name)
        return bool(re.fullmatch(rf"{folder}{name}_(train|val)_\d{{6}}({suffixes})|{INDEX}/\d{{6}}\.parquet", path))


def unfinished_curation(folder: object) -> ShardmillError:
    return ShardmillError(f"`curate` has not finished in {folder}, so its documents are not all there. Run it again.")


def in_the_way(file: Location) -> ShardmillError:
    return ShardmillError(
        f"{file} is in the way, and no record says that shardmill wrote it. Move it, or choose another output.path."
    )


@dataclass(frozen=True)
class _DamageNote:
    files: list[str]


@dataclass(frozen=True)
class OutputFolder:
    location: Location

    def __str__(self) -> str:
        return self.location.url

    def __truediv__(self, path: str) -> Location:
        return self.location / path

    def find_manifest(self) -> Manifest | None:
        """There is one only if the job is finished."""
        return read_versioned(self / MANIFEST, Manifest, MANIFEST_VERSION)

    def read_manifest(self) -> Manifest:
        if manifest := self.find_manifest():
            return manifest
        if (self / MANIFEST).stat():
            raise ShardmillError(
                f"{self / MANIFEST} is damaged, or is not shardmill's. Run the job again to write it anew."
            )
        if (self / CURATED).stat():
            if not ((curated := self.find_curated()) and curated.curation):
                raise unfinished_curation(self)
            raise ShardmillError(f"{self} is `curate`'s, and has no shards. Run a job on its {DOCUMENTS}/ for those.")
        raise ShardmillError(
            f"{self} has no {MANIFEST}, so it holds no finished job. Check the path, or run the job to its end."
        )

    def find_curated(self) -> Curated | None:
        return read_versioned(self / CURATED, Curated)

    def read_result(self) -> Manifest | Curated:
        """Of a finished `run` or `curate`."""
        return curated if (curated := self.find_curated()) and curated.curation else self.read_manifest()

    def write_manifest(self, manifest: Manifest) -> None:
        self._delete_brief()
        write_versioned(self / MANIFEST, manifest, manifest.format_version)
        if len(manifest.shards) >= brief.LEAST_SHARDS:
            brief.write_brief(self / BRIEF, manifest, self / MANIFEST)
        self.note_damage([])

    def _delete_brief(self) -> None:
        with suppress(DamagedFile):  # then it is not there, or is someone else's
            read_footer(self / BRIEF)
            (self / BRIEF).delete()

    def read_brief(self) -> tuple[Manifest, brief.Columns]:
        """For the loader."""
        found = brief.read_brief(self / BRIEF, self / MANIFEST)
        return found or ((manifest := self.read_manifest()), brief.Columns.of(manifest))

    def note_damage(self, paths: Collection[str]) -> None:
        """Tells the next run which files to make again."""
        if paths:
            write_versioned(self / DAMAGE_NOTE, _DamageNote(sorted(paths)))
        elif (self / DAMAGE_NOTE).stat():
            (self / DAMAGE_NOTE).delete()

    def damaged(self, manifest: Manifest | Curated) -> set[str]:
        """The files that `verify` has named, and those that a listing shows to be wrong."""
        present = self.present(file.path for file in manifest.files())
        note = read_versioned(self / DAMAGE_NOTE, _DamageNote) or _DamageNote([])
        return {*note.files, *(file.path for file in manifest.files() if file.size_problem(present.get(file.path)))}

    def _listing(self, *subfolders: str) -> dict[str, Entry]:
        folders = [self.location, *(self / name for name in subfolders)]
        return {self.location.relative(entry.location): entry for folder in folders for entry in folder.walk(1)}

    def present(self, paths: Iterable[str]) -> dict[str, Entry]:
        """Those of the files that are there, by a listing of each folder."""
        wanted = set(paths)
        found = self._listing(*{path.rpartition("/")[0] for path in wanted} - {""}) if wanted else {}
        return {path: entry for path, entry in found.items() if path in wanted}

    def shard_paths(self, naming: Naming) -> list[str]:
        """The files here that are named like that job's shards and index."""
        return sorted(filter(naming.fits, self._listing(INDEX, *naming.folders, *CURATION * naming.curates)))

    def curated_paths(self) -> list[str]:
        """The files here that are named like those of `curate`."""
        entries = (entry for name in (*CURATION, DOCUMENTS) for entry in (self / name).walk(2))
        paths = (self.location.relative(entry.location) for entry in entries)
        return sorted(path for path in paths if CURATION_FILE.fullmatch(path) or DOCUMENTS_FILE.fullmatch(path))

    def check_room(self, naming: Naming, owned: Collection[str]) -> None:
        """Refuses to write where that would replace, or mix with, a file that no job here has written."""
        if (self / CURATED).stat():
            raise ShardmillError(f"{self} holds the documents of `curate`. Choose another output.path for the shards.")
        for path in [*self.shard_paths(naming), *self.present([MANIFEST, LAYOUT])]:
            if path not in owned:
                raise in_the_way(self / path)

    def withdraw(self) -> None:
        """From here on, no reader takes the folder for a finished job."""
        for name in (MANIFEST, DAMAGE_NOTE):
            (self / name).delete()
        self._delete_brief()
        self.delete_report()

    def delete_report(self) -> bool:
        """Returns whether there was one."""
        if (report := self / REPORT).stat() and b"shardmill report</title>" in report.read(0, 4096):
            report.delete()
            return True
        return False

    def _backups(self) -> Iterator[Location]:
        return (self / f"{TOKENIZER}.backup-{number}" for number in itertools.count(1))

    def new_backup(self) -> Location:
        return next(folder for folder in self._backups() if not any(folder.walk(1)))

    def tidy_curated(self, record: Curated) -> None:
        for inner in {file.path.rpartition("/")[0] for file in record.files()}:
            (self / inner).tidy(_is_numbered_parquet)

    def tidy(self, namings: Iterable[Naming] = ()) -> None:
        """Removes the half-written files that a kill leaves."""
        known = list(namings)
        self.location.tidy(lambda name: any(naming.fits(name) for naming in known))
        for inner in {name for naming in known for name in naming.folders}:
            (self / inner).tidy(lambda name: any(naming.fits(f"train/{name}") for naming in known))
        for inner in CURATION if any(naming.curates for naming in known) else ():
            (self / inner).tidy(_is_numbered_parquet)
        if not self.location.remote:  # the others are too small to be uploaded in parts
            backups = itertools.takewhile(lambda folder: any(folder.walk(1)), self._backups())
            for folder in (self / INDEX, self / TOKENIZER, *backups):
                folder.tidy(lambda name: False)
