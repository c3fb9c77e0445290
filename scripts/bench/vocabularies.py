"""Large tokenizers of each kind that open models use. Those that cannot be downloaded are stood in for."""

import json
import shutil
from collections.abc import Callable
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from bench.common import Bench, timed
from shardmill.tokenizer.documents import byte_level, chain, split
from shardmill.tokenizer.pattern.syntax import PATTERNS

SMOL_LM = "HuggingFaceTB/SmolLM3-3B"
END = "<|endoftext|>"
ACROSS_SPACES = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)"  # where SuperBPE still splits


def _trained(bench: Bench, **settings: Any) -> Path:
    bench.shardmill("train", bench.config(tokenizer={"train": settings}))
    folder = bench.scratch / "trained"
    shutil.rmtree(folder, ignore_errors=True)
    return shutil.copytree(bench.scratch / "out/tokenizer", folder)


def _from_ranks(bench: Bench, package: str, file: str, pattern: str) -> Path:
    """The rank file in a package of the model's makers, as a tokenizer.json."""
    ranks = shutil.copy(str(distribution(package).locate_file(file)), bench.scratch / f"{package}.tiktoken")
    notes = {"pattern": pattern, "special_tokens": {END: len(Path(ranks).read_bytes().splitlines())}}
    Path(f"{ranks}.json").write_text(json.dumps(notes))
    timed("-m", "shardmill", "export", ranks, bench.scratch / package, "--format", "huggingface")
    return Path(shutil.copy(bench.scratch / package / "tokenizer.json", bench.scratch / f"{package}.json"))


def _like_gemma(bench: Bench) -> Path:
    """BPE over characters with byte fallback, which marks spaces and splits nothing."""
    built = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    built.normalizer = normalizers.Replace(" ", "▁")
    words = Regex(r"▁?[\p{L}\p{M}]+|\p{N}|▁+(?![^▁])|\n+|▁?[^▁\p{L}\p{M}\p{N}\n]+")
    built.pre_tokenizer = pre_tokenizers.Split(words, "isolated")
    first = ["<unk>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    sample = (text for _, rows in bench.tables() for text in rows["text"].to_pylist()[::8])
    built.train_from_iterator(
        sample, trainers.BpeTrainer(vocab_size=262_144, special_tokens=first, show_progress=False)
    )
    built.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    document = json.loads(built.to_str())
    document["added_tokens"] = document["added_tokens"][:2]
    (file := bench.scratch / "gemma.json").write_text(json.dumps(document))
    return file


def _like_super_bpe(bench: Bench) -> Path:
    """Words first, and then merges across spaces."""
    document = json.loads((_trained(bench, vocab_size=100_000, sample_bytes="256MB") / "tokenizer.json").read_text())
    document["pre_tokenizer"] = chain(split(ACROSS_SPACES), byte_level(use_regex=False))
    (file := bench.scratch / "words.json").write_text(json.dumps(document))
    return _trained(bench, extend=str(file), vocab_size=128_000, sample_bytes="40MB")


LARGE: dict[str, Callable[[Bench], Any]] = {
    "SmolLM3 (Llama 3), 128k": lambda _: SMOL_LM,
    "Qwen, 152k": lambda bench: _from_ranks(
        bench, "dashscope", "dashscope/resources/qwen.tiktoken", PATTERNS["cl100k"].replace("{1,3}", "")
    ),
    "Llama 4 (o200k's pattern), 200k": lambda bench: _from_ranks(
        bench, "llama_models", "llama_models/llama4/tokenizer.model", PATTERNS["o200k"]
    ),
    "Like Gemma, 262k": _like_gemma,
    "Trained by shardmill, 128k": lambda bench: _trained(bench, vocab_size=128_000, sample_bytes="256MB"),
    "Like SuperBPE, 128k": _like_super_bpe,
}
