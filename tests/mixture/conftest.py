"""Sources and a tokenizer with which a misplaced token is plain to see."""

import json

import pytest

from support.jobs import write_parquet

IDS = 3000


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """A tokenizer that reads the text "7 8" as the ids 7 and 8."""
    file = tmp_path_factory.mktemp("numbers") / "tokenizer.json"
    model = {"type": "WordLevel", "vocab": {str(number): number for number in range(IDS)}, "unk_token": "0"}
    file.write_text(json.dumps({"model": model, "pre_tokenizer": {"type": "WhitespaceSplit"}}))
    return file


@pytest.fixture(params=["one file", "stretches", "stretches of lines", "windows", "small files"])
def sorted_source(request, tmp_path, monkeypatch):
    """20,000 like documents, in a source that is read in full or in each of the ways of a large one."""
    texts = [f"document {number:05} of a sorted source" for number in range(20_000)]
    if request.param not in ("one file", "small files"):
        monkeypatch.setattr("shardmill.sources.units.UNIT_BYTES", 30_000)
        for name, value in {"DIVIDED_UNITS": 20, "LEAST_UNITS": 100, "VALIDATION_UNITS": 4}.items():
            monkeypatch.setattr(f"shardmill.parts.pools.{name}", value)
    if request.param == "stretches of lines":
        monkeypatch.setattr("shardmill.parts.pools.DIVIDED_UNITS", 40)  # nearly all, so each tenth has several
        lines = (json.dumps({"id": f"doc-{at}", "text": text}) for at, text in enumerate(texts))
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        return tmp_path / "in.jsonl"
    if request.param == "windows":
        monkeypatch.setattr("shardmill.parts.pools.MOST_WITH_FEW", 1)
        monkeypatch.setattr("shardmill.parts.pools.DIVIDED_UNITS", 150)
        monkeypatch.setattr("shardmill.parts.pools.WINDOW_ROWS", (0, 20, 60, None))
        monkeypatch.setattr("shardmill.sources.formats.small_files.LEAST_FILES", 1000)
    if request.param in ("windows", "small files"):
        for first in range(0, len(texts), 100):
            write_parquet(tmp_path / f"in/{first:05}.parquet", texts[first : first + 100], first, row_group_size=100)
        return tmp_path / "in"
    return write_parquet(tmp_path / "in.parquet", texts, row_group_size=20)
