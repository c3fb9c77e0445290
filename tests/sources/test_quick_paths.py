"""The short cuts in reading give what the plain way gives."""

import csv
import io
import json
import re
import uuid
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.sources.formats import parquet, reader
from shardmill.sources.units import Unit
from shardmill.sources.view import Reading, View
from shardmill.storage import locate
from support.jobs import hashes, index_of, write_parquet


@given(
    st.lists(st.none() | st.sampled_from([3, 500, 900, 20_000]), min_size=1, max_size=150),
    st.booleans(),
    st.sampled_from(["1.0", "2.0"]),
    st.sampled_from([2000, 1 << 20]),
    st.booleans(),
    st.integers(0, 10**6) | st.none(),
)
def test_parquet_pages_are_read_rightly_or_refused(tmp_path, sizes, dictionary, version, page, nullable, damage):
    texts = [size and f"é{at % 7}" * size for at, size in enumerate(sizes) if size or nullable]
    schema = pa.schema([("id", pa.int64()), pa.field("text", pa.string(), nullable)])
    options = {"data_page_size": page, "dictionary_pagesize_limit": page, "write_batch_size": 5, "row_group_size": 90}
    table, file = pa.table([range(len(texts)), texts], schema=schema), tmp_path / f"{uuid.uuid4()}.parquet"
    pq.write_table(
        table, file, use_dictionary=dictionary, data_page_version=version, write_page_checksum=True, **options
    )
    if damage is not None and texts:
        data, column = bytearray(file.read_bytes()), pq.read_metadata(file).row_group(0).column(1)
        data[(column.dictionary_page_offset or column.data_page_offset) + damage % column.total_compressed_size] ^= (
            1 << damage % 8
        )
        file.write_bytes(data)
    whole = Unit(View(Reading(id_column="id")), "parquet", (locate(file).stat(),), 0, 0)
    with suppress(*[ShardmillError] * (damage is not None)):
        batches = [rows for unit in parquet.cut(whole, 1 << 30) for rows in parquet.read(unit)]
        found = [
            (int(name), text and text.decode())
            for rows in batches
            for name, text in zip(rows.ids.to_pylist(), rows.texts.to_pylist(), strict=True)
        ]
        assert found == list(enumerate(texts)) or found == [
            tuple(row.values()) for row in pq.read_table(file).to_pylist()
        ]


def test_a_column_whose_name_starts_as_the_texts_does(job, tmp_path):
    pq.write_table(pa.table({"text": ["a" * 900, "b" * 900], "text.len": [900, 900]}), file := tmp_path / "a.parquet")
    assert job.read(file) == ["a" * 900, "b" * 900]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "txt", "csv"])
def test_small_files_share_units_and_give_the_same_output(job, documents, tmp_path, monkeypatch, caplog, kind):
    texts = [line.strip() for text in documents[7:] for line in text.split("\n") if line.strip()][:900]
    for number in range(300):
        own, file = texts[3 * number : 3 * number + 3 - number % 4], tmp_path / f"in/{number:03}.{kind}"
        write_parquet(file, own)
        if kind == "csv":
            csv.writer(sink := io.StringIO()).writerows(enumerate(["text", *own]))
            file.write_text(sink.getvalue())
        elif kind != "parquet":
            file.write_text("\n\n".join(json.dumps({"text": text}) if kind == "jsonl" else text for text in own))
    together, rows = job.run(sources={"path": tmp_path / "in"}), index_of(job.out)
    assert int(re.search(r"(\d+) units encoded", caplog.text)[1]) < 20
    with monkeypatch.context() as patch:
        patch.setattr("shardmill.sources.formats.small_files.LEAST_FILES", 1000)
        apart = job.run(sources={"path": tmp_path / "in"})
    assert (together["sources"], hashes(together), rows) == (apart["sources"], hashes(apart), index_of(job.out))
    (tmp_path / f"in/201.{kind}").write_bytes(b"text\n\xff\n" if kind != "jsonl" else b'{"body": "a"}')
    with pytest.raises(ShardmillError, match=rf"201\.{kind}(, line 2| has no key| is not parquet)"):
        job.run(sources={"path": tmp_path / "in"})


def test_a_large_unit_is_read_ahead(job, monkeypatch, tmp_path):
    expected = hashes(job.run())
    monkeypatch.setattr("shardmill.parts.encoding.LARGE_UNIT_BYTES", 0)
    assert hashes(job.run()) == expected
    (tmp_path / "a.jsonl").write_text('{"text": "a"}\n{\n')
    with pytest.raises(ShardmillError, match="line 2"):
        job.read(tmp_path / "a.jsonl")


def test_a_capped_table_is_not_scanned_to_its_end(tmp_path):
    (file := tmp_path / "a.csv").write_text("id,text\n" + "1,some text\n" * 100_000)
    whole = Unit(View(), "csv", (locate(file).stat(),), 0, 0)
    capped, full = reader("csv").cut(whole, 10_000, 1), reader("csv").cut(whole, 10_000)
    assert (len(capped), capped[0], capped[-1].stop) == (2, full[0], full[-1].stop)
