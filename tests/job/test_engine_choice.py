"""`engine: auto`, and what one machine does differently."""

import os
import socket
import subprocess
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import shardmill
from shardmill.engines import Load, make_engine, ray_session
from shardmill.job import engine_choice
from shardmill.job.setting import Job
from shardmill.job.tokenizers import read_recipe
from support import tasks
from support.jobs import hashes


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", "")
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))

    def engine(file):
        with Job.started(config := shardmill.load_config(file)) as started:
            inputs = [catalog.input for catalog in started.open_catalogs()]
            return engine_choice.choose_engine(config, inputs, read_recipe(started), 0).engine

    return engine


@pytest.mark.parametrize(
    ("steps", "workers", "address", "expected"),
    [
        ([], 2, "", "inline"),
        (["python_format"], 8, "", "processes"),
        (["python_format"], 1, "", "inline"),
        ([], 2, "auto", "ray"),
    ],
)
def test_auto_takes_a_cluster_or_the_faster(job, chosen, monkeypatch, steps, workers, address, expected):
    monkeypatch.setenv("RAY_ADDRESS", address)
    assert chosen(job.config(tokenizer={"train": {"steps": steps}}, execution={"workers": workers})) == expected


def test_a_cluster_that_was_killed_is_passed_over(job, chosen, monkeypatch, tmp_path):
    (tmp_path / "ray").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as head:
        (tmp_path / "ray/ray_current_cluster").write_text(f"127.0.0.1:{head.getsockname()[1]}")
        assert chosen(job.config(execution={})) == "ray"
    assert chosen(job.config(execution={})) == "inline"
    addresses = []
    ray = SimpleNamespace(is_initialized=lambda: False, init=lambda address, **_: addresses.append(address))
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(ray_session, "_lean_start", nullcontext)
    monkeypatch.setattr("shardmill.stopping.last_resorts", [])
    ray_session.RaySession().open()
    assert addresses == ["local"]


@pytest.mark.parametrize(
    ("name", "expected"), [("openai-community/gpt2", "inline"), ("google-t5/t5-small", "processes")]
)
def test_auto_knows_which_conversations_need_the_library(job, chosen, monkeypatch, tmp_path, name, expected):
    monkeypatch.setattr(engine_choice, "rough_text_bytes", lambda _: 100e6)
    (file := tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "assistant", "content": "a"}]}')
    sources = [{"path": str(file), "messages": "messages"}]
    assert chosen(job.config(sources=sources, tokenizer=name, execution={"workers": 2})) == expected


def test_auto_attaches_to_the_programs_ray_and_says_so(job, shared_ray, caplog):
    assert hashes(job.run("execution.engine=auto")) == hashes(job.run())
    assert "engine  ray, because this program has started Ray" in caplog.text


def test_processes_give_the_same_bytes_and_survive_a_crash(job, small_units, tmp_path):
    settings = {"tokenizer": {"train": {"vocab_size": 400}}, "dedup": "exact"}
    assert hashes(job.run("execution.engine=processes", **settings)) == hashes(job.run(**settings))
    with make_engine("processes") as engine:
        outcomes = dict(engine.map(tasks.die_on_poison, ["a", "poison"], 2, Load()))
    assert outcomes[0] == "a" and "poison has killed its worker" in str(outcomes[1])


def test_one_process_keeps_its_parts_off_s3(job, s3, proxy, caplog, monkeypatch):
    monkeypatch.setattr("shardmill.job.flow.memory", lambda: 0)
    assert hashes(job.run(out=f"{s3}/out")) == hashes(job.run())
    assert not [path for _, path, _ in proxy.requests if path.endswith(".part")]
    assert not os.path.exists(caplog.text.partition("memory wait in ")[2].partition(". ")[0] or ".")


def test_a_node_compiles_each_kernel_once(job, tmp_path):
    program = "import shardmill, sys; shardmill.Tokenizer.load(sys.argv[1]).encode('a b')"
    environment = os.environ | {"SHARDMILL_CACHE": str(tmp_path / "cache"), "NUMBA_DEBUG_CACHE": "1"}
    command = [sys.executable, "-c", program, job.tokenizer]
    workers = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    printed = "".join(worker.communicate()[0] for worker in workers)
    assert (printed.count("data saved"), printed.count("data loaded")) == (2, 2)
