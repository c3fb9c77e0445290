"""Conversations to packed rows with masks, beside transformers and TRL; and the padding of plain text."""

import itertools
import random
import re
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import trl
from tokenizers import Tokenizer

from bench.common import ROUNDS, Bench, median, table, timed

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = Path(trl.__file__).with_name("chat_templates") / "smollm2_training.jinja"  # the peer needs its tags
KINDS = ("prose", "multilingual", "py")


def _write_conversations(bench: Bench, folder: Path) -> float:
    """The text in order, as one to four questions of 50 to 500 characters with answers of 200 to 1,500. Gives MB."""
    folder.mkdir()
    draw, size = random.Random(0), 0
    # The peer would turn these into control tokens, where shardmill keeps them as text.
    added = Tokenizer.from_pretrained(TOKENIZER).get_added_tokens_decoder().values()
    controls = re.compile("|".join(re.escape(token.content) for token in added))
    for number, file in enumerate(file for file in bench.files if file.parent.name in KINDS):
        text, at, chats = controls.sub("", " ".join(pq.read_table(file)["text"].to_pylist())), 0, []
        while at < len(text) - 8000:
            sizes = [one for _ in range(draw.randint(1, 4)) for one in (draw.randint(50, 500), draw.randint(200, 1500))]
            edges = itertools.pairwise(itertools.accumulate(sizes, initial=at))
            roles = itertools.cycle(("user", "assistant"))
            chats.append([{"role": next(roles), "content": text[start:stop]} for start, stop in edges])
            at += sum(sizes)
        pq.write_table(pa.table({"messages": chats}), folder / f"{number:03}.parquet", row_group_size=1000)
        size += len(text[:at].encode())
    return size / 1e6


def measure(bench: Bench) -> str:
    size = _write_conversations(bench, folder := bench.scratch / "chats")
    timed("-m", "shardmill", "export", TOKENIZER, saved := bench.scratch / "tokenizer", "--format", "huggingface")
    shutil.copy(TEMPLATE, saved / "chat_template.jinja")
    output = {"path": str(bench.scratch / "out"), "trainer": "transformers", "pack": 2048}
    config = bench.config(sources=[{"path": str(folder), "messages": "messages"}], tokenizer=str(saved), output=output)
    bench.shardmill("run", config, "sources.0.max_documents=100")  # compiles
    ours, manifest = median((bench.shardmill("run", config) for _ in range(ROUNDS)), lambda pair: pair[0].seconds)
    theirs = timed("-m", "bench.peers", "trl", folder, saved, bench.scratch / "peer")
    rows, tokens = map(int, theirs.output.split()[-2:])
    if tokens != (own := manifest["tokens"] - manifest["padding_tokens"]):
        raise SystemExit(f"The peer gave {tokens:,} tokens in {theirs.seconds:.0f} s, and shardmill {own:,}.")
    _, plain = bench.shardmill("run", bench.config(), "output.pack=2048")
    lines = [
        ("shardmill", f"{ours.seconds:.1f} s", "", f"{manifest['padding_tokens'] / manifest['tokens']:.2%}"),
        (
            "transformers and TRL",
            f"{theirs.seconds:.0f} s",
            f"{theirs.seconds / ours.seconds:.1f}×",
            f"{1 - tokens / rows / 2048:.2%}",
        ),
    ]
    header = [f"{manifest['sources']['source1']['rows']:,} conversations, {size:.0f} MB", "time", "our lead", "padding"]
    share = plain["padding_tokens"] / plain["tokens"]
    return f"{table(header, lines)}\n\nThe corpus as plain text, with GPT-2, packs with {share:.3%} of padding."
