"""The rule filters against datatrove's own code, given our words."""

import re

import numpy as np
import pytest
from datatrove.data import Document
from datatrove.pipeline.filters import (
    c4_filters,
    fineweb_quality_filter,
    gopher_quality_filter,
    gopher_repetition_filter,
)
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.config import filters
from shardmill.curation.rules import Rules
from shardmill.sources.ledger import Ledger
from shardmill.sources.units import Tally
from shardmill.sources.view import Documents
from support.curation import as_texts, page, sentences, words
from support.jobs import texts_of, write_parquet

WORDS = "the to of and a b ab I Mr cat cats Größe 3 14 ½ 中 文 ที่ नमस्ते e\u0301 _ 🌾 a_word_of_more_than_thirty_two_bytes"
MARKS = ". . .. ... … , : / - -- • # ' ’ \" ? ! 。 ( ) [ ] [1] [edit] { = « JavaScript"
BITS = [
    *f"{WORDS} {MARKS}".split(),
    *("Lorem ipsum", "use cookies", "It is so. ", "to be the cat of it"),
    *[" "] * 25,
    *("\n", "\n", "\n", "\n\n", "\r\n", "\t", "\u2028", "\x1c", "\xa0"),
]
_phrases = st.lists(st.lists(st.sampled_from(BITS), min_size=1, max_size=12).map("".join), min_size=1, max_size=12)
TEXT = _phrases.flatmap(lambda some: st.lists(st.sampled_from(some), min_size=1, max_size=25).map("".join))
TEXTS = st.lists(TEXT.filter(str.strip), min_size=1, max_size=8)
SHARE = st.sampled_from([None, 0.05, 0.2, 0.5, 0.9])
# For each filter: datatrove's, our settings, and for each of those datatrove's name and some values.
FILTERS = {
    "gopher_quality": (
        gopher_quality_filter.GopherQualityFilter,
        filters.GopherQuality,
        {
            "min_words": ("min_doc_words", st.sampled_from([1, 4])),
            "max_words": ("max_doc_words", st.sampled_from([None, 30])),
            "min_mean_word_length": ("min_avg_word_length", st.sampled_from([None, 2])),
            "max_mean_word_length": ("max_avg_word_length", st.sampled_from([None, 6])),
            "max_symbols_per_word": ("max_symbol_word_ratio", SHARE),
            "max_bullet_lines": ("max_bullet_lines_ratio", SHARE),
            "max_ellipsis_lines": ("max_ellipsis_lines_ratio", SHARE),
            "min_alphabetic_words": ("max_non_alpha_words_ratio", SHARE),
            "min_stop_words": ("min_stop_words", st.integers(0, 4)),
        },
    ),
    "gopher_repetition": (
        gopher_repetition_filter.GopherRepetitionFilter,
        filters.GopherRepetition,
        {
            "max_repeated_paragraphs": ("dup_para_frac", SHARE),
            "max_repeated_paragraph_characters": ("dup_para_char_frac", SHARE),
            "max_repeated_lines": ("dup_line_frac", SHARE),
            "max_repeated_line_characters": ("dup_line_char_frac", SHARE),
            "max_top_ngrams": ("top_n_grams", st.dictionaries(st.integers(1, 4), st.floats(0.1, 1.5), max_size=2)),
            "max_repeated_ngrams": ("dup_n_grams", st.dictionaries(st.integers(1, 10), st.floats(0, 0.8), max_size=3)),
        },
    ),
    "fineweb": (
        fineweb_quality_filter.FineWebQualityFilter,
        filters.FineWeb,
        {
            "min_punctuated_lines": ("line_punct_thr", st.sampled_from([0, 0.12])),
            "short_line_length": ("short_line_length", st.integers(0, 30)),
            "max_short_lines": ("short_line_thr", st.floats(0.3, 1)),
            "max_repeated_line_characters": ("char_duplicates_ratio", st.floats(0, 1)),
            "max_newlines_per_word": ("new_line_ratio", st.floats(0, 0.5)),
        },
    ),
    "c4": (
        c4_filters.C4QualityFilter,
        filters.C4,
        {
            "max_word_length": ("max_word_length", st.sampled_from([12, 1000])),
            "remove_citations": ("remove_citations", st.booleans()),
            "require_end_punctuation": ("filter_no_terminal_punct", st.booleans()),
            "min_line_words": ("min_words_per_line", st.integers(0, 3)),
            "lorem_ipsum": ("filter_lorem_ipsum", st.booleans()),
            "javascript": ("filter_javascript", st.booleans()),
            "curly_bracket": ("filter_curly_bracket", st.booleans()),
            "policy": ("filter_policy", st.booleans()),
            "min_sentences": ("min_num_sentences", st.integers(1, 5)),
        },
    ),
}


@pytest.fixture(autouse=True, scope="module")
def our_words():
    with pytest.MonkeyPatch.context() as patch:
        for module in (gopher_quality_filter, gopher_repetition_filter, fineweb_quality_filter):
            patch.setattr(module, "split_into_words", words)
        patch.setattr(c4_filters, "split_into_sentences", sentences)
        yield


def ours(name, texts, settings):
    """For each text: its reason, or what is left of it."""
    tables, step = [], Rules.of(name, FILTERS[name][1](**settings))
    kept = step(Documents(as_texts(texts), np.arange(len(texts)), None), ledger := Ledger(Tally(), tables.append))
    ledger.end_batch()
    found = {row["row"]: row["reason"] for table in tables for row in table.to_pylist()}
    found |= dict(zip(kept.rows.tolist(), kept.texts.to_pylist(), strict=True))
    return [found[at] for at in range(len(texts))]


def theirs(name, texts, settings):
    kind, _, keys = FILTERS[name]
    judge = kind(**{keys[key][0]: one.items() if isinstance(one, dict) else one for key, one in settings.items()})
    documents = [Document(re.sub("\r\n?", "\n", text), "0") for text in texts]
    verdicts = [judge.filter(one) for one in documents]
    return [
        (one.text if name == "c4" else text) if got is True else f"{name}:{got[1]}"
        for text, one, got in zip(texts, documents, verdicts, strict=True)
    ]


@pytest.mark.parametrize("name", FILTERS)
@given(texts=TEXTS, data=st.data())
def test_any_text_with_any_settings(name, texts, data):
    settings = data.draw(st.fixed_dictionaries({key: values for key, (_, values) in FILTERS[name][2].items()}))
    assert ours(name, texts, settings) == theirs(name, texts, settings)


@pytest.mark.parametrize("name", FILTERS)
def test_real_text_with_the_defaults(name, documents):
    texts = documents[::2] + [text.replace("\n", " ") for text in documents[1::4]]
    found = ours(name, texts, {})
    assert found == theirs(name, texts, {})
    assert 10 < sum(one.startswith(f"{name}:") for one in found) < len(texts) - 10


def test_a_document_larger_than_the_usual_room():
    text = " ".join(f"word{number} of the" for number in range(100_000))
    assert ours("gopher_repetition", [text, "a b"], {}) == ["gopher_repetition:top_2_gram"] * 2


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_line_ends_change_no_verdict(name, end, documents):
    texts = [text for text in documents[::3] if "\r" not in text]
    assert [one.replace(end, "\n") for one in ours(name, [text.replace("\n", end) for text in texts], {})] == ours(
        name, texts, {}
    )


PASSAGES = {
    "de": "Die Mühle steht seit dreihundert Jahren am Fluss. Jeden Herbst bringen die Bauern ihr Getreide dorthin. "
    "Der Müller wiegt jeden Sack und schreibt das Gewicht in ein Buch. Dann treibt das Wasser die schweren Steine an. "
    "Am Abend liegt feines Mehl auf allen Balken. Kinder aus dem Dorf schauen oft zu, wie sich das große Rad dreht.",
    "zh": "这座磨坊在河边已经有三百年了。每到秋天，农民们都把粮食运到这里。磨坊主称过每一袋，再把重量记在本子上。"
    "随后河水推动沉重的石磨。傍晚时分，梁上落满细细的面粉。村里的孩子常来看我们转动大轮子。",
    "hi": "यह चक्की तीन सौ साल से नदी के किनारे खड़ी है। हर पतझड़ में किसान अपना अनाज यहाँ लाते हैं। चक्कीवाला हर बोरी को "
    "तौलता है और वज़न एक किताब में लिखता है। फिर पानी भारी पत्थरों को घुमाता है। शाम तक छत पर बारीक आटा जम जाता है। "
    "गाँव के बच्चे अक्सर बड़े पहिये को देखने आते हैं।",
}


def test_the_rules_take_the_language_that_was_found(job, tmp_path):
    source = {"path": write_parquet(tmp_path / "a.parquet", [*PASSAGES.values(), "Der Hund. " * 30])}
    source["filters"] = [{"language": {"keep": list(PASSAGES)}}, *FILTERS]
    for dedup in (None, "exact"):
        job.run("output.shuffle=false", sources=source, dedup=dedup)
        assert texts_of(job.out) == list(PASSAGES.values())
    with pytest.raises(ShardmillError, match="comes before the filter `language`"):
        job.run(sources=source | {"filters": source["filters"][::-1]})


def test_a_language_that_is_named_and_limits_that_are_given():
    assert ours("gopher_quality", [PASSAGES["de"]], {}) == ["gopher_quality:gopher_enough_stop_words"]
    for label in ("de", "deu_Latn", "other"):
        assert ours("gopher_quality", [PASSAGES["de"]], {"language": label}) == [PASSAGES["de"]]
    assert "alpha" in ours("gopher_quality", [PASSAGES["de"]], {"language": "de", "min_alphabetic_words": 0.99})[0]
    for stop_words, is_kept in ((["我们", "粮食"], True), (["我们", "粮仓"], False)):
        found = ours("gopher_quality", [PASSAGES["zh"]], {"language": "zh", "stop_words": stop_words})
        assert (found == [PASSAGES["zh"]]) is is_kept
    with pytest.raises(ShardmillError, match="no limits for 'german'"):
        ours("c4", ["a"], {"language": "german"})


@pytest.mark.parametrize("command", [shardmill.run, shardmill.curate])
@pytest.mark.parametrize(("keys", "dedup"), [({"filters": ["gopher_quality"]}, None), ({}, "minhash")])
def test_removing_nearly_all_of_a_source_needs_leave(job, tmp_path, command, keys, dedup):
    good = [f"the {page(at, 60)} of and" for at in range(99)]
    source = {"path": write_parquet(tmp_path / "a.parquet", good + [PASSAGES["de"]] * 902, row_group_size=999), **keys}
    with pytest.raises(ShardmillError, match=r"(?s)removes 90\d of 1,001.*max_removed_share.*row 100.*Die Mühle"):
        command(job.config(source, dedup=dedup))
    allowed = command(job.config(source | {"max_removed_share": 0.95}, out=job.out, dedup=dedup))
    assert 90 < allowed["sources"]["source1"]["documents"] <= 100
