"""How much of the same good text the rule filters keep in English and in its translations."""

import html
import re
from pathlib import Path

import pyarrow as pa

from bench.common import Bench, table
from bench.curation import kept_by
from shardmill.config import filters
from shardmill.curation.rules import Rules

# Debian's packages, each with the folder of its languages, the English one there, and its pages.
MANUALS = {
    "gnome-user-docs": ("usr/share/help", "C", "*/*.page"),
    "debian-handbook": ("usr/share/doc/debian-handbook/html", "en-US", "*.html"),
}
RULES = {"gopher_repetition": filters.GopherRepetition, "gopher_quality": filters.GopherQuality}
RULES |= {"fineweb": filters.FineWeb, "c4": filters.C4}
LEAST_WORDS, LEAST_PAGES, MOST_UNTRANSLATED = 80, 15, 0.2


def _paragraphs(file: Path) -> list[str]:
    page = re.sub(r"(?s)<(info|pre|script)\b.*?</\1>", "", file.read_text(errors="replace"))
    found = re.findall(r'(?s)<p\b[^>]*>(.*?)</p>|<div class="para">(.*?)</div>', page)
    return [text for one in found if (text := " ".join(html.unescape(re.sub("<[^>]+>", "", "".join(one))).split()))]


def _translations(bench: Bench) -> dict[str, list[tuple[str, str]]]:
    """By language: pairs of a page and its English original."""
    pairs: dict[str, list[tuple[str, str]]] = {}
    for package, (root, english, pattern) in MANUALS.items():
        languages = bench.unpacked(package) / root
        for file in sorted((languages / english).glob(pattern)):
            original, name = _paragraphs(file), file.relative_to(languages / english)
            for folder in languages.iterdir() if len(" ".join(original).split()) >= LEAST_WORDS else ():
                own = _paragraphs(folder / name) if (folder / name).exists() else original
                if own and sum(map(len, set(own) & set(original))) < MOST_UNTRANSLATED * sum(map(len, original)):
                    pairs.setdefault(re.split("[-_@]", folder.name)[0], []).append(
                        ("\n".join(own), "\n".join(original))
                    )
    return {language: own for language, own in sorted(pairs.items()) if len(own) >= LEAST_PAGES}


def _kept(name: str, language: str, texts: list[str]) -> float:
    return kept_by([Rules.of(name, RULES[name](language=language))], pa.array(texts, pa.large_string())).mean()


def measure(bench: Bench) -> str:
    translations, rows = _translations(bench), []
    for name in RULES:
        gaps = sorted(
            (
                100 * (_kept(name, language, [own for own, _ in pairs]) - _kept(name, "en", [one for _, one in pairs])),
                language,
            )
            for language, pairs in translations.items()
        )
        rows.append((f"`{name}`", *(f"{gaps[at][0]:+.0f} ({gaps[at][1]})" for at in (0, len(gaps) // 2, -1))))
    header = [f"Points more kept than in English, in {len(translations)} languages", "least", "median", "most"]
    return table(header, rows)
