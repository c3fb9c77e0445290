"""Finds the ids that stand before and after each document, and checks that the output's type can hold every id."""

import re
from collections.abc import Collection, Mapping

from shardmill.config.output import Output
from shardmill.config.tokenizer import Train
from shardmill.errors import ShardmillError, choices
from shardmill.log import log
from shardmill.tokenizer.encoder import Separators
from shardmill.tokenizer.spec import TURN_MARKER, USUAL_NAMES, Spec, usual_roles
from shardmill.tokenizer.training.blueprint import Blueprint

UINT16_IDS = 1 << 16
AUTO_ROLES = {"begin_token": ("bos", "eos"), "end_token": ("eos", "bos")}


def _auto(key: str, roles: Mapping[str, str], specials: Collection[str]) -> str:
    """A chat model's bos and eos may mark turns. Documents are then parted by its end-of-text token."""
    token = next((roles[role] for role in AUTO_ROLES[key] if role in roles), None)
    if token is None:
        raise ShardmillError(
            f"The tokenizer has no bos or eos token. Set output.{key} to a token's text or id, or to null."
        )
    return usual_roles(specials).get("eos", token) if TURN_MARKER.search(token) else token


def _text_or_id(key: str, given: str, roles: Mapping[str, str], specials: Collection[str]) -> str | int:
    if given == "auto":
        return _auto(key, roles, specials)
    if given in specials:
        return given
    if (role := given.lower().removesuffix("_token")) in USUAL_NAMES:
        if role not in roles:
            raise ShardmillError(
                f"output.{key} is {given}, but the tokenizer has no such token. {choices('', specials)}"
            )
        return roles[role]
    return int(given) if re.fullmatch("[0-9]+", given) else given


def _ids_of(text: str, spec: Spec) -> list[int]:
    return [spec.vocabulary[text]] if text in spec.vocabulary else spec.library_ids([text])[0]


def _id(key: str, given: str | None, spec: Spec) -> int | None:
    if given is None:
        return None
    token = _text_or_id(key, given, spec.roles, spec.special_tokens)
    if isinstance(token, int):
        if spec.token_text(token) is None:
            raise ShardmillError(f"output.{key} is the id {token}, and the tokenizer has {spec.size:,} ids from 0.")
        return token
    if len(ids := _ids_of(token, spec)) != 1:
        raise ShardmillError(
            f"output.{key} is {token!r}, which is not one token. {choices(token, spec.special_tokens)}"
        )
    return ids[0]


def _check_width(output: Output, size: int) -> None:
    if output.dtype == "uint16" and size > UINT16_IDS:
        raise ShardmillError(
            f"The tokenizer's ids go up to {size - 1:,}, which uint16 cannot hold. Set output.dtype to uint32."
        )


def find_separators(output: Output, spec: Spec) -> Separators:
    _check_width(output, spec.size)
    return Separators(_id("begin_token", output.begin_token, spec), _id("end_token", output.end_token, spec))


def check_before_training(output: Output, train: Train, blueprint: Blueprint) -> None:
    """What `find_separators` will ask of the tokenizer."""
    _check_width(output, train.padded_size)
    for key in AUTO_ROLES:
        given = getattr(output, key)
        token = given and _text_or_id(key, given, blueprint.roles, blueprint.reserved)
        if isinstance(token, str) and token not in blueprint.reserved and len(token.encode()) > 1:
            raise ShardmillError(
                f"output.{key} is {token!r}, which is no special token. {choices(token, blueprint.reserved)}"
            )


def announce(separators: Separators, spec: Spec, with_chats: bool) -> None:
    named = ["nothing" if token is None else f"{spec.token_text(token)!r} (id {token})" for token in separators]
    log.info(f"encode  each {'plain ' * with_chats}document begins with {named[0]} and ends with {named[1]}")
    for key, token, name in zip(AUTO_ROLES, separators, named, strict=True):
        if token is not None and token not in spec.special_ids:
            log.warning(
                f"output.{key} is {name}, which is no special token. Text can hold it too, so a trainer cannot tell "
                "the documents apart by it."
            )


def pad_token(spec: Spec) -> int:
    token = spec.roles.get("pad") or spec.roles.get("eos")
    return spec.vocabulary[token] if token else min(spec.special_ids, default=0)
