"""Feeds a Ray Data actor pool with tasks that were not known when its dataset began.

A dataset cannot grow, and a pool takes seconds to start. So each row is a seat: the actor that gets it takes tasks from
a board until that closes. The tasks of an actor that falls silent go back on the board.
"""

import asyncio
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

BEAT_SECONDS, SILENCE_SECONDS = 2.0, 20.0


class Sitter(NamedTuple):
    seat: int
    name: str


class Board:
    """An actor on the driver's node."""

    def __init__(self) -> None:
        self._waiting: asyncio.Queue[tuple[int, bytes] | None] = asyncio.Queue()
        self._results: asyncio.Queue[bytes] = asyncio.Queue()
        self._taken: dict[int, tuple[Sitter, bytes]] = {}
        self._heard: dict[int, tuple[Sitter, float]] = {}  # by seat
        self._is_closed, self._checked = False, 0.0

    async def post(self, number: int, bundle: bytes) -> None:
        self._waiting.put_nowait((number, bundle))

    async def close(self) -> None:
        self._is_closed = True
        self._waiting.put_nowait(None)

    async def beat(self, sitter: Sitter) -> None:
        self._heard[sitter.seat] = sitter, time.monotonic()

    async def trade(self, sitter: Sitter, result: tuple[int, bytes] | None) -> tuple[int, bytes] | None:
        """Takes a result, and gives the next task; or None when there will be no more."""
        await self.beat(sitter)
        if result and self._taken.pop(result[0], None):
            self._results.put_nowait(result[1])
        task = None if self._is_closed else await self._waiting.get()
        if task is None or self._is_closed:
            self._waiting.put_nowait(None)
            return None
        self._taken[task[0]] = sitter, task[1]
        return task

    async def collect(self) -> tuple[list[bytes], int]:
        """The results so far, after a short wait for one; and how many seats are taken."""
        results = []
        with suppress(asyncio.TimeoutError):
            results.append(await asyncio.wait_for(self._results.get(), 0.5))
        if (now := time.monotonic()) - self._checked > 0.5:
            self._checked = now
            self._heard = {seat: one for seat, one in self._heard.items() if now - one[1] < SILENCE_SECONDS}
            for number, (sitter, _) in list(self._taken.items()):
                if self._heard.get(sitter.seat, [None])[0] != sitter:
                    await self.post(number, self._taken.pop(number)[1])
        return results + [self._results.get_nowait() for _ in range(self._results.qsize())], len(self._heard)


def sit(board: Any, seat: int, run: Callable[[bytes], bytes], threads: int) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import ray

    sitter, is_over = Sitter(seat, uuid.uuid4().hex), threading.Event()

    def beat() -> None:
        while not is_over.wait(BEAT_SECONDS):
            board.beat.remote(sitter)

    def serve(_: int) -> None:
        result = None
        while task := ray.get(board.trade.remote(sitter, result)):
            result = task[0], run(task[1])

    threading.Thread(target=beat, daemon=True).start()
    try:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(serve, range(threads)))
    finally:
        is_over.set()
