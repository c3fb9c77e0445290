"""The planner alone, on sources that are only lists of lengths, whose tokens per byte vary widely."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.mixture.blend import Blend
from shardmill.mixture.lanes import Lane, Order
from shardmill.mixture.sections import End, Section
from shardmill.mixture.slices import cut_into_slices, documents_in, joined
from shardmill.mixture.targets import Mixture

POOLS = st.lists(st.lists(st.integers(1, 5) | st.integers(1, 60), max_size=25), min_size=1, max_size=5).filter(any)


class Lists:
    """Each pool is one part. Its guess is wrong by a factor."""

    def __init__(self, pools, parts, error=1.0):
        self.pools, self.parts, self.error, self.next, self.opened = pools, parts, error, 0, 0

    is_spent = property(lambda self: self.next == len(self.pools))

    is_ready = False

    def most_left(self):
        return 1.5 * self.guess()

    def open(self):
        lengths = np.array(self.pools[self.next], np.int64)
        slices = cut_into_slices(lengths, lengths * 0, 7)
        slices["part"] = len(self.parts)
        self.parts.append((self, self.next, lengths))
        self.next, self.opened = self.next + 1, self.opened + 1
        return slices

    def start_again(self, epoch):
        self.next = 0

    def guess(self):
        return max(not self.is_spent, self.error * sum(map(sum, self.pools[self.next :])))

    def guess_bytes(self):
        return self.error * sum(map(sum, self.pools))

    def expect(self, *_):
        pass

    def lengths(self, one):
        return self.parts[one["part"][0]][2][one["first"][0] :][: one["documents"][0]]

    def place(self, part):
        return (part,)


def planned(sources, mixture, seed=0, error=1.0, max_epochs=1000, round_tokens=40):
    """Each document as (source, pool, number, tokens), and the supplies."""
    parts = []
    supplies = [Lists(pools, parts, error**at) for at, pools in enumerate(sources, 1)]
    lanes = [Lane(at, str(at), one, Order(seed, 50), max_epochs) for at, one in enumerate(supplies)]
    slices = joined(list(Blend(lanes, mixture).stream(round_tokens, exact=mixture.tokens is not None)))
    places, numbers = documents_in(slices)
    found = [(*parts[part], number) for part, number in zip(slices["part"][places], numbers, strict=True)]
    return [(supplies.index(one), pool, number, lengths[number]) for one, pool, lengths, number in found], supplies


@given(
    st.lists(POOLS, min_size=1, max_size=3),
    st.none() | st.lists(st.integers(1, 5), min_size=3, max_size=3),
    st.none() | st.integers(1, 2000),
    st.none() | st.integers(0, 3),
    st.sampled_from([0.2, 1, 3]),
)
def test_totals_and_shares_are_met_however_wrong_the_guesses(sources, weights, total, seed, error):
    weights = weights and weights[: len(sources)]
    documents, _ = planned(sources, Mixture(total, weights), seed, error)
    tokens, uses = sum(one[3] for one in documents), Counter(one[:3] for one in documents)
    has = [sum(map(sum, pools)) for pools in sources]
    assert tokens - documents[-1][3] < total <= tokens if total else max(uses.values(), default=1) == 1
    assert total or weights or tokens == sum(has)
    for at, pools in enumerate(sources):
        counts = [uses[at, pool, number] for pool, own in enumerate(pools) for number in range(len(own))]
        assert max(counts) - min(counts) <= 1
        if weights:
            scale = total / sum(weights) if total else min(np.divide(has, weights))
            assert (
                abs(sum(one[3] for one in documents if one[0] == at) - scale * weights[at])
                <= max(map(max, filter(None, pools))) + 1
            )


@given(POOLS, st.integers(1, 400), st.integers(61, 400))
def test_a_larger_sample_holds_a_smaller_for_any_seed(pools, total, more):
    small, large = (
        {one[:3] for one in planned([pools], Mixture(tokens, None), None)[0]} for tokens in (total, total + more)
    )
    assert small <= large
    assert len({frozenset(planned([pools], Mixture(total, None), seed)[0]) for seed in (1, 2)}) == 1


def test_no_more_is_opened_than_is_needed_and_a_shortage_shows_early():
    pools = [[10] * 100] * 50
    assert planned([pools], Mixture(2500, None))[1][0].opened == 3
    with pytest.raises(ShardmillError, match="has about 50,000 tokens"):
        planned([pools], Mixture(10**6, None), max_epochs=1)


@given(
    st.lists(st.lists(st.integers(1, 30), max_size=9), min_size=1, max_size=9).filter(any),
    st.integers(1, 40),
    st.booleans(),
)
def test_shards_are_cut_from_the_stream_however_it_comes(rounds, size, drop_last):
    stream = [cut_into_slices(np.array(own, np.int64), np.zeros(len(own), int), 1) for own in rounds]
    tokens = np.repeat(np.arange(sum(map(len, rounds))), sum(rounds, []))  # noqa: RUF017
    for slices, first in zip(stream, np.cumsum([0, *map(len, rounds)]), strict=False):
        slices["first"] += np.uint32(first)
    found = []
    for run in Section(0, size, 0, False, End(None, drop_last, may_be_empty=True)).runs(stream):
        own = np.repeat(run.slices["first"], run.slices["tokens"])
        found += [own[shard.skip :][: shard.tokens].tolist() for shard in run.shards]
    expected = [tokens[first : first + size].tolist() for first in range(0, len(tokens), size)]
    assert found == [one for one in expected if len(one) == size or not drop_last]
