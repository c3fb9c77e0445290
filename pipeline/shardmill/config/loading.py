"""Reads a config file and applies dotted overrides."""

import json
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml
from pydantic import BaseModel

from shardmill.config.messages import Place, explained
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError, choices
from shardmill.storage import locate

MAX_BYTES = 4 << 20
MAX_DEPTH = 20
MAX_VALUES = 500_000  # with aliases expanded
NULLS = ("", "~", "null", "Null", "NULL")
ODD_SPACE = re.compile("[\u00a0\u2000-\u200b\u202f\u205f\u2060\u3000]")
QUOTED_OR_COMMENT = re.compile(r"""'[^']*'|"[^"]*"|(^| )#.*""")
# An override of one of these is text even if it starts with a bracket.
TEXT_KEYS = (
    "pattern",
    "begin_token",
    "end_token",
    "bos",
    "eos",
    "pad",
    "unk",
    "delimiter",
    "escape",
    "document_separator",
    "where",
    "template",
    "chat_template",
)
# An override of a key removes the settings that it stands in place of.
RIVALS = {
    "path": ("hub", "config", "revision", "dataset"),
    "hub": ("path", "dataset"),
    "column": ("template", "messages", "prompt", "completion"),
    "template": ("column",),
    "messages": ("column", "prompt", "completion"),
    "load": ("train",),
    "train": ("load",),
}


class _Tree:
    """YAML as dicts, lists and strings. The schema gives values their types, so `no` and `0123` stay as written."""

    def __init__(self, text: str, origin: str) -> None:
        self.origin, self.text = origin, text
        self.lines: dict[Place, int] = {}
        self._values = 0
        try:
            root = yaml.compose(text, yaml.BaseLoader)
        except RecursionError:
            raise ShardmillError(f"{origin} is nested more than {MAX_DEPTH} deep. Flatten it.") from None
        except yaml.YAMLError as error:
            mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
            raise ShardmillError(
                f"{origin}{f', line {mark.line + 1}' if mark else ''}: not valid YAML: "
                f"{' '.join(str(problem).split())}. "
                "Indent with spaces, and put patterns and other odd text in single quotes."
            ) from None
        self.value = None if root is None else self._build(root, ())

    def _fail(self, node: yaml.Node, problem: str) -> ShardmillError:
        return ShardmillError(f"{self.origin}, line {node.start_mark.line + 1}: {problem}")

    def _build(self, node: yaml.Node, place: Place, depth: int = 0) -> Any:
        self._values += 1
        if depth > MAX_DEPTH or self._values > MAX_VALUES:
            raise self._fail(node, f"a config holds at most {MAX_VALUES:,} values, {MAX_DEPTH} deep. Simplify it.")
        self.lines.setdefault(place, node.start_mark.line + 1)
        if isinstance(node, yaml.ScalarNode):
            text = node.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # JSON escapes 🌾 as two
            return None if text in NULLS and not node.style else text
        if isinstance(node, yaml.SequenceNode):
            return [self._build(item, (*place, at), depth + 1) for at, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in own:
                raise self._fail(key, "this key is given twice, or is not a plain word. Keep one plain key.")
            if key.value != "<<":
                self.lines[(*place, key.value)] = key.start_mark.line + 1
                own[key.value] = self._build(value, (*place, key.value), depth + 1)
                continue
            for parent in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(parent, yaml.MappingNode):
                    raise self._fail(key, "<< merges only sections of `key: value` lines.")
                inherited = self._build(parent, place, depth + 1) | inherited
        return inherited | own


@contextmanager
def _odd_spaces_named(text: str, origin: str) -> Iterator[None]:
    """They come with text that was copied from a web page, and no other message would show them."""
    try:
        yield
    except ShardmillError:
        for number, line in enumerate(text.split("\n"), 1):
            if found := ODD_SPACE.search(QUOTED_OR_COMMENT.sub("", line)):
                raise ShardmillError(
                    f"{origin}, line {number}: it holds a {unicodedata.name(found[0]).lower()} "
                    f"(U+{ord(found[0]):04X}), which YAML does not take for a space. Type an ordinary one."
                ) from None
        raise


def _read(path: str) -> _Tree:
    data = locate(path).read(0, MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ShardmillError(f"{path} is over {MAX_BYTES >> 20} MiB, which no config is. Check the path.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ShardmillError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    if text.lstrip().startswith("{"):  # JSON may be indented with tabs, which YAML refuses
        text = re.sub(r"(?m)^\t+", " ", text)
    with _odd_spaces_named(text, path):
        tree = _Tree(text, path)
        if not isinstance(tree.value, dict):
            raise ShardmillError(f"{path} holds no settings. A config has `sources`, `tokenizer` and `output`.")
    return tree


def _plain(value: Any) -> Any:
    """A copy as dicts and lists, to be changed freely."""
    if isinstance(value, BaseModel):
        value = {key: getattr(value, key) for key in value.model_fields_set}
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def _item(key: str, items: list[Any], rest: str, override: str) -> tuple[int, str]:
    """The source or phase that `rest` starts with, by name or number, and the keys after it. A name may hold dots."""
    stem = "evaluation" if key == "decontaminate" else "source"
    names = [str(one.get("name", f"{stem}{at + 1}")) if isinstance(one, dict) else "" for at, one in enumerate(items)]
    for at, name in [
        *sorted(enumerate(names), key=lambda pair: -len(pair[1])),
        *((n, str(n)) for n in range(len(names))),
    ]:
        if rest.startswith(name + ".") and isinstance(items[at], dict):
            return at, rest[len(name) + 1 :]
    raise ShardmillError(f"{override}: write {key}.NAME.KEY. {choices(rest.partition('.')[0], names)}")


def _filter(section: dict[str, Any], rest: str, override: str) -> tuple[int, dict[str, Any]]:
    """The source's first filter that `rest` names."""
    given = section.get("filters") or []
    filters = section["filters"] = given if isinstance(given, list) else [given]
    filters[:] = [{one: None} if isinstance(one, str) else one for one in filters]
    names = [next(iter(one), "") if isinstance(one, dict) else "" for one in filters]
    if (name := rest.partition(".")[0]) not in names:
        raise ShardmillError(f"{override}: the source has no such filter. {choices(name, names)}")
    return names.index(name), filters[names.index(name)]


def _override(settings: dict[str, Any], override: str) -> Place:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted:
        raise ShardmillError(f"{override!r} is no override. Write KEY=VALUE, like output.shard_tokens=1M.")
    section, place = settings, list[str | int]()
    if (
        (key := dotted.partition(".")[0]) in ("sources", "phases", "decontaminate")
        and key != dotted
        and isinstance(settings.get(key), list)
    ):
        at, dotted = _item(key, settings[key], dotted.removeprefix(f"{key}."), dotted)
        section, place = settings[key][at], [key, at]
        if dotted.startswith("filters."):
            at, section = _filter(section, dotted := dotted.removeprefix("filters."), override)
            place += ["filters", at]
    *path, last = dotted.split(".")
    structured = text.startswith(("[", "{", '"', "'")) and last not in TEXT_KEYS
    value = _Tree(text, f"The override {dotted}").value if structured else None if text in NULLS else text
    for depth, key in enumerate((*path, last)):
        for rival in RIVALS.get(key, ()) if value is not None else ():
            section.pop(rival, None)
        if depth < len(path):
            if key == "dedup" and section.get(key) in ("exact", "minhash"):
                section[key] = {"method": section[key]}
            if key == "tokenizer" and isinstance(section.get(key), str | os.PathLike):
                section[key] = {"load": section[key]} if [*path, last][depth + 1] != "train" else {}
            section[key] = section[key] if isinstance(section.get(key), dict) else {}
            section = section[key]
    section[last] = value
    return (*place, *path, last)


def load_config(config: "str | os.PathLike[str] | Mapping[str, Any] | Config", *overrides: str) -> Config:
    """A checked config from a YAML or JSON file, a dict or another config, with overrides such as "seed=1"."""
    tree = _read(os.fspath(config)) if isinstance(config, str | os.PathLike) else None
    settings = tree.value if tree else _plain(config)
    if not isinstance(settings, dict):
        raise TypeError(f"A config is a path, a dict or a Config, not {type(config).__name__}.")
    if not all(isinstance(override, str) for override in overrides):
        raise TypeError('Each override is an argument of its own, like "seed=1".')
    overridden = [_override(settings, override) for override in overrides]

    def locate_key(place: Place) -> str:
        if place and any(place[: len(one)] == one[: len(place)] for one in overridden):
            return ", as overridden"
        known = [place[:size] for size in range(len(place), 0, -1) if tree and place[:size] in tree.lines]
        return f", line {tree.lines[known[0]]}" if tree and known else ""

    checked = Config.__new__(Config)
    origin = tree.origin if tree else "The config"
    with _odd_spaces_named(tree.text if tree else "", origin), explained(origin, settings, locate_key):
        BaseModel.__init__(checked, **settings)
    return checked
