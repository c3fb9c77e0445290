"""Filters and deduplication on one core, beside datatrove and rensa; and how deduplication grows."""

import itertools
import json
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bench.common import ROUNDS, Bench, median, table, timed
from bench.script import local_tokenizer
from shardmill.config.filters import GopherQuality, GopherRepetition
from shardmill.curation.minhash import minhash_signatures
from shardmill.curation.rules import Rules
from shardmill.sources.ledger import Ledger
from shardmill.sources.units import Tally
from shardmill.sources.view import Documents

PAGE = re.compile(r"(?s).{3000}[^\n]*\n?|.+")
SAMPLE_BYTES = 4e6
PEERS_SHARE = 16  # datatrove's whole job gets one document in so many
FILTERS = ["gopher_repetition", "gopher_quality"]


def _prose(corpus: Path) -> Any:
    return pq.read_table(corpus / "prose")


def _steps() -> list[Rules]:
    return [Rules.of(FILTERS[0], GopherRepetition()), Rules.of(FILTERS[1], GopherQuality())]


def kept_by(steps: Sequence[Rules], texts: Any) -> Any:
    batch = Documents(texts, np.arange(len(texts)), None)
    for step in steps:
        batch = step(batch, Ledger(Tally()))
    return np.isin(np.arange(len(texts)), batch.rows)


def _write_mostly_good(corpus: Path, folder: Path) -> None:
    """Pages of 3 kB: all that the filters keep, and evenly spaced others that make up a fifth."""
    texts = (
        text
        for kind in ("prose", "multilingual", "math", "py")
        for text in pq.read_table(corpus / kind)["text"].to_pylist()
    )
    pages = pa.array([page for text in texts for page in PAGE.findall(text)], pa.large_string())
    good, bad = (np.flatnonzero(kept_by(_steps(), pages) == side) for side in (True, False))
    chosen = np.sort(np.append(good, bad[np.linspace(0, len(bad) - 1, len(good) // 4).astype(int)]))
    (folder / "prose").mkdir(parents=True)
    pq.write_table(pa.table({"text": pages.take(chosen)}), folder / "prose/pages.parquet", row_group_size=1000)


def _contenders() -> dict[str, Callable[[Any, list[str]], Any]]:
    """Each is given the texts as an Arrow array and as a list. Filters return which are kept."""
    from datatrove.data import Document
    from datatrove.pipeline.dedup.minhash import MinhashConfig, MinhashDedupSignature
    from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
    from datatrove.utils.hashing import HashConfig
    from rensa import RMinHash

    steps = _steps()
    theirs = [GopherRepetitionFilter(), GopherQualityFilter()]
    signer = MinhashDedupSignature("/tmp", MinhashConfig(hash_config=HashConfig(hash_fc="sha1")))

    def shingles(text: str) -> list[str]:
        words = text.lower().split()
        return list(map(" ".join, zip(*(words[at:] for at in range(5)), strict=False))) or [text]

    return {
        "our filters": lambda array, _: kept_by(steps, array).tolist(),
        "datatrove's filters": lambda _, texts: [
            all(one.filter(Document(text, "")) is True for one in theirs) for text in texts
        ],
        "our signatures": lambda array, _: minhash_signatures(Documents(array, np.arange(len(array)), None)),
        "datatrove's signatures": lambda _, texts: [
            signer.get_signature(found) for text in texts if (found := signer.get_shingles(text)).size
        ],
        "rensa": lambda _, texts: RMinHash.digest_matrix_from_token_sets(
            list(map(shingles, texts)), num_perm=128, seed=1
        ),
    }


def _kernels(corpus: str) -> None:
    """In turns of a batch each, on evenly spaced documents."""
    texts = _prose(Path(corpus))["text"].cast(pa.large_string()).combine_chunks()
    texts = texts.take(np.arange(0, len(texts), max(1, round(texts.nbytes / SAMPLE_BYTES))))
    contenders = _contenders()
    seconds, kept = dict.fromkeys(contenders, 0.0), {name: list[bool]() for name in contenders if "filters" in name}
    for run in contenders.values():
        run(texts[:2], texts[:2].to_pylist())
    for first in range(0, len(texts), 100):
        batch = texts[first : first + 100]
        for (name, run), given in zip(contenders.items(), itertools.repeat(batch.to_pylist())):
            began = time.perf_counter()
            found = run(batch, given)
            seconds[name] += time.perf_counter() - began
            kept.get(name, []).extend(found if name in kept else ())
    speeds = {name: texts.nbytes / 1e6 / spent for name, spent in seconds.items()}
    print(json.dumps(speeds | {"agreement": np.mean(np.equal(kept["our filters"], kept["datatrove's filters"]))}))


def _whole_jobs(bench: Bench) -> tuple[float, float]:
    """MB/s."""
    prose, tokenizer = _prose(bench.corpus), local_tokenizer(bench)
    some = prose.take(np.arange(0, len(prose), PEERS_SHARE))
    (folder := bench.scratch / "some").mkdir()
    pq.write_table(some, folder / "some.parquet")
    sources = [{"path": str(bench.corpus / "prose"), "filters": FILTERS}]
    config = bench.config(sources=sources, dedup={}, tokenizer=str(tokenizer))
    bench.shardmill("run", config)  # compiles
    ours = median(bench.shardmill("run", config, cores=1)[0] for _ in range(ROUNDS))
    theirs = timed(
        "-m", "bench.peers", "datatrove_curation", folder, tokenizer / "tokenizer.json", bench.scratch / "peer", cores=1
    )
    return prose["text"].nbytes / 1e6 / ours.seconds, some["text"].nbytes / 1e6 / theirs.seconds


def measure(bench: Bench) -> str:
    _write_mostly_good(bench.corpus, bench.scratch / "good")
    bench = Bench(bench.scratch / "good", bench.scratch)
    found = json.loads(timed("-m", "bench.curation", bench.corpus, cores=1).output)
    races = {
        "Both Gopher filters, against datatrove": (found["our filters"], found["datatrove's filters"]),
        "Text to signatures, against datatrove": (found["our signatures"], found["datatrove's signatures"]),
        "Text to signatures, against rensa": (found["our signatures"], found["rensa"]),
        "The whole job, against datatrove": _whole_jobs(bench),
    }
    rows = [(name, f"{ours:.0f}", f"{theirs:.3g}", f"{ours / theirs:.0f}×") for name, (ours, theirs) in races.items()]
    agreement = (
        f"The pages hold {_prose(bench.corpus)['text'].nbytes / 1e6:.0f} MB. With its own words, datatrove gave the "
        f"filters' verdict for {found['agreement']:.1%} of them."
    )
    return f"{table(['MB/s on one core', 'shardmill', 'the peer', 'our lead'], rows)}\n\n{agreement}"


def _write_pages(folder: Path, words: Sequence[str], count: int, pages: int, shared: int) -> None:
    """`shared` words, 80 of `pages` kinds, and a number of its own, so that no two documents are the same."""
    folder.mkdir()
    draw, stride = np.random.default_rng(0), 100_000
    for first in range(0, count, stride):
        kinds = draw.integers(pages, size=stride).tolist()
        starts = [(kind * 7919 % (len(words) - 40), kind * 104_729 % (len(words) - 41)) for kind in kinds]
        texts = [
            " ".join([*words[:shared], *words[a : a + 40], *words[b : b + 40], str(first + at)])
            for at, (a, b) in enumerate(starts)
        ]
        pq.write_table(pa.table({"text": texts}), folder / f"{first:08}.parquet", row_group_size=10_000)


def growth(bench: Bench) -> str:
    words = " ".join(_prose(bench.corpus)["text"].to_pylist()).split()
    cases = {
        "mixed": (300_000, 300_000, 0),
        "ten times that": (3_000_000, 3_000_000, 0),
        "one page": (1_000_000, 1, 0),
        "under 320 shared words": (100_000, 1 << 30, 320),
        "eight times that": (800_000, 1 << 30, 320),
    }
    rows, tokenizer = list[Any](), str(local_tokenizer(bench))
    for name, (count, pages, shared) in cases.items():
        _write_pages(folder := bench.scratch / name, words, count, pages, shared)
        config = bench.config(sources=[{"path": str(folder), "max_removed_share": 1}], dedup={}, tokenizer=tokenizer)
        if not rows:
            bench.shardmill("run", config)  # compiles
        run, manifest = bench.shardmill("run", config)
        stored = sum(file["size"] for one in manifest["curation"]["generations"] for file in one["files"])
        stages = (f"{manifest['seconds'][stage]:.1f}" for stage in ("scan", "match"))
        kept = manifest["documents"]
        rows.append(
            (name, f"{count:,}", f"{kept:,}", *stages, f"{run.seconds:.1f}", f"{run.peak:.0f}", f"{stored / 1e6:.0f}")
        )
    return table(["Input", "documents", "kept", "scan, s", "match, s", "whole job, s", "peak MB", "`dedup/`, MB"], rows)


if __name__ == "__main__":
    _kernels(*sys.argv[1:])
