"""Tokenizers that lose text, fail on it or part it wrongly; and long texts, which are worked on in stretches."""

import base64
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

import shardmill
from shardmill import ShardmillError
from shardmill.tokenizer import stretches
from support.jobs import ODD_TEXTS, documents_of, library, library_ids, write_parquet

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


@pytest.fixture
def saved(tmp_path):
    def save(model, specials=("<s>",), config=None, **parts):
        tokenizer = Tokenizer(model)
        tokenizer.add_special_tokens(list(specials))
        for name, part in parts.items():
            setattr(tokenizer, name, part)
        (folder := tmp_path / "tokenizer").mkdir(exist_ok=True)
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps(config or {}))
        return folder

    return save


def numbered(tokens):
    return {token: at for at, token in enumerate(tokens)}


WORDS = {"pre_tokenizer": pre_tokenizers.Whitespace()}
BYTE_LEVEL = {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=False)}


@pytest.mark.parametrize(
    ("model", "parts", "altered"),
    [
        (models.BPE(numbered(BYTES), []), BYTE_LEVEL, {}),
        (models.BPE(numbered(set(BYTES) - {"©", "b"}), []), BYTE_LEVEL, {"dropped_characters": 3}),
        (models.BPE(numbered("a<s>"), []), WORDS, {"dropped_characters": 3}),
        (models.WordLevel(numbered(["?", "a"]), "?"), WORDS, {"unknown_tokens": 5}),
        (
            models.Unigram([("?", 0), ("<s>", 0), *((one, -9) for one in "ab é<s>")], 0),
            {},
            {"separator_inside_document": 1, "special_tokens_inside_documents": 1},
        ),
    ],
)
def test_harm_is_counted(job, saved, tmp_path, caplog, model, parts, altered):
    source = {"path": write_parquet(tmp_path / "a.parquet", ["a éé", "a b <s>"])}
    assert job.run(sources=source, tokenizer=saved(model, **parts))["sources"]["source1"].get("altered", {}) == altered
    assert ("The tokenizer changes the text" in caplog.text) == bool(altered)


def rank_file(folder, tokens, **notes):
    (file := folder / "a.tiktoken").write_bytes(
        b"".join(b"%s %d\n" % (base64.b64encode(token) or b"=", rank) for rank, token in enumerate(tokens))
    )
    (folder / "a.tiktoken.json").write_text(json.dumps({"pattern": "gpt2", "special_tokens": {"<s>": 999}} | notes))
    return file


def test_a_librarys_failure_names_the_row_or_the_pattern(job, saved, tmp_path):
    (file := tmp_path / "a.txt").write_text("a\n\na\na b\n")
    for tokenizer in (saved(models.WordLevel({"a": 0}, "?"), **WORDS), rank_file(tmp_path, [b"a", b" "])):
        with pytest.raises(ShardmillError, match=r"a\.txt, line 4: `\w+` cannot encode"):
            job.run(sources={"path": file}, tokenizer=tokenizer)
    with pytest.raises(ShardmillError, match=r"with the pattern '\(a'"):
        job.run(tokenizer=rank_file(tmp_path, [b"a"], pattern="(a"))


def test_odd_tokenizers_load_with_their_bos_and_eos(job, saved, tmp_path):
    frame = processors.TemplateProcessing("@ $A #", special_tokens=[("@", 2), ("#", 3)])
    model = models.WordLevel(numbered("?a"), "?")
    assert shardmill.Tokenizer.load(saved(model, "@#", post_processor=frame)).roles == {"bos": 2, "eos": 3}
    assert shardmill.Tokenizer.load(saved(model, "@#", {"cls_token": "#"})).roles == {"bos": 3}
    llama = saved(model, [AddedToken("<s>", normalized=True)], normalizer=normalizers.Prepend("▁"))
    assert shardmill.Tokenizer.load(llama).roles == {"bos": 2}
    tokens = [*(bytes([byte]) for byte in range(256)), b"", b"<s>"]
    manifest = job.run(tokenizer=rank_file(tmp_path, tokens, special_tokens={"<s>": 257}))
    assert manifest["tokenizer"]["begin_token"] == 257


@pytest.mark.parametrize(
    ("overrides", "expected", "warned"),
    [
        ([], (256, None), False),
        (["output.begin_token=bos", "output.end_token=eos"], (257, 258), False),
        (["output.begin_token=null", "output.end_token=256"], (None, 256), False),
        (["output.begin_token=0"], (0, None), True),
    ],
)
def test_separators(job, saved, caplog, overrides, expected, warned):
    roles = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    chat = saved(models.BPE(numbered(BYTES), []), ["<|endoftext|>", *roles.values()], roles, **BYTE_LEVEL)
    found = job.run(*overrides, tokenizer=chat)["tokenizer"]
    assert (found["begin_token"], found["end_token"]) == expected
    assert "each document begins with" in caplog.text
    assert ("no special token" in caplog.text) == warned


@pytest.fixture(scope="module", params=["google-t5/t5-small", "google-bert/bert-base-uncased"])
def published(request):
    return shardmill.Tokenizer.load(request.param)


AWKWARD = st.lists(
    st.sampled_from([*ODD_TEXTS[:3], " ", " ", "  ", "\n", "a", "word", "\u0301", "\u0600", "ᄒ", "ᅡ", "ᆫ", "</s>", "¨"]),
    max_size=60,
).map("".join)


@given(AWKWARD)
def test_stretches_give_the_ids_of_the_whole(published, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stretches, "STRETCH", 5)
        assert published.encode(text).tolist() == published._spec.library_ids([text])[0]


@pytest.mark.parametrize(
    "normalizer",
    [normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip(), normalizers.Replace(Regex(" {2,}"), " ")],
)
@given(AWKWARD)
def test_stretches_are_normalized_as_the_whole_is(normalizer, text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stretches, "STRETCH", 3)
        stretcher = stretches.Stretcher({"normalizer": json.loads(normalizer.__getstate__())}, pieces_matter=False)
        assert len(stretcher.cut("some ordinary words")) > 3
        assert "".join(map(normalizer.normalize_str, stretcher.cut(text))) == normalizer.normalize_str(text)


def test_a_long_text_is_cut_or_refused(job, saved, tmp_path, monkeypatch, documents):
    monkeypatch.setattr(stretches, "MAX_UNCUT_BYTES", 200_000)
    source = {"path": write_parquet(tmp_path / "a.parquet", ["a", text := "\n".join(documents)])}
    on_library = saved(
        models.BPE(numbered(["a</w>", *"aet"]), [], end_of_word_suffix="</w>"),
        pre_tokenizer=pre_tokenizers.Whitespace(),
    )
    assert not job.run("output.shuffle=false", sources=source, tokenizer=on_library)["tokenizer"]["fast_path"]
    assert documents_of(job.out)[1][1:] == library_ids(library(job.out / "tokenizer"), [text])[0]
    with pytest.raises(ShardmillError, match=r"row 1 \(from 0\): the text has over"):
        job.run(sources=source, tokenizer=saved(models.BPE(numbered("a"), [], end_of_word_suffix="</w>")))


@pytest.mark.parametrize("model", ["bytes", "characters", "words"])
def test_tokens_can_be_kept_short(job, tmp_path, caplog, model):
    source = {"path": write_parquet(tmp_path / "a.parquet", ["a" * 9000 + " and some words"] * 2)}
    for most in (16, None):
        train = {"model": model, "special_tokens": ["<unk>", "<s>"], "vocab_size": 300, "max_token_bytes": most}
        job.run(sources=source, tokenizer={"train": train})
        longest = max(map(len, library(job.out / "tokenizer").get_vocab()))
        assert (longest == (5 if model == "words" else 16)) if most else longest > 8000
        assert ("The longest token has" in caplog.text) == (most is None)
