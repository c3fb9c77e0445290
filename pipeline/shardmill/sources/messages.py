"""Brings the messages of the usual datasets into the one form that transformers gives to a template."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

SYSTEM_ROLES = ("system", "developer")
TOOL_ROLES = ("tool", "ipython", "function", "environment")
ROLES = {name: name for name in ("user", "assistant", *SYSTEM_ROLES, *TOOL_ROLES)}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant"}
ROLES |= {"observation": "tool", "function_response": "tool", "function_call": "assistant"}
REASONING = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS, CALL_PARTS = ("text", "input_text", "output_text"), ("tool_call", "tool_use")
WEIGHTS = ("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
SWITCHES = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
PYTHON_SPELLING = re.compile(r"""\[?(array\(\[|\{'\w+':|[\[(]['"])""")
PYTHON_MESSAGES = re.compile(r"(?s)\[\{('\w+': .*, )?'(role|from)': '")
MAX_DEPTH = 256
Message = dict[str, Any]


class Malformed(Exception):
    """The row is no conversation."""


def is_missing(value: Any) -> bool:
    """pandas writes NaN for a value that it lacks."""
    return value is None or (type(value) is float and value != value)


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        nested = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not (level := [item for items in nested for item in items]):
            return
    raise Malformed(f"the conversation is nested over {MAX_DEPTH} levels deep")


def _python_value(text: str, what: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError):
        raise Malformed(
            f"{what} is a value as Python or NumPy prints it, which cannot be read back (save it as JSON or parquet)"
        ) from None


def parsed(value: Any, kind: type, what: str) -> Any:
    """Formats without lists and objects hold them as JSON, or as pandas spells them."""
    try:
        value = json.loads(value) if isinstance(value, str | bytes) else value
    except ValueError as error:
        if not (isinstance(value, str) and PYTHON_SPELLING.match(value)):
            raise Malformed(f"{what} is not valid JSON ({error})") from None
        value = _python_value(value, what)
    if not isinstance(value, kind):
        raise Malformed(f"{what} is not {'a list' if kind is list else 'an object'}")
    return value


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object with a call's name and arguments."""
    return call["function"] if isinstance(call.get("function"), dict) else call


def wrapped(given: Any, what: str) -> dict[str, Any]:
    """A tool or a call as `{type, function}`, which is what templates read."""
    one = parsed(given, dict, what)
    if "name" not in one or "function" in one or one.get("type", "function") != "function":
        return one
    function = {key: value for key, value in one.items() if key not in ("id", "type")}
    return ({"id": one["id"]} if "id" in one else {}) | {"type": "function", "function": function}


def with_arguments(call: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    if "arguments" not in (function := function_of(call)):
        return call
    changed = function | {"arguments": change(function["arguments"])}
    return changed if function is call else call | {"function": changed}


def as_object(arguments: Any) -> Any:
    """OpenAI's format holds them as JSON text. Any other text stays as it is."""
    with suppress(ValueError):
        if isinstance(arguments, str) and isinstance(value := json.loads(arguments), dict):
            return value
    return arguments


def _encoded_once(arguments: Any) -> Any:
    """Some datasets hold the JSON text of their JSON text."""
    inner = arguments
    with suppress(ValueError):
        while isinstance(inner, str) and inner.startswith('"'):
            inner = json.loads(inner)
    check_depth(value := as_object(inner))
    return inner if isinstance(value, dict) else arguments


def _part_text(part: dict[str, Any], what: str) -> str:
    text = next((part[key] for key in ("text", "value", *REASONING) if part.get(key) is not None), None)
    if not isinstance(text, str):
        raise Malformed(f"the content of {what} is not text: a part of it has no `text` or `value`")
    return text


def from_parts(content: Any, what: str) -> Message:
    """The keys of a message, from content that is a list of typed parts."""
    if not isinstance(content, list) or not all(isinstance(part, str | dict) for part in content):
        raise Malformed(f"the content of {what} is not text")
    texts, thoughts, calls = [], [], list[Any]()
    for part in content:
        if isinstance(part, str):
            texts.append(part)
        elif (kind := part.get("type") or "text") in TEXT_PARTS:
            texts.append(_part_text(part, what))
        elif kind in REASONING:
            thoughts.append(_part_text(part, what))
        elif kind in CALL_PARTS and "input" in part:  # Anthropic's
            calls.append({"id": part.get("id"), "name": part.get("name"), "arguments": part["input"]})
        elif kind in CALL_PARTS:
            calls.append(_part_text(part, what))
        else:
            raise Malformed(f"the content of {what} is not text: it has a part of the type {kind!r}")
    others = {"reasoning_content": "".join(thoughts), "tool_calls": calls}
    return {"content": "".join(texts)} | {key: value for key, value in others.items() if value}


def _is_trained(message: Message, what: str) -> bool:
    if message.get("train_detail"):
        raise Malformed(f"{what} has `train_detail`, and only whole messages can be left untrained")
    for key in message.keys() & {*WEIGHTS, "masked"}:
        if str(message[key]).lower() not in SWITCHES:
            raise Malformed(f"the `{key}` of {what} is {message[key]!r}, and a loss mask holds only 0 and 1")
    is_masked = SWITCHES[str(message.get("masked", False)).lower()]
    return not is_masked and all(SWITCHES[str(message[key]).lower()] for key in WEIGHTS if key in message)


def _calls(message: Message, role: str, what: str) -> list[Any]:
    """Takes them out of the message."""
    calls, older = message.pop("tool_calls", None), message.pop("function_call", None)
    if role == "function_call":  # ShareGPT's: the content is one call, or several
        content, message["content"] = message.get("content"), ""
        calls = parsed(f"[{content}]", list, f"the call in {what}") if isinstance(content, str) else [content]
        calls = calls[0] if calls and isinstance(calls[0], list) else calls
    calls = parsed(calls, list, "tool_calls") if calls else [older] if older else []
    return [with_arguments(wrapped(call, f"a tool call of {what}"), _encoded_once) for call in calls]


def _message(given: Any, number: int) -> Message:
    is_usual = type(given) is dict and len(given) == 2 and type(given.get("content")) is str
    if is_usual and given.get("role") in ("user", "assistant", "system"):
        return given
    what = f"message {number} (from 0)"
    message = {key: value for key, value in parsed(given, dict, what).items() if not is_missing(value)}
    if "role" not in message and "from" in message:
        message = {{"from": "role", "value": "content"}.get(key, key): value for key, value in message.items()}
    if (role := str(message.get("role")).strip().lower()) not in ROLES:
        raise Malformed(f"the role of {what} is {message.get('role')!r}, and not system, user, assistant or tool")
    message["role"] = ROLES[role]
    if role != "function_call" and not isinstance(message.get("content", ""), str):
        message |= from_parts(message["content"], what)
    if calls := _calls(message, role, what):
        message["tool_calls"] = calls
    if (reasoning := next((message[key] for key in REASONING if key in message), None)) is not None:
        if not isinstance(reasoning, str):
            raise Malformed(f"the reasoning of {what} is not text")
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if "content" not in message and not (calls or reasoning):
        raise Malformed(f"the content of {what} is not text")
    if message["role"] == "assistant" and not _is_trained(message, what):
        message["weight"] = 0
    if len(message) > 2:
        check_depth(message)
    return message


def messages_of(given: Any, name: str) -> list[Message]:
    if isinstance(given, str) and given.startswith("{"):
        given = parsed(given, dict, repr(name))
    if isinstance(given, dict) and all(isinstance(column, list) for column in given.values()):  # a list for each key
        given = [dict(zip(given, values, strict=False)) for values in zip(*given.values(), strict=False)]
    elif _is_message(given):
        given = [given]
    given = given if type(given) is list else parsed(given, list, repr(name))
    return [_message(one, number) for number, one in enumerate(given)]


def history_of(given: Any, name: str) -> list[Message]:
    """From pairs of a prompt and its answer, or from messages."""
    turns = parsed(given, list, repr(name))
    if any(map(_is_message, turns)):
        return messages_of(turns, name)
    if not all(isinstance(pair, list | tuple) and [type(one) for one in pair] == [str, str] for pair in turns):
        raise Malformed(f"{name!r} is not a list of [prompt, answer] pairs (`history: false` passes over it)")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in turns for role, text in zip(roles, pair, strict=True)]


def _is_message(value: Any) -> bool:
    if not (isinstance(value, dict) and value.keys() & {"content", "value", "tool_calls"}):
        return False
    return str(value.get("role", value.get("from"))).strip().lower() in ROLES


def spells_messages(text: str) -> bool:
    """Other lists in JSON are a prompt's or a completion's own text."""
    if not text.startswith("["):
        return False
    try:
        return any(map(_is_message, json.loads(text)))
    except ValueError:
        return bool(PYTHON_MESSAGES.match(text))
