"""Character-level training against `tokenizers`' trainer, and the extension of a tokenizer."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import shardmill
from shardmill.config.tokenizer import Train
from shardmill.texts import from_bytes
from shardmill.tokenizer.training.blueprint import make_blueprint
from shardmill.tokenizer.training.models import fit
from shardmill.tokenizer.training.pieces import PieceFinder
from support.jobs import as_lists, library, library_ids, write_parquet
from support.strategies import awkward_texts

GREEK = [
    "η γρήγορη αλεπού πηδά πάνω από τον τεμπέλη σκύλο, 2024 φορές 日本語\n",
    "ο μύλος αλέθει το σιτάρι 日本 1999 2024",
]


@given(
    st.lists(awkward_texts | st.text("ab ▁,é"), min_size=1, max_size=8),
    st.fixed_dictionaries(
        {"mark_word_starts": st.booleans(), "lowercase": st.booleans(), "min_frequency": st.integers(1, 3)},
        optional={"alphabet_limit": st.integers(1, 20), "max_token_bytes": st.integers(2, 6)},
    ),
)
def test_characters_get_the_vocabulary_of_the_librarys_trainer(batch, settings):
    train = Train(model="characters", vocab_size=260, special_tokens=["<unk>", "</s>"], **settings)
    blueprint = make_blueprint(train)
    counts, _ = PieceFinder(blueprint).count([from_bytes([text.encode() for text in batch])]).result()
    ours = fit(blueprint, train, counts, [])[0].document["model"]

    theirs = Tokenizer.from_str(json.dumps(blueprint.document | {"added_tokens": []}))
    normalized = map(theirs.normalizer.normalize_str, batch) if theirs.normalizer else batch
    seen = Counter(
        one for text in normalized for word, _ in theirs.pre_tokenizer.pre_tokenize_str(text) for one in word
    )
    alphabet = sorted(seen, key=lambda one: (-seen[one], one))[: train.alphabet_limit]
    options = {"max_token_length": train.max_token_bytes + 1} if train.max_token_bytes else {}
    trainer = trainers.BpeTrainer(
        vocab_size=260,
        special_tokens=blueprint.reserved,
        min_frequency=train.min_frequency,
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
        **options,
    )
    theirs.train_from_iterator(batch, trainer)
    expected = json.loads(theirs.to_str())["model"]
    assert (ours["vocab"], ours["merges"]) == (expected["vocab"], expected["merges"])


@pytest.fixture(params=["bytes", "ranks", "characters"])
def base(request, tokenizer, tmp_path, documents):
    if request.param != "characters":
        return tokenizer / "tokenizer.tiktoken" if request.param == "ranks" else tokenizer
    built = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True))
    built.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Digits(True)])
    specials = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=specials, show_progress=False)
    built.train_from_iterator([text for text in documents if text.isascii()], trainer)
    built.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    document = json.loads(built.to_str())
    document["added_tokens"] = document["added_tokens"][:2]
    document["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]}
    (tmp_path / "tokenizer.json").write_text(json.dumps(document))
    return tmp_path / "tokenizer.json"


def test_an_extension_keeps_the_old_ids_and_uses_every_new_one(base, job, tmp_path, documents):
    sample, old = GREEK * 20 + documents[:20], shardmill.Tokenizer.load(base)
    settings = {"train": {"extend": str(base), "vocab_size": 1300}, "add_special_tokens": ["<|turn|>"]}
    job.run(sources={"path": write_parquet(tmp_path / "in.parquet", sample)}, tokenizer=settings)
    new, theirs = shardmill.Tokenizer.load(job.out), library(job.out / "tokenizer")
    assert (new.vocab_size, new.token_to_id("<|turn|>"), new.roles) == (1300, 1299, old.roles)
    assert theirs.get_vocab().items() >= old._spec.vocabulary.items()
    assert as_lists(*new.encode_batch(sample)) == library_ids(theirs, sample)
    assert len(new.encode(GREEK[0])) < len(old.encode(GREEK[0])) / 3

    record = json.loads((job.out / "tokenizer/extension.json").read_text())
    assert (record["first_id"], len(record["parts"])) == (1000, 299)
    for number in range(1000, 1299):
        assert [one.id for one in theirs.model.tokenize(theirs.id_to_token(number))] == [number]
    parts = dict(enumerate(record["parts"], 1000))
    for text in sample[-22:]:
        assert [one for token in new.encode(text).tolist() for one in parts.get(token, [token])] == old.encode(
            text
        ).tolist()
    assert bool(new.token_to_id("20")) == bool(old.token_to_id("20")) or base.name != "tokenizer.json"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"extend": "gpt2", "vocab_size": 8000}, "counts the 50,257 old ids too"),
        ({"extend": "google-bert/bert-base-uncased", "vocab_size": 40_000}, "its model is WordPiece"),
        ({"extend": "gpt2", "pattern": "gpt2"}, "taken from the tokenizer under `extend`"),
    ],
)
def test_what_cannot_be_extended(job, settings, message):
    with pytest.raises(shardmill.ShardmillError, match=message):
        job.run(tokenizer={"train": settings})


def test_a_padded_tokenizer_is_padded_again(job):
    first = shardmill.train(job.config(tokenizer={"train": {"vocab_size": 300, "pad_to_multiple_of": 64}}))["path"]
    shardmill.train(job.config(tokenizer={"train": {"extend": first, "vocab_size": 400, "pad_to_multiple_of": 64}}))
    assert shardmill.Tokenizer.load(job.out).vocab_size == 448
