"""Encodes with a tokenizer's own library, in bounded memory."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, spans, starts_of
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.stretches import Stretcher

CALL_CHARACTERS = 1 << 20


class LibraryEncoder:
    def __init__(self, spec: Spec) -> None:
        self._spec, self._stretcher = spec, None
        if spec.library == "tokenizers":
            added = [token.content for token in spec.tokenizers.get_added_tokens_decoder().values()]
            self._stretcher = Stretcher(spec.document, added)

    def encode(self, texts: Texts, dtype: Any) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """All ids, and where each text's ids end."""
        cut = [
            self._stretcher.cut(text, at) if self._stretcher else [text] for at, text in enumerate(texts.to_pylist())
        ]
        stretches, firsts = list(itertools.chain(*cut)), starts_of([len(one) for one in cut])
        ids, lengths = [np.zeros(0, dtype)], list[int]()
        for first, last in spans(starts_of([len(one) for one in stretches]), CALL_CHARACTERS):
            try:
                lists = self._spec.library_ids(stretches[first:last])
            except TextRefused as error:
                number = int(np.searchsorted(firsts, first + error.number, "right")) - 1
                raise TextRefused(str(error), number) from error
            ids.append(np.fromiter(itertools.chain.from_iterable(lists), dtype))
            lengths += map(len, lists)
        return np.concatenate(ids), starts_of(lengths)[firsts[1:]]
