"""Gives each value the type that it would have alone, so that a row's neighbours have no say in how SQL reads it."""

import json
import math
from typing import Any

import pyarrow as pa

Shape = Any  # a Python type, None, JSON, (list, an item's shape), or (dict, pairs of a key and a shape)
JSON, HUGE = "json", "huge"
SCALARS = {None: pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string(), JSON: pa.string()}


def merged(one: Shape, other: Shape) -> Shape:
    """Of two items of one list. Those that fit no one type become JSON text."""
    if one is None or other is None or one == other:
        return other if one is None else one
    if {one, other} <= {int, float, HUGE}:
        return float if float in (one, other) else HUGE
    if not (isinstance(one, tuple) and isinstance(other, tuple) and one[0] is other[0]):
        return JSON
    if one[0] is list:
        return list, merged(one[1], other[1])
    first, second = dict(one[1]), dict(other[1])
    return dict, tuple((key, merged(first.get(key), second.get(key))) for key in sorted(first | second))


def shape_of(value: Any, wanted: Shape = None) -> Shape:
    """It has the `wanted` lists and keys, wherever the value has nothing else."""
    kind, inner = wanted if isinstance(wanted, tuple) else (None, None)
    if isinstance(value, list):
        item = item_wanted = inner if kind is list else None
        for one in value:
            item = merged(item, shape_of(one, item_wanted))
        return list, item
    if isinstance(value, dict):
        keys = dict(inner) if kind is dict else {}
        given = sorted(name for name, one in value.items() if one is not None)
        names = sorted({name.lower(): name for name in (*given, *keys)}.values())  # SQL takes no notice of case
        return (dict, tuple((name, shape_of(value.get(name), keys.get(name))) for name in names)) if names else None
    if type(value) is int and not -(2**63) <= value < 2**63:
        return HUGE if abs(value) < 10**38 else float
    if value is None or (type(value) is float and math.isnan(value)):
        return wanted
    return type(value) if type(value) in SCALARS else pa.scalar(value).type


def arrow_type(shape: Shape) -> Any:
    if isinstance(shape, tuple):
        if shape[0] is list:
            return pa.list_(arrow_type(shape[1]))
        return pa.struct([(key, arrow_type(one)) for key, one in shape[1]])
    return shape if isinstance(shape, pa.DataType) else pa.decimal128(38) if shape is HUGE else SCALARS[shape]


def fitted(value: Any, shape: Shape) -> Any:
    """As Arrow takes it for that shape."""
    if value is None or shape is None or value != value:
        return None
    if isinstance(shape, tuple):
        if shape[0] is list:
            return [fitted(one, shape[1]) for one in value]
        return {key: fitted(value.get(key), one) for key, one in shape[1]}
    if shape is JSON and not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, default=str)
    return float(value) if shape is float else value
