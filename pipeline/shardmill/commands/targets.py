"""What a takedown of some ids takes out of the shards, and the signatures by which it stays out."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardmill.commands.decoding import Decoding
from shardmill.commands.documents import Reader
from shardmill.commands.finding import Origin, Sought, Stretch, by_name, exact_copies, tokens_by_origin
from shardmill.commands.removed import removals_with
from shardmill.commands.rereading import Sources
from shardmill.curation.barring import MINHASH
from shardmill.curation.pii import stored_ids
from shardmill.dedup.match import DUPLICATE
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError
from shardmill.loader.shards import Output
from shardmill.output.index import FILES, ROW_BITS
from shardmill.output.manifest import Manifest
from shardmill.output.takedowns import read_gaps
from shardmill.shards.rereading import documents_at
from shardmill.sources.view import Documents
from shardmill.texts import from_bytes, hashes_of


class Targets(NamedTuple):
    stretches: list[Stretch]
    ids: dict[Origin, set[str]]  # for each row of the input: the ids that it goes for
    signatures: dict[str, set[str]]  # by id
    hashes: dict[str, set[str]]


def _from_input(output: Output, origins: Collection[Origin]) -> Iterator[tuple[Origin, Documents, bool]]:
    """If that is unchanged: each as read, after the filters and after the cuts; and whether that form is its last."""
    sources = Sources(output)
    for name, group in itertools.groupby(sorted(origins), lambda one: one.source):
        own, paths = list(group), sources.paths[name]
        with suppress(ShardmillError):
            if (source := sources.source(name)) is None:
                continue
            units = sources.units(source, {one.file for one in own})
            own = [one for one in own if one.file not in sources.absent | sources.touched]
            addresses = np.array([(paths[one.file] << ROW_BITS) + one.row for one in own], np.int64)
            as_read = {at: replace(one, view=one.view.without_steps()) for at, one in units.items()}
            uncut = {at: replace(one, view=replace(one.view, cuts=())) for at, one in units.items()}
            stages = [as_read, *([uncut] if uncut != as_read else []), *([units] if units != uncut else [])]
            for stage in stages:
                for _, batch, wanted, places in documents_at(stage, addresses):
                    for at, place in zip(wanted, places, strict=True):
                        yield own[at], batch.take(np.array([place])), stage is stages[-1]


def _named(output: Output, runner: Runner, ids: Sequence[str]) -> Targets:
    """A document that dedup removed stands for its twin too."""
    given, names = stored_ids(ids, output.manifest.config["sources"]), defaultdict[Origin, set[str]](set)
    for row in removals_with(*output, "id", given):
        for prefix in ("", "matched_") if row["reason"] == DUPLICATE else ("",):
            names[Origin.of(row, prefix)].add(given[row["id"]])
    stretches = by_name(output, runner, given, names)
    for one in stretches:
        if name := given.get((one.id or "").strip()):
            names[one.origin].add(name)
    return Targets(stretches, names, defaultdict(set), defaultdict(set))


def find_targets(reader: Reader, runner: Runner, ids: Sequence[str]) -> Targets:
    output, decoding = Output(reader.folder, reader.manifest), Decoding(reader, reader.stream.tokenizer._spec)
    targets = stretches, names, signatures, hashes = _named(output, runner, ids)
    documents, sought = list(_from_input(output, names)), list[Sought]()
    read = {origin for origin, _, _ in documents}
    for origin, tokens in tokens_by_origin(reader, stretches).items():
        sought.append(Sought(tokens, text := decoding.text_of_row(tokens, origin.source), names[origin]))
        if origin not in read and (valid := text.decode(errors="ignore").encode()):
            documents.append((origin, Documents(from_bytes([valid]), np.zeros(1, np.int64), None), True))
    for origin, document, is_last in documents:
        tokens = reader.stream.tokenizer.encode(document.texts[0].as_py())
        sought.append(Sought(tokens, decoding.text_of_row(tokens), names[origin]))
        for name in names[origin]:
            hashes[name].add(f"{hashes_of(document.texts)[0]:016x}")
            signatures[name] |= {MINHASH.signatures(document).tobytes().hex()} if is_last else set()
    copies = exact_copies(decoding, runner, sought)
    if new := copies.keys() - names.keys() - taken_down(reader):
        stretches += by_name(output, runner, (), new)
    for origin, own in copies.items():
        names[origin] |= own
    return targets


def taken_down(reader: Reader) -> set[Origin]:
    """By earlier takedowns."""
    file = reader.manifest.gaps
    gaps = read_gaps(reader.folder / file.path, file.sha256).table.select(Origin._fields).to_pylist() if file else []
    return set(map(Origin.of, gaps))


def emptied_headers(manifest: Manifest, stretches: Sequence[Stretch], earlier: set[Origin]) -> Iterator[Stretch]:
    """Of the joined documents of which no file is left."""
    gone = earlier | {one.origin for one in stretches}
    for row in {(one.document["shard"], one.document["offset"]): one.document for one in stretches}.values():
        if (files := row.get(FILES)) and not row.get("start") and all(Origin.of(row | one) in gone for one in files):
            start = manifest.position(row["shard"], row["offset"])
            yield Stretch(Origin.of(row), None, row, start, start + files[0]["start"])
