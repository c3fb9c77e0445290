"""A PyTorch DataLoader in one call."""

import inspect
import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardmill.errors import ShardmillError
from shardmill.loader.sampler import WindowSampler
from shardmill.loader.shards import Path, open_shards
from shardmill.loader.stream import TokenStream
from shardmill.loader.windows import Windows


def _options_of(function: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """Takes those that the function has out of `options`."""
    return {name: options.pop(name) for name in list(inspect.signature(function).parameters)[1:] if name in options}


def _windows(
    data: Path | Sequence[Path] | TokenStream | Windows, length: int | None, options: dict[str, Any]
) -> Windows:
    opening, cutting = _options_of(open_shards, options), _options_of(Windows, options)
    if vain := [*opening] * isinstance(data, TokenStream | Windows) + [*cutting] * isinstance(data, Windows):
        raise ShardmillError(f"`{vain[0]}` comes too late for a stream or Windows. Give it where those are made.")
    if isinstance(data, Windows) and length is None:
        return data
    if not isinstance(data, Windows):
        stream = data if isinstance(data, TokenStream) else open_shards(data, **opening)
        if (length := stream.row_length if length is None else length) is not None:
            return Windows(stream, length, **{"labels": True, **cutting})
    raise ShardmillError("Give data_loader either Windows, or a path or stream together with a `length`.")


def _rank_and_world_size() -> tuple[int, int]:
    """torchrun sets the variables before the program has made its process group."""
    import torch.distributed as distributed

    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def data_loader(
    data: Path | Sequence[Path] | TokenStream | Windows,
    *,
    global_batch_size: int,
    length: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    epochs: int | None = 1,
    start_step: int = 0,
    rank: int | None = None,
    world_size: int | None = None,
    drop_last: bool = True,
    skip_steps: Collection[int] = (),
    cu_seq_lens: bool | None = None,
    **loader_options: Any,
) -> Any:
    """Batches of `Windows`; or, given a `length`, of labelled windows over a stream or an output.

    It takes the options of `open_shards`, such as `split`, and of `Windows`. The rest, such as `num_workers`, go to
    DataLoader. The rank and world size default to torch.distributed's, or torchrun's.

    `cu_seq_lens` adds the documents' lengths as FlashAttention takes them. For an output with masks, that and
    `position_ids` are the default, and so is the `length` of its rows.
    """
    try:
        from shardmill.loader.resumable import ResumableLoader, collate_with_lengths
    except ImportError:
        raise ShardmillError("data_loader needs PyTorch. Install shardmill's `torch` extra.") from None
    if cu_seq_lens and not isinstance(data, Windows):
        loader_options["position_ids"] = True
    windows, (own_rank, ranks) = _windows(data, length, loader_options), _rank_and_world_size()
    if cu_seq_lens or (cu_seq_lens is None and windows.stream.has_masks and windows.has_position_ids):
        if not windows.has_position_ids:
            raise ShardmillError("cu_seq_lens needs Windows with `position_ids=True`.")
        loader_options.setdefault("collate_fn", collate_with_lengths)
    world_size = ranks if world_size is None else world_size
    rank = (own_rank if world_size > 1 else 0) if rank is None else rank
    settings: dict[str, Any] = {
        "global_batch_size": global_batch_size,
        "seed": seed,
        "shuffle": shuffle,
        "drop_last": drop_last,
    }
    sampler = WindowSampler(
        windows.phase_sizes,
        epochs=epochs,
        start_step=start_step,
        rank=rank,
        world_size=world_size,
        skip_steps=skip_steps,
        **settings,
    )
    return ResumableLoader(windows, sampler, settings, **loader_options)
