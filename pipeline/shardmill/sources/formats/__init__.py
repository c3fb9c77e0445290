"""One module for each file format. Each has `cut(whole, target)`, which divides a file, or one of its units, into
units of about `target` bytes, and `read(unit)`, which yields its rows."""

from importlib import import_module
from types import ModuleType

from shardmill.sources.units import GROUP

MODULES = {"tsv": "csv", "json": "json_values", "files": "whole_files"}


def reader(format_name: str) -> ModuleType:
    name = "small_files" if format_name.endswith(GROUP) else MODULES.get(format_name, format_name)
    return import_module(f"{__name__}.{name}")
