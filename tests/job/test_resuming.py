"""Running a job again: after success, after a crash, and after a change."""

import json
import os
import shutil

import pytest

from shardmill import ShardmillError
from shardmill.parts.tasks import PartMaker
from shardmill.report.page import write_report
from shardmill.shards.tasks import Workshop
from shardmill.storage import locate
from shardmill.storage.claims import claim
from shardmill.training.count import SampleCounter
from support.jobs import hashes, snapshot, write_parquet

TRAINED = {"train": {"vocab_size": 500}}
STEPS = {"count": (SampleCounter, "_count"), "encode": (PartMaker, "_encode"), "write": (Workshop, "write")}


class Steps(dict):
    """Counts the steps that finish, and interrupts the run once a stage has finished `stop[stage]` of them."""

    def __init__(self, monkeypatch):
        super().__init__(dict.fromkeys(STEPS, 0))
        self.stop = {}
        for stage, (owner, name) in STEPS.items():
            monkeypatch.setattr(owner, name, self.counting(stage, getattr(owner, name)))

    def counting(self, stage, step):
        def counted(*arguments):
            if self.stop.get(stage) == self[stage]:
                raise KeyboardInterrupt
            result = step(*arguments)
            self[stage] += 1
            return result

        return counted


@pytest.fixture
def steps(monkeypatch, small_units):
    """Every part is stored, and a task writes one shard."""
    for name in ("job.flow.HELD_BYTES", "job.flow.HELD_BYTES_PER_CORE"):
        monkeypatch.setattr(f"shardmill.{name}", 0)
    monkeypatch.setattr("shardmill.mixture.sections.RUN_SHARDS", 1)
    return Steps(monkeypatch)


def interrupted(job, steps, stage, *overrides, **settings):
    steps.stop = {stage: steps[stage] + 3}
    with pytest.raises(KeyboardInterrupt):
        job.run("execution.workers=1", *overrides, **settings)
    steps.stop = {}
    assert not (job.out / "manifest.json").exists()


def lasting(out):
    return {name: data for name, data in snapshot(out).items() if name not in ("manifest.json", "_job.json")}


@pytest.mark.parametrize("stage", STEPS)
def test_a_resumed_job_repeats_no_step(job, steps, stage):
    job.run(tokenizer=TRAINED)
    clean, once = lasting(job.out), dict(steps)
    interrupted(job, steps, stage, tokenizer=TRAINED)
    job.run("execution.workers=1", tokenizer=TRAINED, out=job.out)
    assert lasting(job.out) == clean
    assert steps == {name: 2 * count for name, count in once.items()}


def test_of_parts_in_memory_only_those_that_no_shard_holds_are_encoded_again(job, steps, monkeypatch):
    monkeypatch.setattr("shardmill.job.flow.HELD_BYTES", 1 << 30)
    monkeypatch.setattr("shardmill.parts.pools.MOST_UNITS", 4)
    monkeypatch.setattr("shardmill.mixture.sections.RUN_TOKENS", 1)
    monkeypatch.setattr("shardmill.job.mill.RUN_TOKENS", 1)
    expected, once = hashes(job.run()), steps["encode"]
    steps.stop = {"write": 2 * steps["write"] - 1}
    with pytest.raises(KeyboardInterrupt):
        job.run("execution.workers=1")
    steps.stop = {}
    assert not list(job.out.glob("_work/parts/*.part"))
    assert hashes(job.run(out=job.out)) == expected
    assert 2 * once < steps["encode"] < 2.5 * once


def test_damaged_parts_and_shards_are_not_trusted(job, steps):
    expected = hashes(job.run())
    interrupted(job, steps, "write")
    for file in [
        *job.out.glob("_work/parts/*.part"),
        *job.out.glob("_work/job/*[0-3].encoded"),
        job.out / "data_train_000001.bin",
    ]:
        data = bytearray(file.read_bytes())
        data[len(data) // 3] ^= 1
        file.write_bytes(data)
    assert hashes(job.run(out=job.out)) == expected
    assert lasting(job.out) == lasting(job.folder / "out-0")


def test_a_finished_job_is_left_alone(job, steps, caplog):
    manifest = job.run(tokenizer=TRAINED)
    before, done = {path: path.stat().st_mtime_ns for path in job.out.rglob("*") if path.is_file()}, dict(steps)
    assert job.run("execution.engine=ray", "execution.workers=7", tokenizer=TRAINED, out=job.out) == manifest
    assert "Nothing to do" in caplog.text
    assert {path: path.stat().st_mtime_ns for path in job.out.rglob("*") if path.is_file()} == before
    assert steps == done


@pytest.mark.parametrize("finished", [True, False])
def test_a_changed_job_is_refused_with_what_differs(job, steps, tmp_path, finished):
    job.corpus, job.tokenizer = (
        shutil.copytree(job.corpus, tmp_path / "in"),
        shutil.copytree(job.tokenizer, tmp_path / "tokenizer"),
    )
    job.run() if finished else interrupted(job, steps, "encode")
    out, before = job.out, snapshot(job.out)

    def refused(message, *overrides):
        with pytest.raises(ShardmillError, match=f"{message}.*--overwrite"):
            job.run(*overrides, out=out)
        assert snapshot(out) == before

    refused("seed was 0 and is now 1", "seed=1")
    refused("output.shard_tokens was 30000 and is now 5000", "output.shard_tokens=5k")
    document = json.loads((job.tokenizer / "tokenizer.json").read_text())
    document["model"]["merges"].pop()
    (job.tokenizer / "tokenizer.json").write_text(json.dumps(document))
    refused("the tokenizer is a different one")
    write_parquet(job.corpus / "part-0.parquet", ["changed"])
    refused("part-0.parquet has changed")
    os.rename(job.corpus / "part-1.parquet", job.corpus / "part-9.parquet")
    refused("part-1.parquet is gone.*part-9.parquet is new")


def test_overwrite_deletes_only_what_shardmill_wrote(job, tmp_path):
    job.run("output.format=megatron", f"execution.work_dir={tmp_path / 'work'}")
    own = {"notes.txt": b"mine", "other_train_000001.bin": b"mine", "index/notes.parquet": b"mine"}
    for name, data in own.items():
        (job.out / name).write_bytes(data)
    parts, out = snapshot(tmp_path / "work"), job.out
    write_report(locate(out))
    job.run("name=new", "output.shard_tokens=100k", out=out, overwrite=True)
    job.run("name=new", "output.shard_tokens=100k")
    assert lasting(out) == lasting(job.out) | own
    assert snapshot(tmp_path / "work") == parts != {}


@pytest.mark.parametrize("name", ["manifest.json", "data_train_000001.bin"])
def test_another_programs_files_are_never_replaced(job, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(ShardmillError, match="is in the way"):
        job.run(out=tmp_path, overwrite=True)
    assert snapshot(tmp_path) == {name: b"{}"}


def test_two_live_runs_do_not_mix(job, tmp_path):
    with claim(locate(tmp_path / "out")), pytest.raises(ShardmillError, match="Another run is writing"):
        job.run(out=tmp_path / "out")


def test_an_output_that_cannot_be_written_is_found_first(job, tmp_path, steps):
    (tmp_path / "file").write_text("")
    for overrides, out in (([], tmp_path / "file/out"), ([f"execution.work_dir={tmp_path}/file/work"], None)):
        with pytest.raises(ShardmillError, match="Cannot write"):
            job.run(*overrides, out=out)
    assert steps["encode"] == 0
