"""Which characters an atom matches, learnt by asking the library about every Unicode scalar value.

No table of ours could stay equal to two regex engines, each with its own Unicode version and case folding.
"""

import functools
from collections.abc import Iterable
from importlib.metadata import version

import numpy as np
from numpy.typing import NDArray

from shardmill.cache import cached_array
from shardmill.hashing import fingerprint
from shardmill.tokenizer.pattern.syntax import ANY, Atom, Dialect, Unsupported

CODE_POINTS = 0x110000
# What tokenizers' pre-tokenizers take these to be. No pattern can spell them.
DIGITS, PUNCTUATION, WORD = Atom("<digits>"), Atom("<punctuation>"), Atom("<word>")
LISTED = "<one of>"
WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680" + "".join(map(chr, range(0x2000, 0x200B))) + "\u2028\u2029\u202f\u205f\u3000"
PROBE_CHARACTERS = 1 << 15  # a long match overflows fancy-regex's stack


def one_of(characters: Iterable[str]) -> Atom:
    return Atom(LISTED + "".join(sorted(characters)))


@functools.cache
def scalar_values() -> NDArray[np.bool_]:
    """True for every code point but the surrogates."""
    values = np.ones(CODE_POINTS, bool)
    values[0xD800:0xE000] = False
    return values


@functools.cache
def _probe_texts() -> list[str]:
    text = np.flatnonzero(scalar_values()).astype("<u4").tobytes().decode("utf-32-le")
    return [text[start : start + PROBE_CHARACTERS] for start in range(0, len(text), PROBE_CHARACTERS)]


def _matched_by_tiktoken(run: str) -> str:
    import tiktoken

    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("probe", pat_str=run, mergeable_ranks=ranks, special_tokens={})
    return "".join(bytes(encoding.encode_ordinary(text)).decode() for text in _probe_texts())


def _matched_by_tokenizers(run: str) -> str:
    from tokenizers import Regex, pre_tokenizers

    keep = pre_tokenizers.Split(Regex(run), "removed", invert=True)
    return "".join(piece for text in _probe_texts() for piece, _ in keep.pre_tokenize_str(text))


def _matched_by_splitter(atom: Atom) -> str:
    from tokenizers import pre_tokenizers

    if atom == PUNCTUATION:
        split = pre_tokenizers.Punctuation("removed").pre_tokenize_str
        others = {one for text in _probe_texts() for piece, _ in split(text) for one in piece}
        return "".join(one for text in _probe_texts() for one in text if one not in others)
    splitter = pre_tokenizers.Digits(individual_digits=False) if atom == DIGITS else pre_tokenizers.Whitespace()
    texts = (text.translate(dict.fromkeys(map(ord, WHITE_SPACE))) for text in _probe_texts())
    # Runs of such characters and of others alternate, and the "!" makes the first run one of the others.
    return "".join(piece for text in texts for piece, _ in splitter.pre_tokenize_str("!" + text)[1::2])


def _probe(atom: Atom, dialect: Dialect) -> NDArray[np.uint8]:
    run = f"(?{'i' * atom.ignore_case}:{atom.source})+"
    ask = _matched_by_tiktoken if dialect == "tiktoken" else _matched_by_tokenizers
    try:
        matched = _matched_by_splitter(atom) if atom in (DIGITS, PUNCTUATION, WORD) else ask(run)
    except Exception as error:  # both libraries raise bare exceptions
        raise Unsupported(f"{dialect} cannot read {atom.source}") from error
    members = np.zeros(CODE_POINTS, bool)
    members[np.frombuffer(matched.encode("utf-32-le"), "<u4")] = True
    return np.packbits(members)


@functools.lru_cache(maxsize=256)
def _packed_members(atom: Atom, dialect: Dialect) -> NDArray[np.uint8]:
    name = fingerprint(atom.source, atom.ignore_case, dialect, version(dialect))
    return cached_array(f"classes/{name}", lambda: _probe(atom, dialect))


def members(atom: Atom, dialect: Dialect) -> NDArray[np.bool_]:
    """For each code point, whether `atom` matches it."""
    if atom == ANY:
        return scalar_values()
    is_literal = len(atom.source) == 1 and atom.source != "." and not (atom.ignore_case and _has_case(atom.source))
    if is_literal or atom.source.startswith(LISTED):
        listed = np.zeros(CODE_POINTS, bool)
        listed[[ord(one) for one in atom.source.removeprefix(LISTED)]] = True
        return listed
    return np.unpackbits(_packed_members(atom, dialect)).view(bool)


def _has_case(character: str) -> bool:
    return character.isalpha() or not character.isascii()
