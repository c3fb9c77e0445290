"""Encodes batches of documents, with the kernels where they can serve and else with the tokenizer's library."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.texts import Texts, from_bytes, sizes, take
from shardmill.tokenizer.encoded import AFTER, BEFORE, INSTEAD, NO_TOKEN, Encoded, Marks, marked, marks_for
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.harm import Harm, Notes
from shardmill.tokenizer.library import LibraryEncoder
from shardmill.tokenizer.pattern.syntax import Unsupported
from shardmill.tokenizer.plan import Plan, make_plan, narrowest
from shardmill.tokenizer.spec import Spec

if TYPE_CHECKING:
    from shardmill.tokenizer.backends import Seeds
    from shardmill.tokenizer.segments import Segments

# Of a batch that is checked. The library is a hundred times slower, and would decide the time for small files.
CHECKED_SHARE, LEAST_CHECKED_BYTES, MOST_CHECKED_BYTES = 1 / 256, 512, 8192
CHECKED_DOCUMENTS = 32
Opens = NDArray[np.bool_] | None  # for texts that are segments: whether each is the first of its own text


class Separators(NamedTuple):
    """The ids before and after each document."""

    begin: int | None = None
    end: int | None = None

    @property
    def ids(self) -> list[int]:
        return [token for token in self if token is not None]

    @property
    def marks(self) -> list[int]:
        return [NO_TOKEN if token is None else token for token in self]


class _Kernels:
    """The state that one thread encodes with."""

    def __init__(self, spec: Spec, plan: Plan, dtype: Any) -> None:
        from shardmill.tokenizer.backends import backend_of
        from shardmill.tokenizer.segments import Segmenter

        self.segmenter = Segmenter(plan.cutting)
        self.backend = backend_of(plan, plan.cutting.machines, narrowest(spec.size))
        self.dtype = dtype
        if spec.is_large:
            self.backend.seed(spec.cached("seeds", lambda: self._seeds(spec, plan.cutting.marker.encode())))

    def _seeds(self, spec: Spec, marker: bytes) -> "Seeds":
        return self.backend.find_seeds([token.replace(marker or b" ", b" ") for token in spec.token_bytes], self.dtype)

    def encode(self, texts: Texts, marks: Marks, opens: Opens = None) -> Encoded:
        segments = self.segmenter.apply(texts, opens)
        if not (segments.tokens >= 0).any():
            return self.backend.encode(segments.texts, marks, self.dtype)
        segments = segments.with_every_text(len(texts))
        own, lasts = marks_for(len(segments.texts)), segments.lasts(len(texts))
        own[segments.opens, BEFORE], own[lasts, AFTER] = marks[:, BEFORE], marks[:, AFTER]
        own[:, INSTEAD] = segments.tokens
        ids, ends = self.backend.encode(segments.texts, own, self.dtype)
        return Encoded(ids, ends[lasts])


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
                kernels = _Kernels(self.spec, plan, self.dtype)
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
        encoded = self.encode_marked(texts, marks_for(len(texts), *separators.marks), check)
        if notes is not None:
            notes |= self.harm.notes(texts, *encoded, separators.ids)
        return encoded

    def encode_segments(self, segments: "Segments", count: int, check: bool) -> Encoded:
        """For `count` texts from which some tokens have been cut out."""
        own = np.flatnonzero(segments.tokens < 0)
        encoded = self.encode_marked(take(segments.texts, own), marks_for(len(own)), check, segments.opens[own])
        marks, ends = marks_for(len(segments.tokens)), np.append(0, encoded.ends)[np.cumsum(segments.tokens < 0)]
        marks[:, INSTEAD] = segments.tokens
        ids, ends = marked(Encoded(encoded.ids, ends), marks)
        return Encoded(ids, np.append(0, ends)[segments.lasts(count) + 1])

    def _after_steps(self, texts: Texts, notes: Notes) -> Texts:
        done = []
        for at, text in enumerate(texts.to_pylist()):
            done.append(self.spec.steps.apply(text, counts := Counter[str]()).encode())
            for kind, count in counts.items():
                notes.setdefault(kind, np.zeros(len(texts), np.int64))[at] = count
        return from_bytes(done)

    def encode_marked(self, texts: Texts, marks: Marks, check: bool, opens: Opens = None) -> Encoded:
        """Without the tokenizer's steps."""
        if self.plan is None:
            assert self.library is not None
            return marked(Encoded(*self.library.encode(texts, self.dtype)), marks)
        with self._kernels(self.plan) as kernels:
            encoded = kernels.encode(texts, marks, opens)
            if check and len(texts):
                # The library takes each text for a whole one.
                comparable = opens if opens is not None and self.plan.cutting.prefix_space == "first" else True
                self._check(kernels, texts, encoded, marks, comparable)
        return encoded

    def _check(
        self,
        kernels: _Kernels,
        texts: Texts,
        encoded: Encoded,
        marks: Marks,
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
            encoded, chosen = kernels.encode(from_bytes([samples[0].encode()]), marks[:1]), np.zeros(1, np.int64)
        starts = np.append(0, encoded.ends)
        try:
            references = self.spec.library_ids(samples)
        except TextRefused as error:
            raise TextRefused(str(error), int(chosen[error.number])) from error
        for at, text, expected in zip(chosen, samples, references, strict=True):
            framed = [token for token in (marks[at, BEFORE], *expected, marks[at, AFTER]) if token != NO_TOKEN]
            if encoded.ids[starts[at] : starts[at + 1]].tolist() != framed:
                raise ShardmillError(
                    f"shardmill's ids differ from {self.spec.library}'s for the text that begins {text[:60]!r}. "
                    "Nothing was written for it. This is a fault in shardmill: please report it with the tokenizer."
                )
