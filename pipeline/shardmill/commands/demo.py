"""A small real corpus, made from the text that ships with Python, and a config for it."""

import re
import sysconfig
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from shardmill.errors import ShardmillError
from shardmill.storage import Location

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
TRIPLE_QUOTED = re.compile(r'"""(.*?)"""', re.DOTALL)
LEAST_PROSE = 200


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


def write_demo(out: Location) -> Location:
    """Writes the corpus and the config, unless they are there already. Returns the config."""
    config = out / "demo.yaml"
    if config.stat():
        return config
    sources = []
    for (name, documents), weight in zip(standard_library().items(), (0.2, 0.8), strict=True):
        sink, file = pa.BufferOutputStream(), out / f"corpus/{name}.parquet"
        pq.write_table(pa.table({"id": list(documents), "text": list(documents.values())}), sink, row_group_size=200)
        file.write(sink.getvalue())
        sources.append({"name": name, "path": file.url, "id_column": "id", "weight": weight})
    settings = {
        "name": "demo",
        "sources": sources,
        "holdout": {"share": 0.03},
        "tokenizer": {"train": {"vocab_size": 4096, "sample_bytes": "5MB"}},
        "output": {"path": out.url, "shard_tokens": "250k"},
        "execution": {"engine": "ray"},  # as on a cluster. For so small a job, `auto` would take threads
    }
    config.write(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode())
    return config
