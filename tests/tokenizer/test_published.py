"""Tokenizers in the files that they are published as."""

import base64
import io
import json
import shutil

import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import sentencepiece_model_pb2

import shardmill
from shardmill.tokenizer.pattern.syntax import PATTERNS
from support.jobs import ODD_TEXTS, as_lists, library, library_ids
from support.strategies import awkward_texts

LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}
SETTINGS = {
    "llama": LLAMA | {"allow_whitespace_only_pieces": True},
    "own-symbols": LLAMA | {"user_defined_symbols": ["<tool>", "\n", "▁▁"], "add_dummy_prefix": False},
    "nfkc": {"model_type": "bpe", "user_defined_symbols": ["<tool>"]},
    "unigram": {"model_type": "unigram"},
}


@pytest.fixture(scope="module")
def trained(documents, tmp_path_factory):
    files = {}
    for name, settings in SETTINGS.items():
        lines, model = (line for text in documents[::4] for line in text[:2000].splitlines()), io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=model, vocab_size=900, minloglevel=2, num_threads=1, **settings
        )
        files[name] = tmp_path_factory.mktemp(name) / "tokenizer.model"
        files[name].write_bytes(model.getvalue())
    return files


@pytest.fixture(scope="module", params=SETTINGS)
def pair(request, trained):
    file = trained[request.param]
    ours = shardmill.Tokenizer.load(file)
    assert (ours._encoder.plan is None) == (request.param == "unigram")
    return ours, sentencepiece.SentencePieceProcessor(str(file))


@given(st.lists(awkward_texts, max_size=6))
def test_random_text_gets_sentencepieces_ids(pair, batch):
    ours, theirs = pair
    assert as_lists(*ours.encode_batch(batch)) == [theirs.encode(text) for text in batch]


@given(
    st.dictionaries(st.text("ab▁", min_size=2, max_size=5), st.integers(-3, 0), max_size=30),
    st.lists(st.tuples(st.text("ab x", max_size=12), st.sampled_from([1, 1, 60])), max_size=5),
)
def test_of_equal_scores_the_leftmost_merges(tmp_path_factory, scores, drawn):
    proto = sentencepiece_model_pb2.ModelProto()
    proto.trainer_spec.model_type, proto.normalizer_spec.remove_extra_whitespaces = proto.trainer_spec.BPE, False
    proto.pieces.add(piece="<unk>", type=2)
    for piece, score in (dict.fromkeys("ab▁", -9) | scores).items():
        proto.pieces.add(piece=piece, score=score)
    (file := tmp_path_factory.getbasetemp() / "ties.model").write_bytes(proto.SerializeToString())
    ours, batch = shardmill.Tokenizer.load(file), [text * times for text, times in drawn]
    assert ours._encoder.slow_reason is None
    theirs = sentencepiece.SentencePieceProcessor(str(file))
    assert as_lists(*ours.encode_batch(batch)) == [theirs.encode(text) for text in batch]


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, False), (True, True)])
def test_a_saved_sentencepiece_model_frames_a_prompt_as_its_settings_say(job, trained, tmp_path, bos, eos):
    from transformers import AutoTokenizer

    (folder := tmp_path / "llama").mkdir()
    (folder / "tokenizer.model").write_bytes(trained["llama"].read_bytes())
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": bos, "add_eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    job.run(tokenizer=folder)
    own = sentencepiece.SentencePieceProcessor(str(trained["llama"])).encode("a prompt", add_bos=bos, add_eos=eos)
    assert AutoTokenizer.from_pretrained(job.out / "tokenizer").encode("a prompt") == own


def test_a_job_with_a_sentencepiece_model_saves_a_folder_that_each_library_loads(job, trained, documents):
    from transformers import AutoTokenizer

    manifest = job.run("output.shuffle=false", tokenizer=trained["llama"].parent)
    expected = sentencepiece.SentencePieceProcessor(str(job.out / "tokenizer/tokenizer.model")).encode(documents)
    assert manifest["tokenizer"]["library"] == "sentencepiece"
    assert shardmill.open_shards(job.out, "all")[:].tolist() == [token for ids in expected for token in (1, *ids)]
    assert library_ids(library(job.out / "tokenizer"), documents[:50]) == expected[:50]
    assert AutoTokenizer.from_pretrained(job.out / "tokenizer").eos_token_id == 2
    again = shardmill.Tokenizer.load(job.out)
    assert again.decode(again.encode(" two  spaces\n🌾")) == " two  spaces\n🌾"
    (job.out / "tokenizer/tokenizer.model").unlink()
    with pytest.raises(shardmill.ShardmillError, match=r"lacks its tokenizer\.model"):
        shardmill.Tokenizer.load(job.out)


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("openai-community/gpt2", ["merges.txt", "vocab.json"]),
        ("google-bert/bert-base-uncased", ["vocab.txt"]),
    ],
)
def test_a_bare_vocabulary_gets_the_ids_of_its_tokenizer_json(name, files, tmp_path, documents):
    theirs, batch = shardmill.Tokenizer.load(name), documents[:40] + ODD_TEXTS
    for file in files:
        shutil.copy(hf_hub_download(name, file), tmp_path / file)
    (tmp_path / files[0]).write_bytes(
        b"\xef\xbb\xbf" + (tmp_path / files[0]).read_bytes().replace(b"\n", b"\r\n") + b"  \r\n"
    )
    for path in (tmp_path, tmp_path / files[0]):
        ours = shardmill.Tokenizer.load(path)
        assert (ours.roles["eos"], ours.vocab_size) == (theirs.roles["eos"], theirs.vocab_size)
    assert as_lists(*ours.encode_batch(batch)) == theirs._spec.library_ids(batch)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(shardmill.ShardmillError, match=r"belongs to a Qwen2Tokenizer.*save_pretrained"):
        shardmill.Tokenizer.load(tmp_path)


def test_llama_3s_ranks_need_no_other_file(tmp_path, documents):
    """SmolLM3 has Llama 3's vocabulary."""
    spec = shardmill.Tokenizer.load("HuggingFaceTB/SmolLM3-3B")._spec
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(spec.token_bytes[:128_000])]
    (file := tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    ours, batch = shardmill.Tokenizer.load(file), documents[:40] + ODD_TEXTS
    assert (ours.vocab_size, ours.roles["bos"], ours.token_to_id("<|eot_id|>")) == (128_256, 128_000, 128_009)
    assert as_lists(*ours.encode_batch(batch)) == spec.library_ids(batch)
    file.write_bytes(b"".join(lines[:300]))
    with pytest.raises(shardmill.ShardmillError, match=r"only ranks.*tokenizer\.model\.json"):
        shardmill.Tokenizer.load(file)


def test_a_tekken_file_has_its_special_tokens_first_and_uses_only_its_default_size(tmp_path, tokenizer, documents):
    ranks = shardmill.Tokenizer.load(tokenizer)._spec.ranks
    content = {
        "config": {"pattern": PATTERNS["o200k"], "default_vocab_size": 830, "default_num_special_tokens": 30},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in ranks.items()],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(content))
    ours, kept = shardmill.Tokenizer.load(tmp_path), {token: rank for token, rank in ranks.items() if rank < 800}
    theirs = tiktoken.Encoding("test", pat_str=PATTERNS["o200k"], mergeable_ranks=kept, special_tokens={})
    assert (ours.vocab_size, ours.roles["bos"], ours.token_to_id("[INST]")) == (830, 1, 3)
    assert ours.encode(documents[0]).tolist() == [token + 30 for token in theirs.encode_ordinary(documents[0])]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.model": "\n\x0e\n\x05<unk"}, "not a model that `sentencepiece` can load"),
        ({"tekken.json": '{"config": {}}'}, "not a whole tekken file"),
        ({"vocab.json": '{"a": 0}'}, r"needs the file merges\.txt"),
        ({"vocab.json": '{"a": 0}', "merges.txt": "#version: 0.2\na b"}, r"merges\.txt, line 2"),
        ({"vocab.json": '{"a": 0, "b</w>": 1, "ab</w>": 2}', "merges.txt": "a b</w>"}, "not byte-level"),
        ({"vocab.txt": "some\nwords"}, "no WordPiece vocabulary"),
    ],
)
def test_files_that_cannot_serve_are_named(files, message, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(shardmill.ShardmillError, match=message):
        shardmill.Tokenizer.load(tmp_path)


@pytest.mark.parametrize("name", ["my_vocab.json", "tekken-converted.json", "tokenizer.model", "vocab.txt"])
def test_a_tokenizer_json_loads_under_any_name(name, tokenizer, tmp_path):
    assert shardmill.Tokenizer.load(shutil.copy(tokenizer / "tokenizer.json", tmp_path / name)).vocab_size == 1000
