"""What a worker does with sampled text for each trainer."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shardmill.hashing import fingerprint
from shardmill.texts import Texts, from_bytes, take
from shardmill.tokenizer.bytelevel import unspell
from shardmill.tokenizer.cutting import Cutting, cutting_of
from shardmill.tokenizer.failures import TextRefused, library_errors
from shardmill.tokenizer.pattern.syntax import Unsupported
from shardmill.tokenizer.stretches import Stretcher, library_pipeline
from shardmill.tokenizer.training.blueprint import Blueprint


class PieceFinder:
    """Built on the driver and pickled to workers."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.trainer = blueprint.trainer
        self.steps = blueprint.steps
        self.pipeline = {key: blueprint.document.get(key) for key in ("normalizer", "pre_tokenizer")}
        self.cutting: Cutting | None = None
        self.slow_reason: str | None = None
        self.stretcher = Stretcher(self.pipeline)
        self.base = blueprint.base and blueprint.base.spec.identity
        if blueprint.base:
            self.cutting = blueprint.base.plan.cutting
        elif self.trainer != "library":
            try:
                self.cutting = cutting_of(blueprint.document)
            except Unsupported as reason:
                self.slow_reason = str(reason)

    @property
    def key(self) -> str:
        return fingerprint(self.trainer, self.pipeline, self.steps.to_json(), *([self.base] if self.base else []))

    def prepare(self, texts: Texts, notes: Counter[str]) -> Texts:
        """Runs the text steps, and cuts their markers out, since those take part in no merge. For the library, it also
        cuts long texts into stretches."""
        if self.cutting and not self.steps:
            return texts
        prepared = [self.steps.apply(text, notes) for text in texts.to_pylist()]
        if markers := self.steps.markers():
            prepared = [part for text in prepared for part in re.split("|".join(markers), text) if part]
        if self.cutting is None:
            prepared = [stretch for text in prepared for stretch in self.stretcher.cut(text)]
        return from_bytes([text.encode() for text in prepared])

    def _library_splitter(self) -> Callable[[str], list[str]]:
        library = library_pipeline(**self.pipeline)
        what = f"`tokenizers` cannot split a text with {self.pipeline['pre_tokenizer']}"
        normalizer, splitter = library.normalizer, library.pre_tokenizer

        def pieces(text: str) -> list[str]:
            with library_errors(what, "Simplify the pattern", TextRefused):
                text = normalizer.normalize_str(text) if normalizer else text
                return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

        return pieces

    def _as_words(self, counter: Any, cutting: Cutting) -> Any:
        from shardmill.tokenizer.training.counts import Counts, PieceCounter

        (pieces, _), words = counter.result(), Counter[bytes]()
        for piece, count in zip(pieces.pieces.to_pylist(), pieces.counts.tolist(), strict=True):
            words[cutting.word(piece.decode()).encode()] += count
        del words[b""]
        (counter := PieceCounter()).add_counts(Counts.from_counter(words))
        return counter

    def count(self, batches: Iterable[Texts]) -> Any:
        """A PieceCounter of the batches' pieces. The library's trainers need none."""
        from shardmill.tokenizer.segments import TEXT, Segmenter
        from shardmill.tokenizer.splitter import Splitter
        from shardmill.tokenizer.training.counts import Counts, PieceCounter

        counter = PieceCounter()
        if self.trainer == "library":
            deque(batches, maxlen=0)  # reading them is what keeps their text
            return counter
        if self.cutting is not None:
            segmenter, splitter = Segmenter(self.cutting), Splitter(self.cutting.machines)
            for texts in batches:
                parts, tokens, _ = segmenter.apply(texts)
                for pieces in splitter.split(
                    parts if (tokens == TEXT).all() else take(parts, np.flatnonzero(tokens == TEXT))
                ):
                    counter.add(pieces.text, pieces.cuts)
            return self._as_words(counter, self.cutting) if self.trainer in ("characters", "words") else counter
        split = self._library_splitter()
        for texts in batches:
            found: Counter[str] = Counter()
            for text in texts.to_pylist():
                found.update(split(text))
            as_bytes = unspell if self.trainer == "bytes" else str.encode
            counter.add_counts(
                Counts.from_counter(Counter({key: n for piece, n in found.items() if (key := as_bytes(piece))}))
            )
        return counter
