"""`parse_special_tokens`: decides which spellings in a plain text are special tokens."""

from collections.abc import Collection

import numpy as np

from shardmill.sources.template import Template
from shardmill.sources.values import as_text
from shardmill.sources.view import Documents, View
from shardmill.tokenizer.controls import ESCAPE, ControlEncoder
from shardmill.tokenizer.failures import TextRefused


class Parser:
    def __init__(self, controls: ControlEncoder, view: View, separators: Collection[int]) -> None:
        given, specials = view.reading.parse_special_tokens, controls.spec.special_tokens
        self._controls, self._listed = controls, given if isinstance(given, tuple) else None
        self._parsed = set(self._listed or specials)
        self._template = view.composer if isinstance(view.composer, Template) else None
        literals = [literal for literal, _ in self._template.parts] if self._template else []
        self._written = [token for one in literals for token in controls.spelling.findall(one)]
        self._templates_own = self._parsed.intersection(self._written)
        self._separators = set() if self._listed else {token for token, at in specials.items() if at in separators}

    def _advice(self) -> str:
        example = sorted(self._templates_own - self._separators or self._parsed - self._separators)[:3]
        return f"Give `parse_special_tokens` the list of tokens to parse, such as {example}; all others stay text."

    def _check_separators(self, text: str, at: int) -> None:
        for found in self._controls.spelling.finditer(text):
            if found[0] in self._separators and found.start() and text[found.end() :].strip():
                raise TextRefused(
                    f"{found[0]} stands inside the text, and would end the document. {self._advice()}", at
                )

    def _without_quotes(self, text: str, row: Documents, at: int) -> str:
        """A token that the source's template writes is text where a column spells it."""
        assert self._template is not None
        spelling, is_quoted = self._controls.spelling, list[tuple[str, bool]]()
        for literal, name in self._template.parts:
            value = name and as_text(row.columns[name])[0].as_py()
            is_quoted += [(token, False) for token in spelling.findall(literal)]
            is_quoted += [(token, token in self._templates_own) for token in spelling.findall(value or "")]
        if not (quoted := [token for token, is_so in is_quoted if is_so]):
            return text
        if not self._listed:
            raise TextRefused(f"a column spells {quoted[0]}, which `template` writes too. {self._advice()}", at)
        if spelling.findall(text) != [token for token, _ in is_quoted]:
            raise TextRefused(
                f"a filter has changed which {quoted[0]} are those of `template`. Remove one of the two.", at
            )
        flags = (is_so for _, is_so in is_quoted)
        return spelling.sub(lambda found: found[0][0] + ESCAPE * next(flags) + found[0][1:], text)

    def texts(self, batch: Documents) -> list[str]:
        """With ESCAPE inside each spelling that stays text."""
        texts, spelling = batch.texts.to_pylist(), self._controls.spelling
        for at, text in enumerate(texts):
            self._check_separators(text, at)
            if self._templates_own and spelling.findall(text) != self._written:
                text = self._without_quotes(text, batch.take(np.array([at])), at)
            texts[at] = self._controls.escaped(text, self._parsed) if self._listed else text
        return texts
