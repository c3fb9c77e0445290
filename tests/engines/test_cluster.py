"""`ray job submit` on a head and two workers that share only MinIO; and the files in cluster/."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from support.cluster import Cluster
from support.jobs import ROOT, hashes, need, write_parquet
from support.servers import wait_until

CLUSTER = ROOT / "cluster"
PREPARE = """
import boto3, pathlib, sys
client = boto3.client("s3")
client.create_bucket(Bucket="bucket")
for file in pathlib.Path(sys.argv[1]).iterdir():
    client.upload_file(str(file), "bucket", f"in/{file.name}")
"""
FETCH = "import shardmill, json; print(json.dumps(shardmill.open_shards('s3://bucket/out').manifest))"


@pytest.mark.cluster
def test_a_job_takes_on_a_new_node_and_survives_the_loss_of_another(job, tmp_path, documents):
    need(os.geteuid() == 0 and shutil.which("ip") and shutil.which("minio"), "root, and the programs ip and minio")
    for number in range(120):
        texts = [f"{number % 110} {text}" for text in (documents * 120)[number % 110 :: 120]]
        write_parquet(tmp_path / f"in/{number:03}.parquet", texts, row_group_size=500)
    # The workers get the evaluation items through the work folder, since only the head has their file.
    items = write_parquet(tmp_path / "items.parquet", documents[20:23])
    settings = [
        "output.shard_tokens=1M",
        "dedup=exact",
        f"decontaminate=[{{path: {items}}}]",
        "sources.0.filters=[mask_pii]",
    ]
    manifest = job.run(*settings, sources={"path": tmp_path / "in"})
    assert {"duplicate", "contaminated:evaluation1"} <= manifest["sources"]["source1"]["skipped"].keys()
    expected = hashes(manifest)
    # The namespaces reach no registry, so the nodes' packages stand in for the runtime environment's `pip`.
    runtime = yaml.safe_load((CLUSTER / "runtime-env.yaml").read_text())
    del runtime["pip"]

    with Cluster(tmp_path) as cluster:
        for host in ("head", "two"):
            cluster.start(host)
        assert cluster.run("head", sys.executable, "-c", PREPARE, tmp_path / "in", env=cluster.s3)[0] == 0
        runtime["env_vars"] |= cluster.s3
        submit = [
            cluster.ray,
            "job",
            "submit",
            "--address=http://127.0.0.1:8265",
            "--runtime-env-json",
            json.dumps(runtime),
            "--",
        ]
        run = [
            *submit,
            "python",
            "-m",
            "shardmill",
            "run",
            "--input",
            "s3://bucket/in",
            "--tokenizer",
            job.tokenizer,
            *settings,
        ]

        status, log = cluster.run("head", *run, "--output", "/mnt/out", cwd=ROOT)
        assert status != 0
        assert "does not see the same /mnt/out" in log

        with (tmp_path / "job.log").open("w") as file:
            submitted = cluster.popen("head", *run, "--output", "s3://bucket/out", cwd=ROOT, stdout=file, stderr=file)

        def wait_for_work(host):
            """A worker keeps a mark in its node's temporary folder while it is on a task."""
            wait_until(
                lambda: any((tmp_path / host).glob("shardmill-*-*-*")) or submitted.poll() is not None,
                200,
                f"work on {host}",
            )

        wait_until(
            lambda: (tmp_path / "minio/bucket/out/_work/parts").exists() or submitted.poll() is not None, 200, "a part"
        )
        wait_for_work("two")
        cluster.signal(
            "two", signal.SIGSTOP, "ray::MapWorker"
        )  # it keeps its tasks, so the job cannot end without them
        cluster.start("one")
        wait_for_work("one")  # the pool has grown onto a node that came late
        assert submitted.poll() is None, (tmp_path / "job.log").read_text()
        cluster.kill("two")
        assert submitted.wait(300) == 0, (tmp_path / "job.log").read_text()
        assert hashes(json.loads(cluster.run("head", sys.executable, "-c", FETCH, env=cluster.s3)[1])) == expected
        assert (
            cluster.run("head", sys.executable, "-m", "shardmill", "verify", "s3://bucket/out", env=cluster.s3)[0] == 0
        )


def test_the_runtime_environment_installs_every_dependency_but_ray():
    from ray.runtime_env import RuntimeEnv

    runtime = yaml.safe_load((CLUSTER / "runtime-env.yaml").read_text())
    installed = set(RuntimeEnv(**runtime)["pip"]["packages"])
    wanted = {
        Requirement(line).name.lower()
        for line in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    }
    assert {Requirement(line).name.lower() for line in installed} == wanted - {"ray"}
    assert installed <= set((ROOT / "constraints.txt").read_text().splitlines())


def test_the_aws_launcher_file_fits_rays_schema():
    import ray.autoscaler

    config = yaml.safe_load((CLUSTER / "aws.yaml").read_text())
    jsonschema.validate(config, json.loads(Path(ray.autoscaler.__file__).with_name("ray-schema.json").read_text()))
    markets = {
        name: node["node_config"].get("InstanceMarketOptions") for name, node in config["available_node_types"].items()
    }
    assert markets == {"head": None, "worker": {"MarketType": "spot"}}
    assert all("IamInstanceProfile" in node["node_config"] for node in config["available_node_types"].values())


def test_the_shell_scripts_pass_shellcheck():
    need(shutil.which("shellcheck"), "the program shellcheck")
    scripts = [
        CLUSTER / "slurm.sh",
        ROOT / ".ci/run",
        *(path for path in (ROOT / "scripts").iterdir() if path.is_file()),
    ]
    done = subprocess.run(["shellcheck", "--external-sources", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
