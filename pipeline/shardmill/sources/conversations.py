"""A source's `messages`, or its `prompt` and `completion`, as conversations. Steps see each one as its text."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from shardmill.sources.messages import (
    Malformed,
    Message,
    as_object,
    check_depth,
    from_parts,
    function_of,
    history_of,
    is_missing,
    messages_of,
    parsed,
    spells_messages,
    wrapped,
)
from shardmill.sources.nested import is_json, restored, restorer
from shardmill.sources.template import Template
from shardmill.sources.units import Rows
from shardmill.sources.values import Column, IfPresent, as_bytes, objects
from shardmill.texts import from_bytes

if TYPE_CHECKING:
    from shardmill.config.source import Source

CONVERSATION = "shardmill conversation"  # the column that holds them
NOT_UTF8 = b"\xff"  # in place of a value. No conversation can be parsed from it
PLAIN_KEYS = frozenset(("role", "content"))
# By key: the columns that are read without being named, where a file has them.
USUAL_COLUMNS = {"tools": ("tools", "functions"), "system": ("system", "system_prompt"), "history": ("history",)}
VARIABLES = IfPresent("chat_template_kwargs")
ALPACA = Template((("", "instruction"), ("\n\n", IfPresent("input"))))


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

    @property
    def first_prompt(self) -> str:
        return next((one.get("content") for one in self.messages if one["role"] == "user"), None) or self.text

    def with_texts(self, change: Callable[[str], str]) -> "Conversation":
        messages, tools, variables = (map_texts(one, change) for one in (self.messages, self.tools, self.variables))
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


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key) if isinstance(key, str) else key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _tools(name: str, given: Any) -> list[Any] | None:
    """OpenAI's older format has them in a column `functions`. Other data may have something else there."""
    try:
        tools = [wrapped(one, "a tool") for one in parsed(given, list, repr(name))]
    except Malformed:
        if isinstance(name, IfPresent) and name == "functions":
            return None
        raise
    check_depth(tools)
    return tools


def _side(given: str, source: "Source") -> str | Template:
    if "{" in given:
        return Template.parse(given, source.name)
    return ALPACA if given == source.prompt == "instruction" else given


def _optional_columns(source: "Source", key: str) -> tuple[str, ...]:
    if (named := getattr(source, key)) is not None:
        return (named,) if named else ()
    if key == "history" and source.messages:
        return ()
    return tuple(IfPresent(name) for name in USUAL_COLUMNS[key] if name not in (source.prompt, source.completion))


@dataclass(frozen=True, slots=True)
class Conversations:
    sides: tuple[str | Template, ...]  # the column of messages; or the prompt and the completion
    tools: tuple[str, ...] = ()  # here and in the next two, a row gives the first column that it fills
    system: tuple[str, ...] = ()
    history: tuple[str, ...] = ()
    variables: str = "{}"  # as JSON
    as_chat: bool | None = None

    @classmethod
    def of(cls, source: "Source") -> Self:
        pair = [_side(one, source) for one in (source.prompt, source.completion) if one]
        tools, system, history = (_optional_columns(source, key) for key in USUAL_COLUMNS)
        sides = (source.messages,) if source.messages else tuple(pair)
        return cls(sides, tools, system, history, json.dumps(source.chat_template_kwargs), source.as_chat)

    @property
    def _side_columns(self) -> list[str]:
        return [name for side in self.sides for name in (side.columns if isinstance(side, Template) else [side])]

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self._side_columns, *self.tools, *self.system, *self.history, VARIABLES]))

    @property
    def key(self) -> str:
        return f"conversations 3 {self!r}"

    def _is_text(self, side: Any) -> bool:
        return isinstance(side, str) and (self.as_chat is False or not spells_messages(side))

    def _pair(self, row: dict[str, Any]) -> tuple[list[Message], list[Message], bool | None]:
        """The prompt's and the completion's messages, and the conversation's `as_chat`. No messages if one lacks."""
        given = [side.filled(row) if isinstance(side, Template) else row.get(side) for side in self.sides]
        if None in given or given[1] == "":
            return [], [], None
        given = [json.dumps(side) if isinstance(side, int | float) else side for side in given]
        names = [side.columns[0] if isinstance(side, Template) else side for side in self.sides]
        prompt, completion = (
            [{"role": role, "content": side}] if self._is_text(side) else messages_of(side, name)
            for side, name, role in zip(given, names, ("user", "assistant"), strict=True)
        )
        if completion[: len(prompt)] == prompt:  # as in preference data, whose `chosen` repeats the prompt
            completion = completion[len(prompt) :]
        return prompt, completion, self.as_chat if all(map(self._is_text, given)) else True

    def _conversation(self, row: dict[str, Any], variables: dict[str, Any]) -> Conversation | None:
        """`row` has only the values that are there."""
        as_chat: bool | None = True
        if len(self.sides) == 2:
            prompt, completion, as_chat = self._pair(row)
        else:
            prompt, completion = [], messages_of(row.get(name := str(self.sides[0])) or [], name)
        if not (messages := prompt + completion):
            return None
        untrained, tools = len(prompt), None
        if len(row) > 1:
            if name := next(filter(row.get, self.history), ""):
                history = history_of(row[name], name)
                opening = int(messages[0]["role"] == "system")
                messages = [*messages[:opening], *history, *messages[opening:]]
                untrained = untrained + len(history) if len(prompt) > 1 + opening else 0
            if (name := next(filter(row.get, self.system), "")) and messages[0]["role"] != "system":
                parts = row[name] if isinstance(row[name], list) else [row[name]]
                messages = [{"role": "system", "content": from_parts(parts, repr(name))["content"]}, *messages]
                untrained += bool(untrained)
            if name := next(filter(row.get, self.tools), ""):
                tools = _tools(name, row[name])
            if row.get(VARIABLES):
                check_depth(own := parsed(row[VARIABLES], dict, repr(VARIABLES)))
                variables = variables | {name: value for name, value in own.items() if value is not None}
        return Conversation(messages, untrained, tools or None, variables or None, as_chat)

    def __call__(self, rows: Rows) -> Rows:
        broken, variables = dict(rows.broken), json.loads(self.variables)
        given = {name: rows.columns[name] for name in self.columns if name in rows.columns}
        for name in self._side_columns if len(self.sides) == 2 else ():  # mostly text, and text may spell messages
            if is_json(getattr(given.get(name), "type", None)):
                given[name] = as_bytes(given[name]).view(pa.large_string())
        restorers = [restorer(column) if isinstance(column, pa.Array) else None for column in given.values()]
        conversations, texts = list[Conversation | None](), list[bytes | None]()
        for place, values in enumerate(zip(*map(_values, given.values()), strict=True)):
            try:
                if NOT_UTF8 in values:
                    raise UnicodeError
                own = map(restored, restorers, values) if any(restorers) else values
                row = {name: value for name, value in zip(given, own, strict=True) if not is_missing(value)}
                conversation = self._conversation(row, variables)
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
