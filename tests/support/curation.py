"""Slow, obvious twins of curation's kernels, and text to plant copies in."""

import functools
import json
import random
import re
import sys
import unicodedata
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from support.jobs import index_of, real_documents

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff"
UNSPACED += "\uff66-\uff9f\U00020000-\U0003ffff"


@functools.cache
def _word_pattern():
    marks = "".join(chr(at) for at in range(sys.maxunicode) if unicodedata.category(chr(at))[0] == "M")
    solo = rf"(?=[{UNSPACED}])(?!\d)[^\W{_numbers()}]"
    any_letter = rf"[\w{marks}]"
    letter = rf"(?:(?!{solo}){any_letter})"
    joint = rf"(?!\.\.)[^\w{marks}\s'’\-–—…/,:<>=]+|(?<=\d)[,:/](?=\d)"
    short = "|".join(f"(?<={edge}{end})" for edge in (f"(?<!{any_letter})", solo) for end in ("[A-Za-z]", "[A-Z][a-z]"))
    word = rf"(?:(?<={any_letter})['’])?{letter}+(?:(?:{joint}){letter}+)*(?:(?:{short})\.(?!\.))?"
    return re.compile(rf"{word}|{solo}[{marks}]*|\.+|-+|\S")


def _numbers():
    every = map(chr, range(0x40000))
    return "".join(one for one in every if re.match(f"[{UNSPACED}]", one) and unicodedata.category(one)[0] == "N")


def words(text, language=None):
    return _word_pattern().findall(text)


def sentences(line, language=None):
    """Only their number is right."""
    from datatrove.utils.text import TERMINAL_PUNCTUATION

    found, has_ended = words(line)[:1], False
    for word in words(line):
        if word in TERMINAL_PUNCTUATION:
            has_ended = True
        elif has_ended and not all(unicodedata.category(one)[0] == "P" and one != "_" for one in word):
            found, has_ended = [*found, word], False
    return found


def plain_words(text):
    """For text whose letters need no more folding than this."""
    text = re.sub("['’\u0300-\u036f]", "", unicodedata.normalize("NFD", text.lower()))
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+", text)


def grams(text, n=5):
    own = plain_words(text)
    return set(zip(*(own[at:] for at in range(n)), strict=False))


def jaccard(one, other):
    return len(grams(one) & grams(other)) / len(grams(one) | grams(other))


@functools.cache
def _vocabulary():
    return sorted({word for text in real_documents()[7:] for word in re.findall("[a-z]{3,}", text)})


def page(seed, length=200):
    """Words that no other page has in that order."""
    return " ".join(random.Random(seed).choices(_vocabulary(), k=length))


def write_jsonl(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return file


def as_texts(texts):
    return pa.array(texts, pa.large_string())


def removed_rows(out):
    return pq.read_table(Path(out, "removed")).to_pylist()


def kept_ids(out):
    return sorted((row["id"] for row in index_of(out)), key=lambda name: int(name.rpartition("-")[2]))
