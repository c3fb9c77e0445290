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


LATE_SYSTEM: list[Message] = [USER, ASSISTANT, {"role": "system", "content": THOUGHT}, USER, ASSISTANT]
OTHER_TEMPLATE = "give tokenizer.chat_template one that writes it"


class Adapter:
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
    def _drops_late_system(self) -> bool:
        return bool(text := self._trial(LATE_SYSTEM)) and THOUGHT not in text

    def _find_form(self, own: CallForm) -> CallForm:
        """The nearest in which a call is written rightly, or else the nearest that is not refused."""
        others = [] if own.content is Content.TEXT else [Content.ABSENT, Content.EMPTY, Content.NULL]
        forms = [CallForm(one, text) for text in (own.as_text, not own.as_text) for one in (own.content, *others)]
        texts = {form: self._trial([USER, form.applied(CALLING | {"content": ANSWERED})]) for form in forms}
        right = [form for form, text in texts.items() if GIVEN in text and f'{GIVEN}\\"' not in text]
        return next(iter(right or filter(texts.get, texts)), own)

    def _find_role(self, own: str) -> str | None:
        """The first of its kind whose text is written, or None if the template passes over them all."""
        if own in SYSTEM_ROLES:
            trials = {role: [{"role": role, "content": RETURNED}, USER, ASSISTANT] for role in (own, *SYSTEM_ROLES)}
        else:
            calling = self._message(CALLING)
            trials = {role: [USER, calling, RESULT | {"role": role}, ASSISTANT] for role in (own, *TOOL_ROLES)}
        texts = {role: self._trial(messages) for role, messages in trials.items()}
        return next((role for role, text in texts.items() if RETURNED in text), None if texts[own] else own)

    def _message(self, message: Message) -> Message:
        if (own := message["role"]) not in ("user", "assistant"):
            if (role := self._role_for(own)) is None:
                raise Refused(f"the chat template leaves out its {own} message ({OTHER_TEMPLATE})")
            return message | {"role": role}
        return self._form_for(CallForm.of(message)).applied(message) if message.get("tool_calls") else message

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Refuses a system's or a tool's message that would be lost, since the answer may depend on it."""
        if any(one["role"] in SYSTEM_ROLES for one in messages[1:]) and self._drops_late_system:
            raise Refused(f"the chat template leaves out a system message that is not the first ({OTHER_TEMPLATE})")
        return list(map(self._message, messages))
