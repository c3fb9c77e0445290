"""Times one encoder over the corpus, in a process of its own:
    python -m bench.encoders NAME TOKENIZER CORPUS EVERY PASSES

Each gets its input in the form that it takes fastest, prepared outside the clock, and gives its most compact output.
Before each file it prints an empty line, and waits for one.
"""

import base64
import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from bench.common import peak_of

BATCH_ROWS = 500
PEERS_FILE = "plain.json"  # with no special tokens for a peer to parse or add, and no decoder for it to refuse
Steps = tuple[Callable[[Any], Any], Callable[[Any], Any], Callable[[Any], Any]]  # prepare, encode, flatten


def _strings(array: Any) -> list[str]:
    return array.to_pylist()


def contender(name: str, folder: Path) -> Steps:
    file = str(folder / PEERS_FILE)
    if name == "shardmill":
        import shardmill

        return lambda array: array, shardmill.Tokenizer.load(folder).encode_batch, lambda out: out[0]
    if name == "gigatoken":
        import awkward
        import gigatoken

        return lambda array: array.cast("binary").to_pylist(), gigatoken.Tokenizer(file).encode_batch, awkward.flatten
    if name == "fastokens":
        import fastokens

        flat = fastokens.Tokenizer.from_file(file).encode_batch_flat
        return (
            _strings,
            lambda texts: flat(texts, split_special_tokens=True),
            lambda out: np.frombuffer(out[0], np.uint32),
        )
    if name == "splintr":
        import splintr

        return _strings, splintr.from_json(file).encode_batch_flat, lambda out: np.frombuffer(out[0], np.uint32)
    if name == "snaptokens":
        import snaptokens

        flat = snaptokens.Tokenizer.from_file(file).encode_batch_flat
        return _strings, flat, lambda out: np.frombuffer(out[0], np.uint32)
    if name == "nanotoken":
        import nanotoken

        return _strings, nanotoken.Tokenizer(file).encode_batch, lambda out: out.ids
    if name == "tiktoken":
        import tiktoken

        lines = map(bytes.split, (folder / "tokenizer.tiktoken").read_bytes().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        pattern = json.loads((folder / "tokenizer.tiktoken.json").read_text())["pattern"]
        encoding = tiktoken.Encoding("peer", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        return (
            _strings,
            lambda texts: [encoding.encode_to_numpy(text, disallowed_special=()) for text in texts],
            np.concatenate,
        )
    import tokenizers

    library = tokenizers.Tokenizer.from_file(file)
    encode = library.compile().encode_batch if name == "tokenizers 1.0" else library.encode_batch_fast
    return (
        _strings,
        lambda texts: encode(texts, add_special_tokens=False),
        lambda out: np.concatenate([one.ids for one in out]),
    )


def main(name: str, folder: str, corpus: str, every: str, passes: str) -> None:
    files = sorted(Path(corpus).glob("*/*.parquet"))
    try:
        prepare, encode, flatten = contender(name, Path(folder))
        encode(prepare(next(pq.ParquetFile(files[0]).iter_batches(1, columns=["text"]))["text"]))  # builds its tables
    except Exception as error:
        print(f"{name} refuses this tokenizer: {str(error)[:200]}", file=sys.stderr)
        print("null")
        return
    results = []
    for _ in range(int(passes)):
        seconds, size, digests, number = 0.0, 0, {}, 0
        for file in files:
            print(flush=True)
            input()
            for batch in pq.ParquetFile(file).iter_batches(BATCH_ROWS, columns=["text"]):
                if (number := number + 1) % int(every):
                    continue
                given = prepare(batch["text"])
                began = time.perf_counter()
                out = encode(given)
                seconds += time.perf_counter() - began
                size += batch["text"].cast("binary").total_values_length
                digests[number] = hashlib.sha256(np.ascontiguousarray(flatten(out), np.uint32).data).hexdigest()[:16]
        results.append({"seconds": seconds, "size": size, "digests": digests})
    print(json.dumps({"passes": results, "peak": peak_of(os.getpid())}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
