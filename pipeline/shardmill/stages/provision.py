"""Finds or makes the parts that a layout's shards are cut from."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError, raise_if_error
from shardmill.stages.encode import EncodeStage
from shardmill.stages.layout import Layout, fragments
from shardmill.stages.parts import TOKEN_END, Part


class Parts:
    """The part of each of a layout's uses. Those that are not known to be whole are checked, or made again."""

    def __init__(self, layout: Layout, encode: EncodeStage) -> None:
        self.layout, self.encode = layout, encode
        self.known: dict[int, Part] = {}

    def provide(self, uses: Iterable[int]) -> None:
        if not (needed := sorted(set(uses) - self.known.keys())):
            return
        with self.encode.waves() as run_wave:
            made = run_wave([self.layout.uses[at].task for at in needed])
        for at, part in zip(needed, map(raise_if_error, made), strict=True):
            use = self.layout.uses[at]
            if (part.documents, part.tokens) != (use.documents, use.tokens):
                raise ShardmillError(
                    f"{use.unit} no longer gives the tokens that it gave. Start anew with --overwrite."
                )
            self.known[at] = part

    def forget(self, urls: set[str]) -> None:
        self.known = {at: part for at, part in self.known.items() if part.location.url not in urls}

    def lengths(self, use_starts: NDArray[np.int64], first: int, count: int) -> NDArray[np.int64]:
        found = fragments(use_starts, np.array([first]), np.array([first + count])).tolist()
        self.provide(use for use, _, _ in found)
        return np.concatenate([np.diff(self.known[use].table(at, n)[:, TOKEN_END]) for use, at, n in found])
