"""Encoding on one core, beside every peer, with a check that the ids agree."""

import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from matplotlib.figure import Figure

from bench.common import DOCS, GPT2, ROUNDS, Bench, median, table, timed

CLOSE = ("shardmill", "gigatoken", "fastokens")  # these run several times, in turns
EVERY = {"tokenizers 1.0": 1, "tiktoken": 1, "tokenizers 0.23": 29}  # which batches the others get


class Result(NamedTuple):
    passes: list[dict[str, Any]]
    peak: float

    def speed(self, number: int = 0, kind: str | None = None) -> float:
        one = self.passes[number]
        kinds = [kind] if kind else list(one["sizes"])
        return sum(one["sizes"][kind] for kind in kinds) / sum(one["seconds"][kind] for kind in kinds) / 1e6


def _run(bench: Bench, name: str, folder: Path, passes: int) -> Result | None:
    path = os.pathsep.join(
        [*([os.environ["TOKENIZERS_1"]] if name == "tokenizers 1.0" else []), os.environ["PYTHONPATH"]]
    )
    run = timed(
        "-m", "bench.encoders", name, folder, bench.corpus, EVERY.get(name, 1), passes, cores=1, PYTHONPATH=path
    )
    answer = json.loads(run.output)
    return None if "refused" in answer else Result(answer["passes"], run.peak)


def _contest(bench: Bench, folder: Path) -> dict[str, Result | None]:
    rounds = [{name: _run(bench, name, folder, 1 if turn else 2) for name in CLOSE} for turn in range(ROUNDS)]
    results: dict[str, Result | None] = {}
    for name, first in rounds[0].items():
        middle = first and median((turn[name] for turn in rounds), Result.speed)
        results[name] = first and Result([middle.passes[0], first.passes[1]], first.peak)
    return results | {name: _run(bench, name, folder, 1) for name in EVERY}


def _rows(results: dict[str, Any], kinds: list[str]) -> Iterator[list[str]]:
    ours, truth = results["shardmill"], results["tiktoken"].passes[0]["digests"]
    if any(one["digests"] != truth for one in ours.passes):
        raise SystemExit("shardmill's ids differ from tiktoken's.")
    for name, result in results.items():
        if result is None:
            yield [name, "refuses it", *[""] * (4 + len(kinds))]
            continue
        first = result.passes[0]
        yield [
            name,
            f"{result.speed():.1f}",
            f"{ours.speed() / result.speed():.2f}×",
            f"{result.speed(1):.0f}" if len(result.passes) > 1 else "",
            *(f"{result.speed(0, kind):.0f}" if kind in first["sizes"] else "" for kind in kinds),
            f"{result.peak:.0f}",
            "same" if first["digests"].items() <= truth.items() else "**differ**",
        ]


def _chart(contests: dict[str, dict[str, Result | None]]) -> None:
    figure = Figure(figsize=(9, 2.7), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(1, 2, sharex=True), contests.items(), strict=True):
        names = list(results)[::-1]
        speeds = [result.speed() if (result := results[name]) else 0 for name in names]
        bars = axes.barh(names, speeds, color=["#3b6fb6" if name == "shardmill" else "#a9b2bc" for name in names])
        axes.bar_label(bars, [f"{speed:.0f}" if speed else "refuses it" for speed in speeds], padding=3)
        axes.set(title=title, xlabel="MB/s on one core, first pass")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "encoding.png", dpi=110)


def measure(bench: Bench) -> str:
    recipe = yaml.safe_load((DOCS.parent / "configs/mixture-8k.yaml").read_text())
    digits = {"train": {"pattern": recipe["tokenizer"]["train"]["pattern"], "sample_bytes": "256MB"}}
    contests = {}
    for title, tokenizer in (("GPT-2", GPT2), ("Digit-splitting pattern, 32,768 ids", digits)):
        bench.shardmill("run", bench.config(tokenizer=tokenizer), "execution.engine=inline", "output.total_tokens=1M")
        folder = shutil.copytree(bench.scratch / "out/tokenizer", bench.scratch / title)
        contests[title] = _contest(bench, folder)
    _chart(contests)
    kinds = sorted({file.parent.name for file in bench.files})
    return "\n\n".join(
        table([title, "first pass", "our lead", "second pass", *kinds, "peak MB", "ids"], _rows(results, kinds))
        for title, results in contests.items()
    )
