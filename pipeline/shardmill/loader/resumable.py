"""A DataLoader that knows its step. This is the one module that needs PyTorch."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from shardmill.errors import ShardmillError
from shardmill.loader.sampler import Origin, WindowSampler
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
        self._phases, self._sizes, self._origin = windows.identities, windows.phase_sizes, sampler.origin
        self._first_step = self._step = sampler.start_step
        self._selection = json.dumps(windows.selection)

    def __iter__(self) -> Iterator[Any]:
        self._step, self._origin = self._sampler.start_step, self._sampler.origin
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
            "selection": self._selection,
            "origin": list(self._origin),
            **self._settings,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next pass goes on from there, at any world size or batch size, and also after phases were appended."""
        for name, value in self._settings.items():
            if state[name] != value and name != "global_batch_size":
                raise ShardmillError(f"The state was saved with {name}={state[name]}, not {value}. Use the same.")
        if self._phases[: len(state["phases"])] != list(state["phases"]):
            raise ShardmillError("The state was saved for other data. Open the same output, split and source.")
        if state.get("selection", self._selection) != self._selection:
            raise ShardmillError(
                f"The state's windows were split or sorted otherwise: {state['selection']}, not {self._selection}. "
                "If a takedown has changed their scores since, use `start_step`."
            )
        sizes, origin = self._sizes[: len(state["phases"])], Origin(*state.get("origin", ()))
        before = WindowSampler(sizes, state["global_batch_size"], epochs=None, drop_last=state["drop_last"])
        before.start_at(state["step"], origin)
        if len(sizes) < len(self._sizes) and before.reached().epoch:
            raise ShardmillError("The state is from a later epoch, and phases have been added since. Use `start_step`.")
        is_same = state["global_batch_size"] == self._settings["global_batch_size"]
        self._step, self._origin = state["step"], origin if is_same else before.reached()
        self._sampler.start_at(self._step, self._origin)
