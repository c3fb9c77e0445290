"""Runs tasks in other processes of this machine, for work that would keep Python's lock from other threads."""

import os
import pickle
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from shardmill import stopping
from shardmill.engines.base import (
    DRIVER_TASKS,
    Crew,
    Engine,
    Load,
    Outcomes,
    Result,
    Task,
    ThreadCrew,
    Work,
    attempt,
    cores,
    fitting,
    in_threads,
    on_the_driver,
)
from shardmill.engines.worker import MAX_CRASHES, ONE_CORE, keeps_crashing
from shardmill.errors import raise_if_error


class _Process:
    """It ends when its connection does. The signals of the driver's terminal do not reach it."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        arguments = [sys.executable, "-m", __name__, str(theirs.fileno())]
        environment = os.environ | ONE_CORE | {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self.process = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, env=environment, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self._connection, self._name = Connection(ours.detach()), ""

    def run(self, name: str, work: bytes, task: Any) -> Any:
        self._connection.send((None if name == self._name else work, task))
        self._name = name
        return self._connection.recv()

    def end(self) -> None:
        self.process.kill()
        self.process.wait()


class ProcessEngine(Engine):
    cores_per_process = 1

    def __init__(self, workers: int | None = None) -> None:
        self._workers = workers
        self._all, self._idle = list[_Process](), list[_Process]()
        self._is_closed = False
        stopping.last_resorts.append(self.close)

    def close(self) -> None:
        self._is_closed = True
        while self._all:
            self._all.pop().end()

    def _run(self, name: str, work: bytes, task: Any) -> Any:
        for _ in range(0 if self._is_closed else MAX_CRASHES):
            try:
                process = self._idle.pop()
            except IndexError:
                self._all.append(process := _Process())
            with suppress(EOFError, OSError):
                outcome = process.run(name, work, task)
                self._idle.append(process)
                return raise_if_error(outcome)
            if self._is_closed:
                break
        raise keeps_crashing(task)

    def _sent(self, work: Work[Any, Any]) -> Work[Any, Any]:
        return partial(self._run, uuid.uuid4().hex, pickle.dumps(work))

    def _count(self, load: Load) -> int:
        return self._workers or fitting(cores() * (2 if load.remote else 1), load)

    def map(self, work: Work[Task, Result], tasks: Iterable[Task], count: int, load: Load) -> Outcomes[Result]:
        if load.light and count <= DRIVER_TASKS:
            return on_the_driver(work, tasks, load)
        return in_threads(self._sent(work), tasks, self._count(load))

    def crew(self, work: Work[Any, Any], count: int, load: Load) -> AbstractContextManager[Crew]:
        return ThreadCrew(self._sent(work), self._count(load))


def _serve(connection: Connection) -> None:
    work = None
    with suppress(EOFError, OSError):
        while True:
            new, task = connection.recv()
            work = pickle.loads(new) if new else work
            connection.send(attempt(work, task))  # type: ignore[arg-type]


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
