"""Tells from its first bytes that a file is no text, whatever its name says."""

import re
import tarfile

HEAD_BYTES = 1024
ARCHIVE = "is an archive of files. Unpack it, and give those as `path`"
_CONVERT = "Convert it to parquet or JSON Lines"
_EXTRACT = "Extract its text, or leave it out of `path`"
_DECOMPRESS = "Decompress it first"
_MISNAMED = "Set `format: {0}`, or end its name with .{0}; if it is compressed, decompress it"

# These are spelt in letters, as text is.
_PRINTABLE = {
    rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n(ext-.*\n)*oid ": (
        "is a Git LFS pointer, which stands in for the real file. Run `git lfs pull`, or download the file itself"
    ),
    rb"(\.\./|\.git)*/annex/objects/\S+\s*$": "is a git-annex pointer. Run `git annex get`",
    rb"%PDF-\d\.\d\s*[\r\n]": f"is a PDF. {_EXTRACT}",
    rb"WARC/\d\.\d+\r\nWARC-": "is a WARC or WET file. Set `format: warc`, or end its name with .warc",
}
_BINARY = {
    rb"PK(\x03\x04|\x05\x06|\x07\x08)": f"{ARCHIVE}; save a spreadsheet as CSV",
    rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07": ARCHIVE,
    rb"PAR1\x15": f"is parquet. {_MISNAMED.format('parquet')}",
    rb"ARROW1\0\0|\xff\xff\xff\xff..\0\0\x10\0\0\0": f"is an Arrow file. {_MISNAMED.format('arrow')}",
    rb"SQLite format 3\0|.{8}DUCK\x40\0\0\0": f"is a database. {_CONVERT}",
    rb"Obj\x01": f"is an Avro file. {_CONVERT}",
    rb"ORC[\x08\x0a\x11]?.{0,8}\0": f"is an ORC file. {_CONVERT}",
    rb"\x89HDF\r\n\x1a\n": f"is an HDF5 file. {_CONVERT}",
    rb"\x93NUMPY|\x80[\x04\x05]\x95....\0\0\0\0": f"is a NumPy array or a pickle. {_CONVERT}",
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1": f"is an Office document. {_EXTRACT}",
    rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef]|GIF8[79]a.{0,7}\0|RIFF....(WEBP|WAVE|AVI )|OggS\0|fLaC\0|\0\0\0.ftyp": (
        f"is a picture, a sound or a film. {_EXTRACT}"
    ),
    rb"\x7fELF[\x01\x02]": f"is a compiled program. {_EXTRACT}",
    rb"\xff\x06\0\0sNaPpY|\x82SNAPPY\0|\x1f\x9d[\x89-\x90]|LZIP\x01|\x02\x21\x4c\x18|\x89LZO\0|\x5d\0\0.\0\xff{8}": (
        f"has a compression that shardmill does not read. {_DECOMPRESS}"
    ),
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ\0|\x04\x22\x4d\x18|BZh\d1AY&SY": f"is compressed twice. {_DECOMPRESS}",
}
_SIGNATURES = [(re.compile(pattern, re.DOTALL), what) for pattern, what in (_PRINTABLE | _BINARY).items()]
_ANY = re.compile(b"|".join(b"(?:%s)" % pattern for pattern in _PRINTABLE | _BINARY), re.DOTALL)


def _is_tar(head: bytes) -> bool:
    """By its header's checksum, since the oldest kind has no magic number."""
    try:
        return b"\0" in head[:257] and bool(tarfile.TarInfo.frombuf(head[:512], "utf-8", "surrogateescape").name)
    except tarfile.HeaderError:
        return False


def not_text(head: bytes) -> str | None:
    """What a file that begins so is, and what to do about it: words to follow its name."""
    head = head[:HEAD_BYTES]
    if _is_tar(head):
        return ARCHIVE
    return next(what for signature, what in _SIGNATURES if signature.match(head)) if _ANY.match(head) else None
