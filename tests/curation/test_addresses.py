"""mask_pii: what is an address, and that none is left."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.curation.pii import MaskPii
from support.chat import talk
from support.curation import as_texts, write_jsonl
from support.jobs import cli

MASK = MaskPii("<E>", "<IP>")


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Write to jo.o'neil+x@mail.uni-köln.de.", "Write to <E>."),
        ("<a@b.org>,c@d.io ann@studio.photography", "<<E>>,<E> <E>"),
        ("x" * 100 + "@host.com", "<E>"),
        ("пишите иван@почта.рф, राम@उदाहरण.भारत", "пишите <E>, <E>"),
        ("请联系ann@corp.com或访问：用户@例子.中国。", "请联系<E>或访问：<E>。"),
        (r'"\u003cann.lee@corp.test\u003e ann@m\u00fcller.test ann\u0040corp.test"', r'"\u003c<E>\u003e <E> <E>"'),
        (r"\\u003cann@corp.org\nbob@corp.org", r"\\u003c<E>\n<E>"),
        ("?to=%3Cann%40corp.org%3E ann&#64;corp.org", "?to=%3C<E>%3E <E>"),
        ("at 8.8.8.8:53, 2606:4700::1111 or 1.1.1.1.", "at <IP>:53, <IP> or <IP>."),
        (
            "http://8.8.4.4/a ip=9.9.9.9 if ip == '9.9.9.9' 5.5.5.0-5.5.5.9",
            "http://<IP>/a ip=<IP> if ip == '<IP>' <IP>-<IP>",
        ),
    ],
    ids=range(10),
)
def test_what_is_masked(text, masked):
    assert MASK.masked(as_texts(["plain", text])).to_pylist() == ["plain", masked]


@pytest.mark.parametrize(
    "text",
    [
        "10.0.0.1 127.0.0.1 fe80::1 v1.2.3.4 1.2.3.4.5 999.1.1.1",
        "@me a@b 2024:10:11 react@18.2.0 logo@2x.png git@github.com:a/b.git",
        "y = x@self.weight + hidden@layer.weight.T - a@b.to(device) + rows@other.reshape(3)",
        "opencv-python==4.10.0.84 lib>=1.2.3.4 Chrome/120.0.0.1 pkg-4.10.0.84.tar.gz __version__ = '1.2.3.4'",
        "See RFC 5280, section 4.2.1.3.",
        "a." * 200_000 + " x@y",
        "a@" * 200_000 + "\\" * 200_000,
    ],
    ids=range(7),
)
def test_what_is_not(text):
    assert MASK.masked(as_texts([text])).to_pylist() == [text]


def everything_in(out):
    files = [file for file in out.rglob("*") if file.is_file()]
    return "".join(
        str(pq.read_table(one).to_pylist() if one.suffix == ".parquet" else one.read_bytes()) for one in files
    )


@pytest.mark.parametrize("keys", [{"template": "{title}\n{body}"}, {"messages": "chat"}, {"column": "body"}])
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_no_address_is_left_in_what_curate_writes(job, tmp_path, keys, kind):
    said = "Write to ann@corp.test"
    rows = [
        {"title": "A", "body": said, "chat": talk("Who?", said), "meta": {"to": [said, None]}, "n": at}
        for at in range(3)
    ]
    rows = [row | {"id": f"ann{at}@corp.test"} for at, row in enumerate([*rows, rows[0] | {"meta": None}])]
    file = tmp_path / f"a.{kind}"
    write_jsonl(file, rows) if kind == "jsonl" else pq.write_table(pa.Table.from_pylist(rows), file)
    shardmill.curate(job.config({"path": file, "id_column": "id", "where": "n <> 1", "filters": "mask_pii", **keys}))
    assert "corp.test" not in everything_in(job.out)
    written = pq.read_table(job.out / "documents/source1").select(list(rows[0])).to_pylist()
    assert written == json.loads(re.sub(r"ann\d?@corp.test", "email@example.com", json.dumps(rows[:1] + rows[2:])))


def test_nor_in_the_index_or_the_report(job, tmp_path):
    rows = [{"id": f"ann{at}@corp.test", "text": f"Write to ann@corp.test {at // 2}"} for at in range(6)]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), "id_column": "id", "filters": "mask_pii"}
    job.run(sources=source | {"where": "text NOT LIKE '%2'"}, dedup="exact")
    cli("report", job.out)
    assert "Examples of removed" in (found := everything_in(job.out)) and "corp.test" not in found
