"""A crawl to shards, beside datatrove; repeated lines and passages, beside dolma and a suffix array."""

import io
import json
import shutil
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from bench.common import ROUNDS, Bench, median, table, timed
from bench.script import local_tokenizer

MANUALS = ("python3.11-doc", "postgresql-doc-15", "python-django-doc", "git-doc", "linux-doc-6.1", "debian-handbook")
FILES = 8  # datatrove gets one of them
BLOCKED, MIN_BYTES = "git-doc.example", 500
RULES = ["gopher_repetition", "gopher_quality", {"c4": {"require_end_punctuation": False}}, "fineweb", "mask_pii"]


def _write_crawl(bench: Bench) -> list[int]:
    """Returns each file's bytes of HTML."""
    from warcio.statusandheaders import StatusAndHeaders
    from warcio.warcwriter import WARCWriter

    pages = [
        (name, file) for name in MANUALS for file in sorted(bench.unpacked(name).rglob("*.html")) if file.is_file()
    ]
    (bench.scratch / "crawl").mkdir()
    for number in range(FILES):
        with (bench.scratch / f"crawl/{number}.warc.gz").open("wb") as out:
            for name, file in pages[number::FILES]:
                writer, http = WARCWriter(out), StatusAndHeaders("200 OK", [("Content-Type", "text/html")], "HTTP/1.1")
                url, kind = f"https://{name}.example/{file.name}", {"WARC-Identified-Payload-Type": "text/html"}
                page = io.BytesIO(file.read_bytes())
                writer.write_record(
                    writer.create_warc_record(url, "response", page, http_headers=http, warc_headers_dict=kind)
                )
    return [sum(file.stat().st_size for _, file in pages[number::FILES]) for number in range(FILES)]


def _to_shards(bench: Bench, sizes: Sequence[int]) -> tuple[float, float]:
    """MB/s."""
    (blocked := bench.scratch / "blocked.txt").write_text(BLOCKED)
    tokenizer, filters = (
        local_tokenizer(bench),
        [{"url": {"block": str(blocked)}}, {"language": {"keep": "en"}}, *RULES],
    )
    source = {"path": str(bench.scratch / "crawl"), "filters": filters, "max_removed_share": 1}
    config = bench.config(sources=[source], dedup={}, tokenizer=str(tokenizer))
    ours = median(bench.shardmill("run", config, cores=1)[0] for _ in range(ROUNDS))
    arguments = bench.scratch / "crawl", BLOCKED, tokenizer / "tokenizer.json", bench.scratch / "peer"
    theirs = timed("-m", "bench.peers", "datatrove_crawl", *arguments, cores=1)
    return sum(sizes) / 1e6 / ours.seconds, sizes[0] / 1e6 / theirs.seconds


def _write_texts(bench: Bench) -> list[str]:
    bench.shardmill("curate", bench.config(sources=[{"name": "web", "path": str(bench.scratch / "crawl")}]))
    texts = pq.read_table(bench.scratch / "out/documents/web")["text"].to_pylist()
    (bench.scratch / "documents").mkdir()
    rows = (json.dumps({"id": str(at), "text": text}, ensure_ascii=False) + "\n" for at, text in enumerate(texts))
    (bench.scratch / "documents/0.jsonl").write_text("".join(rows))
    return texts


def _stage_seconds(bench: Bench, step: str) -> float:
    config = bench.config(
        sources=[{"path": str(bench.scratch / "documents"), step: True}], tokenizer=str(local_tokenizer(bench))
    )
    bench.shardmill("run", config)  # compiles
    return median((bench.shardmill("run", config, cores=1)[1]["seconds"][step] for _ in range(ROUNDS)), float)


def _dolma_seconds(bench: Bench, lines: int) -> float:
    shutil.rmtree(bench.scratch / "attributes", ignore_errors=True)
    return float(timed("-m", "bench.peers", "dolma", bench.scratch, lines, cores=1).output.split()[-1])


def _covered(starts: NDArray[Any], stops: NDArray[Any], size: int) -> NDArray[np.bool_]:
    return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1)) > 0


def _suffix_array(texts: Sequence[str], cuts: Any) -> tuple[float, float]:
    """Its seconds, and the share of its bytes that the cuts have."""
    from pydivsufsort import divsufsort, kasai

    text, ends = (
        np.frombuffer("".join(texts).encode(), np.uint8).copy(),
        np.cumsum([len(one.encode()) for one in texts]),
    )
    began = time.process_time()
    common = kasai(text, order := divsufsort(text))
    seconds = time.process_time() - began
    groups = np.cumsum(np.append(True, common[:-1] < MIN_BYTES))
    inside = order + MIN_BYTES <= ends[np.searchsorted(ends, order, "right")]
    order, groups, firsts = order[inside], groups[inside], np.full(groups[-1] + 1, len(text))
    np.minimum.at(firsts, groups, order)
    repeats = order[order > firsts[groups]]
    starts = np.append(0, ends)[cuts["row"].to_numpy()]
    ours = _covered(starts + cuts["start"].to_numpy(), starts + cuts["stop"].to_numpy(), len(text))
    theirs = _covered(repeats, repeats + MIN_BYTES, len(text))
    if (ours & ~theirs).any():
        raise SystemExit("A byte was cut that is not repeated.")
    return seconds, ours.sum() / theirs.sum()


def measure(bench: Bench) -> str:
    sizes = _write_crawl(bench)
    texts = _write_texts(bench)
    size, lines = sum(len(text.encode()) for text in texts) / 1e6, sum(text.count("\n") + 1 for text in texts)
    dolma = median((_dolma_seconds(bench, lines) for _ in range(ROUNDS)), float)
    races = {
        "HTML to shards, against datatrove": _to_shards(bench, sizes),
        "Repeated lines, against dolma": (size / _stage_seconds(bench, "dedup_lines"), size / dolma),
    }
    ours = _stage_seconds(bench, "dedup_substrings")
    theirs, share = _suffix_array(texts, pq.read_table(bench.scratch / "out/cuts"))
    races["Repeated passages, against a suffix array"] = size / ours, size / theirs
    rows = [(name, f"{ours:.3g}", f"{theirs:.3g}", f"{ours / theirs:.1f}×") for name, (ours, theirs) in races.items()]
    facts = f"{sum(sizes) / 1e6:.0f} MB of HTML give {size:.0f} MB of text. The cuts hold {share:.1%} of the repeats."
    return f"{table(['MB/s on one core', 'shardmill', 'the peer', 'our lead'], rows)}\n\n{facts}"


def growth(bench: Bench) -> str:
    rows, tokenizer = list[Any](), str(local_tokenizer(bench))
    for name, stride in (("a tenth of the corpus", 10), ("the corpus", 1)):
        (folder := Path(bench.scratch, str(stride))).mkdir()
        for number, (_, own) in enumerate(bench.tables()):
            pq.write_table(own.take(pa.array(range(0, len(own), stride))), folder / f"{number}.parquet", 1000)
        source = {"path": str(folder), "dedup_lines": True, "dedup_substrings": True}
        config = bench.config(sources=[source], tokenizer=tokenizer)
        run, manifest = [bench.shardmill("run", config, cores=1) for _ in range(1 if rows else 2)][-1]
        stages = (f"{manifest['seconds'][stage]:.1f}" for stage in ("dedup_lines", "dedup_substrings"))
        alone = bench.shardmill("curate", config, cores=1)[0]
        rows.append((name, *stages, f"{run.seconds:.1f}", f"{run.peak:.0f}", f"{alone.peak:.0f}"))
    return table(["Input", "lines, s", "passages, s", "whole job, s", "peak MB", "that of `curate`"], rows)
