"""What training makes of the default outputs, with tiny models."""

import random

import datasets
import pytest
import torch
import transformers
import trl
import yaml

import shardmill
from support.chat import talk
from support.curation import write_jsonl
from support.jobs import index_of, result

WORDS = ["the", "file", "is", "a", "value", "of", "in", "to"]
END_OF_TEXT, END_OF_TURN = 998, 1001


def words(draw):
    return " ".join(draw.choices(WORDS, k=draw.randint(2, 9)))


@pytest.fixture
def sources(job, tmp_path):
    """A text and an answer end after "return"."""
    added = ["<|im_start|>", "<|im_end|>"]
    job.tokenizer = {"load": job.tokenizer, "add_special_tokens": added, "chat_template": "chatml"}
    draw = random.Random(0)
    texts = [{"text": f"{words(draw)} return"} for _ in range(1500)]
    chats = [{"m": talk(words(draw), f"{words(draw)} return")} for _ in range(600)]
    return {
        "text": {"name": "text", "path": write_jsonl(tmp_path / "text.jsonl", texts)},
        "chat": {"name": "chat", "path": write_jsonl(tmp_path / "chat.jsonl", chats), "messages": "m"},
    }


def tiny_model():
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1002, initializer_range=0.1, **shape))


def next_tokens(out):
    """What a model that was trained by the documented loop writes at the end of a text, and of an answer."""
    model = tiny_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader = shardmill.data_loader(out, length=64, global_batch_size=8, labels="unshifted", epochs=None)
    for _, batch in zip(range(80), loader, strict=False):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    auto = transformers.AutoTokenizer.from_pretrained(out / "tokenizer")
    asked = auto.apply_chat_template(talk("a file"), tokenize=False, add_generation_prompt=True)
    openings = {"text": "<|endoftext|>", "chat": asked}
    given = {name: auto(f"{one}the file is return", return_tensors="pt")["input_ids"] for name, one in openings.items()}
    return {name: int(model(ids).logits[0, -1].argmax()) for name, ids in given.items()}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("names", [["text"], ["chat"], ["text", "chat"]], ids="+".join)
def test_a_model_learns_to_stop(job, sources, names, packed):
    job.run("output.validation_shards=0", *["output.pack=64"] * packed, sources=[sources[name] for name in names])
    found = next_tokens(job.out)
    assert [found[name] for name in names] == [{"text": END_OF_TEXT, "chat": END_OF_TURN}[name] for name in names]


def test_it_does_so_where_an_append_brought_the_first_masks(job, sources):
    job.run("output.validation_shards=0", sources=sources["text"], phases=[{"name": "a", "tokens": 1000}])
    phases = [{"name": "b", "tokens": "20k", "weights": {"text": 1, "chat": 1}}]
    job.run("output.validation_shards=0", sources=list(sources.values()), phases=phases, out=job.out, append=True)
    assert next_tokens(job.out) == {"text": END_OF_TEXT, "chat": END_OF_TURN}


def assert_apart(model, batch, first):
    """Changing a row's `first` tokens, which are a document, changes its logits and no others."""
    inputs = {name: value for name, value in batch.items() if name != "labels"}
    changed = inputs["input_ids"].clone()
    changed[0, :first] = 777
    with torch.no_grad():
        difference = (model(**inputs).logits - model(**inputs | {"input_ids": changed}).logits).abs().sum(-1)[0]
    assert difference[:first].min() > 0 and difference[first:].max() == 0 and len(difference) > 2 * first


def first_length(batch):
    return int((batch["position_ids"][0] == 0).nonzero()[1])


def printed(job, sources, trainer, *overrides, **settings):
    job.run(
        f"output.trainer={trainer}", "output.shard_tokens=5k", *overrides, sources=list(sources.values()), **settings
    )
    assert result("verify", job.out)["ok"]
    return "\n".join(result("inspect", job.out)["lines_to_paste"])


def test_documents_stay_apart_with_transformers(job, sources, tmp_path):
    exec(printed(job, sources, "transformers"), pasted := {"datasets": datasets, "transformers": transformers})
    options = {"output_dir": tmp_path, "report_to": [], "use_cpu": True, "per_device_train_batch_size": 1}
    data = {"train_dataset": pasted["dataset"]["train"]}
    sft = trl.SFTConfig(bf16=False, gradient_checkpointing=False, **options, **pasted["sft_arguments"])
    for trainer in (
        transformers.Trainer(tiny_model(), transformers.TrainingArguments(**options), **data),
        trl.SFTTrainer(tiny_model(), sft, processing_class=pasted["tokenizer"], **data),
    ):
        batch = next(iter(trainer.get_train_dataloader()))
        assert batch["input_ids"].shape == (1, 2048)
        assert_apart(trainer.model.train(), batch, first_length(batch))
    windows = shardmill.Windows(shardmill.open_shards(job.out), 2048, labels="unshifted")
    for given in (job.out, windows):
        batch = next(iter(shardmill.data_loader(given, global_batch_size=1)))
        assert_apart(tiny_model(), batch, first_length(batch))


def test_trainer_takes_the_phases_in_order(job, sources, tmp_path):
    phases = [{"name": name, "tokens": "8k", "weights": {name: 1}} for name in sources]
    lines = printed(job, sources, "transformers", "output.pack=64", phases=phases)
    exec(lines, pasted := {"datasets": datasets, "transformers": transformers})
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], use_cpu=True, **pasted["arguments"])
    trainer = transformers.Trainer(tiny_model(), arguments, train_dataset=pasted["dataset"]["train"])
    is_chat = [END_OF_TURN in row for batch in trainer.get_train_dataloader() for row in batch["input_ids"]]
    assert is_chat == sorted(is_chat) and len(set(is_chat)) == 2


def documents(out, split):
    """The ids and labels of each, by the index."""
    stream = shardmill.open_shards(out, "all")
    shards, found = stream.manifest["shards"], []
    for row in (row for row in index_of(out) if shards[row["shard"]]["split"] == split):
        start = sum(shard["tokens"] for shard in shards[: row["shard"]]) + row["offset"]
        ids, mask = stream[start : start + row["length"]].tolist(), stream.loss_mask[start : start + row["length"]]
        found.append((ids, [-100, *(one if on else -100 for one, on in zip(ids[1:], mask[1:], strict=True))]))
    return found


def test_axolotl_gets_a_row_for_each_document(job, sources):
    """It needs a GPU. This loads the data as it does, which takes a table with these three columns as tokenized."""
    config = yaml.safe_load(printed(job, sources, "axolotl", "output.pack=64"))
    assert (config["sample_packing"], config["sequence_len"]) == (True, 64)
    for key, split in (("datasets", "train"), ("test_datasets", "val")):
        (given,) = config[key]
        rows = datasets.load_dataset(given["ds_type"], data_files=given["data_files"], split=given["split"])
        expected = [
            {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}
            for ids, labels in documents(job.out, split)
        ]
        assert rows.to_list() == expected


def test_llama_factory_gets_a_saved_dataset_with_numbered_documents(job, sources):
    phases = [{"name": name, "tokens": "8k", "weights": {name: 1}} for name in sources]
    printed(job, sources, "llama-factory", "output.pack=64", phases=phases[:1])
    lines = printed(job, sources, "llama-factory", "output.pack=64", phases=phases, out=job.out, append=True)
    config = yaml.safe_load(lines)
    assert config["neat_packing"] and config["disable_shuffling"]
    saved = datasets.load_from_disk(config["tokenized_path"]).with_format("numpy")
    for name, split in (("train", "train"), ("validation", "val")):
        found = []
        for row in saved[name]:
            for own in (row["attention_mask"] == number + 1 for number in range(row["attention_mask"].max())):
                assert row["position_ids"][own].tolist() == list(range(own.sum()))
                found.append((row["input_ids"][own].tolist(), row["labels"][own].tolist()))
        assert found == documents(job.out, split)
    job.run(out=job.out, phases=[{"name": name, "tokens": 900} for name in ("text", "chat")], overwrite=True)
    assert not [*job.out.glob("dataset_dict.json"), *job.out.glob("train"), *job.out.glob("validation")]
