"""Reads documents from their sources again, encodes them with the reference library, and compares."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.chat.encoding import ChatEncoder, framed
from shardmill.commands.rereading import documents_at, present_entry, stored_source
from shardmill.config.schema import Config
from shardmill.config.source import Source
from shardmill.hashing import LazyPermutation
from shardmill.job.chat import chat_encoder
from shardmill.job.record import Record
from shardmill.job.steps import StepMaker
from shardmill.loader.shards import Output, ShardStream
from shardmill.log import log
from shardmill.output.folder import TOKENIZER, WORK
from shardmill.output.index import read_index
from shardmill.output.manifest import Manifest
from shardmill.output.work import WorkFolder
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.inputs import view_of
from shardmill.sources.view import Documents
from shardmill.texts import starts_of
from shardmill.tokenizer.controls import UNTRAINED
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.harm import Notes
from shardmill.tokenizer.loading import read_spec
from shardmill.tokenizer.spec import Spec


def sample_index(output: Output, count: int) -> Iterator[dict[str, Any]]:
    """Rows of the index, chosen evenly among all documents, and the same each time."""
    starts = starts_of([shard.index_rows for shard in output.manifest.shards])
    chosen = np.sort(LazyPermutation(int(starts[-1]), "index")(np.arange(min(count, starts[-1]))))
    shards = np.searchsorted(starts, chosen, "right") - 1
    for shard in np.unique(shards).tolist():
        yield from read_index(output.folder, shard).take(chosen[shards == shard] - starts[shard]).to_pylist()


class _Reference:
    """Encodes one document with the tokenizer's library."""

    def __init__(self, spec: Spec, manifest: Manifest) -> None:
        self._spec, self._manifest = spec, manifest
        self._separators = Separators(manifest.tokenizer.begin_token, manifest.tokenizer.end_token)

    @cached_property
    def _chat(self) -> ChatEncoder:
        stored = self._manifest.config
        sources = [one | {"path": "-", "hub": None, "revision": None, "dataset": None} for one in stored["sources"]]
        config = Config(sources=sources, tokenizer=stored["tokenizer"], output=stored["output"])
        return chat_encoder(config, Encoder(self._spec, 1), self._separators, self._manifest.edition)

    def encode(self, document: Documents, source: Source) -> tuple[list[int], list[bool]]:
        """Its ids and its loss mask."""
        text = document.texts[0].as_py()
        if source.is_chat:
            (parts,) = self._chat.render(
                document.columns[CONVERSATION], document.texts, notes := Notes(), skips_bad=True
            )
            flagged = self._chat.finish(self._chat.controls.with_library(parts), notes).ids
            return (flagged % UNTRAINED).tolist(), (flagged < UNTRAINED).tolist()
        if source.parse_special_tokens:
            ids = (
                framed(
                    self._chat.controls.with_library(self._chat.parsed_texts(document, view_of(source))),
                    self._separators,
                ).ids
                % UNTRAINED
            ).tolist()
        else:
            begin, end = ([] if one is None else [one] for one in self._separators)
            ids = [*begin, *self._spec.library_ids([self._spec.steps.apply(text, Counter())])[0], *end]
        return ids, [True] * len(ids)


def compare_with_source(output: Output, count: int) -> tuple[int, dict[str, str]]:
    """Returns how many documents were compared, and the problems by path."""
    folder, manifest = output
    spec, stream = read_spec(folder / TOKENIZER), ShardStream([output], "all")
    reference = _Reference(spec, manifest)
    settings = {source["name"]: source for source in manifest.config["sources"]}
    record = Record.read(folder, manifest)
    assert record is not None
    last_seen = {
        (name, first.path): last
        for name, files in manifest.inputs.items()
        for first, last in zip(files.files, record.last_seen(name).files, strict=False)
    }
    cut_ends = {manifest.position(at, shard.tokens) for at, shard in enumerate(manifest.shards) if shard.ends_with_cut}
    compared, problems, steps = 0, {}, StepMaker(WorkFolder(folder / WORK, folder, is_named=False))
    rows = sorted(sample_index(output, count), key=lambda row: (row["source"], row["file"]))
    for (name, path), group in itertools.groupby(rows, lambda row: (row["source"], row["file"])):
        if settings[name]["dataset"] or (source := stored_source(settings[name], manifest.inputs[name])).has_callable:
            log.warning(
                f"Source {name}, or a filter of it, was given from Python, so its documents cannot be read again."
            )
            continue
        documents, recorded = list(group), last_seen[name, path]
        if (entry := present_entry(source, recorded)) is None:
            problems[path] = "this input is gone or has changed since the job ran, so it cannot be compared"
            continue
        found = documents_at(source, entry, {row["row"] for row in documents}, steps.rewriting(source))
        for row in documents:
            ids, trained = reference.encode(found[row["row"]], source) if row["row"] in found else ([], [])
            start, first = manifest.position(row["shard"], row["offset"]), row.get("start", 0)
            stop = start + row["length"]
            is_part = stop in cut_ends or row["length"] == manifest.pack
            own = slice(first, first + row["length"] if is_part else None)
            compared += 1
            if (stream[start:stop].tolist(), stream.loss_mask[start:stop].tolist()) == (ids[own], trained[own]):
                continue
            if entry.version != recorded.version:
                problems[path] = f"this input is gone or has changed since the job ran: row {row['row']} differs"
            else:
                problems[manifest.shards[row["shard"]].tokens_file.path] = (
                    f"the document at offset {row['offset']:,} is not {spec.library}'s encoding of {path}, row "
                    f"{row['row']}"
                )
    return compared, problems
