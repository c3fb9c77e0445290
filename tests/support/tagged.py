"""Small sources with columns, and ways to look at what a job made of them."""

import random
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from support.jobs import index_of, real_documents, result

SPECIALS = ["<repo_name>", "<file_sep>", "<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
TOPICS = {"news": 6, "science": 3, "software": 2, "adult": 1}


def words(generator, count):
    vocabulary = sorted({word for text in real_documents()[7:200] for word in text.split() if word.isalpha()})
    while True:
        yield " ".join(generator.choices(vocabulary, k=generator.randint(count // 2, 2 * count)))


def pages(count, seed=0, size=20):
    """A topic's scores lie in a range of its own."""
    generator = random.Random(seed)
    texts, topics = words(generator, size), generator.choices(list(TOPICS), TOPICS.values(), k=count)
    return [
        {"id": f"{seed}-{at}", "text": next(texts), "topic": topic, "score": TOPICS[topic] + generator.random()}
        for at, topic in enumerate(topics)
    ]


def repositories(count, seed=0):
    """Their files are scattered, and some spell special tokens."""
    generator, rows = random.Random(seed), []
    texts = words(generator, 30)
    for repo in range(count):
        for number in range(generator.randint(1, 6)):
            content = next(texts) + generator.choice(["", " 日本語🌾" * 9, " <file_sep> <fim_middle>"])
            rows.append(
                {"id": f"{seed}-{repo}/{number}", "repo": f"r{seed}-{repo}", "path": f"{number}.py", "content": content}
            )
    generator.shuffle(rows)
    return rows


def write_rows(folder, rows, files=3, name="part"):
    folder.mkdir(parents=True, exist_ok=True)
    size = -(-len(rows) // files)
    for at in range(files):
        table = pa.Table.from_pylist(rows[at * size :][:size])
        pq.write_table(table, folder / f"{name}-{at}.parquet", row_group_size=50)
    return folder


def rows_in(out, split="train", phase=None):
    """The index's, each with its position."""
    shards = shardmill.open_shards(out, "all").manifest["shards"]
    starts = [sum(one["tokens"] for one in shards[:at]) for at in range(len(shards))]
    chosen = [
        at for at, one in enumerate(shards) if split in ("all", one["split"]) and phase in (None, one.get("phase"))
    ]
    return [row | {"position": starts[row["shard"]] + row["offset"]} for row in index_of(out) if row["shard"] in chosen]


def tokens_by(rows, column):
    counts = Counter()
    for row in rows:
        counts[row[column]] += row["length"]
    return counts


def is_sound(out):
    found = result("verify", out, "--against-source", 400)
    return found["ok"] and found["compared_with_source"] > 0
