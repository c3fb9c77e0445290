"""Encodes text with special tokens spelt out, as a chat template leaves it, and says which tokens are trained on."""

import re
from collections.abc import Container, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.texts import Texts, from_buffers, starts_of
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.extents import has_extents, prefix_places, token_sizes
from shardmill.tokenizer.failures import TextRefused, library_errors
from shardmill.tokenizer.plan import Plan
from shardmill.tokenizer.stretches import MAX_UNCUT_BYTES
from shardmill.tokenizer.tables import lexicon

ESCAPE = "\udbf7"  # inside a special token's spelling, it keeps that text. No valid text has a lone surrogate
UNTRAINED = 1 << 31
ALIAS = "<shardmill0control{}x>"
Parts = Sequence[str]  # one text: by turns a stretch that is not trained on, and one that is


class Marked(NamedTuple):
    ids: NDArray[np.uint32]  # with UNTRAINED added, unless a token overlaps a stretch that is trained on
    lengths: NDArray[np.int64]  # of each text


def _overlapping(starts: NDArray[Any], stops: NDArray[Any], edges: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Whether each token overlaps one of the spans, of which `edges` are the starts and stops in turn."""
    edges = edges.reshape(-1, 2)[edges[::2] < edges[1::2]]
    following = np.append(edges[:, 0], 1 << 62)[np.searchsorted(edges[:, 1], starts, "right")]
    return stops > following


class ControlEncoder:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self.spec = encoder, encoder.spec

    def __reduce__(self) -> tuple[Any, ...]:
        return ControlEncoder, (self.encoder,)

    @cached_property
    def spelling(self) -> re.Pattern[str]:
        """Of any special token, the longest first."""
        return re.compile("|".join(map(re.escape, sorted(self.spec.special_tokens, key=len, reverse=True))) or "(?!)")

    def holding_spellings(self, texts: Texts) -> NDArray[np.bool_]:
        from shardmill.tokenizer.segments import TEXT, Segments

        segments = self._finder.cut(Segments.of(texts))
        return np.bincount(segments.owners[segments.tokens != TEXT], minlength=len(texts)) > 0

    def escaped(self, text: str, parsed: Container[str] = ()) -> str:
        """In which only the spellings of the `parsed` tokens are still those tokens."""
        if not self.spelling.search(text):
            return text
        return self._openings.sub(lambda found: found[0] + ESCAPE * (found[1] not in parsed), text)

    @cached_property
    def _openings(self) -> re.Pattern[str]:
        return re.compile(f"(?s)(?=({self.spelling.pattern})).")

    @cached_property
    def _library(self) -> tuple[Any, NDArray[np.uint32]]:
        """The library, made to parse only an alias of each special token; and the real id for each of its ids."""
        import tokenizers

        library = tokenizers.Tokenizer.from_str(self.spec.tokenizers.to_str())
        library.encode_special_tokens = True
        specials = {at: one for at, one in library.get_added_tokens_decoder().items() if one.special}
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        library.add_tokens(
            [
                tokenizers.AddedToken(ALIAS.format(at), **{flag: getattr(one, flag) for flag in flags})
                for at, one in specials.items()
            ]
        )
        aliases = [library.token_to_id(ALIAS.format(at)) for at in specials]
        real = np.arange(max([self.spec.size, *aliases]) + 1, dtype=np.uint32)
        real[aliases] = list(specials)
        return library, real

    def _aliased(self, part: str) -> str:
        ids = self.spec.special_tokens
        text = self.spelling.sub(lambda found: ALIAS.format(ids[found[0]]), part)
        return text.replace(ESCAPE, "")

    def with_library(self, parts: Parts) -> Marked:
        """The reference."""
        (library, real), parts = self._library, [self._aliased(part) for part in parts]
        if len(text := "".join(parts)) > MAX_UNCUT_BYTES:
            raise TextRefused(
                f"the text is over {MAX_UNCUT_BYTES >> 20} MiB, which `tokenizers` cannot take at once. Shorten it."
            )
        with library_errors("`tokenizers` cannot encode this text", "Correct the text or the tokenizer", TextRefused):
            encoding = library.encode(text, add_special_tokens=False)
        offsets, edges = np.array(encoding.offsets, np.int64).reshape(-1, 2), starts_of([len(one) for one in parts])
        trained = _overlapping(offsets[:, 0], offsets[:, 1], edges[1 : 1 + len(parts) // 2 * 2])
        return Marked(real[encoding.ids] + np.uint32(UNTRAINED) * ~trained, np.array([len(encoding)]))

    @cached_property
    def _finder(self) -> Any:
        from shardmill.tokenizer.segments import Finder

        return Finder(lexicon({token.encode(): at for token, at in self.spec.special_tokens.items()}))

    @cached_property
    def _sizes(self) -> NDArray[np.int32]:
        plan = self.encoder.plan
        assert plan is not None
        return self.spec.cached("sizes", lambda: token_sizes(self.spec, plan))

    def _with_kernels(self, plan: Plan, texts: Sequence[Parts], check: bool) -> tuple[Marked, NDArray[np.bool_]]:
        """Also says for which texts the result holds: those whose tokens spell just their bytes."""
        from shardmill.tokenizer.kernels.masks import flag_untrained
        from shardmill.tokenizer.segments import Segments

        parts = [part.encode(errors="replace") for one in texts for part in one]
        edges, firsts = starts_of([len(part) for part in parts]), starts_of([len(one) for one in texts])
        joined = from_buffers(b"".join(parts), edges[firsts])
        segments = self._finder.cut(Segments.of(joined))
        ids, ends = self.encoder.encode_segments(segments, len(texts), check)
        ids, holds = ids.astype(np.uint32, copy=False), np.empty(len(texts), bool)
        edges += np.searchsorted(prefix_places(plan.cutting, segments), edges)
        flag_untrained(ids, ends, self._sizes, edges, firsts, UNTRAINED, holds)
        return Marked(ids, np.diff(ends, prepend=0)), holds

    def encode(self, texts: Sequence[Parts], escaped: Sequence[int] = (), check: bool = False) -> Marked:
        """`escaped` are the numbers of the texts that may hold ESCAPE."""
        if (plan := self.encoder.plan) and has_extents(self.spec, plan):
            marked, holds = self._with_kernels(plan, texts, check)
            holds[list(escaped)] = False
        else:
            marked = Marked(np.zeros(0, np.uint32), np.zeros(len(texts), np.int64))
            holds = np.zeros(len(texts), bool)
        if holds.all():
            return marked
        bounds, pieces, done = starts_of(marked.lengths), [], 0
        for at in [*np.flatnonzero(~holds).tolist(), len(texts)]:
            own = slice(bounds[done], bounds[at])
            pieces.append(Marked(marked.ids[own], marked.lengths[done:at]))
            try:
                pieces += [self.with_library(one) for one in texts[at : at + 1]]
            except TextRefused as error:
                raise TextRefused(str(error), at) from error
            done = at + 1
        return Marked(*map(np.concatenate, zip(*pieces, strict=True)))
