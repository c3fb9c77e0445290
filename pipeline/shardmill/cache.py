"""The per-user folder for things that can be computed again: machine code, character classes and scores."""

import functools
import hashlib
import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.storage import Location, locate
from shardmill.storage.checked import read_arrays, write_arrays
from shardmill.storage.store import get_or_make

T = TypeVar("T")


@functools.cache
def cache_folder() -> Path | None:
    """The first usual place that can be written, if any."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    shared = Path(tempfile.gettempdir(), f"shardmill-cache-{os.getuid()}")
    for folder in (Path(os.environ.get("SHARDMILL_CACHE") or Path(home, "shardmill")), shared):
        with suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            # Machine code is loaded from here, so a folder that another user put in /tmp will not do.
            if folder != shared or folder.lstat().st_uid == os.getuid():
                return folder
    return None


def cached_object(name: str, compute: Callable[[], T]) -> T:
    """As `cached_array`, for anything that can be pickled. `name` must change with the code that makes it."""
    return pickle.loads(cached_array(name, lambda: np.frombuffer(pickle.dumps(compute()), np.uint8)).data)


@functools.cache
def source_digest() -> str:
    """Of all of shardmill's code."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def cached_array(name: str, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
    """The array stored under `name`, computed and stored first if it is absent or damaged."""
    folder = cache_folder()
    if folder is None:
        return compute()

    def make(location: Location) -> NDArray[Any]:
        value = np.ascontiguousarray(compute())
        with suppress(ShardmillError):  # a full cache costs time, and never the job
            write_arrays(location, {}, {"value": value})
        return value

    return get_or_make(locate(folder / name), lambda location: read_arrays(location).arrays["value"], make).value
