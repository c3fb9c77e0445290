"""Stored jobs with curation, masks and packed rows go on in every release."""

import shutil

import pytest

import shardmill
from support.curation import removed_rows
from support.jobs import index_of, result
from support.released import STORED, TALK, VERSION_3, config, digests


@pytest.mark.parametrize("name", ["curated", "packed"])
def test_a_stored_job_verifies_and_mends(out, name):
    expected, (_, settings) = digests(STORED / "v3" / name), VERSION_3[name]
    shutil.copytree(STORED / "v3" / name, out)
    assert result("verify", out, "--against-source", 1000)["ok"]
    for pattern in ("data_*", "index/*", "removed/*"):
        for file in out.glob(pattern):
            file.unlink()
        shardmill.run(settings)
        assert digests(out) == expected


@pytest.mark.parametrize("name", ["curated", "documents"])
def test_stored_signatures_still_match(out, name):
    earlier = STORED / "v3" / name
    assert result("inspect", earlier, "--removed")["reasons"]["duplicate"] > 0
    shardmill.curate(config([TALK]) | {"dedup": {"against": earlier}})
    held = index_of(earlier) if name == "curated" else range(result("verify", earlier)["documents"])
    assert len({row["matched_row"] for row in removed_rows(out) if row["reason"] == "duplicate:earlier"}) == len(held)
