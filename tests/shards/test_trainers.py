"""`output.trainer`: the printed lines are given to the trainer's own reader, where that can be installed."""

import glob
import importlib.util
import shlex
from pathlib import Path

import numpy as np
import pytest
import yaml

import shardmill
from shardmill import ShardmillError
from support.jobs import cli, index_of, need, result, write_parquet

END = 998


def pasted(job, trainer, *overrides, **settings):
    printed = cli("run", job.file(**settings), f"output.trainer={trainer}", *overrides)
    assert result("verify", job.out)["ok"]
    return printed.partition(f"# For {trainer}:\n")[2]


@pytest.mark.filterwarnings("ignore")
def test_olmo_core(job, tmp_path):
    need(importlib.util.find_spec("olmo_core"), "ai2-olmo-core, which scripts/test installs")
    import olmo_core.data
    from olmo_core.data.utils import iter_document_indices

    exec(pasted(job, "olmo-core"), names := vars(olmo_core.data).copy())
    config, stream = names["dataset"].replace(work_dir=str(tmp_path / "olmo")), shardmill.open_shards(job.out)
    for dataset in (config.build(), config.replace(dtype=None).build()):
        assert dataset[3]["input_ids"].tolist() == stream[3 * 2048 : 4 * 2048].tolist()
    starts = [row["offset"] for row in index_of(job.out) if row["shard"] == 1]
    for options in ({"eos_token_id": END, "dtype": dataset.dtype}, {}):  # by the tokens, and by the table
        ends = [int(end) for _, end in iter_document_indices(dataset.paths[0], **options)]
        assert ends[: len(starts)] == starts


@pytest.mark.filterwarnings("ignore")
def test_megatron(job):
    need(importlib.util.find_spec("megatron"), "megatron-core, which scripts/test installs on Linux")
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from transformers import AutoTokenizer

    (*_, name), (_, *train), (_, *val) = map(shlex.split, pasted(job, "megatron").splitlines())
    end = AutoTokenizer.from_pretrained(name).eos_token_id
    for prefixes, split in ((train, "train"), (val, "val")):
        shards = [[dataset[at].copy() for at in range(len(dataset))] for dataset in map(IndexedDataset, prefixes)]
        assert all(sequence[-1] == end for shard in shards for sequence in shard[:-1])
        assert np.array_equal(np.concatenate([*map(np.concatenate, shards)]), shardmill.open_shards(job.out, split)[:])


def test_nanotron(job):
    """nanotron needs a GPU. Its reader is datatrove's, and its config loads the tokenizer that the files name."""
    from datatrove.utils.dataset import DatatroveFolderDataset
    from transformers import AutoTokenizer

    config = yaml.safe_load(pasted(job, "nanotron"))
    folder = config["data_stages"][0]["data"]["dataset"]["dataset_folder"]
    name, width = next(Path(folder).glob("*.metadata")).read_text().splitlines()[0].split("|")
    assert name == config["tokenizer"]["tokenizer_name_or_path"]
    assert AutoTokenizer.from_pretrained(name).eos_token_id == END
    dataset = DatatroveFolderDataset(folder, seq_len=99, token_size=int(width), filename_pattern="*.ds")
    tokens, train = (
        np.concatenate([dataset[at]["input_ids"] for at in range(len(dataset))]),
        shardmill.open_shards(job.out),
    )
    assert np.array_equal(tokens, train[: len(train) // 100 * 100])
    job.run(out=job.out, overwrite=True)
    assert not (job.out / "train").exists()


def test_nanogpt(job):
    exec(pasted(job, "nanogpt"), names := {})
    (job.out / "train.bin").unlink()
    job.run("output.trainer=nanogpt", out=job.out)
    for split in ("train", "val"):
        tokens = np.memmap(Path("data", names["dataset"], f"{split}.bin"), np.uint16, "r")
        assert np.array_equal(tokens, shardmill.open_shards(job.out, split)[:])
    job.run(out=job.out, overwrite=True)
    assert not (job.out / "train.bin").exists()


@pytest.mark.parametrize(("trainer", "magic"), [("llm.c", 20240520), ("llm.c-llama3", 20240801)])
def test_llmc(job, trainer, magic):
    _, train, _, val = shlex.split(pasted(job, trainer).splitlines()[0])
    headers = [np.fromfile(file, "<i4", 3)[::2].tolist() for file in (*glob.glob(train), *glob.glob(val))]
    assert headers == [[magic, 30_000]] * len(list(job.out.glob("*.bin")))


def test_modded_nanogpt(job, tmp_path):
    source = {"path": write_parquet(tmp_path / "a.parquet", ["a b " * 1000] * 6100), "max_epochs": 99}
    settings = {"sources": source | {"path": [source["path"], job.corpus]}, "tokenizer": "gpt2"}
    with pytest.raises(ShardmillError, match="1 validation and 2 train"):
        job.run("output.trainer=modded-nanogpt", "output.shard_tokens=auto", **settings)
    exec(pasted(job, "modded-nanogpt", "output.shard_tokens=auto", "output.total_tokens=25M", **settings), names := {})
    (val,) = (np.fromfile(file, "<u2", offset=1024) for file in glob.glob(names["val_files"]))
    assert (len(val) > 10_485_761, val[0], len(glob.glob(names["train_files"]))) == (True, 50256, 2)


@pytest.mark.parametrize(
    ("trainer", "override", "message"),
    [
        ("olmo-core", "dtype=uint32", "needs uint16"),
        ("megatron", "format=llmc", "needs megatron"),
        ("nanotron", "end_token=null", "end_token is null"),
        ("nanogpt", "validation_shards=0", "validation_shards is 0"),
        ("modded-nanogpt", "shard_tokens=10M", "10,485,762 or more"),
        ("modded-nanogpt", "shard_tokens=auto", "by the id 50256"),
    ],
)
def test_contradictions_are_refused_before_any_work(job, caplog, trainer, override, message):
    with pytest.raises(ShardmillError, match=message):
        job.run(f"output.trainer={trainer}", f"output.{override}")
    assert "units encoded" not in caplog.text


def test_a_bare_format_says_what_its_reader_must_be_told(job, caplog):
    job.run()
    assert "output.format" not in caplog.text
    job.run("output.format=olmo")
    assert "unless it is told `dtype: uint32`; OLMo-core finds documents by their end token" in caplog.text


def test_too_many_shards_are_refused_before_all_is_encoded(job, monkeypatch, small_units):
    monkeypatch.setattr("shardmill.mixture.sharding.MAX_SHARDS", 100)
    for overrides, most_parts in ((["output.total_tokens=10k"], 0), ([], 8)):
        with pytest.raises(ShardmillError, match="over 100 shards"):
            job.run("output.shard_tokens=10", *overrides)
        assert len(list(job.out.glob("_work/parts/*"))) <= most_parts
