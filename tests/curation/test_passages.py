"""`dedup_lines` and `dedup_substrings`, against slow, obvious twins."""

import os
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.curation.passages import Lines, Substrings
from shardmill.errors import ShardmillError
from shardmill.sources.cuts import without
from support.jobs import cli, hashes, index_of, real_documents, result, snapshot, texts_of, write_parquet
from support.tagged import is_sound

FOOTER = "All rights reserved. 著作権"


def lines_of(text):
    return [line + b"\n" for line in text.encode().split(b"\n")]


def without_common_lines(texts, most):
    counts = Counter(line for text in texts for line in {one.strip() for one in lines_of(text)} if line)
    kept = ([line if counts[line.strip()] <= most else b"" for line in lines_of(text)] for text in texts)
    return [(b"".join(lines[:-1]) + lines[-1][:-1]).decode() for lines in kept]


def repeated_bytes(texts, size):
    """As a suffix array finds them: all that lie in a window that came before."""
    seen, found = set(), set()
    for number, text in enumerate(one.encode() for one in texts):
        for at in range(len(text) - size + 1):
            found.update((number, at + step) for step in range(size if text[at : at + size] in seen else 0))
            seen.add(text[at : at + size])
    return found


def stretches(rule, texts):
    keys, checks, owners, starts, stops = rule.find(pa.array(texts, pa.large_string()))
    table = pa.table({"key": keys, "check": checks.astype(np.uint32), "address": owners})
    goes = np.concatenate([goes for _, goes in rule.repeated(lambda: [table[:3], table[3:]], 1)])
    return owners[goes], starts[goes].astype(np.int64), stops[goes].astype(np.int64)


def blanks_dropped(texts, before):
    return [text if text.strip(" \r\n") or text == old else "" for text, old in zip(texts, before, strict=True)]


@given(
    st.lists(st.lists(st.sampled_from(["a", "é", " ", "\n", "\r\n", "b" * 40]), max_size=9).map("".join), min_size=1)
)
def test_lines_are_those_that_counting_finds(texts):
    left = without(pa.array(texts, pa.large_string()), *stretches(Lines(2), texts)).to_pylist()
    assert left == blanks_dropped(without_common_lines(texts, 2), texts)


@given(
    st.lists(st.lists(st.sampled_from(["a", "\n", "🌾" * 9, "ab" * 30, FOOTER]), max_size=12).map("".join), min_size=1)
)
def test_only_repeated_bytes_are_found(texts):
    found = {(one, at) for one, *ends in zip(*stretches(Substrings(50), texts), strict=True) for at in range(*ends)}
    assert found <= repeated_bytes(texts, 50)


@given(st.text("aé日🌾", min_size=1), st.data())
def test_no_character_is_cut(text, data):
    start, stop = sorted(data.draw(st.integers(0, len(text.encode()))) for _ in range(2))
    (left,) = without(pa.array([text], pa.large_string()), *np.array([[0], [start], [stop]])).to_pylist()
    ends = np.cumsum([len(one.encode()) for one in text])
    assert left == "".join(c for c, end in zip(text, ends, strict=True) if end - len(c.encode()) < start or end > stop)


@pytest.fixture(scope="module")
def web():
    """Pages that quote one another, and that end alike."""
    draw, texts = random.Random(0), [text for text in real_documents() if len(text) > 700][:150]
    quoted = ["\n".join(draw.choice(texts[:at]).split("\n")[draw.randrange(3) :]) for at in range(1, 150)]
    return [
        texts[0],
        *(
            f"{text}\n{other}\nPage {at}\n{FOOTER}"
            for at, (text, other) in enumerate(zip(texts[1:], quoted, strict=True))
        ),
    ]


def test_substrings_find_nearly_all_that_a_suffix_array_does(job, tmp_path, web):
    left = job.read(write_parquet(tmp_path / "in.parquet", web), dedup_substrings=True)
    cuts = pq.read_table(job.out / "cuts").to_pylist()
    found, every = (
        {(one["row"], at) for one in cuts for at in range(one["start"], one["stop"])},
        repeated_bytes(web, 500),
    )
    assert found <= every and len(found) >= 0.95 * len(every) > 50_000
    lost = len("".join(web).encode()) - len("".join(left).encode())
    assert lost == job.counts["mended"]["bytes_cut_by_dedup_substrings"] == pytest.approx(len(found), rel=0.001)
    assert left[0] == web[0]


def test_any_division_gives_the_same_text(job, tmp_path, web, monkeypatch):
    texts, settings = [*web, FOOTER], {"dedup_lines": {"max_documents": 9}}
    file = write_parquet(tmp_path / "in.parquet", texts, row_group_size=4)
    assert job.read(file, **settings) == [text for text in without_common_lines(texts, 9) if text.strip()]
    assert (job.counts["skipped"], job.counts["funnel"]["dedup_lines"]) == ({"dedup_lines:empty": 1}, len(web))
    expected = job.read(file, **settings, dedup_substrings=True)
    monkeypatch.setattr("shardmill.sources.units.UNIT_BYTES", 12_000)
    pa.table({"text": texts}).to_pandas().to_json(tmp_path / "in.jsonl", orient="records", lines=True)
    for at, text in enumerate(texts):
        (tmp_path / f"{at:03}.txt").write_text(text)
    for path, source in ((file, {}), (tmp_path / "in.jsonl", {}), (tmp_path / "*.txt", {"document_per": "file"})):
        assert job.read(path, **settings, **source, dedup_substrings=True) == expected
        assert result("verify", job.out, "--against-source", 20)["ok"]


def test_with_filters_dedup_an_append_mending_and_touched_input(job, tmp_path, web):
    write_parquet(tmp_path / "in/a.parquet", [*web[:100], "short\n" + FOOTER, "short\n" + FOOTER + "\n" + FOOTER])
    source = {
        "name": "web",
        "path": tmp_path / "in",
        "id_column": "id",
        "where": "id != 'doc-7'",
        "filters": "mask_pii",
    }
    settings = {"sources": source | {"dedup_lines": True, "dedup_substrings": True}, "dedup": "exact"}
    first = job.run(**settings)
    assert first["sources"]["web"]["skipped"]["duplicate"] == 1  # which differs only in what was cut
    assert "bytes cut" in cli("inspect", job.out)
    shown = result("inspect", job.out, "--removed", "dedup_")["examples"]
    assert any(FOOTER in one["text"] for one in shown if one["reason"] == "dedup_lines")
    assert all(len(one["text"]) > 400 for one in shown if one["reason"] == "dedup_substrings")
    write_parquet(tmp_path / "in/b.parquet", [f"A new page\n{web[0]}\n{FOOTER}"], 500)
    settings |= {"phases": [{"name": "late", "weights": {"web": 1}}], "out": job.out}
    assert hashes(job.run(**settings, append=True))[:-1] == hashes(first)
    assert (index_of(job.out)[-1]["id"], texts_of(job.out)[-1].strip()) == ("doc-500", "A new page")
    assert is_sound(job.out)
    before = {name: data for name, data in snapshot(job.out).items() if not name.endswith(".json")}
    for pattern in ("data_*", "cuts/*", "index/*", "_layout*"):
        for file in job.out.glob(pattern):
            file.unlink()
        if pattern != "_layout*":  # which has the digests
            os.utime(tmp_path / "in/a.parquet")
        job.run(**settings)
        assert before.items() <= snapshot(job.out).items()
    with pytest.raises(ShardmillError, match="not for conversations"):
        shardmill.load_config(job.config({"path": "a", "messages": "messages", "dedup_lines": True}))
