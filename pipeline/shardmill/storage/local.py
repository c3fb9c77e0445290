"""Files on a disk that this machine has mounted."""

import errno
import fcntl
import os
import re
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import BinaryIO, ClassVar

from shardmill.errors import Interruption, ShardmillError
from shardmill.storage.base import Borrow, Entry, Location, MissingFile, Sink
from shardmill.storage.direct import FileReader, FileWriter

# Hex digits only, so that readers which look for "train" or "val" in a name never pick one up.
TEMPORARY = re.compile(r"\.shardmill-[0-9a-f]{32}\.tmp")


def _lock(descriptor: int) -> bool:
    """False if another process holds the file. A file system without locks cannot say so."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EAGAIN, errno.EACCES)
    return True


@contextmanager
def _temporary(folder: str) -> Iterator[tuple[str, int]]:
    """A new file's path and descriptor. It is locked while its writer lives, and removed unless it is renamed."""
    while True:
        os.makedirs(folder, exist_ok=True)
        path = os.path.join(folder, f".shardmill-{uuid.uuid4().hex}.tmp")
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            if _lock(descriptor) and os.path.exists(path):  # else `tidy` took it in the instant before the lock
                yield path, descriptor
                return
        finally:
            with suppress(OSError):
                os.unlink(path)
            os.close(descriptor)


def modified(version: str) -> str:
    """Without the change time, which new permissions or a link also move."""
    return version.partition(":")[0]


def _flush_names(folder: str) -> None:
    with suppress(OSError):  # some file systems cannot
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class LocalLocation(Location):
    remote: ClassVar[bool] = False

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise Interruption(
                    f"The disk is full: cannot write {self}. Free some space and run the same command again; "
                    "finished work is kept."
                ) from error
            missing = verb == "read" and error.errno in (errno.ENOENT, errno.ENOTDIR)
            raise (MissingFile if missing else ShardmillError)(
                f"Cannot {verb} {self}: {error.strerror or error}. Check the path and its permissions."
            ) from error

    def _entry(self, status: os.stat_result) -> Entry:
        """The version has the change time too, which no program can set back."""
        return Entry(self, status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}")

    def stat(self) -> Entry | None:
        with suppress(MissingFile), self._explained("read"):
            status = os.stat(self.url)
            return self._entry(status) if stat.S_ISREG(status.st_mode) else None
        return None

    def read(self, start: int = 0, stop: int | None = None, version: str | None = None) -> bytes:
        with self._explained("read"), open(self.url, "rb") as file:
            if version is not None and self._entry(os.fstat(file.fileno())).version != version:
                raise self.changed()
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    @contextmanager
    def lending(self) -> Iterator[Borrow]:
        with self._explained("read"), open(self.url, "rb", buffering=0) as file:
            yield FileReader(file.fileno()).borrow

    def open(self, entry: Entry) -> BinaryIO:
        self.read(0, 0, entry.version)
        return open(self.url, "rb", buffering=0)

    def walk(self, depth: int | None = None) -> Iterator[Entry]:
        return self._walk(depth, frozenset())

    def _walk(self, depth: int | None, above: frozenset[str]) -> Iterator[Entry]:
        real = os.path.realpath(self.url)
        if depth == 0 or real in above or not os.path.isdir(real):  # `above` stops a loop of links
            return
        with self._explained("list"):
            items = list(os.scandir(self.url))
        for item in items:
            inner = self / item.name
            if item.is_dir():
                yield from inner._walk(depth and depth - 1, above | {real})
            elif entry := inner.stat():
                yield entry
            elif item.is_symlink():
                yield Entry(inner, -1, "broken link")  # reading it fails and names it, so it is not lost silently

    @contextmanager
    def create(self, durable: bool = False, uncached: bool = False) -> Iterator[Sink]:
        with self._explained("write"), _temporary(self.parent.url) as (path, descriptor):
            with FileWriter(descriptor) if uncached else open(descriptor, "wb", closefd=False) as writer:
                yield writer
            os.close(os.dup(descriptor))  # closing a copy reports late errors, and keeps the lock
            if durable:
                os.fsync(descriptor)
            os.replace(path, self.url)
            if durable:
                _flush_names(self.parent.url)

    def move(self, target: Location) -> None:
        with self._explained("move"):
            os.makedirs(target.parent.url, exist_ok=True)
            os.replace(self.url, target.url)
            _flush_names(target.parent.url)

    def delete(self) -> None:
        with self._explained("delete"), suppress(FileNotFoundError):
            os.unlink(self.url)

    def tidy(self, ours: Callable[[str], bool]) -> None:
        with suppress(OSError):
            for name in filter(TEMPORARY.fullmatch, os.listdir(self.url)):
                with suppress(OSError), open((self / name).url, "r+b") as file:
                    if _lock(file.fileno()):  # else its writer is alive, in a job that shares the work folder
                        os.unlink(file.name)

    def prune(self) -> None:
        with suppress(OSError):
            os.rmdir(self.url)
