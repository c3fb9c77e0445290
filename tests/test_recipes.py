"""Each shipped config, with only its sources and sizes overridden, against the tool that it stands in for."""

import json
from collections import Counter

import numpy as np
import pytest
import rustbpe
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer
from xxhash import xxh3_64_intdigest

import shardmill
from shardmill.commands import display
from shardmill.tokenizer.steps import Steps
from support.crawls import page, response, write_warc
from support.jobs import ODD_TEXTS, ROOT, documents_of, library, library_ids, snapshot, write_parquet
from support.tagged import SPECIALS, pages, repositories, rows_in, tokens_by, write_rows


@pytest.fixture
def recipe(tmp_path):
    def run(name, *overrides, out="out"):
        return shardmill.run(
            ROOT / f"configs/{name}.yaml", f"output.path={tmp_path / out}", "execution.engine=inline", *overrides
        )

    return run


def model_of(tokenizer):
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], model.get("merges")


@pytest.fixture
def lines(tmp_path, documents):
    lines = [line for text in documents[:400] + ODD_TEXTS * 5 for line in text.split("\n") if line.strip(" \t")]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    return lines


def test_mixture_8k(recipe, tmp_path, documents):
    config, overrides, used = shardmill.load_config(ROOT / "configs/mixture-8k.yaml"), [], []
    for at, source in enumerate(config.sources):
        file = write_parquet(tmp_path / f"{at}.parquet", documents[at::7])
        overrides += [
            f"sources.{source.name}.{setting}" for setting in (f"path={file}", "column=text", "max_documents=100")
        ]
        used += documents[at::7][:100]
    recipe("mixture-8k", *overrides, "output.shuffle=false")
    held_out = [text for text in used if xxh3_64_intdigest(text.encode()) < config.holdout.share * 2**64]
    used = [text for text in used if text not in held_out]
    theirs = rustbpe.Tokenizer()
    theirs.train_from_iterator(iter(used), 8000, pattern=config.tokenizer.train.pattern)
    assert shardmill.Tokenizer.load(tmp_path / "out")._spec.ranks == {
        bytes(token): rank for token, rank in theirs.get_mergeable_ranks()
    }

    auto = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")
    assert len(auto) == 8192
    assert (auto.bos_token_id, auto.eos_token_id, auto.pad_token_id) == (8000, 8001, 8002)
    assert auto.convert_ids_to_tokens([8003, 8191]) == ["<|vocab_padding_0|>", "<|vocab_padding_188|>"]
    assert auto(["1", "123"], padding=True)["input_ids"] == [[8002, 8002, 49, 8001], [49, 50, 51, 8001]]
    assert documents_of(tmp_path / "out") == [
        [*ids, 8001] for ids in library_ids(library(tmp_path / "out/tokenizer"), used + held_out)
    ]


def test_fineweb_edu_128k(recipe, tmp_path, documents):
    file = write_parquet(tmp_path / "in.parquet", ["", None, *documents])
    recipe("fineweb-edu-128k", f"sources.web.path={file}", "sources.web.max_documents=500")
    theirs = Tokenizer(models.BPE())
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    settings = {"special_tokens": ["<|unk|>", "<|endoftext|>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    theirs.train_from_iterator(documents[:500], trainers.BpeTrainer(vocab_size=128_000, min_frequency=2, **settings))
    assert model_of(library(tmp_path / "out/tokenizer")) == model_of(theirs)
    assert shardmill.Tokenizer.load(tmp_path / "out").roles == {"unk": 0, "bos": 1, "eos": 1, "pad": 1}


@pytest.mark.parametrize("like", ["openai-community/gpt2", "FacebookAI/roberta-base"])
def test_retrain(recipe, tmp_path, lines, like):
    changed = [] if like.endswith("gpt2") else [f"tokenizer.train.like={like}"]
    manifest = recipe(
        "retrain-gpt2", f"sources.text.path={tmp_path / 'lines.txt'}", "tokenizer.train.vocab_size=2000", *changed
    )
    theirs = AutoTokenizer.from_pretrained(like).train_new_from_iterator([lines], 2000)
    assert model_of(library(tmp_path / "out/tokenizer")) == model_of(theirs.backend_tokenizer)
    assert (
        AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer")(lines[:50])["input_ids"]
        == theirs(lines[:50])["input_ids"]
    )
    assert manifest["tokenizer"]["fast_path"]


@pytest.mark.parametrize("like", ["google-bert/bert-base-uncased", "google-t5/t5-small"])
def test_retrain_another_model(recipe, tmp_path, lines, like):
    recipe(
        "retrain-gpt2",
        f"sources.text.path={tmp_path / 'lines.txt'}",
        "tokenizer.train.vocab_size=900",
        f"tokenizer.train.like={like}",
    )
    ours, old = AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer"), AutoTokenizer.from_pretrained(like)
    assert len(ours) == 900
    assert ours.decode(ours("return the value")["input_ids"]) == old.decode(old("return the value")["input_ids"])


def test_characters_50k(recipe, tmp_path, lines):
    recipe("characters-50k", f"sources.text.path={tmp_path / 'lines.txt'}", "tokenizer.train.vocab_size=1500")
    theirs = Tokenizer(models.BPE(unk_token="<unk>"))
    theirs.pre_tokenizer = pre_tokenizers.Whitespace()
    theirs.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=1500, special_tokens=["<unk>", "<s>", "</s>"], limit_alphabet=8000)
    )
    assert model_of(library(tmp_path / "out/tokenizer")) == model_of(theirs)


def test_characters_with_a_tied_alphabet_are_reproducible(recipe, tmp_path):
    (tmp_path / "tied.txt").write_text("zz " + " ".join("abcdefghij"))
    recipe("characters-50k", f"sources.text.path={tmp_path / 'tied.txt'}", "tokenizer.train.alphabet_limit=4")
    assert set(library(tmp_path / "out/tokenizer").get_vocab()) == {"<unk>", "<s>", "</s>", "a", "b", "c", "z", "zz"}


def test_characters_in_sentencepieces_style(recipe, tmp_path, lines):
    (tmp_path / "more.txt").write_text("<s> <s> <pad>\n" * 500 + "☃")
    settings = [
        "alphabet_limit=null",
        "character_coverage=0.9999",
        "mark_word_starts=true",
        "lowercase=true",
        "vocab_size=800",
    ]
    settings.append('special_tokens=["<pad>", "<unk>", "<s>", "</s>"]')
    recipe("characters-50k", f"sources.text.path={tmp_path}/*.txt", *(f"tokenizer.train.{one}" for one in settings))
    ours = shardmill.Tokenizer.load(tmp_path / "out")
    assert ours.roles == {"pad": 0, "unk": 1, "bos": 2, "eos": 3}
    assert ours.decode(ours.encode("Return  THE value, please")) == "return  the value, please"
    assert 1 in ours.encode("☃")
    assert ours.encode("<s> <pad>").min() > 3


def test_fineweb_gpt2_shards(recipe, tmp_path, corpus, documents):
    manifest = recipe("fineweb-gpt2-shards", f"sources.web.path={corpus}", "output.shard_tokens=50k")
    expected = AutoTokenizer.from_pretrained("openai-community/gpt2")(documents, split_special_tokens=True)["input_ids"]
    assert sorted(documents_of(tmp_path / "out")) == sorted([50256, *ids] for ids in expected)
    assert [shard["split"] for shard in manifest["shards"][:2]] == ["val", "train"]
    assert np.fromfile(tmp_path / "out/fineweb-edu_val_000000.bin", "<i4", 3).tolist() == [20240801, 7, 50_000]


def test_web_and_code(recipe, corpus):
    sources = [f"sources.web.path={corpus}", f"sources.code.path={corpus}", "sources.code.column=text"]
    manifest = recipe("web-and-code", *sources, "output.total_tokens=100k", "tokenizer.train.vocab_size=500")
    assert len(shardmill.open_shards(manifest["config"]["output"]["path"], source="web")) == pytest.approx(
        70_000, abs=100
    )


def test_pretrain_and_anneal(recipe, corpus, tmp_path):
    sources = [f"sources.{name}.{one}" for name in ("web", "code", "math") for one in (f"path={corpus}", "column=text")]
    sizes = ["phases.main.tokens=90k", "phases.anneal.tokens=10k", "tokenizer.train.vocab_size=500", "holdout.share=5%"]
    recipe("pretrain-and-anneal", *sources, *sizes)
    assert len(shardmill.open_shards(tmp_path / "out", source="math")) == pytest.approx(5000, abs=200)
    assert len(shardmill.open_shards(tmp_path / "out", "val", source="math")) > 1000


def test_smollm3(recipe, tmp_path):
    rows = [row | {"language": row["topic"], "content": row["text"]} for row in pages(2500)]
    path, config = write_rows(tmp_path / "in", rows), shardmill.load_config(ROOT / "configs/smollm3.yaml")
    sizes = [f"phases.{name}.tokens={size}" for name, size in (("stable", "40k"), ("quality", "20k"), ("decay", "20k"))]
    made = recipe("smollm3", *(f"sources.{one.name}.path={path}" for one in config.sources), *sizes)
    for phase, tokens in zip(config.phases, (400, 200, 200), strict=True):
        expected = {name: weight * tokens for name, weight in phase.weights.items()}
        assert tokens_by(rows_in(tmp_path / "out", phase=phase.name), "source") == pytest.approx(expected, abs=100)
    groups = made["sources"]["multilingual"]["groups"]
    assert groups["news"] / groups["adult"] == pytest.approx(6**0.5, rel=0.2)


def test_olmo3(recipe, tmp_path):
    rows = {row["id"]: row | {"quality": row["score"]} for row in pages(4000)}
    path, small = write_rows(tmp_path / "in", list(rows.values())), "tokenizer.train.vocab_size=2000"
    paths = f"sources.web.path={path}", f"sources.papers.path={path}", "sources.web.id_column=id"
    recipe("olmo3", *paths, small, "phases.pretrain.tokens=100k")
    written = rows_in(tmp_path / "out")
    shares = {"science": 25_000, "software": 15_000, "news": 45_000, None: 15_000}
    assert tokens_by(written, "group") == pytest.approx(shares, abs=150)
    fractions = np.array([rows[row["id"]]["score"] % 1 for row in written if row["id"]])  # which are their ranks
    copies = np.array([0, 0.2 * 0.5, 0.2 * 1.5, 0.15 * 3, 0.05 * 7])
    found = np.histogram(fractions, [0, 0.36, 0.6, 0.8, 0.95, 1])[0] / len(fractions)
    assert found == pytest.approx(copies / copies.sum(), abs=0.05)
    assert found[0] == 0


def test_fineweb2(recipe, tmp_path):
    copies = {1: 1, 2: 2, 3: 3, 4: 3, 5: 5, 99: 5, 100: 8, 1000: 1}
    rows = [
        {"text": page["text"], "language": page["topic"], "url": f"{size}/{at}"}
        for size, page in zip(copies, pages(8), strict=True)
        for at in range(size)
    ]
    path = write_rows(tmp_path / "in", rows)
    settings = "tokenizer.train.vocab_size=300", "sources.web.max_removed_share=1", "holdout.share=1e-9"
    recipe("fineweb2", f"sources.web.path={path}", *settings)
    assert Counter(row["url"] for row in rows_in(tmp_path / "out")) == {f"{size}/0": n for size, n in copies.items()}


def test_starcoder2(recipe, tmp_path):
    rows = [row | {"blob_id": row["id"]} for row in repositories(200)]
    path = write_rows(tmp_path / "in", rows + rows[:50])
    recipe("starcoder2", f"sources.code.path={path}", "tokenizer.train.vocab_size=1000")
    stream = shardmill.open_shards(tmp_path / "out", "all")
    counts = {one: np.count_nonzero(stream[:] == stream.tokenizer.token_to_id(one)) for one in SPECIALS}
    assert (counts["<repo_name>"], counts["<file_sep>"]) == (200, len(rows))
    assert (
        counts["<fim_prefix>"]
        == counts["<fim_suffix>"]
        == counts["<fim_middle>"]
        == pytest.approx(len(rows) / 4, rel=0.2)
    )


def test_raw_web(recipe, tmp_path, documents):
    prose = [text.replace("\n", " ") for text in documents[7:600]]
    records = [response(f"https://{at % 9}.example/{at}", page(text)) for at, text in enumerate(prose * 2)]
    (tmp_path / "list.txt").write_text("3.example")
    overrides = {
        "sources.crawl.path": write_warc(tmp_path / "in.warc.gz", records),
        "sources.crawl.filters.url.block": tmp_path / "list.txt",
        "decontaminate.gsm8k.path": write_parquet(tmp_path / "set.parquet", prose[::9]),
        "decontaminate.gsm8k.column": "text",
        "decontaminate.gsm8k.split": "train",
    }
    funnel = recipe("raw-web", *(f"{key}={value}" for key, value in overrides.items()))["sources"]["crawl"]["funnel"]
    left = [funnel[step] for step in ("read", "url", "gopher_quality", "c4", "contaminated", "dedup_substrings")]
    assert left == sorted(set(left), reverse=True) and funnel["duplicate"] > 0


@pytest.fixture
def python_files(tmp_path):
    (folder := tmp_path / "python").mkdir()
    for at in range(12):
        (folder / f"m{at}.py").write_text(
            f"x=1\nimport os\ndef getValue{at}( a,b ):\n\t'''Doc.'''\n\treturn {{'k':a+b}} # note\n"
        )
    (folder / "broken.py").write_text("def (:\n\tpass <INDENT> rarely\n")
    return f"sources.code.path={folder}/**/*.py"


def test_python_bpe(recipe, tmp_path, python_files):
    manifest = recipe("python-bpe", python_files)
    assert manifest["sources"]["code"]["mended"] == {"not_formatted": 1}
    ours = shardmill.Tokenizer.load(tmp_path / "out")
    ids = ours.encode("def getValue1( a,b ):\n\treturn a+b\nimport os").tolist()
    assert ours.decode(ids) == "def getValue1(a, b):\n    return a + b\n\n\nimport os\n"
    assert [ids.count(ours.token_to_id(marker)) for marker in ("<INDENT>", "<NEWLINE>")] == [1, 5]
    assert ours.decode(ours.encode('x = "<INDENT>"\n')) == 'x = "<INDENT>"\n'
    assert [2, *ours.encode((tmp_path / "python/m3.py").read_text())] in documents_of(tmp_path / "out")


def test_python_words(recipe, tmp_path, python_files):
    manifest = recipe("python-words", python_files)
    ours = shardmill.Tokenizer.load(tmp_path / "out")
    assert ours.token_to_id("<PAD>") == 0
    assert (
        ours.decode(ours.encode("def getValue(rarely):\n    return a"))
        == "def get value ( <UNK> ) : <NEWLINE> <TAB> return a"
    )
    assert {ids[0] for ids in documents_of(tmp_path / "out")} == {ours.token_to_id("<FILESEP>")}
    listed = dict(line.split("\t") for line in snapshot(tmp_path / "out/tokenizer")["words.tsv"].decode().splitlines())
    assert {word: int(number) for word, number in listed.items()} == library(tmp_path / "out/tokenizer").get_vocab()

    steps = Steps(("python_words",))
    counts = Counter(
        word for file in (tmp_path / "python").iterdir() for word in steps.apply(file.read_text(), Counter()).split()
    )
    words = manifest["tokenizer"]["training"]["words"]
    assert (words["seen_once"], words["maximum"]) == (list(counts.values()).count(1), max(counts.values()))
    assert words["deviation"] == pytest.approx(np.std(list(counts.values())), abs=1e-3)
    assert "most frequent" in display.training({"path": "", "vocab_size": 1, **manifest["tokenizer"]["training"]})


@pytest.mark.parametrize(
    ("source", "layout", "words"),
    [
        ('s = "a # b" # gone\n', True, 's = " a # b " <NEWLINE>'),
        ("x = r'''one\n\"\"\"two''' + 'it''s'", True, "x = + ' it ' ' s '"),
        ("parseHTTPHeader_v12é", True, "parse http header _ v 1 2"),
        ("if a:\r\n\t    b", True, "if a : <NEWLINE> <TAB> <TAB> b"),
        ("if a:\n\tb", False, "if a : b"),
        ('a = """never closed\n# <FILESEP>\nb', True, "a = <FILESEP> b"),
        ("'<FILESEP>'", True, "' < filesep > '"),
    ],
)
def test_how_python_becomes_words(source, layout, words):
    assert Steps(("python_words",), layout).apply(source, Counter()) == words
