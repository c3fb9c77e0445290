"""WARC and WET files, extraction, and the filter `url`."""

import gzip
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from resiliparse.extract.html2text import extract_plain_text

import shardmill
from shardmill.curation.urls import UrlFilter, read_block_lists
from shardmill.errors import ShardmillError
from shardmill.sources import pages as extraction
from shardmill.sources.documents import read_documents
from shardmill.sources.units import Tally, Unit
from shardmill.sources.values import objects
from shardmill.sources.view import View
from shardmill.storage import locate
from support.crawls import page, response, write_warc
from support.jobs import hashes, index_of, need, write_parquet
from support.tagged import is_sound, pages, write_rows

TEXTS = [row["text"] for row in pages(60, size=60)]
CRAWL = [response(f"https://site{at % 3}.example/{at}", page(text)) for at, text in enumerate(TEXTS)]
MANUAL = Path("/usr/share/doc/maint-guide-ja/html")


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_each_record_is_a_document_or_is_counted(job, tmp_path, name):
    zipped = gzip.compress(page("Zipped and chunked.").encode())
    chunked = b"%x\r\n%s\r\n0\r\n\r\n" % (len(zipped), zipped)
    records = [
        CRAWL[0],
        ("https://a.example", "metadata", b"fetchTimeMs: 3"),
        response("https://a.example/404", page("Not found"), status="404 Not Found"),
        response("https://a.example/a.pdf", b"%PDF-1.4", "application/pdf"),
        response("https://a.example/lie", page("Not zipped"), **{"Content-Encoding": "gzip"}),
        response("https://a.example/z", chunked, **{"Content-Encoding": "gzip", "Transfer-Encoding": "chunked"}),
        response("https://a.example/blank", "<html><body><script>a</script></body></html>"),
        response("https://a.example/deep", "<div>" * 200_000 + "deep"),
        response("https://a.example/bomb", "".join(f"<p><b id={at}>a" for at in range(20_000))),
        response("https://a.example/large", "a " * (5 << 20)),
        response("https://a.example/zip", gzip.compress(b"a " * (50 << 20), 1), **{"Content-Encoding": "gzip"}),
        ("https://a.example/wet", "conversion", b"As <b>it</b> is"),
    ]
    texts = job.read(write_warc(tmp_path / name, records), id_column="url", keep_columns=["date", "id"])
    assert texts == [TEXTS[0], "Zipped and chunked.", "As <b>it</b> is"]
    reasons = ["warcinfo_record", "metadata_record", "http_status", "not_html", "bad_response", "no_main_text"]
    assert job.counts["skipped"] == dict.fromkeys(reasons, 1) | {"page_too_deep": 2, "page_too_large": 2}
    first = index_of(job.out)[0]
    assert (first["row"], first["id"], first["input_id"][:5], first["date"][-1]) == (1, CRAWL[0][0], "<urn:", "Z")
    assert is_sound(job.out)


def test_pages_in_any_declared_encoding(job, tmp_path):
    texts = {
        "Shift_JIS": ("cp932", "日本語の文章です①。"),
        "gb2312": ("gb18030", "这是中文的网页，朱镕基。"),
        "euc-kr": ("cp949", "한국어 똠방각하"),
        "koi8-r": ("koi8-r", "Привет, мир!"),
        "iso-8859-1": ("cp1252", "“Größe” – café"),
        "iso-2022-jp": ("iso2022_jp", "日本語"),
        "utf-8": ("utf-16", "A byte order mark décides."),
        "latin1": ("utf-8", "A wrong défault."),
        "nonsense": ("utf-8", "é"),
    }
    records = []
    for name, (codec, text) in texts.items():
        records.append(response("https://a.example", page(text).encode(codec), f'Text/HTML; charset="{name}"'))
        records.append(response("https://a.example", page(text, f'<meta charset="{name}">').encode(codec), "text/html"))
    assert job.read(write_warc(tmp_path / "a.warc", records)) == [text for _, text in texts.values() for _ in range(2)]


@pytest.mark.parametrize("name", ["a.warc", "a.warc.gz"])
def test_a_cut_file_is_named(job, tmp_path, name):
    data = (
        file := write_warc(tmp_path / name, [*CRAWL[:2], ("https://a.example", "metadata", b"a" * 50)])
    ).read_bytes()
    for size in range(17, len(data) - 5, len(data) // 23):
        file.write_bytes(data[:size])
        if not re.match(rb"\x1f\x8b\x08|[\r\n]{0,4}WARC/1", data[size:]):  # a cut between records leaves a whole file
            with pytest.raises(ShardmillError, match=rf"{name}, record \d .* cut short"):
                job.read(file)


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(0, 9), st.binary(max_size=9)), max_size=4))
def test_a_damaged_crawl_is_read_or_named(tmp_path, edits):
    file = write_warc(tmp_path / "a.warc", CRAWL[:2])
    data = bytearray(file.read_bytes())
    for at, size, put in edits:
        data[at : at + size] = put
    file.write_bytes(data)
    unit = Unit(View(), "warc", (locate(file).stat(),), 0, len(data))
    try:
        assert sum(len(batch.rows) for batch in read_documents(unit, Tally())) <= 2
    except ShardmillError as error:
        assert "a.warc" in str(error)


@pytest.mark.parametrize(
    ("keys", "message"), [({"column": "url"}, "Remove `column`"), ({"id_column": "uri"}, "no column 'uri'.*'url'")]
)
def test_a_crawl_has_its_own_columns(job, tmp_path, keys, message):
    with pytest.raises(ShardmillError, match=message):
        job.read(write_warc(tmp_path / "a.warc", CRAWL[:2]), **keys)


def test_a_list_of_paths_here_and_on_s3(job, tmp_path, s3):
    names = [f"crawl-data/CC/segments/{at}/a.warc.gz" for at in (2, 1)]
    for at, name in enumerate(names):
        (locate(s3) / name).write(write_warc(tmp_path / name, CRAWL[at * 30 :][:30]).read_bytes())
    for root in (locate(tmp_path), locate(s3)):
        (listing := root / "crawl-data/CC/warc.paths.gz").write(gzip.compress("\n".join(names).encode()))
        assert job.read(listing.url) == TEXTS
        (root / names[1]).delete()
        with pytest.raises(ShardmillError, match=r"segments/1/a.warc.gz, which is not there"):
            job.read(listing.url)


def test_real_pages_give_the_library_s_text_from_a_crawl_or_a_column(job, tmp_path):
    import trafilatura

    need(MANUAL.exists(), "Debian's package maint-guide-ja")
    real = [file.read_text() for file in sorted(MANUAL.glob("*.html"))][:6] * 2
    crawl = write_warc(tmp_path / "a.warc.gz", [response("https://a.example", one) for one in real])
    assert job.read(crawl) == [extract_plain_text(one, main_content=True).strip() for one in real]
    expected = [trafilatura.extract(one, favor_precision=True, include_comments=False) for one in real]
    assert job.read(write_parquet(tmp_path / "a.parquet", real), extract="trafilatura") == expected


def test_blocked_pages_are_never_extracted_and_the_others_once(job, tmp_path, monkeypatch, shared_ray):
    (blocked := tmp_path / "domains.txt").write_text("site1.example\n")
    for at in range(3):
        write_warc(tmp_path / f"crawl/{at}.warc.gz", CRAWL[at * 20 :][:25])
    source = {"path": tmp_path / "crawl", "id_column": "url", "filters": ["mask_pii", {"url": {"block": blocked}}]}
    settings = {"sources": source | {"dedup_lines": True}, "dedup": "minhash", "holdout": {"share": 0.2}}
    on_ray, calls = job.run("execution.engine=ray", **settings), []
    extract = extraction.LIBRARIES["resiliparse"]
    monkeypatch.setitem(extraction.LIBRARIES, "resiliparse", lambda *given: calls.append(1) or extract(*given))
    manifest = job.run(**settings)
    funnel = manifest["sources"]["source1"]["funnel"]
    assert (funnel["read"], funnel["url"], funnel["duplicate"], len(calls)) == (70, 47, 40, 47)
    assert hashes(manifest) == hashes(on_ray)
    assert is_sound(job.out)
    shardmill.curate(job.config(**settings))
    rows = pq.read_table(job.out / "documents/source1").to_pylist()
    assert [(row["url"], row["text"]) for row in rows] == [(CRAWL[at][0], TEXTS[at]) for at in range(60) if at % 3 != 1]


def test_what_a_block_list_blocks(job, tmp_path):
    entries = "# a list\nBad.example\n0.0.0.0 ads.example # hosts\n||track.example^\n"
    (file := tmp_path / "list.txt").write_text(
        entries + "*.wild.example\nbücher.example\nhttps://www.blog.example/Spam/\n10.1.2.3\nq.example/a?b=1\n"
    )
    with file.open("a") as lines:
        lines.write("[Adblock Plus 2.0]\n||all.example^$all\nstar.example/a/*\nfe80::1%lo0 localhost two.example\n")
    blocked = """http://all.example http://star.example/a/b http://two.example
        http://bad.example https://a.b.BAD.example.:8080/x?y bad.example/x http://user@ads.example/
        //track.example http://a.wild.example http://xn--bcher-kva.example/ http://blog.example/spam http://www.blog.example/%53pam/1#top
        http://10.1.2.3/a http://q.example/a?b=1"""
    free = """http://notbad.example http://bad.example.org http://bad.example@good.example http://good.example/bad.example
        http://blog.example/spammy http://blog.example http://110.1.2.3 http://q.example/a?b=2 http://[::1]:80/"""
    asset = type("Held", (), {"value": read_block_lists([locate(file)])})
    for addresses, expected in ((blocked.split(), True), ([*free.split(), None, ""], False)):
        assert UrlFilter(asset, "url").blocks({"url": objects(addresses)}).tolist() == [expected] * len(addresses)
    patterns = ("1,bad.example", "'bad.example'", "address=/bad.example/0.0.0.0", "@@||good.example^", "a.example/*/b")
    patterns += ("||good.example^$badfilter", "good.example##.banner")
    for text, message in (*((one, "list.txt: .* is no domain") for one in patterns), ("# a", "lists no domain")):
        file.write_text(text)
        with pytest.raises(ShardmillError, match=message):
            read_block_lists([locate(file)])
    file.write_text("bad.example\n")
    with pytest.raises(ShardmillError, match="'url'"):
        job.read(write_rows(tmp_path / "in", pages(9)), filters={"url": {"block": file}})


LABELS = st.lists(st.sampled_from(["a", "b", "ab", "a-b", "ü"]), min_size=1, max_size=3)


@given(LABELS, LABELS, LABELS, LABELS, st.text())
def test_an_entry_blocks_what_lies_below_it(tmp_path, domain, folders, host, path, noise):
    (file := tmp_path / "a.txt").write_text(f"{'.'.join(domain)}/{'/'.join(folders[1:])}")
    asset = type("Held", (), {"value": read_block_lists([locate(file)])})
    addresses = objects([f"https://{'.'.join(host)}/{'/'.join(path)}", noise])
    is_below = host[-len(domain) :] == domain and path[: len(folders) - 1] == folders[1:]
    assert UrlFilter(asset, "url").blocks({"url": addresses})[0] == is_below
