"""A view says how a source's rows become documents: how its files are read, and which steps the rows then pass.

Sampling, encoding, `plan`, `compare` and `verify` all see a source through its view, with `read_documents`.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shardmill.hashing import fingerprint
from shardmill.records import to_json
from shardmill.sources.pages import Extractor
from shardmill.sources.values import Column, IfPresent, as_bytes, take_values
from shardmill.storage import Location
from shardmill.texts import Texts, from_bytes, take

if TYPE_CHECKING:
    from shardmill.sources.cuts import CutStep
    from shardmill.sources.holdout import Holdout
    from shardmill.sources.ledger import Ledger
    from shardmill.sources.units import Rows
    from shardmill.sources.verdicts import UnitVerdicts

OTHER_SIDE = "held_out"  # the reason under which a holdout counts what it leaves out
NO_COPIES, TAKEN_DOWN = "zero_copies", "taken_down"  # and those of tags. None of the three is listed in `removed/`
UNCUT = "shardmill uncut"  # a column with the texts before their cuts
ONLY_FOR_WORK = "\0"  # what follows it in a step's key decides which stored work serves, and not which job this is


@dataclass(frozen=True, slots=True)
class Reading:
    """The settings of a source that decide which rows a file gives."""

    column: str = "text"
    id_column: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    encoding: str = "utf-8"
    on_invalid_text: str = "fail"
    on_bad_rows: str = "fail"
    escape: str | None = None
    column_names: tuple[str, ...] | None = None
    skip_rows: int = 0
    field: str | None = None
    document_separator: str | None = None  # a line's text, which is empty for a blank line
    parse_special_tokens: bool | tuple[str, ...] = False


class Documents(NamedTuple):
    texts: Texts  # valid UTF-8; none null or empty
    rows: NDArray[np.int64]  # counted from the unit's start
    ids: Texts | None
    columns: Mapping[str, Column] = MappingProxyType({})  # the view's

    def take(self, places: NDArray[np.int64]) -> "Documents":
        """`places` rise."""
        if len(places) == len(self.rows):
            return self
        columns = {name: take_values(values, places) for name, values in self.columns.items()}
        ids = None if self.ids is None else take(self.ids, places)
        return Documents(take(self.texts, places), self.rows[places], ids, columns)


class Step(Protocol):
    """Maps a batch to a batch. It knows no files and no engine, and must be hashable and picklable."""

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that it reads, besides the text."""

    @property
    def key(self) -> str:
        """Changes with anything that changes its result."""

    @property
    def rewrites(self) -> bool:
        """Whether it may change a text."""

    def __call__(self, batch: Documents, ledger: "Ledger") -> Documents:
        """Only the ledger may leave a document out."""


def makes_column(step: Step) -> str | None:
    return getattr(step, "score_column", None)


def _in_turn(masks: list[Callable[[Texts], Texts]], texts: Texts) -> Texts:
    for mask in masks:
        texts = mask(texts)
    return texts


def _with_hash(masked: bytes, original: bytes) -> bytes:
    return masked.strip() + b"#" + hashlib.sha256(original.strip()).hexdigest()[:16].encode()


def _waits(step: Step) -> bool:
    return getattr(step, "waits_for_verdicts", False)


class Composer(Protocol):
    """Makes rows' texts from their columns."""

    @property
    def columns(self) -> tuple[str, ...]: ...

    @property
    def key(self) -> str: ...

    def __call__(self, rows: "Rows") -> "Rows": ...


class Joined(Protocol):
    """Gives documents that were joined from a source's rows."""

    @property
    def key(self) -> str: ...

    def rows(self, bucket: int) -> Iterator["Rows"]: ...


class Fim(NamedTuple):
    rate: float
    spm_rate: float
    tokens: tuple[str, str, str]  # before the prefix, the suffix and the middle


class Keeping(NamedTuple):
    """Where the result of the first steps is kept, and what any pass may need of it."""

    folder: Location
    holdout: "Holdout | None"
    columns: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class View:
    reading: Reading = Reading()
    steps: tuple[Step, ...] = ()
    holdout: "Holdout | None" = None
    composer: Composer | None = None  # `reading.column` is then the first of its columns, and need not hold text
    verdicts: "UnitVerdicts | None" = None
    extra_columns: tuple[str, ...] = ()  # that the reader itself wants
    later_columns: tuple[str, ...] = ()  # for tags and joining, which come after the steps and are not in the key
    fim: Fim | None = None  # nor is this
    joined: Joined | None = None  # for units of that format
    extractor: Extractor = field(default_factory=Extractor)
    cuts: tuple["CutStep", ...] = ()  # between the first steps and the last
    keeping: Keeping | None = None

    @property
    def first_steps(self) -> tuple[Step, ...]:
        """Verdicts spare the filters, unless their result is kept or cuts must come between."""
        steps = tuple(step for step in self.steps if not _waits(step))
        if (verdicts := self.verdicts) and not (self.keeping or self.cuts):
            return verdicts, *(
                step for step in steps if (step.rewrites and verdicts.is_rewritten) or makes_column(step)
            )
        return steps

    @property
    def last_steps(self) -> tuple[Step, ...]:
        steps = (
            (self.verdicts if self.keeping or self.cuts else None, *filter(_waits, self.steps)) if self.verdicts else ()
        )
        return tuple(step for step in (*steps, self.holdout) if step)

    @property
    def _parts(self) -> tuple[Composer | Step, ...]:
        return *filter(None, [self.composer]), *self.first_steps, *self.last_steps

    def without_steps(self) -> "View":
        return replace(
            self, steps=(), verdicts=None, cuts=(), keeping=None, extractor=replace(self.extractor, blockers=())
        )

    @property
    def masker(self) -> Callable[[Texts], Texts] | None:
        """For what is stored beside the text, if a step masks addresses."""
        masks = [step.masked for step in self.steps if hasattr(step, "masked")]
        return partial(_in_turn, masks) if masks else None

    def masked_ids(self, ids: Texts) -> Texts:
        """One that changes gets a hash of what it was, by which it stays apart from others and can be found."""
        if (mask := self.masker) is None or (masked := mask(ids)).equals(ids):
            return ids
        pairs = zip(as_bytes(ids).to_pylist(), as_bytes(masked).to_pylist(), strict=True)
        return from_bytes([old if old == new else _with_hash(new, old) for old, new in pairs], ids.type)

    @property
    def is_held_out(self) -> bool:
        return bool(self.holdout and self.holdout.keeps_held_out)

    def held_out(self) -> "View":
        """Of the documents on the other side."""
        assert self.holdout is not None
        return replace(self, holdout=replace(self.holdout, keeps_held_out=True))

    def marking(self) -> "View":
        return replace(self, holdout=self.holdout and replace(self.holdout, keeps_held_out=None))

    def both_sides(self) -> "View":
        return replace(self, holdout=None)

    @property
    def columns(self) -> list[str]:
        names = [*(name for one in self._parts for name in one.columns), *self.extra_columns, *self.later_columns]
        names += self.keeping.columns if self.keeping else ()
        return list(dict.fromkeys(sorted(names, key=lambda name: isinstance(name, IfPresent))))

    @property
    def key(self) -> str:
        return fingerprint(to_json(self.reading), [one.key for one in (*self._parts, *self.cuts, self.joined) if one])
