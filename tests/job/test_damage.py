"""No file of a user's is lost, and no damaged or stale one is served."""

import json
import os
import random
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.commands.verify import verify
from shardmill.engines import make_engine
from shardmill.storage import locate
from support.chat import talk
from support.jobs import hashes, result, snapshot, texts_of

MAIN, MORE = {"name": "main", "tokens": 1500}, {"name": "more", "tokens": 500}
LOOK_ALIKES = [
    *(
        f"{folder}/{number}.parquet"
        for folder in ("removed", "dedup", "index", "documents/a", "documents/own")
        for number in ("202601", "000007")
    ),
    *("data_train_000099.bin", "data_val_000001.bin", "data_train_000001.mask", "train/data_train_000001.bin"),
    *("_layout.7", "train.bin", "_staged/mine.bin", "_journal/mine.json", "_work/parts/mine.part", "_brief"),
]


def notes(file, topic="cats"):
    file.write_text(
        "".join(json.dumps({"text": f"Note {at % 250} about {topic}.", "score": at % 10}) + "\n" for at in range(300))
    )
    return {"name": "a", "path": file}


@pytest.fixture
def config(job, tmp_path):
    return job.config(
        notes(tmp_path / "a.jsonl"),
        dedup="exact",
        phases=[MAIN],
        output={"path": tmp_path / "out", "shard_tokens": 500},
    )


@settings(max_examples=40)
@given(
    st.sets(st.sampled_from(LOOK_ALIKES), min_size=1, max_size=3),
    st.sampled_from(["again", "overwrite", "rename", "append", "mend", "curate"]),
)
def test_only_what_a_record_names_is_deleted(config, tmp_path, names, action):
    shutil.rmtree(out := tmp_path / "out", ignore_errors=True)
    (shardmill.curate if action == "curate" else shardmill.run)(config)
    for name in names:
        (out / name).parent.mkdir(exist_ok=True, parents=True)
        (out / name).write_text("mine")
    try:
        if action == "curate":
            shardmill.curate(config, "sources.a.where=score > 2", overwrite=True)
        elif action == "append":
            shardmill.run(config | {"phases": [MAIN, MORE]}, append=True)
        else:
            for file in ("data_train_000001.bin", "removed/000000.parquet") * (action == "mend"):
                (out / file).unlink()
            overrides = ["name=other", "dedup=null"] * (action == "rename")
            shardmill.run(config, *overrides, overwrite=action in ("overwrite", "rename"))
    except ShardmillError as error:
        assert "is in the way" in str(error) and action not in ("again", "mend")
    assert [(out / name).read_text() for name in names] == ["mine"] * len(names)


@pytest.mark.parametrize(
    "name",
    [
        "data_train_000001.bin",
        "data_train_000001.mask",
        "index/000001.parquet",
        "dedup/000000.parquet",
        "_layout",
        "manifest.json",
    ],
)
@pytest.mark.parametrize("appended", [False, True])
def test_a_file_of_zeros_is_refused_and_mended(config, tmp_path, name, appended):
    config["output"]["pack"], out = 50, tmp_path / "out"
    shardmill.run(config)
    config["phases"] = [MAIN, MORE][: 1 + appended]
    manifest, name = shardmill.run(config, append=appended), f"{name}.1" if appended and name == "_layout" else name
    whole = snapshot(out)
    (out / name).write_bytes(bytes(len(whole[name])))
    if name.startswith("data"):
        with pytest.raises(ShardmillError, match=name):
            shardmill.Windows(shardmill.open_shards(out), 50, labels=True)[0]
    assert shardmill.run(config)["shards"] == manifest["shards"]
    assert snapshot(out).keys() == whole.keys() and (snapshot(out) == whole or name == "manifest.json")


@pytest.mark.parametrize("name", ["index/000001.parquet", "dedup/000000.parquet", "_layout"])
def test_verify_and_an_append_see_damage_to_what_an_append_needs(config, tmp_path, name):
    shardmill.run(config)
    out, more = tmp_path / "out", config | {"phases": [MAIN, MORE]}
    clean = shutil.copytree(out, tmp_path / "clean")
    data = bytearray((out / name).read_bytes())
    data[len(data) // 2] ^= 1
    (out / name).write_bytes(data)
    problems = verify(locate(shutil.copytree(out, tmp_path / "copy")), make_engine("inline"))["problems"]
    assert [one["file"] for one in problems] == [name]
    assert (
        shardmill.run(more, append=True)["shards"] == shardmill.run(more, f"output.path={clean}", append=True)["shards"]
    )


def test_everything_is_flushed_before_the_manifest_names_it(config, tmp_path, monkeypatch):
    flushed, fsync, replace = set(), os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: flushed.add(os.fstat(file).st_ino) or fsync(file))

    def checking(source, target):
        if target.endswith("manifest.json"):
            with open(source) as file:
                listed = [path for path in snapshot(tmp_path / "out") if f'"{path}"' in file.read() or file.seek(0)]
            assert len(listed) > 5 and all((tmp_path / "out" / path).stat().st_ino in flushed for path in listed)
        replace(source, target)

    monkeypatch.setattr(os, "replace", checking)
    shardmill.run(config)


def test_an_input_that_keeps_its_size_and_time_is_noticed(config, tmp_path, caplog):
    config |= {"tokenizer": {"train": {"vocab_size": 270}}}
    shardmill.run(config, work := f"execution.work_dir={tmp_path / 'work'}")
    status = (file := tmp_path / "a.jsonl").stat()
    notes(file, "dogs")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ShardmillError, match=r"a\.jsonl has changed"):
        shardmill.run(config, work)
    caplog.clear()
    shardmill.run(config, work, overwrite=True)
    assert all("dogs" in text for text in texts_of(tmp_path / "out")[:-1])
    assert f"tokenizer.load={tmp_path / 'out'}" in caplog.messages[0]  # before any work
    kept = shardmill.run(config, f"tokenizer.load={tmp_path / 'out'}", "seed=1", overwrite=True)["tokenizer"]
    assert caplog.text.count("tokenizer.load=") == 1 and kept["vocab_size"] == 270


@pytest.mark.parametrize("moves", [0, 1])
def test_a_stopped_curation_leaves_the_old_result_or_is_refused(config, job, tmp_path, monkeypatch, moves):
    shardmill.curate(config)
    replace, done, source = os.replace, [], {"path": tmp_path / "out/documents"}

    def stopping(old, new):
        done.extend([new] * ("/documents/" in new))
        if len(done) > moves:
            raise KeyboardInterrupt
        replace(old, new)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping)
        shardmill.curate(config, "sources.a.where=score > 4", overwrite=True)
    if moves:
        with pytest.raises(ShardmillError, match="has not finished"):
            job.run(sources=source)
    else:
        assert job.run(sources=source)["documents"] == 250
    shardmill.curate(config, "sources.a.where=score > 4", overwrite=not moves)
    assert job.run(sources=source)["documents"] == 125
    assert not [*tmp_path.glob("out/_staged"), *tmp_path.glob("out/_journal")]


@pytest.mark.parametrize("stop_at", [1, 5, 9, 14, 18, 22])
def test_a_stopped_overwrite_leaves_the_old_output_or_none_and_resumes(config, tmp_path, monkeypatch, stop_at):
    old, replace, count = shardmill.run(config), os.replace, iter(range(stop_at))

    def stopping(source, target):
        if next(count, None) is None:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(os, "replace", stopping)
        shardmill.run(config, "name=new", "execution.workers=1", overwrite=True)
    if (tmp_path / "out/manifest.json").exists():
        assert result("verify", tmp_path / "out")["ok"]
    assert hashes(shardmill.run(config, "name=new", overwrite=True)) == hashes(old)
    shardmill.run(config, "name=new", f"output.path={tmp_path / 'clean'}")
    assert snapshot(tmp_path / "out").keys() == snapshot(tmp_path / "clean").keys()


@pytest.mark.parametrize("seed", range(40))
def test_any_features_give_right_counts_and_mend_to_the_same_bytes(tmp_path, tokenizer, monkeypatch, seed):
    draw, out = random.Random(seed), tmp_path / "out"
    maybe = lambda value, otherwise=None: draw.choice([value, otherwise])  # noqa: E731
    monkeypatch.setattr("shardmill.sources.units.UNIT_BYTES", maybe(3000, 1 << 25))
    monkeypatch.setattr("shardmill.parts.pools.LEAST_UNITS", 9)
    chats = [talk(f"Question {at % 70}?", f"Answer {at % 70}.")[: 1 + bool(at % 3)] for at in range(90)]
    (tmp_path / "chat.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in chats))
    sources = [
        notes(tmp_path / "a.jsonl")
        | {"where": maybe("score > 2"), "filters": maybe(["mask_pii"], []), "max_documents": maybe(200)},
        {"name": "b", "path": tmp_path / "chat.jsonl", "messages": "messages", "max_documents": maybe(80)},
    ]
    is_late = draw.random() < 0.5
    weights = [{"a": 1}, *({"a": draw.randint(0, 2), "b": 1} for _ in range(3))]
    phases = [{"name": f"p{at}", "tokens": draw.randint(700, 3000), "weights": one} for at, one in enumerate(weights)]
    output = {
        "path": out,
        "shard_tokens": 300,
        "pack": maybe(100),
        "shuffle": draw.random() < 0.7,
        "drop_last": draw.random() < 0.3,
    }
    config = {
        "tokenizer": {
            "load": tokenizer,
            "chat_template": "chatml",
            "add_special_tokens": ["<|im_start|>", "<|im_end|>"],
        },
        "dedup": maybe("exact"),
        "holdout": maybe({"share": 0.2, "max_tokens": maybe(200)}),
        "output": output | {"format": draw.choice(["llmc", "olmo", "raw"])},
        "execution": {"engine": "inline", "work_dir": maybe(tmp_path / "work")},
    }
    sources = [one | {"max_epochs": 50} for one in sources]
    shardmill.run(config | {"sources": sources[: 2 - is_late], "phases": phases[:1]})
    for count in (3, 4):
        manifest = shardmill.run(config := config | {"sources": sources, "phases": phases[:count]}, append=True)
    assert manifest["sources"]["b"]["skipped"]["nothing_to_train"] <= 30
    if config["dedup"]:
        assert manifest["sources"]["b"]["skipped"]["duplicate"] > 0
    assert result("verify", out, "--against-source", 300)["ok"]
    whole = snapshot(out)
    for name in draw.sample([name for name in whole if name.startswith(("data", "index", "dedup", "_layout"))], 6):
        (out / name).unlink()
    assert shardmill.run(config) == manifest
    assert snapshot(out) == whole
