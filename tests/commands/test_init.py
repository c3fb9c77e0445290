"""init, and the config's JSON Schema."""

import csv
import gzip
import json
import re

import jsonschema
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import shardmill
from shardmill.config.json_schema import SCHEMA_FILE, json_schema
from support.jobs import ROOT, cli, texts_of


def write(path, rows):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            cells = [[one if isinstance(one, str) else json.dumps(one) for one in row.values()] for row in rows]
            csv.writer(file, delimiter=";").writerows([list(rows[0]), *cells])
    else:
        text = json.dumps(rows, indent=1) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


@pytest.fixture
def init(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*paths):
        cli("init", *paths)
        jsonschema.validate(yaml.safe_load((tmp_path / "shardmill.yaml").read_text()), json.loads(json_schema()))
        return shardmill.load_config("shardmill.yaml", "tokenizer.train.vocab_size=400", "execution.engine=inline")

    return run


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.gz", "a.json", "a.csv"])
def test_the_text_the_conversations_and_the_ids_are_found(name, init, tmp_path, documents):
    texts, odd = documents[10:40], "the: body #1"
    pages = [{"title": "A title", odd: text, "site_id": 7, "doc_id": at} for at, text in enumerate(texts)]
    turns = [[{"from": "human", "value": text}, {"from": "gpt", "value": "Yes."}] for text in texts]
    write(tmp_path / "my pages" / name, pages)
    write(tmp_path / "talk" / name, [{"source": "x", "conversations": one} for one in turns])
    config = init("my pages", "talk/*")
    found = [(one.name, one.text_column, one.messages, one.id_column) for one in config.sources]
    assert found == [("my-pages", odd, None, "doc_id"), ("talk", None, "conversations", None)]
    assert shardmill.run(config)["documents"] == 60
    assert {f"{text}<|endoftext|>" for text in texts} <= set(texts_of("out"))


def test_questions_are_packed_for_transformers_and_every_hint_holds(init, tmp_path, documents):
    config = init(write(tmp_path / "qa.jsonl", [{"question": text, "answer": "No."} for text in documents[:200]]))
    assert (config.sources[0].completion, config.output.trainer) == ("answer", "transformers")
    counts = shardmill.run(config, "output.long_conversations=skip")["sources"]["qa"]
    assert counts["documents"] == 200 - counts["skipped"].get("too_long", 0) > 190
    with pytest.raises(shardmill.ShardmillError, match="exists"):
        init("qa.jsonl")
    (file := tmp_path / "shardmill.yaml").unlink()
    (tmp_path / "qa.txt").write_text("some lines\nof text")
    assert [one.name for one in init("qa.txt", "qa.jsonl").sources] == ["qa", "qa2"]
    file.write_text(re.sub(r"(?m)^( *)# (\w+: )", r"\1\2", file.read_text()))
    assert shardmill.load_config(file).dedup.method == "minhash"


def test_a_file_without_text_is_named(init, tmp_path):
    with pytest.raises(shardmill.ShardmillError, match=r"numbers\.jsonl have no column of text"):
        init(write(tmp_path / "numbers.jsonl", [{"a": 1}]))
    assert not (tmp_path / "shardmill.yaml").exists()


def test_the_shipped_schema_is_the_models_and_takes_every_recipe():
    assert SCHEMA_FILE.read_text() == json_schema(), "Run python -m shardmill.config.json_schema"
    validator = jsonschema.Draft202012Validator(json.loads(json_schema()))
    for recipe in (ROOT / "configs").glob("*.yaml"):
        validator.validate(yaml.safe_load(recipe.read_text()))
    good = {"sources": [{"path": "a", "filters": "c4"}], "tokenizer": "gpt2", "dedup": True, "output": {"path": "b"}}
    validator.validate(good)
    for bad in ({"ouput": {}}, {"sources": [{"colum": "a"}]}, {"output": {"path": "b", "format": "bin"}}):
        assert not validator.is_valid(good | bad)


QUESTION, GOOD, BAD = (
    {"role": "user", "content": "Is ice cold?"},
    {"role": "assistant", "content": "Yes."},
    "No, it is hot.",
)
WRONG = GOOD | {"content": BAD}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    "rows",
    [
        [{"instruction": "Is ice", "input": "cold?", "output": "Yes."}],
        [{"prompt": "Is ice cold?", "chosen": "Yes.", "rejected": BAD}],
        [{"prompt": "Is ice cold?", "chosen": [QUESTION, GOOD], "rejected": [QUESTION, WRONG]}],
        [{"prompt": [QUESTION], "rejected": [WRONG], "chosen": [GOOD]}],
        [{"chosen": "Is ice cold? Yes.", "rejected": f"Is ice cold? {BAD}"}],
        [{"messages": [QUESTION, WRONG], "label": False}, {"messages": [QUESTION, GOOD], "label": True}],
    ],
)
def test_only_good_answers_are_taken_with_their_whole_questions(init, tmp_path, name, rows):
    shardmill.run(init(write(tmp_path / name, rows)), "tokenizer.train.vocab_size=300", "output.validation_shards=0")
    (text,) = texts_of("out")
    assert re.search(r"(?s)Is ice\s+cold\?.*Yes\.", text) and BAD not in text


@pytest.mark.parametrize(
    ("row", "question", "answer"),
    [
        (
            {"question": "Who?", "context": "Ann did.", "answer": "Ann"},
            "where does 'context' belong",
            "template={context}",
        ),
        ({"english": "Good morning", "french": "Bonjour"}, "which of", "column=french"),
        ({"prompt": "a", "good": "b", "rejected": "c"}, "rejected answers", "column=good"),
        ({"messages": [QUESTION, GOOD], "label": 3}, "which values of 'label'", "where=label > 2"),
        ({"Which of these birds cannot fly?": "Which?", "emu": "tin"}, "looks like data", "column_names=[text, b]"),
    ],
)
def test_it_asks_where_it_cannot_be_sure(init, tmp_path, row, question, answer):
    file = write(tmp_path / "a.csv", [row])
    with pytest.raises(shardmill.ShardmillError, match=f"{question}.*Nothing was written.*--set"):
        init(file)
    assert answer.partition("=")[0] in init(file, "--set", answer).sources[0].model_fields_set
