"""The splits of a dataset that was downloaded from the Hub, told by its card or by `datasets`' own file patterns."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml
from wcmatch import glob

from shardmill.errors import ShardmillError, choices, first_line
from shardmill.storage import Location

if TYPE_CHECKING:
    from shardmill.config.source import Source

CARD = "README.md"
MAX_CARD_BYTES = 16 << 20
FRONT_MATTER = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
# As `datasets` names them. It is slow to import, and this is asked of every folder.
EVALUATION = re.compile(r"(^|[-._ 0-9/])(validation|valid|dev|val|test|testing|eval|evaluation)[-._ 0-9/]")
TRAINING = re.compile(r"(^|[-._ 0-9/])train(ing)?[-._ 0-9/]")
SPLIT_NAME = re.compile(r"(data/)?(validation|valid|dev|val|test|eval)(/|\.|-\d+-of-)")
ALL = "all"


class Split(NamedTuple):
    names: list[str]  # of its files
    options: dict[str, Any]  # the card's, for its builder


def _configs(folder: Location) -> dict[str, dict[str, Any]]:
    card = folder / CARD
    found = card.stat() and FRONT_MATTER.match(card.read(0, MAX_CARD_BYTES).decode("utf-8-sig", "replace"))
    if not found or not re.search(r"(?m)^configs:", found[1]):
        return {}
    try:
        return {str(one["config_name"]): one for one in yaml.safe_load(found[1])["configs"]}
    except (yaml.YAMLError, KeyError, TypeError, RecursionError) as error:
        raise ShardmillError(f"{card}: its `configs` cannot be read ({first_line(error)}). Correct them.") from error


def chosen_splits(source: "Source", splits: Collection[str], what: object) -> list[str]:
    """Of those that a dataset has. Unless it names one, an evaluation set is all that is not for training."""
    if source.split == ALL and ALL not in splits:
        return list(splits)
    if source.is_evaluation and "split" not in source.model_fields_set:
        return [name for name in splits if not TRAINING.search(f"{name}/")] or list(splits)
    if source.split not in splits:
        raise ShardmillError(
            f"{what} has no split {source.split!r}. Set `split`. {choices(source.split, [*splits, ALL])}"
        )
    return [source.split]


def _chosen_config(folder: Location, wanted: str | None) -> dict[str, Any]:
    configs = _configs(folder)
    usual = [name for name, one in configs.items() if one.get("default") or name == "default" or len(configs) == 1]
    if (name := wanted or next(iter(usual), None)) in configs or not (wanted or configs):
        return configs.get(name or "", {})
    problem = f"has no config {wanted!r}" if wanted else "has several configs"
    raise ShardmillError(f"The dataset in {folder} {problem}. Set `config`. {choices(wanted or '', configs)}")


def _matching(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    patterns = [pattern.removeprefix("./") for pattern in patterns]
    return glob.globfilter(names, patterns, flags=glob.GLOBSTAR | glob.DOTGLOB | glob.CASE)


def _by_usual_patterns(names: Sequence[str]) -> Mapping[Any, list[str]]:
    from datasets import data_files

    if sharded := _matching(names, [data_files.SPLIT_PATTERN_SHARDED.format(split="*")]):
        splits = {re.split(r"-\d{5}-of-", name.rpartition("/")[2])[0] for name in sharded}
        return {one: _matching(sharded, [data_files.SPLIT_PATTERN_SHARDED.format(split=one)]) for one in sorted(splits)}
    for patterns in (data_files.DEFAULT_PATTERNS_SPLIT_IN_DIR_NAME, data_files.DEFAULT_PATTERNS_SPLIT_IN_FILENAME):
        if found := {split: own for split in patterns if (own := _matching(names, patterns[split]))}:
            return found
    return {}


def _split(source: "Source", folder: Location, names: Sequence[str]) -> Split:
    from datasets.data_files import sanitize_patterns

    config = _chosen_config(folder, source.config)
    prefix = f"{str(config['data_dir']).strip('/')}/" if config.get("data_dir") else ""
    inner = [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
    if config.get("data_files"):
        found = {split: _matching(inner, own) for split, own in sanitize_patterns(config["data_files"]).items()}
    else:
        found = dict(_by_usual_patterns(inner))
    splits = {str(split): own for split, own in found.items()}
    if not splits and source.split not in ("train", ALL) and not source.is_evaluation:
        raise ShardmillError(
            f"Source {source.name}: {folder} has no splits, and so no {source.split!r}. Remove `split`."
        )
    chosen = [name for split in chosen_splits(source, splits, folder) for name in splits[split]] if splits else inner
    return Split([prefix + name for name in chosen], config)


def _check_is_one_split(source: "Source", folder: Location, names: Sequence[str]) -> None:
    if source.document_per == "file":  # in a tree of code, only the folders at the top can be splits
        names = [f"{name.partition('/')[0]}/" for name in names if "/" in name]
    suspects = [name for name in names if EVALUATION.search(name)]
    has_training = any(TRAINING.search(name) for name in set(names).difference(suspects))
    is_named = source.document_per != "file" and any(map(SPLIT_NAME.match, suspects))
    if suspects and len(suspects) < len(names) and (has_training or is_named):
        raise ShardmillError(
            f"Source {source.name} would train on test or validation data, such as {folder / suspects[0]}. "
            f"{'Set `split: train`' if has_training else 'Narrow `path`'} to leave that out, or set `split: all` to "
            "take everything."
        )


def choose_split(source: "Source", folder: Location, names: Sequence[str]) -> Split:
    """`names` are of the data files below `folder`."""
    if source.split == ALL and not source.config:
        return Split(list(names), {})
    if "split" in source.model_fields_set or source.config:
        return _split(source, folder, names)
    configs = _configs(folder)
    if len(configs) > 1 or any(one.keys() - {"config_name", "data_files", "default"} for one in configs.values()):
        raise ShardmillError(
            f"Source {source.name}: the {CARD} of {folder} says how its files are read. Set `config` to follow it, or "
            f"`split: all` to take every file as it is. {choices('', configs)}"
        )
    if source.is_evaluation:
        tests = [name for name in names if EVALUATION.search(name) or not TRAINING.search(name)]
        return Split(tests or list(names), {})
    _check_is_one_split(source, folder, names)
    return Split(list(names), {})
