"""Raw text to a trained tokenizer and training-ready token shards.

Names are imported on first use, so `import shardmill` loads neither Ray, Numba nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0"

_HOMES = {
    "Config": "config.schema",
    "ShardmillError": "errors",
    "Tokenizer": "tokenizer.api",
    "WindowSampler": "loader.sampler",
    "Windows": "loader.windows",
    "curate": "job",
    "data_loader": "loader.batches",
    "load_config": "config.loading",
    "open_shards": "loader.shards",
    "run": "job",
    "synthetic_stream": "loader.stream",
    "train": "job",
}
__all__ = [
    "Config",
    "ShardmillError",
    "Tokenizer",
    "WindowSampler",
    "Windows",
    "curate",
    "data_loader",
    "load_config",
    "open_shards",
    "run",
    "synthetic_stream",
    "train",
]

if TYPE_CHECKING:
    from shardmill.config.loading import load_config
    from shardmill.config.schema import Config
    from shardmill.errors import ShardmillError
    from shardmill.job import curate, run, train
    from shardmill.loader.batches import data_loader
    from shardmill.loader.sampler import WindowSampler
    from shardmill.loader.shards import open_shards
    from shardmill.loader.stream import synthetic_stream
    from shardmill.loader.windows import Windows
    from shardmill.tokenizer.api import Tokenizer


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    return getattr(import_module(f"shardmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
