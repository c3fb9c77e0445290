"""Divides evaluation items into the parts that are looked for, and indexes those. docs/curation.md has the rules."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from shardmill.curation.room import Room
from shardmill.curation.similarity import distinct
from shardmill.sources.conversations import CONVERSATION, Conversation
from shardmill.sources.messages import SYSTEM_ROLES
from shardmill.sources.template import Template
from shardmill.sources.values import as_python, leaves
from shardmill.sources.view import Documents, View
from shardmill.texts import Texts, from_bytes, padded, starts_of, untouched

GRAM_WORDS, LEAST_WORDS = 8, 4  # a shorter text is one n-gram, down to this
LEAST_GRAMS = 8  # that a document must hold of a part, unless it holds them all
LONG_WORDS = GRAM_WORDS + LEAST_GRAMS - 1
LEAST_TELLING_WORDS = 3  # of a part that is shorter than an n-gram
STOCK_ITEMS = (3, 50)  # an n-gram is stock wording in a quarter of a set's items, but in no fewer or more than these
STOCK_WORDS = frozenset(
    """a about above according all also an and answer answers any are as at be been below best between both but by can
    cannot choice choices choose correct correctly could described describes did do does each except explain false
    find following for from give given had has have he her his how i if in incorrect is it its least likely many mean
    more most much my name no none not of on one option options or other please question questions regarding right s
    select sentence she should so statement statements than that the their them then there these they this those to
    true us was we were what when where which who whom whose why will with would write wrong yes you your""".split()  # noqa: SIM905
)
Numbers = NDArray[np.int64]
Hashes = NDArray[np.uint64]


def grams_of(texts: Texts, sizes: Sequence[int]) -> tuple[Hashes, Numbers]:
    """The hashes of their n-grams of these sizes, and the bounds of each text's."""
    from shardmill.curation.kernels.characters import folds
    from shardmill.curation.kernels.items import undo_escapes
    from shardmill.curation.kernels.shingles import find_grams

    text, bounds = padded(texts)
    undo_escapes(text, bounds)
    grams, ends = untouched(len(text) * len(sizes), np.uint64), np.zeros_like(bounds)
    find_grams(text, bounds, folds(), np.array(sizes, np.int64), Room.of(texts).seen.hashes, grams, ends[1:])
    return grams[: ends[-1]], ends


def _fields(batch: Documents, view: View) -> Iterator[list[list[str]]]:
    """For each item: its turns or its columns, each as its texts. A list has several."""
    if CONVERSATION in batch.columns:
        for chat in batch.columns[CONVERSATION]:
            yield [[Conversation([one]).text] for one in chat.messages if one["role"] not in SYSTEM_ROLES]
    elif isinstance(view.composer, Template):
        for values in zip(*(as_python(batch.columns[name]) for name in view.composer.columns), strict=True):
            yield [[text.decode(errors="replace") for text in leaves(value)] for value in values]
    else:
        yield from [[]] * len(batch.rows)


def _may_tell(texts: list[str], words: int, is_question: bool) -> bool:
    """Whether a document that holds the part is likely to have it from the item."""
    if words >= LONG_WORDS:
        return True
    telling = set(re.findall(r"[^\W\d_]+", " ".join(texts).lower())) - STOCK_WORDS
    return is_question and len(telling) >= (1 if words >= GRAM_WORDS else LEAST_TELLING_WORDS)


class Parts(NamedTuple):
    """Of some items."""

    grams: Hashes
    sizes: Numbers  # each part's number of n-grams
    items: Numbers  # each part's
    identities: Hashes  # each item's
    ns: set[int]


def parts_of(batch: Documents, view: View) -> Parts:
    """Each item as a whole, and each of its fields."""
    parts = [
        (item, texts, at < 2 or (len(texts) == 1 and texts[0].rstrip().endswith("?")))
        for item, (whole, fields) in enumerate(zip(batch.texts.to_pylist(), _fields(batch, view), strict=True))
        for at, texts in enumerate([[whole], *(one for one in fields if one != [whole])])
    ]
    array = from_bytes([text.encode() for _, texts, _ in parts for text in texts])
    words, firsts = np.diff(grams_of(array, [1])[1]), starts_of([len(texts) for _, texts, _ in parts]).tolist()
    ns = np.minimum(words, GRAM_WORDS) * (words >= LEAST_WORDS)
    by_size = {n: grams_of(array, [n]) for n in set(ns.tolist()) - {0}}
    grams, sizes = [np.zeros(0, np.uint64)], []
    for (_, texts, is_question), first, stop in zip(parts, firsts, firsts[1:], strict=False):
        places = [at for at in range(first, stop) if ns[at]]
        places *= _may_tell(texts, int(words[places].sum()), is_question)
        own = [found[bounds[at] : bounds[at + 1]] for at in places for found, bounds in [by_size[ns[at]]]]
        grams += own
        sizes.append(sum(map(len, own)))
    identities = np.fromiter((xxh3_64_intdigest(text.as_buffer()) for text in batch.texts), np.uint64)
    return Parts(np.concatenate(grams), np.array(sizes), np.array([one[0] for one in parts]), identities, set(by_size))


def joined(batches: Sequence[Parts]) -> Parts:
    firsts = starts_of([len(one.identities) for one in batches])
    items = [one.items + first for one, first in zip(batches, firsts, strict=False)]
    grams, sizes, _, identities, ns = zip(*batches, strict=True)
    arrays = [np.concatenate(one) for one in (grams, sizes, items, identities)]
    return Parts._make([*arrays, set().union(*ns)])


def without_stock(parts: Parts) -> Parts:
    """Of one set. What many of its items share, such as an instruction, tells of none of them."""
    owners = np.repeat(np.arange(len(parts.sizes)), parts.sizes)
    _, kinds = np.unique(parts.grams, return_inverse=True)
    items, numbers = np.unique(parts.identities, return_inverse=True)
    holders = np.bincount(distinct(kinds * len(items) + numbers[parts.items][owners]) // len(items))
    is_stock = holders[kinds] >= np.clip(len(items) // 4, *STOCK_ITEMS)
    touches = is_stock.copy()
    for step in range(1, GRAM_WORDS):  # nor do the n-grams that reach into it, if the part has others
        is_one_part = owners[step:] == owners[:-step]
        touches[step:] |= is_stock[:-step] & is_one_part
        touches[:-step] |= is_stock[step:] & is_one_part
    has_others = np.bincount(owners[~touches], minlength=len(parts.sizes)) > 0
    kept = ~np.where(has_others[owners], touches, is_stock)
    return parts._replace(grams=parts.grams[kept], sizes=np.bincount(owners[kept], minlength=len(parts.sizes)))


class ItemIndex(NamedTuple):
    """Items and parts are numbered through all sets."""

    grams: Any  # as the kernel takes them
    ns: list[int]
    sizes: Numbers  # each part's distinct n-grams
    needed: Numbers  # how many of them a document may not reach
    items: Numbers  # each part's
    places: dict[str, Any]  # Arrow arrays: each item's source, file, row and id

    @staticmethod
    def of(parts: Parts, overlaps: NDArray[np.float64], places: dict[str, Any]) -> "ItemIndex":
        from shardmill.curation.kernels.items import Grams

        order = np.argsort(parts.grams, kind="stable")
        grams, owners = parts.grams[order], np.repeat(np.arange(len(parts.sizes), dtype=np.int32), parts.sizes)[order]
        is_new = np.append(True, (grams[1:] != grams[:-1]) | (owners[1:] != owners[:-1]))[: len(grams)]
        grams, owners, bits = grams[is_new], owners[is_new], len(grams).bit_length() + 1
        starts = starts_of(np.bincount((grams >> np.uint64(64 - bits)).astype(np.int64), minlength=1 << bits))
        sizes = np.bincount(owners, minlength=len(parts.sizes))
        needed = np.maximum(np.ceil(overlaps[parts.items] * sizes - 1e-9), np.minimum(sizes, LEAST_GRAMS))
        index = Grams(grams, owners, starts.astype(np.int32), 64 - bits)
        return ItemIndex(index, sorted(parts.ns), sizes, needed.astype(np.int64), parts.items, places)
