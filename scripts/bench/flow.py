"""How a job uses its input, its disk and its memory on the way."""

import os
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from bench.common import Bench, Timed, table, timed
from bench.script import local_tokenizer

FILTER = """
import __main__
def keep(row):
    return next(__main__.calls) >= 0
"""
READING = """
import itertools, sys, psutil, shardmill
calls = itertools.count()
shardmill.run(sys.argv[1], "output.path=" + sys.argv[2], "sources.0.max_documents=1000", "phases=null")
calls, before = itertools.count(), psutil.Process().io_counters().read_chars
rows = shardmill.run(sys.argv[1])["sources"]["source1"]["rows"]
print(psutil.Process().io_counters().read_chars - before, rows, next(calls))
"""


def _linked(bench: Bench, times: int, sources: int = 1) -> list[dict[str, str]]:
    folder = bench.scratch / f"in-{times}-{sources}"
    for number, file in enumerate(bench.files * times):
        (own := folder / str(number % sources)).mkdir(parents=True, exist_ok=True)
        (own / f"{number:04}.parquet").symlink_to(file)
    return [{"path": str(folder / str(number))} for number in range(sources)]


def _size(folder: Path) -> int:
    size = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                size += os.path.getsize(os.path.join(root, name))
    return size


def _watched(bench: Bench, sources: Any, *overrides: str) -> tuple[Timed, float, float]:
    """Also gives the share of the run before the first train shard, and the work folder's peak over the output."""
    out, is_over, firsts, sizes = bench.scratch / "out", threading.Event(), list[float](), [0]

    def watch() -> None:
        while not is_over.wait(0.1):
            firsts.extend(time.monotonic() for _ in out.glob("*_train_*.bin") if not firsts)
            sizes.append(_size(out / "_work"))

    shutil.rmtree(out, ignore_errors=True)
    threading.Thread(target=watch, daemon=True).start()
    run, _ = bench.shardmill("run", bench.config(sources=sources, tokenizer=str(local_tokenizer(bench))), *overrides)
    is_over.set()
    return run, 1 - (time.monotonic() - firsts[0]) / run.seconds, max(sizes) / _size(out)


def _reading(bench: Bench) -> tuple[float, float]:
    """With a holdout and two phases."""
    (function := bench.scratch / "counting.py").write_text(FILTER)
    source = {"path": str(bench.corpus), "filters": [{"python": {"function": f"{function}:keep", "columns": []}}]}
    phases = [{"name": "main", "tokens": "200M"}, {"name": "rest"}]
    config = bench.config(sources=[source], holdout={}, phases=phases, execution={"engine": "inline"})
    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    size, rows, calls = map(int, timed("-c", READING, config, bench.scratch / "warm").output.split())
    return size / sum(file.stat().st_size for file in bench.files), calls / rows


def measure(bench: Bench) -> str:
    bench.warm_up()
    five = _linked(bench, 5)
    cases: dict[str, tuple[Any, ...]] = {
        "five times the corpus": (five,),
        "the same, on Ray": (five, "execution.engine=ray"),
        "the corpus, as 3 sources": (_linked(bench, 1, 3),),
        "the corpus, as 30 sources": (_linked(bench, 1, 30),),
        "ten times the corpus, as 3 sources": (_linked(bench, 10, 3),),
        "ten times the corpus, as 30 sources": (_linked(bench, 10, 30),),
    }
    rows = []
    for name, arguments in cases.items():
        run, first, stored = _watched(bench, *arguments)
        rows.append((name, f"{first:.0%}", f"{stored:.0%}", f"{max(run.peak, run.worker_peak) / 1000:.1f}"))
    read, calls = _reading(bench)
    header = ["Input", "the first train shard comes after", "stored beside the output, at the peak", "peak GB"]
    return (
        f"{table(header, rows)}\n\nWith a holdout and two phases, a job reads {read:.2f} times its input's size, and "
        f"calls a filter {calls:.2f} times for each row."
    )
