"""Takes documents out of a finished output.

The gaps are stored first, then the record, and then the shards are written aside and moved. Replacing the manifest ends
it. A run that finds a record which the manifest does not obey goes on from the stored gaps.
"""

import datetime
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardmill.commands.documents import Reader
from shardmill.commands.filling import Filler
from shardmill.commands.finding import Origin
from shardmill.commands.targets import Targets, emptied_headers, find_targets, taken_down
from shardmill.engines import Load
from shardmill.engines.runner import Runner
from shardmill.errors import ShardmillError
from shardmill.job.record import Record
from shardmill.loader.shards import Output
from shardmill.log import log
from shardmill.output import takedowns
from shardmill.output.files import File
from shardmill.output.folder import COUNTS, GAPS, STAGED, WORK, Naming, OutputFolder
from shardmill.output.index import Row, parquet_chunks
from shardmill.output.journal import Journal, Move, read_entry
from shardmill.output.manifest import Manifest
from shardmill.output.takedowns import Gaps, Takedown, read_gaps, read_takedowns, write_takedowns
from shardmill.output.work import WorkFolder, empty
from shardmill.shards.join import write_whole_files
from shardmill.shards.listing import IndexedSources
from shardmill.shards.rewriting import Rewriter
from shardmill.shards.writing import ShardWriter
from shardmill.storage import Access, locate
from shardmill.storage.claims import claim


def _gaps(reader: Reader, targets: Targets, count: int) -> Gaps:
    """With the earlier ones. Those that were filled from a document that now goes are filled again."""
    manifest, file = reader.manifest, reader.manifest.gaps
    old = read_gaps(reader.folder / file.path, file.sha256) if file else Gaps(takedowns.GAPS.empty_table(), 0, {})
    stretches = [*targets.stretches, *emptied_headers(manifest, targets.stretches, taken_down(reader))]
    gone = {origin for one in stretches for origin in (one.origin, Origin.of(one.document))}
    filler, rows = Filler(reader, gone), list[Row]()
    for gap in old.table.to_pylist():
        if Origin.of(gap, "from_") in gone:
            start = manifest.position(gap["shard"], gap["offset"])
            rows += filler.fill(Origin.of(gap), start, start + len(gap["tokens"]), gap)
        else:
            rows.append(gap)
    rows += [gap for one in stretches for gap in filler.gaps(one)]
    shards = (manifest.shards[at] for at in sorted({row["shard"] for row in rows}))
    hashes = {one.tokens_file.path: one.first_sha256 or one.tokens_file.sha256 for one in shards}
    return Gaps(pa.Table.from_pylist(rows, takedowns.GAPS), count, hashes)


def _rewriter(output: Output, file: File | None) -> Rewriter:
    (out, manifest), journal = output, Journal(output.folder, is_staged=True)
    writer = ShardWriter(
        journal.target,
        Naming.of(manifest.config),
        manifest.dtype,
        IndexedSources.of(manifest.inputs),
        pack=manifest.pack,
        pad=manifest.tokenizer.pad_token or 0,
        tokenizer=manifest.tokenizer.name,
        edition=manifest.edition,
        gaps=(out / file.path, file.sha256) if file else None,
    )
    return Rewriter(out, manifest, writer, journal)


def _changed_shards(output: Output, gaps: Gaps) -> list[int]:
    def rows(table: Any) -> set[tuple[int, str]]:
        return {(row["shard"], repr(row)) for row in table.to_pylist()}

    file = output.manifest.gaps
    old = rows(read_gaps(output.folder / file.path, file.sha256).table) if file else set()
    return sorted({shard for shard, _ in rows(gaps.table) - old})


def _apply(output: Output, runner: Runner, count: int) -> tuple[Output, int]:
    """Makes the output obey so many records. Also returns how many shards that changed."""
    (out, manifest), load = output, Load(output.folder.location.remote)
    file = File.of(out.location, f"{GAPS}.{count}")
    rewriter, numbers = _rewriter(output, file), _changed_shards(output, read_gaps(out / file.path, file.sha256))
    journal, shards = rewriter.journal, list(manifest.shards)
    entries = {one.name.partition(".")[0]: read_entry(one) for one in journal.entries()}
    done = {at: entry.shards[0] for at in numbers if (entry := entries.get(rewriter.key(at)))}
    left = [at for at in numbers if at not in done]
    for at, shard in (done | dict(zip(left, runner.results(rewriter, left, load), strict=True))).items():
        shards[at] = shard

    def move(files: Sequence[File]) -> None:
        runner.check_claim()
        staged = OutputFolder(journal.target).present(one.path for one in files)
        runner.results(
            Move.run, [Move(journal.target / path, out / path) for path in staged], load._replace(light=True)
        )

    move([one for at in numbers for one in shards[at].files])
    whole = manifest.joined_files
    if numbers:
        move(whole := write_whole_files(runner, journal, rewriter.writer.naming, out.location, shards))
    trained = manifest.trained_tokens and sum(one.trained_tokens or 0 if one.mask else one.tokens for one in shards)
    manifest = replace(manifest, shards=shards, joined_files=whole, trained_tokens=trained, takedowns=count, gaps=file)
    out.write_manifest(manifest)
    return Output(out, manifest), len(numbers)


def _clear_traces(output: Output) -> None:
    """Of the text, outside the shards."""
    (out, manifest), journal = output, Journal(output.folder)
    record, listed = Record.read(out, manifest), {file.path for file in manifest.files()}
    assert record is not None
    written = {*record.files, *(path for one in journal.entries() for path in read_entry(one).paths)}
    journal.delete([path for path in written - listed if path.startswith((f"{STAGED}/", f"{GAPS}."))])
    replace(record, files=sorted(listed | {path for path in record.files if not path.startswith(GAPS)})).write(out)
    journal.clear()
    (out / COUNTS).delete()
    WorkFolder(out / WORK, out, is_named=False).clear()
    access = Access(**manifest.config["output"].get("storage") or {})
    for path in manifest.work_dirs or filter(None, [manifest.config["execution"]["work_dir"]]):
        if files := empty(locate(path, access))[0]:
            log.info(f"The work folder {path} was emptied of its {files:,} file(s).")


def _record(output: Output, runner: Runner, ids: Sequence[str], reason: str, known: list[Takedown]) -> Targets:
    out, reader = output.folder, Reader(output)
    targets, today = find_targets(reader, runner, ids), datetime.datetime.now(datetime.UTC).date().isoformat()
    known += [
        Takedown(name, today, reason, sorted(targets.signatures[name]), sorted(targets.hashes[name])) for name in ids
    ]
    gaps = _gaps(reader, targets, len(known))
    runner.results(_rewriter(output, None).check, _changed_shards(output, gaps), Load(out.location.remote))
    Journal(out).announce([path := f"{GAPS}.{len(known)}"])
    File.write(out.location, path, parquet_chunks((table := gaps.to_table()).schema, [table], write_page_checksum=True))
    write_takedowns(out, known)
    return targets


def _check(manifest: Manifest, record: Record | None, ids: Sequence[str], out: OutputFolder) -> None:
    if not ids:
        raise ShardmillError("The list has no id. Write one on each line.")
    if not any(source["id_column"] for source in manifest.config["sources"]):
        raise ShardmillError(f"The job in {out} kept no ids. Make it again with an `id_column` and `exclude`.")
    if record and record.is_appending:
        raise ShardmillError(f"An append to {out} is unfinished, and may hold the documents too. Finish it first.")


def _result(ids: Sequence[str], earlier: Mapping[str, Takedown], targets: Targets, shards: int) -> dict[str, Any]:
    found = {name for one in targets.stretches for name in targets.ids[one.origin]}
    before = {name for name, one in earlier.items() if one.signatures or one.hashes}
    return {
        "removed": [name for name in ids if name in found],
        "removed_before": [name for name in ids if name in before],
        "unmatched": [name for name in ids if name not in found and name not in before],
        "documents": len({one.origin for one in targets.stretches}),
        "tokens": sum(one.stop - one.start for one in targets.stretches),
        "shards": shards,
    }


def remove(out: OutputFolder, runner: Runner, ids: Sequence[str], reason: str) -> dict[str, Any]:
    out.read_manifest()  # before a claim makes the folder
    with claim(out.location) as runner.check_claim:
        output, ids = Output(out, out.read_manifest()), list(dict.fromkeys(ids))
        _check(output.manifest, Record.read(*output), ids, out)
        known, shards, targets = read_takedowns(out, output.manifest.takedowns), 0, Targets([], {}, {}, {})
        out.delete_report()
        if len(known) > output.manifest.takedowns:
            output, shards = _apply(output, runner, len(known))
        earlier = {one.id: one for one in known}
        if new := [name for name in ids if name not in earlier]:
            targets = _record(output, runner, new, reason, known)
            output, more = _apply(output, runner, len(known))
            shards += more
        _clear_traces(output)
    return _result(ids, earlier, targets, shards)
