"""The peers' whole jobs, each run in a process of its own: python -m bench.peers NAME ARGUMENT..."""

import base64
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any


def _texts(folder: str) -> Iterator[str]:
    import pyarrow.parquet as pq

    for file in sorted(Path(folder).glob("*.parquet")):
        for batch in pq.ParquetFile(file).iter_batches(1000, columns=["text"]):
            yield from batch["text"].to_pylist()


def rustbpe(folder: str, size: str, pattern: str, out: str) -> None:
    import rustbpe

    trainer = rustbpe.Tokenizer()
    trainer.train_from_iterator(_texts(folder), int(size), pattern=pattern)
    lines = (b"%s %d\n" % (base64.b64encode(bytes(token)), rank) for token, rank in trainer.get_mergeable_ranks())
    Path(out).write_bytes(b"".join(lines))


def gigabpe(folder: str, size: str, _pattern: str, out: str) -> None:
    import gigabpe

    gigabpe.train_tokenizer(
        [f"{folder}/text.txt"], vocab_size=int(size), output=out, pretokenizer="bytelevel", threads=2
    )


def tokenizers(folder: str, size: str, _pattern: str, out: str) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_texts(folder), trainers.BpeTrainer(vocab_size=int(size), initial_alphabet=alphabet))
    tokenizer.save(out)


def _datatrove_to_shards(steps: list[Any], tokenizer: str, out: str) -> None:
    """The steps, MinHash and tokenizing, as one task each."""
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.dedup.minhash import MinhashConfig
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer
    from datatrove.pipeline.writers import ParquetWriter
    from datatrove.utils.hashing import HashConfig

    config = MinhashConfig(hash_config=HashConfig(hash_fc="sha1"))  # its default hash fails with xxhash 4
    tokens = DocumentTokenizer(f"{out}/tokens", tokenizer_name_or_path=tokenizer, eos_token="<|endoftext|>")
    pipelines = [
        [*steps, ParquetWriter(f"{out}/kept"), dedup.MinhashDedupSignature(f"{out}/1", config)],
        [dedup.MinhashDedupBuckets(f"{out}/1", f"{out}/2", config=config)],
        [dedup.MinhashDedupCluster(f"{out}/2", f"{out}/3", config=config)],
        [ParquetReader(f"{out}/kept"), dedup.MinhashDedupFilter(f"{out}/3"), tokens],
    ]
    for number, pipeline in enumerate(pipelines):
        tasks = config.num_buckets if number == 1 else 1
        LocalPipelineExecutor(pipeline, tasks=tasks, workers=1, logging_dir=f"{out}/logs-{number}").run()


def datatrove_curation(corpus: str, tokenizer: str, out: str) -> None:
    from datatrove.pipeline import filters
    from datatrove.pipeline.readers import ParquetReader

    steps = [ParquetReader(corpus), filters.GopherRepetitionFilter(), filters.GopherQualityFilter()]
    _datatrove_to_shards(steps, tokenizer, out)


def datatrove_crawl(crawl: str, blocked: str, tokenizer: str, out: str) -> None:
    """FineWeb's steps on the first file, with our extractor and our language model."""
    import py3langid
    from datatrove.pipeline import filters
    from datatrove.pipeline.extractors.base import BaseExtractor
    from datatrove.pipeline.formatters import PIIFormatter
    from datatrove.pipeline.readers import WarcReader
    from resiliparse.extract.html2text import extract_plain_text

    class Resiliparse(BaseExtractor):
        def __init__(self) -> None:
            super().__init__(timeout=60)

        def extract(self, text: str) -> str:
            return extract_plain_text(text, main_content=True)

    steps = [
        WarcReader(crawl, glob_pattern="0.warc.gz"),
        filters.LambdaFilter(lambda document: document.metadata["url"].split("/")[2] != blocked),
        Resiliparse(),
        filters.LambdaFilter(lambda document: py3langid.classify(document.text[:2000])[0] == "en"),
        filters.GopherRepetitionFilter(),
        filters.GopherQualityFilter(),
        filters.C4QualityFilter(filter_no_terminal_punct=False),
        filters.FineWebQualityFilter(),
        PIIFormatter(),
    ]
    _datatrove_to_shards(steps, tokenizer, out)


def dolma(folder: str, lines: str) -> None:
    """Marks the repeated lines in `documents`, and prints its seconds. Its Python needs packages that ours exclude."""
    sys.path.append(os.path.join(os.environ["DOLMA"], "dolma"))
    import dolma as compiled

    bloom = {"size_in_bytes": 0, "estimated_doc_count": int(lines), "desired_false_positive_rate": 0.0001}
    config = {
        "documents": [f"{folder}/documents/0.jsonl"],
        "dedupe": {"name": "lines", "paragraphs": {"attribute_name": "lines"}, "skip_empty": True},
        "bloom_filter": {"file": f"{folder}/attributes/bloom", "read_only": False, **bloom},
        "work_dir": {"input": f"{folder}/attributes/in", "output": f"{folder}/attributes/out"},
        "processes": 1,
    }
    began = time.monotonic()
    compiled.deduper_entrypoint(json.dumps(config))
    print(time.monotonic() - began)


def trl(corpus: str, tokenizer: str, out: str) -> None:
    """`apply_chat_template` in `datasets.map` on both cores, then TRL's packing. Prints the rows and the tokens."""
    import datasets
    import pyarrow.compute as pc
    from transformers import AutoTokenizer
    from trl import pack_dataset

    auto = AutoTokenizer.from_pretrained(tokenizer)

    def encode(batch: dict[str, list]) -> dict[str, list]:
        found: Any = auto.apply_chat_template(batch["messages"], return_assistant_tokens_mask=True)
        fitting = [at for at, ids in enumerate(found["input_ids"]) if len(ids) <= 2048]
        return {key: [found[key][at] for at in fitting] for key in ("input_ids", "assistant_masks")}

    dataset = datasets.Dataset.from_parquet(sorted(map(str, Path(corpus).glob("*.parquet"))), cache_dir=f"{out}/cache")
    dataset = dataset.map(encode, batched=True, num_proc=2, remove_columns=dataset.column_names)
    dataset = pack_dataset(dataset, 2048, map_kwargs={"num_proc": 2})
    dataset.save_to_disk(f"{out}/packed")
    print(len(dataset), pc.sum(pc.list_value_length(dataset.data["input_ids"])).as_py())


def script(corpus: str, tokenizer: str, begin: str, out: str) -> None:
    """What a user who cares about speed writes. It does not shuffle, hash, index or resume."""
    import awkward
    import gigatoken
    import numpy as np

    encoder = gigatoken.Tokenizer(tokenizer)
    Path(out).mkdir()
    for number, file in enumerate(sorted(Path(corpus).rglob("*.parquet"))):
        documents = encoder.encode_files(gigatoken.ParquetFileSource([str(file)], column="text"))
        lengths, ids = np.asarray(awkward.num(documents)), np.asarray(awkward.flatten(documents))
        np.insert(ids, np.cumsum(lengths) - lengths, int(begin)).astype(np.uint32, copy=False).tofile(
            f"{out}/{number}.bin"
        )


def transfers(bucket: str, prefix: str, folder: str) -> None:
    """Downloads what lies under `prefix`, and uploads the files of `folder`, with boto3's own parallel transfers."""
    import io
    from concurrent.futures import ThreadPoolExecutor

    import boto3

    client = boto3.client("s3")
    keys = [item["Key"] for item in client.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]]
    files = [file for file in Path(folder).rglob("*") if file.is_file()]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: client.download_fileobj(bucket, key, io.BytesIO()), keys))
        list(pool.map(lambda file: client.upload_file(str(file), bucket, f"copy/{file.name}"), files))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
