"""The public face of a tokenizer."""

import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from shardmill.errors import ShardmillError
from shardmill.storage import Access
from shardmill.texts import MAX_DOCUMENT_BYTES, Texts, from_bytes, is_utf8, sizes
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.loading import load_spec
from shardmill.tokenizer.spec import Spec

LARGE_BATCH = 1 << 18  # tokens


def _utf8(text: str) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"Expected text, not {type(text).__name__}.")
    try:
        return text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").encode()


def _as_texts(texts: Any) -> Texts:
    if isinstance(texts, str):
        raise TypeError("encode_batch takes a list of texts. For a single one, call encode.")
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        return from_bytes([_utf8(text) for text in texts])
    array = texts.cast(pa.large_string())
    array = array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
    if array.null_count or not is_utf8(array):
        raise ShardmillError("The array holds nulls or text that is not UTF-8. Drop or repair those first.")
    return array


class Tokenizer:
    """Gives the ids of the tokenizer's own library. It adds no special tokens and parses none. Threads may share it."""

    def __init__(self, spec: Spec) -> None:
        """Use `Tokenizer.load`."""
        self._spec = spec

    @classmethod
    def load(cls, name: str | os.PathLike[str], *, storage: Mapping[str, Any] | None = None) -> Self:
        """From a folder, a tokenizer's file (local or s3://), a Hub name or a tiktoken name."""
        return cls(load_spec(os.fspath(name), Access(**storage or {})))

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._spec, dtype=np.uint32)

    @property
    def vocab_size(self) -> int:
        """One more than the largest id."""
        return self._spec.size

    @property
    def roles(self) -> dict[str, int]:
        """The ids of those of "bos", "eos", "pad" and "unk" that the tokenizer has."""
        return {role: self._spec.vocabulary[token] for role, token in self._spec.roles.items()}

    def token_to_id(self, token: str) -> int | None:
        """The id of a token as tokenizer.json spells it."""
        return self._spec.vocabulary.get(token)

    def encode(self, text: str) -> NDArray[np.uint32]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Iterable[str] | Any) -> tuple[NDArray[np.uint32], NDArray[np.int64]]:
        """All ids of a list or Arrow array of texts, and where each text's ids end."""
        array = _as_texts(texts)
        if sizes(array).max(initial=0) > MAX_DOCUMENT_BYTES:
            raise ShardmillError(f"A text is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB. Cut it into several.")
        ids, ends = self._encoder.encode(array)
        # The ids lie in room for a token a byte. In a large batch, the spare pages have not been touched.
        return ids.copy() if len(ids) < LARGE_BATCH else ids, ends

    def decode(self, ids: ArrayLike) -> str:
        numbers = np.asarray(ids, np.int64).reshape(-1)
        if len(outside := numbers[(numbers < 0) | (numbers >= self.vocab_size)]):
            raise ShardmillError(f"{outside[0]} is no id of this tokenizer, which has {self.vocab_size:,}.")
        return self._spec.decode(numbers.tolist())
