"""Deals a feed's pools out to its lanes: one for the source, or one for each group that has a share of its own."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from shardmill.job.feeds import Feed
from shardmill.mixture.blend import DOUBT
from shardmill.mixture.slices import GROUP_SHIFT, NO_SLICES, Numbers, Slices, total
from shardmill.parts.tasks import REST
from shardmill.storage.parcels import by_destination

UNSEEN_UNITS = 3  # a group may well fill so many for each sample like the one in which it was not seen


class Dealer:
    def __init__(self, feed: Feed, needs: Mapping[str, int | None], phases: int = 1) -> None:
        """`needs` are the most tokens of each lane, if that is known."""
        self.feed, self._phases, self._next = feed, phases, (0, 0)
        self.supplies = {name: GroupSupply(self, name, need) for name, need in needs.items()}
        self._numbers = {REST: 0} | {name: at for at, name in enumerate(needs)}

    def deal(self) -> None:
        """A lane that has all it needs gets no more, so that the parts can go once the others have used them."""
        epoch, number = self._next if self.feed.has_pool(self._next[1]) else (self._next[0] + 1, 0)
        load, slices = self.feed.open(number, epoch, self._numbers)
        places, claims, self._next = dict(by_destination(slices["tag"] >> GROUP_SHIFT)), 0, (epoch, number + 1)
        for at, supply in enumerate(self.supplies.values()):
            is_full = supply.need is not None and supply.dealt >= supply.need + self._phases * supply.largest > 0
            own = slices[places[at]] if at in places and not (is_full or supply.need == 0) else NO_SLICES
            supply.waiting.append(own)
            supply.dealt += 0 if epoch else total(own)
            supply.largest = max(supply.largest, int(own["tokens"].max(initial=0)))
            claims += total(own, "documents")
        self.feed.stock.release(load, -claims)


@dataclass
class GroupSupply:
    """The `Supply` of a lane."""

    dealer: Dealer
    group: str
    need: int | None
    used: int = 0  # tokens, which earlier runs took
    waiting: deque[Slices] = field(default_factory=deque)  # for each pool
    dealt: int = 0  # tokens, in the first epoch
    largest: int = 0  # of its slices. No phase passes its share by more
    _opened: int = 0  # tokens
    _next: int = 0  # pool

    @property
    def is_spent(self) -> bool:
        return not self.dealer.feed.has_pool(self._next)

    @property
    def is_ready(self) -> bool:
        return bool(self.waiting)

    def open(self) -> Slices:
        if not self.waiting:
            self.dealer.deal()
        self._next, self._opened = self._next + 1, self._opened + total(self.waiting[0])
        return self.waiting.popleft()

    def start_again(self, epoch: int) -> None:
        self._next = 0

    def _whole(self) -> float:
        feed = self.dealer.feed
        return (1 + feed.growth) * feed.found.by_lane[self.group]

    def guess(self) -> float:
        return max(not self.is_spent, self._whole() - self._opened)

    def most_left(self) -> float:
        feed = self.dealer.feed
        unseen = UNSEEN_UNITS * feed.growth * feed.found.tokens / max(1, feed.found.units)
        return DOUBT * self.guess() + (unseen if len(self.dealer.supplies) > 1 else 0)

    def guess_bytes(self) -> float:
        tokens, found = self._whole() + self.used, self.dealer.feed.found
        return tokens * (found.text_bytes / found.tokens if found.tokens else 1)

    def expect(self, tokens: int, share_done: float, share_per_token: float) -> None:
        self.dealer.feed.expect(self.group, self._next, tokens, share_done, share_per_token)

    def lengths(self, one: Slices) -> Numbers:
        ((number, first, documents, *_),), stock = one.tolist(), self.dealer.feed.stock
        return stock.store.lengths(stock.parts[number].part)[first : first + documents].astype(np.int64)

    def place(self, part: int) -> tuple[int, ...]:
        return self.dealer.feed.stock.parts[part].place
