"""What curation knows of each character, from Python's own Unicode tables."""

import functools
import unicodedata

import numpy as np
from numpy.typing import NDArray

from shardmill.cache import cached_array
from shardmill.tokenizer.kernels.jit import DIGEST

SPACE, LINE_BREAK, WORD, LETTER, DIGIT, COMBINING, SOLO, REAL, TERMINAL, PUNCTUATION, PARTS = (
    1 << n for n in range(11)
)
CODE_POINTS = 0x110000
# A character's folded form, or one of these:
BETWEEN, IGNORED = 0, 1
ALONE = 1 << 21  # added where it is a word of its own

# Thai, Lao, Myanmar, Khmer, kana and Han, which are written without spaces.
UNSPACED = "E00-EFF 1000-109F 1780-17FF 3005-3007 3040-30FF 31F0-31FF 3400-9FFF F900-FAFF FF66-FF9F 20000-3FFFF"
# Unicode 15's sentence terminals, and three signs of Khmer.
TERMINALS = """
21 2E 3F 589 61D-61F 6D4 700-702 7F9 837 839 83D-83E 964-965 104A-104B 1362 1367-1368 166E 1735-1736 17D4-17D6 17D9-17DA
1803 1809 1944-1945 1AA8-1AAB 1B5A-1B5B 1B5E-1B5F 1B7D-1B7E 1C3B-1C3C 1C7E-1C7F 203C-203D 2047-2049 2E2E 2E3C 2E53-2E54
3002 A4FF A60E-A60F A6F3 A6F7 A876-A877 A8CE-A8CF A92F A9C8-A9C9 AA5D-AA5F AAF0-AAF1 ABEB FE52 FE56-FE57 FF01 FF0E FF1F
FF61 10A56-10A57 10F55-10F59 10F86-10F89 11047-11048 110BE-110C1 11141-11143 111C5-111C6 111CD 111DE-111DF 11238-11239
1123B-1123C 112A9 1144B-1144C 115C2-115C3 115C9-115D7 11641-11642 1173C-1173E 11944 11946 11A42-11A43 11A9B-11A9C
11C41-11C42 11EF7-11EF8 11F43-11F44 16A6E-16A6F 16AF5 16B37-16B38 16B44 16E98 1BC9F 1DA88
"""
# With the terminals, these make no word real in Gopher's rules.
SYMBOLS = """
0-8 B-1F 21-2F 3A-40 5B-60 7B-9F AB B4 BB 2013-2014 2019 201C-201E 2026 2236 2501 25BA 3001 3008-300D 3010-3011 FF05
FF08-FF09 FF0C FF11 FF1A-FF1B FF5E
"""
PARTING = "'’-–—…/,:<>="  # the marks that no word goes on through
LINE_BREAKS = "\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029"
SKIPPED = "'’ʼ\xad\u200c\u200d\u2060\ufeff"  # apostrophes, and what cannot be seen


def _among(ranges: str) -> NDArray[np.bool_]:
    members = np.zeros(CODE_POINTS, bool)
    for first, _, last in (one.partition("-") for one in ranges.split()):
        members[int(first, 16) : int(last or first, 16) + 1] = True
    return members


def _kinds() -> NDArray[np.uint16]:
    characters = list(map(chr, range(CODE_POINTS)))
    categories = np.array(list(map(unicodedata.category, characters)))
    group, points = categories.astype("U1"), np.arange(CODE_POINTS)
    tests = {
        SPACE: np.array(list(map(str.isspace, characters))),
        LINE_BREAK: np.isin(points, list(map(ord, LINE_BREAKS))),
        WORD: np.isin(group, list("LNM")) | (points == ord("_")),
        LETTER: group == "L",
        DIGIT: categories == "Nd",
        COMBINING: group == "M",
        SOLO: _among(UNSPACED) & (group == "L"),
        REAL: ~_among(TERMINALS + SYMBOLS),
        TERMINAL: _among(TERMINALS),
        PUNCTUATION: group == "P",
        PARTS: np.isin(points, list(map(ord, PARTING))),
    }
    return np.sum([test * np.uint16(bit) for bit, test in tests.items()], axis=0, dtype=np.uint16)


def _folded(character: str, kind: int) -> int:
    if character in SKIPPED or "\u0300" <= character <= "\u036f" or "\ufe00" <= character <= "\ufe0f":
        return IGNORED
    plain = [one for one in unicodedata.normalize("NFKD", character.lower()) if not "\u0300" <= one <= "\u036f"]
    folded = plain[0] if len(plain) == 1 and plain[0].isalnum() else character.lower()[0]
    folded = folded.casefold() if len(folded.casefold()) == 1 else folded
    return ord(folded) + ALONE * bool(kind & SOLO)


def _folds() -> NDArray[np.uint32]:
    table, known = np.full(CODE_POINTS, BETWEEN, np.uint32), kinds()
    for point in {*np.flatnonzero(known & WORD).tolist(), *map(ord, SKIPPED)} - {ord("_")}:
        table[point] = _folded(chr(point), int(known[point]))
    return table


@functools.cache
def kinds() -> NDArray[np.uint16]:
    """By code point: the sum of the flags above."""
    return cached_array(f"characters/kinds-{unicodedata.unidata_version}-{DIGEST}", _kinds)


@functools.cache
def folds() -> NDArray[np.uint32]:
    """By code point: a letter or digit without its case, width and accents."""
    return cached_array(f"characters/folds-{unicodedata.unidata_version}-{DIGEST}", _folds)
