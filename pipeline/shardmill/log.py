"""shardmill's logger. Its messages go to stderr until the program sets up `logging` in a way of its own."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

log = logging.getLogger("shardmill")


def printable(text: str, keep: str = "") -> str:
    """Spells out the characters that could move a terminal's cursor, change its state or reorder its text."""
    return CONTROL.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def _made_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage(), keep="\n"), ()
    return True


def is_printed() -> bool:
    """Whether no handler but our own receives the messages."""
    return len(log.handlers) == 1 and not (log.propagate and logging.root.handlers)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if is_printed():
            prefix = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}.get(record.levelno, "")
            print(prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def always_printed() -> Iterator[None]:
    """For the command line, where a library's stray `basicConfig` must not change the messages."""
    before, log.propagate = log.propagate, False
    try:
        yield
    finally:
        log.propagate = before


log.addHandler(_Stderr())
log.addFilter(_made_printable)
log.setLevel(log.level or logging.INFO)
