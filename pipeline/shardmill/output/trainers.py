"""What each trainer needs of an output."""

from typing import NamedTuple

JOINED = {"train": "train.bin", "val": "val.bin"}
MODDED_VALIDATION_TOKENS = 10_485_760
MODDED_BEGIN_ID = 50256


class Trainer(NamedTuple):
    format: str
    dtype: str | None = None  # None if any will do, and "narrowest" for the least that fits
    separator: str = "begin_token"  # the key of the one that it looks for
    ends_at_eos: bool = False  # it takes the tokenizer's eos token for a document's end
    drop_last: bool = False  # the default
    least_shard_tokens: int = 0
    least_auto_shard_tokens: int = 1
    least_shards: tuple[int, int] = (0, 1)  # for validation and for training
    most_shards: int | None = None
    most_ids: int | None = None  # its model's fixed number of embeddings
    reads_masks: bool = False
    reads_s3: bool = False
    keeps_phases: bool = True


TRAINERS = {
    "llm.c": Trainer(
        "llmc",
        "uint16",
        drop_last=True,
        least_shard_tokens=4 * 1024 + 1,  # its default batch
        least_auto_shard_tokens=10_000,
        least_shards=(1, 1),
        most_ids=50257,
        keeps_phases=False,
    ),
    "llm.c-llama3": Trainer(
        "llmc", "uint32", drop_last=True, least_shard_tokens=4 * 64 + 1, least_auto_shard_tokens=1000, most_ids=128256
    ),
    "modded-nanogpt": Trainer(
        "llmc",
        "uint16",
        least_shard_tokens=MODDED_VALIDATION_TOKENS + 2,  # it validates on one shard
        least_auto_shard_tokens=12_000_000,
        least_shards=(1, 2),
        most_ids=50304,
    ),
    "nanogpt": Trainer("raw", "uint16", least_shards=(1, 1), keeps_phases=False),
    "megatron": Trainer("megatron", separator="end_token", ends_at_eos=True, most_shards=32_766, reads_s3=True),
    "nanotron": Trainer("datatrove", separator="end_token", ends_at_eos=True, reads_s3=True),
    "olmo-core": Trainer("olmo", "narrowest", separator="end_token", reads_masks=True, reads_s3=True),
    "transformers": Trainer("parquet", reads_masks=True, reads_s3=True),
    "axolotl": Trainer("axolotl", reads_masks=True),
    "llama-factory": Trainer("llama-factory", reads_masks=True),
}


def least_auto_shard_tokens(trainer: str | None) -> int:
    return TRAINERS[trainer].least_auto_shard_tokens if trainer else 1
