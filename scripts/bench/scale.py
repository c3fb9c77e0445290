"""How time and memory grow with the corpus."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bench.common import Bench, table

SMALL_FILES = 20_000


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
