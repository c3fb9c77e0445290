"""Counts the sample's pieces unit by unit, sums the counts on the cluster, and brings the driver what it can hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.engines.runner import Runner, UnitTask
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.sources.units import Tally
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_array, read_footer
from shardmill.storage.store import get_or_make
from shardmill.texts import Texts, buffers, from_buffers, sizes, starts_of, take
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.training.pieces import PieceFinder
from shardmill.training.sample import Sampled, Sampler, SampleTask

if TYPE_CHECKING:
    from shardmill.tokenizer.training.counts import Counts, PieceCounter

FORMAT_VERSION = 1
BUCKETS = 256
SUMMED_BYTES = 16 << 20  # of pieces, for each task that sums


class CountFile(NamedTuple):
    """A checked file: any sampled text, then the pieces' (count, size) pairs, then their bytes, both by bucket."""

    location: Location
    batches: list[list[int]]  # of text: (start, texts, bytes)
    table_at: int
    starts: NDArray[np.int64]  # [pieces or bytes, bucket]

    def read(self, first: int = 0, last: int = BUCKETS) -> "Counts":
        from shardmill.tokenizer.training.counts import Counts

        (low, high, pieces), (start, stop, _) = self.starts[:, [first, last, BUCKETS]].tolist()
        table = read_array(self.location, self.table_at + 16 * low, 2 * (high - low), "<i8").reshape(-1, 2)
        text = read_array(self.location, self.table_at + 16 * pieces + start, stop - start, np.uint8)
        return Counts(text, starts_of(table[:, 1]), table[:, 0].copy())

    def texts(self) -> Iterator[list[str]]:
        for start, count, size in self.batches:
            offsets = read_array(self.location, start, count + 1, "<i8")
            yield from_buffers(read_array(self.location, start + offsets.nbytes, size, np.uint8), offsets).to_pylist()


def _store(writer: CheckedWriter, counter: "PieceCounter") -> "Counts":
    counts, buckets = counter.result()
    counts = counts.select(np.argsort(buckets, kind="stable"))
    starts = starts_of(np.bincount(buckets, minlength=BUCKETS))
    writer.footer |= {"table_at": writer.size, "starts": [starts.tolist(), counts.bounds[starts].tolist()]}
    writer.write(np.stack([counts.counts, np.diff(counts.bounds)], axis=1))
    writer.write(counts.text)
    return counts


def _count_file(location: Location, footer: dict[str, Any]) -> CountFile:
    return CountFile(location, footer.get("batches", []), footer["table_at"], np.array(footer["starts"], np.int64))


class Counted(NamedTuple):
    file: CountFile
    tally: Tally  # of all that was read
    documents: int  # in the sample
    bytes: int
    sampled: Sampled
    reused: bool


@dataclass(frozen=True, slots=True)
class CountTask(SampleTask):
    def run(self, counter: "SampleCounter") -> Counted:
        return counter.count(self.sampled)


@dataclass(frozen=True)
class SampleCounter(Sampler):
    finder: PieceFinder

    @property
    def key(self) -> str:
        return fingerprint(FORMAT_VERSION, self.finder.key, self.max_document_bytes)

    def __call__(self, task: UnitTask[Any]) -> Any:
        return task.run(self)

    def count(self, sampled: Sampled) -> Counted:
        chosen = None if sampled.last_key is None else (sampled.last_key, sampled.seed, sampled.unit.file_number)
        location = self.folder / f"{fingerprint(self.key, self.key_of(sampled), chosen)}.counts"
        footer, reused = get_or_make(location, partial(read_footer, check_all=True), partial(self._count, sampled))
        tally = Tally.from_json(footer["tally"])
        return Counted(_count_file(location, footer), tally, footer["documents"], footer["bytes"], sampled, reused)

    def _count(self, sampled: Sampled, location: Location) -> dict[str, Any]:
        tally = Tally()
        with create_checked(location) as writer:
            footer = writer.footer = {"documents": 0, "bytes": 0, "batches": []}

            def prepared() -> Iterator[Texts]:
                for texts in self.texts(sampled, tally):
                    if not sizes(texts).all() and not len(texts := take(texts, np.flatnonzero(sizes(texts)))):
                        continue
                    footer["documents"] += len(texts)
                    footer["bytes"] += int(sizes(texts).sum())
                    texts = self.finder.prepare(texts, tally.mended)
                    if self.finder.trainer == "library":  # which takes no counts, so the text is kept for it
                        data, offsets = buffers(texts)
                        footer["batches"].append([writer.size, len(texts), int(offsets[-1] - offsets[0])])
                        writer.write(offsets - offsets[0])
                        writer.write(data[offsets[0] : offsets[-1]])
                    yield texts

            try:
                _store(writer, self.finder.count(prepared()))
            except TextRefused as error:
                raise ShardmillError(f"{sampled.unit}: {error}") from error
            footer["tally"] = tally.to_json()
        return footer


@dataclass(frozen=True)
class Sum:
    files: Sequence[CountFile]
    folder: Location

    def __call__(self, buckets: range) -> tuple[CountFile, NDArray[np.int64]]:
        """Also returns rows of (a count, the pieces that have it, their bytes)."""
        from shardmill.tokenizer.training.counts import PieceCounter

        counter = PieceCounter()
        for file in self.files:
            counter.add_counts(file.read(buckets.start, buckets.stop))
        location = (
            self.folder
            / f"{fingerprint([file.location.name for file in self.files], buckets.start, buckets.stop)}.sums"
        )
        with create_checked(location) as writer:
            counts = _store(writer, counter)
        values, groups, pieces = np.unique(counts.counts, return_inverse=True, return_counts=True)
        size = np.bincount(groups, np.diff(counts.bounds), len(values)).astype(np.int64)
        return _count_file(location, writer.footer), np.stack([values, pieces, size], axis=1)


def sum_counts(runner: Runner, files: Sequence[CountFile], most_bytes: int) -> tuple["Counts", dict[str, int]]:
    """The pieces seen at least n times, for the least n at which they fit in `most_bytes`; and what was dropped."""
    from shardmill.tokenizer.training.counts import Counts

    size = sum(int(file.starts[1, -1]) for file in files)
    step = max(1, BUCKETS >> (size // SUMMED_BYTES).bit_length())
    tasks = [range(first, first + step) for first in range(0, BUCKETS, step)]
    folder = files[0].location.parent
    summed = runner.results(Sum(files, folder), tasks, Load(remote=folder.remote, light=len(tasks) <= 4))
    table = np.concatenate([rows for _, rows in summed])
    table = table[np.argsort(-table[:, 0], kind="stable")]
    too_many = np.cumsum(table[:, 2]) > most_bytes
    least = int(table[too_many.argmax(), 0]) + 1 if too_many.any() else 1
    dropped = table[table[:, 0] < least]

    kept = []
    for file, _ in summed:
        counts = file.read()
        kept.append(counts.select(np.flatnonzero(counts.counts >= least)) if least > 1 else counts)
        file.location.delete()
    lengths = np.concatenate([np.diff(one.bounds) for one in kept])
    counts = Counts(
        np.concatenate([one.text for one in kept]), starts_of(lengths), np.concatenate([one.counts for one in kept])
    )
    report = {"pieces": len(lengths), "least_count": least, "dropped_pieces": int(dropped[:, 1].sum())}
    return counts, report | {"dropped_occurrences": int((dropped[:, 0] * dropped[:, 1]).sum())}
