"""Seeded faults, each struck at a real job in a process of its own, which must then finish with a clean run's bytes.

scripts/faults runs as many as are asked for. The tests run a few.
"""

import functools
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.output.folder import OutputFolder
from shardmill.storage import locate
from support.chat import talk
from support.jobs import Job, real_documents, write_parquet
from support.servers import FaultyProxy, minio, wait_until

STAGES = {
    "count": "_work/counts/*.counts",
    "encode": "_work/job/*.encoded",
    "write": "*.bin",
    "parts": "_work/parts/*.part",
}
CURATING = {"scan": "_work/curation/*.scan", "match": "_work/curation/*.sent"}
RECIPES = {"filters": "_work/curation/*.kept", "repeats": "_work/curation/*.sent", "joining": "_work/job/*.sent"}
TAKEDOWN = {"rewriting": "_staged/*.bin"}
PATTERNS = STAGES | CURATING | RECIPES | TAKEDOWN
VICTIMS = ("driver", "worker")
KINDS = [
    *(f"kill the {victim} in {stage}" for victim in VICTIMS for stage in ("count", "encode", "write", *CURATING)),
    *(f"kill the {victim} of an append in {stage}" for victim in VICTIMS for stage in ("encode", "write")),
    *(f"kill the {victim} of a chat job in {stage}" for victim in VICTIMS for stage in ("encode", "write")),
    *(f"kill the {victim} of a recipe in {stage}" for victim in VICTIMS for stage in RECIPES),
    "kill the driver of a takedown in rewriting",
    "storage errors",
    "damaged scan",
    "full disk",
    "damaged part",
    "damaged part, unnoticed until writing",
]
ENGINES = ("ray", "inline", "inline", "processes", "inline", "inline")  # in turn; the first takes seconds to start
FILES = 60
# So that a small job has many tasks, in several pools.
SMALL = {"shardmill.sources.units.UNIT_BYTES": 1 << 20, "shardmill.parts.pools.LEAST_UNITS": 30}
MAIN = f"""
import importlib, runpy
for name, value in {SMALL}.items():
    setattr(importlib.import_module(name.rpartition(".")[0]), name.rpartition(".")[2], value)
runpy.run_module("shardmill", run_name="__main__")
"""


def run(*arguments, **options):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SMALL.items():
            patch.setattr(name, value)
        shardmill.run(*arguments, **options)


def can_mount():
    return os.geteuid() == 0 and subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode == 0


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield lambda: subprocess.run(["mount", "-o", "remount,size=500m", folder], check=True)
    finally:
        subprocess.run(["umount", folder], check=True)


def _files(out):
    return list(OutputFolder(locate(out)).read_manifest().files())


def _writing_in(folder, processes):
    busy = []
    for process in processes:
        with suppress(psutil.Error):
            paths = [Path(file.path) for file in process.open_files()]
            busy += [process] if any(path.suffix == ".tmp" and path.is_relative_to(folder) for path in paths) else []
    return busy


def _flip(file, draw):
    data = bytearray(file.read_bytes())
    data[draw.randrange(len(data) // 2)] ^= 1 << draw.randrange(8)
    file.write_bytes(data)


class Faults:
    def __init__(self, folder):
        self.folder = folder
        for number in range(FILES):
            write_parquet(
                folder / f"in/{number:02}.parquet", (real_documents() * 30)[number::FILES], row_group_size=200
            )
        job = Job(folder, folder / "in", {"train": {"vocab_size": 800}})
        self.config = job.file(output={"path": folder / "clean", "shard_tokens": 150_000})
        run(self.config)
        self.expected = _files(folder / "clean")
        # An append brings a new source, and repeats the old one.
        sources = [{"path": folder / "in", "id_column": "id", "max_epochs": 2}, {"name": "late", "path": folder / "in"}]
        phases = [{"name": "late", "tokens": "9M", "weights": {"source1": 1, "late": 2}}]
        self.appending = [
            f"{key}={json.dumps(value, default=str)}" for key, value in {"sources": sources, "phases": phases}.items()
        ]
        self.extra = []

    @functools.cached_property
    def appended(self):
        out = shutil.copytree(self.folder / "clean", self.folder / "appended")
        run(self.config, f"output.path={out}", *self.appending, append=True)
        return _files(out)

    @functools.cached_property
    def curating(self):
        """Overrides for a job with enough documents for several partitions, and its files."""
        for number in range(FILES):
            texts = [f"a page of kind {(number * 10_000 + at) * 7 % 400_009} and so on" for at in range(10_000)]
            write_parquet(self.folder / f"raw/{number:02}.parquet", texts, number * 10_000, row_group_size=10_000)
        sources = [{"path": str(self.folder / "raw"), "id_column": "id", "where": "id NOT LIKE '%0'"}]
        overrides = [f"sources={json.dumps(sources)}", "dedup=minhash"]
        run(self.config, f"output.path={self.folder / 'curated'}", *overrides)
        return overrides, _files(self.folder / "curated")

    @functools.cached_property
    def chatting(self):
        """Overrides for a job that packs conversations among plain text, with masks, and its files."""
        (self.folder / "chats").mkdir()
        for number in range(FILES):
            chats = [talk(text[:100], text[100:900]) for text in (real_documents() * 30)[number::FILES]]
            pq.write_table(pa.table({"messages": chats}), self.folder / f"chats/{number:02}.parquet")
        sources = [{"path": str(self.folder / "chats"), "messages": "messages"}, {"path": str(self.folder / "in")}]
        overrides = [f"sources={json.dumps(sources)}", "tokenizer.chat_template=chatml", "output.pack=1000"]
        run(self.config, f"output.path={self.folder / 'packed'}", *overrides)
        return overrides, _files(self.folder / "packed")

    @functools.cached_property
    def trimming(self):
        """Overrides for a job that cuts repeated text, joins and repeats, and its files."""
        cuts = {"filters": ["mask_pii"], "dedup_lines": {"max_documents": 40}, "dedup_substrings": True}
        sources = [{"path": str(self.folder / "in"), **keys} for keys in (cuts, {"join": {"by": "id"}, "repeat": 1.5})]
        run(self.config, f"output.path={self.folder / 'trimmed'}", override := f"sources={json.dumps(sources)}")
        return [override], _files(self.folder / "trimmed")

    @functools.cached_property
    def taken_down(self):
        (self.folder / "ids.txt").write_text("doc-3\ndoc-200\n")
        self.extra = ["--ids", self.folder / "ids.txt", "--reason", "a test"]
        out = shutil.copytree(self.folder / "clean", self.folder / "removed")
        assert self.start(out, "inline").wait() == 0
        return self.extra, _files(out)

    def start(self, out, engine, **environment):
        command = ["run", self.config, f"output.path={out}", f"execution.engine={engine}"]
        command = ["remove", out, *["--ray"] * (engine == "ray")] if "--ids" in self.extra else command
        arguments = [sys.executable, "-c", MAIN, *command, *self.extra]
        log = (self.folder / "log").open("w")
        return psutil.Popen(arguments, stdout=log, stderr=log, env=os.environ | environment)

    def log(self):
        return (self.folder / "log").read_text()

    def reach(self, process, out, stage, count):
        """Freezes the job's processes once `count` files of a stage exist, so that the fault lands in that stage."""
        pattern, appends = PATTERNS[stage], "--append" in self.extra or stage in TAKEDOWN
        count += len(list((self.folder / "clean").glob(pattern))) if appends else 0
        wait_until(lambda: len(list(out.glob(pattern))) >= count or process.poll() is not None, 200, stage)
        family = [process, *process.children(recursive=True)]
        self.signal(family, signal.SIGSTOP)
        is_unfinished = _files(out) == self.expected if appends else not (out / "manifest.json").exists()
        assert is_unfinished, "The job finished before the fault."
        assert process.poll() is None, self.log()
        return family

    def signal(self, processes, number):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)

    def gone(self, family):
        def alive(process):
            with suppress(psutil.NoSuchProcess):
                return process.status() != psutil.STATUS_ZOMBIE

        wait_until(lambda: not any(map(alive, family)), 30, "the job's processes to end")

    def _strike_running(self, kind, out, engine, draw):
        stage = kind.split()[-1] if kind.startswith("kill") or "scan" in kind else "parts"
        process = self.start(out, engine)
        family = self.reach(process, out, stage, draw.randint(1, 7 if stage in ("match", "parts") else 12))
        while "worker" in kind and not (busy := _writing_in(out, family[1:])):  # an idle one's death proves nothing
            self.signal(family, signal.SIGCONT)
            time.sleep(0.003)
            family = self.reach(process, out, stage, 0)
        agents = [one for one in family if one.name().startswith(("ray::Dashboard", "ray::RuntimeEnv"))]
        if "damaged" in kind:
            _flip(draw.choice(sorted(out.glob(PATTERNS[stage]))), draw)
        victims = [draw.choice(busy)] if "worker" in kind else [] if "unnoticed" in kind else [process]
        self.signal(victims, signal.SIGKILL)
        self.signal(family, signal.SIGCONT)
        assert process.wait(200) == (-signal.SIGKILL if process in victims else 0), self.log()
        if process in victims:  # Ray's two agents outlive a killed driver by a minute, looking for their cluster
            self.signal(agents, signal.SIGKILL)
        self.gone(family)

    def strike(self, seed, server):
        """Returns what was done. Raises if the output is not the clean one."""
        draw, kind = random.Random(seed), KINDS[seed % len(KINDS)]
        turn = seed // len(KINDS)
        engine = ENGINES[(seed + turn + 1) % len(ENGINES)] if kind.startswith("kill") else "inline"
        engine = ("processes" if turn % 3 else "ray") if "worker" in kind else engine
        engine = "processes" if "damaged part" in kind else engine  # threads keep their parts in memory
        out, environment = self.folder / f"out-{seed}", {}
        expected, self.extra = self.expected, []
        if "append" in kind:
            expected, self.extra = self.appended, [*self.appending, "--append"]
            shutil.copytree(self.folder / "clean", out)
        elif "takedown" in kind:
            self.extra, expected = self.taken_down
            shutil.copytree(self.folder / "clean", out)
        elif "recipe" in kind:
            self.extra, expected = self.trimming
        elif "chat" in kind:
            self.extra, expected = self.chatting
        elif kind.split()[-1] in CURATING:
            self.extra, expected = self.curating
        with ExitStack() as stack:
            if kind == "storage errors":
                proxy = stack.enter_context(FaultyProxy(server.port))
                out, environment = (
                    f"s3://{server.bucket}/{self.folder.name}-{seed}",
                    server.environment | {"AWS_ENDPOINT_URL": proxy.url},
                )
                outage = draw.randint(30, 350)  # errors that retries cover, then one that they cannot
                proxy.fault = lambda *_: (
                    403 if len(proxy.requests) > outage else draw.choice([429, 503, "drop", "cut", *[None] * 96])
                )
                assert self.start(out, engine, **environment).wait(200) == 1
                assert "denied access" in self.log()
                environment = server.environment
            elif kind == "full disk":
                enlarge = stack.enter_context(small_disk(out, draw.randint(1, 40) << 20))
                assert self.start(out, engine).wait(200) == 1
                assert "The disk is full" in self.log()
                enlarge()
            else:
                self._strike_running(kind, out, engine, draw)
            assert "Traceback" not in self.log()
            resumed_on = ENGINES[(seed + 2 * turn + turn // 3) % len(ENGINES)]
            assert self.start(out, resumed_on, **environment).wait(200) == 0, self.log()
            patch = stack.enter_context(pytest.MonkeyPatch.context())
            for name, value in environment.items():
                patch.setenv(name, value)
            assert _files(out) == expected
            assert not any(file.problem(locate(out)) for file in expected)
            assert not [
                entry
                for entry in locate(out).walk()
                if re.search("/_(work|journal)/", entry.location.url) or ".tmp" in entry.location.name
            ]
        self.extra = []
        shutil.rmtree(out, ignore_errors=True)
        return f"{kind} ({engine}, then {resumed_on})"


def main(count=50, first=0):
    with tempfile.TemporaryDirectory(prefix="shardmill-faults-") as folder, minio(Path(folder, "minio")) as server:
        faults = Faults(Path(folder))
        for seed in range(first, first + count):
            print(f"{seed:3} identical after: {faults.strike(seed, server)}", flush=True)
    print(f"{count} of {count} faults ended in identical bytes.")


if __name__ == "__main__":
    if not (shutil.which("minio") and can_mount()):
        sys.exit("This needs the program minio, and root to mount a small disk.")
    main(*map(int, sys.argv[1:]))
