"""Learns a vocabulary with one of the trainers, each of which returns the `model` of a tokenizer.json."""

import json
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.errors import ShardmillError
from shardmill.log import log
from shardmill.stopping import interruptibly
from shardmill.tokenizer.bytelevel import ALPHABET, ALPHABET_ORDER, spell, unspell
from shardmill.tokenizer.exports import SAMPLE_TEXTS, compare_exports
from shardmill.tokenizer.failures import library_errors
from shardmill.tokenizer.pattern.classes import CODE_POINTS
from shardmill.tokenizer.ranks import rank_files
from shardmill.tokenizer.spec import EXTENSION, WORDS, Document, Spec, is_byte_level
from shardmill.tokenizer.steps import ESCAPE, NEWLINE, TAB
from shardmill.tokenizer.training.blueprint import Blueprint
from shardmill.tokenizer.training.counts import Counts
from shardmill.tokenizer.training.extension import extend
from shardmill.tokenizer.training.merges import Rules, Sequences, learn_merges

if TYPE_CHECKING:
    from shardmill.config.tokenizer import Train

LISTED_WORDS = 30
CHECKED_PIECES = 2000
LONG_TOKEN = 4096


def _warn_of_length(longest: int, train: "Train") -> None:
    if longest > LONG_TOKEN and not train.max_token_bytes:
        log.warning(
            f"The longest token has {longest:,} bytes, so the sample holds long runs that are hardly text. Set "
            "tokenizer.train.max_token_bytes, to 128 say, to spend the vocabulary better and keep its files small."
        )


def _train_bytes(
    blueprint: Blueprint, train: "Train", counts: Counts, progress: Callable[[int], None]
) -> tuple[Document, dict[bytes, int]]:
    """Also returns the ranks, which are the ids of all but the added tokens."""
    reserved = blueprint.reserved
    order = ALPHABET_ORDER if blueprint.specials_first else range(256)
    barred = {token for name in reserved if (token := unspell(name))}
    rules = Rules(train.vocab_size - len(ALPHABET) - len(reserved), train.min_frequency, barred, train.max_token_bytes)
    known = [bytes([byte]) for byte in order]
    tokens, pairs = learn_merges(Sequences.of_bytes(counts, order), known, [1] * len(known), rules, progress)
    _warn_of_length(max(map(len, tokens)), train)
    first = reserved if blueprint.specials_first else []
    spelt = [spell(token) for token in tokens]
    vocabulary = {name: number for number, name in enumerate([*first, *spelt])}
    merges = [[spelt[left], spelt[right]] for left, right in pairs]
    ranks = {token: rank for rank, token in enumerate(tokens, len(first))}
    return blueprint.document["model"] | {"vocab": vocabulary, "merges": merges}, ranks


def _by_frequency(counts: Counts) -> list[tuple[str, int]]:
    """The most frequent first, and equals by code point, so that no tie is left to chance."""
    pairs = zip((piece.decode() for piece in counts.pieces.to_pylist()), counts.counts.tolist(), strict=True)
    return sorted(pairs, key=lambda pair: (-pair[1], pair[0]))


def _train_words(blueprint: Blueprint, train: "Train", words: list[tuple[str, int]]) -> Document:
    layout = [TAB, NEWLINE] if "python_words" in blueprint.steps.names and blueprint.steps.layout_tokens else []
    longest = train.max_token_bytes or math.inf
    frequent = [word for word, count in words if count >= train.min_frequency and len(word.encode()) <= longest]
    kept = list(dict.fromkeys([*blueprint.reserved, *layout, *frequent]))[: train.vocab_size]
    _warn_of_length(max(len(word.encode()) for word in kept), train)
    return blueprint.document["model"] | {"vocab": {word: number for number, word in enumerate(kept)}}


def _word_statistics(words: list[tuple[str, int]]) -> dict[str, Any]:
    counts = np.array([count for _, count in words] or [0])
    return {
        "distinct": len(words),
        "seen_once": int((counts == 1).sum()),
        "mean": round(float(counts.mean()), 3),
        "median": float(np.median(counts)),
        "deviation": round(float(counts.std()), 3),
        "minimum": int(counts.min()),
        "maximum": int(counts.max()),
        "most_frequent": words[:LISTED_WORDS],
        "least_frequent": words[::-1][:LISTED_WORDS],
    }


def _alphabet(blueprint: Blueprint, train: "Train", counts: Counts) -> list[str]:
    ranked = counts.characters()
    needed = [ESCAPE, *"<INDENT><NEWLINE>"] if blueprint.steps.markers() else []
    covered = np.cumsum([count for _, count in ranked])
    size = int(np.searchsorted(covered, covered[-1] * (train.character_coverage or 1))) + 1 if ranked else 0
    alphabet = list(dict.fromkeys([*needed, *(character for character, _ in ranked[:size])]))[: train.alphabet_limit]
    if len(alphabet) + len(blueprint.reserved) > train.vocab_size:
        raise ShardmillError(
            f"The sample's {len(alphabet):,} characters and the special tokens do not fit in {train.vocab_size:,} ids. "
            "Raise tokenizer.train.vocab_size, or lower alphabet_limit or character_coverage."
        )
    return alphabet


def _train_characters(
    blueprint: Blueprint, train: "Train", counts: Counts, progress: Callable[[int], None]
) -> Document:
    """As `tokenizers` numbers them: the special tokens, the alphabet by code point, and then the merges. A character
    outside the alphabet is left out of its word."""
    known = [*blueprint.reserved, *sorted(_alphabet(blueprint, train, counts))]
    ids = np.full(CODE_POINTS, -1, np.int32)
    for number, character in enumerate(known[len(blueprint.reserved) :], len(blueprint.reserved)):
        ids[ord(character)] = number
    points, bounds = counts.code_points()
    sequences = Sequences(ids[points], bounds, counts.counts).without(ids[points] < 0)
    spelt = [token.encode() for token in known]
    rules = Rules(train.vocab_size - len(known), train.min_frequency, set(spelt), train.max_token_bytes)
    tokens, pairs = learn_merges(sequences, spelt, [1] * len(known), rules, progress)
    _warn_of_length(max(map(len, tokens)), train)
    names = [token.decode() for token in tokens]
    merges = [[names[left], names[right]] for left, right in pairs]
    return blueprint.document["model"] | {"vocab": {name: at for at, name in enumerate(names)}, "merges": merges}


def _train_with_library(blueprint: Blueprint, train: "Train", texts: Iterable[list[str]]) -> Document:
    import tokenizers

    model = blueprint.document["model"]
    options: dict[str, Any] = {
        "vocab_size": train.vocab_size,
        "special_tokens": blueprint.reserved,
        "show_progress": False,
    }
    if model["type"] == "Unigram":
        options["unk_token"] = model["vocab"][0][0] if model["vocab"] else None
    else:
        options["min_frequency"] = train.min_frequency
    if model["type"] == "BPE":
        options |= {key: model[key] for key in ("continuing_subword_prefix", "end_of_word_suffix") if model.get(key)}
        options |= {"max_token_length": train.max_token_bytes + 1} if train.max_token_bytes else {}  # it is exclusive
    if is_byte_level(blueprint.document):
        options["initial_alphabet"] = list(ALPHABET)
    trainer = getattr(tokenizers.trainers, {"BPE": "Bpe"}.get(model["type"], model["type"]) + "Trainer")(**options)
    library = tokenizers.Tokenizer.from_str(
        json.dumps(blueprint.document | {"added_tokens": [], "post_processor": None})
    )
    with library_errors("tokenizers could not train", "Check vocab_size and the sample"):
        interruptibly(lambda: library.train_from_iterator(texts, trainer))
    learnt = json.loads(library.to_str())["model"]
    if model["type"] == "BPE":
        _warn_of_length(max(len(token.encode()) for token in learnt["vocab"]), train)
    return learnt


def fit(
    blueprint: Blueprint,
    train: "Train",
    counts: Counts,
    texts: Iterable[list[str]],
    progress: Callable[[int], None] = lambda merged: None,
) -> tuple[Spec, int, dict[str, Any] | None]:
    """The tokenizer, its size before padding, and the statistics of its words if it has words.

    Only the library's trainers read `texts`, and they need no `counts`.
    """
    ranks, words, extension = None, None, None
    if blueprint.trainer == "bytes":
        model, ranks = _train_bytes(blueprint, train, counts, progress)
    elif blueprint.trainer == "words":
        model = _train_words(blueprint, train, words := _by_frequency(counts))
    elif blueprint.trainer == "characters":
        model = _train_characters(blueprint, train, counts, progress)
    elif blueprint.base:
        model, extension = extend(blueprint.base, train.vocab_size - blueprint.least_size, train, counts, progress)
    else:
        model = _train_with_library(blueprint, train, texts)
    spec = blueprint.finish(model, train.pad_to_multiple_of)
    if extension:
        spec.files[EXTENSION] = extension
    added = {token["content"]: token["id"] for token in spec.document["added_tokens"]}
    if ranks and blueprint.pattern:
        spec.files |= rank_files(ranks, blueprint.pattern, added)
    if words is not None:
        spec.files[WORDS] = "".join(f"{word}\t{number}\n" for word, number in (model["vocab"] | added).items()).encode()
    size = max([len(model["vocab"]), *(added[token] + 1 for token in blueprint.reserved)])
    return spec, size, None if words is None else _word_statistics(words)


def prove(spec: Spec, counts: Counts) -> None:
    """Has each library load the exported files, and compares their ids for pieces of the sample."""
    pieces = counts.select(np.arange(0, len(counts.counts), max(1, len(counts.counts) // CHECKED_PIECES))).pieces
    text = "".join(piece[:200].decode(errors="ignore") for piece in pieces.to_pylist())
    # The libraries may know different versions of Unicode. What Python cannot print may be too new for one of them.
    compare_exports(spec, texts=[*SAMPLE_TEXTS, "".join(one for one in text if one.isprintable() or one.isspace())])
