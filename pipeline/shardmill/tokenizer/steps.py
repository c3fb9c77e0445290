"""Text steps for Python source, which run before tokenizing and are saved with the tokenizer."""

import re
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Self

from shardmill.errors import ShardmillError

INDENT, NEWLINE, TAB, FILESEP = "<INDENT>", "<NEWLINE>", "<TAB>", "<FILESEP>"
FORMATTERS = ("black", "autopep8", "pycodestyle")
MAX_FORMATTED_CHARACTERS = 1 << 20  # black takes about a minute for this many
UNFORMATTED = "not_formatted"

# A marker that the source itself spells gets one more ESCAPE after its "<", so that it stays text.
ESCAPE = "\ue000"
SPELT_MARKER = re.compile(f"<({ESCAPE}*(?:INDENT|NEWLINE)>)")
ESCAPED_MARKER = re.compile(f"<{ESCAPE}({ESCAPE}*(?:INDENT|NEWLINE)>)")

SEPARATOR_LINE = re.compile(r"^[ \t]*#[ \t]*<FILESEP>[ \t]*$\n?", re.MULTILINE)
STRING_OR_COMMENT = re.compile(
    r"""(?:\b[rRbBuUfFtT]{1,2})?(?P<quotes>\"\"\"|''')(?:\\.|[^\\])*?(?:(?P=quotes)|\\?\Z)"""
    r"""|(?P<kept>"(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?)"""
    r"""|\#[^\n]*""",
    re.DOTALL,
)
WORD = re.compile(r"\n|\t| {4}|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[!-~]")
LAYOUT_WORDS = {"\n": NEWLINE, "\t": TAB, "    ": TAB}

_formatting = threading.Lock()  # autopep8 keeps state in its module


def _format(text: str, notes: Counter[str]) -> str:
    import autopep8
    import black

    text = text.replace("\t", "    ")
    if len(text) <= MAX_FORMATTED_CHARACTERS:
        try:
            with _formatting, warnings.catch_warnings(action="ignore"):
                return autopep8.fix_code(black.format_str(text, mode=black.Mode()), options={"ignore": ["E402"]})
        except Exception:  # source that does not parse raises errors of many kinds
            pass
    notes[UNFORMATTED] += 1
    return text


def _mark_layout(text: str) -> str:
    return SPELT_MARKER.sub(rf"<{ESCAPE}\1", text).replace("    ", INDENT).replace("\n", NEWLINE)


def _words(source: str, layout: bool) -> list[str]:
    code = STRING_OR_COMMENT.sub(lambda found: found["kept"] or "", source).encode("ascii", "ignore").decode()
    words = WORD.findall("\n".join(line.rstrip() for line in code.split("\n")))
    return [LAYOUT_WORDS.get(word) or word.lower() for word in words if layout or word not in LAYOUT_WORDS]


def _split_words(text: str, layout: bool) -> str:
    files = SEPARATOR_LINE.split(text.replace("\r\n", "\n"))
    return " ".join([word for source in files for word in (FILESEP, *_words(source, layout))][1:])


@dataclass(frozen=True)
class Steps:
    names: tuple[str, ...] = ()
    layout_tokens: bool = True

    def __bool__(self) -> bool:
        return bool(self.names)

    def to_json(self) -> dict[str, Any] | None:
        return {"names": list(self.names), "layout_tokens": self.layout_tokens} if self else None

    @classmethod
    def from_json(cls, stored: dict[str, Any] | None) -> Self:
        return cls(tuple(stored["names"]), stored["layout_tokens"]) if stored else cls()

    def packages(self) -> tuple[str, ...]:
        """What the steps need installed."""
        needed = FORMATTERS if "python_format" in self.names else ()
        if not all(map(find_spec, needed)):
            raise ShardmillError("The step python_format needs black and autopep8. Install shardmill's `code` extra.")
        return needed

    def markers(self) -> list[str]:
        """Tokens that the steps write into the text, and that no merge may touch."""
        return [INDENT, NEWLINE] if "python_layout" in self.names else []

    def apply(self, text: str, notes: Counter[str]) -> str:
        functions: dict[str, Callable[[str], str]] = {
            "python_format": lambda text: _format(text, notes),
            "python_layout": _mark_layout,
            "python_words": lambda text: _split_words(text, self.layout_tokens),
        }
        for name in self.names:
            text = functions[name](text)
        return text

    def undo(self, text: str) -> str:
        if not self.markers():
            return text
        return ESCAPED_MARKER.sub(r"<\1", text.replace(INDENT, "    ").replace(NEWLINE, "\n"))
