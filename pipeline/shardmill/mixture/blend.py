"""Blends lanes into one phase's stream, a round at a time, opening no more of a source than the next round needs."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.mixture.lanes import Lane
from shardmill.mixture.slices import NO_SLICES, Slices, ends, joined, merged, total
from shardmill.mixture.targets import Mixture, shares, shortage, targets

UNLIMITED = 1 << 62
ALL = -1  # sources
DOUBT = 1.5  # what is not yet encoded is taken to hold at most this many times its guess


class NoDocuments(ShardmillError):
    """A source that is needed has nothing to give. The caller knows why."""

    def __init__(self, source: int) -> None:
        super().__init__(source)
        self.source = source


class Blend:
    def __init__(self, lanes: Sequence[Lane], mixture: Mixture, edge: int = 0, most_of_each: int | None = None) -> None:
        """`edge` is where the validation shards end."""
        self._edge, self._is_before_head = edge, False
        self.lanes, self.mixture, self._most = lanes, mixture, most_of_each or UNLIMITED
        self._live = [bool(weight) for weight in mixture.by_lane() or [1] * len(lanes)]
        self._before = [lane.tokens for lane in lanes]
        self._planned = [0] * len(lanes)  # what each would have given, if documents could be divided
        self._is_shuffled = lanes[0].order.seed is not None
        self._is_sequential = lanes[0].order.pools_are_in_order
        self._needs_sorting = not (self._is_shuffled or self._is_sequential)
        self._sizes = functools.cache(lambda: [lane.supply.guess_bytes() for lane in lanes])
        self.targets: list[int] = []  # guesses, until the last round

    def _given(self, at: int) -> int:
        return self.lanes[at].tokens - self._before[at]

    def _opened(self, at: int) -> int:
        """Of the tokens that no earlier phase used."""
        return max(0, self.lanes[at].fresh - self._before[at])

    def wanted(self) -> list[int]:
        supplies: list[int | None] = [0] * len(self.lanes)
        for at, lane in enumerate(self.lanes):
            if self._live[at] and lane.knows_supply:
                supplies[at] = min(self._most, self._opened(at))
            elif self._live[at] and self.mixture.tokens is None:
                supplies[at] = min(self._most, self._opened(at) + math.ceil(lane.supply.guess()))
            elif self._live[at]:
                supplies[at] = None
        return targets(self.mixture, supplies, self._sizes)

    def _check_supply(self, at: int, wanted: int) -> None:
        lane, before = self.lanes[at], self._before[at]
        supply = lane.fresh + lane.used.distinct_tokens
        if lane.knows_supply and not supply and self.mixture.weights and self.mixture.is_alone(at):
            raise NoDocuments(at)
        if wanted <= self._opened(at) or self._is_before_head:
            return
        guess = 0 if lane.knows_supply else lane.supply.guess()
        asked = lane.used.tokens + before + wanted
        if lane.knows_supply or (asked > lane.max_epochs * (supply + lane.supply.most_left()) and not lane.used.tokens):
            unused = self._opened(at) + round(guess) if asked > wanted else None
            likely = min(supply, self._edge * wanted // sum(self.targets) * 51 // 50)  # for the advice alone
            args = (
                lane.name,
                asked,
                supply + round(guess),
                lane.barred_tokens or (likely if lane.max_epochs == 1 else 0),
                lane.max_epochs,
            )
            if problem := shortage(*args, unused=unused, is_guess=bool(guess)):
                raise ShardmillError(problem) if supply or guess > 1 else NoDocuments(at)

    def _next_goals(self, tokens: int) -> list[int]:
        """Opens what they need. That may show that a source has less than was thought, and so change them."""
        while True:
            self.targets = self.wanted()
            left = [max(0, target - planned) for target, planned in zip(self.targets, self._planned, strict=True)]
            if sum(left) <= tokens:
                more = left
            elif not self._is_sequential:
                more = shares(tokens, left)
            else:
                more = np.diff(np.minimum(np.cumsum([0, *left]), tokens)).tolist()
            goals, lacking = [planned + one for planned, one in zip(self._planned, more, strict=True)], []
            for at, lane in enumerate(self.lanes):
                if self._live[at]:
                    self._check_supply(at, target := self.targets[at])
                    if not lane.knows_supply and (more[at] or not self._is_sequential):
                        lane.supply.expect(
                            target - self._opened(at), self._opened(at) / max(1, target), 1 / max(1, target)
                        )
                    if goals[at] > self._opened(at) and not lane.knows_supply:
                        lacking.append(lane)
            if not lacking:
                return goals
            lacking[0].open()
            for lane in lacking[1:]:
                if lane.supply.is_ready:
                    lane.open()

    def _interleaved(self, given: Sequence[Slices]) -> Slices:
        """By how far through its own each slice's middle lies, which spreads every source evenly."""
        if not self._is_shuffled or sum(map(bool, map(len, given))) < 2:
            return joined(given)
        places = [(ends(one) - one["tokens"] / 2) / total(one) for one in given if len(one)]
        return joined(given)[np.argsort(np.concatenate(places), kind="stable")]

    def _in_order(self, given: Sequence[Slices]) -> Slices:
        wholes = [merged(one) for one in given]
        return joined(
            [
                own[sorted(range(len(own)), key=[lane.supply.place(part) for part in own["part"].tolist()].__getitem__)]
                for lane, own in zip(self.lanes, wholes, strict=True)
            ]
        )

    def _arranged(self, given: Sequence[Slices]) -> Slices:
        return self._in_order(given) if self._needs_sorting else self._interleaved(given)

    def head(self, tokens: int) -> Slices:
        """The first documents, up to the one that reaches `tokens`. They are for validation, and are never repeated."""
        self._is_before_head = True  # how much a source may repeat is known only after it
        self._planned, self._is_before_head = self._next_goals(tokens), False
        goals = [min(goal, self._opened(at)) for at, goal in enumerate(self._planned)]
        given = [lane.give(goal, goal, True) for lane, goal in zip(self.lanes, goals, strict=True)]
        lacking, last = tokens - sum(map(total, given)), NO_SLICES
        turns = sorted(range(len(given)), key=lambda at: self._given(at) - self._planned[at])
        while lacking > 0 and turns:
            lane = self.lanes[at := turns.pop(0)]
            room = self.targets[at] - lane.tokens
            while room > 0 and lane.tokens == lane.fresh and not lane.knows_supply:
                lane.open()
            if room > 0 and lane.tokens < lane.fresh and len(document := lane.give_document(room)):
                lacking, turns = lacking - total(document), [*turns, at]
                given[at], last = (joined([given[at], document]), last) if lacking > 0 else (given[at], document)
        for lane in self.lanes:
            lane.bar_repeats()
        return joined([self._arranged(given), last])

    def _rounds(self, tokens: int) -> Iterator[list[Slices]]:
        is_last = False
        while not is_last:
            self._planned = self._next_goals(tokens)
            is_last = all(planned >= target for planned, target in zip(self._planned, self.targets, strict=True))
            self._planned = list(map(min, self._planned, self.targets))
            is_sure = is_last or self.mixture.tokens is not None or self.mixture.weights is None
            limits = [self._most] * len(self.lanes) if self.mixture.takes_all else self.targets
            limits = limits if is_sure else self._planned
            given = []
            for lane, before, goal, limit in zip(self.lanes, self._before, self._planned, limits, strict=True):
                given.append(lane.give(before + goal, before + limit, is_sure))
                if is_last and self._is_shuffled:
                    given[-1] = joined([given[-1], lane.give_what_fits(before + goal)])
            yield given

    def _last_documents(self) -> list[Slices]:
        """What reaches the total: each source's whole documents, and last the one that will be cut."""
        lacks = {at: target - self._given(at) for at, target in enumerate(self.targets)}
        found, lacking = [NO_SLICES] * (len(self.lanes) + 1), sum(lacks.values())
        while lacking > 0:
            at = max(lacks, key=lacks.__getitem__)
            tokens = total(document := self.lanes[at].give_document())
            lacking, lacks[at] = lacking - tokens, lacks[at] - tokens
            place = at if lacking >= 0 else -1
            found[place] = joined([found[place], document])
        return found

    def stream(self, round_tokens: int, exact: bool, may_be_empty: bool = False) -> Iterator[Slices]:
        """If `exact`, it reaches the total, and the last document may pass that."""
        held: list[list[Slices]] = []  # a sample is put in order only once it is whole
        for given in self._rounds(round_tokens):
            if not self._needs_sorting:
                yield self._interleaved(given)
            else:
                held.append(given)
        if not (any(self.targets) or may_be_empty):
            raise NoDocuments(ALL)
        *whole, cut = self._last_documents() if exact else [NO_SLICES] * (len(self.lanes) + 1)
        yield joined([self._arranged([joined(own) for own in zip(*held, whole, strict=True)]), cut])
