"""The models of characters, and the normalizers, against `tokenizers`."""

import json
import sys

import numpy as np
import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

import shardmill
from shardmill.texts import from_bytes
from shardmill.tokenizer.backends import Backend
from shardmill.tokenizer.controls import UNTRAINED, ControlEncoder
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.normalizers import step_of
from shardmill.tokenizer.pattern.classes import WHITE_SPACE
from shardmill.tokenizer.segments import Segmenter
from shardmill.tokenizer.spec import DOCUMENT, NOTES, Spec, notes_file
from support.jobs import ODD_TEXTS, as_lists
from support.strategies import awkward_texts

T5, XLM_R, BERT = "google-t5/t5-small", "FacebookAI/xlm-roberta-base", "google-bert/bert-base-uncased"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
MARKING = normalizers.Replace(" ", "▁")
PIPELINES = {
    "llama-2": (normalizers.Sequence([normalizers.Prepend("▁"), MARKING]), None),
    "gemma": (MARKING, pre_tokenizers.Split(" ", "merged_with_previous")),
    "first": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
    "never": (None, pre_tokenizers.Metaspace(prepend_scheme="never", split=False)),
    "every": (None, pre_tokenizers.Metaspace()),
    "always": (normalizers.NFKC(), pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])),
    "t5": (None, pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])),
    "words": (normalizers.Lowercase(), pre_tokenizers.Whitespace()),
    "spaces": (None, pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Punctuation()])),
    "bert": (normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()),
    "pattern": (None, pre_tokenizers.Split(Regex(r" ?\w+| ?[^\w\s]+|\s+"), "isolated")),
    "whole": (None, None),
}
ADDED = [
    AddedToken("<tool>", normalized=False, lstrip=True),
    AddedToken("<mask>", normalized=False, lstrip=True, rstrip=True),
    AddedToken("aa", normalized=True),
    AddedToken("</s>", special=True, normalized=False),
]


def spec_of(built):
    return Spec({DOCUMENT: built.to_str().encode(), NOTES: notes_file("tokenizers")}, "test")


def assemble(model, pipeline, added=()):
    built = Tokenizer(model)
    built.normalizer, built.pre_tokenizer = PIPELINES[pipeline]
    built.add_tokens(list(added))
    return built


# Small alphabets, so that random vocabularies and random texts meet.
LETTERS = ["a", "b", "▁", ",", "é", "日", "\n", " ", "#"]
tokens = st.lists(st.sampled_from(LETTERS), min_size=1, max_size=4).map("".join)
_word = st.lists(
    st.sampled_from([*LETTERS, "a", " ", "x", "🌾", "\t", "<unk>", "<tool>", "<mask>", "</s>"]), max_size=10
)
small_texts = st.tuples(_word.map("".join), st.sampled_from([1, 1, 1, 4, 90])).map(lambda pair: pair[0] * pair[1])
fallbacks = st.sampled_from([[], BYTE_TOKENS, BYTE_TOKENS[:0xE0]])


def numbered(names):
    return {name: number for number, name in enumerate(dict.fromkeys(names))}


@st.composite
def bpe_models(draw):
    known, merges, fallback = ["▁", *draw(st.lists(st.sampled_from(LETTERS), unique=True))], [], draw(fallbacks)
    for left, right in draw(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=25)):
        merges.append((known[left % len(known)], known[right % len(known)]))
        known += ["".join(merges[-1])] * (len("".join(merges[-1])) < 30)
    ids = numbered(["<unk>", *fallback, *known, *map("".join, merges), *draw(st.lists(tokens, max_size=3))])
    options = draw(
        st.fixed_dictionaries({"fuse_unk": st.booleans(), "ignore_merges": st.sampled_from([False, False, True])})
    )
    options |= {"unk_token": "<unk>"} if draw(st.integers(0, 3)) else {}
    return models.BPE(ids, draw(st.permutations(list(dict.fromkeys(merges)))), byte_fallback=bool(fallback), **options)


@st.composite
def unigram_models(draw):
    scores = st.sampled_from([-1.0, -2.0, -3.0, -0.1, -0.2, -0.30000000000000004]) | st.floats(-30, 1, width=32)
    pieces, fallback = draw(st.lists(st.tuples(tokens, scores), max_size=30)), draw(fallbacks)
    return models.Unigram([("<unk>", 0.0), ("▁", -4.0), *((one, 0.0) for one in fallback), *pieces], 0, bool(fallback))


@st.composite
def word_piece_models(draw):
    prefix = draw(st.sampled_from(["##", "##", "", "▁"]))
    ids = numbered(["<unk>", *draw(st.lists(tokens | tokens.map(prefix.__add__), max_size=40))])
    longest = draw(st.sampled_from([3, 100, 1000]))
    return models.WordPiece(ids, unk_token="<unk>", continuing_subword_prefix=prefix, max_input_chars_per_word=longest)


MODELS = {
    "bpe": bpe_models(),
    "unigram": unigram_models(),
    "word-piece": word_piece_models(),
    "word-level": st.lists(tokens, max_size=30).map(
        lambda words: models.WordLevel(numbered(["<unk>", *words]), "<unk>")
    ),
}


@pytest.mark.parametrize("kind", MODELS)
@given(
    data=st.data(), pipeline=st.sampled_from(list(PIPELINES)), slots=st.sampled_from([1, 4, 1024]), added=st.booleans()
)
def test_any_vocabulary_gets_the_librarys_ids_in_any_pipeline(kind, data, pipeline, slots, added):
    spec = spec_of(assemble(data.draw(MODELS[kind]), pipeline, ADDED * added))
    batch = data.draw(st.lists(small_texts, max_size=6)) * 2
    encoder, texts = Encoder(spec), from_bytes([text.encode() for text in batch])
    assert encoder.slow_reason is None
    with encoder._kernels(plan := encoder.plan) as kernels:
        kernels.backend = Backend(plan.cutting.machines, plan.merges, plan.vocabulary, np.uint16, slots)
    found = as_lists(*encoder.encode(texts, Separators(7, 9)))
    assert found == [[7, *ids, 9] for ids in spec.library_ids(batch)]
    assert set(plan.reachable().tolist()).issuperset(
        token for ids in spec.library_ids(batch) for token in ids if not added
    )


MARKED = ["llama-2", "gemma", "first", "never", "every"]
_part = st.lists(st.sampled_from([*LETTERS, "a", "b", " ", " ", "🌾", "<s>", "<s>", "<0x61>", "<tool>"]), max_size=4)


@given(
    model=bpe_models(),
    pipeline=st.sampled_from([*MARKED, "pattern", "whole"]),
    added=st.lists(st.sampled_from([*ADDED, AddedToken("\n", normalized=False), AddedToken("▁b")]), max_size=2),
    normalized=st.sampled_from([False, False, False, True]),
    batch=st.lists(st.lists(_part.map("".join), min_size=1, max_size=5), min_size=1, max_size=20),
)
@example(  # two prefixes after added tokens make up for the marker's two further bytes
    model=models.BPE(numbered(["<unk>", "▁", "a"]), []),
    pipeline="llama-2",
    added=[AddedToken("\n", normalized=False)],
    normalized=False,
    batch=[["a\na\na", "a", "a▁"]],
)
def test_any_rendered_text_gets_the_mask_of_the_librarys_offsets(model, pipeline, added, normalized, batch):
    control = AddedToken("<s>", special=True, normalized=normalized)
    controls = ControlEncoder(Encoder(spec_of(assemble(model, pipeline, [*added, control]))))
    ids, lengths = controls.encode(batch, check=True)
    assert as_lists(ids, np.cumsum(lengths)) == [controls.with_library(parts).ids.tolist() for parts in batch]


@pytest.mark.parametrize("pipeline", MARKED)
def test_usual_conversations_need_no_library(pipeline, monkeypatch):
    model = models.BPE(numbered(["<unk>", *BYTE_TOKENS, "▁", "a", "▁a"]), [("▁", "a")], byte_fallback=True)
    built = assemble(model, pipeline, [AddedToken("<s>", special=True, normalized=False)])
    controls, batch = ControlEncoder(Encoder(spec_of(built))), [["<s>a<s>", "日 a<s>", " a"], ["a ", "a<s>"]]
    expected = [controls.with_library(parts).ids.tolist() for parts in batch]
    monkeypatch.delattr(ControlEncoder, "with_library")
    ids, lengths = controls.encode(batch)
    assert as_lists(ids, np.cumsum(lengths)) == expected
    assert built.id_to_token(expected[0][0] - UNTRAINED) == built.id_to_token(expected[1][-1]) == "<s>"


TRAINED = {
    "llama-2": (lambda: models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True), trainers.BpeTrainer),
    "gemma": (lambda: models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True), trainers.BpeTrainer),
    "words": (lambda: models.BPE(unk_token="<unk>"), trainers.BpeTrainer),
    "spaces": (lambda: models.WordLevel(unk_token="<unk>"), trainers.WordLevelTrainer),
}


@pytest.fixture(scope="module", params=[*TRAINED, T5, XLM_R, BERT])
def real(request, documents):
    """A published tokenizer, or one trained here in a well-known shape."""
    if request.param not in TRAINED:
        return shardmill.Tokenizer.load(request.param)
    model, trainer = TRAINED[request.param]
    built = assemble(model(), request.param)
    lines = [line for text in documents[::5] + ODD_TEXTS for line in text[:1500].splitlines()]
    built.train_from_iterator(
        lines, trainer(vocab_size=1200, special_tokens=["<unk>", *BYTE_TOKENS], show_progress=False)
    )
    document = json.loads(built.to_str())
    document["added_tokens"] = document["added_tokens"][:1]
    built = Tokenizer.from_str(json.dumps(document))
    built.add_tokens([*ADDED, *(f"<unused{number}>" for number in range(3000))])
    return shardmill.Tokenizer(spec_of(built))


@given(st.lists(awkward_texts, max_size=6))
def test_random_text_gets_the_librarys_ids(real, batch):
    assert as_lists(*real.encode_batch(batch)) == real._spec.library_ids(batch)


def test_real_and_long_texts_get_the_librarys_ids(real, documents):
    batch = [*documents[::4], *ODD_TEXTS, "ab" * 40_000, " " * 5000 + "x", "<unused2999> <unused7>"]
    assert real._encoder.slow_reason is None
    assert as_lists(*real.encode_batch(batch)) == real._spec.library_ids(batch)


def test_text_that_nothing_splits_is_cut_only_where_no_merge_crosses():
    ids = numbered(["<unk>", "a", "b", "▁", ",", ">", ">▁", "▁▁", "b,"])
    built = assemble(models.BPE(ids, [(">", "▁"), ("▁", "▁"), ("b", ",")], unk_token="<unk>"), "gemma")
    from shardmill.tokenizer.splitter import Splitter

    cutting, text = Encoder(spec_of(built)).plan.cutting, "a  a> a,b, a"
    pieces = next(Splitter(cutting.machines).split(Segmenter(cutting).apply(from_bytes([text.encode()])).texts))
    assert np.diff(pieces.cuts).tolist() == [len(one) for one in ("a", "  a> a", ",b,", " a")]


@pytest.fixture(scope="module")
def stages():
    made = [
        *(normalizers.NFC(), normalizers.NFD(), normalizers.NFKC(), normalizers.NFKD(), normalizers.Nmt()),
        *(normalizers.Lowercase(), normalizers.StripAccents(), normalizers.BertNormalizer(), normalizers.Prepend("▁")),
        *(normalizers.Strip(), normalizers.Strip(left=False), normalizers.Replace("``", '"'), MARKING),
        *(normalizers.Replace(Regex(" {2,}"), "▁"), normalizers.Replace(Regex(r"\s+"), " ")),
        Tokenizer.from_pretrained(T5).normalizer,
    ]
    return [(one, step_of(json.loads(one.__getstate__()))) for one in made]


@given(st.lists(awkward_texts, max_size=5))
def test_each_normalizer_gives_the_librarys_text(stages, batch):
    assume(batch)
    texts = from_bytes([text.encode() for text in ["passed over", *batch]])[1:]
    for theirs, ours in stages:
        assert ours(texts).to_pylist() == [theirs.normalize_str(text) for text in batch], theirs


def test_each_character_is_normalized_as_the_library_does_beside_others(stages):
    """Between a letter and a mark, and beside itself: so one that joins, but is not known to, shows."""
    planes = [*range(0xD800), *range(0xF900, 0x20100), *range(0x2F800, 0x2FA20), *range(0xE0000, 0xE0200)]
    batch = [
        "".join(f"a{one}{one}\u0323\u1100{one}." for one in map(chr, planes[at : at + 256]))
        for at in range(0, len(planes), 256)
    ]
    for theirs, ours in stages:
        if isinstance(theirs, normalizers.NFKC | normalizers.BertNormalizer | normalizers.Precompiled):
            assert ours(from_bytes([text.encode() for text in batch])).to_pylist() == list(
                map(theirs.normalize_str, batch)
            )


def test_white_space_is_the_librarys():
    every = "".join(chr(point) for point in range(min(sys.maxunicode, 0xD000)))
    kept = "".join(piece for piece, _ in pre_tokenizers.WhitespaceSplit().pre_tokenize_str(every))
    assert set(every) - set(kept) == set(WHITE_SPACE)
    ours = shardmill.Tokenizer(spec_of(assemble(models.WordLevel({"<unk>": 0, "a": 1}, "<unk>"), "spaces")))
    assert ours.encode("a".join(WHITE_SPACE)).tolist() == [1] * (len(WHITE_SPACE) - 1)
