"""Stored jobs with a holdout, phases and an append go on in every release."""

import shutil

import shardmill
from support.jobs import index_of, result
from support.released import APPENDED, PHASED, STORED, digests


def test_a_stored_job_is_mended_and_appended_to(out):
    expected = digests(shutil.copytree(STORED / "v2/appended", out))
    assert len(shardmill.open_shards(out, phase="late")) == 800
    for pattern in ("*.bin", "index/*"):
        for file in out.glob(pattern):
            file.unlink()
        shardmill.run(APPENDED)
        assert digests(out) == expected
    manifest = shardmill.run(APPENDED | {"phases": [{"name": "rest", "weights": {"web": 1}}]}, append=True)
    assert expected.items() <= digests(out).items()
    rows = [(row["file"], row["row"]) for row in index_of(out) if row["source"] == "web"]
    assert len(set(rows)) == len(rows) and "not_needed" not in manifest["sources"]["web"]["skipped"]
    assert result("verify", out, "--against-source", 1000)["ok"]


def test_an_unfinished_job_starts_again(out):
    shutil.copytree(STORED / "v2/writing", out)
    assert shardmill.run(PHASED)["shards"] == shardmill.run(PHASED, "output.path=fresh")["shards"]
