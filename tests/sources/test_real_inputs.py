"""Files and folders as other programs leave them: each is read rightly, or refused by name."""

import bz2
import csv
import gzip
import io
import json
import lzma
import sqlite3
import tarfile
import uuid
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.signatures import not_text
from shardmill.sources import splits
from shardmill.sources.compression import zstd
from shardmill.sources.units import RowSize
from support.jobs import index_of, result, write_parquet

TEXTS = ["The first.", 'She said "no", twice.', "C:\\temp and é"]
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12\n"


@pytest.fixture
def put(tmp_path):
    def write(name, data=b""):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    write.folder = tmp_path / "in"
    return write


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.mark.parametrize("where", ["", "table", "table/*/*/*.parquet", "**/*.parquet", "table/data/day=1"])
@pytest.mark.parametrize(
    ("mark", "kind"),
    [("_delta_log/00.json", "Delta"), (".hoodie/hoodie.properties", "Hudi"), ("metadata/v1.metadata.json", "Iceberg")],
)
def test_a_table_is_refused_however_it_is_reached(job, put, mark, kind, where):
    file = write_parquet(put.folder / "table/data/day=1/part-0.parquet", TEXTS)
    put(f"table/{mark}", "{}")
    with pytest.raises(ShardmillError, match=f"in/table is an? {kind} table"):
        job.read(put.folder / where)
    assert job.read(file) == TEXTS


def test_a_datasets_cache_is_refused_once_it_repeats_rows(job, put, tmp_path):
    import datasets

    cache = tmp_path / "cache"
    rows = datasets.load_dataset("json", data_files=str(put("a.jsonl", lines(*TEXTS))), cache_dir=str(cache))["train"]
    assert job.read(cache) == TEXTS
    rows.map(lambda row: {"size": len(row["text"])})
    with pytest.raises(ShardmillError, match="`datasets` cache"):
        job.read(cache)
    assert job.read(cache, split="train") == TEXTS
    datasets.load_dataset("json", data_files=str(put("b.jsonl", lines(*TEXTS))), cache_dir=str(cache))
    with pytest.raises(ShardmillError, match="several versions"):
        job.read(cache, split="train")


CARD = """---
configs:
- config_name: all
  default: true
  data_files: [{split: train, path: "a/*"}, {split: extra, path: [b/x.jsonl]}]
- {config_name: other, data_dir: b}
---
"""


@pytest.mark.parametrize(
    ("names", "config"),
    [
        (["data/train-00000-of-00001.jsonl", "data/test_sft-00000-of-00001.jsonl", "stray.jsonl"], None),
        (["train/a.jsonl", "train/test.jsonl", "x/dev/a.jsonl"], None),
        (["my-training.jsonl", "train2.jsonl", "eval.jsonl", "constrain.jsonl"], None),
        (["a.jsonl", "latest.jsonl"], None),
        (["README.md", "a/test.jsonl", "b/x.jsonl", "b/train.jsonl"], None),
        (["README.md", "a/test.jsonl", "b/x.jsonl", "b/train.jsonl"], "other"),
    ],
)
def test_a_split_has_the_rows_that_datasets_gives(job, put, tmp_path, names, config):
    import datasets

    for name in names:
        put(name, CARD if name == "README.md" else lines(name))
    for split, rows in datasets.load_dataset(str(put.folder), config, cache_dir=str(tmp_path / "cache")).items():
        assert sorted(job.read(put.folder, split=str(split), config=config)) == sorted(rows["text"])
        assert sum(job.counts.get("files_passed_over", {}).values()) == len(names) - len(rows)


def test_evaluation_files_are_trained_on_only_if_asked(job, put):
    from datasets.data_files import SPLIT_KEYWORDS

    for split, words in SPLIT_KEYWORDS.items():
        assert all(bool(splits.EVALUATION.search(f"x/{word}.jsonl")) == (split != "train") for word in words)
    put("train.jsonl", lines("a"))
    put("test.jsonl", lines("b"))
    for path in (put.folder, put.folder / "*.jsonl"):
        with pytest.raises(ShardmillError, match=r"test\.jsonl\. Set `split: train`.*`split: all`"):
            job.read(path)
    assert (job.read(put.folder, split="all"), job.read(put.folder, split="train")) == (["b", "a"], ["a"])
    assert len(job.read(put.folder, document_per="file")) == 2  # as in a tree of code
    with pytest.raises(ShardmillError, match=r"no split 'tset'.*Did you mean 'test'"):
        job.read(put.folder, split="tset")


def test_every_file_is_read_or_counted(job, put, caplog):
    for name in ("a.json", "b.ndjson", "c.jsonl", ".hidden/d.jsonl", "_SUCCESS", "notes.md", "e.csv"):
        put(name, lines(name))
    assert job.read(put.folder, format="jsonl") == ["a.json", "b.ndjson", "c.jsonl"]
    assert job.counts["files_passed_over"] == {"clutter": 2, "other_format": 2}
    assert "2 file(s) are passed over (clutter)" in caplog.text


def tar(kind=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(sink := io.BytesIO()), mode="w", format=kind) as archive:
        (member := tarfile.TarInfo("a.txt")).size = 5
        archive.addfile(member, io.BytesIO(b"text\n"))
    return sink.getvalue()


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def zipped(sink):
    with zipfile.ZipFile(sink, "w") as archive:
        archive.writestr("a.txt", "text")


def database():
    (connection := sqlite3.connect(":memory:")).execute("create table t (text)")
    return connection.serialize()


def lz4(data):
    return pa.compress(data, "lz4", asbytes=True)


IMPOSTORS = {
    "Git LFS pointer": POINTER,
    "archive of files": tar(),
    "an archive": tar(tarfile.GNU_FORMAT),
    "Unpack": written(zipped),
    "is parquet": written(lambda sink: pq.write_table(pa.table({"text": TEXTS}), sink)),
    "database": database(),
    "NumPy": written(lambda sink: np.save(sink, [1])),
    "PDF": b"%PDF-1.7\n1 0 obj",
}


@pytest.mark.parametrize("what", IMPOSTORS)
def test_a_file_of_another_kind_is_never_text(job, put, what):
    for pack in (bytes, gzip.compress, bz2.compress, lzma.compress, zstd.compress, lz4):
        for name in ("a.txt", "a.jsonl", "a.json", "a.csv", "a.unknown"):
            with pytest.raises(ShardmillError, match=what):
                shardmill.run(job.config({"path": put(name, pack(IMPOSTORS[what])), "on_bad_rows": "skip"}))


def test_among_whole_files_one_of_another_kind_is_a_bad_row(job, put):
    put("a", "text")
    put("b", POINTER)
    with pytest.raises(ShardmillError, match="in/b: the file is a Git LFS pointer"):
        job.read(put.folder, document_per="file")
    assert job.read(put.folder, document_per="file", on_bad_rows="skip") == ["text"]
    for name in ("a.parquet", "a.arrow"):
        with pytest.raises(ShardmillError, match="Git LFS pointer"):
            job.read(put(name, POINTER))


def test_text_that_begins_like_a_magic_number_is_text(documents):
    openings = ["PK", "PAR1 is", "ORC\nS", "GIF89a is", "Obj", "%PDF-1.4 is", "version 1", "x" * 257 + "ustar", "BZh9"]
    assert not any(not_text(text.encode()) for text in [*openings, *documents])


def test_lz4_and_long_windows(job, put):
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    long = packer.compress(lines(*TEXTS)) + packer.flush()
    for name, data in (("a.jsonl.zst", long), ("a.jsonl.lz4", lz4(lines(*TEXTS)))):
        assert job.read(put(name, data * 2)) == TEXTS * 2
        with pytest.raises(ShardmillError, match="cut short"):
            job.read(put(name, data[:-6]))


ID = uuid.UUID(int=2**127 + 5)


@pytest.mark.parametrize(
    ("values", "spelt"),
    [
        (pa.array([ID.bytes], pa.uuid()), str(ID)),
        (pa.array([ID.bytes], pa.binary(16)), ID.hex),
        (pa.array([ID.bytes]), ID.hex),
        (pa.array([[1, 2]]), "[1, 2]"),
        (pa.array([{"a": "é"}]), '{"a": "é"}'),
        (pa.array([7]).dictionary_encode(), "7"),
        (pa.array([True]), "true"),
    ],
)
def test_an_id_may_have_any_type(job, tmp_path, values, spelt):
    pq.write_table(pa.table({"id": values, "text": ["a"]}), file := tmp_path / "a.parquet")
    job.read(file, id_column="id")
    assert index_of(job.out)[0]["id"] == spelt


def test_choices_show_all_columns_with_their_types(job, put, tmp_path):
    pq.write_table(pa.table({f"c{at}": [at] for at in range(40)} | {"m": [["a"]]}), file := tmp_path / "a.parquet")
    with pytest.raises(ShardmillError, match=r"'m' is a list.*c39 \(int64\), m \(list<"):
        job.read(file, column="m.content")
    with pytest.raises(ShardmillError, match=r"n \(a number\), body \(text\), data \(a list\).*`field: data`"):
        job.read(put("a.json", json.dumps({"n": 1, "body": "x", "data": [{"text": "a"}]})))


ROWS = [{"text": text} for text in TEXTS]


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([{"version": [1, {"data": 2}], "data": ROWS, "after": "x"}], "data"),
        ([{"data": ROWS[:1]}, {"data": ROWS[1:]}], "data"),
        ([{"data": [{"title": "t", "parts": ROWS[:2]}, {"parts": ROWS[2:]}]}], "data.parts"),
        ([{"id": {"0": 1}, "text": dict(enumerate(TEXTS))}], "text"),
    ],
)
def test_rows_under_a_key(job, put, values, field):
    for name, indent in (("a.json", 1), ("a.jsonl", None)):
        file = put(name, "\n".join(json.dumps(value, indent=indent) for value in values))
        assert job.read(file, field=field) == TEXTS
        assert result("verify", job.out, "--against-source", 9)["compared_with_source"] == 3
    with pytest.raises(ShardmillError, match=r"no key 'absent'. Set `field`"):
        job.read(file, field="absent")


def test_tables_with_escapes_titles_and_no_header(job, put):
    texts = [*TEXTS, "two\nlines\\"]
    csv.writer(sink := io.StringIO(), doublequote=False, escapechar="\\").writerows(enumerate(texts))
    options = {"escape": "\\", "column_names": ["id", "text"]}
    assert job.read(put("a.csv", sink.getvalue()), **options) == texts
    assert job.read(put("a.csv", 'a "title\n\nold,names\n' + sink.getvalue()), skip_rows=3, **options) == texts
    assert job.read(put("a.csv", 'id,text\n1,"C:\\temp \\"x\\""\n'), escape="\\") == ['C:\\temp "x"']
    put("more/empty.csv")
    for text in ('1;"a, b"\n2;c\n', '1, "a, b"\n2, c\n'):
        assert job.read(put("more/a.csv", text).parent, column_names=["id", "text"]) == ["a, b", "c"]
    assert job.read(put("a.txt", "title\n\na\nb\n"), skip_rows=2) == ["a", "b"]
    assert [row["row"] for row in index_of(job.out)] == [2, 3]
    with pytest.raises(ShardmillError, match=r"a\.jsonl, line 3: not valid JSON"):
        job.read(put("a.jsonl", '# title\n{"text": "a"}\n{\n'), skip_rows=1)
    with pytest.raises(ShardmillError, match="`skip_rows` applies to"):
        job.read(job.corpus, skip_rows=1)


@pytest.mark.parametrize("quoted", [True, False])
def test_a_lone_cr_is_text_unless_the_header_ends_with_one(job, put, small_units, quoted):
    texts = [f"one {at}\r more" for at in range(30_000)]
    rows = "".join(f"{at}\t{text}\r\n" for at, text in enumerate(["text", *texts]))
    assert job.read(put("a.tsv", rows), quoted=quoted) == texts
    assert [row["row"] for row in index_of(job.out)] == list(range(30_000))
    assert job.read(put("b.csv", 'n,text\r1,"a\nb"\r2,c\r')) == ["a\nb", "c"]


@pytest.mark.parametrize(("given_as", "line"), [("blank_line", ""), ("\\n\\n", " "), ("<|end|>", "<|end|> ")])
def test_documents_between_separators(job, put, monkeypatch, given_as, line):
    texts = ["  one\ntwo", "a <|end|> inside", "three\n\nfour" if line.strip() else "three"]
    text = f"\n{line}\n" + f"\n{line}\n\n{line}\n".join(texts)
    for size, ending in ((1 << 20, "\n"), (16, "\r\n")):
        monkeypatch.setattr("shardmill.sources.streams.BATCH_BYTES", size)
        assert job.read(put("a.txt", text.replace("\n", ending)), document_separator=given_as) == texts
        assert [row["row"] for row in index_of(job.out)] == [2, 7, 11]
    with pytest.raises(ShardmillError, match="only inside lines"):
        job.read(put("a.txt", "a<|end|>\nb<|end|>\n"), document_separator="<|end|>")


@given(st.text(), st.booleans())
def test_a_rows_size_is_never_overrated(text, escaped):
    (size := RowSize()).add(json.dumps(text, ensure_ascii=escaped)[1:-1].encode())
    assert size._unescaped <= len(text.encode())


def test_a_no_break_space_in_a_config_is_named(put):
    good = "name: x\nsources:\n  - path: 'a\u00a0b'\noutput:\n  path: out\n"
    assert shardmill.load_config(put("a.yaml", good)).sources[0].path == ["a\u00a0b"]
    for old, line in (("name: ", 1), ("  path: out", 5)):
        with pytest.raises(ShardmillError, match=f"line {line}: it holds a no-break space"):
            shardmill.load_config(put("a.yaml", good.replace(old, old.replace(" ", "\u00a0"))))
