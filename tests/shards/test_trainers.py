"""`output.trainer`: the printed lines are given to the trainer's own reader, where that can be installed."""

import glob
import importlib.util
import shlex
import subprocess
from pathlib import Path
from types import SimpleNamespace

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
    for prefixes, split in ((train[1::2], "train"), (val[1::2], "val")):
        shards = [[dataset[at].copy() for at in range(len(dataset))] for dataset in map(IndexedDataset, prefixes)]
        assert all(sequence[-1] == end for shard in shards for sequence in shard[:-1])
        assert np.array_equal(np.concatenate([*map(np.concatenate, shards)]), shardmill.open_shards(job.out, split)[:])


@pytest.mark.filterwarnings("ignore")
def test_megatron_blends_a_tiny_last_shard_for_several_epochs(job, tmp_path):
    need(importlib.util.find_spec("megatron"), "megatron-core, which scripts/test installs on Linux")
    import torch
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    _, *lines = map(shlex.split, pasted(job, "megatron", "output.total_tokens=90100").splitlines())
    config = GPTDatasetConfig(
        random_seed=1,
        sequence_length=2048,
        blend_per_split=[*(get_blend_from_list(line[1:]) for line in lines), None],
        tokenizer=SimpleNamespace(eod=END, pad=-1, vocab_size=1000, unique_identifiers={}),
        path_to_cache=str(tmp_path / "cache"),
        **dict.fromkeys(
            ["reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"], False
        ),
    )
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        train, *_ = BlendedMegatronDatasetBuilder(GPTDataset, [1000, 10, 0], lambda: True, config).build()
    finally:
        torch.distributed.destroy_process_group()
    assert len(train) >= 1000 and {len(train[at]["tokens"]) for at in range(1000)} == {2048}


PHASES = [{"name": name, "tokens": tokens} for name, tokens in (("main", 100_000), ("anneal", 35_000))]


def phase_tokens(job):
    return [shardmill.open_shards(job.out, phase=phase["name"])[:].tolist() for phase in PHASES]


def tokens_in(files, dtype):
    return np.concatenate([np.fromfile(file, dtype) for file in files]).tolist()


@pytest.mark.filterwarnings("ignore")
def test_each_phase_is_a_dataset_of_olmo_cores(job):
    need(importlib.util.find_spec("olmo_core"), "ai2-olmo-core, which scripts/test installs")
    import olmo_core.data

    exec(pasted(job, "olmo-core", phases=PHASES), names := vars(olmo_core.data).copy())
    assert [tokens_in(one.paths, "<u2") for one in names["phases"].values()] == phase_tokens(job)


def test_each_phase_is_a_blend_of_megatrons(job):
    lines = pasted(job, "megatron", phases=PHASES).splitlines()
    blends = [shlex.split(line)[2::2] for line in lines if line.startswith("--train-data-path")]
    assert [tokens_in([f"{prefix}.bin" for prefix in blend], "<u4") for blend in blends] == phase_tokens(job)
    command = f"SEQ_LENGTH=100 GLOBAL_BATCH_SIZE=7; echo {' '.join(lines[2:4])}"
    assert subprocess.getoutput(command) == "--train-samples 1050 --phase-transition-iterations 100"


@pytest.mark.parametrize("appended", [False, True])
def test_each_phase_is_a_stage_of_nanotrons(job, appended):
    lines = pasted(job, "nanotron", phases=PHASES[: 2 - appended])
    if appended:
        lines = pasted(job, "nanotron", "--append", phases=PHASES, out=job.out)
    stages = yaml.safe_load(lines)["data_stages"]
    assert [(one["name"], one["start_training_step"]) for one in stages] == [
        ("main", 1),
        ("anneal", 1 + 70_000 // 32768),
    ]
    folders = [Path(one["data"]["dataset"]["dataset_folder"]) for one in stages]
    assert [tokens_in(sorted(folder.glob("*.ds")), "<u4") for folder in folders] == phase_tokens(job)
    job.run(out=job.out, phases=PHASES, overwrite=True)
    assert not any(map(Path.exists, folders))


@pytest.mark.parametrize("trainer", ["llm.c", "nanogpt"])
def test_a_trainer_that_would_mix_the_phases_is_refused(job, trainer):
    with pytest.raises(ShardmillError, match="would mix the phases"):
        job.run(f"output.trainer={trainer}", phases=PHASES)


def test_nanotron_is_told_the_added_tokens_and_on_s3_the_token_size(job, s3):
    from transformers import AutoTokenizer

    tokenizer = {"load": "openai-community/gpt2", "add_special_tokens": ["<a>", "<b>"]}
    name = yaml.safe_load(pasted(job, "nanotron", tokenizer=tokenizer))["tokenizer"]["tokenizer_name_or_path"]
    assert len(AutoTokenizer.from_pretrained(name)) == 50259
    lines = pasted(job, "nanotron", "output.dtype=uint16", tokenizer=tokenizer, out=s3)
    dataset = yaml.safe_load(lines)["data_stages"][0]["data"]["dataset"]
    assert (dataset["token_size_in_bytes"], dataset["vocab_size"]) == (2, 50259)
    assert shlex.split(lines.splitlines()[0])[-2:] == [f"{s3}/tokenizer", dataset["tokenizer_name"]]
    with pytest.raises(ShardmillError, match="50,257 embeddings"):
        job.run("output.trainer=llm.c", tokenizer=tokenizer)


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
    source = {"path": write_parquet(tmp_path / "a.parquet", ["a b " * 100] * 61_000), "max_epochs": 99}
    settings = {"sources": source | {"path": [source["path"], job.corpus]}, "tokenizer": "gpt2"}
    with pytest.raises(ShardmillError, match="1 validation and 2 train"):
        job.run("output.trainer=modded-nanogpt", "output.shard_tokens=auto", **settings)
    exec(pasted(job, "modded-nanogpt", "output.shard_tokens=auto", "output.total_tokens=25M", **settings), names := {})
    (val,) = (np.fromfile(file, "<u2", offset=1024) for file in glob.glob(names["val_files"]))
    assert (len(val) > 10_485_761, val[0], len(glob.glob(names["train_files"]))) == (True, 50256, 2)
    for tokens, most in names["TRAIN_MAX_NUM_DOCS"].items():
        shard = val if tokens == 262144 else np.fromfile(min(glob.glob(names["train_files"])), "<u2", offset=1024)
        begun = np.cumsum(shard == 50256)
        assert tokens // 256 < (begun[tokens:] - begun[:-tokens]).max() + 1 < most


@pytest.mark.parametrize(
    ("trainer", "override", "message"),
    [
        ("olmo-core", "dtype=uint32", "needs uint16"),
        ("megatron", "format=llmc", "needs megatron"),
        ("nanotron", "end_token=null", "end_token is null"),
        ("megatron", "pack=256", "would train on the padding"),
        ("llm.c", "shard_tokens=4096", "4,097 or more"),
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
    monkeypatch.setattr("shardmill.parts.pools.MOST_UNITS", 4)
    for overrides, most_parts in ((["output.total_tokens=10k"], 0), ([], 12)):
        with pytest.raises(ShardmillError, match="over 100 shards"):
            job.run("output.shard_tokens=10", "execution.workers=1", *overrides)
        assert len(list(job.out.glob("_work/job/*"))) <= most_parts
