"""What happens to texts before they are split: added tokens are cut out, and the rest normalized and prefixed."""

import json
import unicodedata
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, buffers, from_buffers, from_bytes, padded, starts_of, untouched
from shardmill.tokenizer.failures import TextRefused, library_errors
from shardmill.tokenizer.kernels.strings import find_words
from shardmill.tokenizer.plan import SPECIAL, Cutting
from shardmill.tokenizer.stretches import Stretcher, library_pipeline
from shardmill.tokenizer.tables import Lexicon

TEXT = -1
MOST_FIRST_BYTES = 8  # that are worth searching for with vectors


class Segments(NamedTuple):
    texts: Texts
    tokens: NDArray[np.int64]  # the added token that each one is, or TEXT
    owners: NDArray[np.int64]  # the text that each one came from


class Finder:
    def __init__(self, words: Lexicon) -> None:
        self.words = words
        openings = np.zeros((256, 256), bool)
        for start, size in zip(words.bounds[:-1], np.diff(words.bounds), strict=True):
            openings[words.text[start], words.text[start + 1] if size > 1 else slice(None)] = True
        self.openings, firsts = openings.reshape(-1), np.flatnonzero(openings.any(axis=1)).astype(np.uint8)
        self.firsts = firsts[: len(firsts) * (len(firsts) <= MOST_FIRST_BYTES)]

    def cut(self, segments: Segments) -> Segments:
        text, bounds = padded(segments.texts)
        starts, found = (untouched(len(text), np.int64) for _ in range(2))
        count = find_words(self.words, self.firsts, self.openings, text, bounds, starts, found)
        starts, found = starts[:count], found[:count]
        in_text = segments.tokens[np.searchsorted(bounds, starts, "right") - 1] == TEXT
        real = in_text & (self.words.ids[found] != SPECIAL)
        starts, found = starts[real], found[real]
        if not len(starts):
            return segments
        finer = np.sort(np.concatenate([bounds, starts, starts + np.diff(self.words.bounds)[found]]), kind="stable")
        finer = finer[np.diff(finer, prepend=-1) > 0]
        parents = np.searchsorted(bounds, finer[:-1], "right") - 1
        tokens = segments.tokens[parents]
        tokens[np.searchsorted(finer, starts)] = self.words.ids[found]
        return Segments(from_buffers(text, finer), tokens, segments.owners[parents])


class _Normalizer:
    def __init__(self, description: str) -> None:
        normalizer = json.loads(description)
        self.library: Any = library_pipeline(normalizer).normalizer
        self.stretcher = Stretcher({"normalizer": normalizer}, pieces_matter=False)
        self.is_nfc = normalizer["normalizers"] == [{"type": "NFC"}]

    def _is_unchanged(self, text: str) -> bool:
        # Python's Unicode is no older than the library's, and text in a newer NFC is in every older one too.
        return self.is_nfc and unicodedata.is_normalized("NFC", text)

    def _stretch(self, text: str) -> str:
        return text if self._is_unchanged(text) else self.library.normalize_str(text)

    def apply(self, texts: Texts, owners: NDArray[np.int64]) -> Texts:
        data, offsets = buffers(texts)
        if self.is_nfc and data[offsets[0] : offsets[-1]].max(initial=0) < 0xCC:  # nothing below U+0300 changes
            return texts
        done = []
        for text, owner in zip(texts.to_pylist(), owners.tolist(), strict=True):
            if not self._is_unchanged(text):
                with library_errors("`tokenizers` cannot normalize this text", "Correct the normalizer", TextRefused):
                    text = "".join(map(self._stretch, self.stretcher.cut(text, owner)))
            done.append(text.encode())
        return from_bytes(done)


def _with_prefix_space(texts: Texts) -> Texts:
    data, offsets = buffers(texts)
    data, starts, lengths = data[offsets[0] : offsets[-1]], offsets[:-1] - offsets[0], np.diff(offsets)
    bare = lengths > 0
    bare[bare] = data[starts[bare]] != ord(" ")
    return from_buffers(np.insert(data, starts[bare], ord(" ")), starts_of(lengths + bare))


class Segmenter:
    def __init__(self, cutting: Cutting) -> None:
        self._raw = cutting.raw_added and Finder(cutting.raw_added)
        self._normalizer = cutting.normalizer and _Normalizer(cutting.normalizer)
        self._normalized = cutting.normalized_added and Finder(cutting.normalized_added)
        self._prefix_space = cutting.prefix_space

    def apply(self, texts: Texts) -> Segments:
        segments = Segments(texts, np.full(len(texts), TEXT), np.arange(len(texts)))
        if self._raw:
            segments = self._raw.cut(segments)
        if self._normalizer:
            segments = segments._replace(texts=self._normalizer.apply(segments.texts, segments.owners))
        if self._normalized:
            segments = self._normalized.cut(segments)
        if self._prefix_space:
            segments = segments._replace(texts=_with_prefix_space(segments.texts))
        return segments
