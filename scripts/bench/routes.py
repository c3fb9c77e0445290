"""The same job from other formats, from many small files, through S3, and on a machine's first run."""

import json
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bench.common import DOCS, ROUNDS, Bench, Timed, median, table, timed
from bench.script import local_tokenizer

sys.path.append(str(DOCS.parent / "tests"))
from support.servers import FaultyProxy, minio

LATENCY, BANDWIDTH = 0.02, 100e6  # of the simulated link to S3: seconds a request, and bytes a second a connection
SMALL_FILES = 10_000


def _job(bench: Bench, path: Any, *overrides: str, **environment: str) -> tuple[Timed, Any]:
    config = bench.config(sources=[{"path": str(path)}], tokenizer=str(local_tokenizer(bench)))
    return bench.shardmill("run", config, *overrides, **environment)


def _in_turns(jobs: dict[str, Callable[[], tuple[Timed, Any]]]) -> dict[str, Timed]:
    rounds = [{name: job() for name, job in jobs.items()} for _ in range(ROUNDS)]
    if len({(manifest["tokens"], manifest["documents"]) for _, manifest in rounds[0].values() if manifest}) > 1:
        raise SystemExit("The routes wrote different documents.")
    return {name: median(turn[name][0] for turn in rounds) for name in jobs}


def _write(file: Path, rows: Any) -> None:
    """In the format that its name says. Lines are added to what is there."""
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".parquet":
        pq.write_table(rows, file)
        return
    data = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows.to_pylist()).encode()
    codec = {".gz": pa.Codec("gzip", 6), ".zst": pa.Codec("zstd", 3)}.get(file.suffix)
    with file.open("ab") as lines:
        lines.write(codec.compress(data) if codec else data)


def formats(bench: Bench) -> str:
    bench.warm_up()
    paths = {"parquet": bench.corpus} | {f"`.{end}`": bench.scratch / end for end in ("jsonl", "jsonl.gz", "jsonl.zst")}
    for number, (_, rows) in enumerate(bench.tables()):
        for folder in list(paths.values())[1:]:
            _write(folder / f"{number:04}.{folder.name}", rows)
    for end in ("jsonl.gz", "jsonl.zst"):
        paths[f"one large `.{end}`"] = large = bench.scratch / f"all.{end}"
        large.write_bytes(b"".join(file.read_bytes() for file in sorted((bench.scratch / end).iterdir())))
    runs = _in_turns({name: partial(_job, bench, path) for name, path in paths.items()})
    rows = [
        (name, f"{run.seconds:.1f}", f"{runs['parquet'].seconds / run.seconds:.0%}", f"{run.cpu / run.seconds:.1f}")
        for name, run in runs.items()
    ]
    return table(["The corpus as", "seconds", "of parquet's speed", "cores busy"], rows)


def small_files(bench: Bench) -> str:
    bench.warm_up()
    corpus, rows = pa.concat_tables(rows for _, rows in bench.tables()), []
    documents = corpus.take(list(range(0, len(corpus), len(corpus) // SMALL_FILES))[:SMALL_FILES])
    for end in ("jsonl", "parquet"):
        _write(one := bench.scratch / f"one.{end}", documents)
        for number in range(SMALL_FILES):
            _write(bench.scratch / end / f"{number:05}.{end}", documents.slice(number, 1))
        paths = {"one": one, "many": bench.scratch / end}
        one_file, many = _in_turns({name: partial(_job, bench, path) for name, path in paths.items()}).values()
        figures = (f"{run.seconds:.1f} s, {run.cpu:.1f} CPU s" for run in (one_file, many))
        rows.append((end, *figures, f"{many.seconds / one_file.seconds:.1f}×"))
    return table([f"{SMALL_FILES:,} documents", "in one file", "in a file each", "time"], rows)


def s3(bench: Bench) -> str:
    bench.warm_up()
    _job(bench, bench.corpus)
    shutil.move(bench.scratch / "out", written := bench.scratch / "written")
    with minio(bench.scratch / "minio") as server, FaultyProxy(server.port) as link:
        for file in bench.files:
            server.client.upload_file(str(file), server.bucket, f"in/{file.parent.name}/{file.name}")
        link.latency, link.bandwidth, bucket = LATENCY, BANDWIDTH, f"s3://{server.bucket}"

        def emptied(prefix: str) -> None:
            for item in server.client.list_objects_v2(Bucket=server.bucket, Prefix=prefix).get("Contents", []):
                server.client.delete_object(Bucket=server.bucket, Key=item["Key"])

        def ours(endpoint: str) -> tuple[Timed, Any]:
            environment = server.environment | {"AWS_ENDPOINT_URL": endpoint}
            emptied("out/")
            return _job(bench, f"{bucket}/in", f"output.path={bucket}/out", **environment)

        def boto3() -> tuple[Timed, None]:
            emptied("copy/")
            return timed("-m", "bench.peers", "transfers", server.bucket, "in/", written, **server.environment), None

        runs = _in_turns(
            {
                "boto3, only downloading the input and uploading the output": boto3,
                "shardmill": lambda: ours(server.url),
                "shardmill, over the slow link": lambda: ours(link.url),
            }
        )
    least = next(iter(runs.values())).seconds
    rows = [(name, f"{run.seconds:.1f}", f"{run.seconds / least:.2f}×") for name, run in runs.items()]
    return table(["S3 in and out", "seconds", "time"], rows)


def first_run(bench: Bench) -> str:
    bench.warm_up()
    rows = []
    for engine in ("inline", "ray"):
        arguments = (bench, bench.files[0].parent, "sources.0.max_documents=100", f"execution.engine={engine}")

        def cold(arguments: tuple[Any, ...] = arguments) -> tuple[Timed, Any]:
            shutil.rmtree(cache := bench.scratch / "cache", ignore_errors=True)
            return _job(*arguments, SHARDMILL_CACHE=str(cache))

        first, later = _in_turns({"first": cold, "later": partial(_job, *arguments)}).values()
        rows.append(
            (f"`{engine}`", f"{first.seconds:.1f}", f"{later.seconds:.1f}", f"{first.seconds - later.seconds:.1f}")
        )
    return table(["A tiny job, in seconds", "with an empty cache", "later", "compiling"], rows)
