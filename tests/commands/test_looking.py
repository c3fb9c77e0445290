"""plan, inspect, compare, report and demo."""

import html
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import shardmill
from shardmill.cli import app
from shardmill.commands import compare
from shardmill.report.figures import compression
from support.jobs import cli, command, index_of, library, library_ids, need, result, snapshot, write_parquet

HOSTILE = "</script></pre><img src=x onerror=alert(1)> \x1b[2J\x9b\x07\r\u202e {{ 7*7 }} [bold]"


@pytest.mark.parametrize(
    "overrides",
    [[], ["output.total_tokens=100k"], ["sources.source1.max_documents=400"], ["tokenizer.train.vocab_size=600"]],
)
def test_plan_foretells_a_run_and_writes_nothing(job, overrides, small_units):
    config = job.file()
    before, plan = snapshot(job.folder), result("plan", config, *overrides)
    assert snapshot(job.folder) == before
    assert "±" in cli("plan", config, *overrides)
    manifest = shardmill.run(config, *overrides)
    assert plan["tokens"] == pytest.approx(manifest["tokens"], rel=0.2 if "max_doc" in str(overrides) else 0.05)
    assert plan["sources"]["source1"]["files"] == 4


def test_inspect_finds_the_document_by_position_offset_and_id(job, documents):
    job.run("output.shard_tokens=500")
    row = max(index_of(job.out)[20:], key=lambda row: row["length"])
    position = row["shard"] * 500 + row["offset"] + row["length"] - 1  # two shards on from where it begins
    [place] = result("inspect", job.out, "--position", position - 500, "--context", 3)["places"]
    assert (place["document"], place["offset_in_document"]) == (row, row["length"] - 1)
    assert documents[int(row["id"].removeprefix("doc-"))].endswith("".join(place["tokens"][:4]))
    assert result("inspect", job.out, "--shard", place["shard_file"], "--offset", position % 500, "--context", 3)[
        "places"
    ] == [place]
    assert "".join(result("inspect", job.out, "--id", "doc-0")["places"][0]["tokens"]) == "<|endoftext|>" + documents[0]
    assert result("inspect", job.out)["documents"] == len(documents)
    with pytest.raises(shardmill.ShardmillError, match="is not one"):
        cli("inspect", job.out, "--position", "1B")


@pytest.fixture
def hostile(job, tmp_path):
    job.run(
        "output.validation_shards=0",
        sources={"name": HOSTILE, "path": write_parquet(tmp_path / "<b>\x1b.parquet", [HOSTILE])},
    )
    return job.out


def test_control_characters_never_reach_the_terminal(hostile):
    coloured = command("inspect", hostile, "--position", 3, env={"FORCE_COLOR": "1"}).stdout
    shown = re.sub(r"\x1b\[[\d;]+m", "", coloured)
    assert shown != coloured
    assert r"\x1b[2J\x9b\x07\r\u202e" in shown.splitlines()[-1]
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]", shown + cli("inspect", hostile))


def test_the_report_shows_text_as_text_in_a_browser(hostile, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    need(browser, "the program chromium")
    page = cli("report", hostile).strip()
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-first-run",
        "--disable-quic",
    ]
    flags = [
        "--headless",
        "--disable-gpu",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        *quiet,
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    dom = subprocess.run(
        [browser, *flags, "--dump-dom", f"file://{page}"], capture_output=True, text=True, timeout=120
    ).stdout
    sample = html.unescape(re.sub("<[^>]*>", "", re.search("<pre>(.*?)</pre>", dom)[1]))
    assert (
        sample == r"<|endoftext|></script></pre><img src=x onerror=alert(1)> \x1b[2J\x9b\x07\r\u202e {{ 7*7 }} [bold]"
    )
    assert "<script" not in dom
    assert [source[:10] for source in re.findall(r'<img src="([^"]*)"', dom)] == ["data:image"] * 5


def test_the_compression_curve_equals_real_smaller_tokenizers(job, documents):
    ours = shardmill.Tokenizer.load(job.tokenizer)
    curve = compression(ours._spec, np.bincount(ours.encode_batch(documents)[0], minlength=1000), 1e6)
    size = curve["sizes"][20]
    shardmill.train(job.config(tokenizer={"train": {"vocab_size": size, "special_tokens": ["<a>", "<b>"]}}))
    assert curve["bytes_per_token"][20] == 1e6 / sum(map(len, library_ids(library(job.out / "tokenizer"), documents)))


@pytest.mark.parametrize("limit", [{"sample": {"documents": 300}}, {"max_documents": 310}, {}])
def test_compare_uses_documents_that_training_did_not_see(job, tmp_path, monkeypatch, limit, small_units):
    words = [f"word{number}" + " the" * 30 for number in range(600)]
    train = {"model": "words", "special_tokens": ["<unk>"]}
    config = job.file({"path": write_parquet(tmp_path / "in.parquet", words), **limit}, tokenizer={"train": train})
    shardmill.train(config)
    measured, measure = [], compare._measure
    monkeypatch.setattr(compare, "_measure", lambda encoder, texts: measured.append(texts) or measure(encoder, texts))
    found = result("compare", job.out / "tokenizer", job.tokenizer, "--on", config)["sources"]["source1"]
    seen = library(job.out / "tokenizer").get_vocab()
    unseen = [text for text in words if text.split()[0] not in seen]
    assert (found["held_out"], sorted(measured[0])) == (bool(limit), sorted(unseen or words))
    by_words, by_bytes = found["tokenizers"].values()
    assert (by_words["round_trip_failures"], by_bytes["round_trip_failures"]) == (len(unseen), 0)
    assert by_words["bytes_per_token"] == pytest.approx(found["bytes"] / (31 * found["documents"]), abs=1e-3)


def test_the_demo_ends_with_its_report(tmp_path):
    assert "prose" in cli("demo", tmp_path / "demo", "execution.engine=inline")
    assert "Mixture in each shard" in (tmp_path / "demo/report.html").read_text()
    manifest = shardmill.open_shards(tmp_path / "demo").manifest
    assert {shard.get("phase") for shard in manifest["shards"]} >= {"main", "anneal"}
    assert (
        min(manifest["sources"]["prose"]["skipped"][why] for why in ("duplicate", "gopher_quality:gopher_short_doc"))
        > 20
    )
    assert result("verify", tmp_path / "demo", "--against-source", 50)["ok"]


@pytest.mark.parametrize("name", [one.callback.__name__ for one in app.registered_commands])
def test_help_has_an_example(name):
    assert f"shardmill {name}" in cli(name, "--help").partition("Example:")[2]


def test_an_error_is_one_line_without_a_traceback(tmp_path):
    done = command("run", "--input", tmp_path / "*.parquet", "--output", tmp_path / "out")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert done.stderr.startswith("Error: Source input: no data file matches")
