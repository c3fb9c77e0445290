"""A source's `messages`, or its `prompt` and `completion`, as conversations. Steps see each one as its text."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.sources.messages import (
    Malformed,
    Message,
    as_object,
    function_of,
    joined_content,
    messages_of,
    parsed,
    spells_messages,
)
from shardmill.sources.nested import is_json, restored, restorer
from shardmill.sources.units import Rows
from shardmill.sources.values import Column, IfPresent, as_bytes, objects
from shardmill.texts import from_bytes

CONVERSATION = "shardmill conversation"  # the column that holds them
NOT_UTF8 = b"\xff"  # in place of a value. No conversation can be parsed from it
PLAIN_KEYS = frozenset(("role", "content"))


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
                parts += map(_call_text, message["tool_calls"])
        return "\n\n".join(filter(None, parts))

    @property
    def has_extras(self) -> bool:
        """Whether a message has anything but a role and its content."""
        return not all(map(PLAIN_KEYS.issuperset, self.messages))

    @property
    def has_more_than_text(self) -> bool:
        return bool(self.tools or self.variables) or self.has_extras

    def with_texts(self, change: Callable[[str], str]) -> "Conversation":
        messages, tools, variables = (_map_texts(one, change) for one in (self.messages, self.tools, self.variables))
        return self._replace(messages=messages, tools=tools, variables=variables)

    @property
    def trained_turns(self) -> list[bool]:
        """For each of the assistant's messages."""
        own = ((at, one) for at, one in enumerate(self.messages) if one["role"] == "assistant")
        return [at >= self.untrained and one.get("weight") != 0 for at, one in own]

    @property
    def setting(self) -> str:
        """What makes it another example than one with the same text. For most it is empty."""
        turns = self.trained_turns
        return _json([self.tools, turns]) if self.tools or not all(turns) else ""

    @property
    def outline(self) -> str:
        """All that its text does not say."""
        return "".join([one["role"] if one.keys() == PLAIN_KEYS else repr(one) for one in self.messages]) + repr(
            self[1:]
        )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, sort_keys=True)


def _call_text(call: dict[str, Any]) -> str:
    """Without its id, which differs between copies."""
    function = function_of(call)
    return _json({key: as_object(value) for key, value in function.items() if key not in ("id", "type")})


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key) if isinstance(key, str) else key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _older_tools(functions: Any) -> list[Any] | None:
    """OpenAI's older format has them in a column `functions`. Other data may have something else there."""
    with suppress(Malformed):
        if all(isinstance(one, dict) and "name" in one for one in parsed(functions, list, "")):
            return [{"type": "function", "function": one} for one in parsed(functions, list, "")]
    return None


@dataclass(frozen=True, slots=True)
class Conversations:
    names: tuple[str, ...]  # of the messages, or of the prompt and the completion
    tools: str
    variables: str  # as JSON
    as_chat: bool | None

    @property
    def columns(self) -> tuple[str, ...]:
        return *self.names, self.tools, *map(IfPresent, ("functions", "system", "chat_template_kwargs"))

    @property
    def key(self) -> str:
        return f"conversations 2 {self.columns} {self.variables} {self.as_chat}"

    def _is_text(self, side: Any) -> bool:
        return isinstance(side, str) and (self.as_chat is False or not spells_messages(side))

    def _conversation(self, values: Sequence[Any], shared: dict[str, Any]) -> Conversation | None:
        *given, tools, functions, system, variables = values
        as_chat: bool | None = True
        if len(given) == 1:
            sides = [[], messages_of(given[0], self.names[0]) if given[0] else []]
        elif None in given:
            return None
        else:
            given = [json.dumps(side) if isinstance(side, int | float) else side for side in given]
            as_chat = self.as_chat if all(map(self._is_text, given)) else True
            sides = [
                [{"role": role, "content": side}] if self._is_text(side) else messages_of(side, name)
                for side, name, role in zip(given, self.names, ("user", "assistant"), strict=True)
            ]
            if sides[1][: len(sides[0])] == sides[0]:  # as in preference data, whose `chosen` repeats the prompt
                sides[1] = sides[1][len(sides[0]) :]
        if not (messages := sides[0] + sides[1]):
            return None
        if isinstance(system, list):
            system = joined_content(system, "'system'")
        if system and isinstance(system, str) and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        if tools:
            tools = [parsed(one, dict, "a tool") for one in parsed(tools, list, repr(self.tools))]
        elif functions:
            tools = _older_tools(functions)
        if variables:
            own = parsed(variables, dict, "'chat_template_kwargs'")
            shared = shared | {name: value for name, value in own.items() if value is not None}
        untrained = len(messages) - len(sides[1]) if sides[0] else 0
        return Conversation(messages, untrained, tools or None, shared or None, as_chat)

    def __call__(self, rows: Rows) -> Rows:
        broken, shared, count = dict(rows.broken), json.loads(self.variables), len(rows.numbers)
        given = [rows.columns.get(name) for name in self.columns]
        if len(self.names) == 2:  # a prompt and a completion are mostly text, and text may spell messages
            given[:2] = [
                as_bytes(one).view(pa.large_string()) if is_json(getattr(one, "type", None)) else one
                for one in given[:2]
            ]
        columns = [[None] * count if column is None else _values(column) for column in given]
        restorers = [restorer(column) if isinstance(column, pa.Array) else None for column in given]
        conversations, texts = list[Conversation | None](), list[bytes | None]()
        for place, values in enumerate(zip(*columns, strict=True)):
            try:
                own = list(map(restored, restorers, values)) if any(restorers) and NOT_UTF8 not in values else values
                conversation = self._conversation(own, shared)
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
    try:
        return column.tolist() if isinstance(column, np.ndarray) else column.to_pylist()
    except UnicodeDecodeError:
        halves = (column[: len(column) // 2], column[len(column) // 2 :])
        return [*_values(halves[0]), *_values(halves[1])] if len(column) > 1 else [NOT_UTF8]
