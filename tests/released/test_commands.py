"""Outputs of earlier formats can be searched, and have documents taken down."""

import shutil

import pytest

from support.jobs import index_of, result
from support.released import STORED


@pytest.mark.parametrize("stored", ["v1/jobs/finished", "v2/appended", "v3/curated", "v4/appended"])
def test_a_stored_output_gives_up_a_document(out, stored):
    shutil.copytree(STORED / stored, out)
    row = max((row for row in index_of(out) if row["id"]), key=lambda row: row["length"])

    def holders():
        return {one["id"] for one in result("search", out, "--regex", r"\w+", "--limit", 10_000)["matches"]}

    assert row["id"] in holders()
    (listed := out.parent / "ids.txt").write_text(row["id"])
    assert result("remove", out, "--ids", listed, "--reason", "a test")["removed"] == [row["id"]]
    assert row["id"] not in holders()
    assert result("verify", out)["ok"]
