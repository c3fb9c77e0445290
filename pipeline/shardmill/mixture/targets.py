"""How many tokens each source gives."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

Supplies = Sequence[int | None]  # the tokens that each source has; None where that is not known, and may be plenty


class Mixture(NamedTuple):
    tokens: int | None
    weights: Sequence[float] | None


class Phase(NamedTuple):
    name: str | None  # None for the one mixture of a job without phases
    mixture: Mixture


def known_tokens(phases: Sequence[Phase]) -> int:
    return sum(phase.mixture.tokens or 0 for phase in phases)


def overall_weights(phases: Sequence[Phase]) -> Sequence[float] | None:
    """Each source's share of all phases. A phase of unknown size counts as much as the largest."""
    mixtures = [phase.mixture for phase in phases]
    if len(mixtures) == 1:
        return mixtures[0].weights
    largest = max(mixture.tokens or 1 for mixture in mixtures)
    rows = [[(tokens or largest) * one / sum(weights) for one in weights] for tokens, weights in mixtures if weights]
    return [sum(column) for column in zip(*rows, strict=True)] if len(rows) == len(mixtures) else None


def shares(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to the weights that add up to `total`."""
    sums = list(itertools.accumulate(map(Fraction, weights), initial=Fraction(0)))
    return [after - before for before, after in itertools.pairwise(round(total * one / sums[-1]) for one in sums)]


def _largest(weights: Sequence[float], supplies: Supplies, sizes: Callable[[], Sequence[float]]) -> Supplies:
    """The largest mixture that repeats nothing. With no supply known, all of the source that looks scarcest."""
    scales = [
        supply / Fraction(weight)
        for supply, weight in zip(supplies, weights, strict=True)
        if weight and supply is not None
    ]
    if scales:
        return [math.floor(min(scales) * Fraction(weight)) for weight in weights]
    lasts = [size / weight if weight else math.inf for size, weight in zip(sizes(), weights, strict=True)]
    return [None if at == lasts.index(min(lasts)) else 0 for at in range(len(weights))]


def _by_size(total: int, supplies: Supplies, sizes: Sequence[float]) -> list[int]:
    """What one source lacks the others make up, and only then is anything repeated."""
    spent: dict[int, int] = {}
    while len(spent) < len(sizes):
        open_sizes = [0 if at in spent else max(1, size) for at, size in enumerate(sizes)]
        found = [spent.get(at, share) for at, share in enumerate(shares(total - sum(spent.values()), open_sizes))]
        short = {at: supply for at, supply in enumerate(supplies) if supply is not None and supply < found[at]}
        if not short:
            return found
        spent |= short
    everything = [spent[at] for at in range(len(sizes))]
    return shares(total, everything) if any(everything) else everything


def targets(mixture: Mixture, supplies: Supplies, sizes: Callable[[], Sequence[float]]) -> Supplies:
    """None stands for all of a source. `sizes` gives each one's bytes of text, and is called only if they matter."""
    if mixture.tokens is None:
        return supplies if mixture.weights is None else _largest(mixture.weights, supplies, sizes)
    if mixture.weights is None:
        return _by_size(mixture.tokens, supplies, sizes()) if len(supplies) > 1 else [mixture.tokens]
    return shares(mixture.tokens, mixture.weights)


def in_validation(wanted: Sequence[int], supplies: Sequence[int], edge: int, shuffle: bool) -> list[int]:
    """About how many of each source's tokens lie in the first `edge` of the stream."""
    if shuffle and any(wanted):
        return list(map(min, shares(min(edge, sum(wanted)), wanted), supplies))
    ends = [min(edge, end) for end in itertools.accumulate(map(min, wanted, supplies), initial=0)]
    return [after - before for before, after in itertools.pairwise(ends)]


def epochs_needed(wanted: int, supply: int, validation: int) -> float:
    """The source's `validation` tokens are used once, and only the others are repeated."""
    if wanted <= supply:
        return wanted / max(1, supply)
    return 1 + (wanted - supply) / (supply - validation) if supply > validation else math.inf


def shortage(name: str, wanted: int, supply: int, validation: int, max_epochs: float) -> str | None:
    """Why a source cannot give what is wanted of it, if it cannot."""
    needed = epochs_needed(wanted, supply, validation)
    if wanted <= supply + (max_epochs - 1) * (supply - validation):
        return None
    if needed == math.inf:
        fix = "None lie outside the validation shards to repeat. Lower its weight, total_tokens or validation_shards."
    else:
        fix = f"Set its max_epochs to {math.ceil(100 * needed) / 100:g} or more, or lower its weight or total_tokens."
    return f"Source {name} has {supply:,} tokens, and the mixture needs {wanted:,} of it. {fix}"
