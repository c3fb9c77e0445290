"""Pages, and WARC files of them as warcio writes those."""

import html
import io

from warcio.statusandheaders import StatusAndHeaders
from warcio.warcwriter import WARCWriter


def page(text, head=""):
    paragraphs = "".join(f"<p>{html.escape(one)}</p>" for one in text.split("\n\n"))
    around = '<nav><a href="/">Home</a></nav><main>{}</main><footer>Imprint</footer><script>let a;</script>'
    return (
        f"<!doctype html><html><head>{head}<title>Title</title></head><body>{around.format(paragraphs)}</body></html>"
    )


def response(url, body, kind="text/html; charset=utf-8", status="200 OK", **headers):
    return (
        url,
        "response",
        body if isinstance(body, bytes) else body.encode(),
        status,
        {"Content-Type": kind, **headers},
    )


def write_warc(path, records):
    """Each is a `response`, or else a URL, a record's type and its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        writer = WARCWriter(file, gzip=path.suffix == ".gz")
        writer.write_record(writer.create_warcinfo_record(path.name, {"software": "warcio"}))
        for url, kind, body, *http in records:
            headers = StatusAndHeaders(http[0], list(http[1].items()), protocol="HTTP/1.1") if http else None
            writer.write_record(writer.create_warc_record(url, kind, io.BytesIO(body), len(body), http_headers=headers))
    return path
