"""A row's verdict depends on that row alone."""

import csv
import functools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill.config.source import Source
from shardmill.curation.where import Where
from shardmill.sources.documents import read_documents
from shardmill.sources.formats import reader
from shardmill.sources.inputs import view_of
from shardmill.sources.units import Tally, Unit
from shardmill.storage import locate
from support.curation import kept_ids, write_jsonl

NAN = float("nan")
TAG = st.fixed_dictionaries(
    {}, optional={"lang": st.sampled_from(["en", "de", None]), "LANG": st.just("en"), "n": st.integers(0, 3)}
)
FLAT = {
    "score": st.sampled_from([None, NAN, 0, 2.5, 3, 4.5]),
    "id": st.sampled_from([None, 7, 2**53, 2**53 + 1, 2**63 - 1]),
    "ID": st.sampled_from(["a", "b"]),
    "ok": st.sampled_from([None, True, False]),
}
NESTED = {
    "tags": st.none() | st.lists(TAG, max_size=2),
    "said": st.lists(st.fixed_dictionaries({"content": st.sampled_from(["a", ["part"], {"b": 1}])}), max_size=3),
}


def number(value):
    return NAN if value is None else value


CONDITIONS = {
    "score >= 3": lambda row: number(row["score"]) >= 3,
    "NOT score < 3": lambda row: number(row["score"]) >= 3,
    "TRY_CAST(score AS DOUBLE) > 4 OR score / score > 1": lambda row: number(row["score"]) > 4,
    "id % 2 = 1": lambda row: number(row["id"]) % 2 == 1,
    "id = 9007199254740993 AND ID = 'a'": lambda row: row["id"] == 2**53 + 1 and row["ID"] == "a",
    "ok OR id IN ('7')": lambda row: bool(row["ok"]) or row["id"] == 7,
    "tags[1].lang = 'en'": lambda row: (row["tags"] or [{}])[0].get("lang") == "en",
    "len(list_filter(tags, lambda tag: tag.n > 1)) > 0": lambda row: any(
        tag.get("n", 0) > 1 for tag in row["tags"] or ()
    ),
    "len(said) >= 2": lambda row: len(row["said"]) >= 2,
}


@functools.cache
def parsed(condition):
    return Where.parse(condition, "a", "text")


def kept(file, condition):
    entry = locate(file).stat()
    whole = Unit(view_of(Source(name="a", path="a"), (parsed(condition),)), file.suffix[1:], (entry,), 0, entry.size)
    units = reader(whole.format).cut(whole, 1 << 20)
    return [int(text) for unit in units for batch in read_documents(unit, Tally()) for text in batch.texts.to_pylist()]


@pytest.mark.parametrize("condition", CONDITIONS)
@settings(max_examples=25)
@given(rows=st.lists(st.fixed_dictionaries(FLAT | NESTED), min_size=1, max_size=8), size=st.integers(1, 8))
def test_any_batching_and_format(tmp_path_factory, condition, rows, size):
    rows, folder = [row | {"text": str(at)} for at, row in enumerate(rows)], tmp_path_factory.mktemp("where")
    found = {"jsonl": [], "parquet": [], "csv": []}
    for some in (rows[at : at + size] for at in range(0, len(rows), size)):
        write_jsonl(
            folder / "a.jsonl", [{key: value for key, value in row.items() if value is not None} for row in some]
        )
        said = pa.array([json.dumps(row["said"]) for row in some], pa.json_())  # as `datasets` stores mixed values
        tags = pa.array(
            [row["tags"] for row in some],
            pa.list_(pa.struct({"lang": pa.string(), "LANG": pa.string(), "n": pa.int8()})),
        )
        flat = {key: [row[key] for row in some] for key in (*FLAT, "text")}
        pq.write_table(pa.table(flat | {"said": said, "tags": tags}), folder / "a.parquet")
        with (folder / "a.csv").open("w") as file:
            csv.writer(file).writerows([flat, *zip(*flat.values(), strict=True)])
        for kind in [*found][: 2 if any(name in condition for name in NESTED) else 3]:
            found[kind] += kept(folder / f"a.{kind}", condition)
    expected = np.flatnonzero(list(map(CONDITIONS[condition], rows))).tolist()
    assert found["jsonl"] == found["parquet"] == expected
    assert found["csv"] == expected or any(name in condition for name in NESTED)


def test_a_file_without_the_column_has_nulls(job, tmp_path):
    (folder := tmp_path / "in").mkdir()
    write_jsonl(folder / "a.jsonl", [{"id": "doc-0", "text": "a"}])
    write_jsonl(folder / "b.jsonl", [{"id": "doc-1", "text": "b", "meta": {"lang": "en"}}])
    job.run(sources={"path": folder, "id_column": "id", "where": "meta.lang = 'en'"})
    assert kept_ids(job.out) == ["doc-1"]
