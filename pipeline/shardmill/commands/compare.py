"""Compares tokenizers on a config's sources."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.commands.estimates import text_bytes
from shardmill.config.schema import Config
from shardmill.engines.inline import InlineEngine
from shardmill.engines.runner import take_until
from shardmill.job.setting import Job
from shardmill.job.tokenizers import read_note
from shardmill.mixture.targets import overall_weights
from shardmill.output.files import File
from shardmill.output.folder import TOKENIZER, OutputFolder
from shardmill.sources.catalog import Catalog
from shardmill.sources.documents import read_documents
from shardmill.sources.holdout import Holdout
from shardmill.sources.units import Tally, Unit
from shardmill.storage import locate
from shardmill.texts import from_bytes, sizes, take
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.loading import is_named, load_spec
from shardmill.tokenizer.spec import DOCUMENT, Spec
from shardmill.training.sample import Seen

UNITS = 16  # that share a source's sample
MOST_READ = 4 << 30  # of a source, in search of what it holds out


def _samples_of(name: str, spec: Spec, config: Config) -> list[Seen]:
    """What a tokenizer was trained on, from the note that lies beside its folder."""
    folders = [locate(config.output.path, config.output.access)]
    if not is_named(name):
        place = locate(name, config.output.access)
        folders += [place.parent] if place.stat() else [place, place.parent]
        folders += [place.parent.parent] if place.parent.name == TOKENIZER else []
    for folder in folders:
        note = read_note(OutputFolder(folder))
        if note and note.report and note.files[0] == File.holding(note.files[0].path, spec.files[DOCUMENT]):
            return [Seen(**source["seen"]) for source in note.report["sources"].values()]
    return []


def _unit_texts(unit: Unit, samples: Sequence[Seen], size: int) -> Iterator[str]:
    tally = Tally()
    with closing(read_documents(unit, tally)) as batches:
        for batch in batches:
            texts = batch.texts
            unseen = np.ones(len(texts), bool)
            for sample in samples:
                unseen &= sample.excludes(unit, tally.documents - len(texts), len(texts))
            texts = take(texts, np.flatnonzero(unseen))
            count = int(np.searchsorted(np.cumsum(sizes(texts)), size)) + 1
            yield from texts[:count].to_pylist()
            size -= int(sizes(texts[:count]).sum())
            if size <= 0:
                return


def _texts(catalog: Catalog, samples: Sequence[Seen], size: int) -> list[str]:
    """About `size` bytes from across a source, of documents that none of the samples held."""
    targets = {sample.unit_bytes for sample in samples}
    if len(targets) > 1 or any(sample.seed and sample.last_key is None and sample.end is None for sample in samples):
        return []
    order = catalog.spread(size, "compare", target=next(iter(targets), None))
    # A unit that a capped sample took whole is not worth reading.
    useful = (unit for unit in order if all(one.last_key or one.excludes(unit, 1 << 60, 1)[0] for one in samples))
    units = [unit for unit, _ in zip(useful, range(UNITS), strict=False)]
    texts: list[str] = []
    for number, unit in enumerate(units):
        texts += _unit_texts(unit, samples, max(1, (size - sum(map(len, texts))) // (len(units) - number)))
    return texts


def _held_out_texts(catalog: Catalog, holdout: Holdout, size: int) -> list[str]:
    view = replace(catalog.input.view, holdout=holdout).held_out()
    units = take_until(catalog.spread(size / holdout.share, "compare"), lambda unit: unit.size, MOST_READ)
    texts: list[str] = []
    for number, unit in enumerate(units):
        if (lacking := size - sum(map(len, texts))) > 0:
            texts += _unit_texts(
                replace(unit, view=view), [], max(1, lacking // max(1, min(UNITS, len(units)) - number))
            )
    return texts


def _unseen_texts(catalog: Catalog, samples: Sequence[Seen], size: int) -> tuple[list[str], bool | None]:
    """Also whether training did not see them; None if nothing says that any tokenizer was trained on this source."""
    holdout, shares = catalog.input.view.holdout, [sample.holdout or 0 for sample in samples]
    used = holdout or Holdout(min(shares, default=0), as_read=any(sample.holdout_rule for sample in samples))
    if used.share and (texts := _held_out_texts(catalog, used, size)):
        return texts, all((one.holdout or 0) >= used.share and one.holdout_rule == used.rule for one in samples)
    same_documents = all(sample.curation == catalog.input.curation_key for sample in samples)
    if same_documents and not (holdout or any(shares)) and (texts := _texts(catalog, samples, size)):
        return texts, True if samples else None
    return _texts(catalog, [], size), False if samples else None


def _total(
    sources: Sequence[dict[str, Any]], weights: Sequence[float] | None, sizes: Sequence[float]
) -> dict[str, float]:
    """Bytes per token of the mixture. Weights are shares of tokens; without them, each source gives all that it has."""
    ratios = np.array([one["bytes_per_token"] for one in sources])
    shares = np.array(weights if weights else np.array(sizes) / np.maximum(ratios, 1e-9)) * (ratios > 0)
    shares = shares / (shares.sum() or 1)
    error = math.hypot(*(shares * [one["uncertainty"] for one in sources]))
    return {"bytes_per_token": round(float(shares @ ratios), 4), "uncertainty": round(error, 4)}


def _measure(encoder: Encoder, texts: list[str]) -> dict[str, Any]:
    spec, array = encoder.spec, from_bytes([text.encode() for text in texts])
    ids, ends = encoder.encode(array)
    decoded = spec.tokenizers.decode_batch(
        [one.tolist() for one in np.split(ids, ends)[:-1]], skip_special_tokens=False
    )
    ratio = int(sizes(array).sum()) / max(1, len(ids))
    residuals = sizes(array) - ratio * np.diff(ends, prepend=0)
    return {
        "tokens": len(ids),
        "bytes_per_token": round(ratio, 4),
        "uncertainty": round(2 * math.sqrt(np.sum(residuals**2)) / max(1, len(ids)), 4),  # two standard errors
        "vocabulary_used": round(int(np.count_nonzero(np.bincount(ids))) / spec.size, 4),
        "round_trip_failures": sum(spec.steps.undo(back) != text for back, text in zip(decoded, texts, strict=True)),
    }


def compare(names: Sequence[str], config: Config, size: int) -> dict[str, Any]:
    encoders = {name: Encoder(load_spec(name, config.output.access)) for name in names}
    trained_on = [sample for name, encoder in encoders.items() for sample in _samples_of(name, encoder.spec, config)]
    job, sources = Job.of(config, InlineEngine()), dict[str, Any]()
    for catalog in (catalogs := job.open_catalogs()):
        samples = [sample for sample in trained_on if sample.inputs == catalog.input.files_key and sample.seed]
        texts, held_out = _unseen_texts(catalog, samples, size)
        sources[catalog.source.name] = {
            "documents": len(texts),
            "bytes": sum(len(text.encode()) for text in texts),
            "held_out": held_out,
            "tokenizers": {name: _measure(encoder, texts) for name, encoder in encoders.items()},
        }
    weights = overall_weights(job.phases)
    text_sizes = [] if weights else [text_bytes(catalog) for catalog in catalogs]
    return {
        "vocab_sizes": {name: encoder.spec.size for name, encoder in encoders.items()},
        "sources": sources,
        "total": {
            name: _total([one["tokenizers"][name] for one in sources.values()], weights, text_sizes) for name in names
        },
    }
