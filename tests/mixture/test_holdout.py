"""Nothing that belongs together lies on both sides of the validation split."""

import pytest

from shardmill import ShardmillError
from support.chat import talk
from support.curation import page, write_jsonl
from support.jobs import index_of, write_parquet

CHATML = ["tokenizer.chat_template=chatml", "tokenizer.add_special_tokens=[<|im_start|>, <|im_end|>]"]


def sides(job, *overrides, **settings):
    """The rows that are validated on, and those that are trained on."""
    shards = job.run(*overrides, **settings)["shards"]
    rows = index_of(job.out)
    return [{row["row"] for row in rows if shards[row["shard"]]["split"] == split} for split in ("val", "train")]


@pytest.mark.parametrize("others", [{}, {"dedup": "exact"}])
def test_a_filter_that_rewrites_moves_no_document(job, tmp_path, others):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{page(at, 20)} me{at}@host.org"} for at in range(100)])
    plain = sides(job, sources={"path": file}, holdout={"share": 0.2})
    assert sides(job, sources={"path": file, "filters": ["mask_pii"]}, holdout={"share": 0.2}, **others) == plain
    assert 10 < len(plain[0]) < 30


def test_the_answers_to_one_prompt_stay_together(job, tmp_path):
    rows = [{"m": [{"role": "system", "content": str(at)}, *talk(page(at // 4, 9), page(at, 9))]} for at in range(200)]
    source = {"path": write_jsonl(tmp_path / "a.jsonl", rows), "messages": "m"}
    held, trained = sides(job, *CHATML, sources=source, holdout={"share": 0.3}, tokenizer={"load": job.tokenizer})
    assert len(held) > 20 and {at // 4 for at in held}.isdisjoint(at // 4 for at in trained)


def test_by_a_column_in_the_sources_that_have_it(job, tmp_path):
    texts = [page(at, 9) for at in range(200)]
    lines = write_jsonl(tmp_path / "a.jsonl", [{"text": text, "site": at // 4} for at, text in enumerate(texts)])
    (table := tmp_path / "a.csv").write_text("text,site\n" + "".join(f"b{at},{at // 4}\n" for at in range(200)))
    holdout = {"share": 0.3, "by": "site"}
    held, trained = sides(job, sources=[{"path": lines}, {"path": table}], holdout=holdout)
    assert len(held) > 20 and {at // 4 for at in held}.isdisjoint(at // 4 for at in trained)
    without = {"path": write_parquet(tmp_path / "a.parquet", texts)}
    assert (
        sides(job, sources=[without, {"path": lines}], holdout=holdout)[0]
        == held | sides(job, sources=without, holdout={"share": 0.3})[0]
    )
    with pytest.raises(ShardmillError, match="no source's first rows have that column"):
        job.run(sources=without, holdout=holdout)


@pytest.mark.parametrize("shard_tokens", [256, 4096])
@pytest.mark.parametrize("repeats", [[], ["output.total_tokens=150k", "sources.0.max_epochs=9"]])
def test_the_pieces_of_a_packed_document_stay_together(job, tmp_path, shard_tokens, repeats):
    file = write_parquet(tmp_path / "a.parquet", [page(at, 100 + 7 * at) for at in range(40)])
    held, trained = sides(
        job, "output.pack=256", f"output.shard_tokens={shard_tokens}", *repeats, sources={"path": file}
    )
    assert held and held.isdisjoint(trained) and len(held | trained) == 40
