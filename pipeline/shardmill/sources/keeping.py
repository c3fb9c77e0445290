"""Keeps what extraction and the filters made of a unit, so that a job with several passes pays for them once."""

import pickle
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardmill.hashing import fingerprint
from shardmill.sources.ledger import Ledger
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import Documents
from shardmill.storage import Location
from shardmill.storage.checked import create_checked, read_array, read_footer
from shardmill.storage.store import get_or_make

Batches = Generator[Documents, None, None]
FirstSteps = Callable[[Unit, Tally, Ledger], Iterator[Documents]]


def place_of(unit: Unit) -> Location | None:
    view = unit.view
    if view.keeping is None or view.extra_columns or unit.max_documents or unit.window_rows or unit.window_start:
        return None
    first = replace(unit, view=replace(view, steps=view.first_steps, holdout=None, verdicts=None, cuts=()))
    return view.keeping.folder / f"{fingerprint(first.key, repr(view.keeping.holdout), view.keeping.columns)}.kept"


def _write(first_steps: FirstSteps, unit: Unit, location: Location) -> dict[str, Any]:
    with create_checked(location) as writer:
        tally, removed, ends = Tally(), list[Any](), [0]
        for batch in first_steps(unit, tally, ledger := Ledger(tally, removed.append)):
            ledger.end_batch()
            writer.write(pickle.dumps((batch, tally, removed)))
            ends.append(writer.size)
            tally.restore({})
            removed.clear()
        writer.footer = {"ends": ends}
    return writer.footer


def kept_batches(location: Location, first_steps: FirstSteps, unit: Unit, tally: Tally, ledger: Ledger) -> Batches:
    """As `first_steps` gives them."""
    ends = get_or_make(location, partial(read_footer, check_all=True), partial(_write, first_steps, unit)).value["ends"]
    for start, size in zip(ends, np.diff(ends).tolist(), strict=False):
        batch, own, removed = pickle.loads(read_array(location, start, size, np.uint8).data)
        total = replace(Tally.sum([tally, own]), size=tally.size + own.size, next_number=own.next_number)
        tally.restore(total.to_json() | {"held_out": tally.held_out, "unwanted": tally.unwanted})
        ledger.add_removed(removed)
        yield batch
