"""What runs inside a Ray worker, around a stage's function. It needs no Ray itself."""

import os
import pickle
import tempfile
import threading
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from shardmill.cache import source_digest
from shardmill.engines.base import attempt, in_threads
from shardmill.errors import ShardmillError
from shardmill.storage import Entry
from shardmill.storage.s3 import has_credentials

MAX_CRASHES = 8
# A worker on another node has not inherited these. They travel with the work, and are never logged or stored.
CREDENTIALS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
FORWARDED = (
    *CREDENTIALS,
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_EC2_METADATA_DISABLED",
    "HF_TOKEN",
)

ONE_CORE = {"RAYON_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}

Bundle = list[tuple[int, Any]]  # numbered tasks


def keeps_crashing(task: object) -> ShardmillError:
    return ShardmillError(
        f"Work on {task} has killed its worker {MAX_CRASHES} times. It may need more memory than a worker has: lower "
        "execution.workers, or divide or remove that input. Finished work is kept."
    )


def versions_of(packages: Iterable[str]) -> dict[str, str]:
    found = {"shardmill": f"build {source_digest()}"}
    for name in packages:
        try:
            found[name] = version(name)
        except PackageNotFoundError:
            found[name] = "missing"
    return found


@dataclass(frozen=True)
class Setting:
    """What the driver sees, which each worker has to see too."""

    environment: dict[str, str]
    versions: dict[str, str]
    files: tuple[Entry, ...]

    def _adopt_environment(self) -> None:
        """A session token expires, so it gives way to credentials of the node's own, such as a role's."""
        keys = {name: value for name, value in self.environment.items() if name in CREDENTIALS}
        os.environ.update({name: value for name, value in self.environment.items() if name not in keys})
        if keys and not ("AWS_SESSION_TOKEN" in keys and has_credentials()):
            os.environ.pop("AWS_SESSION_TOKEN", None)
            os.environ.update(keys)

    def adopt(self, node: str) -> None:
        self._adopt_environment()
        os.environ.update(ONE_CORE)
        for name, mine in versions_of(self.versions.keys() - {"shardmill"}).items():
            if mine != self.versions[name]:
                raise ShardmillError(
                    f"The node {node} has {name} {mine}, and the driver has {self.versions[name]}. Install the same "
                    "everywhere, or submit the job with cluster/runtime-env.yaml."
                )
        for file in self.files:
            seen = file.location.stat()
            if seen is None or seen.size != file.size:
                raise file.location.parent.unshared(f"The node {node}")


@dataclass(frozen=True)
class Assignment:
    """One call of `Engine.map`, as broadcast to workers."""

    name: str
    setting: Setting
    work: bytes  # pickled, and opened only once the versions are known to agree
    threads: int


class Runner:
    """Runs bundles, and stops a task that keeps killing its process.

    A mark on the node's own disk counts the attempts that began and never ended. A lost node takes its marks along, so
    losing nodes never counts against a task.
    """

    def __init__(self, assignment: Assignment, node: str, address: str) -> None:
        self.assignment = assignment
        self._marks = os.path.join(tempfile.gettempdir(), f"shardmill-{assignment.name}-{node[:16]}")
        self._suspects = threading.Lock()
        self._work: Callable[[Any], Any] | ShardmillError
        try:
            assignment.setting.adopt(address)
            self._work = pickle.loads(assignment.work)
        except ShardmillError as error:
            self._work = error

    def _guarded(self, numbered: tuple[int, Any]) -> Any:
        number, task = numbered
        if isinstance(self._work, ShardmillError):
            return self._work
        mark = Path(f"{self._marks}-{number}")
        crashes = mark.stat().st_size if mark.exists() else 0
        with self._suspects if crashes else nullcontext():  # one at a time, so that the blame falls on the right one
            try:
                if crashes >= MAX_CRASHES:
                    return keeps_crashing(task)
                with mark.open("ab") as file:
                    file.truncate(crashes + 1)  # a hole, which even a full disk has room for
                return attempt(self._work, task)
            except OSError:  # the mark could not be made
                return attempt(self._work, task)
            finally:
                mark.unlink(missing_ok=True)

    def run(self, bundle: Bundle) -> Bundle:
        if self.assignment.threads > 1:
            return [
                (bundle[at][0], result) for at, result in in_threads(self._guarded, bundle, self.assignment.threads)
            ]
        return [(numbered[0], self._guarded(numbered)) for numbered in bundle]
