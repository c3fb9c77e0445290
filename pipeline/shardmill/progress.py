"""Progress: a live bar on a terminal, and lines in the log elsewhere."""

import logging
import sys
import threading
import time
from typing import Any, Self

from shardmill.log import is_printed, log

PLAIN_INTERVAL = 10.0
SILENCE = 30.0  # seconds without progress, after which the log says so


def brief(number: float, units: tuple[str, ...] = ("", "k", "M", "B", "T")) -> str:
    power = next((power for power in range(len(units)) if abs(number) < 999.5 * 1000**power), len(units) - 1)
    return f"{number / 1000**power:.3g}{units[power]}"


def brief_bytes(size: float) -> str:
    return brief(size, (" B", " kB", " MB", " GB", " TB", " PB"))


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 3600 else f"{seconds / 3600:.1f} h"


class Meter:
    """The progress of one stage. `total` may grow as the stage learns how much there is to do."""

    def __init__(self, stage: str, seconds: dict[str, float], total: float = 0) -> None:
        self.stage = stage
        self.total = total
        self.note = ""
        self._seconds = seconds
        self._done = 0.0
        self._bytes = self._tokens = 0
        self._first: tuple[float, float] | None = None
        self._bar: Any = None

    def __enter__(self) -> Self:
        self._began = self._shown = self._advanced = time.monotonic()
        self._over = threading.Event()
        threading.Thread(target=self._tell_of_waits, daemon=True).start()
        if sys.stderr.isatty() and is_printed() and log.isEnabledFor(logging.INFO):
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

            columns = (TextColumn(f"{self.stage:<7}"), BarColumn(20), TextColumn("{task.description}", markup=False))
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task("starting", total=None)
            self._bar.start()
        return self

    def _tell_of_waits(self) -> None:
        while not self._over.wait(SILENCE):
            if (idle := time.monotonic() - self._advanced) >= SILENCE:
                log.info(f"{self.stage:<7} nothing has finished for {duration(idle)}, as a task or its storage is slow")

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._over.set()
        if self._bar:
            self._bar.stop()
        elapsed = time.monotonic() - self._began
        self._seconds[self.stage] = round(self._seconds.get(self.stage, 0) + elapsed, 3)
        if kind is None:
            details = filter(None, [f"done in {duration(elapsed)}", *self._rates(), self.note])
            log.info(f"{self.stage:<7} {', '.join(details)}")

    def _rates(self) -> list[str]:
        elapsed = max(time.monotonic() - self._began, 1e-6)
        rates = [f"{brief_bytes(self._bytes)} at {self._bytes / 1e6 / elapsed:,.1f} MB/s"] if self._bytes else []
        if self._tokens:
            rates.append(f"{brief(self._tokens)} tokens at {brief(self._tokens / elapsed)} tokens/s")
        return rates

    def advance(self, done: float, size: int = 0, tokens: int = 0) -> None:
        self._done += done
        self._bytes += size
        self._tokens += tokens
        now = self._advanced = time.monotonic()
        if self._first is None:  # the wait for workers to start says nothing about the time left
            self._first, self._shown = (now, self._done), now
        if now - self._shown < (0.1 if self._bar else PLAIN_INTERVAL):
            return
        self._shown = now
        share = min(1.0, self._done / self.total) if self.total else 0
        since, pace = now - self._first[0], self._done - self._first[1]
        left = [f"{duration(since * max(0, self.total - self._done) / pace)} left"] if pace else []
        line = ", ".join([f"{share:.0%}", *self._rates(), *left])
        if self._bar:
            self._bar.update(self._task, description=line, total=1, completed=share)
        else:
            log.info(f"{self.stage:<7} {line}")
