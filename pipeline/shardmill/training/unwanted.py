"""The documents that no train shard will hold, and that a tokenizer should not learn from either."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.curation.tags import Tagger
from shardmill.hashing import fingerprint
from shardmill.mixture.targets import Phase
from shardmill.sources.view import Documents


class Unwanted(NamedTuple):
    """Those of a source that were taken down, have no copies, or are in a group without weight."""

    tagger: Tagger
    groups: dict[str, bool]  # whether each is unwanted; the empty name stands for all that are not named

    @classmethod
    def of(cls, tagger: Tagger, source: int, phases: Sequence[Phase]) -> Self | None:
        def has_weight(phase: Phase, group: str) -> bool:
            if phase.groups:
                return bool(phase.groups.get((source, group), phase.groups.get((source, ""))))
            return not phase.mixture.weights or bool(phase.mixture.weights[source])

        names = sorted({"", *(group for phase in phases for at, group in phase.groups if at == source)})
        groups = {name: not any(has_weight(phase, name) for phase in phases) for name in names}
        if not tagger.group_by or len(set(groups.values())) == 1:  # one with no weight at all may have a `sample`
            groups = {}
        repeat = None if tagger.rank_by else tagger.repeat  # percentiles are found later
        tagger = Tagger(tagger.group_by if groups else None, repeat=repeat, mask=tagger.mask, barred=tagger.barred)
        return cls(tagger, groups) if groups or repeat or tagger.barred else None

    @property
    def key(self) -> str:
        return fingerprint(self.tagger.key, self.groups)

    def __call__(self, batch: Documents) -> NDArray[np.bool_]:
        copies, groups, _ = self.tagger(batch)
        names = [] if groups is None else groups.to_pylist()
        return (copies <= 0) | np.array([self.groups.get(name, self.groups[""]) for name in names] or False)
