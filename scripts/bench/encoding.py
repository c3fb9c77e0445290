"""Encoding on one core, beside every peer, with a check that the ids agree."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from matplotlib.figure import Figure
from tokenizers import Tokenizer

from bench.common import DOCS, GPT2, ROUNDS, Bench, median, table, timed
from bench.encoders import PEERS_FILE
from bench.vocabularies import LARGE, SMOL_LM

CLOSE = {"shardmill": 1, "gigatoken": 1, "fastokens": 1}  # these run several times; each with which batches it gets
OTHERS = {"snaptokens": 1, "splintr": 1, "tokenizers 1.0": 1, "tiktoken": 13, "tokenizers 0.23": 60}
OF_MODELS = dict.fromkeys(("shardmill", "gigatoken", "nanotoken", "snaptokens", "splintr"), 4) | {"tokenizers 0.23": 60}
MODELS = {"T5": "google-t5/t5-small", "XLM-R": "FacebookAI/xlm-roberta-base", "BERT": "google-bert/bert-base-uncased"}


class Result(NamedTuple):
    passes: list[dict[str, Any]]
    peak: float

    def speed(self, number: int = 0) -> float:
        return self.passes[number]["size"] / self.passes[number]["seconds"] / 1e6


def _start(bench: Bench, name: str, every: int, folder: Path, passes: int) -> subprocess.Popen[str]:
    path = [*([os.environ["TOKENIZERS_1"]] if name == "tokenizers 1.0" else []), os.environ["PYTHONPATH"]]
    arguments = ("-m", "bench.encoders", name, folder, bench.corpus, every, passes)
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"RAYON_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(path)},
        preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    )


def _in_turns(bench: Bench, names: dict[str, int], folder: Path, passes: int) -> dict[str, Result | None]:
    """One at a time, a file each, so that a machine whose speed drifts is as kind to one as to another."""
    processes: dict[str, Any] = {name: _start(bench, name, every, folder, passes) for name, every in names.items()}
    lines = {name: process.stdout.readline() for name, process in processes.items()}
    while waiting := [name for name, line in lines.items() if line == "\n"]:
        for name in waiting:
            print(file=processes[name].stdin, flush=True)
            lines[name] = processes[name].stdout.readline()
    for name, process in processes.items():
        if process.wait():
            raise SystemExit(f"{name} failed.")
    return {name: (answer := json.loads(line)) and Result(**answer) for name, line in lines.items()}


def _lead(results: dict[str, Any]) -> float:
    peers = (result.speed() for name, result in results.items() if result and name != "shardmill")
    return results["shardmill"].speed() / max(peers)


def _contest(bench: Bench, folder: Path) -> dict[str, Result | None]:
    rounds = [_in_turns(bench, CLOSE, folder, 1 if number else 2) for number in range(ROUNDS)]
    middle = median(rounds, _lead)
    results = {
        name: first and Result([middle[name].passes[0], first.passes[1]], first.peak)
        for name, first in rounds[0].items()
    }
    return results | _in_turns(bench, OTHERS, folder, 1)


def _cells(results: dict[str, Any]) -> Iterator[str]:
    ours = results["shardmill"]
    truth, library = ours.passes[0]["digests"], results["tokenizers 0.23"].passes[0]["digests"]
    if any(not library.items() <= one["digests"].items() for one in ours.passes):
        raise SystemExit("shardmill's ids differ from tokenizers'.")
    for result in results.values():
        if result is None:
            yield "refuses"
            continue
        speeds = [f"{result.speed():.3g}", *([f"({result.speed(1):.3g})"] if len(result.passes) > 1 else [])]
        yield " ".join(speeds) + ("" if result.passes[0]["digests"].items() <= truth.items() else ", **other ids**")


def _chart(contests: dict[str, dict[str, Result | None]]) -> None:
    figure = Figure(figsize=(12, 3.2), layout="constrained")
    for axes, (title, results) in zip(figure.subplots(1, len(contests), sharex=True), contests.items(), strict=True):
        names = list(results)[::-1]
        speeds = [result.speed() if (result := results[name]) else 0 for name in names]
        bars = axes.barh(names, speeds, color=["#3b6fb6" if name == "shardmill" else "#a9b2bc" for name in names])
        axes.bar_label(bars, [f"{speed:.0f}" if speed else "refuses it" for speed in speeds], padding=3)
        axes.set(title=title, xlabel="MB/s on one core, first pass")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "encoding.png", dpi=110)


def _saved(bench: Bench, title: str, tokenizer: Any) -> Path:
    bench.shardmill("run", bench.config(tokenizer=tokenizer), "execution.engine=inline", "output.total_tokens=1M")
    folder = shutil.copytree(bench.scratch / "out/tokenizer", bench.scratch / title)
    document = json.loads(Tokenizer.from_file(str(folder / "tokenizer.json")).to_str())
    if document["model"]["type"] == "BPE":  # the library renumbers the ids after a gap, and some peers refuse one
        document["model"]["vocab"] |= {one["content"]: one["id"] for one in document["added_tokens"]}
    document |= {
        "post_processor": None,
        "decoder": None,
        "added_tokens": [one for one in document["added_tokens"] if not one["special"]],
    }
    (folder / PEERS_FILE).write_text(json.dumps(document))
    return folder


def _tables(contests: dict[str, Any]) -> str:
    columns = [list(_cells(results)) for results in contests.values()]
    rows = [*zip(next(iter(contests.values())), *columns, strict=True)]
    leads = [f"**{_lead(results):.2f}×**" for results in contests.values()]
    peaks = [f"{results['shardmill'].peak:.0f}" for results in contests.values()]
    return table(["MB/s", *contests], [*rows, ("Our lead", *leads), ("Our peak MB", *peaks)])


def models(bench: Bench) -> str:
    mistral = distribution("mistral_common").locate_file("mistral_common/data/tokenizer.model.v1")
    contests = {
        title: _in_turns(bench, OF_MODELS, _saved(bench, title, name), 1)
        for title, name in ({"Mistral": str(mistral)} | MODELS).items()
    }
    return _tables(contests)


def _exact_peers(results: dict[str, Any]) -> dict[str, Result]:
    truth = results["shardmill"].passes[0]["digests"]
    found = {name: one for name, one in results.items() if one and one.passes[0]["digests"].items() <= truth.items()}
    return {name: one for name, one in found.items() if name != "shardmill"}


def _against_the_best(rounds: list[dict[str, Any]], number: int) -> list[str]:
    def best(results: dict[str, Any]) -> tuple[float, str]:
        return max((one.speed(number), name) for name, one in _exact_peers(results).items())

    results = median(rounds, lambda one: one["shardmill"].speed(number) / best(one)[0])
    ours, (theirs, name) = results["shardmill"].speed(number), best(results)
    return [f"{ours:.0f}", f"{theirs:.0f} ({name})", f"**{ours / theirs:.2f}×**"]


def large(bench: Bench) -> str:
    held_out, rows = Bench(Path(f"{bench.corpus}-held-out"), bench.scratch), []
    if not held_out.files:
        raise SystemExit(f"{held_out.corpus} has no text. Build it with scripts/corpus and --nltk.")
    for title, make in {"GPT-2, 50k": lambda _: GPT2, **LARGE}.items():
        folder = _saved(bench, title, str(make(bench)))
        first = _in_turns(held_out, CLOSE | {"splintr": 1, "nanotoken": 1, "tokenizers 0.23": 20}, folder, 2)
        if "tokenizers 0.23" not in (peers := _exact_peers(first)):
            raise SystemExit("shardmill's ids differ from tokenizers'.")
        close = dict.fromkeys(["shardmill", *sorted(peers, key=lambda name: peers[name].speed())[-2:]], 1)
        rounds = [first, *(_in_turns(held_out, close, folder, 2) for _ in range(ROUNDS - 1))]
        program = f"import shardmill; shardmill.Tokenizer.load({str(folder)!r}).encode('a')"
        start = median(timed("-c", program) for _ in range(ROUNDS)).seconds
        rows.append([title, *_against_the_best(rounds, 0), *_against_the_best(rounds, 1), f"{start:.2f}"])
    passes = [name for one in ("first", "second") for name in (f"{one} pass", "best peer", "our lead")]
    return table(["On held-out text", *passes, "seconds to the first token"], rows)


def measure(bench: Bench) -> str:
    recipe = yaml.safe_load((DOCS.parent / "configs/mixture-8k.yaml").read_text())
    digits = {"train": {"pattern": recipe["tokenizer"]["train"]["pattern"], "sample_bytes": "256MB"}}
    tokenizers = {
        "GPT-2": GPT2,
        "Digit-splitting pattern, 32,768 ids": digits,
        "SmolLM3, 128,256 ids": SMOL_LM,
    }
    contests = {title: _contest(bench, _saved(bench, title, tokenizer)) for title, tokenizer in tokenizers.items()}
    _chart(contests)
    return _tables(contests)
