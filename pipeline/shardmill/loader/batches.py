"""A PyTorch DataLoader in one call."""

import os
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.loader.sampler import WindowSampler
from shardmill.loader.shards import open_shards
from shardmill.loader.stream import TokenStream
from shardmill.loader.windows import Windows


def data_loader(
    data: str | os.PathLike[str] | TokenStream | Windows,
    *,
    global_batch_size: int,
    length: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = 1,
    start_step: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    **loader_options: Any,
) -> Any:
    """Batches of `Windows`; or, given a `length`, of labelled windows over a stream or an output's train split.

    The rank and world size default to torch.distributed's. Other options, such as `num_workers`, go to DataLoader.
    """
    try:
        import torch.distributed as distributed
        from torch.utils.data import DataLoader
    except ImportError:
        raise ShardmillError("data_loader needs PyTorch. Install shardmill's `torch` extra.") from None
    if isinstance(data, Windows) != (length is None):
        raise ShardmillError("Give data_loader either Windows, or a path or stream together with a `length`.")
    if not isinstance(data, Windows):
        data = Windows(data if isinstance(data, TokenStream) else open_shards(data), length or 0, labels=True)
    grouped = distributed.is_available() and distributed.is_initialized()
    sampler = WindowSampler(
        len(data),
        global_batch_size,
        seed=seed,
        shuffle=shuffle,
        epochs=epochs,
        start_step=start_step,
        rank=(distributed.get_rank() if grouped else 0) if rank is None else rank,
        world_size=(distributed.get_world_size() if grouped else 1) if world_size is None else world_size,
    )
    return DataLoader(data, batch_sampler=sampler, **loader_options)
