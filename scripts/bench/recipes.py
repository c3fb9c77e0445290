"""What each key of a recipe costs, and how fast an output is searched."""

import time
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from bench.common import ROUNDS, Bench, median, table, timed
from bench.script import local_tokenizer

SPECIALS = ["<repo_name>", "<file_sep>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
REPEAT = "CASE WHEN {0} > 0.9 THEN 4 WHEN {0} > 0.3 THEN 1 ELSE 0 END"  # one copy on average
KEYS: dict[str, dict[str, Any]] = {
    "none": {},
    "`repeat`": {"repeat": REPEAT.format("score")},
    "`repeat` and `rank_by`": {"repeat": REPEAT.format("percentile"), "rank_by": "score"},
    "`group_by`, 1,000 groups": {"group_by": "topic"},
    "the same with `temperature`": {"group_by": "topic", "temperature": 1},
    "`fim`": {"fim": {}},
    "`join`": {"join": {"by": "repo", "header": "<repo_name>{repo}", "each": "<file_sep>{text}"}},
}
DECODED_DOCUMENTS, DOCUMENT_TOKENS = 2000, 2048


def measure(bench: Bench) -> str:
    draw, folder = np.random.default_rng(0), bench.scratch / "in"
    folder.mkdir()
    for number, (_, own) in enumerate(bench.tables()):
        columns = {"topic": draw.integers(1000, size=len(own)), "repo": draw.integers(10_000, size=len(own))}
        tagged = pa.table({"text": own["text"], "score": draw.random(len(own)), **columns})
        pq.write_table(tagged, folder / f"{number}.parquet", 1000)
    tokenizer, speeds = {"load": str(local_tokenizer(bench)), "add_special_tokens": SPECIALS}, dict[str, list[float]]()
    for name in ["none", *list(KEYS) * ROUNDS]:
        sources = [{"path": str(folder), **KEYS[name]}]
        run, manifest = bench.shardmill("run", bench.config(sources=sources, tokenizer=tokenizer, holdout={}))
        speeds.setdefault(name, []).append(manifest["tokens"] / run.seconds / 1e6)
    speeds["none"].pop(0)  # it cached the tables
    middle = {name: median(own, float) for name, own in speeds.items()}
    rows = [(name, f"{speed:.0f}", f"{speed / middle['none']:.0%}") for name, speed in middle.items()]
    return table(["Keys", "million tokens a second", "of the plain job's speed"], rows)


def search(bench: Bench) -> str:
    import tokenizers

    _, manifest = bench.shardmill("run", bench.config(tokenizer=str(folder := local_tokenizer(bench))))
    stream, library = (
        shardmill.open_shards(bench.scratch / "out"),
        tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json"),
    )
    starts = np.linspace(0, len(stream) - DOCUMENT_TOKENS, DECODED_DOCUMENTS).astype(int)
    documents, began = [stream[at : at + DOCUMENT_TOKENS].tolist() for at in starts], time.process_time()
    for ids in documents:
        library.decode(ids)
    decoding = DECODED_DOCUMENTS * DOCUMENT_TOKENS / (time.process_time() - began) / 1e6
    rows = [("`tokenizers`, only decoding", f"{decoding:.1f}", "")]
    for name, query in {"a phrase": ["public domain"], "a regular expression": ["--regex", r"\d{3}-\d{4}"]}.items():
        run = median(timed("-m", "shardmill", "search", bench.scratch / "out", *query, cores=1) for _ in range(ROUNDS))
        speed = manifest["tokens"] / run.seconds / 1e6
        rows.append((f"`search`, for {name}", f"{speed:.0f}", f"{speed / decoding:.0f}×"))
    return table(["On one core", "million tokens a second", "our lead"], rows)
