"""Draws a source's validation documents from those that it holds out."""

from collections.abc import Iterator
from dataclasses import replace

from shardmill.sources.units import Unit
from shardmill.stages.accounts import Account
from shardmill.stages.catalog import Catalog
from shardmill.stages.draw import Drawer, Pass
from shardmill.stages.part_maker import EncodeTask
from shardmill.stages.pools import pools
from shardmill.stages.runner import Waves

BYTES_PER_TOKEN = 8  # more than text has, so that a pool is rather encoded whole than read twice


def draw_held_out(catalog: Catalog, account: Account, max_tokens: int | None) -> Waves[Pass]:
    """From the first pool, and from as many more as training has read, so that a small job stays lazy."""
    holdout = catalog.input.view.holdout
    assert holdout is not None
    if catalog.needs_capping:
        yield from catalog.everything(EncodeTask)

    def held_out_pools() -> Iterator[list[Unit]]:
        for number, pool in enumerate(pools(catalog)):
            if number and not account.has_read(pool[0]):
                return
            yield [replace(unit, view=unit.view.held_out()) for unit in pool]

    drawer = Drawer(catalog, {}, held_out_pools, tokens_per_byte=holdout.share / BYTES_PER_TOKEN)
    return (yield from drawer.unused(max_tokens))
