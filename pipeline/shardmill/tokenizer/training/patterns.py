"""Checks a user's split pattern before any work starts."""

from shardmill.errors import ShardmillError, choices, first_line
from shardmill.tokenizer.exports import SAMPLE_TEXTS
from shardmill.tokenizer.pattern.machine import compile_pattern
from shardmill.tokenizer.pattern.portable import translate
from shardmill.tokenizer.pattern.syntax import PATTERNS, Unsupported, can_be_empty, parse

KEY = "tokenizer.train.pattern"
BYTES = {bytes([byte]): byte for byte in range(256)}


def _drops(text: str, at: int = 0) -> ShardmillError:
    return ShardmillError(
        f"{KEY} does not match {text[at]!r} in the text {text[at : at + 20]!r}, so tiktoken would drop it. "
        r"Make it match every character, for example by ending it with |[\s\S]"
    )


def _compare_engines(pattern: str) -> None:
    """For a pattern that our compiler cannot prove anything about: tries both libraries on sample text."""
    import tiktoken
    from tokenizers import Regex, pre_tokenizers

    try:
        matches = pre_tokenizers.Split(Regex(pattern), "removed", invert=True).pre_tokenize_str
    except Exception as error:  # the library raises a bare one
        raise ShardmillError(f"tokenizers cannot read {KEY}: {first_line(error)}. Use plainer syntax.") from error
    for text in (*SAMPLE_TEXTS, *"".join(SAMPLE_TEXTS), *map(chr, range(128))):
        found = matches(text)
        ends = [0, *(end for _, (_, end) in found)]
        for end, start in zip(ends, [*(start for _, (start, _) in found), len(text)], strict=True):
            if start != end:
                raise _drops(text, end)
        # tiktoken does not show its pieces. With tokenizers' pieces as its vocabulary, its tokens are those pieces.
        pieces = [piece.encode() for piece, _ in found]
        ranks = {token: rank for rank, token in enumerate(dict.fromkeys([*BYTES, *pieces]))}
        encoding = tiktoken.Encoding("check", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        if encoding.encode_ordinary(text) != [ranks[piece] for piece in pieces]:
            raise ShardmillError(
                f"tiktoken and tokenizers read {KEY} differently, as on the text {text[:40]!r}. "
                r"Write \A and \z for ^ and $, and (?>x{1,3}) for x{1,3}+."
            )


def training_pattern(given: str) -> str:
    """A named pattern, or a regex in tiktoken's syntax, as one that tokenizers reads the same way."""
    if given in PATTERNS:
        return PATTERNS[given]
    if given.replace("_", "").replace("-", "").isalnum():
        raise ShardmillError(f"{KEY} is {given!r}, which is neither a name nor a regex. {choices(given, PATTERNS)}")
    import tiktoken

    try:
        tiktoken.Encoding("check", pat_str=given, mergeable_ranks=BYTES, special_tokens={})
    except ValueError as error:
        raise ShardmillError(
            f"{KEY} is not a valid regex: {first_line(error)}. In YAML, put it in single quotes."
        ) from error
    pattern = given
    try:
        if can_be_empty(parse(given, "tiktoken")):
            raise ShardmillError(f"{KEY} can match no text at all, which drops characters. Use + in place of *.")
        pattern = translate(given, "tiktoken")
        unmatched = compile_pattern(parse(pattern, "tokenizers"), "tokenizers").unmatched
    except Unsupported:
        _compare_engines(pattern)
        return pattern
    if unmatched is not None:
        raise _drops(unmatched)
    return pattern
