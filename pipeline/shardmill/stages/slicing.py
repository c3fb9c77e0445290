"""Cuts the documents of some parts into the slices that the shuffle moves."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.mixture.order import SLICE, Slices
from shardmill.stages.parts import TOKEN_END, Part


class SliceTask(NamedTuple):
    part: Part
    before: int  # tokens of its pass
    step: int

    def __str__(self) -> str:
        return self.part.location.url


def find_slice_ends(task: SliceTask) -> NDArray[np.int64]:
    """A slice ends with each document that reaches a multiple of `step`. Gives rows of (documents, tokens) so far."""
    found = [np.zeros((0, 2), np.int64)]
    for first, table in task.part.table_in_steps():
        bounds = table[:, TOKEN_END]
        ends = np.flatnonzero(np.diff((bounds + task.before) // task.step)) + 1
        found.append(np.stack([first + ends, bounds[ends]], axis=1))
    return np.concatenate(found)


def slices_of(parts: Sequence[Part], ends: Iterator[NDArray[np.int64]], first: int) -> Slices:
    rows, so_far = [np.zeros((1, 2), np.int64)], np.zeros(2, np.int64)
    for part in parts:
        rows.append(next(ends) + so_far)
        so_far += (part.documents, part.tokens)
    bounds = np.concatenate([*rows, [so_far]])
    bounds = bounds[:-1] if bounds[-1, 0] == bounds[-2, 0] else bounds
    slices = np.empty(len(bounds) - 1, SLICE)
    slices["first"], slices["documents"], slices["tokens"] = first + bounds[:-1, 0], *np.diff(bounds, axis=0).T
    return slices
