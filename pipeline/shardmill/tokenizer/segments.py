"""What happens to texts before they are split: added tokens are cut out, and the rest normalized and prefixed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, from_buffers, read_only, untouched
from shardmill.tokenizer.cutting import SPECIAL, STRIPS_LEFT, STRIPS_RIGHT, Cutting, unmarking
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.kernels.strings import find_words, take_in_space
from shardmill.tokenizer.normalizers import Step, prefixed, step_of
from shardmill.tokenizer.tables import Lexicon

TEXT = -1
MOST_FIRST_BYTES = 8  # that are worth searching for with vectors


class Segments(NamedTuple):
    texts: Texts
    tokens: NDArray[np.int64]  # the added token that each one is, or TEXT
    owners: NDArray[np.int64]  # the text that each one came from

    @classmethod
    def of(cls, texts: Texts) -> "Segments":
        return cls(texts, np.full(len(texts), TEXT), np.arange(len(texts)))

    @property
    def opens(self) -> NDArray[np.bool_]:
        """Whether each is the first of its text."""
        return np.diff(self.owners, prepend=-1) > 0

    def lasts(self, texts: int) -> NDArray[np.int64]:
        """For each text, the last segment of it or of an earlier one."""
        return np.searchsorted(self.owners, np.arange(texts), "right") - 1

    def with_every_text(self, texts: int) -> "Segments":
        """A text that has no segment gets an empty one."""
        absent = np.flatnonzero(np.bincount(self.owners, minlength=texts) == 0)
        places, (data, offsets) = np.searchsorted(self.owners, absent), buffers(self.texts)
        filled = from_buffers(data, np.insert(offsets, places, offsets[places]))
        return Segments(filled, np.insert(self.tokens, places, TEXT), np.insert(self.owners, places, absent))

    @property
    def bare(self) -> NDArray[np.bool_]:
        """Whether each begins with something other than a space."""
        data, offsets = buffers(self.texts)
        bare = np.diff(offsets) > 0
        bare[bare] = data[offsets[:-1][bare]] != ord(" ")
        return bare


class Finder:
    def __init__(self, words: Lexicon, strips: NDArray[np.uint8] | None = None) -> None:
        self.words, self.strips = words, strips if strips is not None and strips.any() else None
        openings = np.zeros((256, 256), bool)
        for start, size in zip(words.bounds[:-1], np.diff(words.bounds), strict=True):
            openings[words.text[start], words.text[start + 1] if size > 1 else slice(None)] = True
        self.openings, firsts = openings.reshape(-1), np.flatnonzero(openings.any(axis=1)).astype(np.uint8)
        self.firsts = firsts[: len(firsts) * (len(firsts) <= MOST_FIRST_BYTES)]

    def cut(self, segments: Segments) -> Segments:
        text, bounds = read_only(segments.texts)
        starts, found = (untouched(bounds[-1] - bounds[0] + 1, np.int64) for _ in range(2))
        count = find_words(self.words, self.firsts, self.openings, text, bounds, starts, found)
        starts, found = starts[:count], found[:count]
        homes = np.searchsorted(bounds, starts, "right") - 1
        real = (segments.tokens[homes] == TEXT) & (self.words.ids[found] != SPECIAL)
        starts, found, homes = starts[real], found[real], homes[real]
        if not len(starts):
            return segments
        stops = starts + np.diff(self.words.bounds)[found]
        if self.strips is not None:
            lowest = np.where(self.strips[found] & STRIPS_LEFT, bounds[homes], starts)
            take_in_space(
                text, starts, stops, lowest, np.where(self.strips[found] & STRIPS_RIGHT, bounds[homes + 1], stops)
            )
        finer = np.sort(np.concatenate([bounds, starts, stops]), kind="stable")
        finer = finer[np.diff(finer, prepend=-1) > 0]
        parents = np.searchsorted(bounds, finer[:-1], "right") - 1
        tokens = segments.tokens[parents]
        tokens[np.searchsorted(finer, starts)] = self.words.ids[found]
        return Segments(from_buffers(text, finer), tokens, segments.owners[parents])


def _after(steps: list[Step], segments: Segments) -> Segments:
    try:
        for step in steps:
            segments = segments._replace(texts=step(segments.texts))
    except TextRefused as error:
        raise TextRefused(str(error), int(segments.owners[error.number])) from error
    return segments


def _with_prefix_space(segments: Segments, allowed: NDArray[np.bool_] | bool) -> Segments:
    return segments._replace(texts=prefixed(segments.texts, b" ", segments.bare & allowed))


class Segmenter:
    def __init__(self, cutting: Cutting) -> None:
        self._raw = cutting.raw_added and Finder(*cutting.raw_added)
        self._normalizers = [step_of(stage) for stage in cutting.normalizers]
        self._normalized = cutting.normalized_added and Finder(*cutting.normalized_added)
        self._unmarking = [step_of(unmarking(cutting.marker))] if cutting.marker and not cutting.unmarked else []
        self._prefix_space = cutting.prefix_space

    def apply(self, texts: Texts, opens: NDArray[np.bool_] | None = None) -> Segments:
        """If the texts are themselves segments, `opens` says which are the first of theirs."""
        segments = Segments.of(texts)
        if self._raw:
            segments = self._raw.cut(segments)
        segments = _after(self._normalizers, segments)
        if self._normalized:
            segments = self._normalized.cut(segments)
        segments = _after(self._unmarking, segments)
        if self._prefix_space == "always":
            segments = _with_prefix_space(segments, True)
        elif self._prefix_space == "first":
            segments = _with_prefix_space(segments, segments.opens & (opens is None or opens[segments.owners]))
        return segments
