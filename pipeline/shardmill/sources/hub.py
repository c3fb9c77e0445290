"""Resolves a Hub dataset to its files at one commit. Only the driver does this: look-ups from workers earn 429s."""

import dataclasses
import os
import posixpath
from typing import TYPE_CHECKING, Any

from shardmill.errors import ShardmillError, choices, first_line
from shardmill.sources.cards import follow_card
from shardmill.sources.files import Found, format_of
from shardmill.sources.splits import chosen_splits
from shardmill.storage import Entry
from shardmill.storage.hub import HubLocation, ask_hub

if TYPE_CHECKING:
    from shardmill.config.source import Source


def _options(config: Any) -> dict[str, Any]:
    """Those that differ from the builder's defaults."""
    given = {field: getattr(config, field.name) for field in dataclasses.fields(config)}
    return {field.name: value for field, value in given.items() if repr(value) != repr(field.default)}


def _builder_config(repository: str, config: str | None, commit: str) -> Any:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    import datasets

    what = f"The dataset {repository}"
    if os.path.exists(repository):  # `datasets` would read that folder in its place
        raise ShardmillError(f"{what} has the name of a folder here. Run from elsewhere, or give it as `path`.")
    shown = not datasets.utils.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        return ask_hub(what, lambda: datasets.load_dataset_builder(repository, config, revision=commit).config)
    except (ValueError, OSError, RuntimeError) as error:
        names = []
        if isinstance(error, ValueError):
            names = ask_hub(what, lambda: datasets.get_dataset_config_names(repository, revision=commit))
        if names and config not in names:
            problem = f"has no config {config!r}" if config else "has several configs"
            raise ShardmillError(f"{what} {problem}. Set `config`. {choices(config or '', names)}") from error
        raise ShardmillError(f"{what} cannot be read by `datasets`: {first_line(error)}. Check its page.") from error
    finally:
        if shown:
            datasets.enable_progress_bars()


def resolve_hub(source: "Source", pinned: str | None) -> Found:
    """The split's files, at the commit `pinned` if given, else the one that `revision` names now."""
    from huggingface_hub import HfApi

    assert source.hub is not None
    repository, api, what = source.hub, HfApi(), f"The dataset {source.hub}"
    info = ask_hub(what, lambda: api.dataset_info(repository, revision=pinned or source.revision, timeout=60))
    commit = str(info.sha)
    if info.gated:
        ask_hub(what, lambda: api.auth_check(repository, repo_type="dataset"))
    config = _builder_config(repository, source.config, commit)
    settings = follow_card(source, _options(config), what)
    source = source.model_copy(update=settings)
    splits = {str(name): files for name, files in (config.data_files or {}).items()}
    urls = [url for split in chosen_splits(source, splits, what) for url in splits[split]]
    paths = [url.partition(f"@{commit}/")[2] for url in urls]
    for url, path in zip(urls, paths, strict=True):
        if not path or format_of(path, source) is None:
            raise ShardmillError(
                f"{what} has the file {url}, which shardmill cannot stream. Set `format` if it is text."
            )
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths]) or None
    tree = ask_hub(
        what, lambda: list(api.list_repo_tree(repository, folder, recursive=True, revision=commit, repo_type="dataset"))
    )
    sizes = {item.path: getattr(item, "size", 0) for item in tree}
    root = HubLocation(f"hf://datasets/{info.id}@{commit}", api.endpoint)
    return Found([Entry(root / path, sizes[path], commit) for path in paths], commit, settings)
