"""Encodes batches of documents, with the kernels where they can serve and else with the tokenizer's library."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.texts import Texts, from_bytes, sizes, starts_of, take
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.harm import Harm, Notes
from shardmill.tokenizer.library import LibraryEncoder
from shardmill.tokenizer.pattern.syntax import Unsupported
from shardmill.tokenizer.plan import Plan, make_plan, narrowest
from shardmill.tokenizer.spec import Spec

if TYPE_CHECKING:
    from shardmill.tokenizer.segments import Segments

# Of a batch that is checked. The library is a hundred times slower, and would decide the time for small files.
CHECKED_SHARE, LEAST_CHECKED_BYTES, MOST_CHECKED_BYTES = 1 / 256, 512, 8192
CHECKED_DOCUMENTS = 32
NO_TOKEN = -1
Opens = NDArray[np.bool_] | None  # for texts that are segments: whether each is the first of its own text


class Encoded(NamedTuple):
    ids: NDArray[Any]
    ends: NDArray[np.int64]


class Separators(NamedTuple):
    """The ids before and after each document."""

    begin: int | None = None
    end: int | None = None

    @property
    def ids(self) -> list[int]:
        return [token for token in self if token is not None]


def _with_separators(ids: NDArray[Any], ends: NDArray[np.int64], begin: int, end: int) -> Encoded:
    starts = np.append(0, ends[:-1])[: len(ends)]
    marks = [(places, token) for places, token in ((starts, begin), (ends, end)) if token != NO_TOKEN]
    if not marks:
        return Encoded(ids, ends)
    places = np.stack([places for places, _ in marks], axis=1).reshape(-1)
    tokens = np.tile([token for _, token in marks], len(ends))
    return Encoded(np.insert(ids, places, tokens), ends + len(marks) * np.arange(1, len(ends) + 1))


def _with_added(encoded: Encoded, segments: "Segments", count: int) -> Encoded:
    """`encoded` has the segments that are text. The result has the `count` texts that the segments came from."""
    added = segments.tokens >= 0
    lengths = np.ones(len(added), np.int64)
    lengths[~added] = np.diff(encoded.ends, prepend=0)
    bounds = starts_of(lengths)
    ids = np.insert(encoded.ids, bounds[:-1][added] - np.arange(added.sum()), segments.tokens[added])
    return Encoded(ids, bounds[np.searchsorted(segments.owners, np.arange(count), "right")])


class _Kernels:
    """The state that one thread encodes with."""

    def __init__(self, plan: Plan, narrow: Any, dtype: Any) -> None:
        from shardmill.tokenizer.backends import backend_of
        from shardmill.tokenizer.segments import Segmenter

        self.segmenter = Segmenter(plan.cutting)
        self.backend = backend_of(plan, plan.cutting.machines, narrow)
        self.dtype = dtype

    def encode(self, texts: Texts, begin: int, end: int, opens: Opens = None) -> Encoded:
        segments = self.segmenter.apply(texts, opens)
        added = segments.tokens >= 0
        if not added.any():
            return Encoded(*self.backend.encode(segments.texts, begin, end, self.dtype))
        encoded = Encoded(*self.backend.encode(take(segments.texts, np.flatnonzero(~added)), dtype=self.dtype))
        return _with_separators(*_with_added(encoded, segments, len(texts)), begin, end)


class Encoder:
    """Built once on the driver and pickled to workers. Threads may share it; `threads` of them encode at a time."""

    def __init__(self, spec: Spec, threads: int = 64, dtype: Any = None) -> None:
        self.spec = spec
        self.threads = threads
        self.dtype = np.dtype(dtype or narrowest(spec.size))
        self.plan: Plan | None = None
        self.slow_reason: str | None = None
        try:
            self.plan = spec.cached("plan", lambda: make_plan(spec))
        except Unsupported as reason:
            self.slow_reason = str(reason)
        self.harm = Harm(spec, self.plan)
        self.library = None if self.plan else LibraryEncoder(spec)
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._idle: list[_Kernels] = []
        self._turns = threading.Semaphore(self.threads)

    @contextmanager
    def _kernels(self, plan: Plan) -> Iterator[_Kernels]:
        with self._turns:
            try:
                kernels = self._idle.pop()
            except IndexError:
                kernels = _Kernels(plan, narrowest(self.spec.size), self.dtype)
            yield kernels
            self._idle.append(kernels)

    def encode(
        self, texts: Texts, separators: Separators | None = None, notes: Notes | None = None, check: bool = False
    ) -> Encoded:
        """`texts` are valid UTF-8, none null. `notes` gets what the tokenizer could not do, or did to the texts.

        With `check`, a few of the texts are encoded again by the library, and a difference is an error.
        """
        separators = separators or Separators()
        if self.spec.steps:
            texts = self._after_steps(texts, {} if notes is None else notes)
        begin, end = (NO_TOKEN if token is None else token for token in separators)
        encoded = self._encode(texts, begin, end, check)
        if notes is not None:
            notes |= self.harm.notes(texts, *encoded, separators.ids)
        return encoded

    def encode_segments(self, segments: "Segments", count: int, check: bool) -> Encoded:
        """For `count` texts from which some tokens have been cut out."""
        own = np.flatnonzero(segments.tokens < 0)
        encoded = self._encode(take(segments.texts, own), NO_TOKEN, NO_TOKEN, check, segments.opens[own])
        return _with_added(encoded, segments, count)

    def _after_steps(self, texts: Texts, notes: Notes) -> Texts:
        done = []
        for at, text in enumerate(texts.to_pylist()):
            done.append(self.spec.steps.apply(text, counts := Counter[str]()).encode())
            for kind, count in counts.items():
                notes.setdefault(kind, np.zeros(len(texts), np.int64))[at] = count
        return from_bytes(done)

    def _encode(self, texts: Texts, begin: int, end: int, check: bool, opens: Opens = None) -> Encoded:
        if self.plan is None:
            assert self.library is not None
            return _with_separators(*self.library.encode(texts, self.dtype), begin, end)
        with self._kernels(self.plan) as kernels:
            encoded = kernels.encode(texts, begin, end, opens)
            if check and len(texts):
                # The library takes each text for a whole one.
                comparable = opens if opens is not None and self.plan.cutting.prefix_space == "first" else True
                self._check(kernels, texts, encoded, begin, end, comparable)
        return encoded

    def _check(
        self,
        kernels: _Kernels,
        texts: Texts,
        encoded: Encoded,
        begin: int,
        end: int,
        comparable: NDArray[np.bool_] | bool,
    ) -> None:
        lengths = sizes(texts)
        most = int(np.clip(lengths.sum() * CHECKED_SHARE, LEAST_CHECKED_BYTES, MOST_CHECKED_BYTES))
        small = np.flatnonzero((lengths <= most) & comparable)
        chosen = small[:: max(1, len(small) // CHECKED_DOCUMENTS)]
        chosen = chosen[np.cumsum(lengths[chosen]) <= most]
        if len(chosen):
            samples = take(texts, chosen).to_pylist()
        else:  # check the opening of one
            samples = [texts[0].as_buffer()[:most].to_pybytes().decode(errors="ignore")]
            encoded, chosen = kernels.encode(from_bytes([samples[0].encode()]), begin, end), np.zeros(1, np.int64)
        starts = np.append(0, encoded.ends)
        try:
            references = self.spec.library_ids(samples)
        except TextRefused as error:
            raise TextRefused(str(error), int(chosen[error.number])) from error
        for at, text, expected in zip(chosen, samples, references, strict=True):
            framed = [token for token in (begin, *expected, end) if token != NO_TOKEN]
            if encoded.ids[starts[at] : starts[at + 1]].tolist() != framed:
                raise ShardmillError(
                    f"shardmill's ids differ from {self.spec.library}'s for the text that begins {text[:60]!r}. "
                    "Nothing was written for it. This is a fault in shardmill: please report it with the tokenizer."
                )
