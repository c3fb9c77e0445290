"""How near the shuffle comes to a full one, and what laying out 15T tokens costs the driver."""

import json
import time

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from bench.common import Bench, table, timed
from shardmill.mixture.order import SLICE, SLICES_PER_SHARD, Share, Slices, order_slices
from shardmill.stages.layout import Layout, Section, ShardPlanner

BATCH = 64  # documents
NEAR = 8
SHARDS, SHARD_TOKENS, DOCUMENT_TOKENS = 150_000, 100_000_000, 625


def _quality(
    ranks: NDArray[np.int64], files: NDArray[np.int64], lengths: NDArray[np.int64], shard_tokens: int
) -> list[str]:
    """`ranks` are the documents' places in the input, in the order of the output."""
    places = np.argsort(ranks)
    shards = (np.cumsum(lengths) - lengths) // shard_tokens
    batches = places // BATCH
    with_neighbour = np.zeros(len(ranks), bool)
    for step in range(1, NEAR + 1):
        with_neighbour[step:] |= batches[step:] == batches[:-step]
    shares = np.zeros((shards.max() + 1, files.max() + 1))
    np.add.at(shares, (shards, files), lengths)
    drift = (
        np.abs(shares[:-1] / shares[:-1].sum(axis=1, keepdims=True) - shares.sum(axis=0) / shares.sum()).sum(axis=1) / 2
    )
    return [
        f"{np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]:+.3f}",
        f"{with_neighbour.mean():.1%}",
        f"{np.mean(shards[places][1:] == shards[places][:-1]):.0%}",
        f"{drift.mean():.1%}",
    ]


def _share(name: str, slices: Slices, target: int) -> Share:
    """As a draw would give it: what fits and one document more, or else everything, to be repeated."""
    fitting = int(np.searchsorted(np.cumsum(slices["tokens"], dtype=np.int64), target, "right"))
    if fitting == len(slices):
        return Share(name, [slices], target, slices[:0], max_epochs=3)
    return Share(name, [slices[:fitting]], target, slices[fitting : fitting + 1])


def _simulate() -> None:
    """Three sources, of which one is cut short and one repeated. Only the slices' lengths exist."""
    shares, first = [], 0
    for name, weight, supply in (("web", 0.7, 0.7), ("code", 0.25, 0.26), ("maths", 0.05, 0.02)):
        slices = np.empty(int(SHARDS * SLICES_PER_SHARD * supply * 1.001), SLICE)
        slices["documents"] = np.random.default_rng(0).integers(600, 651, len(slices))
        slices["tokens"] = slices["documents"] * DOCUMENT_TOKENS
        slices["first"] = first + np.cumsum(slices["documents"], dtype=np.int64) - slices["documents"]
        first += int(slices["documents"].sum(dtype=np.int64))
        shares.append(_share(name, slices, round(SHARDS * SHARD_TOKENS * weight)))
    del slices
    began = time.monotonic()
    stream = order_slices(
        shares, lambda _, count: np.full(count, DOCUMENT_TOKENS), shuffle=True, seed=(0,), edge=SHARD_TOKENS, exact=True
    )
    layout = Layout(SHARD_TOKENS, [], [Section(stream.slices, stream.tokens, 0, 1, [])])
    planner = ShardPlanner(layout, np.linspace(0, first, 2_000_000).astype(np.int64))
    reads = max(len(planner.plan(range(at, at + 1)).fragments) for at in range(0, layout.shards, 100))
    print(
        json.dumps(
            {"seconds": time.monotonic() - began, "shards": layout.shards, "slices": len(stream.slices), "reads": reads}
        )
    )


def measure(bench: Bench) -> str:
    _, manifest = bench.shardmill("run", bench.config(), "execution.engine=inline")
    index = pq.read_table(bench.scratch / "out/index")
    files = np.unique(index["file"].to_pylist(), return_inverse=True)[1]
    ranks, lengths = np.argsort(np.lexsort((index["row"].to_numpy(), files))), index["length"].to_numpy()
    orders = {
        "none": np.argsort(ranks),
        "shardmill's": np.arange(len(ranks)),
        "full": np.random.default_rng(0).permutation(len(ranks)),
    }
    rows = [
        [name, *_quality(ranks[at], files[at], lengths[at], manifest["shard_tokens"])] for name, at in orders.items()
    ]
    header = [
        "Shuffle",
        "correlation with input order",
        f"documents in a batch of {BATCH} with one of the {NEAR} before them",
        "neighbours in one shard",
        "a shard's distance from the corpus, by file",
    ]
    run = timed("-m", "bench.shuffling")
    large = json.loads(run.output)
    return table(header, rows) + (
        f"\n\nLaying out 15T simulated tokens ({large['shards']:,} shards, {large['slices']:,} slices) takes "
        f"{large['seconds']:.0f} s and {run.peak / 1000:.1f} GB at its peak. Of every hundredth shard, none reads more "
        "than "
        f"{large['reads']} stretches of parts."
    )


if __name__ == "__main__":
    _simulate()
