"""Whole jobs on two cores: beside datatrove, and against `plan`."""

from typing import Any

import numpy as np

import shardmill
from bench.common import ROUNDS, Bench, hashes, median, table, timed


def _sum_of_ids(arrays: list) -> int:
    return sum(int(array.sum(dtype=np.uint64)) for array in arrays)


def against_datatrove(bench: Bench) -> str:
    bench.warm_up()
    plain, ray = "output.shuffle=false", "execution.engine=ray"
    variants = {
        "Ray": [plain, ray],
        "Ray, shuffled": [ray],
        "Ray, uint16 as datatrove writes": [plain, ray, "output.dtype=uint16"],
        "inline": [plain, "execution.engine=inline"],
    }
    config = bench.config()
    rounds = [
        {name: bench.shardmill("run", config, *overrides) for name, overrides in variants.items()}
        for _ in range(ROUNDS)
    ]
    runs = {name: median((turn[name] for turn in rounds), lambda one: one[0].seconds) for name in variants}
    if hashes(runs["Ray"][1]) != hashes(runs["inline"][1]):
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
            *(
                f"{seconds:.1f} s, {peer.seconds / seconds:.1f}×"
                for seconds in (run.seconds, manifest["seconds"]["encode"])
            ),
            f"{max(run.peak if name == 'inline' else 0, run.worker_peak):.0f}",
        )
        for name, (run, manifest) in runs.items()
    ]
    label = "datatrove" if same else "datatrove (**ids differ**)"
    rows.append((label, f"{peer.seconds:.0f} s", "", f"{peer.worker_peak:.0f}"))
    shard = ours.manifest["shard_tokens"] * 4 / 1e6
    shuffling = runs["Ray, shuffled"][0].seconds / runs["Ray"][0].seconds - 1
    header = ["Time, and our lead", "whole process", "from the first task to the last", "worker's peak MB"]
    return (
        f"{table(header, rows)}\n\nShuffling changes the whole job's time by {shuffling:+.0%}. "
        f"A shard is {shard:.0f} MB."
    )


def plan(bench: Bench) -> str:
    bench.warm_up()
    sources = [{"name": folder.name, "path": str(folder)} for folder in sorted({file.parent for file in bench.files})]
    rows = []
    cases: dict[str, Any] = {"GPT-2": {}, "32,768 ids, not yet trained": {"tokenizer": {"train": {}}}}
    for name, settings in cases.items():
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
