"""Training 128,000 ids on 256 MB: whole processes on two cores."""

import pyarrow.parquet as pq

from bench.common import ROUNDS, Bench, Timed, median, table, timed
from shardmill.tokenizer.pattern.syntax import PATTERNS

SAMPLE_BYTES = 256e6
SIZE = 128_000


def _write_sample(bench: Bench) -> float:
    """The same share of each file: as parquet, and as the plain text that gigabpe takes."""
    share = min(1, SAMPLE_BYTES / sum(whole["text"].nbytes for _, whole in bench.tables()))
    (folder := bench.scratch / "sample").mkdir()
    with (folder / "text.txt").open("w") as text:
        for number, (_, whole) in enumerate(bench.tables()):
            rows = whole.take([at for at in range(len(whole)) if int((at + 1) * share) > int(at * share)])
            pq.write_table(rows, folder / f"{number:04}.parquet", row_group_size=1000)
            text.writelines(document + "\n" for document in rows["text"].to_pylist())
    return (folder / "text.txt").stat().st_size / 1e6


def measure(bench: Bench) -> str:
    bench.warm_up()
    size, sample = _write_sample(bench), bench.scratch / "sample"
    train = {"vocab_size": SIZE + 1, "pattern": "gpt2", "sample_bytes": None}  # one id is the special token
    config = bench.config(
        sources=[{"path": f"{sample}/*.parquet"}], tokenizer={"train": train}, execution={"engine": "inline"}
    )

    def peer(name: str) -> Timed:
        return timed("-m", "bench.peers", name, sample, SIZE, PATTERNS["gpt2"], bench.scratch / name)

    rounds = [(bench.shardmill("train", config)[0], peer("gigabpe")) for _ in range(ROUNDS)]
    runs = dict(zip(("shardmill", "gigabpe"), map(median, zip(*rounds, strict=True)), strict=True))
    runs |= {name: peer(name) for name in ("rustbpe", "tokenizers")}
    if (bench.scratch / "rustbpe").read_bytes() != (bench.scratch / "out/tokenizer/tokenizer.tiktoken").read_bytes():
        raise SystemExit("shardmill's ranks differ from rustbpe's.")
    ours = runs["shardmill"].seconds
    rows = [(name, f"{run.seconds:.1f}", f"{run.seconds / ours:.2f}×", f"{run.peak:.0f}") for name, run in runs.items()]
    return table([f"{SIZE:,} ids on {size:.0f} MB", "seconds", "our lead", "peak MB"], rows)
