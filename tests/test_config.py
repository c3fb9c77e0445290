import json
import re
import subprocess
import sys

import pytest

import shardmill
from shardmill.config.base import section_in
from shardmill.config.sizes import parse_size
from support.jobs import ROOT

CLEAN = """\
sources:
  - name: web.en
    path: data/*.parquet
    weight: 0.7
  - {name: no, hub: org/set, config: no, revision: 0123456, weight: 30%}
tokenizer:
  load: gpt2
output:
  path: out
  shard_tokens: 1e8
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "c.yaml").write_bytes(text.encode(encoding))
        return shardmill.load_config(tmp_path / "c.yaml", *overrides)

    return load


def test_values_stay_as_written(load):
    config = load(CLEAN)
    assert (config.sources[1].name, config.sources[1].config, config.sources[1].revision) == ("no", "no", "0123456")
    assert (config.sources[1].weight, config.output.shard_tokens) == (0.3, 10**8)
    assert shardmill.Config(**config.model_dump()) == config == shardmill.load_config(config)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(load, encoding):
    assert load(CLEAN.replace("\n", "\r\n"), encoding=encoding) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("10B", 10**10),
        ("100M", 10**8),
        ("1.5k", 1500),
        ("4GB", 4 * 10**9),
        ("1 GiB", 2**30),
        ("1,000,000", 10**6),
        (1e8, 10**8),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_a_config_as_json(load):
    settings = {"name": "Größe 🌾", "sources": [{"path": "a"}], "output": {"path": "out"}}
    assert load(json.dumps(settings, indent="\t")).name == "Größe 🌾"


def test_overrides(load):
    config = load(
        CLEAN,
        "sources.web.en.weight=0.5",
        "sources.no.path=[a, b]",
        "tokenizer.train.pattern=[a-z]+|.",
        "output.begin_token=null",
        r"sources.no.delimiter=\t",
    )
    assert config.sources[1].delimiter == "\t"
    assert (config.sources[0].weight, config.sources[1].path, config.sources[1].hub) == (0.5, ["a", "b"], None)
    assert (config.tokenizer.load, config.tokenizer.train.pattern, config.output.begin_token) == (
        None,
        "[a-z]+|.",
        None,
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "shard_tokens",
            "shard_tokns",
            r"c.yaml, line 10: output.shard_tokns: no such key. Did you mean 'shard_tokens'\?",
        ),
        ("  shard_tokens: 1e8", "shard_tokens: 1e8", r"Did you mean output.shard_tokens\?"),
        ("weight: 0.7", "wieght: 0.7", r"line 4: sources.web.en.wieght: .*'weight'"),
        ("1e8", "lots", "line 10: output.shard_tokens: 'lots' is not a whole number"),
        ("1e8", "none", "For no value, write null"),
        ("shard_tokens: 1e8", "begin_token: false", "Write null for no token"),
        ("load: gpt2", "train: {special_tokens: '<s>,</s>'}", "several tokens as a list"),
        ("load: gpt2", "train: {special_tokens: [[PAD]]}", "in quotes"),
        ("  path: out\n  shard_tokens: 1e8", "path: out", r"sources.path or output.path\?"),
        ("1e8", "3B", "less than or equal to 2147483647"),
        ("shard_tokens: 1e8", "format: lmc", "Did you mean 'llmc'"),
        ("shard_tokens: 1e8", "path: again", "line 10: this key is given twice"),
        ("  load", "\tload", "line 7: not valid YAML"),
        ("    weight: 0.7\n", "", "'web.en' has no weight"),
        ("  path: out\n", "", "output.path: this key is required"),
        ("load: gpt2", "train: {alphabet_limit: 5}", "needs `model: characters`"),
        (
            "shard_tokens: 1e8",
            "storage: {endpoint_url: 'http://me:secret@host'}",
            "keep credentials in the environment",
        ),
        ("1e8", "[" * 5000 + "]" * 5000, "deep"),
        ("1e8", "&a [*a]", "deep"),
    ],
)
def test_a_mistake_gets_one_message(load, old, new, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        load(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    ("override", "message"),
    [("sources.wbe.en.weight=1", "'web.en'|web.en"), ("seed", "KEY=VALUE"), ("sede=1", "as overridden.*'seed'")],
)
def test_a_wrong_override(load, override, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        load(CLEAN, override)


def test_the_manual_has_every_key():
    def keys(model):
        fields = model.model_fields if model else {}
        return {field.alias or name for name, field in fields.items()}.union(
            *(keys(section_in(field.annotation)) for field in fields.values())
        )

    assert keys(shardmill.Config) <= set(
        re.findall(
            r"\w+",
            " ".join(
                re.findall(
                    r"`[^`\n]+`",
                    "".join(
                        (ROOT / f"docs/{name}.md").read_text() for name in ("config", "curation", "chat", "mixtures")
                    ),
                )
            ),
        )
    )


def test_what_is_imported(job):
    job.run()
    program = f"""
import sys, shardmill, shardmill.cli
print(sorted({{"ray", "numba", "torch", "numpy", "pydantic"}} & set(sys.modules)))
shardmill.Windows(shardmill.open_shards({str(job.out)!r}), 99, last="pad", position_ids=True)[-1]
print(sorted({{"ray", "numba", "torch"}} & set(sys.modules)))"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n[]\n"


@pytest.mark.parametrize("model", ["characters", "words"])
def test_a_model_that_can_lack_a_token_gets_unk_by_default(job, model):
    job.run(tokenizer={"train": {"model": model, "vocab_size": 500}}, sources={"path": job.corpus, "max_documents": 50})
    assert "unk" in shardmill.Tokenizer.load(job.out).roles
