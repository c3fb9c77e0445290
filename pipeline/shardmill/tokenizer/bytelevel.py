"""The byte-level alphabet, in which tokenizer.json spells each byte as one visible character."""

import codecs

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
# The bytes in the order of their characters, which is also their order of ids in tokenizers' trainer.
ALPHABET_ORDER = _VISIBLE + [byte for byte in range(256) if byte not in _VISIBLE]
_CHARACTERS = dict(zip(ALPHABET_ORDER, [*_VISIBLE, *range(0x100, 0x200 - len(_VISIBLE))], strict=True))
ALPHABET = "".join(chr(_CHARACTERS[byte]) for byte in range(256))
_BYTES = {character: byte for byte, character in _CHARACTERS.items()}


def spell(token: bytes) -> str:
    return codecs.charmap_decode(token, "strict", ALPHABET)[0]


def unspell(token: str) -> bytes | None:
    """The bytes that a token stands for, or None if it has a character outside the alphabet."""
    try:
        return codecs.charmap_encode(token, "strict", _BYTES)[0]
    except UnicodeEncodeError:
        return None
