"""The real `datasets` and `huggingface_hub` clients against the stand-in."""

import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardmill import ShardmillError
from support.hub import TOKEN, Hub
from support.jobs import command, hashes, result, snapshot, texts_of
from support.servers import every

CARD = b"""---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/train-*}
  - {split: test, path: small/test-*}
- config_name: lines
  data_files: lines/*
---
"""


def parquet(texts):
    table = pa.table({"text": texts, "ballast": [os.urandom(3000) for _ in texts]})
    pq.write_table(table, sink := io.BytesIO(), row_group_size=50)
    return sink.getvalue()


@pytest.fixture
def hub(monkeypatch, documents, tmp_path):
    import datasets.config
    from huggingface_hub import HfFileSystem, constants

    with Hub() as hub:
        files = {f"small/train-{at} é.parquet": parquet(documents[at * 100 : (at + 1) * 100]) for at in range(8)}
        lines = gzip.compress("\n".join(json.dumps({"text": text}) for text in documents).encode())
        hub.files = files | {"README.md": CARD, "small/test-0.parquet": parquet(["test"]), "lines/a.jsonl.gz": lines}
        hub.first = hub.commit("team/corpus", hub.files)
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hf")}
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", hub.url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf-datasets")
        monkeypatch.setattr("shardmill.storage.retrying.FIRST_DELAY", 0.002)
        HfFileSystem.clear_instance_cache()
        yield hub


SMALL = {"hub": "team/corpus", "config": "small"}


@pytest.mark.parametrize("config", ["small", "lines"])
def test_a_dataset_gives_the_shards_of_local_parquet_through_faults(hub, job, config):
    expected, faults = hashes(job.run()), every(2, 429, 503, "drop", "cut")
    once = {}
    hub.fault = lambda method, path: (
        faults(method, path) if ".parquet" in path or ".gz" in path else once.pop(method, None)
    )
    once["GET"], hub.store.fault = 503, faults
    manifest = job.run(sources=SMALL | {"config": config})
    assert hashes(manifest) == expected
    assert manifest["inputs"]["source1"]["commit"] == hub.first
    assert hub.faults + hub.store.faults >= 2


@pytest.mark.parametrize("engine", ["inline", "ray"])
def test_a_file_is_resolved_once_for_all_its_units(hub, job, small_units, engine, request):
    if engine == "ray":
        request.getfixturevalue("shared_ray")
    job.run(f"execution.engine={engine}", sources=SMALL)
    assert len(hub.store.requests) > 2 * 8
    assert max(hub.resolves.values()) == 1


def test_addresses_expire_and_resolves_are_rationed(hub, job, short_stretches, monkeypatch):
    expected, hub.store.lifetime, hub.quota = hashes(job.run()), 2, 6
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert hashes(job.run(sources=SMALL)) == expected
    assert hub.rationed
    assert max(hub.resolves.values()) > 1
    assert not any(headers["Authorization"] for _, _, headers in hub.store.requests)
    assert b"Signature" not in b"".join(snapshot(job.out).values())


def test_only_the_needed_files_and_columns_are_fetched(hub, job):
    job.run(sources=SMALL | {"max_documents": 150})
    fetched = {name: size for name, size in hub.sent.items() if name.endswith(".parquet")}
    assert sorted(fetched) == ["small/train-0 é.parquet", "small/train-1 é.parquet"]
    assert all(size < len(hub.files[name]) / 2 for name, size in fetched.items())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"config": "smal"}, "Did you mean 'small'.*lines"),
        ({"config": None}, "several configs.*small, lines"),
        ({"split": "valid"}, "train, test"),
        ({"column": "content"}, "no column 'content'.*text"),
        ({"revision": "v9"}, "no such revision"),
        ({"hub": "team/absent"}, "is not on the Hub"),
    ],
)
def test_wrong_names_list_the_choices(hub, job, change, message):
    with pytest.raises(ShardmillError, match=message):
        job.run(sources=SMALL | change)
    assert not job.out.exists()


def test_a_gated_dataset_needs_the_token_and_stores_it_nowhere(hub, job):
    hub.gated.add("team/corpus")
    with pytest.raises(ShardmillError, match=r"is gated.*HF_TOKEN"):
        job.run(sources=SMALL)
    done = command("run", job.file(SMALL), env=hub.environment | {"HF_TOKEN": TOKEN})
    assert done.returncode == 0, done.stderr
    assert TOKEN.encode() not in b"".join(snapshot(job.out).values()) + (done.stdout + done.stderr).encode()


def test_a_resumed_job_keeps_its_commit(hub, job):
    expected = hashes(job.run(sources=SMALL))
    (job.out / "manifest.json").unlink()
    newer = hub.commit("team/corpus", hub.files | {"small/train-0 é.parquet": parquet(["changed"])})
    assert hashes(job.run(sources=SMALL, out=job.out)) == expected
    assert job.run(sources=SMALL, out=job.out, overwrite=True)["inputs"]["source1"]["commit"] == newer


def test_push_and_load_back(hub, job):
    assert "needs a Hub token" in command("push", job.tokenizer, "team/tokenizer", env=hub.environment).stderr
    done = command("push", job.tokenizer, "team/tokenizer", "--json", env=hub.environment | {"HF_TOKEN": TOKEN})
    assert done.returncode == 0, done.stderr
    assert hub.commits["team/tokenizer"][json.loads(done.stdout)["commit"]] == snapshot(job.tokenizer)
    assert hashes(job.run(tokenizer="team/tokenizer")) == hashes(job.run())


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "title\n1|a,b\n2|c\n", "sep: '|', column_names: [id, text], skiprows: 1"),
        ("a.tsv", 'id\ttext\n1\t"a\n2\tb"\n', "quoting: 3"),
        ("a.json", '{"data": [{"text": "a"}, {"text": "b"}]}', "field: data"),
        ("a.txt", "a\nb", "sample_by: document"),
    ],
)
def test_a_cards_options_give_the_rows_of_datasets(hub, job, name, content, options):
    import datasets

    card = f"---\nconfigs:\n- {{config_name: default, data_files: {name}, {options}}}\n---\n"
    hub.commit("team/options", {"README.md": card.encode(), name: content.encode()})
    job.run("output.shuffle=false", sources={"hub": "team/options"})
    assert texts_of(job.out) == [row["text"] for row in datasets.load_dataset("team/options", streaming=True)["train"]]
    assert result("verify", job.out, "--against-source", 9)["ok"]


def test_an_option_that_cannot_be_followed_is_refused(hub, job):
    card = CARD.replace(b"small\n", b"small\n  filters: [[text, '==', a]]\n")
    hub.commit("team/corpus", hub.files | {"README.md": card})
    with pytest.raises(ShardmillError, match="has the option `filters: "):
        job.run(sources=SMALL)
