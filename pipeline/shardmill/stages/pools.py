"""The order in which a source is used up, as pools of units. It depends on the source alone, and not on the need.

A need takes whole pools, and then the documents with the lowest keys of the next. So it holds a smaller need's
documents. A small source is one pool. A large one starts with pools of short stretches from all over it.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardmill.hashing import evenly
from shardmill.log import log
from shardmill.sources.units import Unit
from shardmill.stages.catalog import Catalog

READ_IN_FULL = 4 << 30
STRETCHES = 1024  # in a pool
STRETCH_BYTES = 1 << 20
UNITS_IN_POOL = 64
# A pool of units that cannot be divided is read by windows of rows if it is larger than this many READ_IN_FULL.
# With fewer than STRETCHES units their openings are a poor sample, so more reading is accepted.
MOST_WITH_MANY_UNITS, MOST_WITH_FEW_UNITS = 2, 16
WINDOW_ROWS = (0, 256, 2048, 16384, None)
USUAL_ROW_BYTES = 4000


def _in_order(units: Sequence[Unit]) -> list[Unit]:
    return sorted(units, key=lambda unit: unit.place)


def _in_pools(units: Sequence[Unit], size: int) -> Iterator[list[Unit]]:
    return (_in_order(units[at : at + size]) for at in range(0, len(units), size))


def _windows(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    for first, stop in itertools.pairwise(WINDOW_ROWS):
        assert first is not None
        pool = []
        for unit in units:
            row_bytes = unit.size / unit.rows if unit.rows else USUAL_ROW_BYTES
            size = (unit.size if stop is None else min(unit.size, stop * row_bytes)) - first * row_bytes
            if unit.rows is None or first < unit.rows:
                pool.append(
                    replace(unit, window_start=first, window_rows=stop and stop - first, size=max(1, int(size)))
                )
        if pool:
            yield pool


def is_one_pool(catalog: Catalog) -> bool:
    return bool(catalog.source.max_documents) or catalog.estimated_bytes() <= READ_IN_FULL


def pools(catalog: Catalog) -> Iterator[list[Unit]]:
    """Files are opened only as the pools reach them."""
    if is_one_pool(catalog):
        yield catalog.units()
        return
    files = evenly(catalog.wholes)
    units = evenly(list(itertools.chain(*catalog.cut(_in_order(files[:STRETCHES])))))
    spread = _in_order(units[:STRETCHES])
    stretches = evenly(list(itertools.chain(*catalog.cut(spread, STRETCH_BYTES))))
    most = READ_IN_FULL * (MOST_WITH_MANY_UNITS if len(stretches) >= STRETCHES else MOST_WITH_FEW_UNITS)
    if sum(unit.size for unit in stretches[:STRETCHES]) > most:
        log.warning(
            f"The files of source {catalog.source.name} can only be read from their starts, or a large row group's. "
            f"So a small share of it comes from the openings of {len(spread):,} units, which is fair unless they are "
            "sorted inside."
        )
        yield from _windows(spread)
    else:
        yield from _in_pools(stretches, STRETCHES)
    yield from _in_pools(units[STRETCHES:], UNITS_IN_POOL)
    for group in _in_pools(files[STRETCHES:], STRETCHES):
        yield from _in_pools(evenly(list(itertools.chain(*catalog.cut(group)))), UNITS_IN_POOL)
