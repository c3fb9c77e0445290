"""The work folder. It may hold other jobs' work and other people's files, so only known names are ever deleted."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from shardmill.cache import cache_folder
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.output.folder import WORK, OutputFolder
from shardmill.storage import Entry, Location, delete_all, locate

RESULT = re.compile(
    r"[0-9a-f]{32}(-[0-9a-f]+)*\.(part|encoded|unit|link|counts|lengths|sums|kept|arrow|removed|asset|scan|sent|parquet|written)"
)
KEPT = re.compile(rf"(parts|counts|inputs|curation|job-[0-9a-f]{{32}})/{RESULT.pattern}")
PROBE = re.compile(r"probe-[0-9a-f]{32}")


def _clear(folder: Location, ours: re.Pattern[str]) -> None:
    delete_all(entry.location for entry in folder.walk(1) if ours.fullmatch(entry.location.name))
    folder.tidy(lambda name: bool(ours.fullmatch(name)))
    folder.prune()


def empty(location: Location) -> tuple[int, int]:
    """Removes all of shardmill's files from a named folder. Returns their number and their bytes."""
    found = [entry for entry in location.walk(2) if KEPT.fullmatch(location.relative(entry.location))]
    delete_all(entry.location for entry in found)
    for folder in {entry.location.parent for entry in found}:
        _clear(folder, RESULT)
    return len(found), sum(entry.size for entry in found)


@dataclass(frozen=True)
class WorkFolder:
    location: Location
    out: OutputFolder
    is_named: bool  # by the user, and so kept
    has_local_parts: bool = False

    @property
    def local_place(self) -> Location | None:
        """For the parts of an output that is remote."""
        folder = cache_folder() if self.out.location.remote else None
        return locate(folder / f"parts-{fingerprint(repr(self.out.location))}") if folder else None

    @property
    def parts(self) -> Location:
        """For what a unit gives: what the steps removed, and in a named folder its tokens."""
        return (self.has_local_parts and self.local_place) or self.location / "parts"

    @property
    def receipts(self) -> Location:
        """This job's own, which go when it ends."""
        return self.location / (f"job-{fingerprint(self.out.location.url)}" if self.is_named else "job")

    @property
    def waiting(self) -> Location:
        """For the parts that wait for their shards."""
        return self.receipts if self.is_named else self.parts

    @property
    def counts(self) -> Location:
        return self.location / "counts"

    @property
    def inputs(self) -> Location:
        return self.location / "inputs"

    @property
    def curation(self) -> Location:
        return self.location / "curation"

    @contextmanager
    def probed(self) -> Iterator[list[Entry]]:
        """Proves that this and the output can be written, and gives files that every worker must be able to see."""
        prefix = f"probe-{fingerprint(self.out.location.url)[:16]}"  # so that we know those of our killed runs
        folders = {self.location, self.out / WORK}
        try:
            probes = [folder / f"{prefix}{uuid.uuid4().hex[:16]}" for folder in folders]
            for probe in probes:
                probe.write(b"shardmill\n")
            yield [entry for probe in probes if (entry := probe.stat())]
        finally:
            with suppress(ShardmillError):
                for folder in folders:
                    delete_all(entry.location for entry in folder.walk(1) if entry.location.name.startswith(prefix))
                (self.out / WORK).prune()

    def tidy(self) -> None:
        """Removes the half-written files that a kill leaves. In a named folder on S3, uploads may be another job's."""
        for folder in (self.location, self.parts, self.receipts, self.counts, self.inputs, self.curation):
            folder.tidy(lambda name: not self.is_named and bool(RESULT.fullmatch(name)))

    def clear(self) -> None:
        """Removes the work in the default folder, even if this run names another."""
        self.tidy()
        _clear(self.receipts, RESULT)
        default = WorkFolder(self.out / WORK, self.out, is_named=False)
        if self.is_named and self.location == default.location:
            return
        for folder in filter(
            None, (default.parts, default.receipts, default.counts, default.inputs, default.curation, self.local_place)
        ):
            _clear(folder, RESULT)
        _clear(default.location, PROBE)
