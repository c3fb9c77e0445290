"""Signatures of documents. Outputs store them, so they are fixed.

A MinHash signature is 128 bytes of hashes, an 8-byte digest of the whole text's hashes, and 8 bytes for its wording.
Older outputs have only the first part.
"""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from shardmill.curation.room import Room
from shardmill.hashing import random_keys
from shardmill.sources.conversations import CONVERSATION, Conversation
from shardmill.sources.messages import SYSTEM_ROLES
from shardmill.sources.view import Documents
from shardmill.texts import Texts, buffers, from_bytes, padded

SHINGLE_WORDS = 5
HASHES = 128  # of each, a signature keeps one byte
SHORT_WORDS = 50  # a text with fewer is like another only if their wordings are the same
SELF_CONTAINED_WORDS = 12  # in a conversation that asks with fewer, the system's text is part of the question

Signatures = NDArray[np.uint8]  # a row for each document
Numbers = NDArray[np.int64]
Digests = NDArray[np.uint64]


def _bytes_of(texts: Texts, places: Numbers) -> list[memoryview]:
    data, offsets = buffers(texts)
    view = data.data
    return [
        view[start:stop] for start, stop in zip(offsets[places].tolist(), offsets[places + 1].tolist(), strict=True)
    ]


_FACTORS, _OFFSETS = (random_keys(np.arange(HASHES), "minhash", name).astype(np.uint32) for name in "ab")


def least_hashes(texts: Texts) -> tuple[Signatures, Numbers]:
    """With each text's number of words, or 0 if it is too short for one shingle. That gets a hash of its bytes."""
    from shardmill.curation.kernels.characters import folds
    from shardmill.curation.kernels.shingles import Permutations, sign

    signatures, counts = np.empty((len(texts), HASHES), np.uint8), np.empty(len(texts), np.int64)
    permutations = Permutations(_FACTORS | np.uint32(1), _OFFSETS, np.empty(HASHES, np.uint32))
    sign(*padded(texts), folds(), SHINGLE_WORDS, permutations, Room.of(texts).seen.hashes, signatures, counts)
    short = np.flatnonzero(counts == 0)
    digests = bytearray().join(hashlib.shake_128(text).digest(HASHES) for text in _bytes_of(texts, short))
    signatures[short] = np.frombuffer(digests, np.uint8).reshape(-1, HASHES)
    return signatures, (counts + SHINGLE_WORDS - 1) * (counts > 0)


def _wordings(texts: Texts, words: Numbers, keeps_numbers: NDArray[np.bool_]) -> Digests:
    from shardmill.curation.kernels.characters import folds, kinds
    from shardmill.curation.kernels.wording import hash_wording

    found, short = np.empty(len(texts), np.uint64), np.flatnonzero(words == 0)
    hash_wording(*padded(texts), folds(), kinds(), keeps_numbers, Room.of(texts).seen.hashes, found)
    found[short] = np.fromiter(map(xxh3_64_intdigest, _bytes_of(texts, short)), np.uint64)
    return found


def whole_digests(hashes: Signatures) -> Digests:
    from shardmill.curation.kernels.match import band_keys

    band_keys(hashes, np.zeros(len(hashes), np.uint64), 0, HASHES, digests := np.empty(len(hashes), np.uint64))
    return digests


def _joined(hashes: Signatures, wholes: Digests, wordings: Digests, flags: NDArray[np.int64]) -> Signatures:
    marks = np.stack([wholes, wordings << np.uint64(3) | np.uint64(4) | flags.astype(np.uint64)], axis=1)
    return np.concatenate([hashes, marks.astype("<u8").view(np.uint8)], axis=1)


def _salts(texts: Sequence[str], size: int) -> Signatures:
    """Zeros for an empty text."""
    digests = (hashlib.shake_128(one.encode(errors="replace")).digest(size) if one else bytes(size) for one in texts)
    return np.frombuffer(b"".join(digests), np.uint8).reshape(-1, size)


def _said_by(conversations: Sequence[Conversation], is_speaker: Callable[[str], object]) -> list[str]:
    return [Conversation([one for one in chat.messages if is_speaker(one["role"])]).text for chat in conversations]


def _chat_signatures(batch: Documents) -> Signatures:
    """Half of the hashes are of what is asked, and half of what is answered."""
    from shardmill.curation.kernels.match import IS_CHAT, IS_STRICT

    chats, half = batch.columns[CONVERSATION], HASHES // 2
    sides = (lambda role: role not in ("assistant", *SYSTEM_ROLES), "assistant".__eq__)
    asked, answered = (from_bytes([text.encode() for text in _said_by(chats, side)]) for side in sides)
    (asked_hashes, asked_words), (answered_hashes, answered_words) = least_hashes(asked), least_hashes(answered)
    systems = zip(_said_by(chats, SYSTEM_ROLES.__contains__), asked_words < SELF_CONTAINED_WORDS, strict=True)
    salts = _salts([one.setting for one in chats], HASHES)
    every = np.ones(len(chats), bool)
    wordings = [_wordings(asked, asked_words, every), _wordings(answered, answered_words, every) * np.uint64(3)]
    wordings += [whole_digests(salts), _salts([text * bool(counts) for text, counts in systems], 8).view("<u8")[:, 0]]
    return _joined(
        np.concatenate([asked_hashes[:, :half], answered_hashes[:, half:]], axis=1) ^ salts,
        whole_digests(least_hashes(batch.texts)[0] ^ salts),
        np.sum(wordings, axis=0, dtype=np.uint64),
        IS_CHAT + IS_STRICT * (np.minimum(asked_words, answered_words) < SHORT_WORDS),
    )


def minhash_signatures(batch: Documents) -> Signatures:
    from shardmill.curation.kernels.match import IS_STRICT

    if CONVERSATION in batch.columns:
        return _chat_signatures(batch)
    hashes, words = least_hashes(batch.texts)
    is_short = words < SHORT_WORDS
    return _joined(hashes, whole_digests(hashes), _wordings(batch.texts, words, is_short), IS_STRICT * is_short)


def exact_signatures(batch: Documents) -> Signatures:
    digests = map(xxh3_128_digest, _bytes_of(batch.texts, np.arange(len(batch.rows))))
    signatures = np.frombuffer(b"".join(digests), np.uint8).reshape(-1, 16)
    chats = batch.columns.get(CONVERSATION)
    return signatures if chats is None else signatures ^ _salts([one.setting for one in chats], 16)
