"""How many tokens each source gives."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from types import MappingProxyType
from typing import NamedTuple

Supplies = Sequence[int | None]  # the tokens that each source has; None where that is not known, and may be plenty


class Term(NamedTuple):
    """Lanes that have one weight, and share it by their sizes."""

    lanes: Sequence[int]
    temperature: float | None = None  # the power to which the sizes are raised


class Mixture(NamedTuple):
    tokens: int | None
    weights: Sequence[float] | None  # by term
    terms: Sequence[Term] = ()  # none, if each lane is one

    @property
    def takes_all(self) -> bool:
        return self.tokens is None and self.weights is None and all(one.temperature is None for one in self.terms)

    def by_lane(self) -> list[float] | None:
        """The weight of each one's term."""
        if self.weights is None or not self.terms:
            return None if self.weights is None else list(self.weights)
        found = {lane: weight for term, weight in zip(self.terms, self.weights, strict=True) for lane in term.lanes}
        return [found[lane] for lane in range(len(found))]

    def is_alone(self, lane: int) -> bool:
        return not any(lane in term.lanes for term in self.terms if len(term.lanes) > 1)


class Phase(NamedTuple):
    name: str | None  # None for the one mixture of a job without phases
    mixture: Mixture  # by source
    groups: Mapping[tuple[int, str], float] = MappingProxyType({})  # all weights, by source and group, if any names one


def divided(phase: Phase, lanes: Sequence[tuple[int, str]], temperatures: Sequence[float | None]) -> Mixture:
    """Its mixture of lanes, each of which is a source's group; or if that is empty, the rest of the source."""
    tokens, weights, _ = phase.mixture
    own = dict(phase.groups) or {(source, ""): weight for source, weight in enumerate(weights or ())}
    members = defaultdict[tuple[int, str], list[int]](list)
    for at, lane in enumerate(lanes):
        members[lane if lane in own else (lane[0], "")].append(at)
    terms = [Term(found, None if group else temperatures[source]) for (source, group), found in members.items()]
    return Mixture(tokens, weights and [own.get(name, 0) for name in members], terms)


def known_tokens(phases: Sequence[Phase]) -> int:
    return sum(phase.mixture.tokens or 0 for phase in phases)


def most_needed(mixtures: Sequence[Mixture], lane: int) -> int | None:
    """Of its tokens, over all phases; or None if only the sources can tell."""
    total = 0
    for one in mixtures:
        term = next((at for at, term in enumerate(one.terms) if lane in term.lanes), lane)
        if share := one.weights[term] / sum(one.weights) if one.weights else 1:
            if one.tokens is None:
                return None
            total += math.ceil(one.tokens * share)
    return total


def overall_weights(phases: Sequence[Phase]) -> Sequence[float] | None:
    """Each source's share of all phases. A phase of unknown size counts as much as the largest."""
    mixtures = [phase.mixture for phase in phases]
    if len(mixtures) == 1:
        return mixtures[0].weights
    largest = max(mixture.tokens or 1 for mixture in mixtures)
    rows = [[(tokens or largest) * one / sum(weights) for one in weights] for tokens, weights, _ in mixtures if weights]
    return [sum(column) for column in zip(*rows, strict=True)] if len(rows) == len(mixtures) else None


def shares(total: int, weights: Sequence[float]) -> list[int]:
    """Whole numbers in proportion to the weights that add up to `total`."""
    ratios = [float(weight).as_integer_ratio() for weight in weights]
    scale = max(below for _, below in ratios)  # all are powers of two
    sums = list(itertools.accumulate((above * (scale // below) for above, below in ratios), initial=0))
    return [
        after - before for before, after in itertools.pairwise(round(Fraction(total * one, sums[-1])) for one in sums)
    ]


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


def _tempered(term: Term, sizes: Sequence[float]) -> list[float]:
    return [sizes[at] and sizes[at] ** (term.temperature or 0) for at in term.lanes]


def _supply_of(term: Term, supplies: Supplies, sizes: Callable[[], Sequence[float]], has_total: bool) -> int | None:
    known = [supply for at in term.lanes if (supply := supplies[at]) is not None]
    if term.temperature is None or has_total or not any(known):
        return sum(known) if len(known) == len(term.lanes) else None
    return sum(_largest(_tempered(term, sizes()), known))


def _within(term: Term, total: int, supplies: Supplies, sizes: Sequence[float], has_total: bool) -> list[int]:
    """A lane in which nothing has been seen is not searched for."""
    own = [supplies[at] if sizes[at] else supplies[at] or 0 for at in term.lanes]
    if term.temperature is None or not any(weights := _tempered(term, sizes)):
        return _by_size(total, own, [sizes[at] for at in term.lanes])
    found = shares(total, weights)
    return found if has_total else [min(share, supply or 0) for share, supply in zip(found, own, strict=True)]


def _by_terms(mixture: Mixture, supplies: Supplies, sizes: Callable[[], Sequence[float]]) -> list[int]:
    terms, found, has_total = mixture.terms, [0] * len(supplies), mixture.tokens is not None
    totals = targets(
        mixture._replace(terms=()),
        [_supply_of(term, supplies, sizes, has_total) for term in terms],
        lambda: [sum(sizes()[at] for at in term.lanes) for term in terms],
    )
    for term, total in zip(terms, totals, strict=True):
        own = _within(term, total, supplies, sizes(), has_total) if total and len(term.lanes) > 1 else [total]
        for at, tokens in zip(term.lanes, own, strict=False):
            found[at] = tokens
    return found


def targets(mixture: Mixture, supplies: Supplies, sizes: Callable[[], Sequence[float]]) -> list[int]:
    """Without a total, all supplies must be given. `sizes` gives each source's bytes, and is called if they matter."""
    if mixture.terms:
        return _by_terms(mixture, supplies, sizes)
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
