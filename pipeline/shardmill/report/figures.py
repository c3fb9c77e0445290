"""The numbers behind the report. A large output is sampled, and the page says so."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardmill.commands.against_source import sample_index
from shardmill.commands.display import funnel_rows, group_rows
from shardmill.commands.inspect import Inspector, summary
from shardmill.commands.removed import removed
from shardmill.loader.scores import STEP_TOKENS, count_tokens
from shardmill.loader.shards import Output
from shardmill.output.index import read_index
from shardmill.output.manifest import Manifest
from shardmill.tokenizer.plan import merge_list
from shardmill.tokenizer.spec import Spec

MOST_COUNTED_STEPS = 200
MOST_INDEXES = 100
MOST_BARS = 120
POINTS = 60
RARE = 10
LISTED_TOKENS = 60
SAMPLES_PER_SOURCE = 2
SAMPLE_TOKENS = 80


def _mixture(manifest: Manifest) -> dict[str, Any]:
    """Adjoining shards share a bar when there are many."""
    shards, names = manifest.shards, list(manifest.sources)
    weights = [source["weight"] or 0 for source in manifest.config["sources"]]
    if manifest.phases:
        weights = [sum(phase.target_tokens.get(name, 0) for phase in manifest.phases) for name in names]
    tokens = np.array(
        [[shard.sources[name].tokens if name in shard.sources else 0 for name in names] for shard in shards]
    )
    step = -(-len(shards) // MOST_BARS)
    grouped = np.add.reduceat(tokens, np.arange(0, len(shards), step))
    return {
        "asked": {name: weight / sum(weights) for name, weight in zip(names, weights, strict=True)}
        if any(weights)
        else None,
        "phase_starts": {phase.name: phase.first_shard for phase in manifest.phases},
        "shards_per_bar": step,
        "per_shard": dict(zip(names, (grouped / grouped.sum(axis=1, keepdims=True)).T.tolist(), strict=True)),
    }


def _lengths(output: Output) -> dict[str, Any]:
    folder, manifest = output
    edges, shards = 2 ** np.arange(0, 32.5, 0.5), len(manifest.shards)
    counts = {name: np.zeros(len(edges) - 1, np.int64) for name in manifest.sources}
    for shard in range(0, shards, -(-shards // MOST_INDEXES)):
        index = read_index(folder, shard, ["source", "length"])
        sources, lengths = np.array(index["source"].to_pylist()), index["length"].to_numpy()
        for name in counts if len(index) else ():
            counts[name] += np.histogram(lengths[sources == name], edges)[0]
    used = np.flatnonzero(sum(counts.values()))
    kept = slice(used[0], used[-1] + 1)
    return {
        "edges": edges[kept.start : kept.stop + 1].tolist(),
        "counts": {name: row[kept].tolist() for name, row in counts.items()},
        "sampled": shards > MOST_INDEXES,
    }


def _log_steps(first: int, last: int) -> NDArray[np.int64]:
    return np.unique(np.geomspace(max(1, first), last, POINTS).round().astype(np.int64))


def _frequency(spec: Spec, counts: NDArray[np.int64], sampled: bool) -> dict[str, Any]:
    ordinary = np.ones(len(counts), bool)
    ordinary[list(spec.special_ids)] = False
    ranked = np.sort(counts[counts > 0])[::-1]
    ranks = _log_steps(1, len(ranked))

    def listed(chosen: NDArray[np.bool_]) -> dict[str, Any]:
        ids = np.flatnonzero(chosen & ordinary)
        some = ids[:: max(1, len(ids) // LISTED_TOKENS)][:LISTED_TOKENS].tolist()
        return {
            "count": len(ids),
            "examples": [[at, spec.token_bytes[at].decode(errors="backslashreplace")] for at in some],
        }

    return {
        "counted": int(counts.sum()),
        "sampled": sampled,
        "ranks": ranks.tolist(),
        "counts": ranked[ranks - 1].tolist(),
        "unused": listed(counts == 0),
        "rare": listed((counts > 0) & (counts < RARE)) | {"below": RARE},
    }


def compression(spec: Spec, counts: NDArray[np.int64], text_bytes: float) -> dict[str, Any] | None:
    """Bytes per token if the last merges were left out. Undoing a merge turns each of its tokens into its two parts,
    which is just what the shorter list would have given."""
    model = spec.document["model"]
    if not model.get("merges") or model.get("continuing_subword_prefix"):
        return None
    ids, counts_left = model["vocab"], counts.tolist()
    parts = {ids[left + right]: (ids[left], ids[right]) for left, right in reversed(merge_list(model))}
    tokens = [sum(counts_left)]
    for made, (left, right) in sorted(parts.items(), reverse=True):
        counts_left[left] += counts_left[made]
        counts_left[right] += counts_left[made]
        tokens.append(tokens[-1] + counts_left[made])
    sizes = _log_steps(spec.size - len(parts), spec.size)
    return {"sizes": sizes.tolist(), "bytes_per_token": (text_bytes / np.array(tokens)[spec.size - sizes]).tolist()}


def _samples(inspector: Inspector) -> list[dict[str, Any]]:
    chosen: dict[str, list[dict[str, Any]]] = {name: [] for name in inspector.manifest.sources}
    for document in sample_index(inspector.output, 60):
        chosen[document["source"]].append(document)
    return [inspector.opening(one) for documents in chosen.values() for one in documents[:SAMPLES_PER_SOURCE]]


def gather(output: Output) -> dict[str, Any]:
    inspector, manifest = Inspector(output, SAMPLE_TOKENS), output.manifest
    stream, spec = inspector.stream, inspector.stream.tokenizer._spec
    steps = range(0, len(stream), STEP_TOKENS)
    counts = count_tokens(stream, steps[:: -(-len(steps) // MOST_COUNTED_STEPS)])
    real = sum(shard.tokens - shard.padding for shard in manifest.shards)
    text_bytes = sum(source.bytes for source in manifest.sources.values()) * counts.sum() / real
    short = summary(output)
    return short | {
        "funnels": {name: list(funnel_rows(one)) for name, one in short["sources"].items() if "funnel" in one},
        "removed": removed(*output)["examples"] if manifest.curation else [],
        "groups": group_rows(short),
        "name": manifest.config["name"],
        "mixture": _mixture(manifest),
        "lengths": _lengths(output),
        "frequency": _frequency(spec, counts, len(steps) > MOST_COUNTED_STEPS),
        "compression": compression(spec, counts, text_bytes),
        "samples": _samples(inspector),
    }
