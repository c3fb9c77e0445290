"""Phases, appends and the holdout."""

import itertools
import json
import os
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

import shardmill
from shardmill import ShardmillError
from shardmill.commands.verify import verify
from shardmill.engines import make_engine
from shardmill.storage import locate
from support.jobs import cli, documents_of, hashes, index_of, result, snapshot, texts_of, write_parquet

LENGTHS = st.lists(st.integers(1, 6) | st.integers(1, 40), min_size=3, max_size=14)
PHASE = st.tuples(st.integers(1, 150), st.lists(st.integers(0, 4), min_size=3, max_size=3).filter(lambda w: any(w[:2])))


def is_held_out(text, share):
    return xxh3_64_intdigest(text.encode()) < share * 2**64


def data_files(out):
    return {path: data for path, data in snapshot(out).items() if path.endswith((".bin", ".parquet"))}


@settings(max_examples=max(60, settings.default.max_examples // 2))
@given(
    lengths=st.lists(LENGTHS, min_size=4, max_size=4),
    phases=st.lists(PHASE, min_size=1, max_size=4),
    first_run=st.integers(1, 4),
    holdout=st.none() | st.tuples(st.sampled_from([0.1, 0.3]), st.none() | st.integers(1, 40)),
    shard=st.integers(7, 60),
    validation=st.integers(0, 1),
    shuffle=st.booleans(),
)
def test_each_phase_goes_on_where_the_last_left_off(
    tmp_path, numbers, lengths, phases, first_run, holdout, shard, validation, shuffle
):
    """Each append is of one phase. The first brings the source s2, and a file for s0 that sorts before its others."""
    shutil.rmtree(tmp_path)
    ids, documents, out = itertools.count(1), {}, tmp_path / "out"

    def write(name, sizes):
        own = [list(itertools.islice(ids, size)) for size in sizes]
        path = write_parquet(tmp_path / f"{name}.parquet", [" ".join(map(str, one)) for one in own], row_group_size=3)
        documents.update({(str(path), row): one for row, one in enumerate(own)})

    def run(listed, count, **options):
        phase_list = [
            {"name": f"p{at}", "tokens": tokens, "weights": {f"s{n}": one for n, one in enumerate(weights[:count])}}
            for at, (tokens, weights) in listed
        ]
        config = {
            "sources": [{"name": f"s{at}", "path": tmp_path / f"s{at}", "max_epochs": 1000} for at in range(count)],
            "phases": phase_list,
            "holdout": holdout and {"share": holdout[0], "max_tokens": holdout[1]},
            "tokenizer": numbers,
            "output": {"path": out, "shard_tokens": shard, "begin_token": None, "shuffle": shuffle},
            "execution": {"engine": "inline", "workers": 1},
        }
        try:
            return shardmill.run(config, f"output.validation_shards={validation}", **options)
        except ShardmillError as error:
            assert any(why in str(error) for why in ("outside the validation", "0 tokens that no", "has no documents"))
            assume(False)

    write("s0/b", lengths[0])
    write("s1/b", lengths[1])
    first_documents, numbered = set(documents), list(enumerate(phases))
    manifest = run(numbered[:first_run], 2)
    for at, phase in numbered[first_run:]:
        if at == first_run:
            write("s2/b", lengths[2])
            write("s0/a", lengths[3])
        before = data_files(out)
        manifest = run([(at, phase)], 3, append=True)
        assert before.items() <= data_files(out).items()

    rows, found, shards = index_of(out), documents_of(out), manifest["shards"]
    keys = [(row["file"], row["row"]) for row in rows]
    assert list(itertools.chain(*found)) == shardmill.open_shards(out, "all")[:].tolist()
    assert all(one == documents[key][: len(one)] for key, one in zip(keys, found, strict=True))
    assert sum(one != documents[key] for key, one in zip(keys, found, strict=True)) == manifest["cut_documents"]

    in_val = {key for key, row in zip(keys, rows, strict=True) if shards[row["shard"]]["split"] == "val"}
    barred = {key for key, one in documents.items() if holdout and is_held_out(" ".join(map(str, one)), holdout[0])}
    assert all(keys.count(key) == 1 for key in in_val)
    if holdout:
        assert barred & set(keys) == in_val
        assert holdout[1] or barred & first_documents <= in_val
        for name in manifest["sources"]:
            assert len(shardmill.open_shards(out, "val", source=name)) <= (holdout[1] or 1e9)

    uses = Counter()
    for at, (tokens, weights) in numbered:
        own = [number for number, one in enumerate(shards) if one.get("phase") == f"p{at}"]
        assert [shards[number]["tokens"] for number in own] == [min(shard, left) for left in range(tokens, 0, -shard)]
        weights, earlier = weights[: 2 if at < first_run else 3], uses.copy()
        uses.update(key for key, row in zip(keys, rows, strict=True) if row["shard"] in own)
        for source, weight in enumerate(weights):
            known = [
                key for key in documents if f"/s{source}/" in key[0] and (at >= first_run or key in first_documents)
            ]
            given_tokens = len(shardmill.open_shards(out, "all", source=f"s{source}", phase=f"p{at}"))
            assert abs(given_tokens - tokens * weight / sum(weights)) <= max(len(documents[key]) for key in known)
            free = [key for key in known if key not in barred | in_val]
            if any(uses[key] > max(1, earlier[key]) for key in free):
                assert all(uses[key] for key in free)  # nothing is repeated while anything is unused

    for name, counts in manifest["sources"].items():
        own = {key for key in documents if f"/{name}/" in key[0]}
        assert counts["repeats"] == sum(max(0, keys.count(key) - 1) for key in own)
        if counts["rows"] == len(own):
            assert counts["skipped"].get("not_needed", 0) == len(own - barred - set(keys))
            assert counts["skipped"].get("held_out", 0) == len(own & barred - in_val)
        assert counts["rows"] <= len(own)
    assert verify(locate(out), make_engine("inline"), against_source=5)["problems"] == []


def test_phases_over_a_large_source_repeat_nothing_until_all_is_used(job, sorted_source):
    source = {"name": "a", "path": sorted_source, "id_column": "id"}
    phases = [{"name": "one", "tokens": 20_000}, {"name": "two", "tokens": 100_000}]
    job.run(sources=source, phases=phases, holdout={"share": 0.05})
    with pytest.raises(ShardmillError, match=r"no earlier phase used.*max_epochs"):
        job.run(
            sources=source, phases=[{"name": "more", "tokens": "1M"}], holdout={"share": 0.05}, out=job.out, append=True
        )
    manifest = job.run(sources=source, phases=[{"name": "rest"}], holdout={"share": 0.05}, out=job.out, append=True)
    names, counts = [row["id"] for row in index_of(job.out)], manifest["sources"]["a"]
    assert len(set(names)) == len(names) == 20_000 - counts["skipped"].get("held_out", 0) > 19_000
    assert (counts["rows"], counts["repeats"]) == (20_000, 0)
    second = [
        int(row["id"][4:]) // 2000
        for row in index_of(job.out)
        if manifest["shards"][row["shard"]].get("phase") == "two"
    ]
    assert np.bincount(second).min() > len(second) / 30


@pytest.fixture
def two(tmp_path, documents):
    lines = list(dict.fromkeys(line for text in documents for line in text.splitlines() if line))
    return [
        {"name": name, "path": write_parquet(tmp_path / f"{name}.parquet", lines[at::2])}
        for at, name in enumerate("ab")
    ]


MAIN = {"name": "main", "tokens": 90_000, "weights": {"a": 0.8, "b": 0.2}}
ANNEAL = {"name": "anneal", "tokens": 35_000, "weights": {"a": 0.3, "b": 0.7}}


def test_shares_hold_in_every_full_shard_and_the_commands_show_phases(job, two):
    config = job.file(two, phases=[MAIN, ANNEAL], holdout={"share": "5%"})
    planned, printed = result("plan", config), cli("run", config)
    manifest = json.loads((job.out / "manifest.json").read_text())
    for shard in manifest["shards"]:
        if shard["tokens"] == 30_000:
            share = {"main": 0.8, "anneal": 0.3}[shard["phase"]]
            assert shard["sources"]["a"]["tokens"] / 30_000 == pytest.approx(share, abs=0.02)
    keys = ("name", "tokens", "first_shard", "shards")
    assert [[one[key] for key in keys] for one in planned["phases"]] == [
        [one[key] for key in keys] for one in manifest["phases"]
    ]
    share = result("report", job.out)["sources"]["a"]["share"]
    assert share == pytest.approx((0.8 * 90 + 0.3 * 35) / 125, abs=0.001)
    shown = [
        cli("plan", config),
        cli("inspect", job.out),
        cli("inspect", job.out, "--position", 90_000),
        cli("verify", job.out),
    ]
    assert all("anneal" in text for text in (printed, *shown, (job.out / "report.html").read_text()))


def test_a_documents_side_follows_its_text_alone(job, two, tmp_path):
    job.run(sources=two, holdout={"share": 0.1})
    count = sum(
        shard["documents"] for shard in shardmill.open_shards(job.out).manifest["shards"] if shard["split"] == "val"
    )
    texts = texts_of(job.out)
    (tmp_path / "copies.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[::-1] * 2))
    manifest = job.run(
        "seed=9", "output.total_tokens=50k", sources={"path": tmp_path / "copies.jsonl"}, holdout={"share": 0.1}
    )
    other, copies = (
        texts_of(job.out),
        sum(shard["documents"] for shard in manifest["shards"] if shard["split"] == "val"),
    )
    assert sorted(other[-copies:]) == sorted(texts[-count:] * 2)
    assert set(other[: -copies - 1]) <= set(texts[:-count])
    assert count == pytest.approx(len(texts) / 10, rel=0.15)


def test_the_tokenizer_is_trained_without_what_is_held_out_and_compared_on_it(job, two, tmp_path):
    texts = [f"w{number}" for number in range(400)]
    train = {"model": "words", "special_tokens": ["<unk>", "<s>"]}
    job.run(
        sources={"path": write_parquet(tmp_path / "w.parquet", texts)},
        holdout={"share": 0.2},
        tokenizer={"train": train},
    )
    tokenizer = shardmill.Tokenizer.load(job.out)
    assert [tokenizer.token_to_id(text) is None for text in texts] == [is_held_out(text, 0.2) for text in texts]

    config = job.file(two, phases=[MAIN], holdout={"share": 0.1}, tokenizer={"train": {"vocab_size": 400}})
    shardmill.run(config)
    found, name = result("compare", job.out, "--on", config), str(job.out)
    ratios = {source: one["tokenizers"][name]["bytes_per_token"] for source, one in found["sources"].items()}
    for source, one in found["sources"].items():
        assert one["held_out"]
        assert one["tokenizers"][name]["tokens"] + one["documents"] == len(
            shardmill.open_shards(job.out, "val", source=source)
        )
    assert found["total"][name]["bytes_per_token"] == pytest.approx(0.8 * ratios["a"] + 0.2 * ratios["b"], abs=1e-3)
    assert 0 < found["total"][name]["uncertainty"] < 0.1


@pytest.mark.parametrize("then", ["resumed", "given up"])
@pytest.mark.parametrize("ending", [".encoded", ".bin", "_layout.1", "manifest.json", "_job.json"])
def test_an_interrupted_append_leaves_the_old_output_or_the_new(job, two, monkeypatch, ending, then):
    def append(out, phase=ANNEAL):
        return job.run(sources=two, phases=[phase], out=out, append=True)

    old, out = job.run(sources=two, phases=[MAIN]), job.out
    final = ANNEAL if then == "resumed" or ending == "_job.json" else ANNEAL | {"tokens": 900}
    expected = append(shutil.copytree(out, clean := out.with_name("clean")), final)
    replace, (manifest, seen) = os.replace, (out / "manifest.json", [])

    def interrupting(source, target):
        seen.extend([target] * target.endswith(ending))
        is_due = '"anneal"' in manifest.read_text() if ending == "_job.json" else len(seen) > (ending == ".bin")
        if target.endswith(ending) and is_due:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupting)
        append(out)
    assert hashes(shardmill.open_shards(out).manifest) == hashes(expected if ending == "_job.json" else old)
    assert result("verify", out)["ok"]
    assert append(out, final)["sources"] == expected["sources"]
    assert data_files(out) == data_files(clean)
    assert snapshot(out).keys() == snapshot(clean).keys()


def test_an_appended_output_is_mended_and_overwritten(job, two, tmp_path):
    job.run("output.total_tokens=40k", sources=two[0] | {"max_documents": 2500})
    late = {"sources": two[1], "phases": [{"name": "late", "weights": {"b": 1}}], "out": job.out}
    with pytest.raises(ShardmillError, match="different job"):
        job.run(**late)
    manifest, before = job.run(**late, append=True), data_files(job.out)
    assert [phase["name"] for phase in manifest["phases"]] == ["main", "late"]
    for file in ("data_val_000000.bin", "data_train_000002.bin"):
        (job.out / file).unlink()
    assert job.run(**late)["sources"] == manifest["sources"]
    assert data_files(job.out) == before
    job.run(sources=two[0], phases=[{"name": "more", "weights": {"a": 1}}], out=job.out, append=True)
    assert len({(row["file"], row["row"]) for row in index_of(job.out)}) == len(index_of(job.out))
    before = snapshot(job.out)
    with pytest.raises(ShardmillError, match=r"would delete the phase\(s\) main, more of"):
        job.run(**late, overwrite=True)
    with pytest.raises(ShardmillError, match="seed was 0") as refusal:
        job.run("seed=1", **late)
    assert "--overwrite" not in str(refusal.value) and snapshot(job.out) == before
    phases = [{"name": name, "tokens": 900} for name in ("main", "late", "more")]
    fresh = job.run(out=job.out, phases=phases, overwrite=True)
    assert len(list(job.out.glob("*.bin"))) == len(fresh["shards"])
    assert [path.name for path in job.out.glob("_layout*")] == ["_layout"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["phases.main.tokens=5"], "already has the phase main"),
        (["seed=1"], "seed was 0"),
        (["holdout.share=0.1"], "holdout was not given and is now given.* restore them"),
        (["sources.a.path=b.parquet"], "no longer has .*a.parquet"),
        (["phases.anneal.weights.c=1"], "'c' is no source"),
        (["output.total_tokens=5"], "in place of"),
    ],
)
def test_an_append_changes_nothing_else(job, two, monkeypatch, tmp_path, overrides, message):
    monkeypatch.chdir(tmp_path)
    job.run(sources=two, phases=[MAIN])
    before = snapshot(job.out)
    with pytest.raises(ShardmillError, match=message):
        job.run(*overrides, sources=two, phases=[MAIN, ANNEAL], out=job.out, append=True)
    with pytest.raises(ShardmillError, match="pass --append"):
        job.run(sources=two, phases=[MAIN, ANNEAL], out=job.out)
    assert snapshot(job.out) == before
