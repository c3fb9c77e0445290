"""Turns the shards' tokens back into text as it was written, whatever `fim` and `join` did to it."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.commands.documents import Begun, Reader
from shardmill.curation.joining import each_template
from shardmill.mixture.slices import Numbers
from shardmill.texts import Texts
from shardmill.tokenizer.decoder import Decoder
from shardmill.tokenizer.spec import Spec

FIM_KEYS = ("prefix", "suffix", "middle")


def _file_pattern(source: Mapping[str, Any]) -> re.Pattern[bytes]:
    """Of `join.each`, with the file's text as a group. Some tokenizers add spaces, or change the case."""
    pattern, text = "", "text" if source["template"] else source["column"]
    for literal, name in each_template(source["join"]["each"], text, source["name"]).parts:
        pattern += "".join(" " if one == " " else f" *{re.escape(one)}" for one in literal)
        pattern += "(.*)" if name == text else r"[^\n]*?" if name else ""
    return re.compile(pattern.encode(), re.DOTALL | re.IGNORECASE)


class Decoding:
    """Separators, padding and the tokens of `fim` give no text. It can be sent to workers."""

    def __init__(self, reader: Reader, spec: Spec) -> None:
        manifest, self.reader = reader.manifest, reader
        marks, sources = manifest.tokenizer, manifest.config["sources"]
        fims = [one["fim"] for one in sources if one.get("fim")]
        self._fims = {tuple(spec.special_tokens[fim[key]] for key in FIM_KEYS) for fim in fims}
        silent = {marks.begin_token, marks.end_token, marks.pad_token}.union(*self._fims) & spec.special_ids
        self.decoder = Decoder(spec, silent)
        self._is_special = np.isin(np.arange(spec.size + 1), list(spec.special_ids))
        self._file_patterns = {one["name"]: _file_pattern(one) for one in sources if one.get("join")}

    def reading_order(self, ids: NDArray[Any], edges: Numbers) -> Numbers:
        """The tokens' places, with each middle before its suffix. `edges` are of documents and files, from 0 on."""
        order = np.arange(len(ids))
        if not self._fims:
            return order
        specials = np.flatnonzero(self._is_special.take(ids, mode="clip"))
        found, stops = ids[specials], np.union1d(specials, [*edges, len(ids)])
        for one, two, three in self._fims:
            for at in np.flatnonzero((found[:-2] == one) & (found[1:-1] == two) & (found[2:] == three)).tolist():
                first = np.searchsorted(stops, specials[at])
                _, suffix, middle, stop = stops[first : first + 4].tolist()
                if middle == specials[at + 2]:  # else an edge lies between them
                    order[suffix:stop] = np.r_[middle:stop, suffix:middle]
        return order

    def _edges(self, begun: Begun, first: int, bounds: Numbers) -> Numbers:
        rows = enumerate(bounds[:-1].tolist(), first) if self._file_patterns else ()
        return np.array([*bounds, *(start + file["start"] for row, start in rows for file in begun.files(row))])

    def texts(self, begun: Begun) -> Iterator[tuple[int, Texts]]:
        """Some documents at a time, with the row of the first."""
        for first, ids, bounds in self.reader.chunks(begun):
            ids = ids[self.reading_order(ids, self._edges(begun, first, bounds))] if self._fims else ids
            yield first, self.decoder(ids, bounds)

    def positions(self, begun: Begun, row: int, starts: Numbers) -> list[int]:
        """Of the tokens that hold some bytes of a document's text."""
        ids = self.reader.tokens(begun.spans(row))
        order = self.reading_order(ids, self._edges(begun, row, np.array([0, len(ids)])))
        tokens = order[np.searchsorted(self.decoder.ends(ids[order]), starts, "right")]
        return [begun.position(row, token) for token in tokens.tolist()]

    def text_of_row(self, ids: NDArray[Any], source: str | None = None) -> bytes:
        """Takes a document, or one file of a joined source."""
        text = self.decoder(ids[self.reading_order(ids, np.zeros(1, np.int64))])[0].as_buffer().to_pybytes()
        pattern = self._file_patterns.get(source)
        return found[1] if pattern and (found := pattern.fullmatch(text)) else text
