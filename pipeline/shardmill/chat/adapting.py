"""Finds by trial which roles and which form of tool call a template takes, and gives it those.

A template would pass over the others without a word, or write a call's arguments as JSON twice over.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property
from typing import Any, NamedTuple

from shardmill.sources.messages import SYSTEM_ROLES, TOOL_ROLES, Message, as_object, function_of, with_arguments

ASKED, ANSWERED, THOUGHT, RETURNED, GIVEN = "Qq asked", "Zz answered", "Yy thought", "Xx returned", "Ww given"
USER, ASSISTANT = {"role": "user", "content": ASKED}, {"role": "assistant", "content": ANSWERED}
THINKING = ASSISTANT | {"reasoning_content": THOUGHT, "thinking": THOUGHT}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {"at": GIVEN}}}
CALLING: Message = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT: Message = {"role": "tool", "name": "look", "tool_call_id": CALL["id"], "content": RETURNED}
PARAMETERS = {"type": "object", "properties": {"at": {"type": "string", "description": "What"}}, "required": ["at"]}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks", "parameters": PARAMETERS}}]


class Refused(Exception):
    """The template cannot render this conversation."""


class Content(Enum):
    """Of a message with calls. Those without text are in the order in which they are tried."""

    ABSENT, EMPTY, NULL, TEXT = range(4)


class CallForm(NamedTuple):
    content: Content
    as_text: bool  # the arguments

    @classmethod
    def of(cls, message: Message) -> "CallForm":
        content = {None: Content.ABSENT, "": Content.EMPTY}.get(message.get("content"), Content.TEXT)
        return cls(content, any(isinstance(function_of(one).get("arguments"), str) for one in message["tool_calls"]))

    def applied(self, message: Message) -> Message:
        calls = [with_arguments(one, _as_text if self.as_text else as_object) for one in message["tool_calls"]]
        message = message | {"tool_calls": calls}
        if self.content is Content.ABSENT:
            return {key: value for key, value in message.items() if key != "content"}
        if self.content is Content.TEXT:
            return message
        return message | {"content": "" if self.content is Content.EMPTY else None}


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)


def _second_call(messages: list[Message]) -> bool:
    return any(len(one.get("tool_calls", ())) > 1 for one in messages)


def _late_system(messages: list[Message]) -> bool:
    return any(one["role"] in SYSTEM_ROLES for one in messages[1:])


def _reasoning(messages: list[Message]) -> bool:
    return any(one.get("reasoning_content") for one in messages)


OTHER_CALL = CALL | {"id": "jklmnopqr", "function": {"name": "look", "arguments": {"at": THOUGHT}}}
# What some templates have no place for, in any form. Each comes with a trial, in which it holds THOUGHT.
LOSSES: dict[Callable[[list[Message]], bool], list[Message]] = {
    _second_call: [USER, CALLING | {"tool_calls": [CALL, OTHER_CALL]}],
    _late_system: [USER, ASSISTANT, {"role": "system", "content": THOUGHT}, USER, ASSISTANT],
    _reasoning: [USER, THINKING],
}


class Adapter:
    """Its methods also say whether the template leaves something out all the same."""

    def __init__(self, render: Callable[[list[Message], Any], str]) -> None:
        """`render` takes messages and tools."""
        self._render = render
        self._form_for, self._role_for = cache(self._find_form), cache(self._find_role)

    def _trial(self, messages: list[Message]) -> str:
        """Empty if the template refuses them."""
        for tools in (None, TOOLS):
            with suppress(Refused):
                return self._render(messages, tools)
        return ""

    @cached_property
    def _losses(self) -> list[Callable[[list[Message]], bool]]:
        texts = {has: self._trial([self._message(one)[0] for one in trial]) for has, trial in LOSSES.items()}
        return [has for has, text in texts.items() if text and THOUGHT not in text]

    def _find_form(self, own: CallForm) -> tuple[CallForm, bool]:
        """The nearest in which a call is written rightly, or else the nearest that is not refused."""
        others = [] if own.content is Content.TEXT else [Content.ABSENT, Content.EMPTY, Content.NULL]
        forms = [CallForm(one, text) for text in (own.as_text, not own.as_text) for one in (own.content, *others)]
        texts = {form: self._trial([USER, form.applied(CALLING | {"content": ANSWERED})]) for form in forms}
        right = [form for form, text in texts.items() if GIVEN in text and f'{GIVEN}\\"' not in text]
        form = next(iter(right or filter(texts.get, texts)), own)
        wanted = (GIVEN, ANSWERED) if own.content is Content.TEXT else (GIVEN,)
        return form, bool(texts[form]) and not all(one in texts[form] for one in wanted)

    def _find_role(self, own: str) -> tuple[str, bool]:
        """The first of its kind whose text is written."""
        if own in SYSTEM_ROLES:
            trials = {role: [{"role": role, "content": RETURNED}, USER, ASSISTANT] for role in (own, *SYSTEM_ROLES)}
        else:
            calling, _ = self._message(CALLING)
            trials = {role: [USER, calling, RESULT | {"role": role}, ASSISTANT] for role in (own, *TOOL_ROLES)}
        texts = {role: self._trial(messages) for role, messages in trials.items()}
        role = next((role for role, text in texts.items() if RETURNED in text), own)
        return role, bool(texts[role]) and RETURNED not in texts[role]

    def _message(self, message: Message) -> tuple[Message, bool]:
        if message["role"] not in ("user", "assistant"):
            role, is_left_out = self._role_for(message["role"])
            return message | {"role": role}, is_left_out
        if message.get("tool_calls"):
            form, is_left_out = self._form_for(CallForm.of(message))
            return form.applied(message), is_left_out
        return message, False

    def adapt(self, messages: list[Message]) -> tuple[list[Message], bool]:
        adapted, left_out = zip(*map(self._message, messages), strict=True)
        return list(adapted), any(left_out) or any(has(messages) for has in self._losses)
