"""Puts together a finished job's manifest."""

from collections import Counter
from typing import Any

from shardmill.job.record import Record
from shardmill.job.tokenizers import file_entries
from shardmill.sources.units import Tally
from shardmill.stages.encode import NO_TOKENS, Encode
from shardmill.stages.layout import Layout
from shardmill.tokenizer.encoder import NO_TOKEN


def _source(laid_out: dict[str, Any], written: Counter[str]) -> dict[str, Any]:
    """rows + repeats = documents + all that is skipped."""
    tally = Tally.from_json(laid_out["tally"])
    usable = tally.documents - tally.skipped[NO_TOKENS]
    unused = {
        "not_needed": usable - laid_out["documents"],
        "dropped_last": laid_out["documents"] - written["documents"],
    }
    return {
        "rows": tally.rows,
        **{key: written[key] for key in ("documents", "bytes", "tokens")},
        "target_tokens": laid_out["target"],
        "repeats": max(0, laid_out["documents"] - usable),
        "skipped": dict(sorted((tally.skipped + Counter(unused)).items())),
        "mended": dict(sorted(tally.mended.items())),
    }


def _reserved(encode: Encode) -> bool:
    """Whether there are separators, and no text can be encoded to one."""
    plan, ids = encode.encoder.plan, {encode.begin, encode.end} - {NO_TOKEN}
    if plan is None or not ids:
        return False
    return ids <= encode.encoder.spec.special_ids and ids.isdisjoint(plan.merges.merged_ids.tolist())


def summarize(
    record: Record, layout: Layout, shards: list[dict[str, Any]], encode: Encode, training: dict[str, Any] | None
) -> dict[str, Any]:
    names, spec = [source["name"] for source in record.config["sources"]], encode.encoder.spec
    written: dict[str, Counter[str]] = {name: Counter() for name in names}
    for shard in shards:
        for name, counts in shard["sources"].items():
            written[name].update(counts)
    return {
        **{key: record.config["output"][key] for key in ("format", "dtype")},
        **{key: layout.facts[key] for key in ("shard_tokens", "tokens", "dropped_tokens")},
        "documents": sum(shard["documents"] for shard in shards),
        "cut_documents": sum(shard["ends_with_cut"] for shard in shards),
        "sources": {
            name: _source(one, written[name]) for name, one in zip(names, layout.facts["sources"], strict=True)
        },
        "tokenizer": {
            "identity": spec.identity,
            "vocab_size": spec.size,
            "begin_token": None if encode.begin == NO_TOKEN else encode.begin,
            "end_token": None if encode.end == NO_TOKEN else encode.end,
            "separators_reserved": _reserved(encode),
            "library": spec.library,
            "versions": spec.versions,
            "fast_path": encode.encoder.plan is not None,
            "slow_reason": encode.encoder.slow_reason,
            "training": training,
            "files": file_entries(spec),
        },
        "config": record.config,
        "inputs": record.inputs,
        "shards": shards,
    }
