"""What a step needs that is too large to travel with each unit: a model, a function, the evaluation items."""

import functools
import tempfile
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from shardmill.errors import ShardmillError, first_line
from shardmill.storage import Location
from shardmill.storage.checked import STEP, create_checked, read_array, read_footer
from shardmill.storage.store import get_or_make

_loading = threading.Lock()


@dataclass(frozen=True)
class Asset:
    """The driver holds its value. A worker loads it once, from a copy in the work folder."""

    key: str
    copy: Location
    load: Callable[[str], Any]  # from a local file
    held: Any = field(default=None, compare=False, repr=False)
    chunks: Callable[[], Iterable[bytes]] | None = field(default=None, compare=False, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Asset, (self.key, self.copy, self.load)

    @property
    def value(self) -> Any:
        if self.held is not None:
            return self.held
        with _loading:
            return _fetched(self)

    def publish(self) -> None:
        def write(location: Location) -> dict[str, Any]:
            assert self.chunks is not None
            with create_checked(location) as writer:
                for chunk in self.chunks():
                    writer.write(chunk)
                writer.footer = {"size": writer.size}
            return writer.footer

        get_or_make(self.copy, functools.partial(read_footer, check_all=True), write)


def make_asset(
    key: str, folder: Location, value: Any, chunks: Callable[[], Iterable[bytes]], load: Callable[[str], Any]
) -> Asset:
    """`load` gives the value again from a file of the chunks."""
    return Asset(key, folder / f"{key}.asset", load, value, chunks)


def _unpickle(path: str) -> Any:
    import pickle

    with open(path, "rb") as file:
        return pickle.load(file)


def pickled_asset(key: str, folder: Location, value: Any) -> Asset:
    def chunks() -> list[bytes]:
        import cloudpickle

        try:
            return [cloudpickle.dumps(value)]
        except Exception as error:  # whatever the objects that a function refers to raise
            raise ShardmillError(
                f"{value!r} cannot be sent to Ray's workers: {first_line(error)}. Name it as `my_module:function`, or "
                "set execution.engine=inline."
            ) from error

    return make_asset(key, folder, value, chunks, _unpickle)


@functools.lru_cache(16)
def _fetched(asset: Asset) -> Any:
    size = read_footer(asset.copy)["size"]
    with tempfile.NamedTemporaryFile(prefix="shardmill-asset-") as file:
        for start in range(0, size, STEP):
            file.write(read_array(asset.copy, start, min(STEP, size - start), "u1").data)
        file.flush()
        return asset.load(file.name)
