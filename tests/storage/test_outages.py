"""Storage that is busy, away or stricter than it looks; and stopping while it is."""

import os
import signal
import subprocess
import sys
import time
import types

import pytest

from shardmill import ShardmillError
from shardmill.engines.ray_session import RaySession
from shardmill.engines.worker import Setting
from shardmill.storage import Access, claims, locate, retrying
from support.jobs import command, hashes, write_parquet
from support.servers import ACCESS_KEY, SECRET_KEY, wait_until


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code></Error>".encode()


def test_throttling_outlasts_any_number_of_attempts(s3, proxy, monkeypatch, caplog):
    for name, value in {"LONGEST_DELAY": 0.002, "PATIENCE": 0.01, "QUIET": 0}.items():
        monkeypatch.setattr(retrying, name, value)
    answer = proxy.answer
    proxy.answer = lambda *request: refusal(503, "SlowDown") if len(proxy.requests) < 50 else answer(*request)
    locate(f"{s3}/a").write(b"a")
    assert len(proxy.requests) == 50
    assert "it asks for fewer requests" in caplog.text


def test_an_outage_has_one_deadline(job, s3, proxy, monkeypatch, caplog, small_units):
    for name, value in {"PATIENCE": 1, "QUIET": 0}.items():
        monkeypatch.setattr(retrying, name, value)
    monkeypatch.setattr(claims, "PATIENCE", 0.1)
    proxy.fault = lambda *_: "drop" if len(proxy.requests) > 40 else None
    with pytest.raises(ShardmillError, match="S3 failed"):
        job.run(out=f"{s3}/out")
    assert "Waiting for s3://bucket" in caplog.text
    assert not any(method == "DELETE" for method, _, _ in proxy.requests[41:])  # no cleaning up waited again
    proxy.fault = lambda *_: None
    assert hashes(job.run(out=f"{s3}/out")) == hashes(job.run())


def test_expired_credentials_are_named(s3, proxy):
    proxy.answer = lambda *_: refusal(400, "ExpiredToken")
    with pytest.raises(ShardmillError, match="have expired"):
        locate(f"{s3}/a").stat()


def test_a_failed_fetch_of_credentials_is_tried_again(s3, monkeypatch, tmp_path):
    keys = f'{{"Version": 1, "AccessKeyId": "{ACCESS_KEY}", "SecretAccessKey": "{SECRET_KEY}"}}'
    (tmp_path / "fetch").write_text(f"mkdir {tmp_path}/tried && exit 1\necho '{keys}'\n")
    (tmp_path / "config").write_text(f"[profile flaky]\ncredential_process = sh {tmp_path}/fetch\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    locate(f"{s3}/a", Access(profile="flaky")).write(b"a")
    assert (tmp_path / "tried").exists()


@pytest.mark.parametrize(
    ("driver", "node", "expected"),
    [
        (("d", "token"), ("n", None), ("n", None)),
        (("d", "token"), None, ("d", "token")),
        (("d", None), ("n", "t"), ("d", None)),
    ],
)
def test_a_session_token_gives_way_to_a_nodes_own_credentials(monkeypatch, driver, node, expected):
    def variables(key, token):
        return {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": key} | (
            {"AWS_SESSION_TOKEN": token} if token else {}
        )

    monkeypatch.setattr(os, "environ", dict(os.environ) | (variables(*node) if node else {}))
    Setting(variables(*driver), {}, ())._adopt_environment()
    assert (os.environ["AWS_ACCESS_KEY_ID"], os.environ.get("AWS_SESSION_TOKEN")) == expected


def test_the_requester_pays_for_every_request(job, s3, proxy):
    job.run("output.storage.requester_pays=true", out=f"{s3}/out")
    assert {headers["x-amz-request-payer"] for _, _, headers in proxy.requests} == {"requester"}


@pytest.mark.parametrize("kind", ["obeys", "ignores", "refuses"])
def test_a_service_without_conditional_writes_is_warned_of(s3, proxy, caplog, kind):
    answer = proxy.answer

    def lacking(method, path, headers, body):
        if kind == "obeys" or not (headers["If-None-Match"] or headers["If-Match"]):
            return answer(method, path, headers, body)
        return (200, {"ETag": '"a"'}, b"") if kind == "ignores" else refusal(501, "NotImplemented")

    proxy.answer = lacking
    with claims.claim(locate(s3)):
        assert ("ignores conditional writes" in caplog.text) == (kind != "obeys")


def test_unfinished_uploads_are_found_past_the_first_page(s3, proxy):
    def page(method, path, headers, body):
        if method == "DELETE":
            return 204, {}, b""
        upload = f"<Upload><Key>{locate(s3).key}/a</Key><UploadId>late</UploadId></Upload>"
        more = (
            "<IsTruncated>true</IsTruncated><NextKeyMarker>k</NextKeyMarker><NextUploadIdMarker>u</NextUploadIdMarker>"
        )
        return 200, {}, f"<Result>{upload if 'key-marker=k' in path else more}</Result>".encode()

    proxy.answer = page
    locate(s3).tidy(lambda name: True)
    assert proxy.requests[-1][1].endswith("/a?uploadId=late")


def stops_on_sigterm(config, ready):
    """The wait is far longer than the five seconds promised, and far shorter than what the job waits for."""
    with (log := config.with_suffix(".log")).open("w") as file:
        process = subprocess.Popen([sys.executable, "-m", "shardmill", "run", config], stderr=file)
    try:
        wait_until(lambda: ready(log.read_text()))
        time.sleep(0.5)
        process.send_signal(signal.SIGTERM)
        assert process.wait(15) == 128 + signal.SIGTERM
    finally:
        process.kill()
    assert log.read_text().endswith("run the same command to resume.\n")


def test_a_signal_stops_a_run_whose_storage_hangs(job, s3, proxy):
    proxy.fault = lambda *_: time.sleep(60) if len(proxy.requests) > 25 else None
    stops_on_sigterm(job.file(out=f"{s3}/out"), lambda _: len(proxy.requests) > 25)


def test_a_signal_stops_the_librarys_trainer(job, tmp_path, documents):
    text = "".join(filter(str.isalpha, "".join(documents)))  # one word, over which it takes minutes
    source = {"path": write_parquet(tmp_path / "a.parquet", [text + text[::-1] + text[::2] + text[1::2]])}
    train = {"model": "characters", "special_tokens": ["<unk>", "<s>"], "vocab_size": 50_000}
    stops_on_sigterm(job.file(source, tokenizer={"train": train}), lambda log: "sample  source1" in log)


def test_offline_mode_is_named_at_once(job):
    done = command("plan", job.file({"hub": "example/data"}), env={"HF_HUB_OFFLINE": "1"})
    assert "HF_HUB_OFFLINE is set" in done.stderr and "Waiting" not in done.stderr


def test_a_ray_that_starts_too_slowly_is_named(job, monkeypatch):
    def timing_out(**_):
        raise Exception("The current node timed out during startup.")

    with pytest.raises(ShardmillError, match="Ray did not start: The current node timed out"):
        RaySession()._initialize(types.SimpleNamespace(init=timing_out))
