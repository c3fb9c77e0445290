"""A column beside the text: an Arrow array, or a NumPy array of the objects that Python parsed from JSON or CSV."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.texts import Texts, from_bytes, take

Column = Any


class IfPresent(str):
    """The name of a column that a file need not have."""


WHOLE_ROW = "*"  # the name of a column that holds all the others


def objects(values: Sequence[Any]) -> Column:
    return np.fromiter(values, object, len(values))


def take_values(column: Column, places: NDArray[np.int64]) -> Column:
    return column[places] if isinstance(column, np.ndarray) else take(column, places)


def as_python(column: Column) -> list[Any]:
    return column.tolist() if isinstance(column, np.ndarray) else column.to_pylist()


def spelt(value: Any) -> bytes | None:
    """Text as it is, which need not be valid; lists, objects and booleans as JSON."""
    if value is None or isinstance(value, bytes):
        return value
    if isinstance(value, dict | list | bool):
        value = json.dumps(value, ensure_ascii=False, default=str)
    return str(value).encode(errors="surrogateescape")


def as_bytes(column: Column) -> Texts:
    if not isinstance(column, np.ndarray) and column.type in (pa.string(), pa.large_string(), pa.large_binary()):
        return column.cast(pa.large_binary())
    return from_bytes([spelt(value) for value in as_python(column)], pa.large_binary())


def as_text(column: Column) -> Texts:
    values = as_bytes(column).to_pylist()
    return from_bytes([value and value.decode(errors="replace").encode() for value in values])


def as_arrow(column: Column) -> Any:
    """Objects of mixed types become text."""
    if not isinstance(column, np.ndarray):
        return column
    with suppress(pa.ArrowException, OverflowError, UnicodeError, RecursionError):
        return pa.array(column.tolist())
    return as_text(column)
