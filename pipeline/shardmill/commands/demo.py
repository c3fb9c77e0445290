"""A small raw corpus, made from the text that ships with Python, and a config for it."""

import json
import re
import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from shardmill.errors import ShardmillError
from shardmill.storage import Location

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
TRIPLE_QUOTED = re.compile(r'"""(.*?)"""', re.DOTALL)
LEAST_PROSE = 200
SPOILT_EVERY = 40
CONFIG = """\
name: demo
sources:
  - name: prose
    path: {prose}
    id_column: id
    filters: [gopher_repetition, {{gopher_quality: {{min_words: 25, min_alphabetic_words: 0.6}}}}, mask_pii]
    max_epochs: 3
  - name: code
    path: {code}
    id_column: id
dedup: minhash
holdout: {{share: 0.03}}
phases:
  - {{name: main, tokens: 1.5M, weights: {{prose: 0.15, code: 0.85}}}}
  - {{name: anneal, tokens: 300k, weights: {{prose: 0.6, code: 0.4}}}}
tokenizer:
  train: {{vocab_size: 4096, sample_bytes: 4MB}}
output: {{path: {out}, shard_tokens: 150k}}
execution: {{engine: ray}}  # as on a cluster. For so small a job, `auto` would take threads
"""


def standard_library() -> dict[str, dict[str, str]]:
    """Documents by id, for the sources "code" (modules) and "prose" (their longer docstrings)."""
    root = Path(sysconfig.get_path("stdlib"))
    code, prose = dict[str, str](), dict[str, str]()
    for folder in (
        root,
        *sorted(path for path in root.iterdir() if path.is_dir() and path.name not in SKIPPED_FOLDERS),
    ):
        for path in sorted(folder.glob("*.py" if folder == root else "**/*.py")):
            name = path.relative_to(root)
            if SKIPPED_FOLDERS.isdisjoint(name.parts) and not path.name.startswith("_sysconfig"):
                code[str(name)] = text = path.read_text("utf-8", "replace")
                passages = (re.sub(r"\n +", "\n", found).strip() for found in TRIPLE_QUOTED.findall(text))
                prose |= {f"{name}#{at}": passage for at, passage in enumerate(passages) if len(passage) >= LEAST_PROSE}
    if not prose:
        raise ShardmillError(f"This Python has no source files in {root}, and the demo reads them. Use a full install.")
    return {"prose": prose, "code": code}


def _as_crawled(documents: dict[str, str]) -> dict[str, str]:
    """With some copies, near copies, spam and menus, each made from a document."""
    raw = dict(documents)
    for name, text in list(documents.items())[::SPOILT_EVERY]:
        words = text.split()
        raw[f"copy of {name}"] = text
        raw[f"mirror of {name}"] = f"{text}\nShare this page."
        raw[f"spam from {name}"] = f"{' '.join(words[:6])}! " * 20
        raw[f"menu from {name}"] = " | ".join(words[:8])
    return raw


def write_demo(out: Location) -> Location:
    """Writes the corpus and the config, unless they are there already. Returns the config."""
    config = out / "demo.yaml"
    if config.stat():
        return config
    paths = {"out": out.url}
    for name, documents in standard_library().items():
        documents = _as_crawled(documents) if name == "prose" else documents
        sink, file = pa.BufferOutputStream(), out / f"corpus/{name}.parquet"
        pq.write_table(pa.table({"id": list(documents), "text": list(documents.values())}), sink, row_group_size=200)
        file.write(sink.getvalue())
        paths[name] = file.url
    config.write(CONFIG.format_map({key: json.dumps(path, ensure_ascii=False) for key, path in paths.items()}).encode())
    return config
