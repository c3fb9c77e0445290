"""Layout and writing, with consecutive integers as tokens, so that a misplaced one is plain to see."""

import itertools
import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.commands.verify import verify
from shardmill.engines import make_engine
from shardmill.hashing import LazyPermutation, permutation
from shardmill.parts.encoding import UnitEncoder
from shardmill.storage import locate
from support.jobs import documents_of, hashes, index_of, write_parquet


@given(
    lengths=st.lists(st.lists(st.integers(1, 6) | st.integers(1, 60), min_size=1, max_size=15), min_size=1, max_size=3),
    weights=st.none() | st.lists(st.integers(1, 5), min_size=3, max_size=3),
    total=st.none() | st.integers(1, 500),
    shard=st.integers(7, 90) | st.just(600),
    validation=st.integers(0, 2),
    shuffle=st.booleans(),
)
def test_documents_are_whole_and_appear_once_an_epoch(
    tmp_path, numbers, lengths, weights, total, shard, validation, shuffle
):
    shutil.rmtree(tmp_path)
    ids, sources, documents = itertools.count(1), [], {}
    for at, sizes in enumerate(lengths):
        own = [list(itertools.islice(ids, size)) for size in sizes]
        for file in range(0, len(own), 4):
            path = write_parquet(
                tmp_path / f"in{at}/{file:02}.parquet", [" ".join(map(str, one)) for one in own[file : file + 4]]
            )
            documents |= {(str(path), row): one for row, one in enumerate(own[file : file + 4])}
        sources.append(
            {"name": f"s{at}", "path": tmp_path / f"in{at}", "weight": weights and weights[at], "max_epochs": 1000}
        )
    output = {"path": (out := tmp_path / "out"), "shard_tokens": shard, "total_tokens": total, "begin_token": None}
    output |= {"validation_shards": validation, "shuffle": shuffle}
    try:
        manifest = shardmill.run(
            {
                "sources": sources,
                "tokenizer": numbers,
                "output": output,
                "execution": {"engine": "inline", "workers": 1},
            }
        )
    except ShardmillError as error:
        assert "outside the validation shards" in str(error)
        assume(False)

    rows, found = index_of(out), documents_of(out)
    expected = [documents[row["file"], row["row"]] for row in rows]
    assert found[:-1] == expected[:-1]
    assert found[-1] == expected[-1][: len(found[-1])]
    assert manifest["cut_documents"] == (found[-1] != expected[-1]) <= bool(total)
    assert list(itertools.chain(*found)) == shardmill.open_shards(out, "all")[:].tolist()
    assert manifest["tokens"] == total if total else weights or sorted(found) == sorted(documents.values())
    assert shuffle or total or found == sorted(found)
    assert {one["tokens"] for one in manifest["shards"][:-1]} <= {shard}

    uses, held_out = (
        Counter((row["file"], row["row"]) for row in rows),
        {(row["file"], row["row"]) for row in rows if row["shard"] < validation},
    )
    assert all(uses[key] == 1 for key in held_out)
    for source in sources:
        times = [uses[key] for key in documents if key[0].startswith(str(source["path"])) and key not in held_out]
        assert max(times, default=0) - min(times, default=0) <= 1
        counts = manifest["sources"][source["name"]]
        assert counts["rows"] + counts["repeats"] == counts["documents"] + sum(counts["skipped"].values())
        assert total or not counts["repeats"]
        assert (
            counts["skipped"].get("not_needed", 0)
            == sum(not uses[key] for key in documents if key[0].startswith(str(source["path"])))
            or not counts["target_tokens"]
        )

    # Each share is missed by less than a document. Without weights, shares follow the text's bytes.
    found_tokens = [sum(row["length"] for row in rows if row["source"] == one["name"]) for one in sources]
    if weights:
        own = weights[: len(lengths)]
        size = total or min(sum(sizes) / weight for sizes, weight in zip(lengths, own, strict=True)) * sum(own)
        for tokens, sizes, weight in zip(found_tokens, lengths, own, strict=True):
            assert abs(tokens - size * weight / sum(own)) < max(sizes) + 1
    assert verify(locate(out), make_engine("inline"), against_source=5)["problems"] == []


@pytest.fixture
def mixture(tmp_path, documents):
    lines = [line for text in documents for line in text.splitlines() if line]
    for name, own in (("web", lines[:9000]), ("code", lines[9000:12000])):
        for file in range(10):
            write_parquet(tmp_path / f"{name}/{file}.parquet", own[file::10], row_group_size=100)
    return [
        {"name": "web", "path": tmp_path / "web", "weight": 0.7},
        {"name": "code", "path": tmp_path / "code", "weight": 0.3},
    ]


@pytest.fixture
def encoded(monkeypatch):
    """The tokens of each batch that was really encoded."""
    made, encode = [], UnitEncoder.encode

    def counting(*arguments, **options):
        made.append((done := encode(*arguments, **options)).batch(np.dtype("u2")).table["tokens"].sum())
        return done

    monkeypatch.setattr(UnitEncoder, "encode", counting)
    return made


def test_weights_and_total_are_met_and_a_small_need_encodes_little(job, mixture, encoded):
    manifest = job.run("output.total_tokens=50k", "output.shard_tokens=10k", sources=mixture)
    assert manifest["tokens"] == 50_000
    assert manifest["sources"]["web"]["tokens"] == pytest.approx(35_000, abs=50)
    assert all(abs(shard["sources"]["web"]["tokens"] - 7000) < 200 for shard in manifest["shards"])
    assert len({row["file"] for row in index_of(job.out)}) == 20
    everything = sum(encoded)
    encoded.clear()
    job.run("output.total_tokens=2k", sources=mixture)
    assert sum(encoded) < everything / 5


def test_weights_alone_give_the_largest_mixture_and_a_short_source_is_named(job, mixture):
    manifest = job.run(sources=mixture)
    code = manifest["sources"]["code"]
    assert (code["documents"], code["repeats"]) == (3000, 0)
    assert code["tokens"] / manifest["tokens"] == pytest.approx(0.3, abs=0.001)
    more = ["sources.web.weight=0.3", f"output.total_tokens={3 * code['tokens']}", "output.validation_shards=0"]
    with pytest.raises(ShardmillError, match=rf"code has {code['tokens']:,} tokens.*max_epochs to 1\.5"):
        job.run(*more, sources=mixture)
    assert job.run(*more, "sources.code.max_epochs=1.6", sources=mixture)["sources"]["code"][
        "repeats"
    ] == pytest.approx(1500, abs=150)


def test_a_kept_work_folder_spares_encoding(job, mixture, encoded, tmp_path):
    kept, plain = (
        f"execution.work_dir={tmp_path / 'work'}",
        [{"name": one["name"], "path": one["path"]} for one in mixture],
    )
    job.run(kept, sources=plain)
    changes = ["seed=3", "output.shard_tokens=7k", "output.format=npy", "output.total_tokens=30k"]
    assert encoded
    encoded.clear()
    recut = job.run(kept, *changes, sources=mixture)
    job.run(kept, "output.shuffle=false", sources=plain)
    assert not encoded
    write_parquet(tmp_path / "web/00.parquet", ["added"])
    job.run(kept, sources=plain)
    assert len(encoded) == 1
    (tmp_path / "web/00.parquet").unlink()
    assert hashes(recut) == hashes(job.run(*changes, sources=mixture))


def drawn_rows(job, *overrides, path):
    job.run(*overrides, sources={"path": path, "id_column": "id"})
    return {int(row["id"].removeprefix("doc-")) for row in index_of(job.out)}


def test_a_sample_is_fair_and_a_larger_one_holds_it(job, sorted_source, encoded, tmp_path, request):
    kept = f"execution.work_dir={tmp_path / 'work'}"
    small = drawn_rows(job, "output.total_tokens=20k", kept, path=sorted_source)
    tenths = np.bincount([row // 2000 for row in small])
    assert np.abs(tenths - len(small) / 10).max() < 3.5 * np.sqrt(len(small) / 10)
    counts = json.loads((job.out / "manifest.json").read_text())["sources"]["source1"]
    is_one_pool = request.node.callspec.params["sorted_source"] in ("one file", "small files")
    assert counts["rows"] == 20_000 if is_one_pool else counts["rows"] < 5000
    assert all(
        row["row"] == int(row["id"][4:]) % (100 if sorted_source.is_dir() else 10**6) for row in index_of(job.out)
    )

    large = drawn_rows(job, "output.total_tokens=200k", kept, path=sorted_source)
    warm, both = json.loads((job.out / "manifest.json").read_text()), sum(encoded)
    assert small < large
    assert both <= job.run(sources={"path": sorted_source})["tokens"]  # nothing was encoded twice
    cold = job.run("output.total_tokens=200k", sources={"path": sorted_source, "id_column": "id"})
    assert (hashes(cold), cold["sources"]) == (hashes(warm), warm["sources"])


def test_a_weighted_source_without_tokens_is_named(job, mixture, caplog):
    job.run("sources.code.weight=0.000001", "output.total_tokens=10k", sources=mixture)
    assert "Source code has a weight but gets no tokens" in caplog.text


def test_rows_are_numbered_where_earlier_stretches_were_not_encoded(job, tmp_path, small_units):
    (tmp_path / "a.txt").write_text("".join(f"{number}\n" for number in range(60_000)))
    job.run("output.total_tokens=3000", sources={"path": tmp_path / "a.txt"})
    decode, rows = shardmill.Tokenizer.load(job.out).decode, index_of(job.out)[:-1]
    assert [decode(ids[1:]) for ids in documents_of(job.out)[:-1]] == [str(row["row"]) for row in rows]
    assert max(row["row"] for row in rows) > 50_000


def test_the_shuffle_mixes_files_and_follows_the_seed(job, small_units):
    first = job.run()
    order = [int(row["id"].removeprefix("doc-")) for row in index_of(job.out)]
    assert abs(np.corrcoef(order, np.arange(len(order)))[0, 1]) < 0.15
    assert hashes(first) == hashes(job.run("execution.workers=5")) != hashes(job.run("seed=1"))


@given(st.integers(1, 300), st.integers(0, 9))
def test_lazy_permutations(size, seed):
    order = LazyPermutation(size, seed)
    assert sorted(found := order(np.arange(size)).tolist()) == list(range(size))
    assert found == [order(place) for place in range(size)]


def test_orders_are_the_same_in_every_release():
    assert permutation(8, "slices", 0).tolist() == [5, 3, 0, 4, 6, 1, 7, 2]
    assert LazyPermutation(8, "windows", 0)(np.arange(8)).tolist() == [6, 5, 0, 4, 1, 7, 3, 2]
