"""`search` and the audits of `inspect`, against the input's own text."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.errors import ShardmillError
from shardmill.loader.sampler import WindowSampler
from support.jobs import cli, hashes, result, write_parquet
from support.tagged import pages, rows_in, tokens_by, write_rows


@pytest.mark.parametrize("output", [[], ["output.pack=100", "output.dtype=uint16"]])
def test_every_occurrence_is_found_wherever_shards_and_rows_end(job, documents, output):
    job.run("output.shard_tokens=7000", *output)
    tokenizer, stream = shardmill.Tokenizer.load(job.out), shardmill.open_shards(job.out, "all")
    edge = tokenizer.decode(stream[6995:7005]) if not output else documents[-1][500:1500]
    for text in ("the", "e o", "(", "東京", "<|endoftext|>", "\n\n", edge):
        assert result("search", job.out, text, "--limit", 0)["count"] == sum(one.count(text) for one in documents) > 0
    found = result("search", job.out, pattern := r"[0-9]+\.[0-9]+", "--regex")
    expected = [(f"doc-{at}", one) for at, text in enumerate(documents) for one in re.findall(pattern, text)]
    assert sorted((one["id"], one["match"]) for one in found["matches"]) == sorted(expected)
    assert found["sources"] == {"source1": len(expected)} and sum(found["phases"].values()) == len(expected)
    for one in found["matches"]:
        assert one["match"][0] in tokenizer.decode([shardmill.open_shards(job.out, one["split"])[one["position"]]])


def test_text_stays_text_and_bad_patterns_are_refused(job, tmp_path, shared_ray):
    job.run(sources={"path": write_parquet(tmp_path / "in.parquet", ["a \x1b[31m [bold]needle"] * 9)})
    shown = cli("search", job.out, "needle", "--ray")
    assert "9 match(es)" in shown and "\x1b" not in shown and "[bold]»needle«" in shown
    for pattern, message in (("(?<=a)b", "look-around"), ("a*", "empty text")):
        with pytest.raises(ShardmillError, match=message):
            cli("search", job.out, pattern, "--regex")


def test_the_items_of_a_set(job, documents, tmp_path):
    job.run()
    items = [text.upper() for text in documents[7:600] if 30 < len(text.split()) < 60][:5]
    items.insert(2, pages(1)[0]["text"])
    (file := tmp_path / "set.jsonl").write_text("".join(json.dumps({"question": one}) + "\n" for one in items))
    found = result("search", job.out, "--set", file, "--column", "question")
    assert (found["items"], [one["item_row"] for one in found["matches"]]) == (6, [0, 1, 3, 4, 5])


def test_totals_by_a_column_and_making_an_appended_output_again(job, tmp_path):
    web = {"name": "web", "path": write_rows(tmp_path / "in", rows := pages(300)), "keep_columns": "topic"}
    late = web | {"name": "late", "path": write_rows(tmp_path / "late", more := pages(50, 1))}
    job.run(sources=web)
    manifest = job.run(sources=late, phases=[{"name": "b", "weights": {"late": 1}}], out=job.out, append=True)
    totals = result("inspect", job.out, "--by", "topic")["totals"]
    assert {one["value"]: one["documents"] for one in totals} == Counter(row["topic"] for row in rows + more)
    assert {one["value"]: one["tokens"] for one in totals} == tokens_by(rows_in(job.out, "all"), "topic")
    with pytest.raises(ShardmillError, match="keep_columns"):
        cli("inspect", job.out, "--by", "score")
    for at, run in enumerate(manifest["runs"]):
        again = shardmill.run(run["config"], f"output.path={tmp_path / 'again'}", append=bool(at))
    assert hashes(again) == hashes(manifest)


@pytest.mark.parametrize("pack", ["null", 128])
def test_the_documents_of_a_step(job, tmp_path, pack):
    job.run(f"output.pack={pack}")
    loader = shardmill.data_loader(job.out, length=128, global_batch_size=6, seed=5, origins=True, skip_steps=[1])
    batches, stream = iter(loader), shardmill.open_shards(job.out)
    next(batches), next(batches)
    (state := tmp_path / "state.json").write_text(json.dumps(loader.state_dict()))
    starts = next(batches)["position"].tolist()
    expected = {stream.document_at(at)["id"] for start in starts for at in range(start, start + 128)}
    for way in (["--state", state], ["--step", 3, "--length", 128, "--global-batch-size", 6, "--seed", 5]):
        assert {one["id"] for one in result("inspect", job.out, *way)["documents"]} == expected


@given(st.lists(st.integers(1, 40), min_size=1, max_size=3), st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9))))
def test_no_window_is_repeated_or_missed_as_the_batch_size_changes(sizes, turns):
    def sampler(size):
        return WindowSampler(sizes, size, epochs=2, drop_last=False)

    seen, before = [], sampler(1)
    for size, steps in [*turns, (4, 1000)]:
        now = sampler(size)
        now.start_at(before.start_step, before.reached())
        batches = list(now)
        assert len(now) == len(batches)
        seen += [window for batch in batches[:steps] for window in batch]
        now.start_at(now.start_step + len(batches[:steps]), now.origin)
        before = now
    assert seen == [window for batch in sampler(1) for window in batch]
