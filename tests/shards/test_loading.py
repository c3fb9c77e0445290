import itertools
import math
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError, Windows, WindowSampler, synthetic_stream
from shardmill.loader import scores
from shardmill.loader.stream import TokenStream
from support.jobs import ROOT, documents_of


class Listed(TokenStream):
    def __init__(self, tokens, identity):
        self.tokens, self._length, self.vocab_size, self.identity = (
            np.array(tokens, np.uint32),
            len(tokens),
            9,
            identity,
        )
        self.dtype = self.tokens.dtype

    def read(self, start, stop):
        return self.tokens[start:stop]


def test_slices_cross_shards(job):
    job.run("output.shard_tokens=1000")
    every = np.concatenate(documents_of(job.out))
    train = pickle.loads(pickle.dumps(shardmill.open_shards(job.out)))
    assert np.array_equal(shardmill.open_shards(job.out, "val")[:], every[:1000])
    for where in (
        slice(None),
        slice(999, 1001),
        slice(-5, None),
        slice(7, 3),
        slice(5, 4000, 7),
        slice(3000, 10, -3),
        -1,
        1000,
    ):
        assert np.array_equal(train[where], every[1000:][where])
    with pytest.raises(IndexError):
        train[len(train)]


def test_windows():
    def lists(windows):
        return [{key: value.tolist() for key, value in item.items()} for item in windows]

    assert lists(Windows(synthetic_stream(7), 3)) == [{"input_ids": [0, 1, 2]}, {"input_ids": [3, 4, 5]}]
    assert [item["input_ids"][0] for item in Windows(synthetic_stream(9), 4, stride=2)] == [0, 2, 4]
    padded = Windows(synthetic_stream(5, 4), 3, last="pad", labels=True, masked_ids=[1])
    assert lists(padded) == [
        {"input_ids": [0, 1, 2], "labels": [1, 2, 3], "attention_mask": [1, 0, 1]},
        {"input_ids": [3, 0, 0], "labels": [0, -100, -100], "attention_mask": [1, 1, 0]},  # a real 0, then padding
    ]
    with pytest.raises(ShardmillError, match="token_to_id"):
        Windows(synthetic_stream(5), 3, masked_ids=["<|pad|>"])
    with pytest.raises(ShardmillError, match="open_shards"):
        Windows("out", 2)


@pytest.mark.parametrize(
    "separators",
    [[], ["begin_token=null", "end_token=auto"], ["end_token=auto"], ["begin_token=null"], ["begin_token=e"]],
)
def test_position_ids_restart_at_each_document(job, separators):
    job.run("output.total_tokens=9000", "output.shard_tokens=2000", *(f"output.{one}" for one in separators))
    within = np.concatenate([np.arange(len(ids)) for ids in documents_of(job.out)])
    for at, item in enumerate(Windows(shardmill.open_shards(job.out, "all"), 700, position_ids=True)):
        assert np.array_equal(item["position_ids"], np.minimum(within[at * 700 : (at + 1) * 700], np.arange(700)))


@given(st.integers(0, 3000), st.integers(1, 12), st.integers(1, 14), st.sampled_from([0.8, [0.5, 0.3, 0.2]]))
def test_splits_share_no_token(size, length, stride, fractions):
    windows = Windows(synthetic_stream(size), length, stride=stride, labels=stride < length, last="pad", pad_id=-100)
    splits = windows.split(fractions, seed=3407)
    tokens = [
        {token for item in split for values in item.values() for token in values.tolist()} - {-100} for split in splits
    ]
    assert not any(one & other for one, other in itertools.combinations(tokens, 2))
    starts = [split.start(at) for split in splits for at in range(len(split))]
    assert len(set(starts)) == len(starts)
    assert set(starts) <= {windows.start(at) for at in range(len(windows))}
    assert abs(len(splits[0]) - len(starts) * np.ravel(fractions)[0]) <= 1
    assert len(starts) == len(windows) if stride >= length else len(starts) >= 0.7 * len(windows) - 3 * length


def test_a_split_follows_its_seed():
    windows = Windows(synthetic_stream(10_000), 8, stride=2)
    firsts = [[windows.split(0.8, seed=seed)[1].start(at) for at in range(0, 900, 50)] for seed in (1, 1, 2)]
    assert firsts[0] == firsts[1] != firsts[2]


def test_resuming_at_every_step_and_world_size():
    whole = list(WindowSampler(27, 6, seed=5, epochs=3))
    assert len(whole) == 12
    assert len({window for batch in whole[:4] for window in batch}) == 24
    assert whole[:4] != whole[4:8]
    for step, world in itertools.product(range(13), (1, 2, 3, 6)):
        ranks = [
            WindowSampler(27, 6, seed=5, epochs=3, start_step=step, rank=rank, world_size=world)
            for rank in range(world)
        ]
        assert {len(rank) for rank in ranks} == {12 - step}
        assert [list(itertools.chain(*batches)) for batches in zip(*ranks, strict=True)] == whole[step:]


def test_the_shuffle_takes_no_memory():
    batch = next(iter(WindowSampler(10**13, 4, epochs=None, start_step=10**14)))
    assert len(set(batch)) == 4
    assert max(batch) < 10**13


def test_a_data_loader_with_workers(job):
    job.run()
    batches = [
        list(shardmill.data_loader(job.out, length=512, global_batch_size=8, rank=1, world_size=2, num_workers=n))
        for n in (0, 2)
    ]
    assert [batch["input_ids"].tolist() for batch in batches[0]] == [
        batch["input_ids"].tolist() for batch in batches[1]
    ]
    assert batches[0][0]["input_ids"].shape == (4, 512)
    assert batches[0][0]["labels"][:, :-1].equal(batches[0][0]["input_ids"][:, 1:])


def test_scores_by_hand(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.cache.cache_folder", lambda: tmp_path)
    monkeypatch.setattr(scores, "STEP_TOKENS", 5)
    tokens = [1, 1, 1, 1, 1, 1, 2, 3, 2, 3, 4, 5, 0, 1]  # 1 occurs seven times, 2 and 3 twice, the rest once
    windows = Windows(Listed(tokens, "a"), 4, last="pad", scores=["rarity", "entropy"])
    assert [item["rarity"] for item in windows] == [2, (2 + 7) / 2, (7 + 14) / 2, (2 + 14) / 2]
    assert [item["entropy"] for item in windows] == pytest.approx([0, 1.5 / math.log2(3), 1, 1])
    assert [item["rarity"] for item in windows.sorted_by("rarity", descending=True)] == [10.5, 8, 4.5, 2]
    assert Windows(Listed([7] * 14, "a"), 4, last="pad").scores("rarity").tolist() == [2, 4.5, 10.5, 8]  # cached
    assert Windows(Listed([7] * 14, "b"), 4, last="pad").scores("rarity").tolist() == [1] * 4
    assert Windows(Listed(tokens, "a"), 4, stride=5).scores("rarity").tolist() == [2, 7, 14]


def test_the_example_learns(job):
    job.run()
    example = ROOT / "examples/train_tiny.py"
    done = subprocess.run([sys.executable, example, job.out, "40"], capture_output=True, text=True)
    losses = [float(loss) for loss in re.findall(r"step .* loss (\S+)", done.stdout)]
    assert losses[-1] < losses[0] - 0.7, done.stderr
    assert len(example.read_text().splitlines()) < 80


def test_many_shards_fit_a_low_limit_on_open_files(job):
    job.run("output.shard_tokens=700")
    program = f"""
import resource, shardmill
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
print({{int(shardmill.open_shards({str(job.out)!r})[:].sum()) for _ in range(3)}})"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == f"{{{shardmill.open_shards(job.out)[:].sum()}}}\n"
