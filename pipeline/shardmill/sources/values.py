"""A column beside the text: an Arrow array, or a NumPy array of the objects that Python parsed from JSON or CSV."""

import json
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.sources.nested import holds_json, is_json, json_text, restored, restorer
from shardmill.texts import Texts, from_bytes, is_utf8, take

Column = Any


class IfPresent(str):
    """The name of a column that a file need not have."""


WHOLE_ROW = "*"  # the name of a column that holds all the others


def objects(values: Sequence[Any]) -> Column:
    return np.fromiter(values, object, len(values))


def take_values(column: Column, places: NDArray[np.int64]) -> Column:
    return column[places] if isinstance(column, np.ndarray) else take(column, places)


def as_python(column: Column) -> list[Any]:
    if isinstance(column, np.ndarray):
        return column.tolist()
    if holds_json(column.type):
        return list(map(partial(restored, restorer(column)), column.to_pylist()))
    return column.to_pylist()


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
    holds_texts = not isinstance(column, np.ndarray) and is_json(column.type)
    values = [restored(json_text, one) for one in column.to_pylist()] if holds_texts else as_python(column)
    return from_bytes(list(map(spelt, values)), pa.large_binary())


def leaves(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif text := spelt(value):
        yield text


def as_lines(column: Column) -> Texts:
    """As `as_bytes`, but a list or an object gives only its values, a line each."""
    return from_bytes([b"\n".join(leaves(value)) for value in as_python(column)], pa.large_binary())


def as_text(column: Column) -> Texts:
    if is_utf8(values := as_bytes(column)):
        return values.view(pa.large_string())
    return from_bytes([value and value.decode(errors="replace").encode() for value in values.to_pylist()])
