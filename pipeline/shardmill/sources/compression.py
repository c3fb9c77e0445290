"""Compressed files. They are known by their content, since names lie."""

import bz2
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any

import pyarrow as pa
from isal import igzip, isal_zlib

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
ERRORS: Any = (OSError, EOFError, zlib.error, isal_zlib.error, lzma.LZMAError, zstd.ZstdError, pa.ArrowException)
LONGEST_WINDOW_BITS = 31  # as from `zstd --long=31`


def decompressor(head: bytes) -> Callable[[Any], Any] | None:
    """Each reads several members or frames, and fails on a cut one."""
    if head.startswith(b"\x1f\x8b"):
        return igzip.open
    if head.startswith(b"\x28\xb5\x2f\xfd") or (head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5):
        return lambda raw: zstd.open(raw, options={zstd.DecompressionParameter.window_log_max: LONGEST_WINDOW_BITS})
    if head.startswith(b"\x04\x22\x4d\x18"):
        return lambda raw: pa.CompressedInputStream(raw, "lz4")
    if head.startswith(b"BZh") and head[4:10] in (b"1AY&SY", b"\x17rE8P\x90"):
        return bz2.open
    return lzma.open if head.startswith(b"\xfd7zXZ\x00") else None
