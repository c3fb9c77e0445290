"""Reads documents from their sources again, encodes them with the reference library, and compares."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.chat.encoding import ChatEncoder, framed
from shardmill.commands.rereading import Sources, masker_of
from shardmill.config.schema import Config
from shardmill.config.source import Source
from shardmill.hashing import LazyPermutation
from shardmill.job.chat import chat_encoder
from shardmill.job.recipes import tagger_of
from shardmill.loader.shards import Output, ShardStream
from shardmill.log import log
from shardmill.output.folder import TOKENIZER
from shardmill.output.index import COPY, FILES, GROUP, TAKEN_DOWN, Row, read_index
from shardmill.output.manifest import Manifest
from shardmill.parts.layouts import lay_out
from shardmill.shards.rereading import start_among
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.inputs import view_of
from shardmill.sources.layout import NONE
from shardmill.sources.verdicts import DUPLICATES
from shardmill.sources.view import Documents
from shardmill.texts import starts_of
from shardmill.tokenizer.controls import UNTRAINED
from shardmill.tokenizer.encoder import Encoder, Separators
from shardmill.tokenizer.harm import Notes
from shardmill.tokenizer.loading import read_spec
from shardmill.tokenizer.spec import Spec

ROWS_AT_ONCE = 10_000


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

    def encode_layout(self, document: Documents, copy: int, source: Source) -> tuple[list[int], list[int]]:
        """Its ids, and where those of each of its files start."""
        layout = lay_out(document, np.array([0]), np.array([copy]), view_of(source).fim, self._spec)
        (ids, end), starts = ([] if one is None else [one] for one in self._separators), []
        plan = self._chat.controls.encoder.plan
        marks_first = plan is not None and plan.cutting.prefix_space == "first"
        for text, token, address in zip(
            layout.texts.to_pylist(), layout.tokens.tolist(), layout.addresses, strict=True
        ):
            starts += [len(ids)] * int(address != NONE)
            if token != NONE and marks_first:  # which the library does unless it sees the token
                controls = self._chat.controls
                ids += (
                    controls.with_library([f"{self._spec.token_text(token)}{controls.escaped(text)}"]).ids % UNTRAINED
                ).tolist()
            else:
                ids += ([token] if token != NONE else []) + self._spec.library_ids([text])[0]
        return ids + end, starts


def _tag_problem(row: Row, document: Documents, source: Source, manifest: Manifest) -> str | None:
    """What cannot be told from the rows at hand is not checked: a count of duplicates, and a joined document's rank."""
    tagger = replace(tagger_of(source), cutoffs=manifest.sources[source.name].cutoffs, mask=masker_of(source))
    if (manifest.config.get("dedup") and DUPLICATES in tagger.columns) or (source.join and manifest.pack):
        tagger = replace(tagger, repeat=None, group_by=None if DUPLICATES in tagger.columns else tagger.group_by)
    copies, groups, _ = tagger(document)
    if groups is not None and groups[0].as_py() != row[GROUP]:
        return f"belongs to the group {groups[0].as_py()}, and not to {row[GROUP]}"
    is_held_out = manifest.shards[row["shard"]].split == "val" and manifest.config.get("holdout")
    if tagger.repeat and row[COPY] >= (1 if is_held_out else copies[0]):
        return f"is copy {row[COPY] + 1} of a document that is to have {1 if is_held_out else copies[0]}"
    return None


def compare_with_source(output: Output, count: int) -> tuple[int, dict[str, str]]:
    """Returns how many documents were compared, and the problems by path."""
    folder, manifest = output
    spec, stream = read_spec(folder / TOKENIZER), ShardStream([output], "all")
    reference = _Reference(spec, manifest)
    sources, compared, problems = Sources(output), 0, {}
    cut_ends = {manifest.position(at, shard.tokens) for at, shard in enumerate(manifest.shards) if shard.ends_with_cut}

    def problem(row: Row, document: Documents | None, source: Source) -> str | None:
        ids, trained, first = list[int](), list[bool](), row.get("start", 0)
        if document and (source.fim or source.join):
            ids, starts = reference.encode_layout(document, row.get(COPY, 0), source)
            trained, first = [True] * len(ids), start_among(first, row.get(FILES) or [], starts)
        elif document:
            ids, trained = reference.encode(document, source)
        stop = (start := manifest.position(row["shard"], row["offset"])) + row["length"]
        own = slice(first, first + row["length"] if stop in cut_ends or row["length"] == manifest.pack else None)
        if not document or (stream[start:stop].tolist(), stream.loss_mask[start:stop].tolist()) != (
            ids[own],
            trained[own],
        ):
            return f"is not {spec.library}'s encoding of {row['file']}, row {row['row']}"
        return None if stop in cut_ends and source.join else _tag_problem(row, document, source, manifest)

    rows = [row for row in sample_index(output, count) if not row.get(TAKEN_DOWN)]
    rows.sort(key=lambda row: (row["source"], row["file"]))
    for name, own in itertools.groupby(rows, lambda row: row["source"]):
        if (source := sources.source(name)) is None:
            log.warning(
                f"Source {name}, or a filter of it, was given from Python, so its documents cannot be read again."
            )
            continue
        for some in iter(lambda: list(itertools.islice(own, ROWS_AT_ONCE)), []):  # noqa: B023
            for row, document in sources.documents(source, some, spec):
                compared += 1
                if (found := problem(row, document, source)) and row["file"] in sources.touched:
                    problems[row["file"]] = (
                        f"this input is gone or has changed since the job ran: row {row['row']} differs"
                    )
                elif found:
                    shard = manifest.shards[row["shard"]].tokens_file.path
                    problems[shard] = f"the document at offset {row['offset']:,} {found}"
    gone = "this input is gone or has changed since the job ran, so it cannot be compared"
    return compared, problems | dict.fromkeys(sources.absent, gone)
