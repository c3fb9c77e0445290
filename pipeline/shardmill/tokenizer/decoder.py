"""Decodes many documents at once, each token as it reads in the middle of a text."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import PADDING, Texts, from_buffers, from_bytes, padded, pooled
from shardmill.tokenizer.spec import Spec, is_byte_level

BYTE_TOKEN = re.compile(rb"<0x([0-9A-F]{2})>")


def _spellings(spec: Spec) -> list[bytes]:
    if is_byte_level(spec.document):
        return spec.token_bytes
    first = next((at for at, one in enumerate(spec.token_bytes) if one.isalpha()), 0)
    pairs = spec.tokenizers.decode_batch([[first, at] for at in range(spec.size)], skip_special_tokens=False)
    before = len(spec.tokenizers.decode([first], skip_special_tokens=False))
    return [
        bytes.fromhex(found[1].decode())
        if (found := BYTE_TOKEN.fullmatch(name))
        else spec.steps.undo(text[before:]).encode()
        for name, text in zip(spec.token_bytes, pairs, strict=True)
    ]


class Decoder:
    def __init__(self, spec: Spec, silent: Collection[int | None] = ()) -> None:
        """The `silent` ids give no text."""
        spellings = spec.cached("spellings", lambda: _spellings(spec))
        data, starts = padded(from_bytes([b"" if at in silent else one for at, one in enumerate(spellings)]))
        self._bytes, self._starts, self._sizes = data.copy(), starts.astype(np.uint32), np.diff(starts)

    def ends(self, ids: NDArray[Any]) -> NDArray[np.int64]:
        """Of each token in the text."""
        return np.cumsum(self._sizes.take(ids, mode="clip"))

    def __call__(self, ids: NDArray[Any], bounds: NDArray[np.int64] | None = None) -> Texts:
        """A text that was cut may end inside a character."""
        from shardmill.tokenizer.kernels.decode import text_size, write_texts

        ids, bounds = np.ascontiguousarray(ids).view(), np.array([0, len(ids)] if bounds is None else bounds, np.int64)
        ids.flags.writeable = False
        out = pooled(text_size(ids, self._starts) + PADDING, np.uint8)
        write_texts(ids, bounds, self._starts, self._bytes, out)
        return from_buffers(out, bounds)
