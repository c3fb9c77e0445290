"""The filter `python`: the user's own function, of each row."""

import functools
import importlib
import inspect
import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, NamedTuple

import numpy as np
from xxhash import xxh3_128

from shardmill.curation.assets import Asset, pickled_asset
from shardmill.errors import ShardmillError, first_line
from shardmill.hashing import fingerprint
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.ledger import Ledger, RowFault
from shardmill.sources.values import WHOLE_ROW, as_python
from shardmill.sources.view import ONLY_FOR_WORK, Documents
from shardmill.storage import Access, Location, locate
from shardmill.storage.checked import STEP
from shardmill.texts import from_bytes

Function = Callable[[dict[str, Any]], Any]
_sources: dict[str, bytes] = {}  # by module
_calling = threading.Lock()  # so that a function need not be safe for threads


def _their_traceback(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename != __file__ and "importlib" not in frame.filename and "runpy" not in frame.filename
    ]
    return "".join(
        [
            "Traceback (most recent call last):\n",
            *traceback.format_list(frames),
            *traceback.format_exception_only(error),
        ]
    ).rstrip()


class Named(NamedTuple):
    """A function that each worker imports for itself."""

    name: str
    folder: str  # the driver's working directory
    key: str = ""


def _current_module(name: str) -> ModuleType:
    """One that was edited since this process last used it is loaded again, so that its key and its code agree."""
    module = importlib.import_module(name)
    source = Path(module.__file__).read_bytes() if module.__file__ else b""
    if _sources.setdefault(name, source) != source:
        exec(compile(source, module.__file__ or name, "exec"), vars(module))
        _sources[name] = source
    return module


@functools.cache
def _imported(named: Named) -> tuple[Function, str]:
    """The function, and a key of its module's source."""
    module, _, attribute = named.name.rpartition(":")
    if named.folder not in sys.path:
        sys.path.append(named.folder)
    try:
        if module.endswith(".py"):
            file = module if os.path.exists(module) else os.path.join(named.folder, module)
            names = runpy.run_path(file)
        else:
            file = (names := vars(_current_module(module))).get("__file__") or ""
    except (Exception, SystemExit) as error:
        raise ShardmillError(
            f"The filter {named.name} cannot be imported. Its file must lie in the working directory or on the "
            f"PYTHONPATH, on every node.\n{_their_traceback(error)}"
        ) from None
    if not callable(function := names.get(attribute)):
        raise ShardmillError(f"{module} has no function {attribute!r}. Correct the filter {named.name}.")
    key = fingerprint(attribute, Path(file).read_text(errors="replace") if file else "", _source_of(function))
    if named.key not in ("", key):
        raise ShardmillError(f"A worker has another {file} than the driver. Give every node the same.")
    return function, key


def _source_of(function: Function) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(function if inspect.isroutine(function) else type(function))
    return ""


def function_asset(function: str | Function, folder: Location) -> Asset:
    if isinstance(function, str):
        _imported.cache_clear()
        importlib.invalidate_caches()
        named = Named(function, os.getcwd())
        return pickled_asset(key := _imported(named)[1], folder, named._replace(key=key))
    from datasets.fingerprint import Hasher

    try:
        values = Hasher.hash(function)  # which follows its closure, and the globals of a script or a notebook
    except Exception as error:
        raise ShardmillError(
            f"The filter {function!r} refers to something that cannot be pickled ({first_line(error)}), so a change to "
            "it could not be noticed. Put it in a module, and name it as `my_module:function`."
        ) from error
    return pickled_asset(fingerprint(values, _source_of(function)), folder, function)


def files_key(paths: Sequence[str], access: Access) -> str:
    """Of the content of some files and folders."""
    digest = xxh3_128()
    for place in (locate(path, access) for path in paths):
        if not (
            entries := [entry] if (entry := place.stat()) else sorted(place.walk(), key=lambda one: one.location.url)
        ):
            raise ShardmillError(f"{place} is in the `files` of a python filter, and is not there. Correct the path.")
        for one in entries:
            digest.update(f"{one.size} ".encode())
            for start in range(0, one.size, STEP):
                digest.update(one.location.read(start, start + STEP))
    return digest.hexdigest() if paths else ""


@dataclass(frozen=True, slots=True)
class PythonFilter:
    function: Asset
    text_key: str
    columns: tuple[str, ...]
    files: str = ""  # a key of those that it says it reads
    run: str = ""  # if it does not say, its verdicts serve only this job
    rewrites: ClassVar[bool] = True

    @property
    def key(self) -> str:
        return f"python {self.function.key} {self.text_key!r} {self.columns}{self.files}{ONLY_FOR_WORK}{self.run}"

    def _rows(self, batch: Documents) -> list[dict[str, Any]]:
        columns = {name: as_python(batch.columns[name]) for name in self.columns if name in batch.columns}
        wholes = columns.pop(WHOLE_ROW, None) or [{}] * len(batch.rows)
        return [
            {**whole, **{name: values[at] for name, values in columns.items()}, self.text_key: text}
            for at, (whole, text) in enumerate(zip(wholes, batch.texts.to_pylist(), strict=True))
        ]

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        given = self.function.value
        function, texts = _imported(given)[0] if isinstance(given, Named) else given, list[bytes | None]()
        with _calling:
            for row, number in zip(self._rows(batch), batch.rows.tolist(), strict=True):
                text = row[self.text_key]
                try:
                    answer = function(row)
                    text = (answer if isinstance(answer, str) else text).encode()
                except (Exception, SystemExit) as error:
                    shown = f"the python filter failed on {repr(row)[:300]}\n{_their_traceback(error)}"
                    raise RowFault(shown, number) from None
                if not isinstance(answer, str | bool | np.bool_):
                    raise RowFault(f"the python filter gave {repr(answer)[:60]}. Return True, False or a text.", number)
                if isinstance(answer, str) and CONVERSATION in batch.columns:
                    raise RowFault(
                        "the python filter gave a text, which cannot replace a conversation. Return True or False.",
                        number,
                    )
                texts.append(text if answer or isinstance(answer, str) else None)
        batch = ledger.remove(batch, np.array([text is None for text in texts]), "python")
        return ledger.rewrite(batch, from_bytes([text for text in texts if text is not None]), "python")
