"""Attaches to a Ray cluster, or starts a private one on this machine, and keeps its chatter out of the way."""

import importlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from shardmill import stopping
from shardmill.errors import DEBUG, Interruption, first_line

DEFAULTS = {
    "RAY_preload_python_modules": "shardmill.preload",
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "MIMALLOC_PURGE_DELAY": "5000",
}
# A private cluster has no use for these, and Ray has no switch for them. The first asks cloud metadata addresses who
# hosts it, and the second costs a second at shutdown. Only a private Ray's start is changed, and a function that
# another version of Ray lacks is left alone.
UNUSED_SERVICES = ("start_api_server", "start_monitor")


def cluster_reason() -> str | None:
    """Why there is a Ray to attach to, if there is. A killed one leaves its address, where Ray would hang."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        return "this program has started Ray"
    if os.environ.get("RAY_ADDRESS"):
        return "RAY_ADDRESS is set"
    usual = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    with suppress(OSError, ValueError):
        address = Path(os.environ.get("RAY_TMPDIR", usual), "ray", "ray_current_cluster").read_text()
        host, _, port = address.rpartition(":")
        with socket.create_connection((host.strip("[]"), int(port)), timeout=5):
            return "`ray start` has left a cluster here"
    return None


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    if (original := getattr(owner, name, None)) is None:
        yield
        return
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _then_import_data(start: Callable[..., None]) -> Callable[..., None]:
    """The driver would sleep while the node comes up, and then spend as long on this import."""

    def both(*arguments: Any, **options: Any) -> None:
        start(*arguments, **options)
        importlib.import_module("ray.data")

    return both


@contextmanager
def _lean_start() -> Iterator[None]:
    with ExitStack() as stack:
        if not os.environ.get(DEBUG):  # Ray's C++ side greets us on descriptor 2, whatever the log level
            stack.callback(os.close, kept := os.dup(2))
            stack.callback(os.dup2, kept, 2)
            os.dup2(stack.enter_context(open(os.devnull, "wb")).fileno(), 2)
        if os.environ.get("RAY_ADDRESS", "local") not in ("", "local"):
            yield
            return
        node = importlib.import_module("ray._private.node").Node
        for service in UNUSED_SERVICES:
            stack.enter_context(_replaced(node, service, lambda *_, **__: None))
        stack.enter_context(_replaced(node, "start_raylet", _then_import_data(getattr(node, "start_raylet", print))))
        # As without `ray[default]`. To find out, Ray would import all that its dashboard needs.
        utilities = importlib.import_module("ray._private.utils")
        stack.enter_context(_replaced(utilities, "get_dashboard_dependency_error", ImportError))
        yield


@contextmanager
def _signals_held() -> Iterator[None]:
    """A half-started Ray cannot be shut down, so a first request to stop waits. A second does not."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {
        number: one for number in (signal.SIGINT, signal.SIGTERM) if (one := signal.getsignal(number)) is not None
    }
    held: list[int] = []

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def hold(number: int, _: object) -> None:
        held.append(number)
        restore()

    for number in handlers if not os.environ.get("RAY_ADDRESS") else ():  # attaching starts nothing, and may hang
        signal.signal(number, hold)
    try:
        yield
    finally:
        restore()  # also over Ray's own handler of SIGTERM
        for request in held:
            signal.raise_signal(request)


def _kill_own_processes() -> None:
    """A half-started Ray's agents would outlive the driver."""
    import psutil  # Ray brings it

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()


class RaySession:
    def __init__(self) -> None:
        self._ours = False

    def open(self) -> None:
        added = {name: value for name, value in DEFAULTS.items() if name not in os.environ}
        os.environ.update(added)
        try:
            import ray

            if not ray.is_initialized():
                self._ours = True
                stopping.last_resorts.append(_kill_own_processes)
                self._initialize(ray)
        finally:
            for name in added:
                del os.environ[name]

    def _initialize(self, ray: Any) -> None:
        address = None if cluster_reason() else "local"
        try:
            with _signals_held(), _lean_start():
                ray.init(address=address, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
        except Exception as error:  # a start that times out raises just that
            raise Interruption(
                f"Ray did not start: {first_line(error)}. Check RAY_ADDRESS, or set execution.engine=processes."
            ) from error

    def close(self) -> None:
        if self._ours:
            import ray

            self._ours = False
            ray.shutdown()


@contextmanager
def configure_data() -> Iterator[None]:
    """Datasets made inside are silent, and outlast any wait for nodes and any number of lost actors."""
    from ray.data import DataContext

    context = DataContext.get_current().copy()
    context.enable_progress_bars = context.print_on_execution_start = False
    context.execution_no_progress_timeout_s = context.max_consecutive_actor_init_deaths = -1
    context.execution_options.preserve_order = False
    context.autoscaling_config.actor_pool_util_upscaling_threshold = 0.9  # the pool grows once each actor has a task
    handlers = [handler for handler in logging.getLogger("ray.data").handlers if handler.name == "console"]
    with ExitStack() as stack:
        stack.callback(DataContext._set_current, DataContext.get_current())
        DataContext._set_current(context)
        for handler in handlers:
            stack.callback(handler.setLevel, handler.level)
            handler.setLevel(logging.CRITICAL)
        yield
