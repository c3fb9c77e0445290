"""15T tokens through the real driver and the real loader, with the workers' results made up."""

import hashlib
import json
import os
import sys
import time
from collections import Counter, deque
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from bench.common import GPT2, Bench, table, timed
from shardmill.engines.inline import InlineEngine
from shardmill.job import run_job
from shardmill.mixture.slices import BAND_STARTS, cut_into_slices
from shardmill.output.files import File
from shardmill.output.folder import index_path
from shardmill.output.manifest import Amount, Shard
from shardmill.parts.accounts import Reads, read_row
from shardmill.parts.store import Part, Store
from shardmill.parts.tasks import Done, EncodeTask
from shardmill.sources import catalog
from shardmill.sources.catalog import CutFile
from shardmill.sources.units import Tally, Unit

FILES = int(os.environ.get("BENCH_FILES", 20_000))
UNITS, STRETCHES = 100, 5  # in a file, and in a unit
STRETCH_ROWS, DOCUMENT_TOKENS, HELD_OUT = 1600, 1000, 8
SHARD_TOKENS, FILE_TOKENS = 100_000_000, 750_000_000
SOURCES = {"web": (0.7, 0.7), "code": (0.25, 0.28), "maths": (0.05, 0.02)}  # a weight, and a share of the files
PACKED_SHARDS, WINDOWS = 2000, 1000


class _Workers:
    """Stands for a crew, and for `Engine.map`. `seconds` is its own time, which is none of the driver's."""

    capacity = 2000

    def __init__(self) -> None:
        self.seconds, self._tasks, self._slices = 0.0, deque[tuple[int, Any]](), dict[Any, Any]()

    def submit(self, number: int, task: Any) -> None:
        self._tasks.append((number, task))

    def outcome(self) -> tuple[int, Any]:
        began, (number, task) = time.process_time(), self._tasks.popleft()
        if isinstance(task, EncodeTask):
            result: Any = self._encoded(task)
        else:
            result = self._written(task) if hasattr(task, "plan") else [task.work(task.task)]
        self.seconds += time.process_time() - began
        return number, result

    def cut(self, target: int, whole: Unit) -> list[Unit]:
        count, groups = (UNITS, STRETCHES) if whole.stop is None else (STRETCHES, 1)
        rows, first = groups * STRETCH_ROWS, whole.first_row or 0
        bounds = ((whole.start + groups * at, first + rows * at) for at in range(count))
        return [
            Unit(
                whole.view,
                "parquet",
                whole.files,
                whole.file_number,
                groups * 6_400_000,
                start,
                start + groups,
                row,
                row + rows,
                rows,
            )
            for start, row in bounds
        ]

    def _encoded(self, task: EncodeTask) -> Done:
        held = [(unit.rows or 0) // STRETCH_ROWS * HELD_OUT for unit in task.units]
        tallies = [
            Tally(one.rows or 0, (one.rows or 0) - own, removed=Counter(held_out=own))
            for one, own in zip(task.units, held, strict=True)
        ]
        count = sum(held) if task.is_held_out else sum(one.documents for one in tallies)
        if (count, task.step) not in self._slices:
            bands = np.searchsorted((BAND_STARTS[1:] * count).astype(int), np.arange(count), "right")
            self._slices[count, task.step] = cut_into_slices(np.full(count, DOCUMENT_TOKENS), bands, task.step)
        slices = self._slices[count, task.step]
        part = Part(name := f"{hash(task.unit.place) % 2**64:032x}-0", f"{name}.encoded", {}, count, 0)
        rows = [
            read_row(task.source, *pair, task.is_held_out, task.bands) for pair in zip(task.units, tallies, strict=True)
        ]
        details = [
            json.dumps(
                [{"rows": one.rows, "documents": one.documents, "bytes": 4000 * one.rows, "removed": one.removed}, {}]
            )
            for one in tallies
        ]
        facts = [0] * len(rows), Counter[str](), 4000 * count, list[int](), True, 0
        return Done([part], slices.copy(), task.step, Tally.sum(tallies), Reads.of(rows, details), *facts)

    def _written(self, task: Any) -> list[Shard]:
        (plan,), slices = task.plan.shards, task.plan.slices
        ends = np.clip(np.cumsum(slices["tokens"], dtype=np.int64) - plan.skip, 0, plan.tokens)
        owners = np.array([one.source for one in task.origins.values()])[
            np.searchsorted(list(task.origins), slices["part"])
        ]
        documents = np.bincount(owners, np.diff(-(-ends // DOCUMENT_TOKENS), prepend=0)).astype(int).tolist()
        amounts = {
            name: Amount(count * DOCUMENT_TOKENS, count, 4000 * count)
            for name, count in zip(SOURCES, documents, strict=False)
            if count
        }
        files = [
            File(path, 400_001_024, hashlib.sha256(path.encode()).hexdigest())
            for path in (f"{task.stems[0]}.bin", index_path(plan.number))
        ]
        return [Shard(plan.split, plan.tokens, sum(documents), False, amounts, files, task.phase)]


def _simulate(folder: Path) -> None:
    pq.write_table(pa.table({"text": ["hello"]}), seed := folder / "seed.parquet")
    for name, (_, share) in SOURCES.items():
        (folder / name).mkdir()
        for number in range(int(FILES * share)):
            (folder / name / f"{number:05}.parquet").symlink_to(seed)
    workers = _Workers()
    patches: list[tuple[Any, str, Any]] = [
        (InlineEngine, "crew", lambda *_: nullcontext(workers)),
        (CutFile, "__call__", lambda self, whole: workers.cut(self.target, whole)),
        (Store, "lengths", lambda _, part: np.full(part.documents, DOCUMENT_TOKENS)),
        (Store, "discard", lambda *_: None),
        (catalog, "has_many_small", lambda _: False),
    ]
    for owner, name, value in patches:
        setattr(owner, name, value)
    sources = [
        {"name": name, "path": folder / name, "weight": weight, "max_epochs": 3 if name == "maths" else 1}
        for name, (weight, _) in SOURCES.items()
    ]
    output = {"path": folder / "out", "shard_tokens": SHARD_TOKENS, "total_tokens": FILES * FILE_TOKENS}
    config = {"sources": sources, "tokenizer": GPT2, "holdout": {}, "output": output, "execution": {"engine": "inline"}}
    began = time.process_time()
    manifest = run_job(shardmill.load_config(config)).manifest
    print(json.dumps({"shards": len(manifest.shards), "seconds": time.process_time() - began - workers.seconds}))


OPEN = """
import sys, time
began = time.monotonic()
import shardmill
shardmill.Windows(shardmill.open_shards(sys.argv[1]), 2048)
print(time.monotonic() - began, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def _packed_windows(bench: Bench) -> list[float]:
    """From one real shard of about 100,000 documents, linked many times."""
    (file := bench.scratch / "short.txt").write_text("".join(f"a b c d e {at}\n" for at in range(110_000)))
    output = {"path": str(out := bench.scratch / "out"), "shard_tokens": 819_200, "pack": 2048, "validation_shards": 0}
    _, manifest = bench.shardmill("run", bench.config(sources=[{"path": str(file)}], output=output))
    first = manifest["shards"][0]
    manifest["shards"] = [json.loads(json.dumps(first).replace("000000.", f"{at:06}.")) for at in range(PACKED_SHARDS)]
    for shard in manifest["shards"][1:]:
        for old, new in zip(first["files"], shard["files"], strict=True):
            (out / new["path"]).unlink(missing_ok=True)
            os.link(out / old["path"], out / new["path"])
    (out / "manifest.json").write_text(json.dumps(manifest))
    windows, rates = shardmill.Windows(shardmill.open_shards(out), 2048, labels=True), []
    for shards in (20, 20, PACKED_SHARDS - 1):
        began = time.process_time()
        deque(map(windows.__getitem__, np.random.default_rng(0).integers(0, 400 * shards, WINDOWS).tolist()), 0)
        rates.append(WINDOWS / (time.process_time() - began))
    return rates[1:]


def measure(bench: Bench) -> str:
    bench.warm_up()
    (folder := bench.scratch / "large").mkdir()
    run = timed("-m", "bench.driver", folder)
    found, (seconds, kilobytes) = json.loads(run.output), map(float, timed("-c", OPEN, folder / "out").output.split())
    few, many = _packed_windows(bench)
    rows = [
        (
            f"The driver, with a holdout and a total: {found['shards']:,} shards",
            f"{found['seconds'] / 60:.1f} CPU minutes, {run.peak / 1000:.1f} GB",
        ),
        ("A loader's process imports shardmill and opens them", f"{seconds:.1f} s, {kilobytes * 1024 / 1e6:.0f} MB"),
        (
            f"Packed windows with labels, a second: from 20 shards, and from {PACKED_SHARDS:,}",
            f"{few:,.0f}, {many:,.0f}",
        ),
    ]
    return table([f"{FILES * FILE_TOKENS / 1e12:g}T tokens", "measured"], rows)


if __name__ == "__main__":
    _simulate(Path(sys.argv[1]))
