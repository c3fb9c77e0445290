"""What the sections share: the corpus, timed processes, and tables."""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import pyarrow.parquet as pq

DOCS = Path(__file__).parents[2] / "docs"
GPT2 = "openai-community/gpt2"
ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))  # of close contests, whose medians are reported
CORES = 2


class Timed(NamedTuple):
    seconds: float
    output: str
    peak: float  # MB resident in the process itself
    worker_peak: float  # and in the largest of its children
    cpu: float  # seconds, of the process and of the children that it waited for


def peak_of(pid: int) -> float:
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return 0


def _children_cpu() -> float:
    return os.times().children_user + os.times().children_system


def timed(*command: Any, cap: float = math.inf, status: int = 0, cores: int = CORES, **environment: str) -> Timed:
    """Runs Python on the first `cores`, from its start to its exit with `status`. Kills it past `cap` MB."""
    chosen = sorted(os.sched_getaffinity(0))[:cores]
    os.sync()  # so that no earlier run's writes are paid for by this one
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began, spent = time.monotonic(), _children_cpu()
        process = subprocess.Popen(
            [sys.executable, *map(str, command)],
            stdout=output,
            stderr=errors,
            env=os.environ
            | {"RAYON_NUM_THREADS": str(cores), "RAY_OVERRIDE_RESOURCES": f'{{"CPU": {cores}}}'}
            | environment,
            preexec_fn=lambda: os.sched_setaffinity(0, chosen),
        )
        own = workers = 0.0
        for tick in range(sys.maxsize):
            if process.poll() is not None:
                break
            own = max(own, peak_of(process.pid)) if tick % 5 == 0 else own
            if own > cap:
                process.kill()
            if tick % 50 == 0:
                with suppress(psutil.Error):
                    workers = max(
                        [workers, *(peak_of(child.pid) for child in psutil.Process(process.pid).children(True))]
                    )
            time.sleep(0.01)
        seconds = time.monotonic() - began
        output.seek(0)
        errors.seek(0)
        if process.returncode != status:
            raise SystemExit(f"{command} failed, at a peak of {own:.0f} MB:\n{errors.read()[-3000:]}")
        return Timed(seconds, output.read(), own, workers, _children_cpu() - spent)


def median(runs: Iterable[Any], key: Any = lambda run: run.seconds) -> Any:
    ordered = sorted(runs, key=key)
    return ordered[len(ordered) // 2]


def table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    first, *others = ("| " + " | ".join(map(str, line)) + " |" for line in (header, *rows))
    return "\n".join([first, "|---|" + "---:|" * (len(header) - 1), *others])


def hashes(manifest: dict[str, Any]) -> list[str]:
    return [shard["files"][0]["sha256"] for shard in manifest["shards"]]


@dataclass
class Bench:
    corpus: Path
    scratch: Path

    @property
    def files(self) -> list[Path]:
        return sorted(self.corpus.glob("*/*.parquet"))

    def tables(self) -> Iterator[tuple[Path, Any]]:
        for file in self.files:
            yield file, pq.read_table(file)

    def unpacked(self, package: str) -> Path:
        """The files of one of Debian's."""
        self.scratch.chmod(0o777)  # apt gives up root to download
        subprocess.run(["apt-get", "download", "-qq", package], cwd=self.scratch, check=True)
        subprocess.run(["dpkg", "-x", *self.scratch.glob(f"{package}_*.deb"), self.scratch / package], check=True)
        return self.scratch / package

    def config(self, **settings: Any) -> Path:
        defaults = {
            "sources": [{"path": str(self.corpus)}],
            "tokenizer": GPT2,
            "output": {"path": str(self.scratch / "out")},
        }
        (file := self.scratch / "config.json").write_text(json.dumps(defaults | settings))
        return file

    def shardmill(self, command: str, config: Path, *overrides: str, **environment: Any) -> tuple[Timed, Any]:
        """A whole process, on an empty output folder."""
        shutil.rmtree(self.scratch / "out", ignore_errors=True)
        run = timed("-m", "shardmill", command, config, *overrides, "--json", **environment)
        return run, json.loads(run.output)

    def warm_up(self) -> None:
        """Compiles the kernels, which happens once on a machine and is measured nowhere."""
        config = self.config(
            sources=[{"path": str(self.files[0]), "max_documents": 100}], execution={"engine": "inline"}
        )
        self.shardmill("run", config)
        self.shardmill("run", config, "tokenizer.train.pattern=gpt2")
