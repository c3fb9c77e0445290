"""Fits a job's output settings to its trainer, and refuses what that trainer could not read."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.config.output import Output
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError
from shardmill.job.separators import UINT16_IDS
from shardmill.log import log
from shardmill.output.formats import FORMATS, FOUND_BY_END_TOKEN
from shardmill.output.trainers import MODDED_BEGIN_ID, TRAINERS
from shardmill.tokenizer.encoder import Separators
from shardmill.tokenizer.spec import Spec

USUAL_ROW_TOKENS = 2048


def _contradiction(output: Output, key: str, needed: object) -> ShardmillError:
    return ShardmillError(
        f"output.{key} is {json.dumps(getattr(output, key))}, and the trainer {output.trainer} needs {needed}. "
        f"Remove output.{key}, or give a `format` in place of output.trainer."
    )


def _usual_keys(config: Config) -> dict[str, Any]:
    """The output's defaults that depend on other keys."""
    output, usual = config.output, dict[str, Any]()
    if output.needs_rows and not output.pack:
        usual |= {"pack": USUAL_ROW_TOKENS, "long_conversations": "skip_few"}
    if config.has_masks or output.needs_rows:  # no label leads to a document's first token, so only its end can
        usual["end_token"] = "auto"
    if output.trainer:
        trainer = TRAINERS[output.trainer]
        usual |= {"begin_token": None, trainer.separator: "auto", "drop_last": trainer.drop_last}
        if trainer.ends_at_eos and not config.has_chat:
            usual["end_token"] = "eos"
    return usual


def fitted(config: Config, vocab_size: int, stored: Mapping[str, Any] | None = None) -> Config:
    """The config with the keys that its trainer and its masks decide. An output keeps the `stored` defaults."""
    given = {key for key in config.output.model_fields_set if key != "pack" or config.output.pack}
    usual = _usual_keys(config)
    if stored and stored.get("trainer") == config.output.trainer:
        usual |= {key: stored[key] for key in ("end_token", "long_conversations") if key in usual and key in stored}
    changes = {key: value for key, value in usual.items() if key not in given} | _needed_keys(config, vocab_size)
    return config.model_copy(update={"output": config.output.model_copy(update=changes)})


def _needed_keys(config: Config, vocab_size: int) -> dict[str, Any]:
    output, given = config.output, config.output.model_fields_set
    if output.trainer is None:
        return {}
    trainer, narrowest = TRAINERS[output.trainer], "uint16" if vocab_size <= UINT16_IDS else "uint32"
    needed: dict[str, Any] = {"format": trainer.format}
    if trainer.dtype:
        needed["dtype"] = narrowest if trainer.dtype == "narrowest" else trainer.dtype
    if needed.get("dtype") == "uint16" != narrowest:
        raise ShardmillError(
            f"The trainer {output.trainer} reads uint16, which cannot hold {vocab_size:,} ids. Use a smaller tokenizer."
        )
    for key, value in needed.items():
        if key in given and getattr(output, key) != value:
            raise _contradiction(output, key, value)
    if trainer.separator == "end_token" and "end_token" in given and output.end_token is None:
        raise _contradiction(output, "end_token", "one")
    if (output.shard_tokens or trainer.least_shard_tokens) < trainer.least_shard_tokens:
        raise _contradiction(output, "shard_tokens", f"{trainer.least_shard_tokens:,} or more")
    if not config.holdout and output.validation_shards < trainer.least_shards[0]:
        raise _contradiction(output, "validation_shards", "one")
    return needed


def warn_of_bare_format(output: Output, vocab_size: int) -> None:
    if output.trainer or "format" not in output.model_fields_set:
        return
    notes = []
    if output.format == "olmo" and (output.dtype == "uint16") != (vocab_size <= UINT16_IDS):
        notes.append(f"OLMo-core takes the narrowest type that fits, unless it is told `dtype: {output.dtype}`")
    if output.format in FOUND_BY_END_TOKEN and output.end_token is None:
        reader = {"olmo": "OLMo-core", "megatron": "Megatron", "datatrove": "nanotron"}[output.format]
        notes.append(f"{reader} finds documents by their end token, and these have none")
    if output.format == "datatrove":
        notes.append("nanotron cannot load the tokenizer that .ds.metadata names, and would train on every .ds file")
    if output.format == "llmc" and output.dtype == "uint32":
        notes.append("llm.c's GPT-2 loaders and modded-nanogpt read only uint16")
    if output.pack and not FORMATS[output.format].reads_masks:
        notes.append("its usual reader takes no mask and would train on the padding, so use shardmill's loader")
    if output.format == "raw":
        notes.append(f"the reader must be told that the type is {output.dtype}; nanoGPT wants one train.bin of uint16")
    if notes:
        log.warning(f"With output.format={output.format}: {'; '.join(notes)}. output.trainer sets all that one needs.")


def check_masks(config: Config) -> None:
    output = config.output
    if (TRAINERS[output.trainer] if output.trainer else FORMATS[output.format]).reads_masks:
        return
    reader = f"The trainer {output.trainer}" if output.trainer else f"The reader of the format {output.format}"
    if config.has_chat and not output.train_on_prompts:
        readers = ", ".join(name for name, trainer in TRAINERS.items() if trainer.reads_masks)
        raise ShardmillError(
            f"{reader} takes no loss mask, and would train on the conversations' prompts too. Set "
            f"`output.train_on_prompts: true` if that is wanted, or choose a trainer that takes masks: {readers}."
        )
    if output.pack and output.trainer:
        raise ShardmillError(
            f"{reader} takes no loss mask and cuts its own rows, so it would train on the padding. Remove output.pack."
        )


def check_phases(config: Config) -> None:
    output = config.output
    if output.trainer and len(config.phases or ()) > 1 and not TRAINERS[output.trainer].keeps_phases:
        raise ShardmillError(
            f"The trainer {output.trainer} draws from all of its data at random, and would mix the phases. Make an "
            "output for each phase, and train on them in turn."
        )


def check_separators(output: Output, separators: Separators, spec: Spec) -> None:
    if output.trainer == "modded-nanogpt" and separators.begin != MODDED_BEGIN_ID:
        raise ShardmillError(
            f"modded-nanogpt finds documents by the id {MODDED_BEGIN_ID}, and these would begin with "
            f"{separators.begin}. Use the tokenizer gpt2; or give `format: llmc` and `dtype: uint16` in place of "
            "output.trainer, and change BOS_ID there."
        )
    trainer, eos = TRAINERS.get(output.trainer or ""), spec.roles.get("eos")
    if trainer and spec.size > (trainer.most_ids or spec.size):
        raise ShardmillError(
            f"The model of {output.trainer} has {trainer.most_ids:,} embeddings, and the tokenizer {spec.size:,} ids. "
            f"Use a smaller tokenizer; or change the model, and give `format: {output.format}` and "
            f"`dtype: {output.dtype}` in place of output.trainer."
        )
    if (
        trainer
        and trainer.ends_at_eos
        and output.end_token != "auto"
        and separators.end != spec.vocabulary.get(eos or "")
    ):
        log.warning(
            f"{output.trainer} takes the tokenizer's eos token, {eos!r}, for a document's end, and the shards have the "
            f"id {separators.end} there. Give it a tokenizer with that as its eos_token, or set output.end_token=eos."
        )


def check_shards(output: Output, validation: Sequence[int], training: int) -> None:
    """Takes the tokens of each validation shard, and the number of training shards."""
    if output.trainer is None:
        return
    trainer = TRAINERS[output.trainer]
    least_validation, least_training = trainer.least_shards
    if len(validation) < least_validation or training < least_training:
        needed = f"{least_training} train shard(s)"
        if least_validation:
            needed = f"{least_validation} validation and {needed}"
        can_spare = len(validation) > least_validation
        raise ShardmillError(
            f"The trainer {output.trainer} needs {needed}, and there would be {len(validation)} for validation and "
            f"{training} for training. Give it more text, or lower output.shard_tokens"
            f"{' or output.validation_shards' * can_spare}."
        )
    if validation and validation[0] < trainer.least_shard_tokens:
        raise ShardmillError(
            f"The trainer {output.trainer} needs {trainer.least_shard_tokens:,} validation tokens, and there would be "
            f"{validation[0]:,}. Hold out more."
        )
    check_most_shards(output, training)


def check_most_shards(output: Output, training: int) -> None:
    if output.trainer and training > ((trainer := TRAINERS[output.trainer]).most_shards or training):
        raise ShardmillError(
            f"The trainer {output.trainer} takes at most {trainer.most_shards:,} shards. Raise output.shard_tokens."
        )
