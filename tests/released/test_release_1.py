"""The first release's promises hold: the same bytes, the same interface, and its stored jobs go on."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

import shardmill
from support import released
from support.jobs import documents_of, index_of, result
from support.released import CONFIGS, JOBS, STORED, digests

HASHES = json.loads((STORED / "v1/hashes.json").read_text())
INTERFACE = json.loads((STORED / "v1/interface.json").read_text())
# Results that were wrong: lone separators, and samples from the openings of units. A job that was laid out keeps them.
CORRECTED = {"characters", "documents without tokens", "part of a source", "weights", "weights and a total"}


@pytest.mark.parametrize("name", HASHES)
def test_a_config_gives_the_released_bytes(out, name):
    shardmill.run(CONFIGS[name])
    found, released_hashes = digests(out), HASHES[name]
    assert (found == released_hashes) == (name not in CORRECTED)
    assert all(found[path] == released_hashes[path] for path in released_hashes if path.startswith("tokenizer/"))


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_job_resumes_verifies_and_mends(out, name):
    shutil.copytree(STORED / "v1/jobs" / name, out)
    config, expected = CONFIGS[JOBS[name][0]], HASHES[JOBS[name][0]]
    manifest = shardmill.run(config)
    assert digests(out) == expected
    assert result("verify", out, "--against-source", 1000)["compared_with_source"] == len(documents_of(out))

    for file in ("data_train_000001.bin", "index/000002.parquet", "tokenizer/tokenizer.json"):
        (out / file).unlink()
    assert shardmill.run(config)["sources"] == manifest["sources"]
    assert digests(out) == expected


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_job_can_be_overwritten(out, name):
    shutil.copytree(STORED / "v1/jobs" / name, out)
    shardmill.run(CONFIGS["npy"], overwrite=True)
    assert digests(out) == HASHES["npy"]
    assert not [*out.glob("*.bin"), *out.glob("_work")]


@pytest.mark.parametrize("name", ["finished-total", "writing-capped"])
def test_a_stored_job_takes_an_append(out, name):
    shutil.copytree(STORED / "v1/jobs" / name, out)
    config, expected = CONFIGS[JOBS[name][0]], HASHES[JOBS[name][0]]
    shardmill.run(config)
    later = config | {"sources": [released.WEB, released.TABLE], "phases": [{"name": "rest", "weights": {"web": 1}}]}
    manifest = shardmill.run(later, "output.total_tokens=null", append=True)
    assert expected.items() <= digests(out).items()
    rows = [(row["file"], row["row"]) for row in index_of(out)]
    assert len(set(rows)) == len(rows)
    assert "not_needed" not in manifest["sources"]["web"]["skipped"]
    assert manifest["sources"]["web"]["rows"] == pq.read_table("input/web").num_rows

    appended = digests(out)
    for file in out.glob("*.bin"):
        file.unlink()
    shardmill.run(later, "output.total_tokens=null")
    assert digests(out) == appended
    assert result("verify", out, "--against-source", 1000)["ok"]


def test_a_stored_job_with_a_lost_layout_is_not_mended_with_another(out):
    shutil.copytree(STORED / "v1/jobs/finished-total", out)
    for file in ("_layout", "data_train_000001.bin"):
        (out / file).unlink()
    for _ in range(2):
        with pytest.raises(shardmill.ShardmillError, match="_layout is lost"):
            shardmill.run(CONFIGS["weights and a total"])


def test_a_stored_job_knows_a_copy_of_its_input(out):
    shutil.copytree(STORED / "v1/jobs/writing-total", out)
    shutil.copytree("input", "copy")
    shardmill.run(CONFIGS["weights and a total"], "sources.web.path=copy/web")
    assert digests(out) == HASHES["weights and a total"]


def test_the_interface_only_grows():
    now = released.interface()
    assert set(INTERFACE["names"]) <= set(now["names"])
    assert (INTERFACE["keys"] | {"execution.engine": "'auto'"}).items() <= now["keys"].items()  # it changes no byte
    for command, flags in INTERFACE["flags"].items():
        assert set(flags) <= set(now["flags"][command]), command
    for name, old in INTERFACE["callables"].items():
        new = now["callables"][name]
        positional = [one for one in old if one[1] == "POSITIONAL_OR_KEYWORD"]
        assert new[: len(positional)] == positional, name
        assert all(one in new or one[0] == "position_ids" for one in old), name  # which masks now turn on
        assert all(one in old or one[2] != "required" or one[1].startswith("VAR") for one in new), name
