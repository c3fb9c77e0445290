"""Runs tasks on Ray: stateful stages on a Ray Data actor pool, and the others as plain tasks on warm workers."""

import functools
import itertools
import os
import pickle
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from shardmill.engines.base import LIGHT_THREADS, OVERLAP, Engine, Load, Outcomes, Result, Task, Work, cores, in_threads
from shardmill.engines.ray_session import RaySession, configure_data
from shardmill.engines.worker import FORWARDED, Assignment, Bundle, Runner, Setting, versions_of
from shardmill.errors import ShardmillError, first_line
from shardmill.log import log
from shardmill.storage import Entry

DRIVER_TASKS = 256  # up to this many light tasks are done before a worker could have started
BUNDLES_PER_CORE = 16  # enough that cores finish together
USUAL_BUNDLE = 64  # more would make progress coarse, and a lost worker costly
# The driver schedules about a hundred bundles a second, whatever their size, and a unit takes a third of a second.
CORES_PER_UNIT = 16
SPARE_BUNDLES = 64  # waiting tasks are what makes an autoscaler add nodes
COLUMN = "bundle"


@dataclass(frozen=True)
class _Broadcast:
    """Carries a reference to an Assignment as it is. Ray would fetch a bare one's value for every task."""

    name: str
    reference: Any = field(compare=False)


@functools.lru_cache(maxsize=1)
def _runner(holder: _Broadcast) -> Runner:
    import ray

    return Runner(ray.get(holder.reference), ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address())


def run_bundle(holder: _Broadcast, bundle: bytes) -> bytes:
    return pickle.dumps(_runner(holder).run(pickle.loads(bundle)))


class PoolWorker:
    """An actor of the pool. A row of the dataset is one pickled bundle, so no text crosses the object store."""

    def __init__(self, holder: _Broadcast) -> None:
        self.runner = _runner(holder)

    def __call__(self, batch: Any) -> Any:
        import pyarrow as pa

        bundles = batch[COLUMN].to_pylist()
        return pa.table({COLUMN: [pickle.dumps(self.runner.run(pickle.loads(bundle))) for bundle in bundles]})


def bundle_size(count: int, slots: int) -> int:
    """Small enough that cores finish together, yet large enough that the driver keeps them all busy."""
    fair = min(USUAL_BUNDLE, count // (slots * BUNDLES_PER_CORE))
    feeding = min(slots // CORES_PER_UNIT, count // (2 * slots))
    return max(1, fair, feeding)


def _bundles(tasks: Iterable[Any], size: int) -> Iterator[bytes]:
    numbered = enumerate(tasks)
    while bundle := list(itertools.islice(numbered, size)):
        yield pickle.dumps(bundle)


class RayEngine(Engine):
    cores_per_process = 1

    def __init__(self, workers: int | None = None) -> None:
        self.workers = workers
        self._session = RaySession()
        self._files: tuple[Entry, ...] = ()
        self._packages = ["pyarrow"]
        self._checked: Setting | None = None

    def close(self) -> None:
        self._session.close()

    def start(self) -> None:
        self._session.open()

    def require(self, files: Sequence[Entry], packages: Sequence[str] = ()) -> None:
        self._files += tuple(files)
        self._packages += packages

    def _setting(self) -> Setting:
        environment = {name: os.environ[name] for name in FORWARDED if name in os.environ}
        if "huggingface_hub" in sys.modules and (token := sys.modules["huggingface_hub"].get_token()):
            environment["HF_TOKEN"] = token
        return Setting(environment, versions_of(self._packages), self._files)

    def _check_nodes(self, setting: Setting, nodes: list[Any]) -> None:
        """Before any work. A node that joins later is checked when it is given its first task."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        others = [node for node in nodes if node["NodeID"] != ray.get_runtime_context().get_node_id()]
        if setting == self._checked or not others:
            return
        holder, bundle = self._broadcast(setting, str, 1), pickle.dumps([(0, "")])
        task = ray.remote(run_bundle).options
        checks = [
            task(
                num_cpus=0,
                max_retries=-1,
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
            ).remote(holder, bundle)
            for node in others
        ]
        for outcome in ray.get(checks):
            if isinstance(result := pickle.loads(outcome)[0][1], ShardmillError):
                raise result
        self._checked = setting

    def _broadcast(self, setting: Setting, work: Work[Any, Any], threads: int) -> _Broadcast:
        import ray

        name = uuid.uuid4().hex
        return _Broadcast(name, ray.put(Assignment(name, setting, pickle.dumps(work), threads)))

    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        if not count or (load.light and count <= DRIVER_TASKS):
            yield from in_threads(work, tasks, LIGHT_THREADS if load.remote else cores())
            return
        self.start()
        import ray

        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        if not nodes:
            log.info("Waiting for a node with CPUs to join the cluster.")
        # Asking for more memory than any node has would wait for ever.
        memory = min(load.memory, int(max((node["Resources"].get("memory", 0) for node in nodes), default=load.memory)))
        fitting = [
            min(node["Resources"]["CPU"], node["Resources"].get("memory", 0) // max(1, memory)) for node in nodes
        ]
        slots = max(1, min(int(sum(fitting)), self.workers or count, count))
        size = bundle_size(count, slots) if load.light or load.pooled else 1
        try:
            setting = self._setting()
            self._check_nodes(setting, nodes)
            holder = self._broadcast(setting, work, LIGHT_THREADS if load.light and load.remote else 1)
            if load.pooled:
                results = self._on_pool(holder, list(_bundles(tasks, size)), slots, memory, load.remote)
            else:
                results = self._as_tasks(holder, _bundles(tasks, size), memory)
            with closing(results):
                for result in results:
                    outcomes: Bundle = pickle.loads(result)
                    yield from outcomes
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise ShardmillError(
                f"Ray could not run the work: {first_line(Exception(cause))}. Every node needs shardmill and its "
                "dependencies, which cluster/runtime-env.yaml provides. Run again to resume."
            ) from error

    def _on_pool(self, holder: _Broadcast, bundles: list[bytes], slots: int, memory: int, remote: bool) -> Any:
        import ray.data

        with configure_data():
            dataset = ray.data.from_items([{COLUMN: bundle} for bundle in bundles], override_num_blocks=len(bundles))
            calls = OVERLAP if remote else 1
            pool = ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=min(slots, len(bundles)),
                max_size=min(self.workers or len(bundles), len(bundles)),
                max_concurrent_calls_per_actor=calls,
                max_tasks_in_flight_per_actor=2 * calls,
                enable_true_multi_threading=remote,
            )
            dataset = dataset.map_batches(
                PoolWorker,
                fn_constructor_args=(holder,),
                compute=pool,
                batch_size=None,
                batch_format="pyarrow",
                num_cpus=1,
                memory=memory,
            )
            # Ray Data restarts lost actors and repeats their tasks without limit. Leaving the loop stops the pool.
            for batch in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                yield from batch[COLUMN].to_pylist()

    def _as_tasks(self, holder: _Broadcast, bundles: Iterator[bytes], memory: int) -> Any:
        import ray

        task = ray.remote(run_bundle).options(num_cpus=1, memory=memory, max_retries=-1)
        running: list[Any] = []
        try:
            while True:
                window = self.workers or 2 * int(ray.cluster_resources().get("CPU", 0)) + SPARE_BUNDLES
                running += [
                    task.remote(holder, bundle) for bundle in itertools.islice(bundles, max(0, window - len(running)))
                ]
                if not running:
                    return
                ray.wait(running)
                done, running = ray.wait(running, num_returns=len(running), timeout=0)
                yield from ray.get(done)
        finally:
            for reference in running:
                ray.cancel(reference)
