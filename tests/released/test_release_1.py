"""The first release's promises hold: the same tokens, the same interface, and its stored jobs go on."""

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
FINISHED = [name for name in JOBS if name.startswith("finished")]


@pytest.mark.parametrize("name", HASHES)
def test_a_config_gives_the_released_tokenizer_and_unshuffled_the_released_bytes(out, name):
    shardmill.run(CONFIGS[name])
    found, is_shuffled = digests(out), CONFIGS[name]["output"].get("shuffle", True)
    assert all(
        found[path] == digest
        for path, digest in HASHES[name].items()
        if path.startswith("tokenizer/") or not is_shuffled
    )


def test_a_config_gives_the_released_documents(out):
    shardmill.run(CONFIGS[JOBS["finished"][0]])
    assert sorted(documents_of(out)) == sorted(documents_of(STORED / "v1/jobs/finished"))


@pytest.mark.parametrize("name", FINISHED)
def test_a_stored_job_verifies_and_mends(out, name):
    shutil.copytree(STORED / "v1/jobs" / name, out)
    config, expected = CONFIGS[JOBS[name][0]], HASHES[JOBS[name][0]]
    manifest = shardmill.run(config)
    assert digests(out) == expected
    assert result("verify", out, "--against-source", 1000)["compared_with_source"] == len(documents_of(out))

    for pattern in ("*_000001.bin", "index/*", "*.bin", "tokenizer/tokenizer.json"):
        for file in out.glob(pattern):
            file.unlink()
        assert shardmill.run(config)["sources"] == manifest["sources"]
        assert digests(out) == expected


@pytest.mark.parametrize("name", sorted(JOBS.keys() - FINISHED))
def test_an_unfinished_job_starts_again(out, name, caplog):
    shardmill.run(config := CONFIGS[JOBS[name][0]], "output.path=fresh")
    shutil.copytree(STORED / "v1/jobs" / name, out)
    shardmill.run(config)
    assert "starts again" in caplog.text
    assert digests(out) == digests(out.with_name("fresh"))
    assert not (out / "_work").exists()


@pytest.mark.parametrize("name", JOBS)
def test_a_stored_job_can_be_overwritten(out, name):
    shutil.copytree(STORED / "v1/jobs" / name, out)
    shardmill.run(CONFIGS["npy"], overwrite=True)
    shardmill.run(CONFIGS["npy"], "output.path=fresh")
    assert digests(out) == digests(out.with_name("fresh"))
    assert not [*out.glob("*.bin"), *out.glob("_work")]


@pytest.mark.parametrize("name", ["finished-total"])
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
    for file in (*out.glob("*.bin"), *out.glob("index/*"), out / "_layout.1"):
        file.unlink()
    shardmill.run(later, "output.total_tokens=null")
    assert digests(out) == appended
    assert result("verify", out, "--against-source", 1000)["ok"]


def test_a_stored_job_with_a_lost_layout_is_mended_only_from_its_index(out):
    shutil.copytree(STORED / "v1/jobs/finished-total", out)
    for file in ("_layout", "data_train_000001.bin"):
        (out / file).unlink()
    shardmill.run(CONFIGS["weights and a total"])
    assert digests(out) == HASHES["weights and a total"]
    (out / "index/000001.parquet").unlink()
    with pytest.raises(shardmill.ShardmillError, match="_layout is lost"):
        shardmill.run(CONFIGS["weights and a total"])


def test_a_stored_job_knows_a_copy_of_its_input(out):
    shutil.copytree(STORED / "v1/jobs/finished-total", out)
    shutil.copytree("input", "copy")
    (out / "data_train_000001.bin").unlink()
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
