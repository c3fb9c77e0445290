"""The kernels against a slow oracle, tokenizers and tiktoken."""

import itertools
import json
import os
import pickle
import re
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

import shardmill
from shardmill.texts import from_bytes
from shardmill.tokenizer.backends import Backend, TwoStages
from shardmill.tokenizer.cutting import Cutting
from shardmill.tokenizer.encoded import Encoded, marks_for
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.pattern.machine import compile_pattern
from shardmill.tokenizer.pattern.syntax import PATTERNS, parse
from shardmill.tokenizer.plan import BytePlan, early_merges
from shardmill.tokenizer.ranks import rank_files, spec_from_ranks
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.tables import lexicon, merge_tables
from support.jobs import ODD_TEXTS, ROOT, as_lists, library, library_ids
from support.strategies import texts

BYTES = {bytes([byte]): byte for byte in range(256)}
DIGIT_SPLITTING = shardmill.load_config(ROOT / "configs/mixture-8k.yaml").tokenizer.train.pattern
TIKTOKEN_CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
SCALARS = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]


def slow_bpe(text, ranks):
    tokens = [bytes([byte]) for byte in text]
    while found := [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(tokens)) if pair in ranks]:
        at = min(found)[1]
        tokens[at : at + 2] = [tokens[at] + tokens[at + 1]]
    return tokens


WIDTHS = [(np.uint16, np.uint16), (np.uint16, np.uint32), (np.uint32, np.uint32)]


@given(st.data(), st.sampled_from([1, 4, 1024]), st.sampled_from(WIDTHS), st.sampled_from([b"", b"x", b"x|"]))
def test_any_merge_list_gives_the_oracles_tokens_with_any_cache(data, slots, widths, absent):
    """A bar is a piece by itself. The vocabulary lacks the `absent` bytes."""
    tokens, pairs = [b"a", b"b", b"c", b"\x00"], []
    for left, right in data.draw(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=30)):
        pairs.append((tokens[left % len(tokens)], tokens[right % len(tokens)]))
        tokens += [b"".join(pairs[-1])] if len(b"".join(pairs[-1])) < 50 else []
    pairs = data.draw(st.permutations(list(dict.fromkeys(pairs))))  # so that a merge may outrank those that feed it
    ids = {token: at for at, token in enumerate(dict.fromkeys([*BYTES, *map(b"".join, pairs)])) if token not in absent}
    merges = merge_tables(
        ids, {(ids[a], ids[b]): rank for rank, (a, b) in enumerate(pairs)}, [ids[a + b] for a, b in pairs]
    )
    word = st.lists(st.sampled_from([*tokens, b"x", b"|"]), max_size=12).map(b"".join)
    drawn = data.draw(st.lists(st.tuples(word, st.sampled_from([1, 1, 3, 40])), max_size=6))
    batch = [(text * times)[:700] for text, times in drawn] * 2
    pieces = [re.findall(rb"\||[^|]+", text) for text in batch]
    wholes = {piece: 999 for some in pieces[: data.draw(st.integers(0, 1))] for piece in some[::2]}
    bpe = Backend(
        [compile_pattern(parse(r"\|", "tokenizers"), "tokenizers")], merges, lexicon(wholes), widths[0], slots
    )
    ranks = {pair: rank for rank, pair in enumerate(pairs)}

    def expected(piece):
        return [999] if piece in wholes else [ids[token] for token in slow_bpe(piece.translate(None, absent), ranks)]

    found = as_lists(*bpe.encode(from_bytes(batch), dtype=widths[1]))
    assert found == [[token for piece in some for token in expected(piece)] for some in pieces]


def drawn_merges(data, letters):
    tokens, pairs = list(letters), []
    for left, right in data.draw(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99)), max_size=30)):
        if len(b"".join(pair := (tokens[left % len(tokens)], tokens[right % len(tokens)]))) < 30:
            pairs.append(pair)
            tokens.append(b"".join(pair))
    return tokens, list(dict.fromkeys(pairs))


@given(st.data(), st.sampled_from([1, 1024]))
def test_merges_across_spaces_give_the_oracles_tokens_in_two_stages(data, slots):
    tokens, pairs = drawn_merges(data, [b"a", b"b", b" ", b"\n"])
    crossing = [(a, b) for a, b in pairs if b.startswith(b" ") and not a[-1:].isspace()]
    early = [pair for pair in pairs if pair not in crossing]
    at = data.draw(st.integers(0, len(early)))
    unused = [(b"x", bytes([byte])) for byte in range(48, 100)]  # so that most merges are early
    pairs = list(
        dict.fromkeys([*unused, *early[:at], (b"a", b" "), *data.draw(st.permutations(early[at:] + crossing))])
    )
    ids = {token: at for at, token in enumerate(dict.fromkeys([*BYTES, *map(b"".join, pairs)]))}
    tables = ids, {(ids[a], ids[b]): rank for rank, (a, b) in enumerate(pairs)}, [ids[a + b] for a, b in pairs]
    plan = BytePlan(Cutting([]), merge_tables(*tables), lexicon({}), early_merges(*tables))
    backend = TwoStages([compile_pattern(parse(r"\|", "tokenizers"), "tokenizers")], plan, np.uint16, slots)
    clause = st.lists(st.sampled_from([*tokens, b"|"]), max_size=12).map(b"".join)
    drawn = data.draw(st.lists(st.tuples(clause, st.sampled_from([1, 1, 3, 200])), max_size=6))
    batch, ranks = [(text * times)[:1300] for text, times in drawn], {pair: rank for rank, pair in enumerate(pairs)}
    expected = [
        [7, *(ids[token] for piece in re.findall(rb"\||[^|]+", text) for token in slow_bpe(piece, ranks))]
        for text in batch
    ]
    assert as_lists(*backend.encode(from_bytes(batch), marks_for(len(batch), 7))) == expected


@given(st.data(), st.sampled_from([1, 4, 1024]))
def test_seeds_change_no_id(data, slots):
    """Some tokens are never made from their own bytes."""
    tokens, pairs = drawn_merges(data, [b"a", b"b", b"c"])
    ids = {token: at for at, token in enumerate(dict.fromkeys([*BYTES, *tokens]))}
    pairs = data.draw(st.permutations(pairs))
    ranks = {pair: rank for rank, pair in enumerate(pairs)}
    merges = merge_tables(ids, {(ids[a], ids[b]): ranks[a, b] for a, b in pairs}, [ids[a + b] for a, b in pairs])
    seeds = Backend([], merges, lexicon({}), np.uint32, 1).find_seeds(list(ids), np.uint32)
    assert set(seeds.ids[: len(seeds.bounds) - 1]) == {
        ids[one] for one in ids if one.isascii() and slow_bpe(one, ranks) == [one]
    }
    (backend := Backend([], merges, lexicon({}), np.uint32, slots)).seed(seeds)
    assert as_lists(*backend.encode(from_bytes(tokens))) == [[ids[one] for one in slow_bpe(t, ranks)] for t in tokens]


def test_only_the_pair_that_makes_a_token_is_in_the_table():
    ids = BYTES | {b"ab": 256, b"bc": 257, b"abc": 258}
    merges = merge_tables(ids, {(97, 98): 256, (98, 99): 257, (256, 99): 258, (97, 257): 258}, range(259))
    assert sorted(int(one) >> 43 for one in merges.pairs if one != 2**64 - 1) == [97, 98, 256]


def test_a_large_tokenizer_starts_again_without_parsing_its_file():
    files = shardmill.Tokenizer.load(HUB[2])._spec.files
    expected = shardmill.Tokenizer(Spec(files, "first")).encode("one two").tolist()
    assert shardmill.Tokenizer(spec := Spec(files, "second")).encode("one two").tolist() == expected
    assert not vars(spec).keys() & {"document", "tokenizers"}


def test_a_piece_with_no_tokens_leaves_the_next_one_whole():
    theirs, batch = Tokenizer.from_pretrained(HUB[1]), ["\x04 .", "\x04"]
    assert theirs.encode("\x04").ids == []
    assert as_lists(*shardmill.Tokenizer.load(HUB[1]).encode_batch(batch)) == library_ids(theirs, batch)


def _split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def _bytes(regex=False, prefix=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=prefix, use_regex=regex)


CL100K = [_split(PATTERNS["cl100k"]), _bytes()]
DEEPSEEK = [
    _split(r"\p{N}{1,3}"),
    _split("[一-龥\u3040-ゟ゠-ヿ]+"),
    _split(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
    _bytes(),
]
SHAPES = {
    "deepseek": {"splits": DEEPSEEK, "normalizer": normalizers.Sequence([])},
    "qwen": {"splits": CL100K, "normalizer": normalizers.NFC()},
    "llama3": {"splits": CL100K, "wholes": ["aabb", "ĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠĠ", "æĹ¥æĹ¥"]},
    "across": {"splits": CL100K, "late": [("Ġthe", "Ġ"), ("e", "Ġ"), ("Ġ", "Ġa"), ("f", "Ġthe")], "added": ["zq"]},
    "prefix": {"splits": [_bytes(True, True)], "added": [AddedToken("ab", normalized=False)]},
    "neox": {
        "splits": [_bytes(True)],
        "normalizer": normalizers.NFC(),
        "added": [
            *(AddedToken(" " * size, normalized=True) for size in range(2, 25)),
            AddedToken("endof", normalized=False),
            "é",
        ],
    },
    "digits": {
        "splits": [pre_tokenizers.Digits(), _bytes()],
        "normalizer": normalizers.Sequence([normalizers.Lowercase(), normalizers.Strip()]),
    },
}
HUB = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "FacebookAI/roberta-base"]


@pytest.fixture(scope="module", params=[*SHAPES, *HUB])
def pair(request, tmp_path_factory, documents):
    """Ours and the library's, for a real tokenizer or for one trained here in the shape of a well-known one."""
    folder = tmp_path_factory.mktemp("shape")
    if request.param in HUB:
        ours = shardmill.Tokenizer.load(request.param)
        (folder / "tokenizer.json").write_bytes(ours._spec.files["tokenizer.json"])
        return ours, library(folder)
    shape, built = SHAPES[request.param], Tokenizer(models.BPE())
    built.pre_tokenizer, built.decoder = pre_tokenizers.Sequence(shape["splits"]), decoders.ByteLevel()
    built.normalizer = shape.get("normalizer")
    trainer = trainers.BpeTrainer(
        vocab_size=900, initial_alphabet=_bytes().alphabet(), special_tokens=["<|endoftext|>"], show_progress=False
    )
    built.train_from_iterator(documents[::3] + ODD_TEXTS * 30, trainer)
    built.add_tokens(shape.get("added", []))
    document = json.loads(built.to_str())
    for token in shape.get("wholes", []):
        document["model"]["vocab"].setdefault(token, len(document["model"]["vocab"]))
        document["model"]["ignore_merges"] = True
    for pair in shape.get("late", []):  # as in SuperBPE
        document["model"]["vocab"].setdefault("".join(pair), len(document["model"]["vocab"]))
        document["model"]["merges"].append(pair)
        document["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\p{N}{1,3}| +(?!\S)"
    (folder / "tokenizer.json").write_text(json.dumps(document))
    assert bool(getattr(shardmill.Tokenizer.load(folder)._encoder.plan, "early", None)) == ("late" in shape)
    return shardmill.Tokenizer.load(folder), library(folder)


@given(st.lists(texts, max_size=6))
def test_random_text_gets_the_librarys_ids(pair, documents_drawn):
    ours, theirs = pair
    expected = library_ids(theirs, documents_drawn)
    assert ours._encoder.plan is not None
    assert as_lists(*ours.encode_batch(documents_drawn)) == expected
    framed = ours._encoder.encode(from_bytes([text.encode() for text in documents_drawn]), Separators(7, 9), check=True)
    assert as_lists(*framed) == [[7, *ids, 9] for ids in expected]


def test_real_text_gets_the_librarys_ids(pair, documents):
    ours, theirs = pair
    assert as_lists(*ours.encode_batch(documents[::2])) == library_ids(theirs, documents[::2])


def _every_scalar(context):
    return [
        "".join(context.format(one) for one in SCALARS[start : start + 4096]) for start in range(0, len(SCALARS), 4096)
    ]


@pytest.fixture(scope="module")
def revealing_ranks():
    """Joins a few ASCII characters to any byte, so that the ids show where every piece ends."""
    joined = [token for mark in (b"a", b"A", b"1", b" ") for byte in BYTES for token in (mark + byte, byte + mark)]
    return {token: rank for rank, token in enumerate(dict.fromkeys([*BYTES, *joined]))}


@pytest.mark.parametrize(
    "pattern", [PATTERNS["gpt2"], DIGIT_SPLITTING, TIKTOKEN_CL100K], ids=["gpt2", "digits", "cl100k"]
)
def test_every_scalar_value_gets_tiktokens_ids(pattern, revealing_ranks):
    spec = spec_from_ranks(revealing_ranks, pattern, {}, "test")
    batch = _every_scalar("a{0}A 1{0}")
    encoder = Encoder(spec)
    assert encoder.plan is not None
    found = encoder.encode(from_bytes([text.encode() for text in batch])).ids
    assert np.array_equal(found, np.concatenate([spec.tiktoken.encode_to_numpy(text) for text in batch]))


@pytest.mark.parametrize("pair", ["qwen", HUB[1]], indirect=True)
def test_every_scalar_value_gets_tokenizers_ids(pair):
    ours, theirs = pair
    batch = _every_scalar(" {0}")
    expected = np.concatenate([one.ids for one in theirs.encode_batch_fast(batch, add_special_tokens=False)])
    assert np.array_equal(ours.encode_batch(batch)[0], expected)


@given(
    st.lists(st.text("abc ", min_size=2, max_size=6).map(str.encode), max_size=30, unique=True),
    st.lists(st.text("abc ", max_size=40)),
)
def test_any_ranks_get_tiktokens_ids(tokens, documents_drawn):
    """Such ranks hold tokens that merging never reaches, and tokens that several pairs make."""
    spec = spec_from_ranks(
        {token: rank for rank, token in enumerate([*BYTES, *tokens])}, "gpt2", {"<|end|>": 400}, "test"
    )
    expected = [spec.tiktoken.encode_ordinary(text) for text in documents_drawn]
    assert as_lists(*shardmill.Tokenizer(spec).encode_batch(documents_drawn)) == expected


@pytest.mark.parametrize("unit", ["a", " ", "\n ", "ab", "7", "日", "=-"])
def test_long_runs(unit, tokenizer):
    text = unit * (200_000 // len(unit)) + "x"
    assert shardmill.Tokenizer.load(tokenizer).encode(text).tolist() == library(tokenizer).encode(text).ids


def test_a_text_larger_than_the_kernels_buffers(tokenizer, documents):
    batch = ["short", "".join(documents) * 2, "", "=" * 1_200_000]
    assert as_lists(*shardmill.Tokenizer.load(tokenizer).encode_batch(batch)) == library_ids(library(tokenizer), batch)


@pytest.mark.parametrize(("splitter", "reason"), [(None, None), (pre_tokenizers.UnicodeScripts(), "UnicodeScripts")])
def test_a_job_says_whether_its_tokenizer_runs_on_the_library(splitter, reason, job, documents, caplog, tmp_path):
    bert = Tokenizer.from_pretrained("google-bert/bert-base-uncased")
    bert.pre_tokenizer = splitter or bert.pre_tokenizer
    bert.save(str(file := tmp_path / "bert.json"))
    manifest = job.run("output.shuffle=false", sources={"path": job.corpus, "max_documents": 30}, tokenizer=file)
    assert manifest["tokenizer"]["fast_path"] == (reason is None)
    if reason:
        assert reason in manifest["tokenizer"]["slow_reason"]
        assert reason in caplog.text
    begin = manifest["tokenizer"]["begin_token"]
    expected = [token for ids in library_ids(library(job.out / "tokenizer"), documents[:30]) for token in (begin, *ids)]
    assert shardmill.open_shards(job.out, "all")[:].tolist() == expected


def test_the_spot_check_stops_a_run_on_a_wrong_id(job, monkeypatch):
    right = Backend.encode

    def wrong(*arguments):
        ids, ends = right(*arguments)
        return Encoded(ids ^ 1, ends)

    monkeypatch.setattr(Backend, "encode", wrong)
    with pytest.raises(shardmill.ShardmillError, match="ids differ from tokenizers"):
        job.run()
    assert not list(job.out.glob("*.bin"))


def test_the_interface(tokenizer):
    ours = shardmill.Tokenizer.load(tokenizer / "tokenizer.json")
    text = "quotes <|endoftext|> é"
    ids = ours.encode(text)
    assert ids.dtype == np.uint32
    assert ours.roles == {"bos": 998, "eos": 998, "pad": 999}
    assert 998 not in ids
    assert ours.decode(ids) == text
    assert ours.decode(ours.encode("a\ud800b")) == "a\ufffdb"
    assert as_lists(*ours.encode_batch(pa.chunked_array([["skipped", text], [""]])[1:])) == [ids.tolist(), []]
    assert pickle.loads(pickle.dumps(ours)).encode(text).tolist() == ids.tolist()
    with pytest.raises(shardmill.ShardmillError, match="1000 is no id"):
        ours.decode([1000])
    with pytest.raises(shardmill.ShardmillError, match="nulls"):
        ours.encode_batch(pa.array(["a", None]))


def test_a_rank_file_loads_and_keeps_gaps_between_special_ids(tmp_path, job, documents):
    ranks = shardmill.Tokenizer.load(job.tokenizer)._spec.ranks
    for name, data in rank_files(ranks, TIKTOKEN_CL100K, {"<|endoftext|>": 1005}).items():
        (tmp_path / name).write_bytes(data.replace(b"\n", b"\r\n"))
    manifest = job.run("output.shuffle=false", tokenizer=tmp_path / "tokenizer.tiktoken")
    encoding = tiktoken.Encoding("test", pat_str=TIKTOKEN_CL100K, mergeable_ranks=ranks, special_tokens={})
    expected = [encoding.encode_ordinary(text) for text in documents]
    assert manifest["tokenizer"]["library"] == "tiktoken"
    assert shardmill.open_shards(job.out, "all")[:].tolist() == [token for ids in expected for token in (1005, *ids)]
    assert library_ids(library(job.out / "tokenizer"), documents) == expected
    assert library(job.out / "tokenizer").token_to_id("<|endoftext|>") == 1005


def test_a_copy_elsewhere_loads_the_cached_kernels_and_writes_nothing_beside_itself(tmp_path, tokenizer):
    expected = shardmill.Tokenizer.load(tokenizer).encode("cached").tolist()
    copy = shutil.copytree(ROOT / "pipeline", tmp_path / "copy", ignore=shutil.ignore_patterns("__pycache__"))
    before = set(copy.rglob("*"))
    program = f"""
import shardmill
from shardmill.tokenizer.kernels.encode import encode_pieces
ids = shardmill.Tokenizer.load({str(tokenizer)!r}).encode("cached")
print(shardmill.__file__, ids.tolist(), len(encode_pieces.stats.cache_misses))"""
    done = subprocess.run(
        [sys.executable, "-B", "-c", program],
        env=os.environ | {"PYTHONPATH": str(copy)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.strip() == f"{copy}/shardmill/__init__.py {expected} 0"
    assert set(copy.rglob("*")) == before


def test_numba_looks_over_a_kernels_arguments_under_its_lock(monkeypatch):
    """That, and the cache, replace private parts of Numba."""
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import CPUDispatcher

    from shardmill.tokenizer.kernels import jit

    locked, typeof = [], CPUDispatcher.typeof_pyval
    monkeypatch.setattr(
        CPUDispatcher, "typeof_pyval", lambda *given: locked.append(global_compiler_lock.is_locked()) or typeof(*given)
    )
    monkeypatch.setattr(jit, "cache_folder", lambda: None)
    assert jit.kernel(lambda number: number + 1)(np.int8(1)) == 2
    assert set(locked) == {True}
