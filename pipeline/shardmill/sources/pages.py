"""Has a library extract each page's main text. The result depends on the page alone."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardmill.errors import ShardmillError
from shardmill.texts import Texts, from_bytes, nulls, sizes, take

if TYPE_CHECKING:
    from shardmill.sources.units import Rows, Unit

MAX_PAGE_BYTES, MAX_DEPTH = 8 << 20, 512
# A parser opens each unclosed formatting tag again in every later block. This bounds them times all tags.
MAX_REOPENED = 1 << 22
FORMATTING = r"(b|big|code|em|font|i|nobr|s|small|strike|strong|tt|u)[\s/>]"
TOO_LARGE, TOO_DEEP, NO_TEXT = "page_too_large", "page_too_deep", "no_main_text"


def require(*modules: str) -> None:
    if missing := next((one for one in modules if not find_spec(one)), None):
        raise ShardmillError(f"Reading crawls and pages needs {missing}. Install shardmill's `web` extra.")


@functools.cache
def _version(library: str) -> str:
    require("resiliparse", library)
    return metadata.version(library)


def _by_resiliparse(page: str, tree: Any) -> str | None:
    from resiliparse.extract.html2text import extract_plain_text

    return extract_plain_text(tree, main_content=True)


def _by_trafilatura(page: str, tree: Any) -> str | None:
    """With FineWeb's settings, but for `deduplicate`, which remembers other pages."""
    import trafilatura

    return trafilatura.extract(page, favor_precision=True, include_comments=False, deduplicate=False)


LIBRARIES = {"resiliparse": _by_resiliparse, "trafilatura": _by_trafilatura}


def _reopened(pages: Texts) -> NDArray[np.int64]:
    import pyarrow.compute as pc

    opened, closed = (pc.count_substring_regex(pages, f"(?i){start}{FORMATTING}") for start in ("<", "</"))
    return (opened.to_numpy() - closed.to_numpy()) * pc.count_substring(pages, "<").to_numpy()


@dataclass(frozen=True)
class Extractor:
    library: str = "resiliparse"
    is_asked_for: bool = False  # else it applies only to a crawl
    # Tell from their columns which rows the first steps will remove, so that those need not be extracted.
    blockers: tuple[Callable[[Any], NDArray[np.bool_]], ...] = ()
    only: NDArray[np.int64] | None = field(default=None, compare=False)  # the rows that are wanted, if not all

    @property
    def key(self) -> str:
        return f"{self.library} {_version(self.library)}"

    def _wanted(self, rows: "Rows", unit: "Unit") -> NDArray[np.int64]:
        wanted = ~nulls(rows.texts) & (sizes(rows.texts) > 0) & (rows.numbers >= unit.window_start)
        wanted &= rows.numbers < unit.window_start + (unit.window_rows or np.inf)
        wanted &= self.only is None or np.isin(rows.numbers, self.only)
        wanted[list(rows.not_html)] = False
        for blocker in self.blockers:
            wanted &= ~blocker(rows.columns)
        return np.flatnonzero(wanted)

    def _text(self, page: bytes, reopened: int) -> bytes | str:
        """Or else the reason why it has none."""
        from resiliparse.parse.html import HTMLTree

        if len(page) > MAX_PAGE_BYTES:
            return TOO_LARGE
        if reopened > MAX_REOPENED:
            return TOO_DEEP
        tree = HTMLTree.parse(html := page.decode())
        if tree.document is None or tree.document.query_selector(">".join("*" * (MAX_DEPTH + 1))):
            return TOO_DEEP
        return (LIBRARIES[self.library](html, tree) or "").strip().encode(errors="replace") or NO_TEXT

    def __call__(self, rows: "Rows", unit: "Unit") -> "Rows":
        if not len(places := self._wanted(rows, unit)):
            return rows
        texts, skipped = rows.texts.to_pylist(), dict(rows.skipped)
        for at, reopened in zip(places.tolist(), _reopened(take(rows.texts, places)).tolist(), strict=True):
            if isinstance(found := self._text(texts[at], reopened), str):
                texts[at], skipped[at] = None, found
            else:
                texts[at] = found
        return rows._replace(texts=from_bytes(texts, pa.large_binary()), skipped=skipped)
