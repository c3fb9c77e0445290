"""What is in and around an output folder survives a job, and a job's accounts are counted and not assumed."""

import json
import os
import shutil
import subprocess
import sys

import pyarrow as pa
import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.mixture.blend import Blend
from shardmill.parts.encoding import UnitEncoder
from shardmill.storage import locate
from support.jobs import cli, hashes, index_of, result, snapshot, write_parquet

TEMPORARY = f".shardmill-{'0' * 32}.tmp"
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def put(files):
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")


def test_only_our_own_files_are_deleted_from_a_linked_work_folder(job, tmp_path):
    scratch, out = tmp_path / "scratch", tmp_path / "out"
    put(scratch / name for name in ("notes.txt", "parts/mine.part", "deep/er/file", "counts/x.counts", "7.json"))
    (scratch / "empty").mkdir()
    before = snapshot(scratch)
    out.mkdir()
    (out / "_work").symlink_to(scratch)
    job.run(out=out, tokenizer={"train": {"vocab_size": 300}})
    assert snapshot(scratch) == before
    assert (scratch / "empty").exists()


def test_overwriting_spares_a_file_that_is_only_named_like_a_shard(job):
    job.run()
    put([stranger := job.out / "data_train_000099.bin"])
    job.run("name=other", out=job.out, overwrite=True)
    assert list(job.out.glob("data_*")) == [stranger]


def test_dead_writers_files_are_removed_and_live_ones_are_not(job, tmp_path):
    out, work = tmp_path / "out", tmp_path / "work"
    put(folder / TEMPORARY for folder in (out, out / "index", out / "tokenizer", work, work / "parts", work / "counts"))
    with locate(work / "parts/another-jobs").create() as sink:
        job.run(f"execution.work_dir={work}", out=out)
        sink.write(b"whole")
    assert (work / "parts/another-jobs").read_bytes() == b"whole"
    assert not list(tmp_path.rglob("*.tmp"))


@pytest.fixture
def foreign(job, tmp_path):
    """A tokenizer as transformers saves one."""
    (folder := tmp_path / "out/tokenizer").mkdir(parents=True)
    shutil.copy(job.tokenizer / "tokenizer.json", folder)
    settings = {"tokenizer_class": "GPT2Tokenizer", "bos_token": {"content": "<|endoftext|>"}, "my_setting": [1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def test_a_users_tokenizer_inside_the_output_is_left_as_it_is(job, foreign):
    before = snapshot(foreign)
    for overwrite in (False, False, True):
        job.run(tokenizer=foreign, out=foreign.parent, overwrite=overwrite)
        assert snapshot(foreign) == before
        assert result("verify", foreign.parent, "--against-source", 5)["ok"]
    job.run(out=foreign.parent, overwrite=True)
    assert snapshot(foreign.parent / "tokenizer.backup-1") == before


def test_a_loaded_tokenizer_keeps_its_settings_and_template(job, foreign, tmp_path):
    job.run(tokenizer=foreign)
    cli("export", foreign, tmp_path / "exported", "--format", "huggingface")
    for folder in (job.out / "tokenizer", tmp_path / "exported"):
        assert json.loads((folder / "tokenizer_config.json").read_text())["my_setting"] == [1]
        assert (folder / "chat_template.jinja").read_text() == TEMPLATE


@pytest.mark.parametrize("settings", [{}, {"tokenizer": {"train": {"vocab_size": 300}}}])
def test_overwrite_keeps_the_old_output_until_the_new_one_is_whole(job, settings):
    manifest, before = job.run(), snapshot(job.out)
    with pytest.raises(ShardmillError, match="max_epochs"):
        job.run("output.total_tokens=10M", out=job.out, overwrite=True, **settings)
    assert {name: data for name, data in snapshot(job.out).items() if name in before} == before
    assert job.run(out=job.out) == manifest


def write_as(file, texts):
    if file.suffix == ".parquet":
        write_parquet(file, texts)
    elif file.suffix == ".arrow":
        with pa.ipc.new_stream(str(file), pa.schema({"text": pa.string()})) as writer:
            writer.write_table(pa.table({"text": texts}), 20)
    else:
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt", "in.parquet", "in.arrow"])
@pytest.mark.parametrize("change", ["cut", "rewritten, with its time set back"])
def test_a_file_that_changes_while_it_is_read_stops_the_job(job, tmp_path, monkeypatch, name, change):
    write_as(file := tmp_path / name, [f"old {number}" for number in range(3000)])
    monkeypatch.setattr("shardmill.sources.streams.BATCH_BYTES", 2000)
    add, status = UnitEncoder.encode, file.stat()

    def changing(*arguments, **options):
        if change == "cut":
            os.truncate(file, status.st_size // 2)
        else:
            file.write_bytes(file.read_bytes().replace(b"old", b"new"))
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
        return add(*arguments, **options)

    monkeypatch.setattr(UnitEncoder, "encode", changing)
    with pytest.raises(ShardmillError, match=f"{name} changed while the job was reading it"):
        job.run(sources={"path": file})
    assert not list(job.out.rglob("*.part"))


def test_a_changed_bos_token_is_refused(job, tmp_path):
    job.tokenizer = shutil.copytree(job.tokenizer, tmp_path / "tokenizer")
    job.run()
    (job.out / "data_train_000001.bin").unlink()
    settings = job.tokenizer / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"bos_token": "<|pad|>"}))
    with pytest.raises(ShardmillError, match=r"separators' ids were \(998, None\) and are now \(999, None\)"):
        job.run(out=job.out)


@pytest.mark.parametrize("name", ["storage", "a.path", "execution"])
def test_no_name_hides_a_change_of_a_source(job, name):
    job.run(sources={"name": name, "path": job.corpus})
    with pytest.raises(ShardmillError, match="column was 'text' and is now 'id'"):
        job.run(sources={"name": name, "path": job.corpus, "column": "id"}, out=job.out)


def test_overriding_the_path_keeps_the_split():
    config = {"sources": [{"hub": "a/b", "split": "test"}], "output": {"path": "out"}}
    assert shardmill.load_config(config, "sources.0.path=saved").sources[0].split == "test"


@pytest.fixture
def project(job, tmp_path, monkeypatch):
    """A folder with its input and a config that names it by a relative path."""
    shutil.copytree(job.corpus, tmp_path / "project/in")
    (tmp_path / "project/in/lines.txt").write_text("one line\n" * 100)
    monkeypatch.chdir(tmp_path / "project")
    return job.config({"path": "in"}, "out", tokenizer={"train": {"vocab_size": 300}})


def test_content_decides_after_a_touch_or_a_copy(project, tmp_path, monkeypatch, caplog):
    manifest = shardmill.run(project)
    assert "compare" not in caplog.text
    os.utime("in/part-0.parquet")
    assert shardmill.run(project) == manifest
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy", copy_function=shutil.copy))
    shutil.rmtree(tmp_path / "project")
    os.remove("out/data_train_000001.bin")
    assert shardmill.run(project) == manifest
    assert result("verify", "out", "--against-source", 100)["compared_with_source"] == 100
    caplog.clear()
    shardmill.run(project)
    assert "compare" not in caplog.text

    (tmp_path / "copy/in/lines.txt").write_text("one line\n" * 99 + "two line\n")
    with pytest.raises(ShardmillError, match=r"lines\.txt has changed"):
        shardmill.run(project)


def test_parts_are_reused_by_content(project, tmp_path, monkeypatch, caplog):
    shardmill.run(project, "execution.work_dir=work")
    monkeypatch.chdir(shutil.copytree(tmp_path / "project", tmp_path / "copy", copy_function=shutil.copy))
    (tmp_path / "copy/in/lines.txt").write_text("two line\n" * 100)
    again = ["tokenizer.load=out/tokenizer", "output.path=again"]
    manifest = shardmill.run(project, "execution.work_dir=work", *again)
    assert "1 units encoded, 4 reused" in caplog.text
    assert hashes(manifest) == hashes(shardmill.run(project, *again, "output.path=cold"))


def test_documents_that_the_planner_loses_are_noticed(job, monkeypatch):
    interleaved = Blend._interleaved
    monkeypatch.setattr(Blend, "_interleaved", lambda *arguments: interleaved(*arguments)[50:])
    with pytest.raises(ShardmillError, match="counts of source source1 do not add up"):
        job.run()


def test_verify_adds_up_the_accounts(job):
    manifest = job.run()
    manifest["sources"]["source1"]["rows"] += 1
    (job.out / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ShardmillError, match="1 file"):
        cli("verify", job.out)


def test_documents_without_tokens_are_counted_whatever_the_work_folder_holds(job, tmp_path):
    file = write_parquet(tmp_path / "in.parquet", ["a b c", " ", "b"] * 400)
    settings = {
        "sources": {"path": file},
        "tokenizer": {"train": {"model": "words", "special_tokens": ["<unk>", "<s>"]}},
    }
    kept = f"execution.work_dir={tmp_path / 'work'}"
    assert job.run(kept, **settings)["sources"]["source1"]["skipped"] == {"no_tokens": 400}
    assert min(row["length"] for row in index_of(job.out)) == 2
    warm, cold = (job.run("output.total_tokens=500", *more, **settings)["sources"] for more in ([kept], []))
    assert warm == cold
    assert 40 < cold["source1"]["skipped"]["no_tokens"] <= 400


def test_plan_and_run_share_by_the_text_and_not_by_the_files(job, tmp_path, documents):
    for name, ballast in (("lean", ""), ("bulky", "x" * 3000)):
        rows = (json.dumps({"text": text[:80], "meta": ballast}) for text in documents[10:400])
        (tmp_path / f"{name}.jsonl").write_text("\n".join(rows))
    config = job.file([{"name": name, "path": tmp_path / f"{name}.jsonl"} for name in ("lean", "bulky")])
    planned, ran = (result(command, config, "output.total_tokens=2000")["sources"] for command in ("plan", "run"))
    assert planned["lean"]["used_tokens"] == pytest.approx(ran["lean"]["target_tokens"], rel=0.02)
    assert ran["lean"]["tokens"] == pytest.approx(1000, abs=30)


@pytest.mark.parametrize(("max_epochs", "enough"), [(2.1, False), (2.6, True)])
def test_plan_knows_that_validation_is_not_repeated(job, max_epochs, enough):
    tokens = job.run()["tokens"]
    settings = [
        f"output.total_tokens={2 * tokens}",
        f"output.shard_tokens={tokens // 3}",
        f"sources.0.max_epochs={max_epochs}",
    ]
    config = job.file()
    assert bool(result("plan", config, *settings)["warnings"]) != enough
    if enough:
        shardmill.run(config, *settings)
    else:
        with pytest.raises(ShardmillError, match=r"max_epochs to 2\.5"):
            shardmill.run(config, *settings)


def test_a_record_with_a_field_that_this_release_lacks_is_read(job):
    manifest = job.run()
    record = json.loads((job.out / "_job.json").read_text())
    del record["config"]["output"]["drop_last"]
    (job.out / "_job.json").write_text(json.dumps(record | {"later": 1}))
    assert job.run(out=job.out) == manifest


def test_messages_go_through_logging(job):
    program = "import logging, shardmill, sys; {}; shardmill.run(sys.argv[1])"

    def streams(set_up):
        done = subprocess.run(
            [sys.executable, "-c", program.format(set_up), job.file()], capture_output=True, text=True
        )
        return "encode  done" in done.stdout, "encode  done" in done.stderr

    assert streams("pass") == (False, True)
    assert streams("logging.basicConfig(stream=sys.stdout)") == (True, False)
