"""Stored jobs with a holdout, phases and an append go on in every release."""

import shutil

import pytest

import shardmill
from support.jobs import result
from support.released import APPENDED, PHASED, STORED, digests


@pytest.mark.parametrize("name", ["writing", "appended", None])
def test_a_stored_job_resumes_is_appended_to_and_mends(out, name):
    expected = digests(STORED / "v2/appended")
    if name:
        shutil.copytree(STORED / "v2" / name, out)
    shardmill.run(PHASED if name != "appended" else APPENDED)
    assert shardmill.run(APPENDED, append=True)["format_version"] == 2
    assert digests(out) == expected
    assert len(shardmill.open_shards(out, phase="late")) == 800
    for file in out.glob("*.bin"):
        file.unlink()
    shardmill.run(APPENDED)
    assert digests(out) == expected
    assert result("verify", out, "--against-source", 1000)["ok"]
