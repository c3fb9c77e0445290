"""Decides how many tokens each source gives to a mixture, and draws them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.errors import ShardmillError
from shardmill.log import log
from shardmill.mixture.targets import Mixture, Supplies, targets
from shardmill.sources.documents import why_empty
from shardmill.sources.units import Tally
from shardmill.stages.draw import Drawer, Pass
from shardmill.stages.part_maker import LEFT_OUT
from shardmill.stages.runner import RunWave, Waves, run_waves_together
from shardmill.stages.sizes import text_bytes


class Draw(NamedTuple):
    target: int
    passes: list[Pass]


def _sizes(drawers: Sequence[Drawer], mixture: Mixture, run_wave: RunWave) -> list[float]:
    """Bytes of text. Those of a capped source are known only by reading it."""
    live = {at: one for at, one in enumerate(drawers) if mixture.weights is None or mixture.weights[at]}
    capped = {at: one.everything() for at, one in live.items() if one.catalog.source.max_documents}
    read = {at: sum(tally.bytes for _, tally in one.reads) for at, one in run_waves_together(capped, run_wave).items()}
    return [read[at] if at in read else text_bytes(one.catalog) if at in live else 0 for at, one in enumerate(drawers)]


def _draw(drawer: Drawer, target: int | None, exact: bool) -> Waves[Draw]:
    if target is None:
        whole = yield from (drawer.unused() if drawer.usage else drawer.everything())
        return Draw(whole.tokens, [whole])
    return Draw(target, (yield from drawer.draw(target, exact)) if target else [])


def select(drawers: Sequence[Drawer], mixture: Mixture, run_wave: RunWave, exact: bool) -> list[Draw]:
    """Only drawing shows that a source has too little, and that may change the targets. So this goes in rounds."""
    supplies: list[int | None] = [None] * len(drawers)
    draws: dict[int, Draw] = {}
    known_sizes: list[float] = []

    def sizes() -> list[float]:
        known_sizes[:] = known_sizes or _sizes(drawers, mixture, run_wave)
        return known_sizes

    while changed := _changed(targets(mixture, supplies, sizes), draws):
        waves = {at: _draw(drawers[at], target, exact) for at, target in changed.items()}
        for at, draw in run_waves_together(waves, run_wave).items():
            draws[at] = draw
            if draw.passes and draw.passes[0].is_all:
                supplies[at] = draw.passes[0].tokens
    found = [draws[at] for at in range(len(drawers))]
    _check(drawers, mixture, found, supplies)
    return found


def _changed(wanted: Supplies, draws: dict[int, Draw]) -> dict[int, int | None]:
    return {at: target for at, target in enumerate(wanted) if at not in draws or draws[at].target != target}


def _why_empty(drawers: Sequence[Drawer]) -> str:
    parts = [part for drawer in drawers for part in drawer.parts]
    left_out = [Counter({kind: one.total for kind, one in part.noted.items() if kind in LEFT_OUT}) for part in parts]
    return why_empty(Tally(removed=part.tally.removed + own) for part, own in zip(parts, left_out, strict=True))


def _check(drawers: Sequence[Drawer], mixture: Mixture, draws: Sequence[Draw], supplies: Supplies) -> None:
    names = [drawer.catalog.source.name for drawer in drawers]
    weights = mixture.weights or [0] * len(names)
    for name, weight, supply, drawer in zip(names, weights, supplies, drawers, strict=True):
        if weight and supply == 0 and not drawer.usage:
            fix = _why_empty([drawer]) or "Check it, or set its weight to 0."
            raise ShardmillError(f"Source {name} has no documents. {fix}")
    if not any(draw.target for draw in draws) and any(drawer.usage for drawer in drawers):
        raise ShardmillError(
            "Earlier phases have used up a source of a phase that has no `tokens`. Give it some, and raise max_epochs."
        )
    if not any(draw.target for draw in draws):
        if why := _why_empty(drawers):
            raise ShardmillError(f"The sources hold no documents. {why}")
        raise ShardmillError(
            "The sources hold no documents: every row is null, empty or skipped. Check `path` and `column`."
        )
    for name, supply, drawer in zip(names, supplies, drawers, strict=True):
        if supply == 0 and mixture.weights is None and not drawer.usage:
            log.warning(f"Source {name} has no documents. {_why_empty([drawer])}".strip())
