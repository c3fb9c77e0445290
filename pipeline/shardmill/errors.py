"""The errors that users see, and help with wording them."""

import difflib
from collections.abc import Iterable, Mapping
from typing import TypeVar

T = TypeVar("T")

DEBUG = "SHARDMILL_DEBUG"  # set it in the environment for tracebacks
MAX_CHOICES_SHOWN = 30
MAX_COLUMNS_SHOWN = 500


class ShardmillError(Exception):
    """A failure whose message names the cause and the fix. The command line prints it without a traceback."""


class Interruption(ShardmillError):
    """The storage or the cluster has failed, and nothing is wrong with the job."""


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


def _nearest(wrong: str, names: Iterable[str]) -> str:
    folded = {name.lower(): name for name in names}
    near = difflib.get_close_matches(wrong.lower(), folded, n=1)
    return f"Did you mean {folded[near[0]]!r}? " if near else ""


def _listed(items: list[str], most: int) -> str:
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return f"The choices are: {', '.join(items[:most]) or 'none'}{more}."


def choices(wrong: str, options: Iterable[str]) -> str:
    """A sentence or two that offer the nearest option and list the others."""
    names = list(options)
    return _nearest(wrong, names) + _listed(names, MAX_CHOICES_SHOWN)


def column_choices(wrong: str, types: Mapping[str, object]) -> str:
    """As `choices`, for all of a file's columns, each with its type."""
    return _nearest(wrong, types) + _listed([f"{name} ({kind})" for name, kind in types.items()], MAX_COLUMNS_SHOWN)


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return (lines[0][:300] if lines else type(error).__name__).rstrip(".")
