"""Every format, tidy and untidy, gives the same documents; and a broken file is named with its line."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.sources.documents import read_documents
from shardmill.sources.formats import reader
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import View
from shardmill.storage import locate
from support.jobs import ODD_TEXTS, hashes, index_of, write_parquet


def jsonl(texts, **options):
    return "".join(json.dumps({"id": f"doc-{at}", "text": text}, **options) + "\n" for at, text in enumerate(texts))


def table_text(texts, **options):
    out = io.StringIO()
    csv.writer(out, **options).writerows([("id", "text"), *((f"doc-{at}", text) for at, text in enumerate(texts))])
    return out.getvalue()


def in_two(compress):
    return lambda text: b"".join(compress(half) for half in (text.encode()[:999], text.encode()[999:]))


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def arrow(texts, opener):
    sink, table = io.BytesIO(), pa.table({"text": texts})
    with opener(sink, table.schema) as writer:
        writer.write_table(table, 20)
    return sink.getvalue()


def parquet(column):
    pq.write_table(pa.table({"text": column}), sink := io.BytesIO(), row_group_size=30)
    return sink.getvalue()


FILES = {
    "a.jsonl": lambda texts: jsonl(texts).encode(),
    "Un fichier é.JSONL": lambda texts: (
        jsonl(texts, ensure_ascii=False).replace("\n", "\r\n \r\n\r\n").strip().encode("utf-8-sig")
    ),
    "wide.jsonl": lambda texts: jsonl(texts, ensure_ascii=False).encode("utf-16"),
    "keys.jsonl": lambda texts: "".join(
        json.dumps({"text": text, f"k{at // 99}": [at, "x"][at % 2]}) + "\n" for at, text in enumerate(texts)
    ).encode(),
    "lines.json": lambda texts: jsonl(texts).encode(),
    "a.json.gz": lambda texts: in_two(gzip.compress)(jsonl(texts)),
    "a.jsonl.zst": lambda texts: in_two(zstd)(jsonl(texts)),
    "a.jsonl.bz2": lambda texts: in_two(bz2.compress)(jsonl(texts)),
    "a.jsonl.xz": lambda texts: in_two(lzma.compress)(jsonl(texts)),
    "array.json": lambda texts: json.dumps([{"text": text} for text in texts], indent=1, ensure_ascii=False).encode(
        "utf-8-sig"
    ),
    "array.json.gz": lambda texts: gzip.compress(json.dumps([{"text": text} for text in texts]).encode()),
    "array.jsonl": lambda texts: json.dumps([{"text": text} for text in texts], indent=1).encode(),
    "indented.jsonl": lambda texts: "\n".join(json.dumps({"text": text}, indent=1) for text in texts).encode(),
    "titled.csv": lambda texts: ("An export,\r\n\r\n" + table_text(texts)).encode(),
    "spaced.csv": lambda texts: "".join(
        ["id, text\n", *('1, "{}"\n'.format(text.replace('"', '""')) for text in texts)]
    ).encode(),
    "a.csv": lambda texts: table_text(texts).encode(),
    "semicolons.CSV": lambda texts: ("sep=;\r\n" + table_text(texts, delimiter=";") + "\r\n").encode("utf-8-sig"),
    "a.tsv.gz": lambda texts: gzip.compress(table_text(texts, delimiter="\t").encode("utf-16")),
    "file.arrow": lambda texts: arrow(texts, pa.ipc.new_file),
    "stream.arrow": lambda texts: arrow(texts, pa.ipc.new_stream),
    **{
        f"{kind}.parquet": lambda texts, kind=kind: parquet(pa.array(texts).cast(kind))
        for kind in (pa.large_string(), pa.string_view(), pa.binary())
    },
    "dictionary.PARQUET": lambda texts: parquet(pa.array(texts).dictionary_encode()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_route_gives_the_shards_of_parquet(name, job, tmp_path, documents, monkeypatch, short_stretches):
    expected = hashes(job.run())
    (folder := tmp_path / "in").mkdir()
    (folder / name).write_bytes(FILES[name](documents))
    for clutter in ("_SUCCESS", "README.md", ".hidden.jsonl", "dataset_info.json"):
        (folder / clutter).write_text("not data")
    monkeypatch.setattr("shardmill.parts.pools.UNDIVIDED", ())
    for module in ("streams", "formats.csv", "formats.json_values"):
        monkeypatch.setattr(f"shardmill.sources.{module}.BATCH_BYTES", 7001)
    assert hashes(job.run(sources={"path": folder})) == expected
    if name in ("a.jsonl", "a.csv", "array.json", "stream.arrow"):
        assert sorted(row["row"] for row in index_of(job.out)) == list(range(len(documents)))


@given(
    st.lists(st.text('ab é"\r,\n', min_size=1, max_size=9), min_size=1, max_size=12),
    st.integers(1, 40),
    st.sampled_from(["jsonl", "csv", "text"]),
)
def test_units_of_any_size_hold_each_row_once(tmp_path, texts, target, kind):
    texts = [f"<{text}>".replace("\n", "").replace("\r", "") for text in texts] if kind == "text" else texts
    (file := tmp_path / "file").write_bytes(
        {"jsonl": jsonl, "csv": table_text, "text": "\r\n".join}[kind](texts).encode()
    )
    entry = locate(file).stat()
    units = reader(kind).cut(Unit(View(), kind, (entry,), 0, entry.size), target)
    assert [
        text for unit in units for batch in read_documents(unit, Tally()) for text in batch.texts.to_pylist()
    ] == texts
    assert len(units) > 1 or entry.size < 2 * target or kind == "csv"


def test_nested_columns_and_ids(job, tmp_path):
    rows = [{"a": {"b": "one", "n": 1}}, {"a": None}, {"a": {"b": "", "n": 3}}, {"a": {"b": "two", "n": 4}}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name in ("a.parquet", "a.jsonl"):
        assert job.read(tmp_path / name, column="a.b", id_column="a.n") == ["one", "two"]
        assert (job.counts["rows"], job.counts["skipped"]) == (4, {"empty": 1, "null": 1})
        assert [(row["row"], row["id"]) for row in index_of(job.out)] == [(0, "1"), (3, "4")]


def test_plain_text(job, tmp_path):
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(ODD_TEXTS).encode("utf-8-sig"))
    assert job.read(tmp_path / "a.txt") == ODD_TEXTS
    (tmp_path / "a.txt").write_bytes(f"{ODD_TEXTS[0]}\r表\r".encode("shift_jis"))
    assert job.read(tmp_path / "a.txt", encoding="shift_jis") == [ODD_TEXTS[0], "表"]


def test_a_folder_of_source_code(job, tmp_path):
    files = {
        "in/__init__.py": "a\r\nb\r\n",
        "in/deep/x.rs": "fn main() {}",
        "in/empty.py": "",
        "in/.git/HEAD": "no",
        "in/__pycache__/x.pyc": "no",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    assert job.read(tmp_path / "in", document_per="file") == ["a\nb\n", "fn main() {}"]
    assert [row["file"] for row in index_of(job.out)] == [str(tmp_path / name) for name in list(files)[:2]]


def test_globs(job, tmp_path):
    for name in ("in [1]/a.TXT", "in [1]/deep/b.txt", "in [1]/deep/c.log", "in [1]/README.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name[-5])
    assert job.read(tmp_path / "in [1]/*.txt") == ["a"]
    assert job.read(tmp_path / "in*/**/*.txt") == job.read(tmp_path / "in [1]") == ["a", "b"]
    with pytest.raises(ShardmillError, match=r"no data file matches .*\*\.parquet"):
        job.read(tmp_path / "*/*.parquet")


def test_outputs_inside_the_input_folder_are_not_read(job, tmp_path):
    write_parquet(tmp_path / "in/first/own.parquet", ["a", "b"])
    for name in ("first/out", "second"):
        assert job.run(sources={"path": tmp_path / "in"}, out=tmp_path / "in" / name)["documents"] == 2
    write_parquet(tmp_path / "in/second/own.parquet", ["c"])
    assert job.read(tmp_path / "in") == job.read(tmp_path / "in/**/*.parquet") == ["a", "b", "c"]


def test_a_line_of_many_megabytes(job, tmp_path):
    texts = ["a", "long line " * 1_000_000, "b"]
    (tmp_path / "a.jsonl").write_text(jsonl(texts))
    assert (
        job.run("output.shard_tokens=1M", sources={"path": tmp_path / "a.jsonl"})["sources"]["source1"]["bytes"]
        == 10_000_002
    )


def test_mending(job, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a\\ud800b\\udc80\\ud83c\\udf3e"}\n{"text": "c\xff\xfed"}\n')
    assert job.read(tmp_path / "a.jsonl", on_invalid_text="replace") == ["a\ufffdb\ufffd🌾", "c\ufffd\ufffdd"]
    assert job.counts["mended"] == {"invalid_bytes": 2, "lone_surrogates": 2}
    (tmp_path / "a.parquet").write_bytes(parquet(pa.array([b"c\xffd"])))
    assert job.read(tmp_path / "a.parquet", on_invalid_text="drop") == ["cd"]


GOOD = jsonl(["some text here"] * 3000).encode()
BROKEN = {
    "row.jsonl": (GOOD + b'{"text": "cut\n' + GOOD, r"row.jsonl, line 3001: not valid JSON"),
    "null.jsonl": (GOOD + b"null\n", "line 3001: the row is null"),
    "type.jsonl": (GOOD + b'{"text": 5}\n', "line 3001: 'text' is a number"),
    "deep.jsonl": (GOOD + b'{"text": ' + b"[" * 100_000 + b"]" * 100_000 + b"}\n", "line 3001: .*nested too deeply"),
    "bytes.jsonl": (GOOD + b'{"text": "\xe9"}\n', "line 3001: the text is not valid"),
    "bytes.txt": (b"good\n" * 9000 + b"\xed\xa0\x80\n", "line 9001: the text is not valid"),
    "bytes.parquet": (parquet(pa.array([b"a", b"\xc0\x80"])), r"bytes.parquet, row 1 \(from 0\)"),
    "cells.csv": (b'id,text\n1,"a\nb"\n2,b,c\n', "line 4: the row has 3 cells"),
}
FATAL = {
    **{
        f"cut.jsonl.{suffix}": (compress(GOOD)[:-9], "cut short")
        for suffix, compress in (("gz", gzip.compress), ("zst", zstd), ("bz2", bz2.compress), ("xz", lzma.compress))
    },
    "cut.parquet": (parquet(["a"])[:-5], "cut.parquet is not parquet, or is cut short"),
    "cut.arrow": (arrow(["a"] * 50, pa.ipc.new_stream)[:-8], "cut short"),
    "cut.json": (b'[{"text": "a"},\n{"text": "b"}', "line 2: .*ends inside an array"),
    "quote.csv": (b'id,text\n1,"a\n2,b\n3,c\n', "line 2: the quotes do not match"),
    "key.jsonl": (b'{"Text": "a"}\n', "has no key 'text'.*Did you mean 'Text'"),
    "header.csv": (b"id,body\n1,a\n", "no column 'text'.*id .text., body"),
    "cell.csv": (b"id,type,body\n1,image,a\n2,text,b\n3,video,c\n", "no column 'text'.*id .text., type .text., body"),
    "unnamed.csv": (b",body\n0,Text\n1,a\n", "no column 'text'"),
    "single.csv": (b"body\ntext\na\n", "no column 'text'.*body"),
    "inner.csv": (b"id,body\n1,a;text\n2,b\n", "no column 'text'.*id .text., body"),
    "wrapped.json": (b'{"data": [{"text": "a"}]}', "'data' is a list.*`field: data`"),
    "a.jsonl.tar.gz": (gzip.compress(GOOD), "Unpack it"),
    "numbers.parquet": (parquet([1, 2]), "holds int64, not text"),
    "what.dat": (b"a", "does not tell its format"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_bad_row_is_named_or_skipped(name, job, tmp_path, small_units):
    (tmp_path / name).write_bytes(BROKEN[name][0])
    with pytest.raises(ShardmillError, match=BROKEN[name][1]):
        job.read(tmp_path / name)
    # The same output takes the mended settings, since the failed run wrote no shard.
    counts = job.run(sources={"path": tmp_path / name, "on_bad_rows": "skip"}, out=job.out)["sources"]["source1"]
    assert (counts["skipped"], counts["rows"] - counts["documents"]) == ({"bad_row": 1}, 1)


@pytest.mark.parametrize("name", FATAL)
def test_a_broken_file_is_never_skipped(name, job, tmp_path):
    (tmp_path / name).write_bytes(FATAL[name][0])
    with pytest.raises(ShardmillError, match=FATAL[name][1]):
        job.read(tmp_path / name, on_bad_rows="skip")


def test_too_many_bad_rows(job, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\nbad\n' * 50)
    with pytest.raises(ShardmillError, match="50 of 100 rows are bad"):
        job.read(tmp_path / "a.jsonl", on_bad_rows="skip")


@pytest.mark.parametrize("limit", ["documents.MAX_DOCUMENT_BYTES", "units.MAX_ROW_BYTES"])
def test_a_document_past_the_limit(job, tmp_path, monkeypatch, limit):
    monkeypatch.setattr(f"shardmill.sources.{limit}", 1000)
    monkeypatch.setattr("shardmill.sources.streams.BATCH_BYTES", 100)
    (tmp_path / "a.txt").write_text("a\nb\n" + "x" * 5000)
    with pytest.raises(ShardmillError, match=r"a.txt, line 3: this row is over the limit"):
        job.read(tmp_path / "a.txt")


@pytest.mark.parametrize("cap", [1, 37, 290, 300, 9999])
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_max_documents_takes_the_first_that_are_not_empty(job, tmp_path, documents, cap, kind, small_units):
    rows = [row for text in documents[:300] for row in (text, "" if len(text) % 3 else None)[: 1 + len(text) % 2]]
    for at in range(3):
        third = rows[at * 200 : (at + 1) * 200]
        file = tmp_path / f"in/{at}.{kind}"
        write_parquet(file, third)
        if kind == "jsonl":
            file.write_text(
                jsonl(third) + ("broken, but past the cap\n" if cap < 300 and third and rows[-1] is third[-1] else "")
            )
    assert job.read(tmp_path / "in", max_documents=cap) == documents[: min(cap, 300)]


def test_datasets_from_python_and_from_disk(job, tmp_path, documents):
    expected = hashes(job.run())
    dataset = datasets.Dataset.from_dict({"body": ["unwanted", *documents]}).filter(
        lambda row: row["body"] != "unwanted"
    )
    assert hashes(job.run(sources={"dataset": dataset, "column": "body"})) == expected
    assert hashes(job.run(sources={"dataset": dataset, "column": "body"}, out=job.out)) == expected
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk(
        tmp_path / "saved", num_shards={"train": 1, "test": 3}
    )
    assert hashes(job.run(sources={"path": tmp_path / "saved", "split": "test", "column": "body"})) == expected
