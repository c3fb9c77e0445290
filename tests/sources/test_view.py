"""Steps see the columns that they name, in every format, and what they leave out is counted."""

import csv
import json
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from shardmill import ShardmillError
from shardmill.sources.documents import read_documents, tally_of
from shardmill.sources.formats import reader
from shardmill.sources.units import Tally, Unit
from shardmill.sources.values import as_python
from shardmill.sources.view import View
from shardmill.storage import locate

ROWS = [{"text": f"text {number}" if number % 5 else "", "score": number % 3, "other": "x"} for number in range(60)]


@dataclass(frozen=True)
class AtLeast:
    score: int
    columns: tuple = ("score",)

    @property
    def key(self):
        return f"at least {self.score}"

    def __call__(self, batch, ledger):
        scores = np.array(as_python(batch.columns[self.columns[0]]), int)
        return ledger.remove(batch, scores < self.score, self.key)


def unit_of(folder, kind, view):
    file = folder / f"file.{kind}"
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), file, row_group_size=7)
    elif kind == "arrow":
        pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), file, chunksize=7)
    elif kind == "csv":
        with file.open("w") as opened:
            csv.writer(opened).writerows([ROWS[0], *(row.values() for row in ROWS)])
    else:
        file.write_text(json.dumps(ROWS) if kind == "json" else "\n".join(map(json.dumps, ROWS)))
    entry = locate(file).stat()
    return reader(kind).cut(Unit(view, kind, (entry,), 0, entry.size), 1 << 20)[0]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl", "json", "csv"])
def test_a_chain_of_steps(tmp_path, kind):
    unit, tally = unit_of(tmp_path, kind, View(steps=(AtLeast(1), AtLeast(2)))), Tally()
    texts = [text for batch in read_documents(unit, tally) for text in batch.texts.to_pylist()]
    assert texts == [row["text"] for row in ROWS if row["text"] and row["score"] == 2]
    assert (tally.rows, tally.skipped, tally.removed) == (60, {"empty": 12}, {"at least 1": 16, "at least 2": 16})
    assert (
        tally.digest
        == tally_of(unit_of(tmp_path, "jsonl", unit.view)).digest
        != tally_of(unit_of(tmp_path, kind, View())).digest
    )
    assert unit.view.key != View(steps=(AtLeast(1),)).key


@pytest.mark.parametrize("kind", ["parquet", "csv", "text"])
def test_a_column_that_is_not_there(tmp_path, kind):
    with pytest.raises(ShardmillError, match="no column 'scor'"):
        unit_of(tmp_path, kind, View(steps=(AtLeast(1, ("scor",)),)))
