"""A crawl's records, as WARC or WET. Each record is a row, and only a page or its text is a document."""

import codecs
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from shardmill.errors import ShardmillError, column_choices, first_line
from shardmill.sources import compression
from shardmill.sources.formats.records import Gatherer
from shardmill.sources.pages import MAX_PAGE_BYTES, TOO_LARGE, require
from shardmill.sources.streams import NotText, decompressed, sized
from shardmill.sources.units import BATCH_BYTES, Rows, Unit
from shardmill.sources.values import WHOLE_ROW, IfPresent

COLUMNS = {"url": "WARC-Target-URI", "date": "WARC-Date", "id": "WARC-Record-ID"}
KINDS = ("response", "conversion", "warcinfo", "request", "metadata", "revisit", "resource")
HTML = ("text/html", "application/xhtml+xml")
# Browsers take each of these names for a superset.
WIDER = {"shift_jis": "cp932", "euc_kr": "cp949", "gbk": "gb18030", "big5": "big5hkscs"}


class _Skipped(Exception):
    """Its argument is the reason."""


def cut(whole: Unit, target: int) -> list[Unit]:
    require("fastwarc", "resiliparse")
    reading = whole.reading
    if reading.column != "text" or "text" in whole.view.columns:
        raise ShardmillError(
            f"{whole.file.location} is a crawl, whose text comes from its pages. Remove `column` and `template`."
        )
    for name in (*whole.view.columns, reading.id_column or "id"):
        if name not in (*COLUMNS, WHOLE_ROW) and not isinstance(name, IfPresent):
            choices = column_choices(name, dict.fromkeys(COLUMNS, "text"))
            raise ShardmillError(f"{whole.file.location} is a crawl, and has no column {name!r}. {choices}")
    with suppress(NotText):  # said of one that is not compressed
        return [sized(whole, target)[0]]
    return [whole]


def _as_utf8(page: bytes, declared: str | None) -> bytes:
    """Servers declare defaults that are wrong, and no other encoding passes for UTF-8 by chance."""
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    if not page.isascii() and len(page.decode(errors="ignore").encode()) == len(page):
        return page.removeprefix(codecs.BOM_UTF8)
    has_mark = page.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    known = "utf-16" if has_mark else declared and map_encoding_to_html5(declared.strip("\"' "), False)
    encoding = known or detect_encoding(page, from_html_meta=True) or "utf-8"
    return bytes_to_str(page, WIDER.get(encoding, encoding), "replace", fallback_encodings=()).encode()


def _page(record: Any) -> bytes:
    if not record.is_http:
        raise _Skipped("not_html")
    try:
        record.parse_http(auto_decode="all")
        if not 200 <= (record.http_headers.status_code or 0) < 300:
            raise _Skipped("http_status")
        kind = record.headers.get("WARC-Identified-Payload-Type") or record.http_content_type or ""
        if kind.lower().strip() not in HTML:
            raise _Skipped("not_html")
        page = record.reader.read(MAX_PAGE_BYTES + 1)
    except OSError:
        raise _Skipped("bad_response") from None
    if len(page) > MAX_PAGE_BYTES:
        raise _Skipped(TOO_LARGE)
    return _as_utf8(page, record.http_charset)


def _kind(record: Any) -> str:
    kind = (record.headers.get("WARC-Type") or "").lower()
    return kind if kind in KINDS else "other"


def _text(record: Any) -> bytes:
    """The library does not notice a record that ends early. One that is held in memory cannot spoil the next."""
    kind, size = _kind(record), record.content_length
    is_wanted = kind in ("response", "conversion")
    is_held = is_wanted and size <= MAX_PAGE_BYTES and record.freeze()
    if "Content-Length" not in record.headers or size != (record.content_length if is_held else record.consume()):
        raise EOFError("it ends inside a record")
    if not is_held:
        raise _Skipped(TOO_LARGE if is_wanted else f"{kind}_record")
    return _page(record) if kind == "response" else record.reader.read()


def read(unit: Unit) -> Iterator[Rows]:
    from fastwarc.warc import ArchiveIterator

    gatherer, skipped, plain, number = Gatherer(unit), dict[int, str](), set[int](), 0
    with decompressed(unit.file) as stream:
        try:
            for record in ArchiveIterator(stream, parse_http=False, stream_detect=False):
                gatherer.size += record.content_length
                row = {name: record.headers.get(header) or "" for name, header in COLUMNS.items()}
                row["url"], text = row["url"].strip("<>"), None
                try:
                    text = _text(record)
                except _Skipped as reason:
                    skipped[len(gatherer.texts)] = reason.args[0]
                plain |= {len(gatherer.texts)} if _kind(record) == "conversion" else set()
                others = [row if name == WHOLE_ROW else row.get(name) for name in gatherer.others]
                gatherer.add(number, number, text, row[unit.reading.id_column or "id"].encode(), others)
                number += 1
                if max(gatherer.size, 64 * len(gatherer.texts)) >= BATCH_BYTES:
                    yield gatherer.take(number)._replace(lines=None, skipped=skipped, not_html=plain)
                    skipped, plain = {}, set()
        except compression.ERRORS as error:
            raise ShardmillError(
                f"{unit.file.location}, record {number:,} (from 0): the file is cut short, damaged or no WARC "
                f"({first_line(error)}). Fetch it again."
            ) from error
    yield gatherer.take(number)._replace(lines=None, skipped=skipped, not_html=plain)
