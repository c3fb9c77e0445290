"""Failures of a tokenizer's library, as errors of ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardmill.errors import ShardmillError, first_line


class TextRefused(ShardmillError):
    """A caller that knows where the text came from should say so."""

    def __init__(self, problem: str, number: int = 0) -> None:
        super().__init__(problem, number)
        self.number = number  # in its batch

    def __str__(self) -> str:
        return self.args[0]


@contextmanager
def library_errors(what: str, fix: str, kind: type[ShardmillError] = ShardmillError) -> Iterator[None]:
    """The libraries raise bare exceptions, and their panics are not even those."""
    try:
        yield
    except BaseException as error:
        is_theirs = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, ShardmillError | MemoryError) or not is_theirs:
            raise
        raise kind(f"{what}: {first_line(error)}. {fix}.") from error
