"""Checks that a rendering holds all that the assistant says. Many templates drop some of it without a word."""

import json
import re
from collections.abc import Iterator
from typing import Any

from shardmill.chat.adapting import OTHER_TEMPLATE, Refused
from shardmill.sources.conversations import Conversation
from shardmill.sources.messages import Message, as_object, function_of
from shardmill.tokenizer.controls import ESCAPE

THINKING_START, THINKING_END = "<think>", "</think>"


def _squeezed(text: str) -> str:
    return re.sub(rf"[\s{ESCAPE}]+", "", text)


def _holds(turn: str, text: str) -> bool:
    """A template may trim a text, or write it as JSON or Python does."""
    if text in turn:
        return True
    text, turn = text.replace(ESCAPE, ""), _squeezed(turn)
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    return any(_squeezed(form) in turn for form in (text, *(one[1:-1] for one in quoted)))


def _leaves(value: Any) -> Iterator[str]:
    """Those that every template spells alike."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)


def _has_call(turn: str, call: dict[str, Any]) -> bool:
    function = function_of(call)
    arguments = function.get("arguments")
    has_arguments = isinstance(arguments, str) and _holds(turn, arguments)
    leaves = _leaves([function.get("name"), None if has_arguments else as_object(arguments)])
    return all(_holds(turn, leaf) for leaf in leaves)


def _has_reasoning(turn: str, message: Message) -> bool:
    """Refuses a turn that lacks anything else."""
    thoughts, answer = [message.get("reasoning_content") or ""], message.get("content") or ""
    if THINKING_END in answer and not _holds(turn, answer):
        *inline, answer = answer.split(THINKING_END)
        thoughts += [piece for one in inline for piece in one.split(THINKING_START)]
    if not _holds(turn, answer):
        what = "the text beside a tool call" if message.get("tool_calls") else "an answer"
        raise Refused(f"the chat template leaves out {what}, {answer.strip()[:40]!r} ({OTHER_TEMPLATE})")
    if not all(_has_call(turn, call) for call in message.get("tool_calls", ())):
        raise Refused(f"the chat template leaves out a tool call ({OTHER_TEMPLATE})")
    return all(_holds(turn, one) for one in thoughts)


def lost_thoughts(conversation: Conversation, parts: list[str]) -> int:
    """How many earlier turns lost their reasoning, as many templates intend. Any other loss is refused."""
    if conversation.tools:
        prompts, names = "".join(parts[::2]), [function_of(tool).get("name") for tool in conversation.tools]
        if not all(_holds(prompts, name) for name in _leaves(names)):
            raise Refused(
                f"the chat template leaves out its list of tools ({OTHER_TEMPLATE}, or set the source's `tools: false`)"
            )
    turns = parts[1::2]
    answers = [one for one in conversation.messages if one["role"] == "assistant"]
    if len(turns) != len(answers):
        turns = ["".join(turns)] * len(answers)
    lost, trained = 0, list[bool]()
    for at, (turn, message) in enumerate(zip(turns, answers, strict=True)):
        if len(message) == 2 and "content" in message and message["content"] in turn:  # the usual case, quickly
            continue
        trained = trained or conversation.trained_turns
        if trained[at] and not _has_reasoning(turn, message):
            if at == len(answers) - 1:
                raise Refused(f"the chat template leaves out the reasoning of the last answer ({OTHER_TEMPLATE})")
            lost += 1
    return lost
