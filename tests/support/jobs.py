"""Real text, and short ways to run jobs on it and read what they wrote."""

import functools
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import yaml
from typer.testing import CliRunner

import shardmill
from shardmill.cli import app
from shardmill.commands.demo import standard_library

ROOT = Path(__file__).parents[2]
ODD_TEXTS = [
    "日本語の文章です。東京は晴れ、大阪は雨でした。",
    "Привет, мир! Größe und naïve café. नमस्ते दुनिया 🌾👍🏽",
    "a page that quotes <|endoftext|> and <|pad|> stays text",
    "line one\u2028line two\u0085and\x0cthree",
    '"quoted", with; every\tdelimiter|there is',
    "NA",
    "007",
]


def need(found, what):
    """A missing program skips a test, except under CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This needs {what}.")


@functools.cache
def real_documents():
    """About 700 kB of prose and code from Python's own library, and some odd texts."""
    library = standard_library()
    code = [text[:3000] for text in library["code"].values() if text][:120]
    return [*ODD_TEXTS, *list(library["prose"].values())[:600], *code]


def write_parquet(path, texts, first_id=0, row_group_size=25):
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": [f"doc-{first_id + at}" for at in range(len(texts))], "text": pa.array(texts, pa.string())})
    pq.write_table(table, path, row_group_size=row_group_size)
    return path


def library(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(folder, "tokenizer.json")))
    tokenizer.encode_special_tokens = True
    return tokenizer


def library_ids(tokenizer, texts):
    return [one.ids for one in tokenizer.encode_batch(list(texts), add_special_tokens=False)]


def as_lists(ids, ends):
    return [one.tolist() for one in np.split(ids, ends)[:-1]]


def hashes(manifest):
    return [shard["files"][0]["sha256"] for shard in manifest["shards"]]


def snapshot(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes() for path in sorted(Path(folder).rglob("*")) if path.is_file()
    }


def index_of(out):
    return pq.read_table(Path(out, "index")).to_pylist()


def documents_of(out):
    """Each document's ids, in order, found through the index."""
    stream = shardmill.open_shards(out, "all")
    firsts = np.cumsum([0, *(shard["tokens"] for shard in stream.manifest["shards"])]).tolist()
    starts = [(firsts[row["shard"]] + row["offset"], row["length"]) for row in index_of(out)]
    return [stream[start : start + length].tolist() for start, length in starts]


def texts_of(out):
    tokenizer = shardmill.Tokenizer.load(out)
    return [tokenizer.decode(ids[1:]) for ids in documents_of(out)]


def command(*arguments, **options):
    environment = os.environ | options.pop("env", {})
    arguments = [sys.executable, "-m", "shardmill", *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=300, **options)


def cli(*arguments, **options):
    """A command's output, from this process."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options).stdout


def result(*arguments):
    return json.loads(cli(*arguments, "--json"))


class Job:
    """Runs inline, each time into a new folder unless `out` is given."""

    def __init__(self, folder, corpus, tokenizer):
        self.folder, self.corpus, self.tokenizer = folder, corpus, tokenizer
        self._numbers = itertools.count()

    def config(self, sources=None, out=None, **settings):
        self.out = out or self.folder / f"out-{next(self._numbers)}"
        sources = sources or {"path": self.corpus, "id_column": "id"}
        config = {
            "sources": sources if isinstance(sources, list) else [sources],
            "tokenizer": self.tokenizer,
            "output": {"path": self.out, "shard_tokens": 30_000},
            "execution": {"engine": "inline"},
        }
        return config | settings

    def file(self, *arguments, **settings):
        (path := self.folder / "config.yaml").write_text(
            yaml.safe_dump(json.loads(json.dumps(self.config(*arguments, **settings), default=str)))
        )
        return path

    def run(self, *overrides, sources=None, out=None, overwrite=False, append=False, **settings):
        return shardmill.run(self.config(sources, out, **settings), *overrides, overwrite=overwrite, append=append)

    def read(self, path, **source):
        """The documents that a source gives, in order."""
        self.manifest = self.run("output.shuffle=false", sources={"path": path, **source})
        self.counts = self.manifest["sources"]["source1"]
        return texts_of(self.out)
