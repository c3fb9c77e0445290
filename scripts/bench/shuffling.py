"""How near the shuffle comes to a full one, over many pools."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from bench.common import Bench, table, timed

BATCH = 64  # documents
NEAR = 8
SHARD_TOKENS, SLICES = 2_000_000, 256
COMPRESSED_FILES = 5200
# With units this much smaller, the corpus has as many pools as a far larger one would.
SCALED_DOWN = """
import sys, shardmill, shardmill.sources.units as units, shardmill.sources.formats.small_files as small
units.UNIT_BYTES, small.SMALL_BYTES = int(sys.argv[2]), 0
shardmill.run(sys.argv[1], "execution.engine=inline")
"""


def _quality(ranks: NDArray[np.int64], files: NDArray[np.int64], lengths: NDArray[np.int64]) -> list[str]:
    """`ranks` are the documents' places in the input, in the order of the output."""
    places = np.argsort(ranks)
    shards = (np.cumsum(lengths) - lengths) // SHARD_TOKENS
    batches = places // BATCH
    with_neighbour = np.zeros(len(ranks), bool)
    for step in range(1, NEAR + 1):
        with_neighbour[step:] |= batches[step:] == batches[:-step]
    shares = np.zeros((shards.max() + 1, files.max() + 1))
    np.add.at(shares, (shards, files), lengths)
    drift = np.abs(shares[:-1] / shares[:-1].sum(axis=1, keepdims=True) - shares.sum(axis=0) / shares.sum())
    return [
        f"{np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]:+.3f}",
        f"{with_neighbour.mean():.1%}",
        f"{np.mean(shards[places][1:] == shards[places][:-1]):.0%}",
        f"{drift.sum(axis=1).mean() / 2:.1%}",
    ]


def _by_slices(in_order: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Slices of 1/256 of a shard in a random order, and then each shard's documents."""
    draw, slices = np.random.default_rng(0), np.cumsum(lengths[in_order]) // (SHARD_TOKENS // SLICES)
    order = in_order[np.argsort(draw.random(slices.max() + 1)[slices], kind="stable")]
    return order[np.lexsort((draw.random(len(order)), np.cumsum(lengths[order]) // SHARD_TOKENS))]


def _inputs(bench: Bench) -> dict[str, tuple[Path, int]]:
    """Each row's id is its file in the corpus."""
    tables = [
        rows.select(["text"]).append_column("id", pa.array([at] * len(rows)))
        for at, (_, rows) in enumerate(bench.tables())
    ]
    for name in ("parquet", "gz"):
        (bench.scratch / name).mkdir()
    for at, rows in enumerate(tables):
        pq.write_table(rows, bench.scratch / f"parquet/{at:04}.parquet", row_group_size=16)
    whole = pa.concat_tables(tables)
    for at, own in enumerate(np.array_split(np.arange(len(whole)), COMPRESSED_FILES)):
        lines = "".join(json.dumps(row) + "\n" for row in whole.slice(own[0], len(own)).to_pylist())
        (bench.scratch / f"gz/{at:04}.jsonl.gz").write_bytes(pa.Codec("gzip", 1).compress(lines.encode()))
    return {"parquet": (bench.scratch / "parquet", 1 << 20), "compressed files": (bench.scratch / "gz", 1 << 16)}


def measure(bench: Bench) -> str:
    rows = list[Any]()
    for name, (path, unit_bytes) in _inputs(bench).items():
        shutil.rmtree(out := bench.scratch / "out", ignore_errors=True)
        config = bench.config(
            sources=[{"path": str(path), "id_column": "id"}], output={"path": str(out), "shard_tokens": SHARD_TOKENS}
        )
        timed("-c", SCALED_DOWN, config, unit_bytes)
        index = pq.read_table(out / "index")
        read_from = np.unique(index["file"].to_pylist(), return_inverse=True)[1]
        in_order, lengths = np.lexsort((index["row"].to_numpy(), read_from)), index["length"].to_numpy()
        ranks, files = np.argsort(in_order), index["id"].cast(pa.int64()).to_numpy()
        orders = {f"shardmill's, from {name}": np.arange(len(ranks))}
        if rows:
            orders |= {
                "random slices of 1/256 of a shard": _by_slices(in_order, lengths),
                "full": np.random.default_rng(0).permutation(len(ranks)),
                "none": in_order,
            }
        rows += [[label, *_quality(ranks[at], files[at], lengths[at])] for label, at in orders.items()]
    header = [
        "Shuffle",
        "correlation with input order",
        f"documents in a batch of {BATCH} with one of the {NEAR} before them",
        "neighbours in one shard",
        "a shard's distance from the corpus, by file",
    ]
    return table(header, rows)
