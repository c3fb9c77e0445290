"""Which documents hold an evaluation item."""

import json

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill.curation.items import grams_of
from support.curation import as_texts, page, plain_words, removed_rows, write_jsonl

BITS = st.sampled_from("a|B|c|é|E\u0301|it's|1|2|12|中|文|.|-|_|\"| | |\n|\t".split("|"))  # noqa: SIM905
TEXTS = st.lists(st.lists(BITS, max_size=40).map("".join), min_size=1, max_size=6)


@given(TEXTS)
def test_grams_are_equal_just_where_their_words_are(texts):
    found, bounds = grams_of(as_texts(texts), [4, 8])
    own = [
        [tuple(one[at : at + n]) for n in (4, 8) for at in range(len(one) - n + 1)] for one in map(plain_words, texts)
    ]
    expected = [gram for grams in own for gram in grams]
    assert np.diff(bounds).tolist() == list(map(len, own))
    assert len(set(found.tolist())) == len(set(expected)) == len(set(zip(found.tolist(), expected, strict=True)))


@given(TEXTS)
def test_escapes_change_no_gram(texts):
    for spell in (json.dumps, repr, lambda text: json.dumps(json.dumps(text))):
        assert (
            grams_of(as_texts(list(map(spell, texts))), [2])[0].tolist() == grams_of(as_texts(texts), [2])[0].tolist()
        )


@pytest.fixture
def removed(job, tmp_path):
    """Which of some texts go."""

    def run(items, texts, **keys):
        path = write_jsonl(tmp_path / "set.jsonl", items) if isinstance(items, list) else items
        source = {"path": write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])}
        found = shardmill.curate(job.config(source, decontaminate=[{"name": "set", "path": path, **keys}]))
        run.summary = found["curation"]["evaluations"]["set"]
        return [row["row"] for row in removed_rows(job.out)] if found["curation"]["removed"] else []

    return run


@pytest.mark.parametrize("saved", [False, True])
def test_every_split_but_train_is_matched(removed, tmp_path, saved):
    splits = {name: [{"text": page(name, 20)}] for name in ("train", "validation", "test")}
    (folder := tmp_path / "set").mkdir()
    if saved:
        datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
            folder
        )
    for name, rows in {} if saved else splits.items():
        write_jsonl(folder / f"{name}.jsonl", rows)
    texts = [rows[0]["text"] for rows in splits.values()]
    assert (removed(folder, texts), removed(folder, texts, split="train")) == ([1, 2], [0])


@pytest.mark.parametrize("keys", [{"template": "{q}\n{a}"}, {"prompt": "q", "completion": "a"}])
def test_a_question_is_found_without_its_answer(removed, keys):
    items = [{"q": page(1, 12), "a": page(2, 90)}, {"q": page(3, 30), "a": "the Battle of Hastings in England"}]
    texts = [f"{page(1, 12)} It is 510.", page(2, 90), "He fell at the Battle of Hastings in England.", page(3, 30)]
    assert removed(items, texts, **keys) == [0, 1, 3]


def test_and_with_its_choices_in_any_form(removed):
    choices = [page(at, 5) for at in range(4)]
    items = [
        {"q": page(9, 13), "choices": ["oxygen", "argon"]},
        {"q": "Which of the following is true?", "choices": choices},
    ]
    lettered = "\n".join(f"{letter}. {one}" for letter, one in zip("ABCD", choices[::-1], strict=True))
    texts = [
        page(9, 13),
        f"{page(9, 13)}\n(B) argon (A) oxygen",
        f"{items[1]['q']}\n{lettered}",
        items[1]["q"],
        choices[0],
    ]
    assert removed(items, texts, template="{q} {choices}") == [0, 1, 2]


def test_short_items_are_matched_whole_and_stock_wording_not_at_all(removed):
    opening = "Which of the following statements is true"
    items = ["Who wrote the novel Silver Harbour?", f"{opening} about the cell?", f"{opening}?", "What is love?", None]
    texts = [
        f"Quiz: {items[0]} Ida Marsh.",
        "She wrote the novel Silver Harbour.",
        f"{opening} about the moon?",
        *items[1:4],
    ]
    assert removed([{"text": one} for one in items] + [{"other": 1}], texts) == [0, 3]
    assert [removed.summary[key] for key in ("items", "too_short", "found", "without_text")] == [4, 2, 2, 2]


@pytest.mark.parametrize("count", [5, 300])
def test_an_instruction_that_the_items_share_counts_for_nothing(removed, count):
    instruction = page("instruction", 40)
    items = [{"text": f"{instruction} {page(at, 12)}"} for at in range(count)]
    texts = [instruction, f"{instruction} {page('other', 12)}", page(3, 12), items[4]["text"]]
    assert removed(items, texts) == [2, 3]
