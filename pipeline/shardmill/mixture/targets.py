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

    @property
    def takes_all(self) -> bool:
        return self.tokens is None and self.weights is None


class Phase(NamedTuple):
    name: str | None  # None for the one mixture of a job without phases
    mixture: Mixture


def known_tokens(phases: Sequence[Phase]) -> int:
    return sum(phase.mixture.tokens or 0 for phase in phases)


def most_needed(mixtures: Sequence[Mixture], source: int) -> int | None:
    """Of a source's tokens, over all phases; or None if only the sources can tell."""
    own = [one for one in mixtures if one.weights is None or one.weights[source]]
    if any(one.tokens is None for one in own):
        return None
    return sum(math.ceil((tokens or 0) * (weights[source] / sum(weights) if weights else 1)) for tokens, weights in own)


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


def _largest(weights: Sequence[float], supplies: Sequence[int]) -> list[int]:
    """The largest mixture that repeats nothing."""
    scale = min(supply / Fraction(weight) for supply, weight in zip(supplies, weights, strict=True) if weight)
    return [math.floor(scale * Fraction(weight)) for weight in weights]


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
    return shares(total, everything if any(everything) else sizes) if any(sizes) else everything


def targets(mixture: Mixture, supplies: Supplies, sizes: Callable[[], Sequence[float]]) -> list[int]:
    """Without a total, all supplies must be given. `sizes` gives each source's bytes, and is called if they matter."""
    if mixture.tokens is None:
        known = [supply or 0 for supply in supplies]
        return known if mixture.weights is None else _largest(mixture.weights, known)
    if mixture.weights is None:
        return _by_size(mixture.tokens, supplies, sizes()) if len(supplies) > 1 else [mixture.tokens]
    return shares(mixture.tokens, mixture.weights)


def in_validation(wanted: Sequence[int], supplies: Sequence[int], edge: int) -> list[int]:
    """About how many of each source's tokens lie in the first `edge` of the stream."""
    return list(map(min, shares(min(edge, sum(wanted)), wanted), supplies)) if any(wanted) else list(wanted)


def epochs_needed(wanted: int, supply: int, validation: int) -> float:
    """The source's `validation` tokens are used once, and only the others are repeated."""
    if wanted <= supply:
        return wanted / max(1, supply)
    return 1 + (wanted - supply) / (supply - validation) if supply > validation else math.inf


def shortage(
    name: str,
    wanted: int,
    supply: int,
    validation: int,
    max_epochs: float,
    unused: int | None = None,
    is_guess: bool = False,
) -> str | None:
    """Why a source cannot give what all phases so far want of it, if it cannot. `unused` is what earlier ones left."""
    needed = epochs_needed(wanted, supply, validation)
    if wanted <= supply + (max_epochs - 1) * (supply - validation):
        return None
    if needed == math.inf:
        fix = "None lie outside the validation shards to repeat. Lower its weight, total_tokens or validation_shards."
    else:
        fix = f"Set its max_epochs to {math.ceil(100 * needed) / 100:g} or more, or lower its weight or the tokens."
    has = f"Source {name} has {'about ' * is_guess}{supply:,} tokens"
    if unused is None:
        return f"{has}, and the mixture needs {wanted:,} of it. {fix}"
    return f"{has}, with {unused:,} tokens that no earlier phase used, and the phases need {wanted:,} of it. {fix}"
