"""A Ray cluster of several hosts on one machine: each has a network namespace, and its own disk at /mnt.

The namespaces reach one another and nothing else.
"""

import os
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.servers import s3_environment, start_minio

RAY = Path(sys.executable).with_name("ray")
HOSTS = {"head": "10.77.0.1", "one": "10.77.0.2", "two": "10.77.0.3"}


def ip(line):
    subprocess.run(["ip", *line.split()], check=True)


class Cluster:
    def __init__(self, folder, ray=RAY):
        self.folder, self.ray = folder, ray
        self.names = {host: f"shardmill-{os.getpid()}-{host}" for host in HOSTS}
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "RAY_health_check_period_ms": "1000",
            "RAY_TMPDIR": "/mnt",
            "TMPDIR": "/mnt",
            "PATH": f"{ray.parent}:{os.environ['PATH']}",
        }
        self.s3 = s3_environment(f"http://{HOSTS['head']}:9000")

    def __enter__(self):
        for name in self.names.values():
            ip(f"netns add {name}")
            ip(f"-n {name} link set lo up")
        head = self.names["head"]
        ip(f"-n {head} link add lan type bridge")
        for host, name in self.names.items():
            (self.folder / host).mkdir()
            if host != "head":
                ip(f"-n {head} link add {host} type veth peer name lan netns {name}")
                ip(f"-n {head} link set {host} master lan up")
            ip(f"-n {name} address add {HOSTS[host]}/24 dev lan")
            ip(f"-n {name} link set lan up")
        self.minio = start_minio(self.folder / "minio", f"{HOSTS['head']}:9000", ["ip", "netns", "exec", head])
        return self

    def __exit__(self, *_):
        for host, name in self.names.items():
            self.kill(host)
            subprocess.run(["ip", "netns", "delete", name])
        self.minio.wait()

    def popen(self, host, *command, **options):
        """`ip netns exec` gives each command its own mounts too."""
        line = f"mount --bind {shlex.quote(str(self.folder / host))} /mnt && exec {shlex.join(map(str, command))}"
        environment = self.environment | options.pop("env", {})
        return subprocess.Popen(
            ["ip", "netns", "exec", self.names[host], "sh", "-c", line], env=environment, text=True, **options
        )

    def run(self, host, *command, **options):
        log = self.folder / "command.log"  # not a pipe, which a daemon would hold open
        with log.open("w") as file:
            status = self.popen(host, *command, stdout=file, stderr=file, **options).wait(400)
        return status, log.read_text()

    def start(self, host):
        joining = ["--head", "--num-cpus=0"] if host == "head" else [f"--address={HOSTS['head']}:6379", "--num-cpus=1"]
        status, log = self.run(
            host, self.ray, "start", *joining, f"--node-ip-address={HOSTS[host]}", "--object-store-memory=200000000"
        )
        assert status == 0, log

    def signal(self, host, number, name=""):
        """Every process in the namespace is one that this cluster started."""
        for pid in subprocess.run(["ip", "netns", "pids", self.names[host]], capture_output=True).stdout.split():
            with suppress(psutil.Error):
                if (process := psutil.Process(int(pid))).name().startswith(name):
                    process.send_signal(number)

    def kill(self, host):
        for _ in range(2):  # the second time for any that were being started
            self.signal(host, signal.SIGKILL)
