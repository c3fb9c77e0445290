"""A stored job with cuts, copies, groups, joined documents and a takedown goes on in every release."""

import json
import shutil

import shardmill
from support.jobs import index_of, result
from support.released import STORED, TRIMMED, digests


def test_a_stored_job_verifies_mends_and_keeps_its_takedown(out):
    expected = digests(shutil.copytree(STORED / "v5/taken-down", out))
    assert result("verify", out, "--against-source", 1000)["ok"]
    for pattern in ("data_*", "index/*"):
        for file in out.glob(pattern):
            file.unlink()
        shardmill.run(TRIMMED)
        assert digests(out) == expected
    (takedown,) = json.loads((out / "takedowns.json").read_text())["takedowns"]
    manifest = shardmill.run(TRIMMED, overwrite=True)
    assert manifest["sources"]["web"]["skipped"]["taken_down"] == 1
    assert takedown["id"] not in {row["id"] for row in index_of(out)}
