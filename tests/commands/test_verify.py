"""Each kind of damage is caught, named, and mended by running the job again."""

import json
import shutil
from dataclasses import asdict

import pytest

from shardmill.commands.verify import verify
from shardmill.engines import make_engine
from shardmill.output.files import File
from shardmill.parts.encoding import UnitEncoder
from shardmill.storage import locate
from support.jobs import command, index_of, snapshot, write_parquet

ONE, TWO = "data_train_000001.bin", "data_train_000002.bin"


def edit(file, change):
    file.write_bytes(change(file.read_bytes()))


def flip(data, at=5000):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def swap(out):
    for old, new in ((ONE, "held"), (TWO, ONE), ("held", TWO)):
        (out / old).rename(out / new)


DAMAGE = {
    "a flipped bit": (lambda out: edit(out / ONE, flip), [ONE]),
    "a cut file": (lambda out: edit(out / ONE, lambda data: data[:-4]), [ONE]),
    "a missing file": (lambda out: (out / TWO).unlink(), [TWO]),
    "swapped shards": (swap, [ONE, TWO]),
    "a damaged index": (
        lambda out: edit(out / "index/000001.parquet", lambda data: flip(data, 99)),
        ["index/000001.parquet"],
    ),
    "the wrong tokenizer": (
        lambda out: edit(out / "tokenizer/tokenizer.json", lambda data: data.replace(b"{1,3}", b"{1,2}")),
        ["tokenizer/tokenizer.json"],
    ),
}


def problems(out, **options):
    return {one["file"]: one["problem"] for one in verify(locate(out), make_engine("inline"), **options)["problems"]}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_only_that_is_mended(job, kind, small_units, monkeypatch):
    settings = {"tokenizer": {"train": {"vocab_size": 500}}, "out": (out := job.folder / "out")}
    job.run("output.shuffle=false", **settings)
    clean, untouched = snapshot(out), (out / "data_val_000000.bin").stat().st_ino
    damage, files = DAMAGE[kind]
    damage(out)
    assert list(problems(out)) == files

    encoded, encode = [], UnitEncoder.encode
    monkeypatch.setattr(
        UnitEncoder, "encode", lambda *arguments, **options: encoded.append(1) or encode(*arguments, **options)
    )
    job.run("output.shuffle=false", **settings)
    assert snapshot(out) == clean
    assert (out / "data_val_000000.bin").stat().st_ino == untouched
    assert len(encoded) <= 4 * len(files) or "index" in kind
    assert problems(out) == {}


def forge(out, name, change):
    """Damage that the manifest's hash agrees with."""
    edit(out / name, change)
    manifest = json.loads((out / "manifest.json").read_text())
    for shard in manifest["shards"]:
        shard["files"] = [
            asdict(File.holding(name, (out / name).read_bytes())) if file["path"] == name else file
            for file in shard["files"]
        ]
    (out / "manifest.json").write_text(json.dumps(manifest))


def put(token, at=1024 + 4 * 77):
    return lambda data: data[:at] + token.to_bytes(4, "little") + data[at + 4 :]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (put(1000), "outside the vocabulary"),
        (put(998), "lies inside a document"),
        (lambda data: data.replace((998).to_bytes(4, "little"), bytes(4), 1), "is not there"),
        (put(3, at=4), "header"),
        (put(1), "is not tokenizers's encoding of"),
    ],
)
def test_what_a_hash_cannot_show(job, change, problem):
    job.run()
    forge(job.out, "data_val_000000.bin", change)
    assert problem in problems(job.out, against_source=10_000)["data_val_000000.bin"]


@pytest.mark.parametrize("separators", [[], ["begin_token=null", "end_token=auto"], ["end_token=auto"]])
def test_a_stray_separator_with_a_word_level_tokenizer(job, separators):
    words = {"train": {"model": "words", "special_tokens": ["<unk>", "<s>"]}}
    job.run(*(f"output.{one}" for one in separators), tokenizer=words)
    assert problems(job.out) == {}
    inside = max(index_of(job.out)[:20], key=lambda row: row["length"])["offset"] + 2
    forge(job.out, "data_val_000000.bin", put(1, at=1024 + 4 * inside))
    assert "lies inside a document" in problems(job.out)["data_val_000000.bin"]


def test_an_index_from_another_shard(job):
    job.run()
    forge(job.out, "index/000001.parquet", lambda _: (job.out / "index/000002.parquet").read_bytes())
    assert list(problems(job.out)) == ["index/000001.parquet"]


def test_the_command_fails_on_a_changed_source(job, tmp_path):
    job.run(sources={"path": shutil.copytree(job.corpus, tmp_path / "in")})
    assert "pieces match their sources" in command("verify", job.out, "--against-source", 20).stdout
    write_parquet(tmp_path / "in/part-0.parquet", ["changed"])
    done = command("verify", job.out, "--against-source", 200)
    assert (done.returncode, "part-0.parquet: this input is gone or has changed" in done.stdout) == (1, True)
    assert done.stderr.endswith("1 file(s) failed.\n")  # and no promise that running again mends it
