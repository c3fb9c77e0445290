"""A tokenizer's normalizer, as one step over whole batches for each of its stages.

Most stages treat each character by itself, except for those that join their neighbours, as combining marks do. So the
library is asked once about every other character, and after that only about each new cluster of joined ones.
"""

import functools
import json
import math
import re
from collections.abc import Callable
from importlib.metadata import version

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.cache import cached_object, source_digest
from shardmill.hashing import fingerprint
from shardmill.texts import (
    PADDING,
    Texts,
    buffers,
    from_buffers,
    from_bytes,
    padded,
    starts_of,
    take,
    untouched,
)
from shardmill.tokenizer.failures import TextRefused, library_errors
from shardmill.tokenizer.kernels.rewrite import JOINS, KEPT, NOT_PLAIN, SIZE_BITS, Table, rewrite
from shardmill.tokenizer.pattern.classes import WHITE_SPACE, members, scalar_values
from shardmill.tokenizer.pattern.syntax import Atom
from shardmill.tokenizer.spec import Document
from shardmill.tokenizer.stretches import Stretcher, check_uncut, library_pipeline

Step = Callable[[Texts], Texts]  # a TextRefused that it raises has the number of the text

TABLED = 0x32400  # code points. Later ones are rare, and are left to the library as if they joined
REMEMBERED_CLUSTERS, REMEMBERED_BYTES = 1 << 17, 64
# More than can join, which costs only time: marks, Hangul jamo, what may be assigned one day, and the rarer scripts.
_COMPOSING = r"\p{M}\p{Cn}\x{1160}-\x{11FF}\x{10000}-\x{1D3FF}"
_IN_GRAPHEMES = (
    r"\p{Cf}\r\x{D4E}\x{E33}\x{EB3}\x{1100}-\x{115F}\x{A960}-\x{A97F}\x{D7B0}-\x{D7FF}\x{FF9E}\x{FF9F}"
    r"\x{1F1E6}-\x{1F1FF}\x{1F3FB}-\x{1F3FF}"
)
JOINING = {
    **dict.fromkeys(("NFC", "NFD", "NFKC", "NFKD", "BertNormalizer"), Atom(f"[{_COMPOSING}]")),
    "Precompiled": Atom(f"[{_COMPOSING}{_IN_GRAPHEMES}]"),
}
ONE_BY_ONE = ("Lowercase", "StripAccents", "Nmt")
RUN_OF_SPACES = re.compile(r" (\+|\{[1-9],\})")


def _make_table(stage: Document) -> Table:
    normalize, atom = library_pipeline(stage).normalizer.normalize_str, JOINING.get(stage["type"])
    by_graphemes = stage["type"] == "Precompiled"
    joins = members(atom, "tokenizers") if atom else ~scalar_values()
    entries, images = np.full(TABLED + 1, JOINS, np.uint32), bytearray(1)
    plain = np.full(256, NOT_PLAIN, np.uint8)
    for point in np.flatnonzero((scalar_values() & ~joins)[:TABLED]).tolist():
        image = normalize(chr(point))
        data = image.encode()
        # What turns into a mark joins too, and so does what vanishes from between two marks.
        if (atom and not by_graphemes and (not image or joins[ord(image[0])])) or len(data) >> SIZE_BITS:
            continue
        entries[point] = KEPT if image == chr(point) else len(images) << SIZE_BITS | len(data)
        images += b"" if image == chr(point) else data
        if point < NOT_PLAIN and len(data) == 1:
            plain[point] = data[0]
    keeps_ascii = plain[:NOT_PLAIN].tolist() == list(range(NOT_PLAIN))
    return Table(entries, np.frombuffer(images + bytes(PADDING), np.uint8).copy(), plain, keeps_ascii, by_graphemes)


@functools.lru_cache(maxsize=32)
def _table(stage: str) -> Table:
    key = fingerprint(stage, version("tokenizers"), version("numpy"), source_digest())
    return cached_object(f"normalizers/{key}", lambda: _make_table(json.loads(stage)))


class _ByTable:
    def __init__(self, stage: Document) -> None:
        self._table, self._library = _table(json.dumps(stage)), library_pipeline(stage).normalizer
        widths = 1 + np.searchsorted([0x80, 0x800, 0x10000], np.arange(TABLED + 1), "right")
        self._growth = math.ceil(max(1, ((self._table.entries & (1 << SIZE_BITS) - 1) / widths).max()))
        self._remembered = functools.lru_cache(REMEMBERED_CLUSTERS)(self._normalized)

    def _normalized(self, cluster: str) -> bytes:
        return self._library.normalize_str(cluster).encode()

    def __call__(self, texts: Texts) -> Texts:
        data, offsets = buffers(texts)
        if self._table.keeps_ascii and data[offsets[0] : offsets[-1]].max(initial=0) < NOT_PLAIN:
            return texts
        text, bounds = padded(texts)
        out, edges = untouched(len(text) * self._growth, np.uint8), untouched(2 * len(text), np.int64)
        edges = edges[: rewrite(self._table, text, bounds, out, edges)]
        return self._with_clusters(out, bounds, edges) if len(edges) else from_buffers(out, bounds)

    def _with_clusters(self, text: NDArray[np.uint8], bounds: NDArray[np.int64], edges: NDArray[np.int64]) -> Texts:
        sizes = edges[1::2] - edges[::2]
        check_uncut(int(sizes.max()), int(np.searchsorted(bounds, edges[2 * sizes.argmax()], "right")) - 1)
        parts = from_buffers(text, np.concatenate([[0], edges, bounds[-1:]]))
        order = np.arange(len(parts))
        clusters = take(parts, order[1::2]).dictionary_encode()
        images = from_bytes(
            [
                self._remembered(one) if len(one) <= REMEMBERED_BYTES else self._normalized(one)
                for one in clusters.dictionary.to_pylist()
            ]
        )
        if images.equals(clusters.dictionary):
            return from_buffers(text, bounds)
        numbers = np.frombuffer(clusters.indices.buffers()[1], np.int32, len(sizes))
        order[1::2] = numbers + len(parts)
        moved = starts_of(np.diff(buffers(images)[1])[numbers] - sizes)[np.searchsorted(edges[1::2], bounds, "right")]
        return from_buffers(buffers(take(pa.concat_arrays([parts, images]), order))[0], bounds + moved)


def _by_library(stage: Document) -> Step:
    library, stretcher = library_pipeline(stage).normalizer, Stretcher({"normalizer": stage}, pieces_matter=False)

    def step(texts: Texts) -> Texts:
        stretches = [stretcher.cut(text, at) for at, text in enumerate(texts.to_pylist())]
        with library_errors("`tokenizers` cannot normalize this text", "Correct the normalizer", TextRefused):
            return from_bytes(["".join(map(library.normalize_str, some)).encode() for some in stretches])

    return step


def _by_sentencepiece(model: bytes) -> Step:
    from sentencepiece import SentencePieceProcessor

    library = SentencePieceProcessor(model_proto=model)
    return lambda texts: from_bytes([library.normalize(text).encode() for text in texts.to_pylist()])


def prefixed(texts: Texts, prefix: bytes, wanted: NDArray[np.bool_]) -> Texts:
    """With `prefix` before each of the `wanted` texts."""
    count = len(texts)
    order = np.stack([count + wanted, np.arange(count)], axis=1).reshape(-1)
    data, offsets = buffers(take(pa.concat_arrays([texts.view(pa.large_string()), from_bytes([b"", prefix])]), order))
    return from_buffers(data, offsets[::2])


def _arrow(function: str, options: str, *values: str) -> Step:
    import pyarrow.compute as pc

    return lambda texts: pc.call_function(function, [texts], getattr(pc, options)(*values))


def step_of(stage: Document) -> Step:
    kind, pattern = stage["type"], stage.get("pattern", {})
    if kind in JOINING or kind in ONE_BY_ONE or len(pattern.get("String", "")) == 1:
        return _ByTable(stage)
    if kind == "Prepend":
        return lambda texts: prefixed(texts, stage["prepend"].encode(), np.diff(buffers(texts)[1]) > 0)
    if kind == "Strip" and (stage["strip_left"] or stage["strip_right"]):
        side = "" if stage["strip_left"] and stage["strip_right"] else "l" if stage["strip_left"] else "r"
        return _arrow(f"utf8_{side}trim", "TrimOptions", WHITE_SPACE)
    if pattern.get("String"):
        return _arrow("replace_substring", "ReplaceSubstringOptions", pattern["String"], stage["content"])
    if RUN_OF_SPACES.fullmatch(pattern.get("Regex", "")) and "\\" not in stage["content"]:
        return _arrow("replace_substring_regex", "ReplaceSubstringOptions", pattern["Regex"], stage["content"])
    return _by_sentencepiece(stage["model"]) if kind == "SentencePiece" else _by_library(stage)
