"""`repeat` and `rank_by`, by the copies that come out."""

import itertools
import json
from collections import Counter, defaultdict

import numpy as np
import pytest

import shardmill
from shardmill.parts.encoding import UnitEncoder
from support.jobs import hashes, result, snapshot
from support.tagged import is_sound, pages, rows_in, write_rows

ROWS = pages(3000)
BY_ID = {row["id"]: row for row in ROWS}
COPIES = {"news": 1, "science": 4, "software": 2, "adult": 0}
BY_TOPIC = "CASE topic " + " ".join(f"WHEN '{topic}' THEN {count}" for topic, count in COPIES.items()) + " END"


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return {"name": "web", "path": write_rows(tmp_path_factory.mktemp("web"), ROWS), "id_column": "id"}


@pytest.fixture
def encoded(monkeypatch):
    """How many documents were."""
    counts, encode = [], UnitEncoder.encode

    def counting(*arguments):
        counts.append(len((found := encode(*arguments)).tokens))
        return found

    monkeypatch.setattr(UnitEncoder, "encode", counting)
    return counts


def copies_in(out, **which):
    return Counter(row["id"] for row in rows_in(out, **which))


def test_copies_lie_far_apart_are_encoded_once_and_never_reach_validation(job, web, encoded):
    manifest = job.run("output.shard_tokens=5000", sources=web | {"repeat": BY_TOPIC})
    held_out, places = copies_in(job.out, split="val"), defaultdict(list)
    assert set(held_out.values()) == {1}
    wanted = {name: COPIES[row["topic"]] for name, row in BY_ID.items() if name not in held_out}
    assert copies_in(job.out) == +Counter(wanted)
    assert sum(encoded) == len(+Counter(wanted)) + len(held_out)
    counts = manifest["sources"]["web"]
    assert counts["skipped"] == {"zero_copies": list(wanted.values()).count(0)}
    assert counts["repeats"] == sum(wanted.values()) - len(+Counter(wanted))
    for row in rows_in(job.out):
        places[row["id"]].append(row["position"])
    gaps = [later - earlier for own in places.values() for earlier, later in itertools.pairwise(own)]
    assert min(gaps) > manifest["tokens"] / 5
    assert is_sound(job.out)


def test_any_beginning_of_the_stream_has_the_repeated_mixture(job, web):
    job.run("output.total_tokens=50k", sources=web | {"repeat": BY_TOPIC})
    topics = Counter(BY_ID[row["id"]]["topic"] for row in rows_in(job.out))
    assert topics["science"] / topics.total() == pytest.approx(12 / 22, abs=0.05)


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_a_fraction_follows_the_document_and_not_its_file(job, web, tmp_path, kind):
    job.run(sources=web | {"repeat": "score / 4"})
    expected = copies_in(job.out)
    assert expected.total() == pytest.approx(sum(row["score"] / 4 for row in ROWS), rel=0.03)
    assert all(abs(count - BY_ID[name]["score"] / 4) < 1 for name, count in expected.items())
    lines = map(json.dumps, ROWS[::-1])
    if kind == "csv":
        lines = ["id,text,topic,score", *(",".join(map(str, row.values())) for row in ROWS)]
    (file := tmp_path / f"web.{kind}").write_text("\n".join(lines))
    job.run("output.shuffle=false", sources=web | {"path": file, "repeat": "score / 4"})
    assert copies_in(job.out) == expected
    order = [row["id"] for row in rows_in(job.out)]
    assert all(one != other for one, other in itertools.pairwise(order))


@pytest.mark.parametrize(("rank_by", "group_by"), [("score", None), ("score", "topic"), ("floor(score)", None)])
def test_the_best_tenth_is_a_tenth_of_the_bytes(job, web, rank_by, group_by):
    source = web | {"rank_by": rank_by, "group_by": group_by, "repeat": "percentile > 0.9"}
    manifest = job.run("output.validation_shards=0", sources=source)
    kept = copies_in(job.out)
    for topic in COPIES if group_by else [None]:
        own = [row for row in ROWS if topic in (None, row["topic"])]
        share = sum(len(row["text"]) for row in own if row["id"] in kept) / sum(len(row["text"]) for row in own)
        assert share == pytest.approx(0.1, abs=0.01)
        worst = min(int(row["score"]) if "floor" in rank_by else row["score"] for row in own if row["id"] in kept)
        assert worst >= (6 if "floor" in rank_by else np.quantile([row["score"] for row in own], 0.86))
    assert set(manifest["sources"]["web"]["cutoffs"]) == {"", *(COPIES if group_by else ())}
    assert is_sound(job.out)


def test_ranks_come_from_a_sample_of_a_large_source(job, tmp_path, small_units, caplog):
    rows = [{"text": "word " * 10, "score": at * 7919 % 60_000} for at in range(60_000)]
    source = {"path": write_rows(tmp_path / "large", rows), "rank_by": "score", "repeat": "percentile > 0.5"}
    (cutoffs,) = job.run("output.total_tokens=2k", sources=source)["sources"]["source1"]["cutoffs"].values()
    assert np.abs(np.array(cutoffs) / 60_000 - np.linspace(0, 1, len(cutoffs))).max() < 0.01
    assert int(caplog.text.split(" units of source")[0].split()[-1].replace(",", "")) <= 256


def test_repeat_sees_our_count_of_duplicates_and_an_append_goes_on_with_unused_copies(job, tmp_path):
    rows = [row | {"id": f"{row['id']}/{copy}"} for at, row in enumerate(ROWS[:900]) for copy in range(1 + at % 3)]
    source = {"name": "web", "path": write_rows(tmp_path / "in", rows), "id_column": "id", "repeat": "duplicates + 1"}
    first = {"name": "first", "tokens": 30_000, "weights": {"web": 1}}
    job.run(sources=source, dedup="exact", phases=[first])
    job.run(sources=source, dedup="exact", phases=[first, {"name": "rest"}], out=job.out, append=True)
    held_out = copies_in(job.out, split="val")
    assert copies_in(job.out) == {
        f"{row['id']}/0": 1 + at % 3 for at, row in enumerate(ROWS[:900]) if f"{row['id']}/0" not in held_out
    }
    assert len({(row["id"], row["copy"]) for row in rows_in(job.out)}) == len(rows_in(job.out))
    assert is_sound(job.out)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"repeat": "3 - score"}, r"part-0.parquet, row \d+ .*`repeat` gives -\d"),
        ({"repeat": "1e6"}, "`repeat` gives 1e\\+06, and a document has from 0 to 1,000"),
        ({"repeat": "CASE WHEN score > 6 THEN 2 END"}, "`repeat` gives no number"),
        ({"repeat": "duplicates + 1"}, "no column 'duplicates'"),
        ({"repeat": "percentile"}, "no column 'percentile'"),
        ({"repeat": "random()"}, "The `repeat` of source web is refused"),
        ({"repeat": "topic"}, "which is no number"),
        ({"repeat": 2, "rank_by": "score"}, "does not use `percentile`"),
        ({"rank_by": "score"}, "there is no `repeat`"),
        ({"temperature": 0.3}, "needs `group_by`"),
        ({"group_by": "text"}, "a name of over 200 bytes"),
        ({"keep_columns": ["licence"]}, "no column 'licence'"),
    ],
)
def test_a_bad_key_gets_one_error(job, web, keys, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        job.run(sources=web | keys)


def test_five_mixtures_encode_once_share_their_validation_and_leave_only_that(job, web, tmp_path, encoded):
    work, validation, kept = tmp_path / "work", set(), []
    for at in range(5):
        source = web | {"group_by": "topic", "repeat": f"1 + (score > {at + 2})::INT" if at else "score < 6"}
        phase = {"name": "all", "tokens": 20_000 + at, "weights": {"web/science": 1 + at, "web": 3}}
        job.run(f"execution.work_dir={work}", sources=source, phases=[phase], holdout={"share": 0.02})
        validation.add(shardmill.open_shards(job.out, "val")[:].tobytes())
        kept.append(snapshot(work))
    assert sum(encoded) == len(ROWS)
    assert len(validation) == 1
    assert all(one == kept[0] for one in kept)
    reused = hashes(shardmill.open_shards(job.out).manifest)
    assert hashes(job.run(sources=source, phases=[phase], holdout={"share": 0.02})) == reused
    (work / "parts/mine.txt").write_text("mine")
    assert result("clean", work)["files"] == len(kept[0])
    assert snapshot(work) == {"parts/mine.txt": b"mine"}


def test_plan_foresees_copies_and_groups(job, web):
    source = web | {"group_by": "topic", "rank_by": "score", "repeat": "CASE WHEN percentile > 0.8 THEN 3 ELSE 0.5 END"}
    planned = result("plan", job.file(source))["sources"]["web"]
    made = job.run(sources=source)["sources"]["web"]
    assert planned["tokens"] == pytest.approx(made["tokens"], rel=0.03)
    assert planned["groups"] == pytest.approx(made["groups"], rel=0.06)
