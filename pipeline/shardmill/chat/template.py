"""Renders a conversation, and finds the stretches of it that the assistant writes."""

import datetime
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

import jinja2

from shardmill.chat.adapting import (
    ANSWERED,
    ASKED,
    ASSISTANT,
    CALLING,
    RESULT,
    RETURNED,
    THINKING,
    TOOLS,
    USER,
    Adapter,
    Refused,
)
from shardmill.chat.sandbox import CLOSE, OPEN, compile_template
from shardmill.errors import ShardmillError, first_line
from shardmill.sources.conversations import Conversation
from shardmill.sources.messages import TOOL_ROLES, Message
from shardmill.tokenizer.spec import TURN_MARKER, usual_roles

TOKEN_LIKE = re.compile(r"<\|[\w ]+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_turn>")
INNER_MARKER = re.compile(r"think|thought|reason|tool.?call|channel", re.IGNORECASE)
PLAIN: list[Message] = [USER, ASSISTANT, USER, ASSISTANT]
WITH_TOOL: list[Message] = [USER, CALLING, RESULT, ASSISTANT]


def _shared_start(one: str, other: str) -> str:
    """It does not end inside a token like <think>."""
    return re.sub(r"<[^<>]*$", "", os.path.commonprefix([one, other]))  # noqa: RUF071


def _any_of(tokens: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def unknown_mask(why: str) -> ShardmillError:
    return ShardmillError(
        f"The loss mask cannot be known with this chat template: {why}. Put {{% generation %}} and "
        f"{{% endgeneration %}} around the assistant's text and its end marker, and give that file as "
        "tokenizer.chat_template."
    )


class ChatTemplate:
    def __init__(self, source: str, date: datetime.date, tokens: Mapping[str, str], added: Collection[str]) -> None:
        """`tokens` are the variables such as `bos_token`, and `added` are the tokenizer's added tokens."""
        try:
            self._compiled = compile_template(source, date)
        except (jinja2.TemplateError, SyntaxError, RecursionError) as error:
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ShardmillError(f"The chat template{line}: {first_line(error)}. Correct it.") from None
        self._shared = {**self._compiled.template.globals, **tokens, "documents": None, "add_generation_prompt": False}
        self._roles, self._added = set(tokens.values()), added
        self._headers: dict[str, list[str]] = {}
        self._checked_roles: set[str] = set()
        self._stop_for = cache(self._find_stop)
        self._adapter = Adapter(lambda messages, tools: self._marked(messages, tools, None))

    def _marked(self, messages: list[Message], tools: Any, variables: Mapping[str, Any] | None) -> str:
        names = {**self._shared, "tools": tools, **(variables or {}), "messages": messages}
        try:
            return self._compiled.render(names)
        except Exception as error:  # a template can raise anything
            raise Refused(f"the chat template refuses it: {first_line(error)}") from None

    def _trials(self) -> list[str]:
        """The renderings of a plain conversation and of one with a tool, as far as the template takes them."""
        texts = []
        for messages, tools in ((PLAIN, None), (WITH_TOOL, TOOLS), (WITH_TOOL[:2], TOOLS)):
            with suppress(Refused):
                texts.append(self._marked(self._adapter.adapt(messages), tools, None))
        return texts

    @cached_property
    def boundaries(self) -> tuple[str, ...]:
        """The tokens that open or end a turn or a text. The others, such as <think>, are markers inside a turn."""
        between = "".join(text.partition(ASKED)[2] for text in self._trials())
        found = {token for token in self._added if token in between or TURN_MARKER.search(token)}
        found = {token for token in found if not INNER_MARKER.search(token)}
        return tuple(found.union(self._roles, usual_roles(self._added).values()).intersection(self._added))

    @cached_property
    def _next_boundary(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{_any_of(self.boundaries)})")

    def _plain(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        return self._marked(messages, None, variables).replace(OPEN, "").replace(CLOSE, "")

    @staticmethod
    def _turns(marked: str) -> list[str]:
        """By turns what lies between the assistant's turns, and one of them."""
        first, *others = marked.split(OPEN)
        parts = [first.replace(CLOSE, "")]
        for other in others:
            turn, _, rest = other.partition(CLOSE)
            if turn and not turn.isspace():
                parts += turn, rest.replace(CLOSE, "")
            else:  # of a loop that only looks at the messages
                parts[-1] += turn + rest.replace(CLOSE, "")
        return parts

    def _find_headers(self, variables: Mapping[str, Any]) -> list[str]:
        """What a turn may begin with that the model is given, and does not write. The longest comes first."""
        closed, prompted = (self._plain([USER], {**variables, "add_generation_prompt": on}) for on in (False, True))
        shared = _shared_start(closed, prompted)
        prompt, turns = prompted[len(shared) :], list[str]()
        for messages in (PLAIN, [USER, THINKING], WITH_TOOL):
            with suppress(Refused):
                turns += self._turns(self._marked(self._adapter.adapt(messages), None, variables))[1::2]
        if not prompt:
            return [header for turn in turns[:1] if (header := turn.partition(ANSWERED)[0].rstrip(" "))]
        found = {_shared_start(prompt, turn) for turn in turns} | {prompt}
        found |= {_shared_start(prompt.lstrip(), turn) for turn in turns}
        headers = sorted((one for one in found if len(one.strip()) > 2), key=len, reverse=True)
        after_tool = turns[-1].partition(ANSWERED)[0] if turns and not turns[-1].startswith(tuple(headers)) else ""
        return ([after_tool] if after_tool in self._added else []) + headers

    def _move_headers(self, parts: list[str], variables: Mapping[str, Any] | None) -> None:
        if (headers := self._headers.get(key := repr(variables))) is None:
            headers = self._headers[key] = self._find_headers(variables or {})
        for at in range(1, len(parts), 2):
            turn = parts[at]
            for header in headers:
                if turn.startswith(header):
                    parts[at - 1], parts[at] = parts[at - 1] + header, turn[len(header) :]
                    break
            else:  # a conversation's first round may write more before it
                if at == 1 and headers and not parts[0].endswith(headers[-1]) and headers[-1] in turn:
                    before, header, parts[1] = turn.partition(headers[-1])
                    parts[0] += before + header

    def _found_parts(self, messages: list[Message], tools: Any, variables: Mapping[str, Any] | None) -> list[str]:
        parts = self._turns(self._marked(messages, tools, variables))
        if not self._compiled.has_tags:
            self._move_headers(parts, variables)
        return parts

    def _find_stop(self, after_call: bool) -> str:
        """For a template whose turns end only where the next begins: the token that begins that."""
        with suppress(Refused):
            parts = self._found_parts(self._adapter.adapt(WITH_TOOL if after_call else PLAIN), None, None)
            if len(parts) > 2 and (found := self._next_boundary.match(parts[2])):
                return found[0]
        return ""

    def _end_turns(self, parts: list[str], last: Message) -> None:
        """Each that is trained on takes a stop token, or the model would never learn to stop."""
        for at in range(1, len(parts), 2):
            if not parts[at] or parts[at].rstrip().endswith(self.boundaries):
                continue
            if found := self._next_boundary.match(parts[at + 1]):
                parts[at], parts[at + 1] = parts[at] + found[0], parts[at + 1][found.end() :]
            elif not "".join(parts[at + 1 :]).strip() and (stop := self._stop_for("tool_calls" in last)):
                parts[at], parts[at + 1] = parts[at] + parts[at + 1] + stop.lstrip(parts[at + 1]), ""
            else:
                raise Refused(
                    "the chat template ends an assistant's turn with no special token, so a model would not learn to "
                    "stop (write {{ eos_token }} there, or put its end marker in tokenizer.add_special_tokens)"
                )

    def parts(self, conversation: Conversation) -> list[str]:
        """Its text: by turns a stretch that is not trained on, and one that is."""
        parts = self._found_parts(conversation.messages, conversation.tools, conversation.variables)
        if (conversation.untrained or conversation.has_extras) and not all(trained := conversation.trained_turns):
            if len(trained) != len(parts) // 2:
                raise unknown_mask(
                    "it does not write each of the assistant's messages as one turn, and only some are trained on"
                )
            for turn in (turn for turn, is_trained in enumerate(trained) if not is_trained):
                parts[2 * turn], parts[2 * turn + 1] = parts[2 * turn] + parts[2 * turn + 1], ""
        self._end_turns(parts, conversation.messages[-1])
        return parts

    def _check(self, messages: list[Message], what: str) -> str:
        parts = self._found_parts(messages, None, None)
        trained, others = "".join(parts[1::2]), "".join(parts[::2])
        if ANSWERED in others or ANSWERED not in trained:
            raise unknown_mask("the assistant's text cannot be told from the rest")
        if ASKED in trained or RETURNED in trained:
            raise unknown_mask(f"it writes {what} inside the assistant's turn")
        return "".join(parts)

    def check(self) -> None:
        try:
            text = self._check(PLAIN, "the user's text")
            if lacking := [token for token in dict.fromkeys(TOKEN_LIKE.findall(text)) if token not in self._added]:
                raise ShardmillError(
                    f"The chat template writes {lacking[0]}, which is no token of the tokenizer, and would become "
                    f"plain text. Set tokenizer.add_special_tokens to {lacking}."
                )
            self.parts(Conversation(PLAIN))
        except Refused as error:
            raise ShardmillError(
                f"Even for a plain conversation, {error}. Correct tokenizer.chat_template, or give another."
            ) from None

    def adapted(self, conversation: Conversation) -> Conversation:
        """In the form that the template takes."""
        messages = self._adapter.adapt(conversation.messages)
        for role in {one["role"] for one in messages}.intersection(TOOL_ROLES) - self._checked_roles:
            with suppress(Refused):
                self._check(self._adapter.adapt([USER, CALLING, RESULT | {"role": role}, ASSISTANT]), "a tool's result")
            self._checked_roles.add(role)
        return conversation._replace(messages=messages)
