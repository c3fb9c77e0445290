"""Sets a job up for its conversations."""

from typing import Any

import numpy as np

from shardmill.chat.encoding import NO_TEMPLATE, ChatEncoder
from shardmill.config.schema import Config
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.job.tokenizers import Recipe
from shardmill.log import log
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


def chat_encoder(config: Config, encoder: Encoder, separators: Separators) -> ChatEncoder:
    """A template frames a conversation itself, so that gets only the separators which the config or a trainer asks
    for."""
    output = config.output
    wants_begin = output.begin_token != "auto" or output.trainer == "modded-nanogpt"
    frame = Separators(separators.begin if wants_begin else None, separators.end)
    cuts = output.long_conversations == "cut"
    chat = ChatEncoder(ControlEncoder(encoder), separators, frame, config.tokenizer.chat_date, output.pack, cuts)
    if any(source.is_chat and source.as_chat is not False for source in config.sources):
        added = {token.content for token in encoder.spec.tokenizers.get_added_tokens_decoder().values()}
        for template in chat.templates.values():
            template.check(added)
    return chat
