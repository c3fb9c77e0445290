"""Runs tasks on Ray: stateful stages on a Ray Data actor pool, and the others as plain tasks on warm workers."""

import functools
import itertools
import os
import pickle
import sys
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from shardmill import stopping
from shardmill.engines.base import (
    DRIVER_TASKS,
    LIGHT_THREADS,
    OVERLAP,
    Crew,
    Engine,
    Load,
    Outcomes,
    Result,
    Task,
    Work,
    on_the_driver,
)
from shardmill.engines.ray_board import Board, sit
from shardmill.engines.ray_session import RaySession, configure_data
from shardmill.engines.worker import FORWARDED, Assignment, Bundle, Runner, Setting, versions_of
from shardmill.errors import Interruption, ShardmillError, first_line
from shardmill.log import log
from shardmill.storage import Entry

BUNDLES_PER_CORE = 16  # enough that cores finish together
USUAL_BUNDLE = 64  # more would make progress coarse, and a lost worker costly
# The driver schedules about a hundred bundles a second, whatever their size, and a unit takes a third of a second.
CORES_PER_UNIT = 16
SPARE_BUNDLES = 64  # waiting tasks are what makes an autoscaler add nodes
CLOSING_SECONDS = 30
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


class SeatWorker:
    """An actor of a crew's pool."""

    def __init__(self, holder: _Broadcast, board: Any, threads: int) -> None:
        _runner(holder)
        self._run, self._board, self._threads = functools.partial(run_bundle, holder), board, threads

    def __call__(self, batch: Any) -> Any:
        sit(self._board, batch[COLUMN][0].as_py(), self._run, self._threads)
        return batch


class _PoolCrew:
    def __init__(self, board: Any, pool: Future[None], seats: int, threads: int) -> None:
        self._board, self._pool, self._seats, self._threads = board, pool, seats, threads
        self._outcomes = deque[tuple[int, Any]]()

    @property
    def capacity(self) -> int:
        return self._seats * (self._threads + 1)

    def submit(self, number: int, task: Any) -> None:
        self._board.post.remote(number, pickle.dumps([(number, task)]))

    def outcome(self) -> tuple[int, Any]:
        import ray

        while not self._outcomes:
            if self._pool.done():
                self._pool.result()
            results, seats = ray.get(self._board.collect.remote())
            self._seats = max(self._seats, seats)
            self._outcomes += [pickle.loads(one)[0] for one in results]
        return self._outcomes.popleft()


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

    @contextmanager
    def _prepared(self, work: Work[Any, Any], count: int, load: Load) -> Iterator[tuple[_Broadcast, int, int]]:
        """Gives the broadcast, how many workers fit, and the memory that each asks for."""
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
        try:
            self._check_nodes(setting := self._setting(), nodes)
            threads = LIGHT_THREADS if load.light else OVERLAP if load.pooled else 1
            holder = self._broadcast(setting, work, threads if load.remote else 1)
            yield holder, max(1, min(int(sum(fitting)), self.workers or count, count)), memory
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise Interruption(
                f"Ray could not run the work: {first_line(Exception(cause))}. Every node needs shardmill and its "
                "dependencies, which cluster/runtime-env.yaml provides. Run again to resume."
            ) from error

    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        if not count or (load.light and count <= DRIVER_TASKS):
            yield from on_the_driver(work, tasks, load)
            return
        with self._prepared(work, count, load) as (holder, slots, memory):
            size = bundle_size(count, slots) if load.light or load.pooled else 1
            bundles = _bundles(tasks, max(size, OVERLAP) if load.pooled and load.remote else size)
            if load.pooled:
                results = self._on_pool(PoolWorker, (holder,), list(bundles), slots, memory, 2)
            else:
                results = self._as_tasks(holder, bundles, memory)
            with closing(results):
                for result in results:
                    outcomes: Bundle = pickle.loads(result)
                    yield from outcomes

    @contextmanager
    def crew(self, work: Work[Any, Any], count: int, load: Load) -> Iterator[Crew]:
        with self._prepared(work, count, load) as (holder, slots, memory):
            import ray
            from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
            board = ray.remote(Board).options(num_cpus=0, max_concurrency=1 << 20, scheduling_strategy=here).remote()
            seats = list(range(min(count, self.workers or 2 * slots + SPARE_BUNDLES)))
            threads, pool = OVERLAP if load.remote else 1, Future[None]()
            is_closed = threading.Event()

            def run_pool() -> None:
                try:
                    while not is_closed.is_set():
                        with suppress(ray.exceptions.ActorUnavailableError):  # a node was lost as an actor began there
                            deque(self._on_pool(SeatWorker, (holder, board, threads), seats, slots, memory, 1), 0)
                    pool.set_result(None)
                except BaseException as error:
                    pool.set_exception(error)

            threading.Thread(target=run_pool, daemon=True).start()
            try:
                yield _PoolCrew(board, pool, slots, threads)
            finally:
                is_closed.set()
                with suppress(Exception):
                    board.close.remote()
                    pool.result(0 if stopping.requested.is_set() else CLOSING_SECONDS)
                ray.kill(board)

    def _on_pool(
        self,
        worker: type,
        arguments: tuple[Any, ...],
        rows: list[Any],
        slots: int,
        memory: int,
        queued: int,
    ) -> Any:
        """Each actor has so many rows `queued`."""
        import ray.data

        with configure_data():
            dataset = ray.data.from_items([{COLUMN: row} for row in rows], override_num_blocks=len(rows))
            pool = ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=min(slots, len(rows)),
                max_size=min(self.workers or len(rows), len(rows)),
                max_tasks_in_flight_per_actor=queued,
            )
            dataset = dataset.map_batches(
                worker,
                fn_constructor_args=arguments,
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
