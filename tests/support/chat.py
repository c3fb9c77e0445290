"""Conversations for the tests."""

import itertools
from types import SimpleNamespace

import numpy as np

from shardmill.sources.conversations import CONVERSATION, Conversations
from shardmill.sources.units import Rows
from shardmill.sources.values import objects


def composed(chats, tools=None):
    """As a source gives them to the encoder."""
    columns = {"messages": objects(chats), "tools": objects([tools] * len(chats))}
    rows = Conversations(("messages",), ("tools",))(Rows(None, np.arange(len(chats)), 0, 0, columns=columns))
    return SimpleNamespace(conversations=rows.columns[CONVERSATION], texts=rows.texts.view("large_string"))


def talk(*texts):
    return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), texts)]


CHATS = [
    talk("What is a mill?", "A building that grinds grain."),
    talk(" Größe? 🌾\n", "\n\n<b>Groß</b> ", "And 日本語?", "はい。"),
    [{"role": "system", "content": "Be brief."}, *talk("One?", "1", "Two?", "2", "Three?", "3")],
]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weigh",
            "description": "Weighs a sack.",
            "parameters": {"type": "object", "properties": {"sack": {"type": "integer", "description": "Which."}}},
        },
    }
]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "weigh", "arguments": {"sack": 3}}}
WITH_TOOLS = [
    {"role": "user", "content": "Weigh the third sack."},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weigh", "tool_call_id": "abcdefghi", "content": "42 kg"},
    {"role": "assistant", "content": "It weighs 42 kg.", "reasoning_content": "The scale said so."},
]


def calling(sack):
    """The answer is a call and no content, as OpenAI's format has it."""
    call = CALL | {"function": {"name": "weigh", "arguments": {"sack": sack}}}
    return [WITH_TOOLS[0], {"role": "assistant", "tool_calls": [call]}]
