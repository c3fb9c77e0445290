"""The trainer against a slow oracle and rustbpe, its sampler, and what it keeps."""

import itertools
import json
import pickle
from collections import Counter

import numpy as np
import pytest
import rustbpe
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.storage import locate
from shardmill.tokenizer.exports import export
from shardmill.tokenizer.pattern.syntax import PATTERNS
from shardmill.tokenizer.ranks import rank_files
from shardmill.tokenizer.training.counts import Counts, PieceCounter
from shardmill.tokenizer.training.merges import Rules, Sequences, learn_merges
from support.jobs import library, snapshot, write_parquet
from support.strategies import texts


def slow_merges(counts, wanted, least):
    words, merges = [(list(piece), count) for piece, count in counts.items()], []
    while len(merges) < wanted:
        pairs = Counter()
        for word, count in words:
            for pair in itertools.pairwise(word):
                pairs[pair] += count
        best = min(pairs, key=lambda pair: (-pairs[pair], pair), default=None)
        if best is None or pairs[best] < least:
            break
        for word, _ in words:
            for at in range(len(word)):
                if tuple(word[at : at + 2]) == best:
                    word[at : at + 2] = [256 + len(merges)]
        merges.append(best)
    return merges


def byte_merges(counts, rules):
    return learn_merges(
        Sequences.of_bytes(counts, range(256)), [bytes([byte]) for byte in range(256)], [1] * 256, rules
    )


piece_counts = st.dictionaries(
    st.text("abc", min_size=1, max_size=20).map(str.encode), st.integers(1, 4) | st.integers(2**32, 2**40), min_size=1
)


@given(piece_counts, st.integers(0, 60), st.integers(1, 3))
def test_merges_equal_the_oracles_even_for_counts_past_32_bits(counts, wanted, least):
    assert byte_merges(Counts.from_counter(Counter(counts)), Rules(wanted, least))[1] == slow_merges(
        counts, wanted, least
    )


@given(st.lists(st.dictionaries(texts.filter(bool).map(str.encode), st.integers(1, 2**40), min_size=1), max_size=4))
def test_counts_add_up(batches):
    counter, expected = PieceCounter(), Counter()
    for batch in batches * 2:
        counter.add_counts(Counts.from_counter(Counter(batch)))
        expected.update(batch)
    counts, _ = counter.result()
    assert dict(zip(counts.pieces.to_pylist(), counts.counts.tolist(), strict=True)) == expected


def test_the_tables_grow():
    pieces = Counter({str(number * 7919).encode() * (1 + number % 4): 1 + number % 3 for number in range(60_000)})
    counter = PieceCounter()
    counter.add_counts(Counts.from_counter(pieces))
    counts, _ = counter.result()
    assert dict(zip(counts.pieces.to_pylist(), counts.counts.tolist(), strict=True)) == pieces
    tokens, _ = byte_merges(counts, Rules(10**6))
    assert set(pieces) <= set(tokens)


def train(job, *overrides, sources=None, out=None, **settings):
    return shardmill.train(job.config(sources, out, tokenizer={"train": {"vocab_size": 600, **settings}}), *overrides)


@pytest.mark.parametrize(
    "pattern", [*PATTERNS.values(), r"\p{N}{1,2}+|\w+|\s+$|[\s\S]", r"(?<=\p{L})\p{N}+|\p{L}+|[\s\S]"]
)
def test_ranks_equal_rustbpes(job, documents, pattern, small_units):
    train(job, vocab_size=3001, pattern=pattern)
    theirs = rustbpe.Tokenizer()
    theirs.train_from_iterator(iter(documents), 3000, pattern=pattern)
    assert shardmill.Tokenizer.load(job.out)._spec.ranks == {
        bytes(token): rank for token, rank in theirs.get_mergeable_ranks()
    }


def test_no_merge_spells_a_special_token(job, tmp_path):
    source = {"path": write_parquet(tmp_path / "in.parquet", ["[PAD] [PAD] [PAD]x"] * 50)}
    train(job, sources=source, pattern=r"\S+|\s", special_tokens=["[PAD]", "</s>"], id_order="huggingface")
    assert 0 not in shardmill.Tokenizer.load(job.out).encode("[PAD]")


@pytest.mark.parametrize("large", [False, True])
def test_samples_meet_their_quotas_from_every_file(job, tmp_path, monkeypatch, caplog, large):
    if large:
        monkeypatch.setattr("shardmill.training.sample.READ_IN_FULL", 2000)
        monkeypatch.setattr("shardmill.training.sample.SAMPLE_UNIT_BYTES", 200)
        monkeypatch.setattr("shardmill.training.sample.USUAL_DOCUMENT_BYTES", 5)
    for file in range(8):
        write_parquet(
            tmp_path / f"in/{file}.parquet", [f"file{file} row{file}x{row:03}" for row in range(400)], row_group_size=20
        )
    quotas = [{"documents": 300}, {"bytes": 2800}, {"documents": 5000}]
    sources = [{"name": f"s{at}", "path": tmp_path / "in", "sample": quota} for at, quota in enumerate(quotas)]
    words = {"model": "words", "special_tokens": ["<unk>"], "vocab_size": 9999}
    report = train(job, sources=sources, **words)["sources"]
    assert [report["s0"]["documents"], report["s1"]["bytes"], report["s2"]["documents"]] == [300, 2800, 3200]
    assert "s2 falls short: it gives the sample 3,200 of 5,000 documents" in caplog.text

    def sampled(*overrides):
        train(job, *overrides, sources=sources[:1], **words)
        return set(library(job.out / "tokenizer").get_vocab())

    first = sampled()
    assert {f"file{file}" for file in range(8)} <= first
    assert sum(word.startswith("row") for word in first) == 300
    assert first == sampled("execution.workers=1") != sampled("seed=1")


def test_sample_bytes_is_shared_by_weight_or_else_by_size(job, tmp_path):
    sources = [
        {"name": name, "path": write_parquet(tmp_path / f"{name}.parquet", [f"{at:010}" for at in range(rows)])}
        for name, rows in (("a", 3000), ("b", 1000))
    ]
    by_size = train(job, sources=sources, sample_bytes=8000)["sources"]
    assert by_size["a"]["bytes"] == pytest.approx(6000, abs=100)
    by_weight = train(job, "sources.a.weight=1", "sources.b.weight=3", sources=sources, sample_bytes=8000)["sources"]
    assert (by_weight["a"]["bytes"], by_weight["b"]["bytes"]) == (2000, 6000)


def test_long_documents_are_clipped_between_characters(job, tmp_path, caplog):
    source = {"path": write_parquet(tmp_path / "in.parquet", ["日本語" * 50, "ab"])}
    assert train(job, sources=source, max_document_bytes=10)["sources"]["source1"]["bytes"] == 9 + 2
    assert "fills only" in caplog.text


def test_rare_pieces_are_dropped_by_a_rule_that_no_worker_count_changes(job, monkeypatch, caplog, small_units):
    report, first = train(job, max_piece_bytes=9000), snapshot(job.out / "tokenizer")
    assert report["least_count"] > 1
    assert f"{report['dropped_pieces']:,} pieces seen fewer than {report['least_count']}" in caplog.text
    monkeypatch.setattr("shardmill.training.count.SUMMED_BYTES", 10_000)
    assert train(job, "execution.workers=3", max_piece_bytes=9000)["dropped_pieces"] == report["dropped_pieces"]
    assert snapshot(job.out / "tokenizer") == first


def test_counts_are_kept_and_tokenizers_reused_or_backed_up(job, caplog):
    assert "count" in train(job)["seconds"]
    out, first = job.out, snapshot(job.out / "tokenizer")
    assert train(job, out=out)["seconds"] == {}
    assert list(train(job, out=out, vocab_size=700)["seconds"]) == ["train"]
    assert snapshot(out / "tokenizer.backup-1") == first
    assert "train" not in job.run(out=out, tokenizer={"train": {"vocab_size": 700}})["seconds"]
    before = snapshot(out)
    with pytest.raises(shardmill.ShardmillError, match="will not be replaced"):
        train(job, out=out, vocab_size=800)
    assert snapshot(out) == before


def test_nanochats_files(job, tmp_path, documents):
    train(job, special_tokens=["<|bos|>", "<|user_start|>"])
    ours = shardmill.Tokenizer.load(job.out)
    export(ours._spec, "nanochat", locate(tmp_path / "nanochat"))
    encoding = pickle.loads((tmp_path / "nanochat/tokenizer.pkl").read_bytes())
    lengths = torch.load(tmp_path / "nanochat/token_bytes.pt")
    ids = ours.encode(documents[20])
    assert encoding.encode_ordinary(documents[20]) == ids.tolist()
    assert encoding.encode_single_token("<|bos|>") == 598
    assert (lengths.dtype, lengths[598:].tolist()) == (torch.int32, [0, 0])
    assert lengths[ids.astype(np.int64)].sum() == len(documents[20].encode())


def test_an_export_that_gives_other_ids_is_not_saved(job, monkeypatch):
    monkeypatch.setattr(
        "shardmill.tokenizer.training.models.rank_files",
        lambda ranks, _, specials: rank_files(ranks, r"[\s\S]", specials),
    )
    with pytest.raises(shardmill.ShardmillError, match="different ids"):
        train(job)
    assert not (job.out / "tokenizer").exists()


def test_gpt2_is_saved_with_a_rank_file(job):
    job.run("output.total_tokens=1000", tokenizer="gpt2")
    notes = json.loads((job.out / "tokenizer/tokenizer.tiktoken.json").read_text())
    assert notes["special_tokens"] == {"<|endoftext|>": 50256}
    assert len((job.out / "tokenizer/tokenizer.tiktoken").read_bytes().splitlines()) == 50256
