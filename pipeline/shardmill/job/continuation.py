"""Reads a config as the continuation of a finished job: what that job already has, and what is new.

The config may leave out earlier phases and sources. Old sources and files keep their numbers, and new ones follow.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardmill.config.schema import Config, Phase
from shardmill.config.source import Source
from shardmill.errors import ShardmillError
from shardmill.job.recipes import later_columns
from shardmill.job.record import Record
from shardmill.job.setting import Job
from shardmill.output.manifest import FIRST_PHASE, InputFile
from shardmill.sources.inputs import Input, entry_of, view_of
from shardmill.storage import Entry
from shardmill.storage.local import modified

MAY_CHANGE = ("weight", "max_epochs", "max_documents")  # of a source: these decide only what is drawn next


class Version(NamedTuple):
    config: Config
    inputs: list[Input]


class Continuation(NamedTuple):
    before: Version
    after: Version
    new_phases: int


def _shares(weights: Mapping[str, float] | None) -> dict[str, float] | None:
    return {name: round(one / sum(weights.values()), 9) for name, one in weights.items() if one} if weights else None


def _first_phase(stored: Mapping[str, Any], tokens: int | None, given: Sequence[Phase]) -> Phase:
    """The one mixture of a job without phases, as the config lists it if it does."""
    weights = {one["name"]: one["weight"] for one in stored["sources"] if one["weight"]}
    phase, first = Phase(name=FIRST_PHASE, tokens=stored["output"]["total_tokens"], weights=weights or None), given[0]
    is_alike = first.tokens in (phase.tokens, tokens) and _shares(weights) in (None, _shares(first.weights))
    return first if is_alike and (first.name == FIRST_PHASE or len(given) > 1) else phase


def _phases(record: Record, tokens: int | None, given: Sequence[Phase]) -> tuple[list[Phase], list[Phase]]:
    """The old ones, and the new."""
    stored = record.config.get("phases")
    old = [Phase(**one) for one in stored] if stored else [_first_phase(record.config, tokens, given)]
    by_name = {phase.name: phase for phase in old}
    for phase in given:
        known = by_name.get(phase.name, phase)
        if (known.tokens, _shares(known.weights)) != (phase.tokens, _shares(phase.weights)):
            raise ShardmillError(
                f"The output already has the phase {known.name}, with tokens {known.tokens} and weights "
                f"{known.weights}, and it cannot change. List it so, leave it out, or give the new one another name."
            )
    new = [phase for phase in given if phase.name not in by_name]
    if new and list(given[-len(new) :]) != new:
        raise ShardmillError(f"The new phase {new[0].name} is listed before an old one. It can only come after those.")
    return old, new


def _old_files_first(found: Input, old: Sequence[InputFile]) -> list[Entry]:
    """A file that has moved is known by its name and size, and its content is compared later."""
    listed = dict(zip(found.current.files, found.files, strict=True))
    by_path = {file.path: entry for file, entry in listed.items()}
    known, strangers = {file.path for file in old}, defaultdict(list)
    for file, entry in listed.items():
        if file.path not in known:
            strangers[entry.location.name, entry.size].append(entry)
    files = []
    for file in old:
        moved = strangers[file.path.rpartition("/")[2], file.size]
        if file.path not in by_path and not moved:
            raise ShardmillError(
                f"Source {found.name} no longer has {file.path}. An old source keeps its files: list that too, or give "
                "the new ones a source of their own."
            )
        files.append(by_path.get(file.path) or moved.pop(0))
    return list(dict.fromkeys([*files, *found.files]))


def _left_out(job: Job, stored: Mapping[str, Any], record: Record) -> Input:
    """An old source that the config does not list. Its files are needed only to mend a shard."""
    seen = record.last_seen(stored["name"])
    source = Source.model_validate(dict(stored) | seen.settings)
    files = [entry_of(source, file) for file in seen.files]
    now = [file if file.location.remote else file.location.stat() for file in files]
    files = [
        new if new and (new.size, modified(new.version)) == (file.size, modified(file.version)) else file
        for file, new in zip(files, now, strict=True)
    ]
    if source.has_callable:
        raise ShardmillError(f"A filter of source {source.name} was given from Python. List the source again.")
    view = view_of(source, job.steps.all_of(source), job.holdout, later_columns(source))
    job.publish_assets()
    return Input(source, view, files, seen.commit, seen.settings)


def _with_source(one: Input, **keys: Any) -> Input:
    return replace(one, source=one.source.model_copy(update=keys))


def continuation(job: Job, record: Record, tokens: int | None, found: Sequence[Input]) -> Continuation:
    """`tokens` are those that the output has, and `found` the config's sources."""
    config, by_name = job.config, {one.name: one for one in found}
    old_phases, new_phases = _phases(record, tokens, config.phases or [])
    before, after = [], []
    for stored in record.config["sources"]:
        old = record.last_seen(stored["name"]).files
        if one := by_name.pop(stored["name"], None):
            one = replace(one, files=_old_files_first(one, old))
            is_judged = config.dedup or one.source.dedup_lines or one.source.dedup_substrings
            if is_judged and one.source.max_documents != stored["max_documents"]:
                raise ShardmillError(f"With `dedup`, the max_documents of source {one.name} cannot change. Restore it.")
        elif stored["dataset"]:
            raise ShardmillError(f"Source {stored['name']} was given from Python. Give it again, with the new phases.")
        one = one or _left_out(job, stored, record)
        before.append(
            _with_source(replace(one, files=one.files[: len(old)]), **{key: stored[key] for key in MAY_CHANGE})
        )
        after.append(_with_source(one, weight=None))
    after += by_name.values()

    given = {source.name: source for source in config.sources}
    stored_sources = {one["name"]: one for one in record.config["sources"]}

    def version(inputs: list[Input], phases: list[Phase] | None, output_keys: dict[str, Any]) -> Version:
        sources = [
            (given.get(one.name) or Source(**stored_sources[one.name])).model_copy(
                update={key: getattr(one.source, key) for key in MAY_CHANGE}
            )
            for one in inputs
        ]
        output = config.output.model_copy(update=output_keys)
        return Version(config.model_copy(update={"sources": sources, "phases": phases, "output": output}), inputs)

    # A phase without weights takes from every source that is listed, and those left out are not.
    for phase in new_phases:
        if phase.weights is None and len(given) < len(after):
            raise ShardmillError(
                f"The config leaves out some of the output's sources. Give phase {phase.name} weights."
            )
    stored_output = record.config["output"]
    kept = {"total_tokens": stored_output["total_tokens"]}
    if not any(one.source.is_chat for one in before):  # so the key has had no say yet
        kept["train_on_prompts"] = stored_output.get("train_on_prompts", False)
    return Continuation(
        version(before, old_phases if record.config.get("phases") else None, kept),
        version(after, old_phases + new_phases, {"total_tokens": None}),
        len(new_phases),
    )
