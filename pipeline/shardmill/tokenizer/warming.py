"""On a machine's first run, a second process compiles the largest kernel while the first compiles the others."""

import subprocess
import sys
import threading
from contextlib import suppress

from shardmill.engines.base import cores
from shardmill.tokenizer.plan import narrowest
from shardmill.tokenizer.spec import Document, is_byte_level


def compile_ahead(document: Document, vocab_size: int) -> None:
    if cores() == 1 or not is_byte_level(document):
        return
    from shardmill.tokenizer.kernels.jit import kernel_folder

    folder, dtype = kernel_folder(), narrowest(vocab_size).name
    with suppress(OSError):  # above all, when an earlier run has left the mark
        if folder:
            (folder / f"ahead-{dtype}").mkdir(parents=True)
            quiet = subprocess.DEVNULL
            helper = subprocess.Popen([sys.executable, "-m", __name__, dtype], stdin=quiet, stdout=quiet, stderr=quiet)
            threading.Thread(target=helper.wait, daemon=True).start()


def _compile(dtype: str) -> None:
    from shardmill.texts import from_bytes
    from shardmill.tokenizer.backends import Backend
    from shardmill.tokenizer.tables import lexicon, merge_tables

    Backend([], merge_tables({b"a": 0}, {}, []), lexicon({}), dtype, slots=1).encode(from_bytes([b"a"]))


if __name__ == "__main__":
    import gc

    gc.disable()
    _compile(sys.argv[1])
