"""Encodes conversations, and text that was rendered beforehand."""

import datetime
import operator
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from shardmill.chat.adapting import Refused
from shardmill.chat.completeness import lost_thoughts
from shardmill.chat.rendered import Parser
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.sources.conversations import Conversation, map_texts
from shardmill.sources.documents import BAD_ROW
from shardmill.sources.messages import REASONING
from shardmill.sources.view import Documents, View
from shardmill.texts import Texts, starts_of
from shardmill.tokenizer.controls import ESCAPE, UNTRAINED, ControlEncoder, Marked
from shardmill.tokenizer.encoder import Encoded, Separators
from shardmill.tokenizer.failures import TextRefused
from shardmill.tokenizer.harm import CONTROL_SPELLINGS, LOST_THOUGHTS, UNKNOWN, Notes
from shardmill.tokenizer.spec import TURN_MARKER

if TYPE_CHECKING:
    from shardmill.chat.template import ChatTemplate

NOTHING_TO_TRAIN, TOO_LONG, CUT = "nothing_to_train", "too_long", "conversations_cut"
TOO_LONG_TOKENS = "too_long_tokens"
NO_TEMPLATE = "The tokenizer has no chat template. Set tokenizer.chat_template to chatml, or to a Jinja file."
SKIP_HINT = "Correct the row, or set `on_bad_rows: skip` to count such rows and go on."
USUAL_ROLES = frozenset(("user", "assistant"))

_role = operator.itemgetter("role")


def framed(marked: Marked, separators: Separators) -> Marked:
    """With each separator where a text does not have it already."""
    ids, lengths = marked
    for token, is_end in ((separators.begin, False), (separators.end, True)):
        if token is not None and len(ids):
            bounds = starts_of(lengths)
            places = bounds[1:] if is_end else bounds[:-1]
            lacks = (lengths > 0) & (ids[np.clip(places - is_end, 0, len(ids) - 1)] % UNTRAINED != token)
            ids = np.insert(ids, places[lacks], token + UNTRAINED)
            lengths = lengths + lacks
    return Marked(ids, lengths)


@dataclass(frozen=True)
class ChatEncoder:
    controls: ControlEncoder
    separators: Separators  # around plain text
    frame: Separators  # around a rendered conversation
    date: datetime.date
    longest: int | None  # tokens
    cuts_long: bool
    trains_prompts: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def _tokens(self) -> dict[str, str]:
        config = self.controls.spec.config
        return {name: token for name, token in config.items() if name.endswith("_token") and isinstance(token, str)}

    @cached_property
    def key(self) -> str:
        settings = (self.frame, str(self.date), self.longest, self.cuts_long, self.trains_prompts)
        return fingerprint("chat", 3, self.controls.spec.chat_templates, self._tokens, settings)

    @cached_property
    def templates(self) -> dict[str, "ChatTemplate"]:
        from shardmill.chat.template import ChatTemplate

        spec = self.controls.spec
        sources = {name: one for name, one in spec.chat_templates.items() if name in ("default", "tool_use")}
        added = {one.content for one in spec.tokenizers.get_added_tokens_decoder().values() if one.content.strip()}
        return {name: ChatTemplate(one, self.date, self._tokens, added) for name, one in sources.items()}

    def _pair(self, conversation: Conversation) -> list[str]:
        """As plain text: the prompt, the completion, and a token that ends it."""
        spec, (*prompts, completion) = self.controls.spec, (one["content"] for one in conversation.messages)
        begin, end = (None if token is None else spec.token_text(token) for token in self.separators)
        if (end := end or spec.roles.get("eos")) not in spec.special_tokens:
            raise ShardmillError("A completion needs a special token that ends it. Set output.end_token.")
        parts, trained = [begin if begin in spec.special_tokens else ""], iter(conversation.trained_turns)
        for at, (message, text) in enumerate(zip(conversation.messages, prompts, strict=False)):
            parts[-1] += "\n\n" * bool(at)
            if message["role"] == "assistant" and next(trained):  # of its history
                parts += text, ""
            else:
                parts[-1] += text
        return [*parts, completion and completion + end]

    def _template_for(self, conversation: Conversation) -> "ChatTemplate | None":
        """None for a prompt and a completion that are joined as they are."""
        if conversation.as_chat is False or (conversation.as_chat is None and not self.templates):
            return None
        has_own = conversation.tools and "tool_use" in self.templates
        if not (template := self.templates.get("tool_use" if has_own else "default")):
            raise ShardmillError(NO_TEMPLATE)
        return template

    def _parts(self, conversation: Conversation, is_suspect: bool, notes: Notes, at: int) -> list[str]:
        """It is suspect if its text spells a special token."""
        template, spelt = self._template_for(conversation), 0
        has_more = conversation.has_more_than_text
        if template and (has_more or not USUAL_ROLES.issuperset(map(_role, conversation.messages))):
            conversation = template.adapted(conversation)
        if is_suspect or has_more:  # only now, since arguments that were JSON text may hide a spelling
            conversation, spelt = self._escaped(conversation, template.boundaries if template else ())
        parts = template.parts(conversation) if template else self._pair(conversation)
        if spelt:  # JSON and repr write the escape out
            parts = [part.replace(ascii(ESCAPE)[1:-1], ESCAPE) for part in parts]
            notes[CONTROL_SPELLINGS][at] = spelt
        if template and (lost := lost_thoughts(conversation, parts)):
            notes[LOST_THOUGHTS][at] = lost
        return parts

    def _find_markers(self, boundaries: tuple[str, ...]) -> set[str]:
        """The special tokens that an assistant may write."""
        spec = self.controls.spec
        others = {*boundaries, *self._tokens.values(), *map(spec.token_text, self.separators.ids)}
        return {
            token
            for token in spec.special_tokens
            if token not in others and (boundaries or not TURN_MARKER.search(token))
        }

    @cached_property
    def _markers(self) -> Callable[[tuple[str, ...]], set[str]]:
        return cache(self._find_markers)

    def _escaped(self, conversation: Conversation, boundaries: tuple[str, ...]) -> tuple[Conversation, int]:
        """With the number of spellings of special tokens that stay text."""
        count, markers = 0, self._markers(boundaries)

        def escape(text: str, parsed: Container[str] = ()) -> str:
            nonlocal count
            count += (text := self.controls.escaped(text, parsed)).count(ESCAPE)
            return text

        def field(role: str, key: str, value: Any) -> Any:
            is_said = role == "assistant" and key in ("content", *REASONING) and isinstance(value, str)
            return escape(value, markers) if is_said else map_texts(value, escape)

        messages = [
            {escape(key): field(one["role"], key, value) for key, value in one.items()} for one in conversation.messages
        ]
        return conversation._replace(messages=[]).with_texts(escape)._replace(messages=messages), count

    def render(
        self, conversations: Sequence[Conversation], texts: Texts, notes: Notes, skips_bad: bool
    ) -> list[list[str]]:
        notes |= {kind: np.zeros(len(conversations), np.int64) for kind in (CONTROL_SPELLINGS, LOST_THOUGHTS, BAD_ROW)}
        rendered, suspects = [], self.controls.holding_spellings(texts).tolist()
        for at, conversation in enumerate(conversations):
            try:
                parts = self._parts(conversation, suspects[at], notes, at)
            except Refused as problem:
                if not skips_bad:
                    raise TextRefused(f"{problem}. {SKIP_HINT}", at) from None
                notes[BAD_ROW][at], parts = 1, [""]
            except ShardmillError as error:
                raise TextRefused(str(error), at) from None
            rendered.append(parts)
        return rendered

    def _note_harm(self, texts: Texts, marked: Marked, notes: Notes) -> None:
        harm = self.controls.encoder.harm
        notes |= harm.dropped(texts)
        if harm.unknown is not None:
            places = np.flatnonzero(marked.ids % UNTRAINED == harm.unknown)
            notes[UNKNOWN] = np.diff(np.searchsorted(places, starts_of(marked.lengths)))

    def finish(self, marked: Marked, notes: Notes) -> Encoded:
        """One that is left out gets no tokens, and a note of why."""
        ids, lengths = framed(marked, self.frame)
        starts, limit = starts_of(lengths)[:-1], self.longest or 1 << 62
        is_long = lengths > limit
        kept = np.where(is_long, limit * self.cuts_long, lengths)
        teaches, some = np.zeros(len(kept), bool), np.flatnonzero(kept > 1)  # nothing predicts a text's first token
        edges = np.stack([starts + 1, starts + kept], axis=1)[some].reshape(-1)
        teaches[some] = np.minimum.reduceat(ids, edges[edges < len(ids)])[::2] < UNTRAINED
        notes[TOO_LONG] = is_long & (not self.cuts_long)
        notes[TOO_LONG_TOKENS] = lengths * notes[TOO_LONG]
        notes[NOTHING_TO_TRAIN] = ~teaches & ~notes[TOO_LONG] & (notes[BAD_ROW] == 0)
        notes[CUT], kept = is_long & teaches, kept * teaches
        if (kept != lengths).any():
            ids = ids[
                np.repeat(np.tile([True, False], len(kept)), np.stack([kept, lengths - kept], axis=1).reshape(-1))
            ]
        return Encoded(ids % UNTRAINED if self.trains_prompts else ids, np.cumsum(kept))

    def encode(
        self, conversations: Sequence[Conversation], texts: Texts, notes: Notes, skips_bad: bool, check: bool
    ) -> Encoded:
        """The ids have UNTRAINED added where they are not trained on."""
        rendered = self.render(conversations, texts, notes, skips_bad)
        marked = self.controls.encode(rendered, np.flatnonzero(notes[CONTROL_SPELLINGS]).tolist(), check)
        self._note_harm(texts, marked, notes)
        return self.finish(marked, notes)

    def parsed_texts(self, batch: Documents, view: View) -> list[str]:
        return Parser(self.controls, view, self.separators.ids).texts(batch)

    def encode_rendered(self, batch: Documents, view: View, notes: Notes, check: bool) -> Encoded:
        """For `parse_special_tokens`."""
        texts = self.parsed_texts(batch, view)
        escaped = [at for at, text in enumerate(texts) if ESCAPE in text]
        marked = self.controls.encode([[text] for text in texts], escaped, check)
        self._note_harm(batch.texts, marked, notes)
        ids, lengths = framed(marked, self.separators)
        return Encoded((ids % UNTRAINED).astype(self.controls.encoder.dtype), np.cumsum(lengths))
