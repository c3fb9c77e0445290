"""What each trainer needs of an output, and the lines that point it there."""

import json
import shlex
from collections.abc import Callable
from glob import escape
from typing import NamedTuple

from shardmill.output.manifest import Manifest

JOINED = {"train": "train.bin", "val": "val.bin"}
MODDED_VALIDATION_TOKENS = 10_485_760
MODDED_BEGIN_ID = 50256


class Paths(NamedTuple):
    folder: str
    manifest: Manifest

    def pattern(self, split: str, suffix: str) -> str:
        return escape(f"{self.folder}/{self.manifest.config['name']}_{split}_") + f"*{suffix}"

    def prefixes(self, split: str) -> list[str]:
        shards = (self.manifest.shards[number] for number in self.manifest.shards_of(split))
        return [f"{self.folder}/{shard.tokens_file.path.removesuffix('.bin')}" for shard in shards]

    @property
    def tokenizer(self) -> str:
        return self.manifest.tokenizer.name or f"{self.folder}/tokenizer"


def _llmc(train_flag: str, val_flag: str) -> Callable[[Paths], list[str]]:
    def lines(paths: Paths) -> list[str]:
        flags = {train_flag: "train"} | ({val_flag: "val"} if paths.manifest.shards_of("val") else {})
        return [
            " ".join(f"{flag} {shlex.quote(paths.pattern(split, '.bin'))}" for flag, split in flags.items()),
            f"# processes × B × T must stay below {min(shard.tokens for shard in paths.manifest.shards):,}",
        ]

    return lines


def _modded_nanogpt(paths: Paths) -> list[str]:
    return [f"{split}_files: str = {paths.pattern(split, '.bin')!r}" for split in ("train", "val")]


def _nanogpt(paths: Paths) -> list[str]:
    size = paths.manifest.tokenizer.vocab_size
    other_size = [f"# It assumes 50,304 ids: set meta_vocab_size = {size} in train.py"] if size != 50257 else []
    return [f"dataset = {paths.folder!r}", *other_size]


def _megatron(paths: Paths) -> list[str]:
    flags = {"--train-data-path": paths.prefixes("train"), "--valid-data-path": paths.prefixes("val")}
    return [
        f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(paths.tokenizer)}",
        *(f"{flag} {shlex.join(prefixes)}" for flag, prefixes in flags.items() if prefixes),
    ]


def _nanotron(paths: Paths) -> list[str]:
    return [
        f"tokenizer: {{tokenizer_name_or_path: {json.dumps(paths.tokenizer)}}}",
        "data_stages:",
        "  - name: main",
        "    start_training_step: 1",
        f"    data: {{seed: 42, dataset: {{dataset_folder: {json.dumps(f'{paths.folder}/train')}}}}}",
    ]


def _olmo_core(paths: Paths) -> list[str]:
    marks = paths.manifest.tokenizer
    ids = f"eos_token_id={marks.end_token}, pad_token_id={marks.end_token}"
    ids += f", bos_token_id={marks.begin_token}" if marks.begin_token is not None else ""
    masks = f", label_mask_paths=[{paths.pattern('train', '.mask')!r}]" * (paths.manifest.trained_tokens is not None)
    return [
        f"tokenizer = TokenizerConfig(vocab_size={marks.vocab_size}, {ids})",
        f"dataset = NumpyFSLDatasetConfig.glob({paths.pattern('train', '.npy')!r}, tokenizer=tokenizer, "
        f"dtype=NumpyDatasetDType.{paths.manifest.dtype}, sequence_length={paths.manifest.pack or 2048}{masks})",
    ]


def _transformers(paths: Paths) -> list[str]:
    names = {"train": "train", "validation": "val"}
    files = {name: paths.pattern(split, ".parquet") for name, split in names.items() if paths.manifest.shards_of(split)}
    return [
        f"dataset = datasets.load_dataset('parquet', data_files={files!r})",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({paths.tokenizer!r})",
        f"# The model needs {paths.manifest.tokenizer.vocab_size:,} embeddings. For TRL: SFTConfig(packing=False, "
        "max_length=None)",
    ]


class Trainer(NamedTuple):
    format: str
    lines: Callable[[Paths], list[str]]
    dtype: str | None = None  # None if any will do, and "narrowest" for the least that fits
    separator: str = "begin_token"  # the key of the one that it looks for
    drop_last: bool = False  # the default
    least_shard_tokens: int = 0
    least_auto_shard_tokens: int = 1
    least_shards: tuple[int, int] = (0, 1)  # for validation and for training
    most_shards: int | None = None
    reads_masks: bool = False


TRAINERS = {
    "llm.c": Trainer("llmc", _llmc("-i", "-j"), "uint16", drop_last=True, least_shards=(1, 1)),
    "llm.c-llama3": Trainer("llmc", _llmc("--input_bin", "--input_val_bin"), "uint32", drop_last=True),
    "modded-nanogpt": Trainer(
        "llmc",
        _modded_nanogpt,
        "uint16",
        least_shard_tokens=MODDED_VALIDATION_TOKENS + 2,  # it validates on one shard
        least_auto_shard_tokens=12_000_000,
        least_shards=(1, 2),
    ),
    "nanogpt": Trainer("raw", _nanogpt, "uint16", least_shards=(1, 1)),
    "megatron": Trainer("megatron", _megatron, separator="end_token", most_shards=32_766),
    "nanotron": Trainer("datatrove", _nanotron, separator="end_token"),
    "olmo-core": Trainer("olmo", _olmo_core, "narrowest", separator="end_token", reads_masks=True),
    "transformers": Trainer("parquet", _transformers, reads_masks=True),
}


def least_auto_shard_tokens(trainer: str | None) -> int:
    return TRAINERS[trainer].least_auto_shard_tokens if trainer else 1


def lines_to_paste(folder: str, manifest: Manifest) -> list[str]:
    """Nothing if the job names no trainer."""
    name = manifest.config["output"].get("trainer")
    return [f"# For {name}:", *TRAINERS[name].lines(Paths(folder, manifest))] if name else []
