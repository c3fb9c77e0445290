"""Large local files go past the page cache, where the disk is fast enough. Filling fresh pages of that cache takes more
CPU time than hashing does, while a direct transfer takes almost none."""

import errno
import fcntl
import mmap
import os
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

DIRECT = getattr(os, "O_DIRECT", 0)
PAGE = 4096
BUFFER_BYTES = 2 << 20
WRITES_IN_FLIGHT = 4
LEAST_DIRECT_READ = LEAST_UNLOCKED_COPY = 1 << 17
# A disk that keeps its writers waiting for longer than this is better served by the cache.
FREE_WAIT, WAIT_PER_BYTE = 1.0, 1e-9

_spare_buffers: list[memoryview] = []
_own = threading.local()


def _aligned(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError, AttributeError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _set_direct(descriptor: int, on: bool) -> bool:
    """False if the file system cannot."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | DIRECT if on else flags & ~DIRECT)
    except OSError:
        return False
    return bool(DIRECT)


@dataclass
class _Disk:
    written: int = 0
    waited: float = 0

    @property
    def keeps_up(self) -> bool:
        return self.waited < FREE_WAIT + self.written * WAIT_PER_BYTE


_disks: dict[int, _Disk] = {}


class FileWriter:
    """Full buffers are written in the background, while the caller fills the next."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._disk = descriptor, _disks.setdefault(os.fstat(descriptor).st_dev, _Disk())
        self._thread = ThreadPoolExecutor(1)
        self._writing: deque[tuple[Future[None], memoryview]] = deque()
        self._buffer, self._filled = self._free_buffer(), 0
        self._is_direct: bool | None = None  # until the first buffer is full

    def _free_buffer(self) -> memoryview:
        if len(self._writing) >= WRITES_IN_FLIGHT or (self._writing and self._writing[0][0].done()):
            began = time.monotonic()
            self._writing[0][0].result()
            self._disk.waited += time.monotonic() - began
            return self._writing.popleft()[1]
        try:
            return _spare_buffers.pop()
        except IndexError:
            return _aligned(BUFFER_BYTES)

    def _store(self, data: memoryview) -> None:
        wanted = len(data) == BUFFER_BYTES and self._disk.keeps_up and self._is_direct is not False
        if wanted != bool(self._is_direct):
            self._is_direct = _set_direct(self._descriptor, wanted) and wanted
        self._disk.written += len(data)
        while len(data):
            try:
                data = data[os.write(self._descriptor, data) :]
            except OSError as error:
                if error.errno != errno.EINVAL or not self._is_direct:  # else it wants another alignment
                    raise
                _set_direct(self._descriptor, False)
                self._is_direct = False

    def _append(self, view: memoryview) -> None:
        room = self._buffer[self._filled : self._filled + len(view)]
        if len(view) < LEAST_UNLOCKED_COPY:
            room[:] = view
        else:
            np.frombuffer(room, np.uint8)[:] = np.frombuffer(view, np.uint8)  # NumPy lets other threads run
        self._filled += len(view)

    def write(self, data: Any) -> None:
        view = memoryview(data)
        view = view.cast("B") if view.nbytes else memoryview(b"")
        while len(view) >= (room := BUFFER_BYTES - self._filled):
            self._append(view[:room])
            view = view[room:]
            self._writing.append((self._thread.submit(self._store, self._buffer), self._buffer))
            self._buffer, self._filled = self._free_buffer(), 0
        self._append(view)

    def __enter__(self) -> "FileWriter":
        return self

    def __exit__(self, failure: type | None, *_: object) -> None:
        self._thread.shutdown(cancel_futures=failure is not None)
        if failure is None:
            for written, _buffer in self._writing:
                written.result()
            self._store(self._buffer[: self._filled])
            _spare_buffers.extend([self._buffer, *(buffer for _, buffer in self._writing)])


def _is_cached(descriptor: int, offset: int) -> bool:
    try:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # or asking would read ahead
        os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
    except (OSError, AttributeError) as error:
        return not isinstance(error, BlockingIOError)
    return True


class FileReader:
    """Its first large read decides whether to go past the cache."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_direct: bool | None = None

    def borrow(self, start: int, stop: int) -> memoryview:
        """A range, in a buffer that this thread's next call uses again."""
        first, size = start - start % PAGE, stop - start + start % PAGE + -stop % PAGE
        if len(getattr(_own, "buffer", b"")) < size:
            _own.buffer = _aligned(size + -size % BUFFER_BYTES)
        if self._is_direct is None and size >= LEAST_DIRECT_READ:
            self._is_direct = not _is_cached(self._descriptor, (start + stop) // 2) and _set_direct(
                self._descriptor, True
            )
        buffer, filled = _own.buffer[:size], 0
        if self._is_direct:
            with suppress(OSError):
                filled = os.preadv(self._descriptor, [buffer], first)
            if first + filled < stop:  # the file's end, or an alignment that the disk does not take
                _set_direct(self._descriptor, False)
                self._is_direct = False
        while first + filled < stop and (count := os.preadv(self._descriptor, [buffer[filled:]], first + filled)):
            filled += count
        return buffer[start - first : min(filled, stop - first)]
