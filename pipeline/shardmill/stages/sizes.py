"""How much text a source has. Stored bytes say little of that where rows carry metadata, so some are read."""

from contextlib import closing
from typing import NamedTuple

from shardmill.engines import Load
from shardmill.hashing import evenly
from shardmill.sources.documents import read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.stages.catalog import Catalog

PROBED_UNITS = 32
PROBED_BYTES = 4 << 20  # of each


class Probe(NamedTuple):
    nominal: int  # how much of the unit's `size` was read
    text: int


def probe(unit: Unit) -> Probe:
    tally = Tally()
    with closing(read_documents(unit, tally)) as batches:
        for _ in batches:
            if unit.size > 2 * PROBED_BYTES and tally.size >= PROBED_BYTES:
                return Probe(tally.size, tally.bytes)
    return Probe(unit.size, tally.bytes)


def text_bytes(catalog: Catalog) -> float:
    """It depends on the data alone, and is exact for a few small files."""
    files = evenly(catalog.wholes)[:PROBED_UNITS]
    units = evenly([unit for units in catalog.cut(files) for unit in units])[:PROBED_UNITS]
    probes = catalog.runner.results(probe, units, Load(remote=catalog.remote, light=True))
    return catalog.estimated_bytes() * sum(one.text for one in probes) / max(1, sum(one.nominal for one in probes))
