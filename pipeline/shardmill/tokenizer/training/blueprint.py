"""A tokenizer before it has a vocabulary, made from the `train` settings."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from shardmill.errors import ShardmillError, choices
from shardmill.hashing import fingerprint
from shardmill.storage import Access
from shardmill.tokenizer import documents
from shardmill.tokenizer import spec as names
from shardmill.tokenizer.bytelevel import ALPHABET
from shardmill.tokenizer.loading import USUAL_SETTINGS, load_spec
from shardmill.tokenizer.pattern.syntax import Unsupported
from shardmill.tokenizer.plan import Plan, make_plan
from shardmill.tokenizer.spec import (
    Document,
    Spec,
    config_file,
    is_byte_level,
    json_file,
    notes_file,
    templates_in,
    usual_roles,
)
from shardmill.tokenizer.steps import Steps
from shardmill.tokenizer.training.patterns import training_pattern

if TYPE_CHECKING:
    from shardmill.config.tokenizer import Train

PADDING = "<|vocab_padding_{}|>"
CODE_PIECES = r" ?\w+| ?[^\w\s]+|\s+"  # keeps every character, so that decoding restores the text
METASPACE: Document = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}

Trainer = Literal["bytes", "characters", "words", "extension", "library"]


class Base(NamedTuple):
    """The tokenizer that is extended."""

    spec: Spec
    plan: Plan


@dataclass(frozen=True)
class Blueprint:
    trainer: Trainer
    document: Document  # its added tokens have no ids yet
    specials_first: bool
    roles: Mapping[str, str]
    settings: Mapping[str, Any]  # for tokenizer_config.json
    steps: Steps
    pattern: str | None = None  # where tiktoken's format can hold the result
    base: Base | None = None

    @property
    def reserved(self) -> list[str]:
        return [token["content"] for token in self.document["added_tokens"]]

    @property
    def least_size(self) -> int:
        """The ids that are taken before anything is learnt."""
        if self.base:
            return self.base.spec.size + sum(token not in self.base.spec.vocabulary for token in self.reserved)
        return len(self.reserved) + (len(ALPHABET) if self.trainer == "bytes" else 1)

    @property
    def chat_templates(self) -> dict[str, str]:
        return templates_in(self.settings)

    @property
    def key(self) -> str:
        return fingerprint(self.document, dict(self.roles), dict(self.settings))

    def finish(self, model: Document, multiple: int | None) -> Spec:
        """The tokenizer with a learnt model. Added tokens that the model lacks, then padding, take the next ids."""
        vocabulary = model["vocab"]
        ids = dict(vocabulary) if isinstance(vocabulary, dict) else {row[0]: at for at, row in enumerate(vocabulary)}
        added = list(self.document["added_tokens"])
        size = len(ids) + sum(token not in ids for token in self.reserved)
        unused = (name for name in map(PADDING.format, itertools.count()) if name not in ids)
        added += map(documents.added_token, itertools.islice(unused, -size % (multiple or 1)))
        added = [{"id": ids.setdefault(token["content"], len(ids)), **token} for token in added]
        processor = documents.renumbered(self.document["post_processor"], ids)
        document = self.document | {"added_tokens": added, "post_processor": processor, "model": model}
        files = {
            names.DOCUMENT: json_file(document, None),
            names.CONFIG: config_file(self.roles, self.settings),
            names.NOTES: notes_file("tokenizers", self.steps),
        }
        spec = Spec(files, "the trained tokenizer")
        spec.document = document  # spares parsing it again
        return spec


def _inherited_settings(spec: Spec) -> dict[str, Any]:
    settings = {key: value for key, value in spec.config.items() if key in ("tokenizer_class", *USUAL_SETTINGS)}
    if names.CHAT_TEMPLATE in spec.files:
        named = [{"name": name, "template": text} for name, text in spec.chat_templates.items()]
        settings["chat_template"] = named if len(named) > 1 else named[0]["template"]
    return settings


def _extending(name: str, access: Access | None) -> Blueprint:
    loaded = load_spec(name, access)
    base = Spec(loaded.files | {names.NOTES: notes_file("tokenizers", loaded.steps)}, loaded.origin)
    try:
        if (kind := type(base.tokenizers.model).__name__) != "BPE":
            raise Unsupported(f"its model is {kind}, and only BPE has merges")
        if len(set(base.vocabulary.values())) != base.size or len(base.vocabulary) != base.size:
            raise Unsupported("its ids have gaps or serve twice")
        plan = make_plan(base)
    except Unsupported as reason:
        raise ShardmillError(
            f"tokenizer.train.extend: {name} cannot be extended, because {reason}. Use `like`."
        ) from None
    added = [documents.without_id(token) for token in base.document["added_tokens"]]
    return Blueprint(
        trainer="extension",
        document=base.document | {"added_tokens": added, "truncation": None, "padding": None},
        specials_first=True,
        roles=base.roles,
        settings=_inherited_settings(base),
        steps=base.steps,
        base=Base(base, plan),
    )


def _like(train: "Train", name: str, access: Access | None) -> Blueprint:
    spec = load_spec(name, access)
    kind = type(spec.tokenizers.model).__name__
    model = spec.document["model"] | {"type": kind}
    if train.max_token_bytes and kind != "BPE":
        raise ShardmillError(f"tokenizer.train.max_token_bytes cannot be kept by a {kind} trainer. Remove it.")
    kept = [token for token in spec.document["added_tokens"] if token["special"] or kind == "Unigram"]
    added = [documents.without_id(token) for token in kept]
    if kind == "Unigram":
        unknown = [] if model["unk_id"] is None else [[model["vocab"][model["unk_id"]][0], 0.0]]
        model |= {"vocab": unknown, "unk_id": 0 if unknown else None}
    else:
        model |= {"vocab": {}} | ({"merges": []} if kind == "BPE" else {})
    plain = kind == "BPE" and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
    return Blueprint(
        trainer="bytes" if plain and is_byte_level(spec.document) else "library",
        document=spec.document | {"added_tokens": added, "model": model, "truncation": None, "padding": None},
        specials_first=True,
        roles=spec.roles,
        settings=_inherited_settings(spec),
        steps=spec.steps,
    )


def _characters(train: "Train", steps: Steps, unknown: str | None, specials: list[str]) -> Document:
    model = documents.bpe_model(unk_token=unknown)
    if not (train.mark_word_starts or steps.markers()):
        return documents.new_document(pre_tokenizer={"type": "Whitespace"}, model=model)
    if steps.markers():
        splitter, decoder = documents.split(CODE_PIECES), {"type": "Fuse"}
    else:
        splitter = decoder = METASPACE
    # A cut after the first character of a special token's text keeps any merge from spelling that token.
    guard = "|".join(f"{_literal(token[0])}(?={_literal(token[1:])})" for token in specials)
    return documents.new_document(
        pre_tokenizer=documents.chain(splitter, documents.split(guard)), decoder=decoder, model=model
    )


def _literal(text: str) -> str:
    return re.sub(r"[^\w<>]", lambda found: rf"\x{{{ord(found[0]):X}}}", text)


def check_special_tokens(tokens: Sequence[str]) -> None:
    if short := [token for token in tokens if len(token) == 1]:
        raise ShardmillError(f"The special token {short[0]!r} is one character, and so is text too. Give a longer one.")


def _fresh(train: "Train") -> Blueprint:
    specials, steps = train.special_tokens, Steps(tuple(train.steps), train.layout_tokens)
    given = train.roles.model_dump(exclude_unset=True) if train.roles else {}
    roles = {role: token for role, token in (usual_roles(specials) | given).items() if token}
    for role, token in roles.items():
        if token not in specials:
            raise ShardmillError(
                f"tokenizer.train.roles.{role} is not among special_tokens. {choices(token, specials)}"
            )
    check_special_tokens(specials)
    if train.model != "bytes" and "unk" not in roles:
        raise ShardmillError(f"A model of {train.model} needs a token for what it lacks. Add <unk> to special_tokens.")

    pattern = None
    if train.model == "bytes":
        pattern = training_pattern(train.pattern)
        document = documents.byte_level_document(pattern)
    elif train.model == "characters":
        document = _characters(train, steps, roles["unk"], specials)
    else:
        model: Document = {"type": "WordLevel", "vocab": {}, "unk_token": roles["unk"]}
        document = documents.new_document(
            pre_tokenizer={"type": "WhitespaceSplit" if steps else "Whitespace"}, model=model
        )
    document["added_tokens"] = [documents.added_token(token) for token in specials]
    document["added_tokens"] += [documents.added_token(marker, special=False) for marker in steps.markers()]
    if train.lowercase:
        document["normalizer"] = {"type": "Lowercase"}

    around = {"bos": train.add_bos, "eos": train.add_eos}
    for role in around:
        if around[role] and role not in roles:
            raise ShardmillError(f"tokenizer.train.add_{role} needs a {role} token. Name one under `roles`.")
    if any(around.values()):
        document["post_processor"] = documents.template(*([roles[role]] if around[role] else [] for role in around))
    return Blueprint(
        trainer=train.model,
        document=document,
        specials_first=train.id_order == "huggingface",
        roles=roles,
        settings={"padding_side": train.padding_side},
        steps=steps,
        pattern=None if train.lowercase or steps else pattern,
    )


def make_blueprint(train: "Train", access: Access | None = None) -> Blueprint:
    if train.extend:
        blueprint = _extending(train.extend, access)
    else:
        blueprint = _like(train, train.like, access) if train.like else _fresh(train)
    blueprint.steps.packages()
    check_room(blueprint, train)
    return blueprint


def check_room(blueprint: Blueprint, train: "Train") -> None:
    least = blueprint.least_size
    if blueprint.base and train.vocab_size <= least:
        raise ShardmillError(
            f"tokenizer.train.vocab_size is {train.vocab_size:,}, but it counts the {least:,} old ids too. Raise it."
        )
    if train.vocab_size < least:
        raise ShardmillError(
            f"tokenizer.train.vocab_size is {train.vocab_size}, but the alphabet and special tokens need {least}. "
            "Raise it."
        )
