"""The options that a dataset's card gives its builder. Each that can change the rows is followed, or refused."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.config.source import Source

HARMLESS = {
    *("name", "config_name", "default", "version", "description", "data_dir", "data_files", "features"),
    *("columns", "usecols", "batch_size", "chunksize", "block_size", "use_threads", "fragment_scan_options"),
    *("engine", "low_memory", "memory_map", "verbose", "newlines_in_values", "parse_agent_traces"),
    *("na_filter", "keep_default_na"),  # every cell is text here, as with these turned off
}
SAME_MEANING = {
    "sep": "delimiter",
    "delimiter": "delimiter",
    "names": "column_names",
    "column_names": "column_names",
    "skiprows": "skip_rows",
    "escapechar": "escape",
    "encoding": "encoding",
    "field": "field",
}
BY_VALUE: dict[str, dict[Any, dict[str, Any]]] = {
    "quoting": {0: {}, 1: {}, 3: {"quoted": False}},
    "quotechar": {'"': {}},
    "header": {"infer": {}},
    "sample_by": {"line": {}, "document": {"document_per": "file"}},
    "keep_linebreaks": {False: {}},
    "on_bad_lines": {"error": {}, "skip": {"on_bad_rows": "skip"}, "warn": {"on_bad_rows": "skip"}},
    "encoding_errors": {"strict": {}, "replace": {"on_invalid_text": "replace"}, "ignore": {"on_invalid_text": "drop"}},
}


def _settings(option: str, value: Any, options: Mapping[str, Any], source: "Source") -> dict[str, Any] | None:
    has_names = bool(options.get("names") or options.get("column_names") or source.column_names)
    if option == "header" and has_names and value in (None, 0):
        return {} if value is None else {"skip_rows": 1} if "skiprows" not in options else None
    if option in HARMLESS or (value is None and option != "header"):
        return {}
    if option == "sample_by" and value == "paragraph" and source.document_separator:
        return {}
    if option in SAME_MEANING:
        return {SAME_MEANING[option]: value}
    return BY_VALUE.get(option, {}).get(value) if isinstance(value, str | int) else None


def follow_card(source: "Source", options: Mapping[str, Any], what: str) -> dict[str, Any]:
    """The source's keys that the options amount to. A key that the source gives is kept."""
    found: dict[str, Any] = {}
    for option, value in options.items():
        try:
            settings = _settings(option, value, options, source)
            checked = source.model_validate({"name": source.name, "hub": what} | (settings or {}))
        except ValueError:
            settings = None
        if settings is None:
            fix = "Set `document_separator: blank_line`, or load" if value == "paragraph" else "Load"
            raise ShardmillError(
                f"{what} has the option `{option}: {value!r}` in its card, which changes its rows, and which shardmill "
                f"cannot follow. {fix} it with `datasets` and pass it from Python as a `dataset`."
            )
        found |= {key: getattr(checked, key) for key in settings}
    defaults = type(source).model_fields
    return {key: value for key, value in found.items() if getattr(source, key) == defaults[key].default != value}
