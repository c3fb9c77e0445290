"""`remove` and `exclude`, by what is left in the output and by what later runs let in."""

import json
import shutil

import numpy as np
import pytest

import shardmill
from shardmill.errors import ShardmillError
from support.chat import talk
from support.jobs import cli, command, index_of, result, snapshot, texts_of
from support.tagged import SPECIALS, is_sound, pages, repositories, rows_in, write_rows

SECRET = "quokka zebu xylem"
ROWS = pages(400, size=60)
for at, times in ((3, 2), (77, 1), (301, 90)):
    ROWS[at]["text"] = f"{ROWS[at]['text']} {SECRET} " * times
GONE = ["0-3", "0-77", "0-301"]
OUTPUT = ["output.shard_tokens=9000"]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return {"name": "web", "path": write_rows(tmp_path_factory.mktemp("web"), ROWS), "id_column": "id"}


def remove(job, ids=GONE):
    (listed := job.folder / "ids.txt").write_text("\r\n".join(ids), encoding="utf-8-sig")
    return result("remove", job.out, "--ids", listed, "--reason", "request 17")


def tokens(out):
    return np.array(shardmill.open_shards(out, "all")[:])


def secrets_in(out):
    return shardmill.Tokenizer.load(out).decode(tokens(out)).count("quokka")


@pytest.mark.parametrize(
    ("overrides", "source"),
    [
        ([], {}),
        (["output.trainer=megatron"], {"repeat": 2}),
        (["output.trainer=transformers", "output.pack=300"], {}),
        (["output.trainer=nanogpt", "output.shuffle=false"], {"keep_columns": ["topic"]}),
        (["output.trainer=olmo-core", "output.total_tokens=150k"], {"max_epochs": 3}),
    ],
)
def test_the_text_goes_and_no_other_token_moves(job, web, overrides, source):
    job.run(*OUTPUT, *overrides, sources=web | source)
    before, files, is_gone = tokens(job.out), snapshot(job.out), np.zeros(len(tokens(job.out)), bool)
    for row in rows_in(job.out, "all"):
        is_gone[row["position"] :][: row["length"]] = row["id"] in GONE
    assert secrets_in(job.out) >= 90
    found = remove(job, [*GONE, "unknown"])
    assert (found["removed"], found["unmatched"], secrets_in(job.out)) == (GONE, ["unknown"], 0)
    assert (tokens(job.out) == before)[~is_gone].all()
    stream = shardmill.open_shards(job.out, "all")
    if "output.pack=300" in overrides:
        assert not stream.loss_mask[:][is_gone].any()
    else:
        assert np.bincount(tokens(job.out)[is_gone]).max() < 0.2 * is_gone.sum()  # text, and no padding
    after = snapshot(job.out)
    shards = [one["files"][0]["path"] for one in stream.manifest["shards"]]
    assert 0 < sum(after[path] != files[path] for path in shards) == found["shards"] < len(shards)
    assert not {row["id"] for row in index_of(job.out)} & set(GONE)
    assert is_sound(job.out)
    for path in shards:
        (job.out / path).unlink()
    job.run(*OUTPUT, *overrides, sources=web | source, out=job.out)
    assert all(snapshot(job.out)[path] == after[path] for path in shards)


def test_it_needs_no_input_leaves_no_trace_and_a_run_resumes(job, web, tmp_path):
    source = web | {"path": shutil.copytree(web["path"], tmp_path / "in")}
    job.run(*OUTPUT, f"execution.work_dir={tmp_path / 'work'}", sources=source)
    cli("report", job.out)
    loader = shardmill.data_loader(job.out, length=64, global_batch_size=4)
    batches = iter(loader)
    next(batches)
    state = loader.state_dict()
    shutil.rmtree(tmp_path / "in")
    remove(job)
    assert not snapshot(tmp_path / "work")
    assert not (job.out / "report.html").exists()
    assert not any(b"quokka" in data for data in snapshot(job.out).values())
    assert result("verify", job.out)["ok"]
    assert "request 17" in cli("inspect", job.out, "--id", "0-77", "0-5")
    assert remove(job)["removed_before"] == GONE
    loader = shardmill.data_loader(job.out, length=64, global_batch_size=4)
    loader.load_state_dict(state)
    assert len(loader) == state["steps_per_epoch"] - 1


@pytest.mark.parametrize("dedup", [None, "minhash"])
def test_later_runs_keep_out_the_ids_and_the_copies(job, web, tmp_path, dedup):
    copies = [ROWS[3] | {"id": "mirror"}, *([ROWS[77] | {"id": "near", "text": ROWS[77]["text"] + "!"}] * bool(dedup))]
    sources = [web, {"name": "mirrors", "path": write_rows(tmp_path / "m", copies + pages(9, 1), 1), "id_column": "id"}]
    job.run(*OUTPUT, sources=sources, dedup=dedup)
    remove(job)
    assert secrets_in(job.out) == 0
    again = [ROWS[77] | {"text": "quokka, rewritten"}, ROWS[3] | {"id": "new", "text": ROWS[3]["text"] + " and so on"}]
    late = {"name": "late", "path": write_rows(tmp_path / "late", again + pages(9, 2), 1), "id_column": "id"}
    phases = [{"name": "drop", "weights": {"late": 1}}]
    job.run(*OUTPUT, sources=late, dedup=dedup, phases=phases, out=job.out, append=True)
    assert (secrets_in(job.out), len(rows_in(job.out, phase="drop"))) == (0, 9)
    assert is_sound(job.out)
    phases = [{"name": "main", "tokens": 100}, {"name": "drop"}]
    job.run(*OUTPUT, sources=[*sources, late], dedup=dedup, phases=phases, out=job.out, overwrite=True)
    assert secrets_in(job.out) == 0


def test_a_filler_that_is_taken_down_later_goes_too(job, web):
    job.run(*OUTPUT, sources=web)
    remove(job, GONE[:1])
    start = next(row["position"] for row in rows_in(job.out, "all") if row["id"] is None)
    filler = shardmill.Tokenizer.load(job.out).decode(tokens(job.out)[start + 1 : start + 30])
    found = result("search", job.out, filler)
    assert found["count"] == 2
    remove(job, [found["matches"][0]["id"]])
    assert result("search", job.out, filler)["count"] == 0


def test_one_file_of_a_repository_and_a_conversation(job, tmp_path):
    files = repositories(60)
    files[5]["content"] += SECRET
    chats = [{"id": f"c{at}", "messages": talk(f"Question {at}?", SECRET if at == 4 else "Yes.")} for at in range(50)]
    sources = [
        {"path": write_rows(tmp_path / "code", files), "column": "content", "join": {"by": "repo"}, "fim": {}},
        {"path": write_rows(tmp_path / "chats", chats), "messages": "messages"},
    ]
    specials = [*SPECIALS, "<|im_start|>", "<|im_end|>"]
    job.tokenizer = {"load": job.tokenizer, "add_special_tokens": specials, "chat_template": "chatml"}
    job.run(*OUTPUT, sources=[one | {"id_column": "id"} for one in sources])
    before, lengths = tokens(job.out), [one["length"] for row in index_of(job.out) for one in row["files"] or ()]
    found = remove(job, [files[5]["id"], "c4"])
    assert (found["documents"], secrets_in(job.out)) == (2, 0)
    assert (tokens(job.out) != before).sum() <= found["tokens"] < max(lengths) + 60
    assert is_sound(job.out)


def test_it_can_be_stopped_at_any_write(job, web, monkeypatch):
    from shardmill.output.journal import Move

    job.run(*OUTPUT, sources=web)
    clean = shutil.copytree(job.out, job.folder / "clean")
    expected = (remove(job), tokens(job.out))[1]
    places = ["commands.remove.write_takedowns", "output.journal.Journal.confirm", "output.journal.Move.run"]
    for place in [*places, "output.folder.OutputFolder.write_manifest", "commands.remove._clear_traces"]:
        job.out = shutil.copytree(clean, job.folder / place)

        def stop(*arguments, run=Move.run, is_move="Move" in place):
            if is_move:
                run(*arguments)
            raise ShardmillError("stopped")

        with monkeypatch.context() as patch, pytest.raises(ShardmillError, match="stopped"):
            patch.setattr(f"shardmill.{place}", stop)
            remove(job)
        remove(job)
        assert (tokens(job.out) == expected).all()
        assert result("verify", job.out)["ok"]
        assert not list(job.out.glob("_staged/**/*.bin"))


def test_on_s3_and_with_ids_that_match_nothing(job, web, s3):
    job.run(*OUTPUT, sources=web, out=s3)
    remove(job)
    assert (secrets_in(s3), result("verify", s3)["ok"]) == (0, True)
    (job.folder / "ids.txt").write_text("nobody\n")
    failed = command("remove", s3, "--ids", job.folder / "ids.txt", "--reason", "none")
    assert (failed.returncode, "nobody matches no document" in failed.stdout) == (1, True)


def test_exclude_keeps_out_the_copies_too(job, tmp_path):
    rows = [*ROWS[:100], ROWS[3] | {"id": "mirror"}]
    (listed := tmp_path / "ids.txt").write_text("0-3\n 0-77 \n")
    source = {"path": write_rows(tmp_path / "in", rows), "id_column": "id"}
    job.run(sources=source, dedup="exact", exclude={"ids": listed})
    assert sorted(texts_of(job.out)) == sorted(row["text"] for row in rows if SECRET not in row["text"])
    found = result("inspect", job.out, "--id", "0-3", "--id", "mirror")["removed"]
    assert {one["id"]: one["reason"] for one in found} == {"0-3": "excluded", "mirror": "duplicate"}
    assert "quokka" not in json.dumps(result("inspect", job.out, "--removed"))
    listed.write_text("0-3\n")
    with pytest.raises(ShardmillError, match="list or evaluation set"):
        job.run(sources=source, dedup="exact", exclude={"ids": listed}, out=job.out)
    listed.write_text("\n")
    with pytest.raises(ShardmillError, match=r"ids\.txt lists no id"):
        job.run(sources=source, exclude={"ids": listed})
