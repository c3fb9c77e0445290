"""Stopping on a signal, within seconds, whatever the process is waiting for."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn, TypeVar

from shardmill.log import log

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM)
GRACE = 4.0  # seconds for releasing the claim and stopping Ray

requested = threading.Event()  # from then on, nothing is tried twice
last_resorts: list[Callable[[], None]] = []  # for when there was no time to clean up


class Stopped(BaseException):
    """Unlike KeyboardInterrupt, no library between the handler and `main` treats this as its own."""


def leave(number: int) -> NoReturn:
    """Without waiting for threads that are inside a task."""
    log.info("Stopped. Finished work is kept: run the same command to resume.")
    os._exit(128 + number)


def _raise(number: int, _: object) -> None:
    for one in SIGNALS:
        signal.signal(one, signal.SIG_DFL)  # a second one ends the process at once
    raise Stopped(number)


def _watch(pipe: int) -> None:
    while (number := os.read(pipe, 1)[0]) not in SIGNALS:
        pass
    requested.set()
    time.sleep(GRACE)
    for call in last_resorts:
        call()
    leave(number)


def stop_on_signals() -> None:
    """For the command line. The main thread gets Stopped, and another ends the process if that takes too long."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    threading.Thread(target=_watch, args=(reading,), daemon=True).start()
    for number in SIGNALS:
        signal.signal(number, _raise)


def interruptibly(call: Callable[[], T]) -> T:
    """Runs a long call into a library in another thread, since Python handles no signal until such a call returns."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result()
