"""The filters that are fixed rules: Gopher's two, FineWeb's and C4's. Their reasons have datatrove's names."""

import functools
import json
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pydantic_core
from numpy.typing import NDArray

from shardmill.curation.languages import LANGUAGE, checked_language, limits_of
from shardmill.curation.room import Room
from shardmill.errors import ShardmillError
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import ONLY_FOR_WORK, Documents
from shardmill.texts import Texts, from_buffers, padded, take, with_line_feeds
from shardmill.tokenizer.tables import lexicon

VERSION = f"1 {unicodedata.unidata_version}"
Counts = NDArray[np.int64]
Padded = tuple[NDArray[np.uint8], NDArray[np.int64]]
Settings = dict[str, Any]
Failures = Iterator[tuple[str, NDArray[np.bool_]]]  # each rule's reason, and which texts fail it
POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")


class Quality(NamedTuple):
    words: Counts
    real_words: Counts
    real_characters: Counts
    alphabetic_words: Counts
    stop_words: Counts
    hashes: Counts
    ellipses: Counts
    lines: Counts
    bullet_lines: Counts
    ellipsis_lines: Counts


class RepeatedLines(NamedTuple):
    characters: Counts
    paragraphs: Counts
    repeated_paragraphs: Counts
    paragraph_characters: Counts
    lines: Counts
    repeated_lines: Counts
    line_characters: Counts


class Lines(NamedTuple):
    """Of those that are not blank."""

    lines: Counts
    repeated_characters: Counts
    punctuated: Counts
    short: Counts
    newlines: Counts
    characters: Counts
    words: Counts


def _measured(kernel: Callable[..., None], texts: Padded, width: int, *arguments: Any) -> Counts:
    from shardmill.curation.kernels.characters import kinds

    text, bounds = texts
    kernel(text, bounds, kinds(), *arguments, out := np.zeros((len(bounds) - 1, width), np.int64))
    return out.T


def _above(part: Counts, whole: Any, most: float | None) -> NDArray[np.bool_]:
    """A share of nothing passes, as does anything under a limit of None."""
    return part / np.where(whole, whole, np.nan) > (np.nan if most is None else most)


def _below(part: Counts, whole: Any, least: float | None) -> NDArray[np.bool_]:
    return _above(-part, whole, None if least is None else -least)


def gopher_quality(texts: Texts, settings: Settings) -> Failures:
    from shardmill.curation.kernels.measures import measure_quality

    stops, enough = lexicon({word.encode(): 0 for word in settings["stop_words"]}), settings["min_stop_words"] or 0
    arguments = (stops, enough, np.full(len(stops.ids), -1), Room.of(texts).words)
    has = Quality(*_measured(measure_quality, padded(texts), len(Quality._fields), *arguments))
    yield "gopher_short_doc", _below(has.real_words, 1, settings["min_words"])
    yield "gopher_long_doc", _above(has.real_words, 1, settings["max_words"])
    yield "gopher_below_avg_threshold", _below(has.real_characters, has.real_words, settings["min_mean_word_length"])
    yield "gopher_above_avg_threshold", _above(has.real_characters, has.real_words, settings["max_mean_word_length"])
    yield "gopher_too_many_hashes", _above(has.hashes, has.words, settings["max_symbols_per_word"])
    yield "gopher_too_many_ellipsis", _above(has.ellipses, has.words, settings["max_symbols_per_word"])
    yield "gopher_too_many_bullets", _above(has.bullet_lines, has.lines, settings["max_bullet_lines"])
    yield "gopher_too_many_end_ellipsis", _above(has.ellipsis_lines, has.lines, settings["max_ellipsis_lines"])
    yield "gopher_below_alpha_threshold", _below(has.alphabetic_words, has.words, settings["min_alphabetic_words"])
    yield "gopher_enough_stop_words", has.stop_words < enough


def gopher_repetition(texts: Texts, settings: Settings) -> Failures:
    from shardmill.curation.kernels.measures import measure_grams, measure_repeated_lines

    room, text = Room.of(texts), padded(texts)
    has = RepeatedLines(*_measured(measure_repeated_lines, text, len(RepeatedLines._fields), room.seen))
    by_lines = {
        "dup_para_frac": _above(has.repeated_paragraphs, has.paragraphs, settings["max_repeated_paragraphs"]),
        "dup_para_char_frac": _above(
            has.paragraph_characters, has.characters, settings["max_repeated_paragraph_characters"]
        ),
        "dup_line_frac": _above(has.repeated_lines, has.lines, settings["max_repeated_lines"]),
        "dup_line_char_frac": _above(has.line_characters, has.characters, settings["max_repeated_line_characters"]),
    }
    yield from by_lines.items()
    tops, repeats = (settings[key] or {} for key in ("max_top_ngrams", "max_repeated_ngrams"))
    limits = {f"top_{n}_gram": most for n, most in tops.items()}
    limits |= {f"duplicated_{n}_n_grams": most for n, most in repeats.items()}
    lengths = np.where(np.any(list(by_lines.values()), axis=0), 0, has.characters)  # n-grams cost the most
    ns = (np.array(list(one), np.int64) * settings.get("characters_per_word", 1) for one in (tops, repeats))
    found = _measured(measure_grams, text, len(limits), lengths, *ns, np.array([*limits.values()], float), *room)
    for (reason, most), characters in zip(limits.items(), found, strict=True):
        yield reason, _above(characters, has.characters, most)


def fineweb(texts: Texts, settings: Settings) -> Failures:
    from shardmill.curation.kernels.measures import measure_lines

    room = Room.of(texts)
    arguments = (settings["short_line_length"], room.words, room.seen)
    has = Lines(*_measured(measure_lines, padded(texts), len(Lines._fields), *arguments))
    yield "empty", has.lines == 0
    yield "line_punct_ratio", _below(has.punctuated, has.lines, settings["min_punctuated_lines"])
    yield "short_line_ratio", _above(has.short, has.lines, settings["max_short_lines"])
    most = settings["max_repeated_line_characters"]
    yield "char_dup_ratio", _above(has.repeated_characters, has.characters - has.newlines, most)
    yield "list_ratio", _above(has.newlines, has.words, settings["max_newlines_per_word"])


@functools.cache
def _endings(any_end: bool, is_english: bool) -> NDArray[np.bool_]:
    from shardmill.curation.kernels.characters import TERMINAL, kinds

    endings = (kinds() & TERMINAL > 0) & (not is_english) | any_end
    endings[list(map(ord, ".?!\"'" if is_english else "\"'»«”“’」』"))] = True
    return endings


def c4(texts: Texts, settings: Settings) -> tuple[Texts, Failures]:
    """Also gives the texts without the lines that are dropped."""
    from shardmill.curation.kernels import c4 as kernels
    from shardmill.curation.kernels.characters import kinds

    phrases = {b"lorem ipsum": kernels.LOREM_IPSUM} if settings["lorem_ipsum"] else {}
    phrases |= {b"javascript": kernels.JAVASCRIPT} if settings["javascript"] else {}
    phrases |= {b"{": kernels.CURLY_BRACKET} if settings["curly_bracket"] else {}
    phrases |= {phrase.encode(): kernels.POLICY for phrase in POLICIES if settings["policy"]}
    openings, any_end = np.zeros((256, 256), bool), not settings["require_end_punctuation"]
    for phrase in phrases:
        openings[tuple(phrase[:2])] = True
    rules = kernels.LineRules(
        max_word_length=settings["max_word_length"] or 1 << 62,
        min_words=settings["min_line_words"] or 0,
        min_sentences=settings["min_sentences"] or 0,
        removes_citations=settings["remove_citations"],
        citations=lexicon({b"[edit]": 0, b"[citation needed]": 0}),
        endings=_endings(any_end, settings.get("is_english", True)),
        allows_dots=any_end,
        phrases=lexicon(phrases),
        openings=openings.reshape(-1),
    )
    (text, bounds), room = padded(texts), Room.of(texts)
    out, ends, verdicts = np.empty_like(text), np.zeros_like(bounds), np.empty(len(texts), np.int64)
    kernels.clean_lines(text, bounds, kinds(), rules, room.words, room.joined.text, out, ends[1:], verdicts)
    codes = {
        "lorem_ipsum": kernels.LOREM_IPSUM,
        "curly_bracket": kernels.CURLY_BRACKET,
        "too_few_sentences": kernels.TOO_FEW_SENTENCES,
    }
    return from_buffers(out, ends), ((reason, verdicts == code) for reason, code in codes.items())


JUDGES = {"gopher_quality": gopher_quality, "gopher_repetition": gopher_repetition, "fineweb": fineweb}
RULE_FILTERS = (*JUDGES, "c4")


@dataclass(frozen=True, slots=True)
class Rules:
    name: str
    settings: str  # as JSON: English's, with those that are given
    by_language: tuple[tuple[str, str], ...] = ()  # a label and its settings. Of several, a `language` filter chooses
    columns: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def of(cls, name: str, given: Any, labels: Sequence[str] = ("en",), what: str = "", is_told: bool = False) -> Self:
        """`given` is the config's section, and `labels` are the languages that the source keeps."""
        usual = {key: value for key, value in given if key != "language"}
        own = {key: value for key, value in usual.items() if key in given.model_fields_set}
        if given.language:
            labels = [checked_language(given.language, what)]
        elif len(labels) > 1 and not is_told:
            raise ShardmillError(
                f"{what} comes before the filter `language`, whose answer it needs. Put it after that."
            )
        settings = [usual | limits_of(label, name, usual) | own for label in labels]
        if "stop_words" in own:  # also for a language that has none of ours
            settings = [one | {"min_stop_words": usual["min_stop_words"]} for one in settings]
        by_language = () if settings == [usual] else tuple(zip(labels, map(json.dumps, settings), strict=True))
        return cls(name, pydantic_core.to_json(usual).decode(), by_language)

    @property
    def key(self) -> str:
        return f"{self.name} {VERSION} {self.settings}{ONLY_FOR_WORK}2 {self.by_language}"

    @property
    def rewrites(self) -> bool:
        return self.name == "c4"

    def _judge(self, texts: Texts, settings: str) -> tuple[Texts, NDArray[np.object_]]:
        """What is left of each text, and why it goes, or None."""
        given = json.loads(settings)
        texts, failures = (
            c4(texts, given) if self.rewrites else (texts, JUDGES[self.name](with_line_feeds(texts), given))
        )
        rules, failed = zip(*failures, strict=True)
        reasons = np.array([*(f"{self.name}:{rule}" for rule in rules), None])
        return texts, reasons[np.argmax([*failed, np.ones(len(texts), bool)], axis=0)]

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        if len(self.by_language) < 2:
            texts, reasons = self._judge(batch.texts, self.by_language[0][1] if self.by_language else self.settings)
        else:
            groups = [(np.flatnonzero(batch.columns[LANGUAGE] == label), own) for label, own in self.by_language]
            judged = [self._judge(take(batch.texts, places), own) for places, own in groups if len(places)]
            order = np.argsort(np.concatenate([places for places, _ in groups]))
            texts = take(pa.concat_arrays([one for one, _ in judged]), order) if self.rewrites else batch.texts
            reasons = np.concatenate([one for _, one in judged])[order]
        batch = ledger.remove(batch, gone := reasons.astype(bool), reasons[gone].tolist())
        return ledger.rewrite(batch, take(texts, np.flatnonzero(~gone)), self.name) if self.rewrites else batch
