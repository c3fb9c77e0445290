"""The errors that users see, and help with wording them."""

import difflib
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

DEBUG = "SHARDMILL_DEBUG"  # set it in the environment for tracebacks
MAX_CHOICES_SHOWN = 30


class ShardmillError(Exception):
    """A failure whose message names the cause and the fix. The command line prints it without a traceback."""


class DamagedFile(ShardmillError):
    """A file that shardmill wrote is missing or fails its checksum. It can be made again."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.url = url

    def __str__(self) -> str:
        return f"{self.url} is missing or damaged. Run the job again to make it anew."


def raise_if_error(outcome: T | ShardmillError) -> T:
    """A task's outcome is its result, or the error that it met."""
    if isinstance(outcome, ShardmillError):
        raise outcome
    return outcome


def choices(wrong: str, options: Iterable[str]) -> str:
    """A sentence or two that offer the nearest option and list the others."""
    names = list(options)
    folded = {name.lower(): name for name in names}
    near = difflib.get_close_matches(wrong.lower(), folded, n=1)
    listed = ", ".join(names[:MAX_CHOICES_SHOWN]) or "none"
    if len(names) > MAX_CHOICES_SHOWN:
        listed += f" and {len(names) - MAX_CHOICES_SHOWN} more"
    return (f"Did you mean {folded[near[0]]!r}? " if near else "") + f"The choices are: {listed}."


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return (lines[0][:300] if lines else type(error).__name__).rstrip(".")
