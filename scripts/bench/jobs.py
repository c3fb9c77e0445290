"""Whole jobs on two cores: beside datatrove, by other routes, and against `plan`."""

import json
import shutil
import sys
import threading
import time
from pathlib import Path

import numpy as np

import shardmill
from bench.common import DOCS, ROUNDS, Bench, Timed, hashes, median, table, timed

sys.path.append(str(DOCS.parent / "tests"))
from support.servers import FaultyProxy, minio

LATENCY, BANDWIDTH = 0.02, 100e6  # of the simulated link to S3: seconds a request, and bytes a second a connection


def _watched(bench: Bench, config: Path, *overrides: str) -> tuple[Timed, list[float], dict]:
    """Also gives the seconds from a worker opening the first part until the layout, and the manifest, are written."""
    began: list[float] = []

    def watch() -> None:
        while not (bench.scratch / "out/_work/parts").exists():
            time.sleep(0.02)
        began.append(time.time())

    shutil.rmtree(bench.scratch / "out", ignore_errors=True)
    threading.Thread(target=watch, daemon=True).start()
    run, manifest = bench.shardmill("run", config, *overrides)
    ends = [(bench.scratch / "out" / name).stat().st_mtime for name in ("_layout", "manifest.json")]
    return run, [end - began[0] for end in ends], manifest


def _sum_of_ids(arrays: list) -> int:
    return sum(int(array.sum(dtype=np.uint64)) for array in arrays)


def against_datatrove(bench: Bench) -> str:
    bench.warm_up()
    plain = "output.shuffle=false"
    variants = {
        "Ray": [plain],
        "Ray, shuffled": [],
        "Ray, uint16 as datatrove writes": [plain, "output.dtype=uint16"],
        "inline": [plain, "execution.engine=inline"],
    }
    config = bench.config()
    rounds = [
        {name: _watched(bench, config, *overrides) for name, overrides in variants.items()} for _ in range(ROUNDS)
    ]
    runs = {name: median((turn[name] for turn in rounds), lambda one: one[0].seconds) for name in variants}
    if hashes(runs["Ray"][2]) != hashes(runs["inline"][2]):
        raise SystemExit("The engines wrote different shards.")

    out = bench.scratch / "out"
    peer = timed(
        "-m",
        "bench.peers",
        "datatrove",
        bench.corpus,
        out / "tokenizer/tokenizer.json",
        bench.scratch / "peer",
        RAYON_NUM_THREADS="1",
    )
    theirs = [np.memmap(file, np.uint16, "r") for file in (bench.scratch / "peer/tokens").glob("*.ds")]
    ours = shardmill.open_shards(out, "all")
    stretches = [ours[at : at + 2**24] for at in range(0, len(ours), 2**24)]
    same = (sum(map(len, theirs)), _sum_of_ids(theirs)) == (len(ours), _sum_of_ids(stretches))
    rows = [
        (
            f"shardmill, {name}",
            *(f"{seconds:.1f} s, {peer.seconds / seconds:.1f}×" for seconds in (run.seconds, to_manifest, to_parts)),
            f"{max(run.peak if name == 'inline' else 0, run.worker_peak):.0f}",
        )
        for name, (run, (to_parts, to_manifest), _) in runs.items()
    ]
    label = "datatrove" if same else "datatrove (**ids differ**)"
    rows.append((label, f"{peer.seconds:.0f} s", "", "", f"{peer.worker_peak:.0f}"))
    shard = ours.manifest["shard_tokens"] * 4 / 1e6
    shuffling = runs["Ray, shuffled"][0].seconds / runs["Ray"][0].seconds - 1
    header = ["Time, and our lead", "whole process", "once workers run", "the same, parts only", "worker's peak MB"]
    return (
        f"{table(header, rows)}\n\nShuffling changes the whole job's time by {shuffling:+.0%}. "
        f"A shard is {shard:.0f} MB."
    )


def routes(bench: Bench) -> str:
    bench.warm_up()
    (lines := bench.scratch / "jsonl").mkdir()
    for number, (_, whole) in enumerate(bench.tables()):
        with (lines / f"{number:04}.jsonl").open("w") as file:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in whole.to_pylist())
    inline = "execution.engine=inline"
    rounds = [
        [bench.shardmill("run", bench.config(sources=[{"path": str(path)}]), inline) for path in (bench.corpus, lines)]
        for _ in range(ROUNDS)
    ]
    parquet, jsonl = (median(runs, lambda one: one[0].seconds) for runs in zip(*rounds, strict=True))
    runs = {"local parquet": parquet, "local JSONL": jsonl}

    with minio(bench.scratch / "minio") as server, FaultyProxy(server.port) as link:
        for file in bench.files:
            server.client.upload_file(str(file), server.bucket, f"in/{file.parent.name}/{file.name}")
        config = bench.config(sources=[{"path": f"s3://{server.bucket}/in"}])
        runs["S3 in and out"] = bench.shardmill(
            "run", config, inline, f"output.path=s3://{server.bucket}/a", **server.environment
        )
        link.latency, link.bandwidth = LATENCY, BANDWIDTH
        far = server.environment | {"AWS_ENDPOINT_URL": link.url}
        runs["S3 over the slow link"] = bench.shardmill(
            "run", config, inline, f"output.path=s3://{server.bucket}/b", **far
        )
    if any(hashes(manifest) != hashes(parquet[1]) for _, manifest in runs.values()):
        raise SystemExit("The routes wrote different shards.")

    def working(manifest: dict) -> float:
        return manifest["seconds"]["encode"]

    rows = [
        (
            name,
            f"{run.seconds:.1f}",
            f"{parquet[0].seconds / run.seconds:.0%}",
            f"{working(manifest):.1f}",
            f"{working(parquet[1]) / working(manifest):.0%}",
        )
        for name, (run, manifest) in runs.items()
    ]
    added = runs["S3 over the slow link"][0].seconds - runs["S3 in and out"][0].seconds
    return table(["Route", "whole process, s", "of parquet's speed", "encode stage, s", "of parquet's speed"], rows) + (
        f"\n\nThe slow link held requests up for {link.delayed:.0f} s in all, or {link.delayed / 2:.0f} s for each "
        "core, "
        f"and added {added:.0f} s to the job. The rest overlapped other work."
    )


def plan(bench: Bench) -> str:
    bench.warm_up()
    sources = [{"name": folder.name, "path": str(folder)} for folder in sorted({file.parent for file in bench.files})]
    rows = []
    for name, settings in (("GPT-2", {}), ("32,768 ids, not yet trained", {"tokenizer": {"train": {}}})):
        config = bench.config(sources=sources, execution={"engine": "inline"}, **settings)
        (run, guess), (_, truth) = bench.shardmill("plan", config), bench.shardmill("run", config)
        errors = [guess["sources"][source]["tokens"] / one["tokens"] - 1 for source, one in truth["sources"].items()]
        stated = max(one["uncertainty"] for one in guess["sources"].values())
        rows.append(
            (
                name,
                f"{run.seconds:.1f}",
                f"{guess['tokens'] / truth['tokens'] - 1:+.1%}",
                f"{max(errors, key=abs):+.1%}",
                f"±{stated:.1%}",
            )
        )
    return table(["Tokenizer", "seconds", "error in total", "worst source", "widest uncertainty shown"], rows)
