"""A lane uses up one source: pool by pool, and then again for each further epoch. It goes on from phase to phase."""

from typing import NamedTuple, Protocol

import numpy as np

from shardmill.hashing import permutation
from shardmill.mixture.slices import (
    NO_SLICES,
    Numbers,
    Slices,
    by_band,
    documents_in,
    ends,
    joined,
    originals,
    split,
    total,
)

LARGE_SHARD_TOKENS = 1 << 25
SEARCHED = 32  # documents, for those that fill the last of a share


class Supply(Protocol):
    """A source's pools, in their order."""

    @property
    def is_spent(self) -> bool:
        """Whether this epoch has no pool left."""

    @property
    def is_ready(self) -> bool:
        """Whether the next pool was opened already, for another lane."""

    def open(self) -> Slices:
        """The next pool."""

    def start_again(self, epoch: int) -> None: ...

    def guess(self) -> float:
        """The tokens of the pools that are left."""

    def most_left(self) -> float:
        """Of those tokens, if the guess is low."""

    def guess_bytes(self) -> float:
        """Of the text in all pools."""

    def expect(self, tokens: int, share_done: float, share_per_token: float) -> None:
        """Says how much more a phase is likely to open, and when, so that it can be made ready."""

    def lengths(self, one: Slices) -> Numbers:
        """Of a single slice's documents."""

    def place(self, part: int) -> tuple[int, ...]:
        """Sorts parts by their epoch, and then as they lie in the source."""


class Used(NamedTuple):
    """What earlier runs have trained on."""

    tokens: int = 0
    distinct_tokens: int = 0


NOTHING_USED = Used()


class Order(NamedTuple):
    seed: int | None  # None for no shuffle
    shard_tokens: int
    pools_are_in_order: bool = False  # and so are their documents, as in the source
    has_copies: bool = False  # which lie in bands far apart, so that the bands must keep their order

    def shuffled(self, slices: Slices, *where: int | str) -> Slices:
        """A part's documents are in no order already. So a large shard takes them as they lie, in a few long reads."""
        if self.seed is None or len(slices) < 2:
            return slices
        order = permutation(len(slices), "slices", self.seed, *where)
        if self.has_copies:
            return np.roll(by_band(slices[order]), order[0])
        return slices[order] if self.shard_tokens < LARGE_SHARD_TOKENS else np.roll(slices, order[0])


class Lane:
    """Slices are opened in the source's own order, which decides the sample; drawn, and so shuffled; and then given."""

    def __init__(
        self, number: int, name: str, supply: Supply, order: Order, max_epochs: float = 1, used: Used = NOTHING_USED
    ) -> None:
        self.name, self.supply, self.order, self.max_epochs, self.used = name, supply, order, max_epochs, used
        self._number = number
        self._opened = self._drawn = NO_SLICES
        self._drawn_tokens = self._to_skip = self._draws = self.epoch = 0
        self.fresh = 0  # the tokens that the first epoch has opened
        self.tokens = self.documents = self._originals = 0  # given
        self._fresh_originals = 0
        self.barred_tokens = self._barred_documents = 0

    @property
    def first_uses(self) -> int:
        return min(self._originals, self._fresh_originals)

    @property
    def knows_supply(self) -> bool:
        return bool(self.epoch) or self.supply.is_spent

    def open(self) -> None:
        if self.supply.is_spent:
            self.epoch, self._to_skip = self.epoch + 1, self._barred_documents
            self.supply.start_again(self.epoch)
        slices = self.supply.open()
        if not self.epoch:
            self.fresh += total(slices)
            self._fresh_originals += originals(slices)
        if self._to_skip:
            skipped, slices = self._first_documents(slices, self._to_skip)
            self._to_skip -= total(skipped, "documents")
        self._opened = joined([self._opened, slices])

    def bar_repeats(self) -> None:
        """Of all that was given so far, which must be all that was drawn."""
        self.barred_tokens, self._barred_documents = self.tokens, self.documents

    def _first_documents(self, slices: Slices, count: int) -> tuple[Slices, Slices]:
        whole = int(np.searchsorted(np.cumsum(slices["documents"]), count, "right"))
        if whole == len(slices):
            return slices, NO_SLICES
        count -= total(slices[:whole], "documents")
        head, rest = split(one := slices[whole : whole + 1], count, int(self.supply.lengths(one)[:count].sum()))
        return joined([slices[:whole], head]), joined([rest, slices[whole + 1 :]])

    def _draw(self, room: int, by_document: bool) -> None:
        whole = int(np.searchsorted(ends(self._opened), room, "right"))
        taken, left = self._opened[:whole], self._opened[whole:]
        if by_document and len(left):
            reached = np.cumsum(self.supply.lengths(left[:1]))
            if count := int(np.searchsorted(reached, room - total(taken), "right")):
                head, rest = split(left[:1], count, int(reached[count - 1]))
                taken, left = joined([taken, head]), joined([rest, left[1:]])
        self._opened, self._draws, tokens = left, self._draws + 1, total(taken)
        self._drawn = joined([self._drawn, self.order.shuffled(taken, self._number, self._draws)])
        self._drawn_tokens += tokens

    def give(self, goal: int, limit: int, by_document: bool) -> Slices:
        """Brings `tokens` near to `goal` without passing it. Up to `limit` is sure to be wanted, and is shuffled."""
        while (ready := self.tokens + self._drawn_tokens) < goal:
            if not len(self._opened):
                self.open()
                continue
            self._draw(limit - ready, by_document)
            if len(self._opened):
                break
        count = int(np.searchsorted(ends(self._drawn), goal - self.tokens, "right"))
        given, self._drawn = self._drawn[:count], self._drawn[count:]
        self._drawn_tokens -= total(given)
        return self._counted(given)

    def give_what_fits(self, goal: int) -> Slices:
        """Of the next few documents, after the one that `give` had to stop at."""
        if self.tokens >= goal or len(self._drawn):
            return NO_SLICES
        near, rest = self._first_documents(self._opened, SEARCHED)
        places, numbers = documents_in(near)
        singles, fits, room = near[places], np.zeros(len(places), bool), goal - self.tokens
        singles["first"], singles["documents"] = numbers, 1
        singles["tokens"] = [tokens for at in range(len(near)) for tokens in self.supply.lengths(near[at : at + 1])]
        for at, tokens in enumerate(singles["tokens"].tolist()):
            if tokens <= room:
                fits[at], room = True, room - tokens
        self._opened = joined([singles[~fits], rest])
        return self._counted(singles[fits])

    def give_document(self, room: float = np.inf) -> Slices:
        """The next one, if it fits."""
        self._opened, self._drawn, self._drawn_tokens = joined([self._drawn, self._opened]), NO_SLICES, 0
        while not len(self._opened):
            self.open()
        document, rest = self._first_documents(self._opened, 1)
        if total(document) > room:
            return NO_SLICES
        self._opened = rest
        return self._counted(document)

    def _counted(self, given: Slices) -> Slices:
        if len(given):
            self.tokens += total(given)
            self.documents += total(given, "documents")
            self._originals += originals(given)
        return given
