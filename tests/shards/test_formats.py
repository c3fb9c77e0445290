"""Each format, read back by its real reader where that can be installed."""

import csv
import gzip
import importlib.util
import io
import itertools
import json
import shutil
from pathlib import Path

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.commands.verify import verify
from shardmill.engines import make_engine
from shardmill.output.formats import FORMATS
from shardmill.storage import locate
from support.jobs import documents_of, hashes, index_of, library, library_ids, need, write_parquet

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=["uint16", "uint32"])
def written(request, job, documents):
    """Writes a format, and gives the tokens of its second shard, their type and the documents' bounds there."""

    def write(kind):
        job.run(f"output.format={kind}", f"output.dtype={request.param}", "output.shuffle=false")
        framed = [[998, *ids] for ids in library_ids(library(job.tokenizer), documents)]
        tokens, ends = np.concatenate(framed), np.cumsum([len(ids) for ids in framed]) - 30_000
        assert np.array_equal(shardmill.open_shards(job.out, "all")[:], tokens)
        return tokens[30_000:60_000], np.dtype(request.param), [0, *ends[(ends > 0) & (ends < 30_000)].tolist(), 30_000]

    return write


def test_llmc(written, job):
    tokens, dtype, _ = written("llmc")
    file = job.out / "data_train_000001.bin"
    assert np.fromfile(file, "<i4", 256).tolist() == [
        *{2: (20240520, 1), 4: (20240801, 7)}[dtype.itemsize],
        30_000,
        *[0] * 253,
    ]
    assert np.array_equal(np.fromfile(file, dtype, offset=1024), tokens)


def test_raw_and_npy(written, job):
    tokens, dtype, _ = written("raw")
    assert np.array_equal(np.fromfile(job.out / "data_train_000001.bin", dtype), tokens)
    written("npy")
    loaded = np.load(job.out / "data_train_000001.npy")
    assert loaded.dtype == dtype
    assert np.array_equal(loaded, tokens)
    assert all(path.suffix == ".npy" for path in job.out.iterdir() if "train" in path.name or "val" in path.name)


@pytest.mark.filterwarnings("ignore")
def test_megatron(written, job):
    need(importlib.util.find_spec("megatron"), "megatron-core, which scripts/test installs on Linux")
    reader = importlib.import_module("megatron.core.datasets.indexed_dataset")
    tokens, _, bounds = written("megatron")
    dataset = reader.IndexedDataset(str(job.out / "data_train_000001"))
    assert [dataset[at].tolist() for at in range(len(dataset))] == [
        one.tolist() for one in np.split(tokens, bounds[1:-1])
    ]
    assert dataset.document_indices.tolist() == list(range(len(bounds)))


def test_datatrove(written, job):
    from datatrove.pipeline.tokens.merger import load_doc_ends
    from datatrove.utils.dataset import DatatroveFileDataset

    tokens, dtype, bounds = written("datatrove")
    file = job.out / "data_train_000001.ds"
    dataset = DatatroveFileDataset(str(file), seq_len=99, token_size=dtype.itemsize)
    assert np.array_equal(np.concatenate([dataset[at]["input_ids"] for at in range(len(dataset))]), tokens)
    assert load_doc_ends(io.BytesIO(Path(f"{file}.index").read_bytes())).tolist() == bounds[1:]
    assert Path(f"{file}.metadata").read_text().splitlines()[:2] == [
        f"tokenizer/tokenizer.json|{dtype.itemsize}",
        "30000",
    ]


def test_olmo(written, job):
    tokens, dtype, bounds = written("olmo")
    assert np.array_equal(np.fromfile(job.out / "data_train_000001.npy", dtype), tokens)
    with gzip.open(job.out / "data_train_000001.csv.gz", "rt") as file:
        rows = list(csv.reader(file))
    assert [(int(row[0]), int(row[1])) for row in rows] == list(itertools.pairwise(bounds))
    last = [row for row in index_of(job.out) if row["shard"] == 1][-1]
    assert rows[-1][2:] == [last["id"], last["file"], str(last["row"] + 1)]


@pytest.mark.parametrize("tokenizer", [{"train": {"vocab_size": 65_536, "pad_to_multiple_of": 1000}}, "wide"])
def test_ids_that_do_not_fit_are_refused_before_any_work(tmp_path, corpus, tokenizer):
    if tokenizer == "wide":
        model = {"type": "WordLevel", "vocab": {"a": 0, "b": 65_536}, "unk_token": "a"}
        (tokenizer := tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    with pytest.raises(shardmill.ShardmillError, match="uint16 cannot hold"):
        shardmill.run(
            {
                "sources": [{"path": corpus}],
                "tokenizer": tokenizer,
                "output": {"path": tmp_path / "out", "dtype": "uint16"},
            }
        )
    assert not (tmp_path / "out").exists()


def test_the_short_last_shard_can_be_dropped(job):
    whole, dropped = job.run(), job.run("output.drop_last=true")
    assert hashes(dropped) == hashes(whole)[:-1]
    assert dropped["dropped_tokens"] == whole["shards"][-1]["tokens"]
    assert dropped["sources"]["source1"]["skipped"] == {"dropped_last": whole["shards"][-1]["documents"]}
    assert verify(locate(job.out), make_engine("inline"), against_source=1000)["ok"]


def test_a_document_longer_than_a_shard_and_a_corpus_smaller_than_one(job, tmp_path, documents, caplog):
    source = {"path": write_parquet(tmp_path / "in.parquet", ["a", documents[-1], "b"])}
    assert len(job.run("output.shard_tokens=100", "output.end_token=<|pad|>", sources=source)["shards"]) > 5
    assert [998, *library(job.tokenizer).encode(documents[-1]).ids, 999] in documents_of(job.out)
    assert [shard["split"] for shard in job.run(sources=source)["shards"]] == ["val"]
    assert "There is no train shard" in caplog.text
    assert job.run("output.shard_tokens=auto")["shard_tokens"] == 10_000


def test_duckdb_queries_the_index(job, documents):
    manifest = job.run()
    found = duckdb.sql(
        f"select count(distinct id), sum(length), max(shard) from '{job.out}/index/*.parquet'"
    ).fetchall()[0]
    assert found == (len(documents), manifest["tokens"], len(manifest["shards"]) - 1)


@pytest.mark.parametrize("kind", [name for name, one in FORMATS.items() if not one.rows_suffix])  # those came later
def test_stored_outputs_of_version_1_open_whole(kind, tmp_path):
    out = shutil.copytree(STORED / "v1" / kind, tmp_path / "out")
    shutil.copytree(STORED / "v1/tokenizer", out / "tokenizer")
    stream = shardmill.open_shards(out, "all")
    texts = (STORED / "v1/input.txt").read_text().splitlines()
    assert verify(locate(out), make_engine("inline"))["ok"]
    assert [stream.tokenizer.decode(ids[1:]) for ids in documents_of(out)] == [
        texts[row["row"]] for row in index_of(out)
    ]
    assert [ids[1:] for ids in documents_of(out)] == [
        stream.tokenizer.encode(texts[row["row"]]).tolist() for row in index_of(out)
    ]

    config = stream.manifest["config"] | {"sources": [{"name": "text", "path": STORED / "v1/input.txt"}]}
    shardmill.run(config, f"output.path={tmp_path / 'again'}")
    assert sorted(documents_of(tmp_path / "again")) == sorted(documents_of(out))


def test_a_stored_tokenizer_with_steps_opens():
    words = shardmill.Tokenizer.load(STORED / "v1/words")
    assert words.decode(words.encode("theMill # gone\n")) == "the mill <NEWLINE>"


def test_a_newer_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "manifest.json").write_text('{"format_version": 99, "shardmill": "9.0"}')
    with pytest.raises(shardmill.ShardmillError, match="newer format"):
        shardmill.open_shards(tmp_path)


@pytest.mark.parametrize("setting", ["output.shuffle=true", "output.pack=500"])
def test_an_index_of_many_row_groups_says_what_one_would(job, documents, monkeypatch, setting):
    rows = ({"id": at, "text": text, "kind": "abc"[at % 3]} for at, text in enumerate(documents))
    (file := job.folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def described():
        source = {"path": file, "id_column": "id", "group_by": "kind", "keep_columns": ["kind"]}
        manifest = job.run("output.format=olmo", setting, sources=source)
        tables = [gzip.decompress(path.read_bytes()) for path in sorted(job.out.glob("*.csv.gz"))]
        return hashes(manifest), [shard["sources"] for shard in manifest["shards"]], index_of(job.out), tables

    whole = described()
    monkeypatch.setattr("shardmill.shards.listing.INDEX_ROWS", 7)
    assert described() == whole
    assert pq.ParquetFile(sorted((job.out / "index").iterdir())[1]).num_row_groups > 3
    assert {tuple(one["source1"]["groups"]) for one in whole[1]} == {("a", "b", "c")}
