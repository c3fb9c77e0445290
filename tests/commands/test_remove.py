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
    chats.append(chats[4] | {"id": "copy"})
    sources = [
        {"path": write_rows(tmp_path / "code", files), "column": "content", "join": {"by": "repo"}, "fim": {}},
        {"path": write_rows(tmp_path / "chats", chats), "messages": "messages"},
    ]
    specials = [*SPECIALS, "<|im_start|>", "<|im_end|>"]
    job.tokenizer = {"load": job.tokenizer, "add_special_tokens": specials, "chat_template": "chatml"}
    job.run(*OUTPUT, sources=[one | {"id_column": "id"} for one in sources])
    before, lengths = tokens(job.out), [one["length"] for row in index_of(job.out) for one in row["files"] or ()]
    found = remove(job, [files[5]["id"], "c4"])
    assert (found["documents"], secrets_in(job.out)) == (3, 0)
    assert (tokens(job.out) != before).sum() <= found["tokens"] < max(lengths) + 120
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


CODE = {"column": "content", "id_column": "id"}
JOIN = {"by": "repo", "order_by": "path", "header": "<repo_name>{repo}", "each": "<file_sep>{path}\n{content}\n"}
LAYOUTS = [{}, {"join": JOIN}, {"fim": {"rate": 1}, "repeat": 2}, {"join": JOIN, "fim": {"rate": 1}}]


@pytest.mark.parametrize(
    ("listed", "pack", "has_input"), [(0, None, False), (2, None, False), (3, 40, False), (1, 40, True)]
)
def test_exact_copies_go_however_they_are_laid_out(job, tmp_path, listed, pack, has_input):
    job.tokenizer, sources = {"load": job.tokenizer, "add_special_tokens": SPECIALS}, []
    for at, layout in enumerate(LAYOUTS):
        files = repositories(20, at)
        for number in (2, 9):
            files[number] |= {"id": f"{at}:{number}", "path": f"{at}/{number}.c", "content": ROWS[3]["text"]}
        files[12]["content"] = ROWS[3]["text"].replace("quokka", "numbat")
        sources.append(CODE | layout | {"path": write_rows(tmp_path / f"in/{at}", files)})
    job.run(*OUTPUT, "output.validation_shards=0", f"output.pack={json.dumps(pack)}", sources=sources)
    assert result("search", job.out, ROWS[3]["text"])["count"] == 10
    if not has_input:
        shutil.rmtree(tmp_path / "in")
    assert remove(job, [f"{listed}:2"])["documents"] == 8
    assert result("search", job.out, "quokka")["count"] == 0
    assert result("search", job.out, "numbat")["count"] >= 10
    assert result("verify", job.out)["ok"]


def test_a_repository_loses_its_name_with_its_last_file(job, tmp_path):
    job.tokenizer, files = {"load": job.tokenizer, "add_special_tokens": SPECIALS}, repositories(40)
    files[:2] = [one | {"repo": "quokka"} for one in files[:2]]
    job.run(*OUTPUT, sources=CODE | {"path": write_rows(tmp_path / "in", files), "join": JOIN})
    for file, left in zip(files, (1, 0), strict=False):
        remove(job, [file["id"]])
        assert secrets_in(job.out) == left
    assert is_sound(job.out)


@pytest.mark.parametrize(
    ("source", "dedup"),
    [({"where": "id != 'mirror'"}, None), ({"dedup_substrings": {"min_bytes": 50}}, None), ({}, "exact")],
)
def test_an_id_that_curation_removed_takes_its_copy_along(job, tmp_path, source, dedup):
    rows = [*ROWS[:70], ROWS[77], ROWS[77] | {"id": "mirror"}]
    del rows[3]
    job.run(*OUTPUT, sources=source | {"path": write_rows(tmp_path / "in", rows), "id_column": "id"}, dedup=dedup)
    ids = ["mirror", *["0-77"] * bool(dedup)]
    assert secrets_in(job.out) == 1
    assert (remove(job, ids)["removed"], secrets_in(job.out)) == (ids, 0)


@pytest.mark.parametrize("is_cut_first", [True, False])
def test_it_stays_out_whatever_is_cut_from_it(job, tmp_path, is_cut_first):
    header = " ".join(row["text"] for row in ROWS[100 : 130 if is_cut_first else 101])  # the others are then much alike

    def source(prefix, is_cut):
        rows = [row | {"id": prefix + row["id"], "text": f"{header}\n{row['text']}"} for row in ROWS[4:78]]
        return {"path": write_rows(tmp_path / prefix, rows), "id_column": "id", "dedup_lines": is_cut}

    job.run(*OUTPUT, sources=source("old", is_cut_first))
    remove(job, ["old0-77"])
    assert job.run(*OUTPUT, sources=source("new", not is_cut_first), out=job.out, overwrite=True)["documents"] == 73
    assert secrets_in(job.out) == 0


def test_ids_that_are_masked_are_still_found_one_by_one(job, tmp_path):
    rows = [row | {"id": f"http://93.184.216.{at}/"} for at, row in enumerate(ROWS[:80])]
    source = {"path": write_rows(tmp_path / "in", rows), "id_column": "id", "filters": ["mask_pii"]}
    (listed := tmp_path / "excluded.txt").write_text(rows[3]["id"])
    job.run(*OUTPUT, sources=source, exclude={"ids": listed})
    ids = {row["id"] for row in index_of(job.out)}
    assert (len(ids), secrets_in(job.out), "93.184" in str(ids)) == (79, 1, False)
    assert len(result("inspect", job.out, "--id", rows[77]["id"])["places"]) == 1
    assert (remove(job, [rows[77]["id"]])["documents"], secrets_in(job.out)) == (1, 0)
    rows[77]["text"] = "quokka, rewritten"
    write_rows(tmp_path / "in", rows)
    job.run(*OUTPUT, "execution.engine=processes", sources=source, exclude={"ids": listed}, out=job.out, overwrite=True)
    assert secrets_in(job.out) == 0


@pytest.mark.parametrize(("source", "dedup"), [({"where": "id != 'mirror'"}, None), ({}, "exact")])
def test_what_is_excluded_is_no_example_for_another_step(job, tmp_path, caplog, source, dedup):
    source |= {"path": write_rows(tmp_path / "in", [*ROWS[:9], ROWS[3] | {"id": "mirror"}]), "id_column": "id"}
    job.run(sources=source, dedup=dedup)
    assert "quokka" in cli("inspect", job.out, "--removed", "--json")
    (listed := tmp_path / "ids.txt").write_text("mirror")
    job.run(sources=source, dedup=dedup, exclude={"ids": listed})
    assert "`exclude` lists no document that the other steps kept" in caplog.text
    assert "quokka" not in cli("inspect", job.out, "--removed", "--json")
    listed.unlink()
    assert "quokka" not in cli("inspect", job.out, "--removed", "--json")


def test_a_tokenizer_learns_nothing_from_what_is_left_out(job, tmp_path):
    rows = [*ROWS[4:70], {"id": "odd", "text": "zqxj " * 900, "topic": "odd", "score": 0}]
    source = {"name": "web", "path": write_rows(tmp_path / "in", rows), "id_column": "id"}
    job.tokenizer = {"train": {"vocab_size": 300}}

    def knows_it(keys, **settings):
        job.run("output.validation_shards=0", sources=source | keys, **settings)
        return len(shardmill.Tokenizer.load(job.out).encode(" zqxj")) == 1

    assert not knows_it({"repeat": "(score > 0)::INT"})
    assert not knows_it({"group_by": "topic"}, phases=[{"name": "main", "weights": {"web": 1, "web/odd": 0}}])
    assert not knows_it({"group_by": "topic"}, phases=[{"name": "main", "weights": {"web/news": 1}}])
    assert knows_it({"group_by": "topic"}, phases=[{"name": "main", "weights": {"web": 1, "web/news": 0}}])
    assert knows_it({})
    remove(job, ["odd"])
    (job.out / "tokenizer/tokenizer.json").unlink()
    assert knows_it({}, out=job.out)  # mended as it was
    assert not knows_it({}, out=job.out, overwrite=True)


@pytest.mark.parametrize(
    ("tokenizer", "texts"), [(None, ["It is 1 23", "It is 12 3"]), ("google-t5/t5-small", ["ሰላም ለዓለም", "สวัสดี โลก"])]
)
def test_a_text_that_only_looks_like_a_copy_stays(job, tmp_path, tokenizer, texts):
    job.tokenizer = tokenizer or job.tokenizer
    rows = [*ROWS[4:20], *(ROWS[0] | {"id": f"odd {at}", "text": text} for at, text in enumerate(texts))]
    job.run(sources={"path": write_rows(tmp_path / "in", rows), "id_column": "id"})
    assert remove(job, ["odd 0"])["documents"] == 1
