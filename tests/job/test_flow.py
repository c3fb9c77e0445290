"""A job reads once, writes as it goes, and keeps what it can when it stops."""

import json
import threading
from collections import Counter

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.parts.tasks import PartMaker
from shardmill.shards.tasks import Workshop
from support.jobs import hashes, index_of, result, snapshot, write_parquet


@pytest.fixture
def pools(monkeypatch, small_units):
    for name in ("LEAST_UNITS", "MOST_UNITS"):
        monkeypatch.setattr(f"shardmill.parts.pools.{name}", 5)
    for module in ("mixture.sections", "job.mill"):
        monkeypatch.setattr(f"shardmill.{module}.RUN_TOKENS", 1)


def test_each_row_is_read_once_with_a_holdout_and_phases(job, pools, documents):
    calls = Counter()
    source = {"path": job.corpus, "filters": [lambda row: calls.update([row["id"]]) or True]}
    manifest = job.run(sources=source, holdout={"share": 0.1}, phases=[{"name": "a", "tokens": "90k"}, {"name": "b"}])
    assert manifest["documents"] == len(calls) == calls.total() == len(documents)


def test_shards_come_early_and_parts_do_not_pile_up(job, pools, monkeypatch):
    monkeypatch.setattr("shardmill.job.flow.memory", lambda: 0)
    encode, write, events = PartMaker._encode, Workshop.write, []
    monkeypatch.setattr(PartMaker, "_encode", lambda *arguments: events.append(None) or encode(*arguments))
    monkeypatch.setattr(
        Workshop,
        "write",
        lambda *arguments: events.append(len(list(job.out.glob("_work/parts/*")))) or write(*arguments),
    )
    job.run("output.shard_tokens=10k", "execution.workers=1")
    stored = [count for count in events if count is not None]
    assert events.index(stored[0]) < events.count(None) / 2 > max(stored) > 0


def test_a_task_that_stalls_holds_up_no_other(job, pools, monkeypatch):
    expected, encode, tasks, go_on = hashes(job.run()), PartMaker._encode, [], threading.Event()

    def stalling(maker, task):
        tasks.append(task)
        if len(tasks) == 15:  # which is several pools on
            go_on.set()
        assert task is not tasks[0] or go_on.wait(20)
        return encode(maker, task)

    monkeypatch.setattr(PartMaker, "_encode", stalling)
    assert hashes(job.run("execution.workers=2")) == expected


@pytest.mark.parametrize("fix", ["the file", "the setting"])
def test_a_late_bad_row_can_be_corrected_and_the_right_shards_stay(job, pools, tmp_path, documents, fix):
    lines = [json.dumps({"text": text}) + "\n" for text in documents]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jsonl").write_text("".join(lines[:600]))
    (last := tmp_path / "in/b.jsonl").write_text("".join(lines[600:]) + "{broken\n")
    settings, source = ["output.shuffle=false", "execution.workers=1"], {"path": tmp_path / "in"}
    with pytest.raises(ShardmillError, match=r"b\.jsonl"):
        job.run(*settings, sources=source)
    out, early = job.out, (job.out / "data_train_000001.bin").stat().st_ino
    if fix == "the file":
        last.write_text("".join(lines[600:]))
    else:
        source |= {"on_bad_rows": "skip"}
    assert hashes(job.run(*settings, sources=source, out=out)) == hashes(job.run(*settings, sources=source))
    assert (out / "data_train_000001.bin").stat().st_ino == early
    assert snapshot(out).keys() == snapshot(job.out).keys()


def test_a_source_that_is_too_small_stops_the_job_at_its_probe_and_that_is_kept(job, pools, caplog):
    with pytest.raises(ShardmillError, match=r"has about .* max_epochs"):
        job.run("output.total_tokens=1M")
    assert not list(job.out.glob("*.bin"))
    job.run("output.total_tokens=1M", "sources.0.max_epochs=9", out=job.out)
    assert " 0 reused" not in caplog.text


def test_a_resume_reads_no_shard_that_is_untouched(job, pools, monkeypatch):
    write = Workshop.write
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Workshop, "write", lambda self, task: write(self, task) if task.plan.shards[0].number < 5 else stop()
        )
        job.run("execution.workers=1")
    monkeypatch.setattr(
        "shardmill.output.files.File.problem",
        lambda file, folder: pytest.fail(file.path) if "data_" in file.path else None,
    )
    assert hashes(job.run(out=job.out)) == hashes(job.run())


def stop():
    raise KeyboardInterrupt


def test_a_large_file_is_several_parts(job, tmp_path, documents, monkeypatch):
    monkeypatch.setattr("shardmill.parts.tasks.PART_WEIGHT", 20_000)
    job.run(sources={"path": write_parquet(tmp_path / "a.parquet", documents, row_group_size=10_000)})
    assert sorted(row["row"] for row in index_of(job.out)) == list(range(len(documents)))
    assert result("verify", job.out, "--against-source", 200)["ok"]


def test_many_shards_open_from_the_brief_as_from_the_manifest(job, monkeypatch):
    monkeypatch.setattr("shardmill.output.brief.LEAST_SHARDS", 2)
    manifest = job.run(
        "output.shard_tokens=5k", "output.pack=100", phases=[{"name": "a", "tokens": "50k"}, {"name": "b"}]
    )

    def seen():
        streams = [shardmill.open_shards(job.out, **keys) for keys in ({}, {"phase": "b"}, {"source": "source1"})]
        return [(one.identity, one.phases, one[:].tolist(), one.document_at(7000)) for one in streams]

    with monkeypatch.context() as patch:
        patch.delattr("shardmill.output.folder.OutputFolder.read_manifest")
        brief = seen()
    assert shardmill.open_shards(job.out).manifest == manifest
    (job.out / "_brief").unlink()
    assert seen() == brief
    trained = [one["files"][0]["sha256"] for one in manifest["shards"] if one["split"] == "train"]
    assert brief[0][0] == shardmill.hashing.fingerprint(trained)  # as in the checkpoints of every release


def test_a_packed_shards_edges_are_its_indexs(job):
    job.run("output.pack=100")

    def windows():
        found = shardmill.Windows(shardmill.open_shards(job.out), 77, labels=True)
        return [{key: list(values) for key, values in found[at].items()} for at in range(0, len(found), 37)]

    with_edges = windows()
    manifest = json.loads((job.out / "manifest.json").read_text())
    for shard in manifest["shards"]:
        shard["files"] = [file for file in shard["files"] if not file["path"].endswith(".edges")]
    (job.out / "manifest.json").write_text(json.dumps(manifest))
    assert windows() == with_edges
