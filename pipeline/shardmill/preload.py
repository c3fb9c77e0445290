"""Imported first by each worker process of a private Ray, and by nothing else.

Those processes spend seconds on importing and on taking themselves apart. This spares them a good part of both.
"""

import atexit
import gc
import os

gc.set_threshold(100_000)  # at Python's 700, a quarter of an import goes to searching new modules for garbage
atexit.register(os._exit, 0)  # after any handler that the work itself registers
