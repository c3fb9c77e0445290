import csv
import json
import random
import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
import trl
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import ShardmillError
from shardmill.shards.packing import pack
from shardmill.shards.tasks import Workshop
from shardmill.shards.writing import ShardWriter
from shardmill.tokenizer.additions import CHATML
from support.chat import CALL, CHATS, TOOLS, WITH_TOOLS, calling, talk
from support.curation import page, removed_rows
from support.jobs import ROOT, cli, documents_of, hashes, index_of, library, library_ids, result, snapshot

ROLES = {"user": "human", "assistant": " GPT ", "system": "system"}


@pytest.fixture
def chat_job(job):
    job.tokenizer = {
        "load": job.tokenizer,
        "add_special_tokens": ["<|im_start|>", "<|im_end|>"],
        "chat_template": "chatml",
    }
    return job


def write_rows(file, rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
    elif file.suffix == ".csv":
        with file.open("w") as opened:
            csv.writer(opened).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    else:
        file.write_text("\n".join(map(json.dumps, rows)))
    return file


def examples_of(out):
    """Each document's ids and mask, by source and row."""
    stream, found = shardmill.open_shards(out, "all"), {}
    firsts = np.cumsum([0, *(shard["tokens"] for shard in stream.manifest["shards"])])
    for row in sorted(index_of(out), key=lambda row: row.get("start", 0)):
        start = firsts[row["shard"]] + row["offset"]
        ids, mask = found.setdefault((row["source"], row["file"], row["row"]), ([], []))
        ids += stream[start : start + row["length"]].tolist()
        mask += stream.loss_mask[start : start + row["length"]].tolist()
    return [found[key] for key in sorted(found)]


def reference(out, chats, tools=None):
    auto = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
    found = auto.apply_chat_template(chats, tools, return_assistant_tokens_mask=True)
    return [
        (ids, list(map(bool, mask))) for ids, mask in zip(found["input_ids"], found["assistant_masks"], strict=True)
    ]


def trained_texts(out):
    tokenizer = shardmill.Tokenizer.load(out)
    return [tokenizer.decode(np.array(ids)[mask]) for ids, mask in examples_of(out)]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", "dataset"])
@pytest.mark.parametrize("sharegpt", [False, True])
def test_every_format(chat_job, tmp_path, name, sharegpt):
    shaped = [[{"from": ROLES[one["role"]], "value": one["content"]} for one in chat] for chat in CHATS]
    rows = [{"talk": chat} for chat in (shaped if sharegpt else CHATS)]
    source = (
        {"dataset": datasets.Dataset.from_list(rows)}
        if name == "dataset"
        else {"path": write_rows(tmp_path / name, rows)}
    )
    chat_job.run("output.shard_tokens=50", sources=source | {"messages": "talk"})
    assert examples_of(chat_job.out) == reference(chat_job.out, CHATS)
    assert result("verify", chat_job.out, "--against-source", 9)["ok"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tools_and_reasoning(chat_job, tmp_path, name):
    other = [
        WITH_TOOLS[0],
        {"role": "assistant", "tool_calls": [CALL | {"function": {"name": "x", "arguments": {"y": 1}}}]},
    ]
    rows = [
        {
            "messages": [
                {key: one.get(key) for key in ("role", "content", "tool_calls", "reasoning_content")} for one in chat
            ],
            "tools": TOOLS,
        }
        for chat in (WITH_TOOLS, other)
    ]
    source = {"path": write_rows(tmp_path / name, rows), "messages": "messages"}
    tagged = f"tokenizer.chat_template={trl.__path__[0]}/chat_templates/qwen3_training.jinja"
    chat_job.run(tagged, sources=source)
    assert examples_of(chat_job.out) == reference(chat_job.out, [WITH_TOOLS, other], TOOLS)
    with pytest.raises(ShardmillError, match="leaves out the reasoning"):
        chat_job.run(tagged, "sources.0.chat_template_kwargs={enable_thinking: false}", sources=source)
    with pytest.raises(
        ShardmillError, match=r"(line 1|row 0 .from 0.): the chat template leaves out its list of tools"
    ):
        chat_job.run(sources=source)
    with pytest.raises(ShardmillError, match="leaves out a tool call"):
        chat_job.run("sources.0.tools=false", sources=source)


def test_prompts_and_completions(chat_job, tmp_path, tokenizer):
    rows = [{"q": "Name the retur", "a": "n value"}, {"q": talk("a", "b", "c"), "a": talk("", "d")[1:]}]
    source = {"path": write_rows(tmp_path / "qa.jsonl", rows), "prompt": "q", "completion": "a"}
    chat_job.run(sources=source)
    assert trained_texts(chat_job.out) == ["n value<|im_end|>\n", "d<|im_end|>\n"]
    chat_job.run(sources=source | {"max_documents": 1}, tokenizer=tokenizer)
    (whole,) = library_ids(library(tokenizer), ["Name the return value"])
    assert documents_of(chat_job.out) == [[998, *whole, 998]]
    assert trained_texts(chat_job.out) == [" return value<|endoftext|>"]  # a token that spans both is trained on
    with pytest.raises(ShardmillError, match="line 2: The tokenizer has no chat template"):
        chat_job.run(sources=source, tokenizer=tokenizer)


def test_no_second_bos_and_a_pinned_date(chat_job, tmp_path):
    source = {"path": write_rows(tmp_path / "a.jsonl", [{"m": talk("a", "b")}]), "messages": "m"}
    text = "{{ bos_token + strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    for begin, date, shown in (("auto", "2026-01-01", "01 Jan 2026"), ("bos", "2024-07-26", "26 Jul 2024")):
        chat_job.run(
            f"tokenizer.chat_template={text}",
            f"output.begin_token={begin}",
            f"tokenizer.chat_date={date}",
            sources=source,
        )
        decoded = shardmill.Tokenizer.load(chat_job.out).decode(documents_of(chat_job.out)[0])
        assert decoded == f"<|endoftext|>{shown}a<|im_end|>b<|im_end|>"
    with pytest.raises(ShardmillError, match="the chat template is a different one"):
        chat_job.run("output.begin_token=bos", f"tokenizer.chat_date={date}", sources=source, out=chat_job.out)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("hello", "'m' is not valid JSON"),
        ([{"role": "wizard", "content": "a"}], "role of message 0 .* is 'wizard'"),
        ([{"role": "user", "content": [{"type": "image"}]}], "content of message 0 .* is not text"),
        ([{"role": "user"}], "content of message 0"),
        (talk("a", "b")[::-1], "refuses it: Conversation roles must alternate"),
    ],
)
def test_a_malformed_conversation_is_a_bad_row(chat_job, tmp_path, bad, message):
    rows = [{"m": one} for one in (talk("a", "b"), bad, talk("only a question"), None)]
    chat_job.tokenizer |= {"chat_template": f"{trl.__path__[0]}/chat_templates/gemma.jinja"}
    source = {"path": write_rows(tmp_path / "a.jsonl", rows), "messages": "m"}
    with pytest.raises(ShardmillError, match=r"add_special_tokens to .*<start_of_turn>"):
        chat_job.run(sources=source)
    chat_job.tokenizer |= {"add_special_tokens": ["<start_of_turn>", "<end_of_turn>"]}
    with pytest.raises(ShardmillError, match=f"line 2: .*{message}.*on_bad_rows"):
        chat_job.run(sources=source)
    counts = chat_job.run(sources=source | {"on_bad_rows": "skip"})["sources"]["source1"]
    assert counts["skipped"] == {"bad_row": 1, "nothing_to_train": 1, "null": 1}


def test_long_conversations(chat_job, tmp_path):
    rows = [{"m": one} for one in (talk("a", "b"), talk("a", page(1)), talk(page(2), "b"))]
    source = {"path": write_rows(tmp_path / "a.jsonl", rows), "messages": "m"}
    assert chat_job.run("output.pack=64", sources=source)["sources"]["source1"]["skipped"] == {"too_long": 2}
    counts = chat_job.run("output.pack=64", "output.long_conversations=cut", sources=source)["sources"]["source1"]
    assert (counts["skipped"], counts["altered"]) == ({"nothing_to_train": 1}, {"conversations_cut": 1})
    assert examples_of(chat_job.out)[1] == tuple(one[:64] for one in reference(chat_job.out, [rows[1]["m"]])[0])
    assert result("verify", chat_job.out, "--against-source", 9)["compared_with_source"] == 2


def test_a_row_that_nobody_chose_may_lose_one_conversation_in_a_hundred(chat_job, tmp_path):
    def run(long, *overrides):
        rows = [{"m": talk("a", "b " * (3000 + at) if at < long else "b")} for at in range(200)]
        source = {"path": write_rows(tmp_path / f"{long}.jsonl", rows), "messages": "m"}
        return chat_job.run("output.format=parquet", *overrides, sources=source)["sources"]["source1"]

    assert run(2)["skipped"] == {"too_long": 2}
    assert run(3, "output.long_conversations=skip")["skipped"] == {"too_long": 3}
    with pytest.raises(ShardmillError, match="3 of the 200 conversations") as error:
        run(3)
    counts = run(3, "output.pack=" + re.search(r"output.pack to (\d+)", str(error.value))[1], "output.shard_tokens=4k")
    assert (counts["skipped"], counts.get("altered")) == ({}, None)


@pytest.mark.parametrize("key", ["trainer=nanotron", "trainer=llm.c-llama3", "format=megatron", "format=npy"])
def test_prompts_are_trained_on_only_if_asked(chat_job, mixed, key):
    with pytest.raises(ShardmillError, match=r"output\.train_on_prompts: true"):
        chat_job.run(f"output.{key}", sources=mixed[0])
    manifest = chat_job.run(f"output.{key}", "output.train_on_prompts=true", sources=mixed[0])
    assert manifest["trained_tokens"] == manifest["tokens"]


def test_an_append_of_conversations_asks_too(chat_job, mixed):
    phases = [{"name": name, "tokens": "40k", "weights": {name: 1}} for name in ("web", "chat")]
    chat_job.run("output.trainer=megatron", sources=mixed[1], phases=phases[:1])
    settings = {"sources": mixed, "phases": phases, "out": chat_job.out, "append": True}
    with pytest.raises(ShardmillError, match="train_on_prompts"):
        chat_job.run("output.trainer=megatron", **settings)
    assert chat_job.run("output.trainer=megatron", "output.train_on_prompts=true", **settings)["tokens"] == 80_000


def test_a_template_for_tools_beside_the_default(chat_job, tmp_path, tokenizer):
    auto = transformers.AutoTokenizer.from_pretrained(tokenizer)
    auto.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    auto.chat_template = {"default": CHATML, "tool_use": "Tools: {{ tools | tojson }}" + CHATML}
    auto.save_pretrained(tmp_path / "named")
    file = write_rows(tmp_path / "a.jsonl", [{"m": CHATS[0], "tools": TOOLS}])
    chat_job.run(sources={"path": file, "messages": "m"}, tokenizer=tmp_path / "named")
    assert examples_of(chat_job.out) == reference(chat_job.out, CHATS[:1], TOOLS)
    assert shardmill.Tokenizer.load(chat_job.out).decode(documents_of(chat_job.out)[0]).startswith("Tools: [")


def test_text_rendered_beforehand(chat_job, tmp_path, caplog):
    text = "<|endoftext|><|im_start|>user\nHi<|im_end|>"
    source = {"path": write_rows(tmp_path / "a.jsonl", [{"text": text}, {"text": text[13:]}])}
    chat_job.run(sources=source)
    assert "parse_special_tokens" in caplog.text
    assert not {1000, 1001}.intersection(*documents_of(chat_job.out))
    chat_job.run(sources=source | {"parse_special_tokens": True})
    assert (
        documents_of(chat_job.out)
        == [transformers.AutoTokenizer.from_pretrained(chat_job.out / "tokenizer")(text)["input_ids"]] * 2
    )
    assert result("verify", chat_job.out, "--against-source", 9)["compared_with_source"] == 2


def test_a_literal_in_code_is_never_a_special_token(chat_job, tmp_path):
    code = ["print(1)", 'SEP = "<|im_start|>"  # by me@host.org', 'EOT = "<|endoftext|>"\nprint(EOT)']
    source = {"path": write_rows(tmp_path / "a.jsonl", [{"code": one} for one in code]), "filters": ["mask_pii"]}
    source |= {"template": "<|im_start|>{code}"}

    def counts(parsed, **keys):
        chat_job.run("output.shuffle=false", sources=source | {"parse_special_tokens": parsed, **keys})
        assert result("verify", chat_job.out, "--against-source", 9)["ok"]
        return [(ids.count(998), ids.count(1000)) for ids in documents_of(chat_job.out)]

    assert counts(["<|im_start|>"]) == [(1, 1)] * 3
    assert counts(["<|im_start|>", "<|endoftext|>"]) == [(1, 1), (1, 1), (2, 1)]
    with pytest.raises(ShardmillError, match=r"line 2: a column spells <\|im_start\|>.* the list of tokens"):
        counts(True)
    with pytest.raises(ShardmillError, match=r"line 3: <\|endoftext\|> stands inside.* the list of tokens"):
        counts(True, template="{code}")
    with pytest.raises(ShardmillError, match="lists '<nope>', which is no special token"):
        counts(["<nope>"])


def test_calls_without_content_are_told_apart(chat_job, tmp_path):
    chats = [calling(sack) for sack in ("first", "second", "first")]
    source = {"path": write_rows(tmp_path / "a.jsonl", [{"messages": one} for one in chats]), "messages": "messages"}
    tagged = f"tokenizer.chat_template={trl.__path__[0]}/chat_templates/qwen3_training.jinja"
    chat_job.run(tagged, "dedup=exact", sources=source)
    assert [row["row"] for row in removed_rows(chat_job.out)] == [2]
    assert examples_of(chat_job.out) == reference(chat_job.out, chats[:2])


def test_addresses_are_masked_in_every_field_of_a_message(chat_job, tmp_path):
    (template := tmp_path / "all.jinja").write_text(
        "{% for one in messages %}{% if one.role == 'assistant' %}{% generation %}{{ one | tojson }}<|im_end|>"
        "{% endgeneration %}{% endif %}{% endfor %}"
    )
    chats = [calling("me@host.org"), [WITH_TOOLS[0], {"role": "assistant", "content": "Yes", "name": "me@host.org"}]]
    source = {"path": write_rows(tmp_path / "a.jsonl", [{"m": one} for one in chats]), "messages": "m"}
    chat_job.run(f"tokenizer.chat_template={template}", sources=source | {"filters": ["mask_pii"]})
    assert [re.findall(r"\w+@[\w.]+", text) for text in trained_texts(chat_job.out)] == [["email@example.com"]] * 2


def test_conversations_are_curated_and_trained_on_by_their_text(job, tmp_path):
    chats = [talk(page(at, 20), page(at + 100, 20) + " me@host.org") for at in [*range(40), 3]]
    source = {
        "path": write_rows(tmp_path / "a.jsonl", [{"m": one} for one in chats]),
        "messages": "m",
        "filters": ["mask_pii"],
    }
    items = write_rows(tmp_path / "items.jsonl", [{"text": page(5, 20)}])
    settings = {"dedup": {}, "decontaminate": [{"path": items}], "holdout": {"share": 0.2}}
    manifest = job.run(sources=source, tokenizer={"train": {"vocab_size": 400}, "chat_template": "chatml"}, **settings)
    assert [(row["row"], row["reason"][:4]) for row in removed_rows(job.out)] == [(5, "cont"), (40, "dupl")]
    masked = json.loads(json.dumps(chats[:5] + chats[6:40]).replace("me@host.org", "email@example.com"))
    assert examples_of(job.out) == reference(job.out, masked)
    assert (manifest["tokenizer"]["vocab_size"], manifest["shards"][-1]["split"]) == (400, "val")
    assert 0 < manifest["tokenizer"]["training"]["sources"]["source1"]["documents"] < 38


@given(st.lists(st.integers(1, 400), min_size=1, max_size=60), st.sampled_from([2, 63, 64, 130]))
def test_packing_is_best_fit_decreasing(lengths, length):
    pieces, rooms = pack(np.array(lengths), length), []
    for size in sorted((min(length, one - at) for one in lengths for at in range(0, one, length)), reverse=True):
        fitting = [room for room in rooms if room >= size]
        rooms.remove(min(fitting)) if fitting else None
        rooms.append(min(fitting, default=length) - size)
    assert sorted(length - np.bincount(pieces.rows, pieces.sizes)) == sorted(rooms)
    assert np.bincount(pieces.documents, pieces.sizes).tolist() == lengths


@pytest.fixture
def mixed(chat_job, tmp_path, corpus, monkeypatch):
    monkeypatch.setattr("shardmill.shards.packing.GROUP_ROWS", 1)
    monkeypatch.setattr("shardmill.shards.packing.LEAST_GROUP_TOKENS", 23_000)
    draw = random.Random(0)
    rows = [{"m": talk(page(at, draw.randint(1, 20)), page(at + 1000, draw.randint(1, 30)))} for at in range(600)]
    chats = {"name": "chat", "path": write_rows(tmp_path / "chat.jsonl", rows), "messages": "m"}
    return [chats, {"name": "web", "path": corpus}]


@pytest.mark.parametrize("kind", ["llmc", "megatron", "datatrove", "olmo", "parquet", "axolotl", "llama-factory"])
def test_packed_rows_hold_the_same_documents(chat_job, mixed, kind):
    settings = ["output.end_token=eos", f"output.train_on_prompts={kind in ('megatron', 'datatrove')}"]
    chat_job.run(*settings, sources=mixed)
    expected = examples_of(chat_job.out)
    assert all(all(mask) for _, mask in expected[600:])
    manifest = chat_job.run(*settings, "output.pack=256", f"output.format={kind}", sources=mixed)
    assert examples_of(chat_job.out) == expected
    stream = shardmill.open_shards(chat_job.out, "all")
    assert {shard["tokens"] for shard in manifest["shards"][1:-1]} == {30_000 // 256 * 256}
    assert all(row["offset"] % 256 + row["length"] <= 256 for row in index_of(chat_job.out))
    assert 0 < manifest["padding_tokens"] == len(stream) - sum(len(ids) for ids, _ in expected) < 0.03 * len(stream)
    assert manifest["trained_tokens"] == stream.loss_mask[:].sum() == sum(sum(mask) for _, mask in expected)
    assert result("verify", chat_job.out, "--against-source", 200)["compared_with_source"] == 200
    assert len(shardmill.open_shards(chat_job.out, "all", source="chat")) == sum(len(ids) for ids, _ in expected[:600])


def test_the_mixture_holds_and_the_bytes_are_reproducible(chat_job, mixed, shared_ray, request):
    settings = [
        "output.pack=256",
        "output.total_tokens=200k",
        "sources.chat.weight=1",
        "sources.web.weight=1",
        "sources.chat.max_epochs=3",
        "output.drop_last=true",
    ]
    manifest, out = chat_job.run(*settings, sources=mixed), chat_job.out
    for shard in manifest["shards"]:
        assert shard["sources"]["chat"]["tokens"] / shard["tokens"] == pytest.approx(0.5, abs=0.1)
    places = [
        {(row["file"], row["row"]) for row in index_of(out) if row["source"] == "chat" and (row["shard"] == 0) == side}
        for side in (True, False)
    ]
    assert manifest["sources"]["chat"]["repeats"] and places[0].isdisjoint(places[1])
    assert hashes(chat_job.run(*settings, "execution.engine=ray", sources=mixed)) == hashes(manifest)
    whole = snapshot(out)
    (out / "data_train_000002.mask").write_bytes(bytes(manifest["shard_tokens"]))
    assert "data_train_000002.mask" in json.dumps(
        shardmill.commands.verify.verify(shardmill.storage.locate(out), shardmill.engines.InlineEngine())
    )
    chat_job.run(*settings, sources=mixed, out=out)
    assert snapshot(out) == whole
    assert result("plan", chat_job.file(mixed))["sources"]["chat"]["tokens"] == pytest.approx(
        chat_job.run(sources=mixed)["sources"]["chat"]["tokens"], rel=0.05
    )


@pytest.mark.parametrize("kind", ["olmo", "parquet"])
def test_small_packed_shards_share_a_reading_and_are_the_same_without(chat_job, mixed, monkeypatch, kind):
    readings, read = [], Workshop._documents
    monkeypatch.setattr(Workshop, "_documents", lambda *arguments: readings.append(1) or read(*arguments))
    settings = ["output.pack=256", "output.shard_tokens=4k", f"output.format={kind}", "sources.web.id_column=id"]
    phases = [{"name": name, "tokens": "45k", "weights": {"chat": 1, "web": 1}} for name in ("early", "late")]
    shards, out = chat_job.run(*settings, sources=mixed, phases=phases)["shards"], chat_job.out
    assert len(readings) == 5 and len(shards) > 20

    whole = snapshot(out)
    for number in (1, 2, 4, *range(9, 15)):  # with gaps, and across the phases' edge
        (out / shards[number]["files"][0]["path"]).unlink()
    chat_job.run(*settings, sources=mixed, phases=phases, out=out)
    assert snapshot(out) == whole

    monkeypatch.setattr("shardmill.mixture.sections.RUN_SHARDS", 1)
    assert chat_job.run(*settings, sources=mixed, phases=phases)["shards"] == shards


def test_plan_counts_four_bytes_of_work_for_a_token_with_a_mask(chat_job, mixed):
    planned = result("plan", chat_job.file(mixed))
    assert planned["work_bytes"] > 4 * planned["tokens"]


def test_conversations_that_fill_one_row_are_told_how_to_train_on_it(chat_job, tmp_path):
    write_rows(file := tmp_path / "few.jsonl", [{"messages": talk("Hello", "Hi")}])
    settings = ("output.pack=256", "output.trainer=transformers")
    sources = [{"path": file, "messages": "messages"}]
    with pytest.raises(ShardmillError, match=r"needs 1 train shard.* or output\.validation_shards"):
        chat_job.run(*settings, sources=sources)
    assert chat_job.run(*settings, "output.validation_shards=0", out=chat_job.out, sources=sources)["documents"] == 1


def test_verify_sees_a_wrong_mask_that_has_the_right_hash(chat_job, mixed, monkeypatch):
    monkeypatch.setattr("shardmill.shards.writing.UNTRAINED", 0)  # so that nothing is trained on
    monkeypatch.setattr(ShardWriter, "_ids", lambda self, shard, _: (one % 2**31 for one in self._chunks(shard, "<u4")))
    chat_job.run("output.pack=256", sources=mixed)
    with pytest.raises(ShardmillError, match="failed"):
        cli("verify", chat_job.out)


def test_the_loader(chat_job, mixed):
    chat_job.run("output.pack=256", "output.trainer=transformers", "output.validation_shards=0", sources=mixed)
    rows = pq.read_table(sorted(chat_job.out.glob("*.parquet"))).to_pylist()[:64]
    options = {"global_batch_size": 64, "shuffle": False, "attention_mask": True}
    batch = next(iter(shardmill.data_loader(chat_job.out, labels="unshifted", **options)))
    theirs = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(pad_token_id=999)(rows)
    assert all(torch.equal(batch[key], theirs[key]) for key in ("input_ids", "labels", "position_ids"))
    assert batch["cu_seq_lens_q"].tolist() == theirs["cu_seq_lens_q"].unique().tolist()
    assert torch.equal(batch["attention_mask"] == 0, batch["input_ids"] == 999)
    shifted = next(iter(shardmill.data_loader(chat_job.out, **options)))["labels"]
    assert torch.equal(shifted[:, :-1], batch["labels"][:, 1:]) and set(shifted[:, -1].tolist()) == {-100}
    position = int((batch["input_ids"].flatten() == 1000).nonzero()[0])
    assert re.search(r"(?s)<\|im_start\|>.*⟧", cli("inspect", chat_job.out, "--position", position))
    assert 'class="off"' in open(cli("report", chat_job.out).strip()).read()  # noqa: SIM115


@pytest.mark.parametrize("kind", ["Trainer", "SFTTrainer"])
def test_the_recipe_fine_tunes_a_model(tmp_path, tokenizer, kind, caplog):
    file = write_rows(
        tmp_path / "a.jsonl", [{"messages": talk(page(at, 5), "the value of the file")} for at in range(400)]
    )
    settings = [
        f"sources.chat.path={file}",
        f"tokenizer.load={tokenizer}",
        f"output.path={tmp_path / 'out'}",
        "output.pack=64",
    ]
    settings += ["tokenizer.chat_template=chatml", "tokenizer.add_special_tokens=[<|im_start|>, <|im_end|>]"]
    shardmill.run(ROOT / "configs/chat.yaml", *settings, "holdout.share=0.1")
    pasted = {"datasets": datasets, "transformers": transformers}
    exec(caplog.messages[-1], pasted)
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        vocab_size=1002, hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2
    )
    options = {
        "output_dir": tmp_path,
        "max_steps": 40,
        "learning_rate": 0.02,
        "report_to": [],
        "use_cpu": True,
        "save_strategy": "no",
    }
    parts = {"train_dataset": pasted["dataset"]["train"], "eval_dataset": pasted["dataset"]["validation"]}
    if kind == "Trainer":
        trainer = transformers.Trainer(
            transformers.LlamaForCausalLM(shape),
            transformers.TrainingArguments(**options, **pasted["arguments"]),
            **parts,
        )
    else:
        arguments = trl.SFTConfig(bf16=False, gradient_checkpointing=False, **options, **pasted["sft_arguments"])
        trainer = trl.SFTTrainer(
            transformers.LlamaForCausalLM(shape), arguments, processing_class=pasted["tokenizer"], **parts
        )
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < 0.5  # the prompts are random, so this needs the mask


def test_olmo_core_reads_the_masks(chat_job, mixed, caplog):
    data = pytest.importorskip("olmo_core.data")
    chat_job.run("output.trainer=olmo-core", "output.pack=256", sources=mixed)
    exec(caplog.messages[-1], pasted := vars(data).copy())
    dataset = pasted["dataset"].replace(work_dir=str(chat_job.folder / "olmo")).build()
    stream = shardmill.open_shards(chat_job.out)
    for at in (0, 200):
        assert dataset[at]["input_ids"].tolist() == stream[256 * at : 256 * (at + 1)].tolist()
        assert dataset[at]["label_mask"].tolist() == stream.loss_mask[256 * at : 256 * (at + 1)].tolist()


def test_the_answers_of_a_history_are_trained_on_without_a_template_too(job, tmp_path):
    row = {"q": "Two?", "a": " Yes.", "history": [["One?", "No"]]}
    (file := tmp_path / "rows.jsonl").write_text(json.dumps(row))
    job.run(sources={"path": file, "prompt": "q", "completion": "a"})
    stream = shardmill.open_shards(job.out, "all")
    assert stream.tokenizer.decode(stream[:]) == "<|endoftext|>One?\n\nNo\n\nTwo? Yes.<|endoftext|>"
    assert stream.tokenizer.decode(stream[:][stream.loss_mask[:]]) == "No Yes.<|endoftext|>"
