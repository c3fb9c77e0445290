"""Examples of what curation removed, each with its text and that of what it matched."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa

from shardmill.commands.rereading import document_at, masker_of, present_entry, rewriting_steps, stored_source
from shardmill.config.schema import Exclude
from shardmill.curation.barring import EXCLUDED, Barred
from shardmill.curation.decontamination import CONTAMINATED
from shardmill.curation.pii import stored_ids
from shardmill.dedup.match import OF_EARLIER
from shardmill.errors import ShardmillError, choices
from shardmill.job.record import Record
from shardmill.job.steps import excluded_ids
from shardmill.output.curated import REMOVED, opened
from shardmill.output.folder import OutputFolder
from shardmill.output.index import ROW_BITS
from shardmill.output.manifest import Curated, InputFiles, Manifest
from shardmill.output.takedowns import read_takedowns
from shardmill.sources.cuts import STEPS, SourceCuts
from shardmill.sources.ledger import BYTES_CUT
from shardmill.storage import Access, locate

EXAMPLES_OF_EACH, EXAMPLES_OF_ONE = 2, 10
MOST_FILES_SEARCHED, ROWS_SEARCHED = 100, 1000
SHOWN_CHARACTERS = 600
Result = Manifest | Curated


def removed_counts(result: Result) -> Counter[str]:
    counts = Counter[str]()
    for source in result.sources.values():
        counts.update({key: count for key, count in source.skipped.items() if key.partition(":")[0] in source.funnel})
    return counts


def _examples(folder: OutputFolder, result: Result, wanted: Counter[str]) -> Iterator[dict[str, Any]]:
    """The first rows with each reason."""
    import pyarrow.compute as pc

    assert result.curation is not None
    for file in result.curation.removed[:MOST_FILES_SEARCHED]:
        with opened(folder / file.path) as parquet:
            for batch in parquet.iter_batches(use_threads=False):
                for reason, count in wanted.items():
                    rows = batch.filter(pc.equal(batch["reason"], reason))[:count].to_pylist()
                    wanted[reason] -= len(rows)
                    yield from rows
                if not (wanted := +wanted):
                    return


def removals_with(folder: OutputFolder, result: Result, column: str, values: Collection[str]) -> list[dict[str, Any]]:
    import pyarrow.compute as pc

    found, wanted = [], pa.array(list(values), pa.string())
    for file in result.curation.removed if result.curation else ():
        with opened(folder / file.path) as parquet:
            for batch in parquet.iter_batches(use_threads=False):
                found += batch.filter(pc.is_in(batch[column], wanted)).to_pylist()
    return found


class _Texts:
    """Of the rows of an output's inputs, as far as those can still be read."""

    def __init__(self, folder: OutputFolder, result: Result) -> None:
        self._folder, self._result, self._barred = folder, result, Barred(read_takedowns(folder))
        self._steps = rewriting_steps(folder)
        record = Record.read(folder, result) if isinstance(result, Manifest) else None
        self._now = {name: record.last_seen(name) if record else files for name, files in result.inputs.items()}

    def _of(self, settings: dict[str, Any], first: InputFiles, now: InputFiles, path: str, row: int) -> str | None:
        with suppress(ShardmillError, ValueError, KeyError, StopIteration):
            source = stored_source(settings, first)
            file = next(new for old, new in zip(first.files, now.files, strict=False) if old.path == path)
            if (entry := present_entry(source, file)) and (found := document_at(source, entry, row)):
                if self._barred(found)[0]:
                    return None
                mask = masker_of(source)  # the report is part of the output
                return (mask(found.texts) if mask else found.texts)[0].as_py()[:SHOWN_CHARACTERS]
        return None

    def cut_passages(self, step: str, count: int) -> Iterator[dict[str, Any]]:
        """Some of each source's. Where documents are kept out, they may be such a one's text, and are not shown."""
        assert self._result.curation is not None
        trimmed = self._result.curation.trimmed
        is_hidden = self._result.config.get("exclude") or read_takedowns(self._folder)
        for name, listed in {one.source: one.files[0] for one in trimmed if one.step == step and one.files}.items():
            with opened(self._folder / listed.file.path) as parquet:
                rows = next(parquet.iter_batches(ROWS_SEARCHED, use_threads=False)).to_pylist()
            earlier = SourceCuts.stored(self._folder, trimmed, name).before(step)
            for row in list({row["stop"] - row["start"]: row for row in rows}.values())[:count]:
                text = None if is_hidden else self._passage(row, earlier)
                yield dict.fromkeys([*REMOVED.names, "matched_text"]) | row | {"reason": step, "text": text}

    def _passage(self, cut: dict[str, Any], earlier: SourceCuts) -> str | None:
        name, number = cut["source"], cut["address"] >> ROW_BITS
        settings = next(one for one in self._result.config["sources"] if one["name"] == name)
        with suppress(ShardmillError, ValueError):
            source = stored_source(settings, self._result.inputs[name])
            entry = not source.has_callable and present_entry(source, self._now[name].files[number])
            if entry and (found := document_at(source, entry, cut["row"], self._steps(source), earlier, number)):
                passage = found.texts[0].as_py().encode()[cut["start"] : cut["stop"]]
                return passage.decode(errors="ignore")[:SHOWN_CHARACTERS]
        return None

    def of_source(self, name: str, path: str, row: int) -> str | None:
        settings = next((one for one in self._result.config["sources"] if one["name"] == name), None)
        return self._of(settings, self._result.inputs[name], self._now[name], path, row) if settings else None

    def of_example(self, example: dict[str, Any]) -> dict[str, str | None]:
        """What was excluded or taken down is not shown, whichever step removed it, and nor are its copies."""
        hidden = self._hidden_ids
        is_hidden = hidden is None or any((example[key] or "").strip() in hidden for key in ("id", "matched_id"))
        is_hidden |= example["reason"] == EXCLUDED
        text = None if is_hidden else self.of_source(example["source"], example["file"], example["row"])
        return {"text": text, "matched_text": None if is_hidden else self.of_match(example)}

    @cached_property
    def _hidden_ids(self) -> set[str] | None:
        """None if the list of `exclude` cannot be read any more."""
        config = self._result.config
        found = set(stored_ids([one.id for one in read_takedowns(self._folder)], config["sources"]))
        if not config.get("exclude"):
            return found
        found |= {row["id"] for row in removals_with(self._folder, self._result, "reason", [EXCLUDED])}
        with suppress(ShardmillError):
            access = Access(**config["output"]["storage"] or {})
            return found | excluded_ids(Exclude.model_validate(config["exclude"]), access, config["sources"])
        return None

    def of_match(self, example: dict[str, Any]) -> str | None:
        name, path, row = (example[f"matched_{key}"] for key in ("source", "file", "row"))
        config, curation = self._result.config, self._result.curation
        if example["reason"].startswith(CONTAMINATED) and curation:
            settings = next(one for one in config["decontaminate"] if one["name"] == name)
            files = curation.evaluations[name].inputs
            return self._of(settings, files, files, path, row)
        if example["reason"] != OF_EARLIER:
            return self.of_source(name, path, row) if name else None
        for earlier in config["dedup"]["against"]:
            with suppress(ShardmillError):
                folder = OutputFolder(locate(earlier, Access(**config["output"]["storage"] or {})))
                if text := _Texts(folder, folder.read_result()).of_source(name, path, row):
                    return text
        return None


def removed(folder: OutputFolder, result: Result, reason: str | None = None) -> dict[str, Any]:
    """With a `reason`, only those that start with it."""
    if result.curation is None:
        raise ShardmillError(
            f"The job in {folder} has no `where`, `filters`, `dedup` or `decontaminate`, so removed nothing."
        )
    counts = removed_counts(result)
    chosen = {key: count for key, count in counts.items() if key.startswith(reason or "")}
    cut = {step: sum(one.mended.get(BYTES_CUT + step, 0) for one in result.sources.values()) for step in STEPS}
    cut = {step: size for step, size in cut.items() if size and step.startswith(reason or "")}
    if reason and not (chosen or cut):
        raise ShardmillError(f"Nothing was removed for the reason {reason!r}. {choices(reason, counts)}")
    each = max(EXAMPLES_OF_EACH, EXAMPLES_OF_ONE // (len(chosen) + len(cut))) if reason else EXAMPLES_OF_EACH
    examples = _examples(folder, result, Counter({key: min(each, count) for key, count in chosen.items()}))
    texts, order = _Texts(folder, result), list(chosen)
    return {
        "reasons": chosen,
        "bytes_cut": cut,
        "examples": [
            one | texts.of_example(one) for one in sorted(examples, key=lambda one: order.index(one["reason"]))
        ]
        + [one for step in cut for one in texts.cut_passages(step, each)],
    }
