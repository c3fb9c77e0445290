"""Work for the engines' tests, in a module that Ray's workers can import."""

import os
import signal
from pathlib import Path


def die_on_poison(task):
    if task == "poison":
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def die_once(task):
    if not Path(task).exists():
        Path(task).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return task


def invert(task):
    return 1 / task
