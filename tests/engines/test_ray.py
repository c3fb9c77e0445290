"""The Ray engine, on one shared Ray."""

import json
import os
import pwd
import re
import subprocess
import sys

import pytest

from shardmill import ShardmillError
from shardmill.engines import Load, make_engine
from shardmill.engines.ray_engine import bundle_size
from shardmill.engines.worker import Setting, versions_of
from shardmill.storage import locate
from support import tasks
from support.jobs import ROOT, command, hashes, snapshot


def test_ray_gives_the_inline_engines_bytes_and_leaves_its_cluster_running(shared_ray, job, small_units):
    import ray

    outputs = []
    for engine in ("inline", "ray"):
        job.run(f"execution.engine={engine}", tokenizer={"train": {"vocab_size": 700, "sample_bytes": "200k"}})
        outputs.append(
            {name: data for name, data in snapshot(job.out).items() if name not in ("manifest.json", "_job.json")}
        )
    assert outputs[0] == outputs[1]
    assert ray.is_initialized()


LEAN_START = """
import sys, psutil
from shardmill.engines.ray_session import RaySession
(session := RaySession()).open()
scripts = {word.rpartition("/")[2] for child in psutil.Process().children(True) for word in child.cmdline()}
print(sorted(scripts & {"dashboard.py", "monitor.py", "raylet"}), "ray.data" in sys.modules)
print("ray.dashboard.optional_deps" in sys.modules)
session.close()
"""


def test_the_changes_to_a_private_rays_start_take_hold():
    done = subprocess.run([sys.executable, "-c", LEAN_START], capture_output=True, text=True)
    assert done.stdout == "['raylet'] True\nFalse\n", done.stderr


def test_the_oldest_ray_that_is_allowed(job, tmp_path):
    oldest = re.search(r'"ray\[data\]>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "old", f"ray=={oldest}"]
    subprocess.run(
        [sys.executable, "-m", "pip", *install], check=True, env=os.environ | {"HOME": pwd.getpwuid(os.getuid()).pw_dir}
    )
    environment = {"PYTHONPATH": str(tmp_path / "old")}
    program = f"{LEAN_START}print(sys.modules['ray'].__version__)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, env=os.environ | environment)
    assert done.stdout.startswith("['raylet']") and oldest in done.stdout, done.stderr
    config = job.file(tokenizer={"train": {"vocab_size": 400}})
    done = command("run", config, "execution.engine=ray", "--json", env=environment)
    assert hashes(json.loads(done.stdout)) == hashes(job.run(tokenizer={"train": {"vocab_size": 400}})), done.stderr


def test_a_ray_dataset_as_a_source(shared_ray, job, documents):
    import ray.data

    dataset = ray.data.from_items([{"text": text} for text in ["unwanted", *documents]], override_num_blocks=5)
    assert hashes(job.run(sources={"dataset": dataset.filter(lambda row: row["text"] != "unwanted")})) == hashes(
        job.run()
    )


def test_s3_settings_reach_workers_that_started_without_them(shared_ray, job, s3):
    assert hashes(job.run("execution.engine=ray", out=f"{s3}/out")) == hashes(job.run())


def test_a_restarted_actor_gets_the_broadcast_again(shared_ray, tmp_path):
    marks = [str(tmp_path / "once")]
    assert list(make_engine("ray").map(tasks.die_once, marks, 1, Load(pooled=True))) == [(0, marks[0])]


def test_a_task_that_keeps_killing_its_worker_is_named(shared_ray):
    outcomes = dict(make_engine("ray").map(tasks.die_on_poison, ["a", "poison", "b"], 3, Load()))
    assert (outcomes[0], outcomes[2]) == ("a", "b")
    assert "poison has killed its worker 8 times" in str(outcomes[1])


@pytest.mark.parametrize("engine", ["inline", "ray"])
def test_an_unexpected_error_names_its_task(shared_ray, engine):
    outcomes = dict(make_engine(engine).map(tasks.invert, [2, 0], 2, Load()))
    assert outcomes[0] == 0.5
    assert "Work on 0 failed: ZeroDivisionError" in str(outcomes[1])


@pytest.mark.parametrize(
    ("units", "cores", "size"), [(30, 2, 1), (320, 2, 10), (10**6, 2, 64), (3000, 2000, 1), (10**6, 2000, 125)]
)
def test_bundles_leave_no_core_idle(units, cores, size):
    assert bundle_size(units, cores) == size


def test_a_node_that_differs_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    (probe := locate(tmp_path / "probe")).write(b"seen")
    files, versions = (probe.stat(),), versions_of(["tokenizers"])
    Setting({}, versions, files).adopt("n1")
    with pytest.raises(ShardmillError, match=r"n1 has tokenizers .* the driver has 0\.1"):
        Setting({}, versions | {"tokenizers": "0.1"}, files).adopt("n1")
    probe.delete()
    with pytest.raises(ShardmillError, match=r"n1 does not see the same.*s3://"):
        Setting({}, versions, files).adopt("n1")


def test_one_cpu_without_a_config_file_and_without_chatter(job, tmp_path):
    arguments = ["--input", f"{job.corpus}/*.parquet", "--tokenizer", job.tokenizer, "--output", tmp_path / "out"]
    done = command(
        "run",
        *arguments,
        "output.shard_tokens=30k",
        "execution.engine=ray",
        env={"RAY_OVERRIDE_RESOURCES": '{"CPU": 1}'},
    )
    assert {line.split()[0] for line in done.stderr.splitlines()} == {"encode"}, done.stderr
    assert "tokens/s" in done.stderr
    manifest = job.run()
    assert f"{manifest['tokens']:,}" in done.stdout
    assert (tmp_path / "out/data_train_000002.bin").read_bytes() == (job.out / "data_train_000002.bin").read_bytes()
