"""Sends rows from each of some tasks to each of some others, through the work folder.

Every file's name follows from the exchange's key, so the driver keeps nothing. Past a few dozen receivers, rows pass a
relay, so that no task reads more than about √N parcels.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import pyarrow as pa
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.engines.runner import Runner
from shardmill.hashing import fingerprint
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.parcels import FETCHES, Outbox, Parcel, receive, send
from shardmill.storage.store import get_or_make
from shardmill.texts import integers

MOST_DIRECT = 32
TO = "shardmill receiver"
Footer = dict[str, Any]
Addressed = tuple[Any, NDArray[Any]]  # a table, and each row's receiver


def stored(location: Location, write: Callable[[CheckedWriter], Footer]) -> Footer:
    """Writes a checked file, unless it is there."""

    def make(location: Location) -> Footer:
        with create_checked(location) as writer:
            writer.footer = write(writer)
        return writer.footer

    return get_or_make(location, partial(read_footer, check_all=True), make).value


def parcels_for(number: int, location: Location) -> list[Parcel]:
    """Of a file whose footer has an outbox."""
    outbox: Outbox = read_footer(location)["outbox"]
    return [Parcel(location, start, stop) for to, start, stop in outbox if to == number]


def _fetched(number: int, locations: list[Location]) -> list[Any]:
    with ThreadPoolExecutor(FETCHES if locations and locations[0].remote else 1) as pool:
        return receive([one for parcels in pool.map(partial(parcels_for, number), locations) for one in parcels])


@dataclass(frozen=True)
class Exchange:
    folder: Location
    key: str
    senders: int
    receivers: int
    width: int  # how many receivers, and how many senders, a relay serves

    @classmethod
    def of(cls, folder: Location, key: str, senders: int, receivers: int) -> Self:
        width = 1 if min(senders, receivers) <= MOST_DIRECT else math.isqrt(receivers - 1) + 1
        return cls(folder, fingerprint(key, width), senders, receivers, width)

    def _location(self, *name: str | int) -> Location:
        return self.folder / f"{fingerprint(self.key, *name)}.sent"

    def _send(self, rows_of: Callable[[int], Addressed], sender: int) -> None:
        def write(writer: CheckedWriter) -> Footer:
            table, receivers = rows_of(sender)
            table = table if self.width == 1 else table.append_column(TO, integers(receivers))
            return {"outbox": send(writer, table, receivers // self.width)}

        stored(self._location(sender), write)

    def _relay(self, place: tuple[int, int]) -> None:
        def write(writer: CheckedWriter) -> Footer:
            senders = range(self.senders)[first_sender : first_sender + self.width]
            if not (tables := _fetched(group, list(map(self._location, senders)))):
                return {"outbox": []}
            table = pa.concat_tables(tables)
            return {"outbox": send(writer, table.drop_columns(TO), table[TO].to_numpy())}

        first_sender, group = place
        stored(self._location("relay", *place), write)

    def run(self, runner: Runner, rows_of: Callable[[int], Addressed], load: Load) -> None:
        runner.results(partial(self._send, rows_of), range(self.senders), load)
        if (width := self.width) > 1:
            groups = range(-(-self.receivers // width))
            runner.results(
                self._relay, [(first, one) for first in range(0, self.senders, width) for one in groups], load
            )

    def receive(self, receiver: int) -> list[Any]:
        """Its rows, in the senders' order."""
        if (width := self.width) == 1:
            return _fetched(receiver, list(map(self._location, range(self.senders))))
        relays = [self._location("relay", first, receiver // width) for first in range(0, self.senders, width)]
        return _fetched(receiver, relays)
