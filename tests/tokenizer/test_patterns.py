"""The compiled patterns against the two regex engines."""

import itertools

import pytest
import tiktoken
from hypothesis import assume, example, given
from hypothesis import strategies as st
from tokenizers import Regex, pre_tokenizers

from shardmill.errors import ShardmillError
from shardmill.texts import from_bytes
from shardmill.tokenizer.pattern.classes import members
from shardmill.tokenizer.pattern.machine import compile_pattern
from shardmill.tokenizer.pattern.portable import translate
from shardmill.tokenizer.pattern.syntax import PATTERNS, Atom, Unsupported, parse
from shardmill.tokenizer.splitter import Splitter
from shardmill.tokenizer.training.patterns import training_pattern
from support.strategies import patterns, short_texts, texts

BYTES = [bytes([byte]) for byte in range(256)]


def our_pieces(chain, dialect, documents):
    try:
        splitter = Splitter([compile_pattern(parse(pattern, dialect), dialect) for pattern in chain])
    except Unsupported:
        assume(False)
    found = []
    for pieces in splitter.split(from_bytes([text.encode() for text in documents])):
        found += [pieces.text[start:stop].tobytes().decode() for start, stop in itertools.pairwise(pieces.cuts)]
    return found


def oniguruma_pieces(chain, documents):
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in chain])
    return [piece for text in documents for piece, _ in splitter.pre_tokenize_str(text)]


def tiktoken_finds(pattern, text, pieces):
    """With every substring as a token, tiktoken's tokens are its pieces."""
    every = [text[start:stop].encode() for start, stop in itertools.combinations(range(len(text) + 1), 2)]
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(BYTES + every))}
    encoding = tiktoken.Encoding("test", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
    return encoding.encode_ordinary(text) == [ranks[piece.encode()] for piece in pieces]


@given(st.lists(patterns, min_size=1, max_size=2), st.lists(short_texts, max_size=8))
@example([r"\p{N}{1,3}+|."], ["1234567"])  # Oniguruma repeats the repeat
@example([r"\s+$|\S+|\s"], ["a  \n  \nb  "])  # and ends a line at $
def test_random_patterns_split_as_tokenizers_does(chain, documents):
    assert our_pieces(chain, "tokenizers", documents) == oniguruma_pieces(chain, documents)


@given(patterns, st.lists(short_texts, max_size=4))
@example(r"\p{N}{1,3}+|\s++$", ["1234567 \n "])
def test_random_patterns_split_as_tiktoken_does_and_translate(pattern, documents):
    pattern += r"|[\s\S]"
    for text in documents:
        pieces = our_pieces([pattern], "tiktoken", [text])
        portable = translate(pattern, "tiktoken")
        assert tiktoken_finds(pattern, text, pieces)
        assert tiktoken_finds(portable, text, pieces)
        assert oniguruma_pieces([portable], [text]) == pieces


@given(st.sampled_from([*PATTERNS.values(), r"a+b|a|\p{N}{1,3}", r"\s+(?=\S\S)|[^b]{2}"]), st.lists(texts, max_size=30))
def test_long_texts_cross_lanes_and_blocks(pattern, documents):
    documents.append("".join(documents) * 3)
    assert our_pieces([pattern], "tokenizers", documents) == oniguruma_pieces([pattern], documents)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r"\p{L}+|\s+", "does not match '.*' in the text"),
        (r"ab|[^a]", "does not match 'a'"),
        (r"(?<=a)b|\p{L}", "does not match"),
        (r"\w*|.", "can match no text at all"),
        (r"(\p{L}+", "not a valid regex"),
        ("cl100", "Did you mean 'cl100k'"),
        (r"^ ?\p{L}+|[\s\S]", "read tokenizer.train.pattern differently"),
    ],
)
def test_unsound_patterns_are_refused_for_training(pattern, message):
    with pytest.raises(ShardmillError, match=message):
        training_pattern(pattern)


@pytest.mark.parametrize("name", ["L", "Lu", "Lt", "Lm", "Lo", "Ll", "M", "N", "White_Space"])
def test_the_libraries_agree_on_unicode_as_the_manual_says(name):
    atom = Atom(r"\s" if name == "White_Space" else rf"\p{{{name}}}")
    assert (members(atom, "tiktoken") == members(atom, "tokenizers")).all()


@pytest.mark.parametrize("pattern", ["(" * 60 + "a" + ")" * 60, "a{5000}", r"(?i:ss)|.", r"\bx", ".{12}a|."])
def test_what_cannot_be_compiled_exactly_is_declined(pattern):
    with pytest.raises(Unsupported):
        compile_pattern(parse(pattern, "tokenizers"), "tokenizers")
