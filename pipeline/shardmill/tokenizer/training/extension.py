"""Goes on merging from an existing BPE tokenizer. The new merges rank last, so the old ones act as they did."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from shardmill.texts import starts_of
from shardmill.tokenizer import spec as names
from shardmill.tokenizer.backends import backend_of
from shardmill.tokenizer.plan import BytePlan, Plan, make_plan, merge_list, narrowest
from shardmill.tokenizer.spec import Document, Spec, json_file, notes_file
from shardmill.tokenizer.training.blueprint import Base
from shardmill.tokenizer.training.counts import Counts
from shardmill.tokenizer.training.merges import Rules, Sequences, learn_merges
from shardmill.tokenizer.vocabularies import BYTE_TOKEN

if TYPE_CHECKING:
    from shardmill.config.tokenizer import Train

EXTENSION_VERSION = 1
COVERAGE = 0.9995  # of the sample's characters, which a vocabulary of characters should have as tokens


def _with_model(base: Spec, model: Document) -> Spec:
    return Spec(
        {names.DOCUMENT: json_file(base.document | {"model": model}, None), names.NOTES: notes_file("tokenizers")},
        base.origin,
    )


def _new_characters(base: Spec, plan: Plan, counts: Counts, most: int, least: int) -> dict[str, list[int]]:
    """The commonest that a vocabulary of characters lacks, each with the old ids that stood for it."""
    if isinstance(plan, BytePlan):
        return {}
    ranked, ids = counts.characters(), base.document["model"]["vocab"]
    covered = np.cumsum([count for _, count in ranked])
    common = ranked[: int(np.searchsorted(covered, covered[-1] * COVERAGE)) + 1] if ranked else []
    lacking = [one for one, count in common if count >= least and one not in ids and not one.isspace()][:most]
    spelt = {one: [int(plan.vocabulary.byte_ids[byte]) for byte in one.encode()] for one in lacking}
    unknown = [plan.vocabulary.unknown] if plan.vocabulary.unknown >= 0 else []
    return {one: parts if max(parts) < base.size else unknown for one, parts in spelt.items()}


def _stay_alone(base: Spec, tokens: list[str]) -> np.ndarray:
    """By id: those that stand for other text, and digits if the old tokens never join two."""
    merges, unknown = merge_list(base.document["model"]), base.document["model"].get("unk_token")
    joins_digits = any(left[-1:] in "0123456789" and right[:1] in "0123456789" for left, right in merges)
    return np.array(
        [
            bool(BYTE_TOKEN.fullmatch(one)) or one == unknown or (one in set("0123456789") and not joins_digits)
            for one in tokens
        ]
    )


def extend(
    old: Base, wanted: int, train: "Train", counts: Counts, progress: Callable[[int], None]
) -> tuple[Document, bytes]:
    """The model with up to `wanted` more tokens, and the file that says which old ones each is made of."""
    base = old.spec
    characters = _new_characters(base, old.plan, counts, wanted // 2, train.min_frequency)
    ids = base.vocabulary | {one: number for number, one in enumerate(characters, base.size)}
    model, tokens = base.document["model"] | {"vocab": ids}, [""] * (base.size + len(characters))
    for token, number in ids.items():
        tokens[number] = token
    plan = make_plan(_with_model(base, model))
    found, ends = backend_of(plan, [], narrowest(len(tokens))).encode(counts.pieces)
    sequences = Sequences(found, starts_of(np.diff(ends, prepend=0)), counts.counts)
    known = [token.encode() for token in tokens]
    rules = Rules(wanted - len(characters), train.min_frequency, set(known), train.max_token_bytes)
    lengths = [len(token) for token in tokens]
    known, pairs = learn_merges(sequences.isolating(_stay_alone(base, tokens)[found]), known, lengths, rules, progress)

    parts = list(characters.values())
    for pair in pairs:
        parts.append([part for one in pair for part in ([one] if one < base.size else parts[one - base.size])])
    ids |= {token.decode(): number for number, token in enumerate(known[len(tokens) :], len(tokens))}
    merges = merge_list(model) + [[known[left].decode(), known[right].decode()] for left, right in pairs]
    record = {"format_version": EXTENSION_VERSION, "first_id": base.size, "parts": parts}
    return model | {"vocab": ids, "merges": merges}, json_file(record, None)
