"""A source's `messages`, or its `prompt` and `completion`, as conversations. Steps see each one as its text."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.sources.units import Rows
from shardmill.sources.values import Column, IfPresent, as_python, objects
from shardmill.texts import from_bytes

CONVERSATION = "shardmill conversation"  # the column that holds them
ROLES = {
    name: name for name in ("system", "developer", "user", "assistant", "tool", "ipython", "function", "environment")
}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant"}
ROLES |= {"observation": "tool", "function_response": "tool", "function_call": "assistant"}
REASONING = ("reasoning_content", "thinking", "reasoning")
PLAIN_KEYS = frozenset(("role", "content"))
Message = dict[str, Any]


class Malformed(Exception):
    """The row is no conversation."""


class Conversation(NamedTuple):
    messages: list[Message]  # as transformers gives them to a template
    untrained: int = 0  # how many messages belong to the prompt
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None
    as_chat: bool | None = True  # two texts can do without a template: None if they may, and False if they must

    @property
    def text(self) -> str:
        parts = []
        for message in self.messages:
            if "reasoning_content" in message:
                parts.append(message["reasoning_content"])
            parts.append(message.get("content", ""))
            if "tool_calls" in message:
                parts.append(json.dumps(message["tool_calls"], ensure_ascii=False, default=str))
        return "\n\n".join(filter(None, parts))

    @property
    def has_extras(self) -> bool:
        """Whether a message has anything but a role and its content."""
        return not all(map(PLAIN_KEYS.issuperset, self.messages))

    @property
    def trained_turns(self) -> list[bool]:
        """For each of the assistant's messages."""
        own = ((at, one) for at, one in enumerate(self.messages) if one["role"] == "assistant")
        return [at >= self.untrained and one.get("weight") != 0 for at, one in own]

    @property
    def outline(self) -> str:
        """All that its text does not say."""
        return "".join([one["role"] if one.keys() == PLAIN_KEYS else repr(one) for one in self.messages]) + repr(
            self[1:]
        )


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key) if isinstance(key, str) else key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _parsed(value: Any, kind: type, what: str) -> Any:
    """Formats without lists and objects hold them as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str | bytes) else value
    except ValueError as error:
        raise Malformed(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, kind):
        raise Malformed(f"{what} is not {'a list' if kind is list else 'an object'}")
    return value


def _content(content: Any, what: str) -> str:
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(parts)
    raise Malformed(f"the content of {what} is not text")


def _message(given: Any, number: int, clean: Callable[[Any], Any]) -> Message:
    is_usual = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
    if is_usual and given.get("role") in ("user", "assistant", "system"):
        return given
    what = f"message {number} (from 0)"
    message = {key: clean(value) for key, value in _parsed(given, dict, what).items() if value is not None}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if (role := str(message.get("role")).strip().lower()) not in ROLES:
        raise Malformed(f"the role of {what} is {message.get('role')!r}, and not system, user, assistant or tool")
    message["role"] = ROLES[role]
    if role == "function_call":
        calls = _parsed(f"[{message.get('content')}]", list, f"the call in {what}")
        calls = calls[0] if calls and isinstance(calls[0], list) else calls
        message |= {"content": "", "tool_calls": [{"type": "function", "function": call} for call in calls]}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            _parsed(call, dict, f"a tool call of {what}") for call in _parsed(calls, list, "tool_calls")
        ]
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        if not isinstance(reasoning, str):
            raise Malformed(f"the reasoning of {what} is not text")
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if not isinstance(message.get("content"), str) and ("content" in message or not (calls or reasoning)):
        message["content"] = _content(message.get("content"), what)
    return message


def _messages(given: Any, name: str, clean: Callable[[Any], Any]) -> list[Message]:
    if isinstance(given, dict) and all(isinstance(column, list) for column in given.values()):  # a list for each key
        given = [dict(zip(given, values, strict=False)) for values in zip(*given.values(), strict=False)]
    given = given if type(given) is list else _parsed(given, list, repr(name))
    return [_message(one, number, clean) for number, one in enumerate(given)]


def _is_plain_text(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    try:
        return not (value.startswith("[") and all("role" in one or "from" in one for one in json.loads(value) or [{}]))
    except (ValueError, TypeError):
        return True


@dataclass(frozen=True, slots=True)
class Conversations:
    names: tuple[str, ...]  # of the messages, or of the prompt and the completion
    tools: str
    variables: str  # as JSON
    as_chat: bool | None

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.names, self.tools, IfPresent("system"), IfPresent("chat_template_kwargs")

    @property
    def key(self) -> str:
        return f"conversations 1 {self.columns} {self.variables} {self.as_chat}"

    def _conversation(
        self, values: tuple[Any, ...], shared: dict[str, Any], clean: Callable[[Any], Any]
    ) -> Conversation | None:
        *given, tools, system, variables = values
        as_chat: bool | None = True
        if len(given) == 1:
            sides = [[], _messages(given[0], self.names[0], clean) if given[0] else []]
        elif None in given:
            return None
        else:
            as_chat = self.as_chat if all(map(_is_plain_text, given)) else True
            sides = [
                [{"role": role, "content": side}] if _is_plain_text(side) else _messages(side, name, clean)
                for side, name, role in zip(given, self.names, ("user", "assistant"), strict=True)
            ]
        if not (messages := sides[0] + sides[1]):
            return None
        if system and isinstance(system, str) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        tools = tools and [_parsed(one, dict, "a tool") for one in clean(_parsed(tools, list, repr(self.tools)))]
        if variables:
            shared = shared | _without_nulls(_parsed(variables, dict, "'chat_template_kwargs'"))
        untrained = len(messages) - len(sides[1]) if sides[0] else 0
        return Conversation(messages, untrained, tools or None, shared or None, as_chat)

    def __call__(self, rows: Rows) -> Rows:
        broken, shared, count = dict(rows.broken), json.loads(self.variables), len(rows.numbers)
        clean = (lambda value: value) if isinstance(rows.columns[self.names[0]], np.ndarray) else _without_nulls
        columns = [_values(rows.columns[name]) if name in rows.columns else [None] * count for name in self.columns]
        conversations, texts = list[Conversation | None](), list[bytes | None]()
        for place, values in enumerate(zip(*columns, strict=True)):
            try:
                conversation = self._conversation(values, shared, clean)
                text = conversation and conversation.text.encode()
            except (Malformed, RecursionError, UnicodeError) as problem:
                conversation = text = None
                broken[place] = _described(problem)
            conversations.append(conversation)
            texts.append(text)
        columns_now = {**rows.columns, CONVERSATION: objects(conversations)}
        return rows._replace(texts=from_bytes(texts, pa.large_binary()), broken=broken, columns=columns_now)


def _described(problem: Exception) -> str:
    if isinstance(problem, RecursionError):
        return "the conversation is nested too deeply"
    return "the text is not valid Unicode" if isinstance(problem, UnicodeError) else str(problem)


def _values(column: Column) -> list[Any]:
    """A row that is not UTF-8 gives text that no conversation can be parsed from."""
    try:
        return as_python(column)
    except UnicodeDecodeError:
        halves = (column[: len(column) // 2], column[len(column) // 2 :])
        return [*_values(halves[0]), *_values(halves[1])] if len(column) > 1 else [b"\xff"]
