import datetime
import json
import random
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.curation import minhash
from shardmill.curation.items import grams_of
from shardmill.curation.similarity import Method, similar_pairs
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.view import Documents
from shardmill.texts import from_bytes
from support.chat import composed, talk
from support.curation import as_texts, grams, jaccard, kept_ids, page, plain_words, removed_rows
from support.jobs import cli, hashes, index_of, result, snapshot, write_parquet

METHOD = Method("minhash", 0.8, by_source=False, has_earlier=False)


@pytest.fixture
def small_partitions(monkeypatch):
    monkeypatch.setattr("shardmill.dedup.scan.BLOCK_ROWS", 16)
    monkeypatch.setattr("shardmill.dedup.partitions.LEAST_ROWS", 40)
    monkeypatch.setattr("shardmill.engines.exchange.MOST_DIRECT", 3)


def minhash_signatures(texts):
    if isinstance(texts[0], str):
        return minhash.minhash_signatures(Documents(as_texts(texts), np.arange(len(texts)), None))
    rows = composed(texts)
    return minhash.minhash_signatures(
        Documents(rows.texts, np.arange(len(texts)), None, {CONVERSATION: rows.conversations})
    )


def twins_of(signatures, method=METHOD):
    signed = method.signed(from_bytes([bytes(one) for one in signatures]), np.zeros(len(signatures), np.int64))
    twins = [-1] * len(signatures)
    for one, other in zip(*similar_pairs(method, signed, 0, len(signatures)), strict=True):
        twins[one] = int(other) if twins[one] < 0 and twins[other] < 0 else twins[one]
    return twins


def slow_twins(signatures, method=METHOD):
    """For long texts of which few are alike."""
    twins, bands, least = [], 128 // method.band_bytes, 128 * (method.threshold + (1 - method.threshold) / 256)
    for own in signatures[:, :128]:
        equal = [own == signatures[at, :128] for at, twin in enumerate(twins)]
        alike = [
            one.sum() >= least and one[: bands * method.band_bytes].reshape(bands, -1).all(1).any() for one in equal
        ]
        twins.append(next((at for at, twin in enumerate(twins) if twin < 0 and alike[at]), -1))
    return twins


def test_a_signature_is_the_least_of_each_permutation(documents):
    texts = [text for text in documents[7:57] if "\\" not in text]
    found, bounds = grams_of(as_texts(texts), [5])
    for at, signature in enumerate(minhash_signatures(texts)[:, :128]):
        hashed = found[bounds[at] : bounds[at + 1], None].astype(np.uint32) * (minhash._FACTORS | 1) + minhash._OFFSETS
        assert signature.tolist() == [int(least) * 0x9E3779B97F4A7C15 % 2**64 >> 56 for least in hashed.min(axis=0)]


@given(st.integers(0, 10**6), st.sampled_from([0.5, 0.7, 0.8, 0.95]))
def test_matching_is_one_pass_in_order(seed, threshold):
    draw = np.random.default_rng(seed)
    signatures = draw.integers(0, 256, (16, 128), np.uint8)
    for at in range(1, 16):
        signatures[at] = np.where(
            draw.random(128) < draw.random() ** 0.2, signatures[draw.integers(at)], signatures[at]
        )
    method = METHOD._replace(threshold=threshold)
    assert twins_of(signatures, method) == slow_twins(signatures, method)


def planted(text, similarity, draw, joint):
    """The text's words with runs of others in places, until it is about so similar."""
    own = plain_words(text)
    changed, before = list(own), grams(text)
    while True:
        trial = list(changed)
        trial[draw.randrange(len(own))] = (
            chr(0x4E00 + draw.randrange(5000)) if not joint else f"w{draw.random() * 1e9:.0f}"
        )
        after = set(zip(*(trial[at:] for at in range(5)), strict=False))
        if (now := len(before & after) / len(before | after)) < similarity:
            return joint.join(changed if similarity > 0.8 else trial), now
        changed = trial


@pytest.mark.parametrize("script", ["latin", "chinese"])
def test_planted_pairs(documents, script):
    draw, texts = random.Random(0), [text for text in dict.fromkeys(documents) if len(grams(text)) > 150][:150]
    if script == "chinese":  # the same text, with a character for each word
        texts = ["".join(chr(0x4E00 + sum(map(ord, word)) * 7 % 5000) for word in plain_words(one)) for one in texts]
    for similarity, least, most in ((0.9, 0.99, 1), (0.6, 0, 0)):
        pairs = [(text, planted(text, similarity, draw, " " * (script == "latin"))[0]) for text in texts * 2]
        assert least <= np.mean([twins_of(minhash_signatures(pair))[1] == 0 for pair in pairs]) <= most


def test_what_counts_as_the_same():
    prices = "item {} costs {} and item {} costs {} in the shop"
    texts = [page(0), page(0).upper().replace(" ", " ,\n "), prices.format(1, 2, 3, 4), prices.format(5, 6, 7, 8)]
    texts += ["a + b", "a - b", "a + b", "!!!", "???"]
    assert twins_of(minhash_signatures(texts)) == [-1, 0, -1, -1, -1, -1, 4, -1, -1]


def test_a_short_text_goes_only_for_its_own_words_and_signs():
    texts = [f"Solve the equation for x: x {one} = 0" for one in ("+ 5", "- 5", "+ 6", "+  5,")]
    texts += [f"{page(0, 45)} {last}" for last in ("yes", "no", "YES!")]
    assert twins_of(minhash_signatures(texts)) == [-1, -1, -1, 0, -1, -1, 4]


def kept_count(texts):
    return twins_of(minhash_signatures(texts)).count(-1)


@pytest.mark.parametrize("header", [90, 200, 2000])
@pytest.mark.parametrize("body", ["def f{0}(x): return g{0}(x)", "LIMIT = {0}"])
def test_files_under_one_licence_stay(header, body):
    files = [f"# {page('licence', header)}\n{body.format(at)}" for at in range(200)]
    assert kept_count([page("licence", header)] * 40 + files + files[:9]) == 201


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M", "%A, %B %d, %Y at %I:%M %p", "<b>%d %b %Y</b>", "%m/%d/%y"])
def test_pages_that_differ_in_a_date_go(form):
    dates = [datetime.datetime(2019, 1, 1) + datetime.timedelta(7.3 * at) for at in range(300)]
    assert (
        kept_count(
            [f"{page(1, 150)} Updated {date:{form}}. {page(2, 150)} Seen by {at}." for at, date in enumerate(dates)]
        )
        == 1
    )


def test_boilerplate_makes_no_copies_and_hides_none():
    texts = [f"{page('shared', 100)} {page(at, 25)}" for at in range(20_000)]
    assert kept_count(texts) > 0.999 * len(texts)
    longer = [f"{page('shared', 300)} {page(at, 200)}" for at in range(500)]
    assert 500 <= kept_count(longer + [f"{text} more" for text in longer[-100:]]) <= 501


def test_conversations_are_copies_only_if_both_sides_are():
    def chat(system, asked, answered):
        return [{"role": "system", "content": page(system, 400)}, *talk(asked, answered)]

    asked, answered = page("asked", 600), page("answered", 60)
    chats = [chat(0, page(at, 15), page(-at, 15)) for at in range(1, 21)]
    chats += [chat(0, asked, answered), chat(0, asked, page(0, 60)), chat(0, page(0, 60), answered)]
    chats += [chat(0, f"{asked} {page(at, 5)}", "Yes.") for at in range(3)]  # questions about one passage
    chats += [chat(system, "Is it so?", "Yes.") for system in (1, 2)]
    copies = [chat(1, f"{asked} please", answered), chats[3]]
    assert twins_of(minhash_signatures(chats + copies)) == [-1] * len(chats) + [20, 3]


def test_the_partitions_change_no_verdict(job, tmp_path, request):
    draw = random.Random(0)
    texts = [f"{page(draw.randrange(3), 200)} {page(draw.randrange(150), draw.choice([0, 3, 60]))}" for _ in range(400)]
    texts += [f"{page(draw.randrange(10, 30), 100)} w{draw.randrange(20)}" for _ in range(300)]
    draw.shuffle(texts)
    source = {"path": write_parquet(tmp_path / "a.parquet", texts)}
    expected = {at: twin for at, twin in enumerate(twins_of(minhash_signatures(texts))) if twin >= 0}
    request.getfixturevalue("small_partitions")
    shardmill.curate(job.config(source, dedup={}))
    assert {row["row"]: row["matched_row"] for row in removed_rows(job.out)} == expected
    assert 300 < len(expected) < 600 and expected.keys().isdisjoint(expected.values())


@pytest.fixture
def web(tmp_path):
    """Three files in three formats: a chain of pages that each resemble the next, copies, and junk."""
    chain, draw = page("chain", 900).split(), random.Random(1)
    texts = [" ".join(chain[at : at + 200]) for at in range(0, 700, 7)] + [page(at) for at in range(100)]
    texts += [page(draw.randrange(100)) + " more" * draw.randrange(3) for _ in range(80)] + ["junk"] * 20
    draw.shuffle(texts)
    write_parquet(tmp_path / "web/a.parquet", texts[:100])
    rows = [json.dumps({"id": f"doc-{at}", "text": text}) for at, text in enumerate(texts)]
    (tmp_path / "web/b.jsonl").write_text("\n".join(rows[100:200]))
    (tmp_path / "web/c.csv").write_text("id,text\n" + "".join(f"doc-{at},{texts[at]}\n" for at in range(200, 300)))
    return texts, {"name": "web", "path": tmp_path / "web", "id_column": "id", "where": "text <> 'junk'"}


def test_a_job_keeps_what_one_pass_would(job, web, request):
    texts, source = web
    manifest, numbers = job.run(sources=source, dedup={}), [at for at, text in enumerate(texts) if text != "junk"]
    twins = slow_twins(minhash_signatures([texts[at] for at in numbers]))
    assert kept_ids(job.out) == [f"doc-{at}" for at, twin in zip(numbers, twins, strict=True) if twin < 0]
    removed = removed_rows(job.out)
    assert {row["id"]: row["matched_id"] for row in removed if row["reason"] == "duplicate"} == {
        f"doc-{at}": f"doc-{numbers[twin]}" for at, twin in zip(numbers, twins, strict=True) if twin >= 0
    }
    for row in (row for row in removed if row["reason"] == "duplicate"):
        own, twin = (
            "abc".index(row[f"{side}file"].split("/")[-1][0]) * 100 + row[f"{side}row"] for side in ("", "matched_")
        )
        assert (row["id"], row["matched_id"]) == (f"doc-{own}", f"doc-{twin}")
        assert row["score"] == pytest.approx(jaccard(texts[own], texts[twin]), abs=0.15)
    assert manifest["sources"]["web"]["funnel"] == {"read": 300, "where": 280, "duplicate": 300 - len(removed)}
    assert result("verify", job.out, "--against-source", 50)["compared_with_source"] == 50
    example = result("inspect", job.out, "--removed", "duplicate")["examples"][0]
    assert texts[int(example["matched_id"][4:])].startswith(example["matched_text"])
    assert "Examples of removed" in open(cli("report", job.out).strip()).read()  # noqa: SIM115
    for fixture in ("small_partitions", "short_stretches", "shared_ray"):
        request.getfixturevalue(fixture)
    for engine in ("inline", "ray"):
        assert hashes(job.run(f"execution.engine={engine}", sources=source, dedup={})) == hashes(manifest)
        assert removed_rows(job.out) == removed


def test_the_sample_and_the_holdout_see_no_duplicates(job, web, tmp_path, small_units):
    settings = {"tokenizer": {"train": {"vocab_size": 400}}, "holdout": {"share": 0.2}}
    manifest = job.run("output.total_tokens=20k", sources=web[1], dedup={}, **settings)
    gone = {row["id"] for row in removed_rows(job.out)}
    assert gone.isdisjoint(kept_ids(job.out))
    clean = write_parquet(tmp_path / "clean.parquet", [one for at, one in enumerate(web[0]) if f"doc-{at}" not in gone])
    assert job.run(sources={"path": clean}, **settings)["tokenizer"]["identity"] == manifest["tokenizer"]["identity"]


def two_sources(tmp_path, first, second):
    return [
        {
            "name": name,
            "id_column": "id",
            "path": write_parquet(tmp_path / f"{name}.parquet", list(map(page, own)), start),
        }
        for name, own, start in (("one", first, 0), ("two", second, 1000))
    ]


@pytest.mark.parametrize(
    ("dedup", "weight", "kept"),
    [("exact", None, [0, 1, 1001]), ({"scope": "source"}, None, [0, 1, 1000, 1001]), ({}, 0, [1000, 1001])],
)
def test_scopes(job, tmp_path, dedup, weight, kept):
    sources = two_sources(tmp_path, [1, 2, 1], [2, 3, 3])
    job.run(*["sources.one.weight=0", "sources.two.weight=1"] * (weight == 0), sources=sources, dedup=dedup)
    assert kept_ids(job.out) == [f"doc-{at}" for at in kept]


@pytest.mark.parametrize("scope", ["all", "source"])
def test_against_only_what_an_earlier_output_holds(job, tmp_path, small_partitions, scope):
    one, two = two_sources(tmp_path, range(120), [*range(200), 150])
    job.run("output.total_tokens=20k", sources=one, dedup={})
    earlier, written = job.out, {row["row"] for row in index_of(job.out)}
    assert 20 < len(written) < 100
    job.run(sources=two, dedup={"against": [earlier], "scope": scope})
    assert {row["row"] for row in index_of(job.out)} == set(range(200)) - written
    assert result("inspect", job.out, "--removed", "duplicate:earlier")["examples"][0]["matched_text"]
    with pytest.raises(ShardmillError, match="not made with `dedup: exact`"):
        job.run(sources=two, dedup={"against": [earlier], "method": "exact"})


def test_an_append_meets_what_is_there_and_can_be_mended(job, tmp_path, small_partitions):
    one, two = two_sources(tmp_path, [*range(60), 5], [*range(50, 90), 80])
    main, late = {"name": "main", "weights": {"one": 1}}, {"name": "late", "weights": {"two": 1}}
    job.run(sources=one, dedup={}, phases=[main])
    before, out = snapshot(job.out), job.out
    (tmp_path / "one.parquet").rename(tmp_path / "away")
    job.run(sources=two, dedup={}, phases=[late], out=out, append=True)
    (tmp_path / "away").rename(tmp_path / "one.parquet")
    assert kept_ids(out) == [f"doc-{at}" for at in (*range(60), *range(1010, 1040))]
    assert [row["matched_id"] for row in removed_rows(out)] == [f"doc-{at}" for at in (5, *range(50, 60), 1030)]
    whole, removed = snapshot(out), removed_rows(out)
    assert all(whole[name] == data for name, data in before.items() if name.startswith(("removed", "dedup", "data")))
    for name in ("dedup/000000.parquet", "removed/000001.parquet", "data_train_000001.bin"):
        (out / name).unlink()
    job.run(sources=[one, two], dedup={}, phases=[main, late], out=out)
    assert result("verify", out)["ok"]
    assert removed_rows(out) == removed
    assert all(snapshot(out)[name] == data for name, data in whole.items() if name.startswith(("dedup", "data")))


def test_a_changed_threshold_redoes_only_what_it_affects(job, tmp_path, caplog):
    write_parquet(tmp_path / "in/a.parquet", [page(at) for at in range(20)])
    write_parquet(tmp_path / "in/b.parquet", [page(0) + " " + page("more", 25), page(30)])
    settings = {"sources": {"path": tmp_path / "in"}, "execution": {"engine": "inline", "work_dir": tmp_path / "work"}}
    assert job.run(dedup={}, **settings)["documents"] == 21
    caplog.clear()
    assert job.run(dedup={"threshold": 0.98}, **settings)["documents"] == 22
    assert "0 units scanned, 2 reused" in caplog.text
    assert "1 units encoded, 1 reused" in caplog.text


def test_moved_input_is_the_same_job_and_changed_input_is_not(job, tmp_path):
    for folder, second in (("in", "aaa"), ("copy", "aaa"), ("other", "aab")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "a.txt").write_text(f"aaa\n{second}\nccc\n")
    settings = {"dedup": "exact", "holdout": {"share": 0.01}}
    manifest = job.run(sources={"path": tmp_path / "in"}, **settings)
    assert job.run(sources={"path": tmp_path / "copy"}, out=job.out, **settings) == manifest
    with pytest.raises(ShardmillError, match=r"a\.txt has changed"):
        job.run(sources={"path": tmp_path / "other"}, out=job.out, **settings)


@pytest.mark.parametrize("keys", [{}, {"document_per": "file"}, {"max_documents": 150}])
def test_many_small_files(job, tmp_path, keys):
    (tmp_path / "in").mkdir()
    for at in range(200):
        (tmp_path / f"in/{at:03}.txt").write_text(page(at % 130, 20))
    job.run(sources={"path": tmp_path / "in", **keys}, dedup={})
    found = [(int(row["file"][-7:-4]), int(row["matched_file"][-7:-4]), row["row"]) for row in removed_rows(job.out)]
    assert found == [(at, at - 130, 0) for at in range(130, keys.get("max_documents", 200))]


def test_on_s3(job, web, s3, small_partitions):
    local = job.run(sources=web[1], dedup={})
    assert hashes(job.run(sources=web[1], dedup={}, out=f"{s3}/first")) == hashes(local)
    with pytest.raises(ShardmillError, match=r"All were removed: \d+ by duplicate:earlier"):
        job.run(sources=web[1], dedup={"against": f"{s3}/first"}, out=f"{s3}/second")


def test_curate_writes_the_documents_with_their_columns(job, tmp_path, small_partitions, small_units):
    rows = [
        {"body": {"text": page(at % 70) + " me@host.org"}, "n": at, "odd": at if at < 60 else "x"} for at in range(100)
    ]
    rows[65] |= {"late": [1.5]}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    source = {"name": "a/b", "path": tmp_path / "in.jsonl", "column": "body.text", "filters": ["mask_pii"]}
    config = job.config(source, dedup={})
    assert shardmill.curate(config)["sources"]["a/b"]["documents"] == 70
    assert pq.read_table(job.out / "documents/a%2Fb").to_pylist() == [
        {
            "body": {"text": page(at) + " email@example.com"},
            "n": at,
            "odd": str(rows[at]["odd"]),
            "late": rows[at].get("late"),
            "duplicates": int(at < 30),
        }
        for at in range(70)
    ]
    out, whole = job.out, snapshot(job.out)
    assert len(removed_rows(out)) == result("inspect", out, "--removed")["reasons"]["duplicate"] == 30
    shutil.rmtree(out / "documents")
    shardmill.curate(config)
    assert snapshot(out) == whole
    assert result("verify", out)["documents"] == 70
    with pytest.raises(ShardmillError, match=r"dedup\.threshold was 0\.8"):
        shardmill.curate(config, "dedup.threshold=0.9")
    assert len(job.read(out, column="body.text")) == 70
    job.run(sources=two_sources(tmp_path, [3, 200], [])[0], dedup={"against": out})
    assert kept_ids(job.out) == ["doc-1"]
