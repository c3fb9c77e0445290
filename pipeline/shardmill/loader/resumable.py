"""A DataLoader that knows its step. This is the one module that needs PyTorch."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from shardmill.errors import ShardmillError
from shardmill.loader.sampler import WindowSampler
from shardmill.loader.windows import Windows


def collate_with_lengths(items: list[dict[str, Any]]) -> dict[str, Any]:
    """The cumulative lengths count through the batch's rows, one after another."""
    batch = default_collate(items)
    positions = batch["position_ids"].flatten()
    edges = torch.cat([(positions == 0).nonzero().flatten(), torch.tensor([len(positions)])]).to(torch.int32)
    longest = int(edges.diff().max())
    lengths = {"cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "max_length_q": longest, "max_length_k": longest}
    return batch | lengths | {"use_cache": False}  # with its cache, a model of transformers attends across documents


class ResumableLoader(DataLoader):
    def __init__(self, windows: Windows, sampler: WindowSampler, settings: dict[str, Any], **options: Any) -> None:
        """`settings` are those that decide a step's windows."""
        super().__init__(windows, batch_sampler=sampler, **options)
        self._sampler, self._settings = sampler, settings | {"length": windows.length, "stride": windows.stride}
        self._phases = [
            f"{phase.identity} {size}" for phase, size in zip(windows.stream.phases, windows.phase_sizes, strict=True)
        ]
        self._first_step = self._step = sampler.start_step

    def __iter__(self) -> Iterator[Any]:
        self._step = self._sampler.start_step
        return self._counted(self._sampler.steps(), super().__iter__())

    def _counted(self, steps: Iterator[int], batches: Iterator[Any]) -> Iterator[Any]:
        for step, batch in zip(steps, batches, strict=False):
            self._step = step + 1
            yield batch
        self._sampler.start_at(self._first_step)  # a loaded state serves one pass

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank. It counts the batches handed out, not those that workers hold."""
        return {
            "step": self._step,
            "steps_per_epoch": self._sampler.steps_per_epoch,
            "phases": self._phases,
            **self._settings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there, at any world size, and also after phases were appended."""
        for name, value in self._settings.items():
            if state[name] != value:
                raise ShardmillError(f"The state was saved with {name}={state[name]}, not {value}. Use the same.")
        if self._phases[: len(state["phases"])] != list(state["phases"]):
            raise ShardmillError("The state was saved for other data. Open the same output, split and source.")
        if len(self._phases) > len(state["phases"]) and state["step"] > state["steps_per_epoch"]:
            raise ShardmillError("The state is from a later epoch, and phases have been added since. Use `start_step`.")
        self._sampler.start_at(state["step"])
        self._step = state["step"]
