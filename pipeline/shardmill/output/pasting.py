"""The lines that point a trainer at an output."""

import itertools
import json
import os
import posixpath
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from glob import escape
from typing import NamedTuple

import numpy as np

from shardmill.output.folder import TOKENIZER, OutputFolder
from shardmill.output.manifest import Manifest, Shard
from shardmill.output.trainers import TRAINERS

LOCAL_COPY = "shardmill-data"  # of what a trainer cannot read from S3
NANOTRON_STEP_TOKENS = 1 << 20
MODDED_LONGEST = 896  # the least that it cuts a training document to
MODDED_TRAINING = {16384: 64, 32768: 96, 49152: 128}  # a device's tokens in a step, and its own limits on documents
MODDED_VALIDATION = {262144: 896}


class Stage(NamedTuple):
    """A phase's train shards."""

    name: str
    numbers: range
    tokens: int


class Pasted(NamedTuple):
    out: OutputFolder
    manifest: Manifest
    folder: str  # where the trainer finds the shards
    tokenizer: str

    def pattern(self, split: str, suffix: str) -> str:
        return escape(f"{self.folder}/{self.manifest.config['name']}_{split}_") + f"*{suffix}"

    def shards(self, numbers: range | list[int]) -> list[Shard]:
        return [self.manifest.shards[number] for number in numbers]

    def stages(self, key: Callable[[Shard], object] = lambda shard: shard.phase) -> list[Stage]:
        shards, stages = self.manifest.shards, []
        for _, group in itertools.groupby(self.manifest.shards_of("train"), lambda number: key(shards[number])):
            own = list(group)
            tokens = sum(shards[number].tokens for number in own)
            stages.append(Stage(shards[own[0]].phase or "main", range(own[0], own[-1] + 1), tokens))
        return stages

    @property
    def has_phases(self) -> bool:
        return len(self.manifest.phases) > 1

    @property
    def has_validation(self) -> bool:
        return bool(self.manifest.shards_of("val"))

    @property
    def has_chat(self) -> bool:
        return any(one.get("messages") or one.get("prompt") for one in self.manifest.config["sources"])


def _llmc(train_flag: str, val_flag: str, out: Pasted) -> Iterator[str]:
    flags = {train_flag: "train"} | ({val_flag: "val"} if out.has_validation else {})
    yield " ".join(f"{flag} {shlex.quote(out.pattern(split, '.bin'))}" for flag, split in flags.items())
    yield f"# processes × B × T must stay below {min(shard.tokens for shard in out.manifest.shards):,}"


def _modded_limits(out: Pasted) -> dict[int, int]:
    """It has room for a fixed number of documents in a step, and crashes on more."""
    from shardmill.output.index import read_index

    limits = MODDED_TRAINING | MODDED_VALIDATION
    for number, shard in enumerate(out.manifest.shards):
        lengths = np.diff(read_index(out.out, number, ["offset"])["offset"].to_numpy(), append=shard.tokens)
        starts = np.cumsum(np.minimum(lengths, MODDED_LONGEST) if shard.split == "train" else lengths)
        for tokens in MODDED_TRAINING if shard.split == "train" else MODDED_VALIDATION:
            most = int((np.searchsorted(starts, starts + tokens, "right") - np.arange(len(starts))).max(initial=0))
            limits[tokens] = max(limits[tokens], (most + 2) // 32 * 32 + 32)
    return limits


def _modded_nanogpt(out: Pasted) -> Iterator[str]:
    yield from (f"{split}_files: str = {out.pattern(split, '.bin')!r}" for split in ("train", "val"))
    yield f"TRAIN_MAX_NUM_DOCS = {_modded_limits(out)}"


def _nanogpt(out: Pasted) -> Iterator[str]:
    yield f"dataset = {out.folder!r}"
    if (size := out.manifest.tokenizer.vocab_size) != 50257:
        yield f"# It assumes 50,304 ids: set meta_vocab_size = {size} in train.py"


def _megatron(out: Pasted) -> Iterator[str]:
    def blend(numbers: range | list[int]) -> str:
        """Only with weights does it go on past one epoch, and take a shard that is shorter than a sequence."""
        shards = [one for one in out.shards(numbers) if one.tokens > 1]
        pairs = [(str(one.tokens), f"{out.folder}/{one.tokens_file.path.removesuffix('.bin')}") for one in shards]
        return shlex.join(itertools.chain(*pairs))

    yield f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {shlex.quote(out.tokenizer)}"
    if out.folder.startswith("s3://"):
        yield "--object-storage-cache-path megatron-cache --no-mmap-bin-files"
    stages = out.stages()
    if out.has_phases:
        ends = list(itertools.accumulate(stage.tokens for stage in stages))
        yield "# Megatron saves and exits at each phase's end. Start it again with the next --train-data-path."
        yield f"--train-samples $(({ends[-1]} / SEQ_LENGTH))"
        steps = ",".join(f"$(({end} / SEQ_LENGTH / GLOBAL_BATCH_SIZE))" for end in ends[:-1])
        yield f"--phase-transition-iterations {steps}"
    for stage in stages:
        if out.has_phases:
            yield f"# Phase {stage.name!r}:"
        yield f"--train-data-path {blend(stage.numbers)}"
    if out.has_validation:
        yield f"--valid-data-path {blend(out.manifest.shards_of('val'))}"


def _nanotron(out: Pasted) -> Iterator[str]:
    """It reads the tokenizer's name and the token size by itself only from a local folder."""
    manifest, stages = out.manifest, out.stages(lambda shard: posixpath.dirname(shard.tokens_file.path))
    step_tokens = min(NANOTRON_STEP_TOKENS, 1 << min(stage.tokens for stage in stages).bit_length() - 1)
    dataset = {
        "tokenizer_name": out.tokenizer,
        "vocab_size": manifest.tokenizer.vocab_size,
        "token_size_in_bytes": np.dtype(manifest.dtype).itemsize,
        "return_positions": not out.has_chat,  # they start again at each eos, which may end a turn
    }
    yield f"tokenizer: {{tokenizer_name_or_path: {json.dumps(out.tokenizer)}}}"
    yield "data_stages:"
    before = 0
    for stage in stages:
        folder = f"{out.folder}/{posixpath.dirname(manifest.shards[stage.numbers[0]].tokens_file.path)}"
        how = f"  # 1 + {before} // the tokens in a step, here {step_tokens}" if before else ""
        yield f"  - name: {json.dumps(stage.name)}"
        yield f"    start_training_step: {1 + before // step_tokens}{how}"
        yield f"    data: {{seed: 42, dataset: {json.dumps({'dataset_folder': folder, **dataset})}}}"
        before += stage.tokens


def _olmo_core(out: Pasted) -> Iterator[str]:
    manifest, marks = out.manifest, out.manifest.tokenizer
    ids = f"eos_token_id={marks.end_token}, pad_token_id={marks.end_token}"
    ids += f", bos_token_id={marks.begin_token}" if marks.begin_token is not None else ""
    yield f"tokenizer = TokenizerConfig(vocab_size={marks.vocab_size}, {ids})"

    def dataset(stage: Stage) -> str:
        def paths(suffix: str) -> str:
            stem = f"{out.folder}/{manifest.config['name']}_train_"
            return f"[{stem!r} + f'{{number:06}}{suffix}' for number in {stage.numbers}]"

        masks = f", label_mask_paths={paths('.mask')}, generate_doc_lengths=True" if manifest.trained_tokens else ""
        return (
            f"NumpyFSLDatasetConfig(paths={paths('.npy')}, tokenizer=tokenizer, "
            f"dtype=NumpyDatasetDType.{manifest.dtype}, sequence_length={manifest.pack or 2048}{masks})"
        )

    if not out.has_phases:
        yield f"dataset = {dataset(out.stages()[0])}"
        return
    yield "# A run for each phase, of Duration.epochs(1), which starts from the checkpoint of the one before:"
    yield "phases = {"
    yield from (f"    {stage.name!r}: {dataset(stage)}," for stage in out.stages())
    yield "}"


def _transformers(out: Pasted) -> Iterator[str]:
    splits = {"train": "train"} | ({"validation": "val"} if out.has_validation else {})
    files = {name: out.pattern(split, ".parquet") for name, split in splits.items()}
    in_order = {"train_sampling_strategy": "sequential", "num_train_epochs": 1} if out.has_phases else {}
    yield f"dataset = datasets.load_dataset('parquet', data_files={files!r})"
    yield f"tokenizer = transformers.AutoTokenizer.from_pretrained({out.tokenizer!r})"
    yield f"arguments = { ({'use_cache': False} | in_order)!r}  # for TrainingArguments(**arguments)"
    yield "sft_arguments = arguments | {'max_length': None, 'padding_free': True}  # for TRL's SFTConfig"
    yield f"# The model needs {out.manifest.tokenizer.vocab_size:,} embeddings."


def _axolotl(out: Pasted) -> Iterator[str]:
    def dataset(split: str) -> str:
        files = {"path": out.folder, "data_files": [out.pattern(split, ".parquet")], "ds_type": "parquet"}
        return json.dumps([files | {"type": None, "split": "train"}])

    yield f"tokenizer_config: {json.dumps(out.tokenizer)}"
    yield f"datasets: {dataset('train')}"
    if out.has_validation:
        yield f"test_datasets: {dataset('val')}"
    yield f"sequence_len: {out.manifest.pack}"
    yield "sample_packing: true"
    if out.has_phases:
        yield from ("curriculum_sampling: true", "sample_packing_sequentially: true", "shuffle_merged_datasets: false")
        yield "num_epochs: 1"


def _llama_factory(out: Pasted) -> Iterator[str]:
    yield from ("stage: sft", f"tokenized_path: {json.dumps(out.folder)}", "template: empty", "neat_packing: true")
    yield f"cutoff_len: {out.manifest.pack}"
    yield "dataset: shardmill  # it wants a name, and reads tokenized_path"
    if out.has_validation:
        yield "eval_dataset: shardmill"
    if added := out.manifest.config["tokenizer"].get("add_special_tokens"):
        yield from (f"add_special_tokens: {json.dumps(','.join(added))}", "resize_vocab: true")
    if out.has_phases:
        yield from ("disable_shuffling: true", "num_train_epochs: 1")
    yield f"# The model's tokenizer must be {json.dumps(out.tokenizer)}."
    yield "# With flash_attn: fa2, per_device_train_batch_size must be 1."


LINES: dict[str, Callable[[Pasted], Iterator[str]]] = {
    "llm.c": partial(_llmc, "-i", "-j"),
    "llm.c-llama3": partial(_llmc, "--input_bin", "--input_val_bin"),
    "modded-nanogpt": _modded_nanogpt,
    "nanogpt": _nanogpt,
    "megatron": _megatron,
    "nanotron": _nanotron,
    "olmo-core": _olmo_core,
    "transformers": _transformers,
    "axolotl": _axolotl,
    "llama-factory": _llama_factory,
}


def lines_to_paste(out: OutputFolder, manifest: Manifest) -> list[str]:
    """Nothing if the job names no trainer."""
    if not (name := manifest.config["output"].get("trainer")):
        return []
    lines, folder, tokenizer = [f"# For {name}:"], str(out), manifest.tokenizer.name or str(out / TOKENIZER)
    if out.location.remote:
        copy = os.path.abspath(LOCAL_COPY)
        if not TRAINERS[name].reads_s3:
            lines.append(f"# First: aws s3 sync {shlex.join([folder, copy])}")
            folder, tokenizer = copy, f"{copy}/{TOKENIZER}"
        elif tokenizer.startswith("s3://"):
            lines.append(f"# First: aws s3 sync {shlex.join([tokenizer, f'{copy}/{TOKENIZER}'])}")
            tokenizer = f"{copy}/{TOKENIZER}"
    return [*lines, *LINES[name](Pasted(out, manifest, folder, tokenizer))]
