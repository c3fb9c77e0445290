"""What a release promised: its outputs' hashes, its interface, and jobs that it left finished and unfinished.

`python -m support.released VERSION` stores them in tests/stored/VERSION/. Run it once, with that release's code.
"""

import hashlib
import inspect
import json
import os
import shutil
import sys
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pyarrow.parquet as pq
import pydantic
import pytest
import typer.main

import shardmill
from shardmill.cli import app

STORED = Path(__file__).parents[1] / "stored"
# Stored jobs name their inputs by absolute path and time. These two are the same wherever the tests run.
HERE, MODIFIED_NS = "/proc/self/cwd", 1_700_000_000 * 10**9

WEB = {"name": "web", "path": f"{HERE}/input/web", "id_column": "id"}
TALK = {"name": "talk", "path": f"{HERE}/input/talk.jsonl", "id_column": "id"}
TABLE = {"name": "table", "path": f"{HERE}/input/table.csv"}
LINES = {"name": "lines", "path": f"{HERE}/input/lines.txt"}
WORDS = {"model": "words", "special_tokens": ["<unk>", "<s>"]}


def config(sources, tokenizer=f"{HERE}/input/tokenizer", seed=0, **output):
    return {
        "seed": seed,
        "sources": sources,
        "tokenizer": tokenizer,
        "output": {"path": f"{HERE}/out", "shard_tokens": 700, **output},
        "execution": {"engine": "inline", "workers": 1},
    }


TRIMMED = config(
    [
        WEB | {"template": "{text}\nA footer", "dedup_lines": True, "repeat": 1.5},
        TALK | {"join": {"by": "id"}, "group_by": "length(text) % 2", "keep_columns": ["id"]},
    ],
    shard_tokens=3000,
)
CONFIGS = {
    "plain": config([WEB]),
    "four formats": config([WEB, TALK, TABLE, LINES], seed=3),
    "unshuffled": config([WEB, TALK], shuffle=False, end_token="auto", begin_token=None, dtype="uint16"),
    "automatic shards": config([TALK], shard_tokens="auto", validation_shards=2),
    "capped": config([WEB | {"max_documents": 31}, LINES | {"max_documents": 5}], drop_last=True, shard_tokens=300),
    "repeated": config([TALK | {"max_epochs": 3}], total_tokens=5000),
    "repeated mixture": config(
        [TALK | {"max_epochs": 9, "weight": 2}, TABLE | {"max_epochs": 9, "weight": 1}], total_tokens=9000
    ),
    **{kind: config([TALK], format=kind) for kind in ("raw", "npy", "megatron", "datatrove")},
    "trained": config([WEB, TALK], {"train": {"vocab_size": 300, "sample_bytes": 3000}}),
    "trained on quotas": config(
        [WEB | {"sample": {"documents": 20}}, LINES],
        {"train": {"vocab_size": 310, "pattern": "gpt2", "id_order": "huggingface", "pad_to_multiple_of": 64}},
    ),
    "characters": config([TALK], {"train": WORDS | {"model": "characters", "vocab_size": 90}}),
    "part of a source": config([WEB], total_tokens=2000),
    "weights": config([WEB | {"weight": 0.5}, TALK | {"weight": 0.5}]),
    "weights and a total": config([WEB | {"weight": 0.7}, TALK | {"weight": 0.3}], total_tokens=2500),
    "documents without tokens": config([TALK], {"train": WORDS}, shard_tokens=200),
}
# A job's name -> its config, and the kind of file at whose third the run is interrupted.
JOBS = {
    "finished": ("trained", None),
    "finished-total": ("weights and a total", None),
    "finished-no-tokens": ("documents without tokens", None),
    "encoding": ("trained", ".part"),
    "writing-total": ("weights and a total", ".bin"),
    "writing-capped": ("capped", ".bin"),
}
# Version 2 of the manifest, the record and the layout. The first job is then appended to.
PHASES = [
    {"name": "main", "tokens": 1500, "weights": {"web": 3, "talk": 1}},
    {"name": "anneal", "tokens": 900, "weights": {"web": 1, "talk": 1}},
    {"name": "late", "tokens": 800, "weights": {"web": 1, "table": 1}},
]
PHASED = config([WEB, TALK]) | {"holdout": {"share": 0.1, "max_tokens": 200}, "phases": PHASES[:2]}
CURATED = config([TALK | {"filters": [{"gopher_repetition": None}]}, TALK | {"name": "again"}], total_tokens=1000)
CURATED |= {"dedup": {}}
PAIRS = {"name": "pairs", "path": TABLE["path"], "prompt": "text", "completion": "text"}
CHATML = {
    "load": f"{HERE}/input/tokenizer",
    "chat_template": "chatml",
    "add_special_tokens": ["<|im_start|>", "<|im_end|>"],
}
# Curation's tables; and version 3 of the manifest and the layout, with masks and packed rows.
VERSION_3 = {
    "curated": ("run", CURATED),
    "documents": ("curate", CURATED),
    "packed": ("run", config([PAIRS, TALK], CHATML, pack=200, shard_tokens=3000, format="parquet")),
}
VERSION_4 = ("output.pack=100", "dedup=exact")  # of `_layout`, with version 3 of `_job.json`, and `.edges`
APPENDED = PHASED | {"sources": [WEB, TALK, TABLE], "phases": PHASES}


def copy_input(folder):
    shutil.copytree(STORED / "input", folder / "input")
    for file in (folder / "input").rglob("*"):
        os.utime(file, ns=(MODIFIED_NS, MODIFIED_NS))


def digests(out):
    """Of the files that the manifest lists. An index is hashed by its rows, since its bytes name pyarrow's version."""
    manifest, found = json.loads((out / "manifest.json").read_text()), {}
    for holder in (manifest["tokenizer"], *manifest["shards"]):
        for name in (file["path"] for file in holder["files"]):
            is_index = name.endswith(".parquet")
            data = json.dumps(pq.read_table(out / name).to_pylist()).encode() if is_index else (out / name).read_bytes()
            found[name] = hashlib.sha256(data).hexdigest()[:16]
    return found


def _parameters(function):
    return [
        [one.name, one.kind.name, "required" if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
    ]


def _config_keys(model, prefix=""):
    def models(annotation):
        if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
            return [annotation]
        return [found for inner in getattr(annotation, "__args__", ()) for found in models(inner)]

    for name, field in model.model_fields.items():
        inner = models(field.annotation)
        plain = not field.is_required() and not inner
        yield prefix + name, repr(field.default) if plain else "required" if field.is_required() else "a section"
        for one in inner:
            yield from _config_keys(one, f"{prefix}{name}.")


def interface():
    """Public callables with their parameters, commands with their flags, and config keys with their defaults."""
    callables = {}
    for name in shardmill.__all__:
        value = getattr(shardmill, name)
        if name not in ("Config", "ShardmillError"):
            callables[name] = _parameters(value)
            methods = inspect.getmembers(value, inspect.isroutine) if inspect.isclass(value) else []
            callables |= {f"{name}.{key}": _parameters(one) for key, one in methods if not key.startswith("_")}
    commands = typer.main.get_command(app).commands
    return {
        "names": sorted(shardmill.__all__),
        "callables": callables,
        "flags": {name: [flag for one in command.params for flag in one.opts] for name, command in commands.items()},
        "keys": dict(_config_keys(shardmill.Config)),
    }


def _run_until(settings, suffix):
    replace, count = os.replace, 0

    def interrupting(old, new):
        nonlocal count
        count += bool(suffix) and new.endswith(suffix)
        if count >= 3:
            raise KeyboardInterrupt
        replace(old, new)

    with pytest.MonkeyPatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupting)
        shardmill.run(settings)


def store(target):
    hashes = {}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copy_input(Path(scratch))
        for name, settings in CONFIGS.items():
            shardmill.run(settings)
            hashes[name] = digests(Path("out"))
            shutil.rmtree("out")
        for name, (settings, suffix) in JOBS.items():
            _run_until(CONFIGS[settings], suffix)
            shutil.copytree("out", target / "jobs" / name)
            shutil.rmtree("out")
    (target / "hashes.json").write_text(json.dumps(hashes, indent=1) + "\n")
    parts = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface().items())
    (target / "interface.json").write_text("{\n" + ",\n".join(parts) + "\n}\n")


def store_version_3(target):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copy_input(Path(scratch))
        for name, (command, settings) in VERSION_3.items():
            getattr(shardmill, command)(settings)
            shutil.move("out", target / name)


def store_version_2(target):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copy_input(Path(scratch))
        _run_until(PHASED, ".bin")
        shutil.copytree("out", target / "writing")
        shardmill.run(PHASED)
        shardmill.run(APPENDED, append=True)
        shutil.copytree("out", target / "appended")


def store_version_4(target):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copy_input(Path(scratch))
        shardmill.run(PHASED, *VERSION_4)
        shardmill.run(APPENDED, *VERSION_4, append=True)
        shutil.move("out", target / "appended")


def store_version_5(target):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        copy_input(Path(scratch))
        shardmill.run(TRIMMED)
        Path("ids.txt").write_text(pq.read_table("out/index/000001.parquet")["id"][1].as_py())
        app(["remove", "out", "--ids", "ids.txt", "--reason", "a sample"], standalone_mode=False)
        shutil.move("out", target / "taken-down")


if __name__ == "__main__":
    stores = {"v1": store, "v2": store_version_2, "v3": store_version_3, "v4": store_version_4}
    (stores | {"v5": store_version_5})[sys.argv[1]](STORED / sys.argv[1])
