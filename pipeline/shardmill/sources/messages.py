"""Brings the messages of the usual datasets into the one form that transformers gives to a template."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function", "environment")
ROLES = {name: name for name in ("user", "assistant", *SYSTEM_ROLES, *TOOL_ROLES)}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant"}
ROLES |= {"observation": "tool", "function_response": "tool", "function_call": "assistant"}
REASONING = ("reasoning_content", "thinking", "reasoning")
Message = dict[str, Any]


class Malformed(Exception):
    """The row is no conversation."""


def parsed(value: Any, kind: type, what: str) -> Any:
    """Formats without lists and objects hold them as JSON."""
    try:
        value = json.loads(value) if isinstance(value, str | bytes) else value
    except ValueError as error:
        raise Malformed(f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, kind):
        raise Malformed(f"{what} is not {'a list' if kind is list else 'an object'}")
    return value


def joined_content(content: Any, what: str) -> str:
    if isinstance(content, list):
        parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            return "".join(parts)
    raise Malformed(f"the content of {what} is not text")


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object with a call's name and arguments."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def with_arguments(call: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    if "arguments" not in (function := function_of(call)):
        return call
    changed = function | {"arguments": change(function["arguments"])}
    return changed if function is call else call | {"function": changed}


def as_object(arguments: Any) -> Any:
    """OpenAI's format holds them as JSON text. Any other text stays as it is."""
    with suppress(Malformed):
        return parsed(arguments, dict, "")
    return arguments


def _message(given: Any, number: int) -> Message:
    is_usual = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
    if is_usual and given.get("role") in ("user", "assistant", "system"):
        return given
    what = f"message {number} (from 0)"
    message = {key: value for key, value in parsed(given, dict, what).items() if value is not None}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if (role := str(message.get("role")).strip().lower()) not in ROLES:
        raise Malformed(f"the role of {what} is {message.get('role')!r}, and not system, user, assistant or tool")
    message["role"] = ROLES[role]
    if role == "function_call":
        content = message.get("content")
        calls = parsed(f"[{content}]", list, f"the call in {what}") if isinstance(content, str) else [content]
        calls = calls[0] if calls and isinstance(calls[0], list) else calls
        functions = [parsed(call, dict, f"the call in {what}") for call in calls]
        message |= {"content": "", "tool_calls": [{"type": "function", "function": one} for one in functions]}
    if (function := message.pop("function_call", None)) and not message.get("tool_calls"):  # OpenAI's older format
        message["tool_calls"] = [{"type": "function", "function": parsed(function, dict, f"the call in {what}")}]
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [
            parsed(call, dict, f"a tool call of {what}") for call in parsed(calls, list, "tool_calls")
        ]
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        if not isinstance(reasoning, str):
            raise Malformed(f"the reasoning of {what} is not text")
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if not isinstance(message.get("content"), str) and ("content" in message or not (calls or reasoning)):
        message["content"] = joined_content(message.get("content"), what)
    return message


def messages_of(given: Any, name: str) -> list[Message]:
    if isinstance(given, dict) and all(isinstance(column, list) for column in given.values()):  # a list for each key
        given = [dict(zip(given, values, strict=False)) for values in zip(*given.values(), strict=False)]
    given = given if type(given) is list else parsed(given, list, repr(name))
    return [_message(one, number) for number, one in enumerate(given)]


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and value.keys() & {"content", "value", "tool_calls"}):
        return False
    return str(value.get("role", value.get("from"))).strip().lower() in ROLES


def spells_messages(text: str) -> bool:
    """Other lists in JSON are a prompt's or a completion's own text."""
    with suppress(ValueError):
        return text.startswith("[") and any(map(_is_message, json.loads(text)))
    return False
