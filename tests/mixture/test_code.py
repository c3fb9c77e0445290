"""`join` and `fim`, by the documents that come out."""

import re
from collections import Counter, defaultdict

import pytest

import shardmill
from support.jobs import hashes, library, result
from support.tagged import SPECIALS, is_sound, repositories, rows_in, write_rows

ROWS = repositories(300)
JOIN = {"by": "repo", "order_by": "path", "header": "<repo_name>{repo}", "each": "<file_sep>{path}\n{content}"}


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    path = write_rows(tmp_path_factory.mktemp("code"), ROWS)
    return {"name": "code", "path": path, "column": "content", "id_column": "id"}


@pytest.fixture
def job(job):
    job.tokenizer = {"load": job.tokenizer, "add_special_tokens": SPECIALS}
    return job


def spelt(out, split="all"):
    """Each document's row and text, in which only real special tokens have the form ⟨name⟩."""
    stream, tokenizer = shardmill.open_shards(out, "all"), library(out / "tokenizer")
    names = {tokenizer.token_to_id(one): f"⟨{one[1:-1]}⟩" for one in SPECIALS}
    for row in rows_in(out, split):
        text, plain = "", []
        for token in stream[row["position"] + 1 : row["position"] + row["length"]].tolist():
            text, plain = (
                (text + tokenizer.decode(plain) + names[token], []) if token in names else (text, [*plain, token])
            )
        yield row, text + tokenizer.decode(plain)


def unmoved(text):
    text = re.sub("⟨fim_prefix⟩⟨fim_suffix⟩([^⟨]*)⟨fim_middle⟩([^⟨]*)", r"\2\1", text)
    return re.sub("⟨fim_prefix⟩([^⟨]*)⟨fim_suffix⟩([^⟨]*)⟨fim_middle⟩([^⟨]*)", r"\1\3\2", text)


def joined(rows):
    found = defaultdict(str)
    for row in sorted(rows, key=lambda row: row["path"]):
        found[row["repo"]] += f"⟨file_sep⟩{row['path']}\n{row['content']}"
    return sorted(f"⟨repo_name⟩{repo}{files}" for repo, files in found.items())


def test_fim_loses_no_text_and_differs_between_copies(job, code):
    job.run(sources=code | {"fim": {"rate": 0.6, "spm_rate": 0.25}, "repeat": 2})
    found, contents = list(spelt(job.out, "train")), {row["id"]: row["content"] for row in ROWS}
    assert all(unmoved(text) == contents[row["id"]] for row, text in found)
    moved = [text for _, text in found if text.startswith("⟨fim_prefix⟩")]
    assert len(moved) / len(found) == pytest.approx(0.6, abs=0.04)
    assert sum(text.startswith("⟨fim_prefix⟩⟨fim_suffix⟩") for text in moved) / len(moved) == pytest.approx(
        0.25, abs=0.05
    )
    assert len(set(moved)) > 0.99 * len(moved)
    assert is_sound(job.out)


def test_a_repository_is_one_document_on_one_side_after_filters_and_dedup(
    job, code, tmp_path, small_units, monkeypatch
):
    monkeypatch.setattr("shardmill.engines.exchange.MOST_DIRECT", 3)
    copies = [row | {"id": f"fork-{row['id']}", "repo": "fork"} for row in ROWS[:20]]
    source = code | {
        "path": write_rows(tmp_path / "in", ROWS + copies),
        "join": JOIN,
        "where": "path != '1.py'",
        "fim": {},
    }
    manifest = job.run(sources=source, dedup="exact", holdout={"share": 0.1})
    kept = [row for row in ROWS if row["path"] != "1.py"]
    assert sorted(unmoved(text) for _, text in spelt(job.out)) == joined(kept)
    assert 15 < len(rows_in(job.out, "val")) < 45
    counts = manifest["sources"]["code"]
    assert (counts["rows"], counts["documents"], counts["skipped"]["joined"]) == (len(ROWS) + 20, 300, len(kept) - 300)
    stream, inputs = shardmill.open_shards(job.out, "all"), ROWS + copies
    files = [(row, one) for row in rows_in(job.out, "all") for one in row["files"]]
    assert sorted(one["id"] for _, one in files) == sorted(row["id"] for row in kept)
    for row, one in files:
        assert inputs[int(one["file"][-9]) * -(-len(inputs) // 3) + one["row"]]["id"] == one["id"]
        text = stream.tokenizer.decode(stream[row["position"] + one["start"] :][: one["length"]])
        assert text.startswith("<file_sep>")
        assert f"{one['id'].rpartition('/')[2]}.py\n" in text
    assert is_sound(job.out)


def test_a_giant_repository_is_divided_and_read_a_part_at_a_time(job, code, monkeypatch):
    source = code | {"join": JOIN | {"by": "everything", "order_by": "id", "header": ""}}
    source |= {"path": write_rows(job.folder / "in", [row | {"everything": "one"} for row in ROWS])}
    monkeypatch.setattr("shardmill.parts.joins.MOST_JOINED_BYTES", 20_000)
    held = hashes(job.run(sources=source))
    for module in ("parts.joins", "engines.exchange"):
        monkeypatch.setattr(f"shardmill.{module}.HELD_BYTES", 15_000)
    assert hashes(job.run(sources=source)) == held
    rows = sorted(rows_in(job.out, "all"), key=lambda row: row["id"])
    assert len(rows) > 10
    assert [one["id"] for row in rows for one in row["files"]] == sorted(row["id"] for row in ROWS)


@pytest.mark.parametrize("setting", ["output.end_token=eos", "output.pack=64"])
def test_joined_shards_are_mended_appended_to_and_foreseen(job, code, tmp_path, setting):
    source = code | {"join": JOIN, "fim": {}, "repeat": "1 + (repo LIKE '%7')::INT", "group_by": "length(repo)"}
    source |= {"path": write_rows(tmp_path / "in", ROWS)}
    settings, first = (setting, "output.shard_tokens=8192"), {"name": "first", "tokens": 40_000}
    manifest = job.run(*settings, sources=source, phases=[first])
    for shard in manifest["shards"][1:4]:
        (job.out / shard["files"][0]["path"]).unlink()
    assert job.run(*settings, sources=source, phases=[first], out=job.out)["shards"] == manifest["shards"]
    assert is_sound(job.out)
    write_rows(tmp_path / "in", later := repositories(50, seed=1), 1, "zlater")
    manifest = job.run(*settings, sources=source, phases=[first, {"name": "rest"}], out=job.out, append=True)
    assert is_sound(job.out)
    begun = Counter(row["id"].partition("/")[0] for row in rows_in(job.out) if not row.get("start"))
    held_out = {row["id"].partition("/")[0] for row in rows_in(job.out, "val")}
    names = {row["repo"][1:] for row in ROWS + later} - held_out
    assert begun == {name: 1 + name.endswith("7") for name in names}
    planned = result("plan", job.file(source), setting)["sources"]["code"]["tokens"]
    assert planned == pytest.approx(manifest["sources"]["code"]["tokens"], rel=0.08)


def test_ray_joins_alike(job, code, small_units, shared_ray):
    source = code | {"join": JOIN, "fim": {}, "max_documents": 500}
    assert hashes(job.run("execution.engine=ray", sources=source)) == hashes(job.run(sources=source))
    assert sum(len(row["files"]) for row in rows_in(job.out, "all")) == 500


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"fim": {"middle": "<mid>"}}, "`fim` needs '<mid>', which is no special token"),
        ({"join": JOIN | {"header": "<repo_nam>{repo}"}}, "`join` writes <repo_nam>, which is no special token"),
        ({"join": JOIN | {"each": "{path}"}}, "join.each must have {content} once"),
        ({"join": JOIN | {"by": "repository"}}, "no column 'repository'"),
        ({"join": {"order_by": "path"}}, "join.by"),
    ],
)
def test_a_bad_key_gets_one_error(job, code, keys, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        job.run(sources=code | keys)


def test_a_repository_is_held_out_by_a_column_that_its_files_share(job, tmp_path):
    rows = [row | {"owner": f"owner {int(row['repo'][3:]) % 30}"} for row in ROWS]
    source = {"path": write_rows(tmp_path / "in", rows), "column": "content", "keep_columns": ["owner"]}
    job.run(sources=[source | {"join": JOIN}, source], holdout={"share": 0.3, "by": "owner"})
    sides = [{(row["source"], row["owner"]) for row in rows_in(job.out, split)} for split in ("val", "train")]
    assert len(sides[0]) + len(sides[1]) == 60
    assert sides[0] and not {owner for _, owner in sides[0]} & {owner for _, owner in sides[1]}
    with pytest.raises(shardmill.ShardmillError, match=r"with the repo 'r0-\d+' .* differ in holdout\.by"):
        job.run(sources=source | {"join": JOIN}, holdout={"by": "path"})


def test_dedup_against_a_joined_output_knows_all_its_files(job, code):
    job.run(sources=code | {"join": JOIN}, dedup="exact")
    later = job.run(sources=[code, {"path": job.corpus}], dedup={"method": "exact", "against": [job.out]})
    assert later["sources"]["code"]["skipped"] == {"duplicate:earlier": len(ROWS)}


def test_floats_order_the_files_and_nan_joins_none(job, tmp_path):
    keys = [(1.0, 1e22), (1.0, 2e-5), (1.0, 3.0), (1.0, 1e-7), (float("nan"), 1.0), (float("nan"), 2.0)]
    rows = [{"repo": repo, "rank": rank, "text": text} for (repo, rank), text in zip(keys, "dbcaef", strict=True)]
    job.run(sources={"path": write_rows(tmp_path / "in", rows), "join": {"by": "repo", "order_by": "rank"}})
    assert sorted(text for _, text in spelt(job.out)) == ["a\nb\nc\nd\n", "e\n", "f\n"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"join": {"by": "repo", "each": "{content}<|endoftext|>"}}, "which parts the documents"),
        ({"fim": {"prefix": "<|endoftext|>"}}, "which parts the documents"),
        ({"rank_by": "length(path)", "repeat": "CASE WHEN percentile > 90 THEN 2 ELSE 1 END"}, "write 0.9 for 90"),
        ({"repeat": "2 * percentile"}, "set `rank_by`"),
        ({"repeat": "1 + duplicates"}, "set `dedup`"),
    ],
)
def test_a_recipe_that_cannot_do_what_it_says_is_refused(job, code, keys, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        job.run(sources=code | keys)


@pytest.mark.parametrize("keys", [{}, {"join": {"by": "repo", "each": "{content}"}}])
@pytest.mark.parametrize("pack", ["null", 50])
def test_search_finds_what_fim_has_cut(job, code, keys, pack):
    job.run(f"output.pack={pack}", sources=code | keys | {"fim": True})
    for row in ROWS[:8]:
        (found,) = result("search", job.out, row["content"])["matches"]
        assert found["id"] == row["id"]
