"""`engine: auto`, and what one machine does differently."""

import os
import subprocess
import sys

import pytest

import shardmill
from shardmill.job import engine_choice
from shardmill.job.setting import Job
from shardmill.job.tokenizers import read_recipe
from support.jobs import hashes


@pytest.mark.parametrize(
    ("steps", "workers", "address", "expected"),
    [
        ([], 2, "", "inline"),
        (["python_format"], 8, "", "ray"),
        (["python_format"], 1, "", "inline"),
        ([], 2, "auto", "ray"),
    ],
)
def test_auto_takes_a_cluster_or_the_faster(job, monkeypatch, tmp_path, steps, workers, address, expected):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    config = shardmill.load_config(job.config(tokenizer={"train": {"steps": steps}}, execution={"workers": workers}))
    with Job.started(config) as started:
        inputs = [catalog.input for catalog in started.open_catalogs()]
        assert engine_choice.choose_engine(config, inputs, read_recipe(started), 0).engine == expected


def test_auto_attaches_to_the_programs_ray_and_says_so(job, shared_ray, caplog):
    assert hashes(job.run("execution.engine=auto")) == hashes(job.run())
    assert "engine  ray, because this program has started Ray" in caplog.text


def test_one_process_keeps_its_parts_off_s3(job, s3, proxy, caplog):
    assert hashes(job.run(out=f"{s3}/out")) == hashes(job.run())
    assert not [path for _, path, _ in proxy.requests if path.endswith(".part")]
    assert not os.path.exists(caplog.text.partition("parts are kept in ")[2].partition(". ")[0] or ".")


def test_a_node_compiles_each_kernel_once(job, tmp_path):
    program = "import shardmill, sys; shardmill.Tokenizer.load(sys.argv[1]).encode('a b')"
    environment = os.environ | {"SHARDMILL_CACHE": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", program, job.tokenizer]
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = "".join(worker.communicate()[0] for worker in workers)
    assert (printed.count("data saved"), printed.count("data loaded")) == (2, 2)
