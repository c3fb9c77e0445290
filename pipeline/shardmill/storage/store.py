"""Get or make: a stored result is named by all that decides it, and is made only if it is absent or damaged."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from numpy.typing import NDArray

from shardmill.errors import DamagedFile
from shardmill.storage.base import Location
from shardmill.storage.checked import Arrays, read_arrays, write_arrays

T = TypeVar("T")


class Stored(NamedTuple, Generic[T]):
    value: T
    reused: bool


def get_or_make(location: Location, read: Callable[[Location], T], make: Callable[[Location], T]) -> Stored[T]:
    """`read` raises DamagedFile if the result is not there, whole. `make` stores the result and returns it."""
    try:
        return Stored(read(location), reused=True)
    except DamagedFile:
        pass
    return Stored(make(location), reused=False)


def get_or_make_arrays(
    location: Location, compute: Callable[[], tuple[dict[str, Any], Mapping[str, NDArray[Any]]]]
) -> Arrays:
    """For a result that is some JSON notes and named arrays."""

    def make(location: Location) -> Arrays:
        notes, arrays = compute()
        write_arrays(location, notes, arrays)
        return Arrays(notes, dict(arrays))

    return get_or_make(location, read_arrays, make).value
