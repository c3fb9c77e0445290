"""Fixtures for all tests. They talk only to loopback, and to the Hub for a few tokenizers."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# Before anything reads them. A Ray head asks cloud metadata addresses unless its home holds this file.
os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
HOME = os.environ["HOME"] = tempfile.mkdtemp(prefix="shardmill-home-")
Path(HOME, "ray_bootstrap_config.yaml").write_text("{}")
for name in [name for name in os.environ if name.startswith("AWS_") or name in ("RAY_ADDRESS", "HF_TOKEN")]:
    del os.environ[name]
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_ENABLE_UV_RUN_RUNTIME_ENV="0",
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
)

settings.register_profile(
    "quick", max_examples=100, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("fuzz", settings.get_profile("quick"), max_examples=1500, derandomize=False, print_blob=True)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`scripts/test` uses two processes. One gets all the files that use the shared Ray."""
    with_ray = {
        item.path for item in items if "shared_ray" in item.fixturenames or "shared_ray" in item.path.read_text()
    }
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.path in with_ray else item.path.stem))


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def shared_ray():
    from shardmill.engines.ray_session import RaySession

    session = RaySession()
    session.open()
    yield
    session.close()


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    from support.jobs import need
    from support.servers import minio

    need(shutil.which("minio"), "the program minio")
    with minio(tmp_path_factory.mktemp("minio") / "data") as server:
        yield server


@pytest.fixture
def s3(minio_server, monkeypatch, tmp_path):
    """An empty s3:// folder, with the environment set for it."""
    for name, value in minio_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("shardmill.storage.retrying.FIRST_DELAY", 0.002)
    return f"s3://{minio_server.bucket}/{tmp_path.name}"


@pytest.fixture
def proxy(minio_server, s3, monkeypatch):
    from support.servers import FaultyProxy

    with FaultyProxy(minio_server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture(scope="session")
def documents():
    from support.jobs import real_documents

    return real_documents()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, documents):
    from support.jobs import write_parquet

    folder = tmp_path_factory.mktemp("corpus")
    for number in range(4):
        size = -(-len(documents) // 4)
        write_parquet(folder / f"part-{number}.parquet", documents[number * size : (number + 1) * size], number * size)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory, corpus):
    """The folder of a small trained tokenizer."""
    import shardmill

    out = tmp_path_factory.mktemp("trained")
    train = {"vocab_size": 1000, "special_tokens": ["<|endoftext|>", "<|pad|>"]}
    shardmill.train(
        {"sources": [{"path": corpus}], "tokenizer": {"train": train}, "output": {"path": out}},
        "execution.engine=inline",
    )
    return out / "tokenizer"


@pytest.fixture
def job(tmp_path, corpus, tokenizer):
    from support.jobs import Job

    return Job(tmp_path, corpus, tokenizer)


@pytest.fixture
def short_stretches(monkeypatch):
    """Files are cut, and a small source is still one task."""
    monkeypatch.setattr("shardmill.parts.pools.STRETCHES_PER_UNIT", 1000)


@pytest.fixture
def small_units(monkeypatch):
    monkeypatch.setattr("shardmill.sources.units.UNIT_BYTES", 20_000)
