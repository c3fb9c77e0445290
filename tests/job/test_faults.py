"""A few of the faults that scripts/faults strikes, and polite requests to stop."""

import signal

import pytest

from support.faults import KINDS, Faults, can_mount
from support.jobs import need
from support.servers import wait_until


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    return Faults(tmp_path_factory.mktemp("faults"))


@pytest.mark.parametrize(
    "kind",
    [
        "kill the driver in write",
        "kill the driver of an append in write",
        "kill the worker in encode",
        "kill the driver in match",
        "full disk",
        KINDS[-1],
    ],
)
def test_a_fault_ends_in_the_same_bytes(faults, kind):
    need(kind != "full disk" or can_mount(), "root, to mount a small disk")
    assert faults.strike(KINDS.index(kind), server=None).startswith(kind)


@pytest.mark.parametrize(("number", "engine"), [(signal.SIGINT, "inline"), (signal.SIGTERM, "ray")])
def test_a_signal_stops_the_job_and_all_its_processes(faults, tmp_path, number, engine):
    process = faults.start(tmp_path, engine)
    family = faults.reach(process, tmp_path, "count", 2)
    process.send_signal(number)
    faults.signal(family, signal.SIGCONT)
    assert process.wait(60) == 128 + number
    faults.gone(family)
    assert faults.log().endswith("run the same command to resume.\n")
    assert "Traceback" not in faults.log()


def test_a_signal_while_ray_starts_leaves_no_process(faults, tmp_path):
    process = faults.start(tmp_path, "ray")
    wait_until(lambda: len(process.children(recursive=True)) >= 4, 100, "Ray's agents")
    family = process.children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 128 + signal.SIGINT
    faults.gone(family)
