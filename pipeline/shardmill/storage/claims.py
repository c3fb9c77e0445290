"""Keeps two live runs off one output, without letting a killed run block the next."""

import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.log import log
from shardmill.storage.base import Location, MissingFile
from shardmill.storage.s3 import Conflict, S3Location, Unsupported

NAME = "_claim"
BEAT = 3.0
PATIENCE = 15.0  # a claim that has not been renewed for this long is a dead run's


def _taken(folder: Location) -> ShardmillError:
    return ShardmillError(f"Another run is writing to {folder}. Wait for it, stop it, or choose another output.path.")


@contextmanager
def _lock(folder: Location) -> Iterator[Callable[[], None]]:
    """The system frees the lock when its holder dies."""
    path = (folder / NAME).url
    while True:
        try:
            os.makedirs(folder.url, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ShardmillError(
                f"Cannot write to {folder}: {error.strerror}. Check output.path and its disk."
            ) from error
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                os.close(descriptor)
                raise _taken(folder) from None
            log.warning(f"The file system of {folder} has no locks. Take care that no other run writes there.")
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.stat(path)):  # else its last holder has just removed it
                break
        os.close(descriptor)
    try:
        yield lambda: None
    finally:
        with suppress(OSError):
            os.unlink(path)
        os.close(descriptor)


def _this_machine() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return boot.read().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return socket.gethostname()


def _known_dead(holder: dict[str, Any]) -> bool:
    if holder.get("machine") == _this_machine():
        try:
            os.kill(holder["process"], 0)
        except OSError as error:
            return error.errno == errno.ESRCH
    return False


class _Lease:
    """An object that its holder rewrites every few seconds. Each write is conditional on the one before."""

    def __init__(self, folder: S3Location) -> None:
        self.folder, self.file = folder, folder / NAME
        self.holder = {"run": uuid.uuid4().hex, "machine": _this_machine(), "process": os.getpid()}
        self.tag: str | None = None
        self.lost = False
        self.has_conditions = True
        self.released = threading.Event()

    def _current(self) -> tuple[dict[str, Any], str | None]:
        try:
            found = self.file.call("get_object", Key=self.file.key)
        except MissingFile:
            return {}, None
        with suppress(ValueError, TypeError):
            return dict(json.loads(found["Body"])), found["ETag"]
        return {}, found["ETag"]

    def _put(self, condition: dict[str, str]) -> None:
        body = json.dumps(self.holder | {"time": time.time()}).encode()
        self.tag = self.file.call("put_object", Key=self.file.key, Body=body, **condition)["ETag"]

    def _obeys_conditions(self) -> bool:
        try:
            self._put({"IfNoneMatch": "*"})  # which must fail, now that the claim is there
        except (Conflict, Unsupported) as refusal:
            return isinstance(refusal, Conflict)
        return False

    def _write(self) -> bool:
        condition = {"IfMatch": self.tag} if self.tag else {"IfNoneMatch": "*"}
        try:
            self._put(condition if self.has_conditions else {})
        except Unsupported:
            self.has_conditions = False
            self._put({})
        except (Conflict, MissingFile):
            holder, self.tag = self._current()
            return holder.get("run") == self.holder["run"]  # a retry conflicts with an attempt whose answer was lost
        return True

    def acquire(self) -> None:
        holder, self.tag = self._current()
        if self.tag and not _known_dead(holder):
            log.info(f"{self.folder} is claimed. Watching for {PATIENCE:.0f} s to see whether that run is alive.")
            deadline = time.monotonic() + PATIENCE
            while self.tag and time.monotonic() < deadline:
                time.sleep(BEAT / 3)
                if (tag := self._current()[1]) not in (None, self.tag):
                    raise _taken(self.folder)
                self.tag = tag
        if not self._write():
            raise _taken(self.folder)
        if not self._obeys_conditions():
            log.warning(
                f"The service of {self.folder} ignores conditional writes, so two runs that start together are not "
                "kept apart. Take care that no other run writes there."
            )

    def renew(self) -> None:
        while not self.lost and not self.released.wait(BEAT):
            with suppress(ShardmillError):  # the storage is away; the job will notice that by itself
                self.lost = not self._write()

    def check(self) -> None:
        if self.lost:
            raise ShardmillError(
                f"Another run took over {self.folder} while this one was stalled. Let that one finish."
            )


@contextmanager
def claim(folder: Location) -> Iterator[Callable[[], None]]:
    """Also proves that the folder can be written. Gives a function that raises if the claim has been lost."""
    if not isinstance(folder, S3Location):
        with _lock(folder) as check:
            yield check
        return
    lease = _Lease(folder)
    lease.acquire()
    renewer = threading.Thread(target=lease.renew, daemon=True)
    renewer.start()
    try:
        yield lease.check
    finally:
        lease.released.set()
        renewer.join(1)
        if not lease.lost:
            with suppress(ShardmillError):
                lease.file.delete()
