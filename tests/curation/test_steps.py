import csv
import json

import datasets
import fasttext
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill import ShardmillError
from support.curation import kept_ids, page, removed_rows
from support.jobs import cli, hashes, result, texts_of, write_parquet

ROWS = [
    {
        "id": f"doc-{at}",
        "text": f"text {at}",
        "title": f"T{at}" if at % 3 else None,
        "score": at % 12 or None,
        "ok": at % 2 == 0,
    }
    for at in range(1, 40)
]
KINDS = ["parquet", "arrow", "jsonl", "json", "csv", "dataset"]


def source_of(folder, kind, rows=ROWS):
    file = folder / f"rows.{kind}"
    if kind == "dataset":
        return {"dataset": datasets.Dataset.from_list(rows), "id_column": "id"}
    if kind == "csv":
        with file.open("w") as opened:
            csv.writer(opened).writerows([rows[0], *(row.values() for row in rows)])
    elif kind.startswith("json"):
        file.write_text(json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows)))
    else:
        (pq.write_table if kind == "parquet" else pyarrow.feather.write_feather)(pa.Table.from_pylist(rows), file)
    return {"path": file, "id_column": "id"}


@pytest.mark.parametrize("kind", KINDS)
def test_where_template_and_python_in_every_format(job, tmp_path, kind):
    keys = {
        "where": "score >= 3 AND ok AND id <> 'doc-4' OR title IS NULL AND text LIKE '%9'",
        "template": "{{{title}}}\n{text}",
        "filters": [lambda row: row["id"] != "doc-6" and row["text"].upper()],
    }
    job.run("output.shuffle=false", sources=source_of(tmp_path, kind) | keys)
    passed = [row for row in ROWS if ((row["score"] or 0) >= 3 and row["ok"]) or row["id"] in ("doc-9", "doc-39")]
    assert texts_of(job.out) == [f"{{{row['title'] or ''}}}\n{row['text']}".upper() for row in passed[2:]]
    reasons = {row["id"]: row["reason"] for row in removed_rows(job.out)}
    assert reasons == {row["id"]: "where" for row in ROWS if row not in passed[1:]} | {"doc-6": "python"}


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_where_on_nested_columns(job, tmp_path, kind):
    rows = [{"id": f"doc-{at}", "text": "a", "meta": {"n": at, "tags": ["x"] * at} if at else None} for at in range(6)]
    where = "meta.n < 5 AND len(list_filter(meta.tags, lambda tag: tag = 'x')) > 2"
    job.run(sources=source_of(tmp_path, kind, rows) | {"where": where})
    assert kept_ids(job.out) == ["doc-3", "doc-4"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        *(
            ({"where": one}, "is random, or depends")
            for one in ("random() < 0.5", "year(now()) > 1", "current_date > id")
        ),
        ({"where": "ago(INTERVAL 1 DAY) > id"}, "ago is random"),
        ({"where": "id IN (SELECT * FROM 'rows.csv')"}, "subquery"),
        ({"where": "true) ORDER BY (1"}, "one condition"),
        ({"where": "score >"}, "not valid SQL"),
        ({"where": "scor > 1"}, "no (column|key) 'scor'.*'score'"),
        ({"where": "text > 1"}, "(line 1|row 0 .from 0.): `where` fails.*text 1"),
        ({"where": "id < text"}, "both hold text"),
        ({"where": "false"}, "All were removed: 39 by where"),
        ({"template": "{titel}"}, "no (column|key) 'titel'"),
        ({"template": "{text"}, "cannot be read"),
        ({"filters": ["gopher"]}, "no filter 'gopher'"),
        ({"filters": [{"c4": {"min_word": 1}}]}, "no such key"),
        ({"filters": [{"language": {"keep": "english"}}]}, "no label 'english'"),
        ({"filters": [lambda row: None]}, "(line 1|row 0 .from 0.): the python filter gave None"),
        (
            {"filters": [lambda row: 1 / 0]},
            r"(?s)(line 1|row 0 .from 0.): the python filter failed on .*doc-1.*1 / 0.*ZeroDivision",
        ),
        ({"filters": [{"python": "no_such_module:keep"}]}, "cannot be imported"),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_mistake_gets_one_message(job, tmp_path, kind, keys, message):
    with pytest.raises(ShardmillError, match=message):
        job.run(sources=source_of(tmp_path, kind) | keys)


def test_a_functions_source_is_part_of_the_job(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = "LEAST = {}\ndef keep(row):\n    return (row['score'] or 0) >= LEAST and row['text'] + '!'\n"
    (tmp_path / "my_filter.py").write_text(module.format(10))
    source = source_of(tmp_path, "parquet") | {"filters": [{"python": {"function": "my_filter:keep"}}]}
    assert job.run(f"execution.work_dir={tmp_path}/work", sources=source)["documents"] == 6
    assert result("verify", job.out, "--against-source", 9)["compared_with_source"] == 6
    (tmp_path / "my_filter.py").write_text(module.format(11))
    with pytest.raises(ShardmillError, match="a function, model, list or evaluation set"):
        job.run(sources=source, out=job.out)
    assert job.run(f"execution.work_dir={tmp_path}/work", sources=source)["documents"] == 3


@pytest.mark.parametrize("declared", [{}, {"files": ["blocked.txt"]}])
def test_verdicts_are_not_reused_after_a_block_list_changed(job, tmp_path, monkeypatch, caplog, declared):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "block.py").write_text("def keep(row):\n    return row['id'] not in open('blocked.txt').read().split()")
    source = source_of(tmp_path, "parquet") | {"filters": [{"python": {"function": "block.py:keep", **declared}}]}
    for blocked, is_new in (("doc-1", True), ("doc-1", False), ("doc-2", True)):
        (tmp_path / "blocked.txt").write_text(blocked)
        caplog.clear()
        job.run("execution.work_dir=work", sources=source, out=tmp_path / "out", overwrite=True)
        assert [row["id"] for row in removed_rows(job.out)] == [blocked]
        assert ("1 reused" in caplog.text) is (bool(declared) and not is_new)


@pytest.mark.parametrize("quantized", [False, True])
def test_fasttext_reads_all_of_a_text_and_no_model_that_is_cut_short(job, tmp_path, quantized):
    noise = " ".join(f"w{at}" for at in range(300))
    (tmp_path / "t.txt").write_text(
        f"__label__hq {noise}\n" + "__label__hq alpha beta\n__label__lq spam casino\n" * 400
    )
    model = fasttext.train_supervised(str(tmp_path / "t.txt"), dim=8, epoch=25, lr=1, thread=1, verbose=0)
    if quantized:
        model.quantize(qnorm=True, cutoff=280)
    model.save_model(str(file := tmp_path / "model.bin"))
    source = {"path": write_parquet(tmp_path / "a.parquet", ["alpha", "alpha </s> " + "spam casino " * 9])}
    source["filters"] = [{"classifier": {"model": file, "label": "hq", "min_score": 0.5}}]
    assert job.run(sources=source)["documents"] == 1
    scored = {"filters": [{"classifier": {"model": file, "label": "hq", "min_score": 0, "as": "hq"}}]}
    assert job.read(source["path"], **scored, repeat="CASE WHEN hq > 0.5 THEN 3 ELSE 1 END").count("alpha") == 3
    whole = file.read_bytes()
    for size in (len(whole) - 1, len(whole) // 2, 120, 30):
        file.write_bytes(whole[:size])
        with pytest.raises(ShardmillError, match="cut short"):
            job.run(sources=source)


def test_overrides_reach_a_filter():
    config = {"sources": [{"path": "a", "filters": ["c4", "fineweb"]}], "dedup": "exact", "output": {"path": "b"}}
    overrides = ("sources.0.filters.fineweb.max_short_lines=null", "dedup.scope=source", "sources.0.template={a} {b}")
    changed = shardmill.load_config(config, *overrides)
    assert [one.name for one in changed.sources[0].filters] == ["c4", "fineweb"]
    assert changed.sources[0].filters[1].fineweb.max_short_lines is None
    assert (changed.dedup.method, changed.dedup.scope, changed.sources[0].template) == ("exact", "source", "{a} {b}")
    assert shardmill.load_config(changed) == changed == shardmill.load_config(changed.model_dump(mode="json"))


LANGUAGES = {
    "en": "The mill stands by the river, and the farmers bring their grain there every autumn.",
    "de": "Die Mühle steht am Fluss, und die Bauern bringen jeden Herbst ihr Getreide dorthin.",
    "fr": "Le moulin se trouve au bord de la rivière, et les paysans y apportent leur grain chaque automne.",
}


def test_models_and_every_asset_reach_the_workers(job, tmp_path, shared_ray):
    (tmp_path / "train.txt").write_text("".join(f"__label__{name} {text}\n" for name, text in LANGUAGES.items()) * 50)
    model = fasttext.train_supervised(str(tmp_path / "train.txt"), epoch=50, thread=1, verbose=0, dim=20, lr=1)
    model.save_model(str(tmp_path / "model.bin"))
    texts = [*LANGUAGES.values(), LANGUAGES["en"] + "\n" + page(1, 9), LANGUAGES["en"] + " x"]
    filters = [
        {"language": {"keep": ["en", "de"]}},
        {"classifier": {"model": tmp_path / "model.bin", "label": "en", "min_score": 0.5}},
        lambda row: not row["text"].endswith(" x"),
    ]
    source = {"path": write_parquet(tmp_path / "in.parquet", texts), "id_column": "id", "filters": filters}
    sets = [{"name": "set", "path": write_parquet(tmp_path / "set.parquet", [page(1, 9)])}]
    manifest = job.run(sources=source, decontaminate=sets)
    assert [row["reason"] for row in removed_rows(job.out)] == ["classifier", "language", "contaminated:set", "python"]
    assert removed_rows(job.out)[0]["score"] == pytest.approx(
        dict(zip(*model.predict(texts[1], k=3), strict=True))["__label__en"], abs=1e-4
    )
    assert hashes(job.run("execution.engine=ray", sources=source, decontaminate=sets)) == hashes(manifest)


@pytest.mark.parametrize("dedup", [None, {}])
def test_decontamination(job, tmp_path, dedup):
    items = [page(f"item {at}", 27).split() for at in range(4)]  # of twenty 8-grams each
    (tmp_path / "set.jsonl").write_text(
        "\n".join(json.dumps({"q": " ".join(one)}) for one in [*items, ["too", "short"]])
    )
    texts = [
        page(0) + " " + ",\n".join(items[0]).upper() + ". " + " ".join(items[3]),
        " ".join(items[1][:17]) + " " + page(1),
        " ".join(items[2][:16] * 3),
        "too short",
    ]
    source = {"path": write_parquet(tmp_path / "in.parquet", texts), "id_column": "id"}
    config = job.file(
        source, decontaminate=[{"name": "quiz", "path": tmp_path / "set.jsonl", "column": "q"}], dedup=dedup
    )
    assert result("plan", config)["sources"]["source1"]["funnel"] == {"contaminated": 0.5}
    assert "quiz                5          1      3                  0" in cli("run", config)
    found = [(row["id"], row["reason"], row["matched_row"], row["score"]) for row in removed_rows(job.out)]
    assert found == [("doc-0", "contaminated:quiz", 0, 1), ("doc-1", "contaminated:quiz", 1, 0.5)]
    assert f"    {' '.join(items[1])}" in cli("inspect", job.out, "--removed")


def test_filters_keep_a_small_job_lazy_and_an_append_lists_each_row_once(job, tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.sources.units.UNIT_BYTES", 10_000)
    monkeypatch.setattr("shardmill.parts.pools.LEAST_UNITS", 4)
    for number in range(8):
        write_parquet(
            tmp_path / f"in/{number}.parquet", [page(100 * number + at, 30) for at in range(100)], 100 * number, 10
        )
    source = {"name": "web", "path": tmp_path / "in", "id_column": "id", "where": "id NOT LIKE '%7'"}
    phases = [{"name": "main", "tokens": 2000}, {"name": "rest"}]
    first = job.run(sources=source, phases=phases[:1])["sources"]["web"]
    assert len(removed_rows(job.out)) == first["skipped"]["where"] < 20
    job.run(sources=source, phases=phases, out=job.out, append=True)
    assert sorted(row["id"] for row in removed_rows(job.out)) == sorted(f"doc-{at}" for at in range(7, 800, 10))
