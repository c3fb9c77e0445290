"""Random windows, beside a bare np.memmap loop over one file that holds the same tokens."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np

import shardmill
from bench.common import Bench, table

LENGTH = 2048
WINDOWS = 100_000
ROUNDS = 7


def measure(bench: Bench) -> str:
    bench.shardmill("run", bench.config(), "execution.engine=inline", "output.total_tokens=100M")
    stream = shardmill.open_shards(bench.scratch / "out", "all")
    stream[:].tofile(bench.scratch / "bare.bin")
    bare, windows = np.memmap(bench.scratch / "bare.bin", np.uint32, "r"), shardmill.Windows(stream, LENGTH, stride=1)
    readers: dict[str, Callable[[int], Any]] = {
        "`np.memmap`, sliced and made int64": lambda at: bare[at : at + LENGTH].astype(np.int64),
        "`open_shards`, likewise": lambda at: stream[at : at + LENGTH].astype(np.int64),
        "`Windows`": lambda at: windows[at],
    }
    starts = np.random.default_rng(0).integers(0, len(windows), WINDOWS).tolist()
    seconds: dict[str, list[float]] = {name: [] for name in readers}
    for _ in range(ROUNDS):
        for name, read in readers.items():
            began = time.perf_counter()
            for start in starts:
                read(start)
            seconds[name].append(time.perf_counter() - began)
    rates = {name: WINDOWS / float(np.median(times)) for name, times in seconds.items()}
    rows = [(name, f"{rate:,.0f}", f"{rate / next(iter(rates.values())):.0%}") for name, rate in rates.items()]
    return table([f"Random windows of {LENGTH:,} tokens", "windows a second", "of the bare loop"], rows)
