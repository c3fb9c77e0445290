"""The layout as it is stored, so that any shard can be made again."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.errors import DamagedFile, ShardmillError
from shardmill.mixture.grid import Grid
from shardmill.mixture.order import SLICE
from shardmill.records import to_json
from shardmill.sources.units import Tally
from shardmill.stages.accounts import Account
from shardmill.stages.layout import Layout, Section, Use
from shardmill.stages.part_maker import NO_TOKENS
from shardmill.stages.reads import FORMATS, WIDTH, Read, unit_from_row, unit_to_row
from shardmill.storage import Location
from shardmill.storage.checked import Arrays, read_arrays, write_arrays

if TYPE_CHECKING:
    from shardmill.sources.inputs import Input

FORMAT_VERSION = 3  # which added packing


def save_layout(layout: Layout, location: Location) -> None:
    grids = {grid: number for number, grid in enumerate(dict.fromkeys(use.grid for use in layout.uses))}
    uses = [
        [*unit_to_row(use.source, use.unit), use.documents, use.tokens, grids[use.grid], use.is_opening]
        for use in layout.uses
    ]
    notes = {
        "format_version": FORMAT_VERSION if layout.pack else 2,
        "shard_tokens": layout.shard_tokens,
        "accounts": [_account_notes(one) for one in layout.accounts],
        "sections": [{name: getattr(one, name) for name in _SECTION_FIELDS} for one in layout.sections],
        "grids": to_json(list(grids)),
        "pack": layout.pack,
    }
    arrays = {"uses": np.array(uses, "<i8"), "reads": np.array([read.to_row() for read in layout.reads], "<i8")}
    arrays |= {f"slices {at}": one.slices.view(np.uint8) for at, one in enumerate(layout.sections)}
    arrays |= {f"groups {at}": one.groups for at, one in enumerate(layout.sections) if one.groups is not None}
    write_arrays(location, notes, arrays)


_SECTION_FIELDS = [name for name in Section.__dataclass_fields__ if name not in ("slices", "groups")]


def load_layout(location: Location, inputs: Sequence["Input"], validation_shards: int) -> Layout | None:
    """None if it is absent or damaged."""
    try:
        notes, arrays = stored = read_arrays(location)
    except DamagedFile:
        return None
    if notes["format_version"] > FORMAT_VERSION:
        raise ShardmillError(f"{location} was written in a newer format. Upgrade shardmill.")
    if notes["format_version"] == 1:
        return _from_release_1(stored, inputs, validation_shards)
    grids, uses = [Grid.of(**grid) for grid in notes["grids"]], []
    for row in arrays["uses"].tolist():
        documents, tokens, grid, is_opening = row[WIDTH:]
        uses.append(Use(*unit_from_row(row[:WIDTH], inputs), documents, tokens, grids[grid], bool(is_opening)))
    return Layout(
        notes["shard_tokens"],
        [_account(*pair) for pair in zip(notes["accounts"], inputs, strict=True)],
        [
            Section(arrays[f"slices {at}"].view(SLICE), **one, groups=arrays.get(f"groups {at}"))
            for at, one in enumerate(notes["sections"])
        ],
        uses,
        [Read.from_row(row, inputs) for row in arrays["reads"].tolist()],
        notes.get("pack"),
    )


def _account_notes(account: Account) -> dict[str, Any]:
    units = [[unit_to_row(0, unit), to_json(tally)] for unit, tally in account.units]
    return vars(account) | {"tally": account.tally.to_json(), "units": units}


def _account(stored: dict[str, Any], source: "Input") -> Account:
    fields: dict[str, Any] = stored | {"tally": Tally.from_json(stored["tally"]), "noted": Counter(stored["noted"])}
    fields["units"] = [(unit_from_row(row, [source])[1], Tally.from_json(tally)) for row, tally in stored["units"]]
    return Account(**fields)


def _from_release_1(stored: Arrays, inputs: Sequence["Input"], validation_shards: int) -> Layout:
    notes, arrays = stored
    uses, accounts = [], []
    for source, documents, tokens, kind, file_number, files, *bounds in arrays["uses"].tolist():
        size, start, stop, first_row, rows, cap = bounds
        stop_row = first_row + rows if rows >= 0 else -1
        unit = [FORMATS.index(notes["formats"][kind]), file_number, files, False, size, start, stop, first_row]
        unit += [stop_row, rows]
        uses.append(Use(*unit_from_row([source, *unit, cap, 0, -1], inputs), documents, tokens, is_opening=True))
    for source in notes["sources"]:
        tally = Tally.from_json(source["tally"])
        noted = Counter({NO_TOKENS: tally.skipped.pop(NO_TOKENS, 0)})
        unused = tally.documents - noted[NO_TOKENS] - source["documents"]
        accounts.append(Account(tally, noted, not_needed=max(0, unused), repeats=max(0, -unused)))
    targets = [source["target"] for source in notes["sources"]]
    section = Section(
        arrays["slices"].view(SLICE), notes["tokens"], notes["dropped_tokens"], validation_shards, targets
    )
    return Layout(notes["shard_tokens"], accounts, [section], uses, from_release_1=True)
