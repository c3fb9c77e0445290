"""Against a real MinIO."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import shardmill
from shardmill import ShardmillError
from shardmill.storage import claims, locate
from support.jobs import command, hashes
from support.servers import SECRET_KEY, every


def upload(folder, place):
    for file in folder.iterdir():
        locate(f"{place}/{file.name}").write(file.read_bytes())


def test_input_tokenizer_work_and_output_through_faults(job, s3, proxy, small_units, monkeypatch):
    monkeypatch.setattr("shardmill.job.local_work.ROOM", float("inf"))
    expected, local = job.run(), shardmill.open_shards(job.out)
    upload(job.corpus, f"{s3}/in put é")
    upload(job.tokenizer, f"{s3}/tokenizer")
    proxy.fault = every(5, 429, 503, "drop", "cut")
    manifest = job.run(sources={"path": f"{s3}/in put é/*.parquet"}, tokenizer=f"{s3}/tokenizer", out=f"{s3}/out")
    assert hashes(manifest) == hashes(expected)
    assert proxy.faults > 50
    assert (shardmill.open_shards(f"{s3}/out")[:] == local[:]).all()
    stored = {entry.location.url: entry.location.read() for entry in locate(f"{s3}/out").walk()}
    assert not [url for url in stored if "/_work/" in url or "_claim" in url]
    assert SECRET_KEY.encode() not in b"".join(stored.values())


def test_a_job_that_loses_its_access_resumes_to_the_same_bytes(job, s3, proxy, small_units, caplog, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 0.1)  # the denied run cannot remove its claim
    monkeypatch.setattr("shardmill.job.local_work.ROOM", float("inf"))  # as if the disk were too small
    monkeypatch.setattr("shardmill.job.flow.memory", lambda: 0)
    expected = hashes(job.run())
    parts = []

    def deny_after_five_parts(method, path):
        if method == "PUT" and path.endswith(".encoded"):
            parts.append(path)
        return 403 if len(parts) > 5 and path not in parts[:5] else None

    proxy.fault = deny_after_five_parts
    with pytest.raises(ShardmillError, match="denied access"):
        job.run(out=f"{s3}/out")
    proxy.fault = lambda *_: None
    assert hashes(job.run(out=f"{s3}/out")) == expected
    assert int(re.findall(r"(\d+) reused", caplog.text)[-1]) >= 5
    assert not [entry for entry in locate(f"{s3}/out").walk() if "/_work/" in entry.location.url]


def test_reads_of_windows_are_cached(job, s3, proxy):
    job.run(out=f"{s3}/out")
    stream = shardmill.open_shards(f"{s3}/out")
    proxy.requests.clear()
    assert [len(stream[at : at + 64]) for at in range(0, 6400, 64)] == [64] * 100
    assert len(proxy.requests) == 1


def test_each_place_has_its_own_storage(job, s3, minio_server, monkeypatch, tmp_path):
    minio_server.client.create_bucket(Bucket="public")
    rights = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": ["s3:GetObject", "s3:ListBucket"],
        "Resource": ["arn:aws:s3:::public", "arn:aws:s3:::public/*"],
    }
    minio_server.client.put_bucket_policy(
        Bucket="public", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rights]})
    )
    upload(job.corpus, "s3://public/in")
    keys = "\n".join(f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"))
    (tmp_path / "credentials").write_text(f"[writer]\n{keys}\n")
    for name in minio_server.environment:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    source = {"path": "s3://public/in", "storage": {"endpoint_url": minio_server.url, "anonymous": True}}
    where = f"output.storage.endpoint_url={minio_server.url}"
    assert hashes(job.run(where, "output.storage.profile=writer", sources=source, out=f"{s3}/out")) == hashes(job.run())
    with pytest.raises(ShardmillError, match="denied access"):
        job.run(where, "output.storage.anonymous=true", sources=source, out="s3://public/out")
    with pytest.raises(ShardmillError, match="No S3 credentials"):
        job.run(where, sources=source, out=f"{s3}/other")


def test_a_missing_bucket_is_named(job, s3):
    with pytest.raises(ShardmillError, match=r"bucket of s3://absent/out.* does not exist"):
        job.run(out="s3://absent/out")


def test_listings_are_paged(s3):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: locate(f"{s3}/{number}").write(b""), range(1010)))
    assert len(list(locate(s3).walk())) == 1010


def test_multipart_uploads_complete_or_are_aborted(s3, proxy, minio_server, monkeypatch):
    monkeypatch.setattr("shardmill.storage.s3.PART_BYTES", 5 << 20)
    data, file = os.urandom(22 << 20), locate(f"{s3}/large")
    proxy.fault = every(3, 503, "drop", "cut")
    file.write(data)
    assert file.read() == data
    assert file.stat().version.endswith("-5")
    proxy.fault = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(ShardmillError, match="denied"):
        file.write(data[::-1])
    assert file.read(0, 99) == data[:99]
    assert not minio_server.client.list_multipart_uploads(Bucket=minio_server.bucket).get("Uploads")


def test_a_live_claim_blocks_and_a_dead_one_does_not(s3, monkeypatch):
    monkeypatch.setattr(claims, "BEAT", 0.1)
    monkeypatch.setattr(claims, "PATIENCE", 1.5)
    folder = locate(s3)
    with claims.claim(folder), pytest.raises(ShardmillError, match="Another run is writing"), claims.claim(folder):
        pass
    (folder / claims.NAME).write(b'{"run": "killed", "machine": "elsewhere", "process": 1}')
    with claims.claim(folder):
        assert b"killed" not in (folder / claims.NAME).read()


def test_the_commands_work_on_s3(job, s3):
    upload(job.corpus, f"{s3}/in")
    config = job.file({"path": f"{s3}/in"}, f"{s3}/out")
    shardmill.run(config)
    out = f"{s3}/out"
    for arguments, key in (
        (["plan", config], "shards"),
        (["verify", out, "--against-source", 5], "compared_with_source"),
        (["inspect", out, "--position", 5], "places"),
        (["report", out], "samples"),
        (["compare", f"{out}/tokenizer", "--on", config], "sources"),
    ):
        done = command(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout)[key]


def test_files_are_deleted_in_batches_and_an_overwrite_moves_its_own(job, s3, proxy):
    job.run("output.shard_tokens=5k", out=f"{s3}/out")
    proxy.requests.clear()
    manifest = job.run("name=new", "output.shard_tokens=200k", out=f"{s3}/out", overwrite=True)
    assert sum(method == "DELETE" for method, _, _ in proxy.requests) < 20
    found = {locate(f"{s3}/out").relative(entry.location) for entry in locate(f"{s3}/out").walk()}
    assert {path for path in found if path.endswith(".bin")} == {one["files"][0]["path"] for one in manifest["shards"]}


def test_a_store_that_ignores_ranges_is_named(s3, monkeypatch):
    (file := locate(f"{s3}/a.txt")).write(b"0123456789")
    call = type(file).call
    monkeypatch.setattr(type(file), "call", lambda self, method, Range=None, **others: call(self, method, **others))
    with pytest.raises(ShardmillError, match="ignores requests for a range"):
        file.read(2, 4)
