"""How kernels are compiled and cached."""

import fcntl
import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock

from shardmill.cache import cache_folder

F = TypeVar("F", bound=Callable[..., Any])

signed = cast(Callable[[Any], int], np.int64)
u = cast(Callable[[Any], Any], np.uint64)  # an unsigned index spares Numba's test for a negative one

# Kernels allocate nothing, so they need no reference counts, which cost an atomic operation per array and call.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False}


def _sources_digest() -> str:
    """Names the machine code. Numba's own key misses a change in an inlined function of another file."""
    here = Path(__file__).parent
    digest = hashlib.sha256(f"{numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    for path in [
        *sorted(here.parents[1].glob("*/kernels/*.py")),
        here.parent / "encoded.py",
        here.parent / "tables.py",
        here.parent / "pattern" / "machine.py",
    ]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


DIGEST = _sources_digest()


def kernel_folder() -> Path | None:
    return (folder := cache_folder()) and folder / "kernels" / DIGEST


def _one_process_at_a_time(name: str, compile_for: Callable[..., Any]) -> Callable[..., Any]:
    """A node's other workers wait, and then find the machine code in the cache."""

    def locked(*arguments: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            if folder := kernel_folder():
                with suppress(OSError):
                    folder.mkdir(parents=True, exist_ok=True)
                    fcntl.flock(stack.enter_context(open(folder / f"{name}.lock", "ab")), fcntl.LOCK_EX)
            return compile_for(*arguments, **options)

    return locked


class _Locator(caching.InTreeCacheLocator):
    """Keeps machine code in the user's cache, where any copy of the same source finds it, read-only or not."""

    def get_cache_path(self) -> str:
        return str(kernel_folder())


class _Implementation(caching.CompileResultCacheImpl):
    _locator_classes = (_Locator,)


class _Cache(caching.FunctionCache):
    """A cache that is damaged or full costs a compilation, and never the job."""

    _impl_class = _Implementation

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Numba's own method first imports all that compiling needs, which takes longer than loading does.
        with suppress(Exception):
            found = self._load_overload(signature, context)
            # Two processes that store at once can leave one's index naming the other's code.
            return found if found is not None and tuple(found.signature.args) == tuple(signature) else None
        with suppress(OSError):
            self.flush()
        return None

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(signature, data)


def kernel(function: F) -> F:
    """A compiled function that Python calls."""
    compiled = numba.njit(**OPTIONS)(function)
    compiled._compilation_chain_init_hook = lambda: None  # it would import every installed extension of Numba
    # Numba holds its lock while it compiles, but not while it looks over the arguments and what it has compiled.
    compiled._compile_for_args = global_compiler_lock(
        _one_process_at_a_time(function.__name__, compiled._compile_for_args)
    )
    if cache_folder() is not None:
        with suppress(RuntimeError):  # raised when the folder cannot be written after all
            compiled._cache = _Cache(function)
    return cast(F, compiled)


def helper(function: F) -> F:
    """A compiled function that only kernels call."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function))


def inline(function: F) -> F:
    """A helper that becomes part of its caller."""
    return cast(F, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True, **OPTIONS)(function))
