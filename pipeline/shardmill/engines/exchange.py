"""Sends rows from each of some tasks to each of some others, through the work folder.

Every file's name follows from the exchange's key, so the driver keeps nothing. Past a few dozen receivers, rows pass a
relay, so that no task reads more than about √N parcels.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, Self, TypeVar

import pyarrow as pa
from numpy.typing import NDArray

from shardmill.engines import Load
from shardmill.engines.runner import Runner, take_until
from shardmill.hashing import fingerprint
from shardmill.storage import Location
from shardmill.storage.checked import CheckedWriter, create_checked, read_footer
from shardmill.storage.parcels import FETCHES, Outbox, Parcel, receive, send
from shardmill.storage.store import get_or_make
from shardmill.texts import as_numpy, integers

MOST_DIRECT = 32
HELD_BYTES = 128 << 20
TO = "shardmill receiver"
Footer = dict[str, Any]
Addressed = tuple[Any, NDArray[Any]]  # a table, and each row's receiver
T = TypeVar("T")


class SendTask(NamedTuple, Generic[T]):
    """A sender's number, and what it reads, which names the task in messages."""

    number: int
    what: T

    def __str__(self) -> str:
        return str(self.what)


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


def _parcels(number: int, locations: list[Location]) -> list[Parcel]:
    with ThreadPoolExecutor(FETCHES if locations and locations[0].remote else 1) as pool:
        return [one for parcels in pool.map(partial(parcels_for, number), locations) for one in parcels]


def in_turn(parcels: Iterable[Parcel]) -> Iterator[list[Any]]:
    """Their tables, about HELD_BYTES at a time."""
    left = iter(parcels)
    while some := take_until(left, lambda one: one.stop - one.start, HELD_BYTES):
        yield receive(some)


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

    def send(self, sender: int, rows: Callable[[Footer], Iterable[Addressed]]) -> Footer:
        """A task. `rows` may put notes in the footer that it is given."""

        def write(writer: CheckedWriter) -> Footer:
            footer: Footer = {"outbox": []}
            for table, receivers in rows(footer):
                table = table if self.width == 1 else table.append_column(TO, integers(receivers))
                footer["outbox"] += send(writer, table, receivers // self.width)
            return footer

        return {key: value for key, value in stored(self._location(sender), write).items() if key != "outbox"}

    def _send_table(self, rows_of: Callable[[int], Addressed], sender: int) -> None:
        self.send(sender, lambda _: [rows_of(sender)])

    def _relay(self, place: tuple[int, int]) -> None:
        def write(writer: CheckedWriter) -> Footer:
            senders = range(self.senders)[first_sender : first_sender + self.width]
            outbox: Outbox = []
            for tables in in_turn(_parcels(group, list(map(self._location, senders)))):
                table = pa.concat_tables(tables)
                outbox += send(writer, table.drop_columns(TO), as_numpy(table[TO]))
            return {"outbox": outbox}

        first_sender, group = place
        stored(self._location("relay", *place), write)

    def run(self, runner: Runner, rows_of: Callable[[int], Addressed], load: Load) -> None:
        runner.results(partial(self._send_table, rows_of), range(self.senders), load)
        self.relay(runner, load)

    def relay(self, runner: Runner, load: Load) -> None:
        """Once all have sent."""
        if (width := self.width) > 1:
            groups = range(-(-self.receivers // width))
            runner.results(
                self._relay, [(first, one) for first in range(0, self.senders, width) for one in groups], load
            )

    def parcels(self, receiver: int) -> list[Parcel]:
        """Of its rows, in the senders' order."""
        if (width := self.width) == 1:
            return _parcels(receiver, list(map(self._location, range(self.senders))))
        relays = [self._location("relay", first, receiver // width) for first in range(0, self.senders, width)]
        return _parcels(receiver, relays)

    def receive(self, receiver: int) -> list[Any]:
        return receive(self.parcels(receiver))
