"""Inputs that take far more memory than their size, each run under a cap."""

import shutil
import uuid
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bench.common import GPT2, Bench, table, timed

DOCUMENT_BYTES = 25_000_000
TINY_DOCUMENTS = 12_500_000  # of eight tokens, which fill a shard of 100M


def _parquet(bench: Bench, name: str, **columns: list[str]) -> Path:
    pq.write_table(pa.table(columns), file := bench.scratch / f"{name}.parquet")
    return file


def _with_nfc(bench: Bench) -> str:
    from tokenizers import Tokenizer, normalizers

    tokenizer = Tokenizer.from_pretrained(GPT2)
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.save(file := str(bench.scratch / "nfc.json"))
    return file


def _tiny_documents(bench: Bench) -> Path:
    (folder := bench.scratch / "tiny").mkdir()
    for number in range(25):
        ids = [str(uuid.uuid4()) for _ in range(TINY_DOCUMENTS // 25)]
        _parquet(bench, f"tiny/{number}", id=ids, text=["A short line of just seven tokens"] * len(ids))
    return folder


def _giant_row(bench: Bench) -> Path:
    with (file := bench.scratch / "row.jsonl").open("w") as lines:
        lines.writelines(['{"text": "', *["word " * 200_000] * 738, '"}\n'])
    return file


def measure(bench: Bench) -> str:
    bench.warm_up()
    prose = "\n".join(text for file in bench.files[::3] for text in pq.read_table(file)["text"][:700].to_pylist())
    text = "e\u0301 " + prose.encode()[:DOCUMENT_BYTES].decode(errors="ignore")
    assert len(text.encode()) >= DOCUMENT_BYTES, "The corpus is too small for this section."
    long = {"path": str(_parquet(bench, "long", text=[text]))}
    tiny = {"path": str(_tiny_documents(bench)), "id_column": "id"}
    cases = {
        "One 25 MB document, with T5": (1000, 0, "run", long, "google-t5/t5-small"),
        "The same, trained on with `lowercase`": (1000, 0, "train", long, {"train": {"lowercase": True}}),
        "The same, under NFC with a decomposed letter": (1000, 0, "run", long, _with_nfc(bench)),
        "A 100M-token shard of 8-token documents with UUIDs": (3000, 0, "run", tiny, GPT2),
        "Refusing a 738 MB JSONL row": (1000, 1, "run", {"path": str(_giant_row(bench))}, GPT2),
    }
    rows = []
    for name, (cap, status, command, source, tokenizer) in cases.items():
        shutil.rmtree(bench.scratch / "out", ignore_errors=True)
        config = bench.config(sources=[source], tokenizer=tokenizer, execution={"engine": "inline", "workers": 1})
        run = timed("-m", "shardmill", command, config, "output.shard_tokens=100M", cap=cap, status=status)
        rows.append((name, f"{run.peak:,.0f}", f"{cap:,}"))
    return table(["Input", "peak MB", "cap"], rows)
