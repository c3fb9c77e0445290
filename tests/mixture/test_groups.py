"""`group_by` and `temperature`, by the shares that come out."""

from collections import Counter

import pytest

import shardmill
from support.jobs import cli, hashes, result
from support.tagged import is_sound, pages, rows_in, tokens_by, write_rows

ROWS = pages(3000)
LONGEST = 150  # tokens of a page


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    path = write_rows(tmp_path_factory.mktemp("web"), ROWS)
    return {"name": "web", "path": path, "id_column": "id", "group_by": "topic"}


def phase(name, tokens, **weights):
    return {"name": name, "tokens": tokens, "weights": {key.replace("_", "/"): one for key, one in weights.items()}}


@pytest.mark.parametrize("setting", ["seed=1", "output.shuffle=false", "output.pack=256"])
def test_phases_give_groups_their_shares_and_the_loader_finds_them(job, web, small_units, setting):
    phases = [phase("first", 40_000, web_science=2, web_adult=0, web=2), phase("last", 9_000, web_software=2, web=1)]
    manifest = job.run(setting, "output.shard_tokens=4096", sources=web, phases=phases, holdout={"share": 0.03})
    first, last = (tokens_by(rows_in(job.out, phase=name), "group") for name in ("first", "last"))
    assert first["science"] == pytest.approx(20_000, abs=LONGEST)
    assert first["adult"] == 0
    assert first["news"] / first["software"] == pytest.approx(3, rel=0.3)
    assert last["software"] == pytest.approx(6_000, abs=LONGEST)
    assert set(last) == {"news", "science", "software", "adult"}
    rows, everything = rows_in(job.out, "all"), shardmill.open_shards(job.out, "all")
    assert len({(row["id"], row.get("start")) for row in rows}) == len(rows)
    assert manifest["sources"]["web"]["groups"] == tokens_by(rows, "group")
    for split in ("train", "val"):
        own = [row for row in rows_in(job.out, split) if row["group"] == "science"]
        expected = [token for row in own for token in everything[row["position"] :][: row["length"]].tolist()]
        assert shardmill.open_shards(job.out, split, source="web/science")[:].tolist() == expected != []
    assert is_sound(job.out)


def test_each_row_is_read_once(job, web, small_units):
    seen = Counter()
    source = web | {"filters": [lambda row: seen.update([row["id"]]) or True], "max_removed_share": 1}
    job.run(sources=source, phases=[phase("all", 4_000, web_science=1, web=1)])
    assert set(seen.values()) == {1}


def test_temperature_sets_shares_from_sizes_and_repeats_only_the_small(job, web):
    sizes = job.run(sources=web)["sources"]["web"]["groups"]
    shares = {name: size**0.3 / sum(one**0.3 for one in sizes.values()) for name, size in sizes.items()}
    largest = job.run(sources=web | {"temperature": 0.3})
    assert largest["sources"]["web"]["groups"]["adult"] == pytest.approx(sizes["adult"], abs=LONGEST)
    more = job.run("output.total_tokens=150k", sources=web | {"temperature": 0.3, "max_epochs": 3})
    for manifest in (largest, more):
        expected = {name: share * manifest["tokens"] for name, share in shares.items()}
        assert manifest["sources"]["web"]["groups"] == pytest.approx(expected, abs=2 * LONGEST)
    counts = Counter((row["group"], row["id"]) for row in rows_in(job.out, "all"))
    assert {group for (group, _), count in counts.items() if count > 1} >= {"adult"}
    assert all(count == 1 for (group, _), count in counts.items() if group == "news")
    with pytest.raises(shardmill.ShardmillError, match=r"Source web/adult has [\d,]+ tokens, .* max_epochs to"):
        job.run("output.total_tokens=150k", sources=web | {"temperature": 0.3})


def test_a_thousand_groups_work_and_each_gives_validation_up_to_its_limit(job, tmp_path):
    rows = [row | {"language": f"l{at % 1000}"} for at, row in enumerate(pages(20_000, size=4))]
    source = {"name": "web", "path": write_rows(tmp_path / "in", rows), "group_by": "language", "temperature": 0}
    job.run("output.total_tokens=50k", sources=source, holdout={"share": 0.4, "max_tokens": 40})
    trained, held_out = (tokens_by(rows_in(job.out, split), "group") for split in ("train", "val"))
    assert len(trained) == 1000
    longest = max(row["length"] for row in rows_in(job.out))
    assert all(abs(tokens - 50) < longest for tokens in trained.values())
    assert len(held_out) > 990
    assert max(held_out.values()) <= 40
    with pytest.raises(shardmill.ShardmillError, match="over 10,000 groups, which is the limit"):
        job.run(sources=source | {"group_by": "id"})


@pytest.mark.parametrize("weight", [0, 1])
def test_an_unknown_group_is_refused(job, web, weight):
    phases = [phase("all", 5_000, web_sciense=weight, web=1)]
    with pytest.raises(shardmill.ShardmillError, match=r"web/sciense, and source web has no such group.*science"):
        job.run(sources=web, phases=phases)
    assert "no such group" in result("plan", job.file(web, phases=phases))["warnings"][0]
    with pytest.raises(shardmill.ShardmillError, match="Give source web a `group_by`"):
        job.run(sources=web | {"group_by": None}, phases=phases)


def test_an_append_counts_each_groups_epochs(job, web):
    size = job.run(sources=web)["sources"]["web"]["groups"]["adult"]
    first, source = phase("first", 2 * size, web_adult=1, web=1), web | {"max_epochs": 2}
    job.run("output.validation_shards=0", sources=source, phases=[first])
    options = {"sources": source, "out": job.out, "append": True}
    with pytest.raises(shardmill.ShardmillError, match=r"Source web/adult has .* max_epochs to 2.5"):
        job.run("output.validation_shards=0", phases=[phase("late", 3 * size - 400, web_adult=1, web=1)], **options)
    job.run("output.validation_shards=0", phases=[phase("late", size, web_adult=1, web=1)], **options)
    counts = Counter((row["group"] == "adult", row["id"]) for row in rows_in(job.out))
    assert {(is_adult, count) for (is_adult, _), count in counts.items()} == {(False, 1), (True, 1), (True, 2)}
    assert is_sound(job.out)


def test_engines_agree_mending_restores_and_the_report_names_groups(job, web, small_units, shared_ray):
    source = web | {"rank_by": "score", "repeat": "3 * percentile", "keep_columns": ["score", "id"]}
    phases = [phase("all", 60_000, web_science=1, web=1)]
    on_ray = job.run("execution.engine=ray", sources=source, phases=phases)
    manifest = job.run(sources=source, phases=phases)
    assert hashes(on_ray) == hashes(manifest)
    scores = {row["id"]: str(row["score"]) for row in ROWS}
    assert all((row["score"], row["input_id"]) == (scores[row["id"]], row["id"]) for row in rows_in(job.out))
    for file in (manifest["shards"][0]["files"][0], manifest["shards"][1]["files"][-1]):
        (job.out / file["path"]).unlink()
    assert job.run(sources=source, phases=phases, out=job.out)["shards"] == manifest["shards"]
    assert "web/science" in cli("inspect", job.out)
    cli("report", job.out)
    assert "web/science" in (job.out / "report.html").read_text()
