"""Whole jobs beside a short script around gigatoken, in turns."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np

import shardmill
from bench.common import GPT2, ROUNDS, Bench, hashes, median, table, timed
from bench.vocabularies import SMOL_LM

BEGIN = {GPT2: "<|endoftext|>", SMOL_LM: "<|end_of_text|>"}
VARIANTS = {
    "default settings": [],
    "`shuffle: false`": ["output.shuffle=false"],
    "`engine: ray`": ["execution.engine=ray"],
}


def local_tokenizer(bench: Bench, name: str = GPT2) -> Path:
    """So that neither side waits for the Hub."""
    if not (folder := bench.scratch / Path(name).name).exists():
        timed("-m", "shardmill", "export", name, folder, "--format", "huggingface")
    return folder


def _repeated(bench: Bench, times: int) -> Path:
    for copy in range(times):
        shutil.copytree(bench.corpus, bench.scratch / f"in{times}/{copy}")
    return bench.scratch / f"in{times}"


def _same_ids(bench: Bench) -> bool:
    """As many, with the same sum."""
    ours = shardmill.open_shards(bench.scratch / "out", "all")
    stretches = (ours[at : at + 2**24] for at in range(0, len(ours), 2**24))
    files = (np.fromfile(file, np.uint32) for file in (bench.scratch / "peer").iterdir())
    totals = [
        np.sum([(len(ids), int(ids.sum(dtype=np.uint64))) for ids in side], axis=0) for side in (stretches, files)
    ]
    return np.array_equal(*totals)


def _race(bench: Bench, corpus: Path, name: str = GPT2) -> dict[str, float]:
    tokenizer = local_tokenizer(bench, name)
    begin = shardmill.Tokenizer.load(tokenizer).token_to_id(BEGIN[name])
    config, runs = bench.config(sources=[{"path": str(corpus)}], tokenizer=str(tokenizer)), {"the script": list[Any]()}
    separator = f"output.begin_token={begin}"
    bench.shardmill("run", config, separator, "output.total_tokens=1M")  # compiles, and caches the tables
    for turn in range(ROUNDS):
        for folder in ("out", "peer"):
            shutil.rmtree(bench.scratch / folder, ignore_errors=True)
        runs["the script"].append(
            timed("-m", "bench.peers", "script", corpus, tokenizer / "tokenizer.json", begin, bench.scratch / "peer")
        )
        if turn < ROUNDS - 1:
            shutil.rmtree(bench.scratch / "peer")
        written = {}
        for variant, overrides in VARIANTS.items():
            run, manifest = bench.shardmill("run", config, separator, *overrides)
            runs.setdefault(variant, []).append(run)
            written[variant] = hashes(manifest)
    if written["default settings"] != written["`engine: ray`"] or not _same_ids(bench):
        raise SystemExit("The engines, or the script, wrote different ids.")
    return {name: median(own).seconds for name, own in runs.items()}


def measure(bench: Bench) -> str:
    five = _repeated(bench, 5)
    races = [_race(bench, bench.corpus), _race(bench, five), _race(bench, five, SMOL_LM)]
    rows = [
        (name, *(f"{race[name]:.1f} s, {race['the script'] / race[name]:.2f}×" for race in races)) for name in races[0]
    ]
    return table(["Time, and our lead", "the corpus", "five times the corpus", "the same, with SmolLM3"], rows)
