"""Reads a large unit in a second thread, so that a file which cannot be divided still keeps two cores busy."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
AHEAD = 3  # batches


def read_ahead(batches: Generator[T, None, None]) -> Generator[T, None, None]:
    with closing(batches), ThreadPoolExecutor(1) as thread:
        coming = deque(thread.submit(next, batches, None) for _ in range(AHEAD))
        while (batch := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, batches, None))
            yield batch
