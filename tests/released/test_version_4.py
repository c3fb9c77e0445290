"""A stored job whose `_layout` has only accounts goes on in every release. Mending its index needs the same order."""

import shutil

import shardmill
from support.jobs import result
from support.released import APPENDED, STORED, VERSION_4, digests


def test_a_stored_job_verifies_mends_and_takes_an_append(out):
    expected = digests(shutil.copytree(STORED / "v4/appended", out))
    assert result("verify", out, "--against-source", 1000)["ok"]
    for pattern in ("data_*", "index/*", "_layout*"):
        for file in out.glob(pattern):
            file.unlink()
        shardmill.run(APPENDED, *VERSION_4)
        assert digests(out) == expected
    shardmill.run(APPENDED | {"phases": [{"name": "rest", "weights": {"web": 1}}]}, *VERSION_4, append=True)
    assert expected.items() < digests(out).items()
