"""`datasets` stores a field of mixed types as JSON. It must read as it would from JSON Lines."""

import json

import datasets
import pytest

from support.curation import removed_rows
from support.jobs import index_of, texts_of

FRENCH = 'Quelle est la capitale de la "république" située à côté de la Suède\net/ou du Danemark ? ' * 40
CODE = "def add(a, b):\n\ttotal = a\n\ttotal += b\n\tprint(total)\n\treturn total\n\nassert add(1, 2) == 3"


def stored(folder, rows):
    (lines := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dataset = datasets.Dataset.from_json(str(lines), cache_dir=str(folder / "cache"))
    assert "arrow.json" in str(dataset.data.schema)
    dataset.to_parquet(file := folder / "rows.parquet")
    return file


@pytest.fixture
def file(tmp_path):
    rows = [
        {"text": "one", "answer": FRENCH, "lang": "en", "meta": {"good": True}},
        {"text": "two", "answer": 7, "lang": ["en", "de"], "meta": {"good": False, "why": "short"}},
        {"text": "three", "answer": "1.50", "lang": "de", "meta": {"good": True}},
    ]
    return stored(tmp_path, rows)


def test_texts_and_ids(job, file):
    assert job.read(file, column="answer", id_column="lang") == [FRENCH, "7", "1.50"]
    assert [row["id"] for row in index_of(job.out)][::2] == ["en", "de"]
    assert job.read(file, template="{text}: {answer}") == [f"one: {FRENCH}", "two: 7", "three: 1.50"]


def test_filters(job, file):
    assert job.read(file, where="lang != 'de'") == ["one", "two"]
    assert job.read(file, filters=[lambda row: row["meta"]["good"] and row["lang"] != "de"]) == ["one"]


@pytest.mark.parametrize(
    ("items", "setting"),
    [
        ([FRENCH, CODE, 5], {"column": "q"}),
        ([FRENCH, CODE, 5], {"template": "{q}"}),
        ([{"choices": [FRENCH]}, [CODE], 5], {"template": "{q}"}),
    ],
)
def test_evaluation_items_are_found(job, tmp_path, items, setting):
    (pages := tmp_path / "pages.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in (FRENCH, CODE, "ok")))
    evaluation = {"path": stored(tmp_path, [{"q": one} for one in items]), **setting}
    job.run(sources={"path": pages}, decontaminate=[evaluation])
    assert (texts_of(job.out), len(removed_rows(job.out))) == (["ok"], 2)
