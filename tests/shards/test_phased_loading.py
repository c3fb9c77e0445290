"""The loader over sources, phases, appends, ranks and S3."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError, WindowSampler
from support.jobs import ROOT, cli, documents_of, index_of, result, write_parquet
from support.servers import free_port

PHASES = [
    {"name": "main", "tokens": 70_001, "weights": {"a": 3, "b": 1}},
    {"name": "anneal", "tokens": 20_000, "weights": {"a": 1, "b": 3}},
]


@pytest.fixture
def run(job, tmp_path, documents):
    sources = [
        {"name": name, "path": write_parquet(tmp_path / f"{name}.parquet", documents[at::2]), "id_column": "id"}
        for at, name in enumerate("ab")
    ]
    return lambda phases=PHASES, **options: job.run(sources=sources, phases=phases, holdout={"share": 0.1}, **options)


def rows_of(loader):
    return [batch["input_ids"].tolist() for batch in loader]


def test_streams_by_source_and_phase_lead_back_to_their_documents(job, run):
    manifest = run()
    rows = list(zip(index_of(job.out), documents_of(job.out), strict=True))
    for source, phase in itertools.product((None, "b"), (None, "anneal")):
        stream = shardmill.open_shards(job.out, "all", source=source, phase=phase)
        own = [
            (row, ids)
            for row, ids in rows
            if source in (None, row["source"]) and phase in (None, manifest["shards"][row["shard"]].get("phase"))
        ]
        assert stream[:].tolist() == [token for _, ids in own for token in ids]
        for (row, ids), stop in zip(own, itertools.accumulate(len(ids) for _, ids in own), strict=True):
            assert stream.document_at(stop - 1) == stream.document_at(stop - len(ids)) == row
    batch = next(iter(shardmill.data_loader(job.out, length=64, global_batch_size=16, origins=True)))
    train = shardmill.open_shards(job.out)
    assert [train.document_at(at)["source"] for at in batch["position"]] == batch["source"]
    assert [train[at : at + 64].tolist() for at in batch["position"]] == batch["input_ids"].tolist()


def test_several_outputs_are_one_stream(job):
    outputs = [(job.run(override), job.out)[1] for override in ("seed=1", "output.dtype=uint16")]
    both, parts = shardmill.open_shards(outputs), [shardmill.open_shards(out) for out in outputs]
    assert np.array_equal(both[:], np.concatenate([part[:] for part in parts]))
    assert both.document_at(len(parts[0]) + 5) == parts[1].document_at(5)
    job.run(tokenizer={"train": {"vocab_size": 300}})
    with pytest.raises(ShardmillError, match="different tokenizers"):
        shardmill.open_shards([outputs[0], job.out])


def test_an_append_changes_no_earlier_step_and_a_state_goes_on(job, run):
    def loader(**options):
        return shardmill.data_loader(job.out, length=100, global_batch_size=8, origins=True, **options)

    run(PHASES[:1])
    before, first = rows_of(loader()), loader(num_workers=1)
    assert len(list(itertools.islice(first, 5))) == 5
    state = json.loads(json.dumps(first.state_dict()))
    run(out=job.out, append=True)
    after = list(loader())
    assert rows_of(after)[: len(before)] == before
    assert [bool(batch["position"].min() > 70_000) for batch in after] == [False] * len(before) + [True] * 25
    assert after[-1]["position"].tolist() != sorted(after[-1]["position"].tolist())

    ranks = [loader(rank=rank, world_size=2) for rank in range(2)]
    for one in ranks:
        one.load_state_dict(state)
    assert [left + right for left, right in zip(*map(rows_of, ranks), strict=True)] == rows_of(after)[5:]
    assert ranks[0].state_dict()["step"] == len(after)
    for options, message in (({"seed": 1}, "seed=0"), ({"split": "val"}, "other data")):
        with pytest.raises(ShardmillError, match=message):
            loader(**options).load_state_dict(state)
    with pytest.raises(ShardmillError, match="start_step is 999"):
        loader(start_step=999)


@given(st.lists(st.integers(0, 30), min_size=1, max_size=3).filter(any), st.integers(1, 4), st.integers(1, 3))
def test_without_drop_last_every_window_comes_once(sizes, world, each):
    ranks = [
        WindowSampler(sizes, world * each, rank=at, world_size=world, drop_last=False, epochs=2) for at in range(world)
    ]
    assert sorted(window for rank in ranks for batch in rank for window in batch) == sorted([*range(sum(sizes))] * 2)
    assert all(len(rank) == len(list(rank)) and all(rank) for rank in ranks)


def test_ranks_come_from_torchruns_variables(monkeypatch):
    def first():
        return rows_of(shardmill.data_loader(shardmill.synthetic_stream(99), length=4, global_batch_size=4))[0]

    whole = first()
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert first() == whole[2:]


def test_unshifted_labels_give_transformers_the_loss_of_shifted_ones():
    import torch
    import transformers

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    ).eval()
    theirs, ours = (
        next(iter(shardmill.data_loader(shardmill.synthetic_stream(9), length=12, global_batch_size=1, **options)))
        for options in ({"labels": "unshifted", "last": "pad", "drop_last": False}, {"last": "pad"})
    )
    expected = torch.nn.functional.cross_entropy(model(ours["input_ids"]).logits[0], ours["labels"][0])
    assert model(**theirs).loss.item() == pytest.approx(expected.item())


def test_shuffled_windows_on_s3_fetch_what_they_use(job, s3, proxy):
    job.run()
    local = shardmill.data_loader(job.out, length=256, global_batch_size=16)
    job.run(out=f"{s3}/out")
    remote = shardmill.data_loader(f"{s3}/out", length=256, global_batch_size=16)
    proxy.requests.clear()
    assert rows_of(itertools.islice(remote, 5)) == rows_of(local)[:5]
    assert all(np.array_equal(remote.dataset[at]["labels"], local.dataset[at]["labels"]) for at in (700, 30, 400))
    ranges = [re.findall(r"\d+", headers["Range"]) for _, _, headers in proxy.requests]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) < 1.01 * 83 * 256 * 4


@pytest.mark.parametrize("example", ["train_ddp.py", "train_transformers.py"])
def test_an_example_evaluates_by_source_and_resumes(job, run, tmp_path, example):
    def losses(steps, folder):
        launch = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        arguments = [*launch * ("ddp" in example), ROOT / "examples" / example, job.out, tmp_path / folder, steps]
        done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return {source: float(loss) for source, loss in re.findall(r"validation loss on (\w+): (\S+)", done.stdout)}

    run()
    early, resumed, straight = losses(10, "a"), losses(20, "a"), losses(20, "b")
    assert resumed == pytest.approx(straight, abs=1e-3)
    assert all(straight[source] < early[source] for source in "ab")


def test_the_phases_of_several_outputs_are_joined_by_name(job):
    outs = {}
    for key, names in {"a": ["main", "anneal"], "b": ["main", "anneal"], "c": [], "d": ["anneal", "main"]}.items():
        phases = [{"name": name, "tokens": 2000} for name in names]
        job.run("output.validation_shards=0", f"seed={ord(key)}", **{"phases": phases} if phases else {})
        outs[key] = job.out
    stream = shardmill.open_shards([outs[key] for key in "abc"])
    parts = [(key, phase) for key, phase in zip("abcab", ["main", "main", None, "anneal", "anneal"], strict=True)]
    assert stream[:].tolist() == [
        one for key, phase in parts for one in shardmill.open_shards(outs[key], phase=phase)[:]
    ]
    assert [(one.name, one.stop) for one in stream.phases] == [("main", len(stream) - 4000), ("anneal", len(stream))]
    with pytest.raises(shardmill.ShardmillError, match="do not fit into the order"):
        shardmill.open_shards([outs["a"], outs["d"]])


def test_one_source_of_a_packed_output_keeps_its_documents_whole(job, tmp_path, documents):
    texts = [text[:150] for text in documents[7:]]
    sources = [
        {"name": name, "path": write_parquet(tmp_path / f"{name}.parquet", texts[at::2])}
        for at, name in enumerate("ab")
    ]
    job.run("output.pack=256", "output.validation_shards=0", sources=sources)
    expected = [ids for ids, row in zip(documents_of(job.out), index_of(job.out), strict=True) if row["source"] == "b"]
    stream, found = shardmill.open_shards(job.out, source="b"), []
    for item in shardmill.Windows(stream, 256, labels="unshifted", attention_mask=True, scores="entropy"):
        is_real, starts = item["attention_mask"] > 0, np.flatnonzero(item["position_ids"] == 0)
        found += [one.tolist() for one in np.split(item["input_ids"][is_real], starts[1:]) if len(one)]
        assert ((item["labels"] == -100) == (item["position_ids"] == 0)).all()
        assert item["entropy"] == pytest.approx(entropy(item["input_ids"][is_real]))
    assert found == expected
    assert next(iter(shardmill.data_loader(job.out, source="b", global_batch_size=2)))["labels"].shape == (2, 256)


def entropy(ids):
    shares = np.unique(ids, return_counts=True)[1] / len(ids)
    return -(shares * np.log2(shares)).sum() / np.log2(max(2, len(shares)))


@pytest.mark.parametrize("pack", ["null", 512])
def test_scores_leave_out_padding_and_follow_a_takedown(job, tmp_path, documents, pack):
    source = {"path": write_parquet(tmp_path / "in.parquet", documents[7:40]), "id_column": "id"}
    job.run(f"output.pack={pack}", "output.validation_shards=0", sources=source)
    (ids := tmp_path / "ids.txt").write_text("doc-5")
    for _ in range(2):
        windows = shardmill.Windows(shardmill.open_shards(job.out), 512, attention_mask=True, last="pad")
        real = [item["input_ids"][item["attention_mask"] > 0] for item in windows]
        counts = np.bincount(np.concatenate(real))
        assert counts.sum() < 512 * len(real)
        assert windows.scores("entropy") == pytest.approx(list(map(entropy, real)))
        assert windows.scores("rarity") == pytest.approx([np.median(counts.sum() / counts[one]) for one in real])
        cli("remove", job.out, "--ids", ids, "--reason", "a test")


def test_a_state_knows_how_its_windows_were_split_and_sorted(job, tmp_path):
    job.run()
    windows = shardmill.Windows(shardmill.open_shards(job.out), 128, origins=True)
    first, second = windows.split(np.array([0.5, 0.5]), seed=1)
    views = [first.sorted_by("rarity"), first.sorted_by("entropy"), first, second, windows.split(0.5, seed=2)[0]]
    own, *others = (shardmill.data_loader(view, global_batch_size=4, shuffle=False) for view in views)
    next(batches := iter(own))
    (state := tmp_path / "state.json").write_text(json.dumps(own.state_dict()))
    named = {one["position"] for one in result("inspect", job.out, "--state", state)["documents"]}
    assert named == set(next(batches)["position"].tolist())
    for loader in others:
        with pytest.raises(ShardmillError, match=r"split or sorted otherwise|other data"):
            loader.load_state_dict(json.loads(state.read_text()))
    own.load_state_dict(json.loads(state.read_text()))
    (ids := tmp_path / "ids.txt").write_text("doc-50")
    cli("remove", job.out, "--ids", ids, "--reason", "a test")
    again = shardmill.Windows(shardmill.open_shards(job.out), 128).split(0.5, seed=1)[0].sorted_by("rarity")
    with pytest.raises(ShardmillError, match="takedown"):
        shardmill.data_loader(again, global_batch_size=4, shuffle=False).load_state_dict(own.state_dict())
