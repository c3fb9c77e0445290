"""What every kind of storage offers."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, BinaryIO, ClassVar, NamedTuple, Protocol, Self, cast

from shardmill.errors import ShardmillError


@dataclass(frozen=True)
class Access:
    """How to reach an S3 service. It never holds a secret, so it can be stored and shown."""

    endpoint_url: str | None = None
    profile: str | None = None
    anonymous: bool = False
    requester_pays: bool = False


Borrow = Callable[[int, int], memoryview]


class Sink(Protocol):
    def write(self, data: Any, /) -> object: ...


class Entry(NamedTuple):
    """A file as it was when listed. `version` changes whenever its content does."""

    location: "Location"
    size: int
    version: str

    def check_unchanged(self) -> None:
        """Reads of a remote file name its version, so only a local one can change unseen."""
        if not self.location.remote and self.location.stat() != self:
            raise self.location.changed()


class MissingFile(ShardmillError):
    """Nothing is stored at a location."""


@dataclass(frozen=True)
class Location(ABC):
    """A file or folder."""

    url: str
    remote: ClassVar[bool] = True

    def __truediv__(self, name: str) -> Self:
        return replace(self, url=f"{self.url.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> Self:
        return replace(self, url=self.url.rpartition("/")[0] or "/")

    def relative(self, inner: "Location") -> str:
        return inner.url[len(self.url) :].lstrip("/")

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None, version: str | None = None) -> bytes:
        """A range of bytes, short if the file ends first. With `version`, fails if the file has changed."""

    def lending(self) -> AbstractContextManager[Borrow]:
        """For many reads of ranges, whose bytes are good only until this thread's next."""
        return nullcontext(lambda start, stop: memoryview(self.read(start, stop)))

    def stat(self) -> Entry | None:
        """The file here, or None if there is none or it is a folder."""
        raise NotImplementedError

    def walk(self, depth: int | None = None) -> Iterator[Entry]:
        """Every file below this folder, or those at most `depth` levels down, in no fixed order."""
        raise NotImplementedError

    def create(self, durable: bool = False, uncached: bool = False) -> AbstractContextManager[Sink]:
        """A file that appears, whole, only when the block ends without an error.

        A `durable` file also survives a power cut that comes right after. Others may then be found cut short.
        An `uncached` one is not worth the system's memory, as it is not read soon, or only in large stretches.
        """
        raise NotImplementedError

    def delete(self) -> None:
        """Remove the file if it exists."""
        raise NotImplementedError

    @classmethod
    def delete_many(cls, files: Sequence[Self]) -> None:
        for file in files:
            file.delete()

    def move(self, target: Self) -> None:
        """Within one storage. A file that is there is replaced."""
        raise NotImplementedError

    def tidy(self, ours: Callable[[str], bool]) -> None:  # noqa: B027
        """Remove what killed writers left in this folder. `ours` says whether a file's name is one that we write."""

    def prune(self) -> None:  # noqa: B027
        """Remove this folder if it is empty."""

    def open(self, entry: Entry) -> BinaryIO:
        """A seekable, unbuffered view of the file as `entry` saw it."""
        return cast(BinaryIO, RangedFile(entry))

    def write(self, data: bytes, durable: bool = False) -> None:
        with self.create(durable) as sink:
            sink.write(data)

    def read_if_present(self) -> bytes | None:
        try:
            return self.read()
        except MissingFile:
            return None

    def unshared(self, who: str) -> ShardmillError:
        return ShardmillError(
            f"{who} does not see the same {self} as the driver. On a cluster, use s3:// with the same endpoint and "
            "rights everywhere, or a folder that every node mounts at the same path."
        )

    def changed(self) -> ShardmillError:
        return ShardmillError(f"{self} changed while the job was reading it. Run the job when its input is at rest.")


class RangedFile(io.RawIOBase):
    """A remote file in which each read is one ranged request."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.entry.size)[whence]
        return self.position

    def read(self, size: int = -1) -> bytes:
        stop = self.entry.size if size < 0 else min(self.entry.size, self.position + size)
        if stop <= self.position:
            return b""
        data = self.entry.location.read(self.position, stop, self.entry.version)
        self.position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
