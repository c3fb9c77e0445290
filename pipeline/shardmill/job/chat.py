"""Sets a job up for its conversations."""

from typing import Any

import numpy as np

from shardmill.chat.encoding import NO_TEMPLATE, ChatEncoder
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError, choices
from shardmill.hashing import fingerprint
from shardmill.job.tokenizers import Recipe
from shardmill.log import log
from shardmill.output.formats import FOUND_BY_END_TOKEN
from shardmill.output.manifest import EDITION
from shardmill.tokenizer.controls import ControlEncoder
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.plan import narrowest


def template_key(config: Config, recipe: Recipe) -> str | None:
    """Only a job with conversations depends on the template."""
    return fingerprint(recipe.chat_templates) if config.has_chat else None


def check_chat(config: Config, recipe: Recipe) -> None:
    """What can be known before a tokenizer is trained."""
    for source in config.sources:
        if (source.is_chat or source.parse_special_tokens) and recipe.steps:
            raise ShardmillError(f"The tokenizer has steps for Python source, which source {source.name} cannot pass.")
        if (source.messages or source.as_chat) and not recipe.chat_templates:
            raise ShardmillError(NO_TEMPLATE)
        if source.prompt and source.as_chat is None:
            how = "become a user's and an assistant's turn" if recipe.chat_templates else "are joined as they are"
            log.info(f"encode  a prompt and a completion of source {source.name} that are texts {how}; see `as_chat`")


def part_dtype(config: Config, vocab_size: int) -> np.dtype[Any]:
    """Of the tokens in the work folder. With conversations, they need a bit for the mask."""
    return np.dtype("<u4") if config.has_chat else narrowest(vocab_size)


def chat_encoder(config: Config, encoder: Encoder, separators: Separators, edition: int = EDITION) -> ChatEncoder:
    """A template frames a conversation itself, so that gets only the separators which the config names, or by which
    the output's reader finds documents."""
    output = config.output
    wants_begin = output.begin_token != "auto" or output.trainer == "modded-nanogpt"
    wants_end = output.end_token != "auto" or output.format in FOUND_BY_END_TOKEN or edition == 1
    chat = ChatEncoder(
        ControlEncoder(encoder),
        separators,
        frame=Separators(separators.begin if wants_begin else None, separators.end if wants_end else None),
        date=config.tokenizer.chat_date,
        longest=output.pack,
        cuts_long=output.long_conversations == "cut",
        trains_prompts=output.train_on_prompts,
    )
    if any(source.is_chat and source.as_chat is not False for source in config.sources):
        for template in chat.templates.values():
            template.check()
    for source in config.sources:
        listed = source.parse_special_tokens if isinstance(source.parse_special_tokens, list) else []
        if unknown := next((token for token in listed if token not in encoder.spec.special_tokens), None):
            raise ShardmillError(
                f"Source {source.name}: parse_special_tokens lists {unknown!r}, which is no special token. Put it in "
                f"tokenizer.add_special_tokens. {choices(unknown, encoder.spec.special_tokens)}"
            )
    return chat
