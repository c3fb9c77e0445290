"""How time and memory grow with the corpus, and how many cores one driver can feed."""

import functools
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bench.common import Bench, table, timed
from shardmill.engines import Load, make_engine, ray_engine
from shardmill.sources.units import UNIT_BYTES, Tally, Unit
from shardmill.sources.view import View
from shardmill.stages.part_maker import Done, EncodeTask
from shardmill.stages.parts import Choice, Part
from shardmill.storage import Entry, locate

SMALL_FILES = 20_000
EMPTY_UNITS = 500_000
CLUSTER_CORES = 2000
BUNDLE = ray_engine.bundle_size(EMPTY_UNITS, CLUSTER_CORES)


def _copies(bench: Bench, folder: Path, times: int) -> None:
    for copy in range(times):
        for number, file in enumerate(bench.files):
            (folder / f"{copy}-{number:04}.parquet").symlink_to(file)


def _small_files(bench: Bench, folder: Path, times: int) -> None:
    whole = pa.concat_tables(rows for _, rows in bench.tables())
    for number in range(SMALL_FILES * times // 10):
        start = number * 7919 % (len(whole) - 4)
        pq.write_table(whole.slice(start, 4), folder / f"{number:05}.parquet")


def _one_row_group(bench: Bench, folder: Path, times: int) -> None:
    tenth = pa.concat_tables(rows.take(list(range(0, len(rows), 5))) for _, rows in bench.tables())
    whole = pa.concat_tables([tenth] * times)
    pq.write_table(whole, folder / "huge.parquet", row_group_size=len(whole))


def growth(bench: Bench) -> str:
    bench.warm_up()
    rows, firsts = [], dict[str, float]()
    for name, make in (("the corpus", _copies), ("small files", _small_files), ("one row group", _one_row_group)):
        for times in (1, 10):
            (folder := bench.scratch / "in").mkdir()
            make(bench, folder, times)
            run, manifest = bench.shardmill(
                "run", bench.config(sources=[{"path": str(folder)}]), "output.shard_tokens=10M", "execution.engine=ray"
            )
            files, size = len(manifest["inputs"]["source1"]["files"]), manifest["sources"]["source1"]["bytes"]
            once = firsts.setdefault(name, run.seconds)
            rows.append(
                (
                    f"{name} × {times}",
                    f"{files:,}",
                    f"{size / 1e6:,.0f}",
                    f"{run.seconds:.0f}",
                    f"{run.seconds / once:.1f}×",
                    f"{run.peak:.0f}",
                    f"{run.worker_peak:.0f}",
                )
            )
            shutil.rmtree(folder)
    return table(["Input", "files", "MB of text", "seconds", "growth", "driver's peak MB", "worker's peak MB"], rows)


def _schedule() -> None:
    """Tasks and results are as large as real ones, and the work between them is none."""
    file = locate("/data/some-corpus/sample/000_00000.parquet")
    tasks = [
        EncodeTask(Unit(View(), "parquet", (Entry(file / str(at), 1, "1"),), at, 1, at, at + 1))
        for at in range(EMPTY_UNITS)
    ]
    numbers = dict.fromkeys(("documents", "tokens", "table_at", "ids_at", "id_bytes", "last_row"), 1)
    part = Part(file, "<u2", **numbers, noted={}, tally=Tally(), choice=Choice())
    ray_engine.bundle_size = lambda count, slots: BUNDLE  # this process ends with the measurement
    with make_engine("ray") as engine:
        engine.start()
        began, busy = time.monotonic(), time.process_time()
        count = sum(1 for _ in engine.map(functools.partial(_empty_part, part), tasks, len(tasks), Load(pooled=True)))
        print(json.dumps({"wall": count / (time.monotonic() - began), "driver": count / (time.process_time() - busy)}))


def _empty_part(part: Part, task: EncodeTask) -> Done:
    part, key = replace(part, location=task.unit.file.location, tally=Tally()), f"{task.unit.start:032}"
    return Done(part, (key, key[::-1]), [f"{key}-{key}-0.part"], part)


def scheduling(bench: Bench) -> str:
    bench.warm_up()
    rates = json.loads(timed("-c", "import bench.scale; bench.scale._schedule()").output)
    _, manifest = bench.shardmill("run", bench.config(), "execution.engine=inline")
    unit_seconds = manifest["seconds"]["encode"] * 2 * UNIT_BYTES / manifest["sources"]["source1"]["bytes"]
    rows = [
        (name, f"{rates[key]:,.0f}", f"{round(rates[key] * unit_seconds, -2):,.0f}")
        for name, key in (
            ("by the clock, sharing two cores with the workers", "wall"),
            ("by the driver's own CPU time", "driver"),
        )
    ]
    title = f"{EMPTY_UNITS:,} empty units, {BUNDLE} to a bundle"
    return table([title, "units a second", f"cores fed, at {unit_seconds:.2f} s a real unit"], rows)
