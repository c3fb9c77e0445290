"""Says what a job will give, from a small sample and without writing anything."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardmill.commands.estimates import Estimate, Glimpse, estimate, glimpse
from shardmill.config.schema import Config
from shardmill.engines.base import cores
from shardmill.engines.inline import InlineEngine
from shardmill.errors import ShardmillError
from shardmill.job import tokenizers
from shardmill.job.running import open_catalogs, prepare_tokenizer
from shardmill.stages.context import Context
from shardmill.stages.layout import auto_shard_tokens
from shardmill.stages.train import Training
from shardmill.texts import from_bytes
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.plan import narrowest
from shardmill.tokenizer.spec import Spec
from shardmill.tokenizer.training.blueprint import Blueprint
from shardmill.tokenizer.training.pieces import PieceFinder

LOCAL_BYTES, REMOTE_BYTES = 1 << 30, 128 << 20  # read, of all sources together
FAST_BYTES, SLOW_BYTES = 48 << 20, 2 << 20  # encoded, by the kernels or by a library
STAND_IN_ERROR = 0.04
INDEX_BYTES, TABLE_BYTES = 16, 32  # for each document: in the index, about; and in its part
WRITE_BYTES_PER_SECOND = 500e6  # on one core
RAY_SECONDS = 8


def _stand_in(config: Config, blueprint: Blueprint, glimpses: Sequence[Sequence[Glimpse]]) -> Spec:
    """The config's tokenizer, trained on windows that are not among those measured."""
    from shardmill.tokenizer.training.models import fit

    assert config.tokenizer.train is not None
    finder = PieceFinder(blueprint)
    batches = [finder.prepare(one.windows[1], Counter()) for source in glimpses for one in source]
    counts, _ = finder.count(batches).result()
    return fit(blueprint, config.tokenizer.train, counts, (batch.to_pylist() for batch in batches))[0]


def _used_tokens(config: Config, estimates: Sequence[Estimate]) -> list[float]:
    have = [one.tokens for one in estimates]
    weights = [source.weight or 0 for source in config.sources]
    weights = weights if any(weights) else have
    if not any(weights):
        raise ShardmillError("The sample of the sources holds no documents. Check `path` and `column`.")
    largest = min(tokens / weight for tokens, weight in zip(have, weights, strict=True) if weight) * sum(weights)
    return [(config.output.total_tokens or largest) * weight / sum(weights) for weight in weights]


def plan(config: Config) -> dict[str, Any]:
    context, output = Context(config, InlineEngine()), config.output
    tokenizer, catalogs = prepare_tokenizer(config, context.out, None), open_catalogs(context)
    if isinstance(tokenizer, Blueprint) and (saved := tokenizers.saved_tokenizer(context.out)):
        tokenizer = saved[0] if saved[1]["training"] == Training(context, catalogs, tokenizer).identity else tokenizer
    stand_in = isinstance(tokenizer, Blueprint)
    encoder = Encoder(tokenizer) if isinstance(tokenizer, Spec) else None
    fast = not tokenizer.steps and (
        encoder.plan is not None if encoder else getattr(tokenizer, "trainer", "") == "bytes"
    )

    # Each source's part of the sample follows its size, with a floor, so that a stand-in sees a fair mixture.
    sizes = np.array([1 + sum(file.size for file in catalog.input.files) for catalog in catalogs])
    parts = 0.75 * sizes / sizes.sum() + 0.25 / len(sizes)
    glimpses = [
        glimpse(
            catalog,
            int(part * (REMOTE_BYTES if catalog.remote else LOCAL_BYTES)),
            int(part * (FAST_BYTES if fast else SLOW_BYTES)) + 1,
        )
        for catalog, part in zip(catalogs, parts, strict=True)
    ]
    if isinstance(tokenizer, Blueprint):
        encoder = Encoder(_stand_in(config, tokenizer, glimpses))
    assert encoder is not None
    encoder.encode(from_bytes([b"loads the kernels, which is no part of the rate"]))
    separators = sum(token is not None for token in (output.begin_token, output.end_token))
    estimates = [estimate(catalog, seen, encoder, separators) for catalog, seen in zip(catalogs, glimpses, strict=True)]

    sources, warnings, seconds, encoded, documents = {}, [], 0.0, 0.0, 0.0
    used = _used_tokens(config, estimates)
    for catalog, one, tokens in zip(catalogs, estimates, used, strict=True):
        source, epochs = catalog.source, tokens / one.tokens if one.tokens else 0
        sources[source.name] = {
            "files": len(catalog.input.files),
            "stored_bytes": sum(file.size for file in catalog.input.files),
            "bytes": round(one.bytes),
            "documents": round(one.documents),
            "tokens": round(one.tokens),
            "uncertainty": round(math.hypot(one.error, STAND_IN_ERROR * stand_in), 4),
            "used_tokens": round(tokens),
            "epochs": round(epochs, 3),
        }
        if epochs > source.max_epochs * 1.000001 or (source.weight and not one.tokens):
            warnings.append(
                f"Source {source.name} looks too small for its share: raise its max_epochs, or lower its weight or "
                "total_tokens."
            )
        seconds += one.seconds_per_byte * one.bytes * (min(1, epochs) + stand_in)
        encoded += min(tokens, one.tokens)
        documents += one.documents * epochs
    tokens = round(sum(used))
    shard_tokens = output.shard_tokens or auto_shard_tokens(tokens)
    shards = tokens // shard_tokens if output.drop_last else -(-tokens // shard_tokens)
    if shards <= output.validation_shards:
        warnings.append("There will be no train shard. Lower output.shard_tokens or output.validation_shards.")
    written, workers = tokens * np.dtype(output.dtype).itemsize, config.execution.workers or cores()
    vocab_size = config.tokenizer.train.vocab_size if config.tokenizer.train else encoder.spec.size
    return {
        "sources": sources,
        "stand_in_tokenizer": stand_in,
        "tokens": tokens,
        "shard_tokens": shard_tokens,
        "shards": shards,
        "output_bytes": round(written + documents * INDEX_BYTES),
        "work_bytes": round(encoded * narrowest(vocab_size).itemsize + documents * TABLE_BYTES),
        "workers": workers,
        "seconds": round(
            (seconds + written / WRITE_BYTES_PER_SECOND) / workers + RAY_SECONDS * (config.execution.engine == "ray"), 1
        ),
        "warnings": warnings,
    }
