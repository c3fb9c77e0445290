"""Tries a request again while its service is busy or away. A process has one deadline for each service."""

import itertools
import math
import random
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from shardmill import stopping
from shardmill.log import log

T = TypeVar("T")
FIRST_DELAY = 0.1
LONGEST_DELAY = 10.0
PATIENCE = 120.0  # seconds for which a service may fail
THROTTLED_PATIENCE = 1800.0  # or turn every request away as one too many
QUIET = 5.0  # seconds of trouble before the log tells of it
REMINDER = 30.0
CLEAN_UP = 5.0  # for this long after the deadline has passed, requests fail without being sent


class Trouble(NamedTuple):
    """A failure that may pass."""

    what: str
    is_throttling: bool = False
    wait: float = 0  # the least seconds, where the service names them
    attempts: float = math.inf  # for one that is likelier a mistake in the settings


class Service:
    def __init__(self, name: str) -> None:
        self.name = name
        self.has_answered = False
        self._since: dict[bool, float] = {}  # when throttling, and other trouble, began with no success after it
        self._expected_back = self._told = self._gave_up = -math.inf
        self._last_error: Exception | None = None

    def _tell(self, trouble: Trouble, waited: float, delay: float, patience: float) -> None:
        now = time.monotonic()
        if waited + delay >= QUIET and now - self._told >= REMINDER:
            self._told = now
            plan = "slowing down" if trouble.is_throttling else f"trying for {patience - waited:.0f} s more"
            log.info(
                f"Waiting for {self.name}: {trouble.what}; {plan}" + (f" for {delay:.0f} s" if delay > REMINDER else "")
            )

    def request(self, action: Callable[[], T], trouble_of: Callable[[Exception], Trouble | None]) -> T:
        """Throttling counts only while no request at all gets through, so a busy service only slows a job."""
        if self._last_error and time.monotonic() - self._gave_up < CLEAN_UP:
            raise self._last_error
        failing_alone = 0.0  # this request's own waits on other trouble
        for attempt in itertools.count():
            began = time.monotonic()
            try:
                result = action()
                break
            except Exception as error:
                trouble, now = trouble_of(error), time.monotonic()
                if trouble is None or attempt + 1 >= trouble.attempts or stopping.requested.is_set():
                    raise
                if began > self._expected_back + REMINDER:  # nobody has waited since, so that was another outage
                    self._since.clear()
                if trouble.is_throttling:
                    self._since.pop(False, None)
                since = self._since.setdefault(trouble.is_throttling, began)
                patience = THROTTLED_PATIENCE if trouble.is_throttling else PATIENCE
                waited = max(now - since, failing_alone)
                if waited >= patience:
                    if now - since >= patience:
                        self._last_error, self._gave_up = error, now
                    raise
                delay = min(LONGEST_DELAY, FIRST_DELAY * 2 ** min(attempt, 30)) * random.uniform(0.5, 1.5)
                delay = max(trouble.wait, min(delay, patience - waited))
                self._expected_back = max(self._expected_back, now + delay)
                self._tell(trouble, waited, delay, patience)
                stopping.requested.wait(delay)
                failing_alone += 0 if trouble.is_throttling else time.monotonic() - began
        self.has_answered = True
        self._since.clear()
        return result


_services: dict[str, Service] = {}


def service(name: str) -> Service:
    return _services.get(name) or _services.setdefault(name, Service(name))


def forget_outages() -> None:
    """A new run has a new deadline."""
    _services.clear()
