"""Converts between tiktoken's rank files and tokenizer.json."""

import base64
import itertools
from collections.abc import Mapping

from shardmill.errors import ShardmillError
from shardmill.tokenizer import spec as names
from shardmill.tokenizer.bytelevel import spell
from shardmill.tokenizer.documents import added_token, byte_level_document
from shardmill.tokenizer.pattern.portable import translate
from shardmill.tokenizer.pattern.syntax import PATTERNS, Unsupported
from shardmill.tokenizer.plan import BytePlan, Plan, byte_vocabulary, splits_of, unreachable
from shardmill.tokenizer.spec import Spec, config_file, flatten, json_file, notes_file, usual_roles


def rank_files(ranks: Mapping[bytes, int], pattern: str, specials: Mapping[str, int]) -> dict[str, bytes]:
    lines = (
        b"%s %d\n" % (base64.b64encode(token) or b"=", ranks[token]) for token in sorted(ranks, key=ranks.__getitem__)
    )
    notes = {"format_version": names.FORMAT_VERSION, "pattern": pattern, "special_tokens": dict(specials)}
    return {names.RANKS: b"".join(lines), names.RANKS_NOTES: json_file(notes)}


def spec_from_ranks(ranks: Mapping[bytes, int], pattern: str, specials: Mapping[str, int], origin: str) -> Spec:
    pattern = PATTERNS.get(pattern, pattern)
    ids = [*ranks.values(), *specials.values()]
    if not all(isinstance(number, int) and 0 <= number < 1 << 24 for number in ids):
        raise ShardmillError(f"{origin}: every rank and special token's id must be a whole number below {1 << 24:,}.")
    if len(set(ranks.values())) < len(ranks):
        raise ShardmillError(f"{origin}: two tokens have the same rank. Give each its own.")
    try:
        portable = translate(pattern, "tiktoken")
    except Unsupported:
        portable = pattern  # the comparison before saving warns if the two engines disagree
    named = {number: token for token, number in list(specials.items())[::-1]}  # one name for each id
    # Special tokens stand in the vocabulary too, or tokenizers would close the gaps between their ids.
    plain = {token: rank for token, rank in ranks.items() if rank not in named}
    vocabulary = {spell(token): rank for token, rank in plain.items()} | {token: at for at, token in named.items()}
    merges = [[spell(left), spell(right)] for left, right, _ in sorted(splits_of(plain), key=lambda split: split[2])]
    document = byte_level_document(portable, vocab=vocabulary, merges=merges, ignore_merges=True)
    document["added_tokens"] = [{"id": number, **added_token(named[number])} for number in sorted(named)]
    files = {
        names.DOCUMENT: json_file(document, None),
        names.CONFIG: config_file(usual_roles(specials), {}),
        names.NOTES: notes_file("tiktoken"),
    }
    spec = Spec(files | rank_files(ranks, pattern, specials), origin)
    spec.tiktoken  # noqa: B018  (it fails here if it cannot load)
    return spec


def as_rank_files(spec: Spec, plan: Plan | None) -> dict[str, bytes]:
    """The tokenizer in tiktoken's format, or nothing if tiktoken could not give the same ids.

    tiktoken ranks a pair by the token that it spells, where tokenizers follows its list. The two agree if that list
    is in the order of its ids and every token's own bytes merge into it.
    """
    if not isinstance(plan, BytePlan) or spec.steps:
        return {}
    cutting, model = plan.cutting, spec.document["model"]
    if cutting.raw_added or cutting.normalized_added or cutting.normalizers or cutting.prefix_space != "never":
        return {}
    first = flatten(spec.document["pre_tokenizer"], "pretokenizers")[0]
    if len(cutting.machines) != 1 or cutting.machines[0].unmatched is not None or first["type"] == "Digits":
        return {}
    try:
        pattern = translate(first["pattern"]["Regex"], "tokenizers") if "pattern" in first else PATTERNS["gpt2"]
    except Unsupported:
        return {}
    made = plan.merges.merged_ids.tolist()
    if any(later < earlier for earlier, later in itertools.pairwise(made)):
        return {}
    reserved = spec.special_ids - set(made)
    vocabulary = byte_vocabulary(model)
    ranks = {token: rank for token, rank in vocabulary.items() if rank not in reserved}
    if sum(len(token) == 1 for token in ranks) < 256 or reserved != spec.special_ids:
        return {}
    if set(unreachable(spec.identity, vocabulary, plan.merges)) & set(ranks):
        return {}
    return rank_files(ranks, pattern, {spec.tokenizers.id_to_token(number): number for number in sorted(reserved)})
