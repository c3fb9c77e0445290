"""Gets a job's sources their cuts of repeated lines and passages: from the output's `cuts/`, or else by scanning."""

import itertools
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from shardmill.curation.losses import check_losses
from shardmill.curation.passages import Lines, Substrings
from shardmill.dedup.repeats import find_repeats
from shardmill.engines.runner import retry_if_corrupt
from shardmill.errors import ShardmillError
from shardmill.job.recipes import with_its_end
from shardmill.job.setting import Job
from shardmill.output.folder import CUTS, cuts_path
from shardmill.output.manifest import Run, Trimmed
from shardmill.shards.join import JoinTask
from shardmill.sources.catalog import Catalog
from shardmill.sources.cuts import LINES, SUBSTRINGS, SourceCuts, StoredCuts
from shardmill.sources.inputs import Input
from shardmill.sources.units import Tally, Unit
from shardmill.sources.view import Keeping


def _rules(resolved: Input) -> dict[str, Lines | Substrings]:
    lines, substrings = resolved.source.dedup_lines, resolved.source.dedup_substrings
    rules = {LINES: lines and Lines(lines.max_documents), SUBSTRINGS: substrings and Substrings(substrings.min_bytes)}
    return {step: rule for step, rule in rules.items() if rule}


def _with_keeping(job: Job, resolved: Input) -> Input:
    """Where several passes would each pay for extraction or for filters."""
    view, has_cuts = resolved.view, bool(_rules(resolved))
    if not ((has_cuts and view.steps) or ((has_cuts or job.config.dedup) and resolved.extractor)):
        return resolved
    return replace(resolved, view=replace(view, keeping=Keeping(job.work.curation, view.holdout, tuple(view.columns))))


class Trimming:
    """`catalogs` have their cuts. `trimmed` describes the files that are in the output once `to_copy` is done.

    The files that each run brought are judged beside the earlier ones, whose cuts stay as they are.
    """

    def __init__(
        self,
        job: Job,
        catalogs: Sequence[Catalog],
        runs: Sequence[Run] = (),
        known: Sequence[Trimmed] = (),
        damaged: Collection[str] | None = None,
    ) -> None:
        """With `damaged`, it only restores what is `known`."""
        self._job, self._damaged, self.trimmed = job, damaged, list(known)
        self.to_copy: list[JoinTask] = []
        self.catalogs = []
        for at, catalog in enumerate(catalogs):
            counts = {0, len(catalog.input.files), *(run.sources[at].files for run in runs if at < len(run.sources))}
            resolved = _with_keeping(job, catalog.input)
            has_any = any(one.source == catalog.source.name for one in known)
            if _rules(resolved) and (has_any or (damaged is None and job.uses_source(at))):
                resolved = replace(resolved, cuts=self._cuts(catalog.with_input(resolved), sorted(counts)))
            self.catalogs.append(catalog if resolved is catalog.input else catalog.with_input(resolved))

    def _cuts(self, catalog: Catalog, counts: Sequence[int]) -> SourceCuts:
        name, rules, scans = catalog.source.name, _rules(catalog.input), list[tuple[Unit, int]]()
        cuts = SourceCuts({step: [] for step in rules}, scans)
        for (first, stop), (step, rule) in itertools.product(itertools.pairwise(counts), rules.items()):
            known = next(
                (one for one in self.trimmed if (one.source, one.step, one.input_files) == (name, step, stop)), None
            )
            if known and not any(one.file.path in (self._damaged or ()) for one in known.files):
                cuts.by_step[step] += SourceCuts.stored(self._job.out, [known], name).by_step[step]
                continue
            whole = replace(catalog.input, files=catalog.input.files[:stop], view=catalog.input.view.both_sides())
            own = catalog.with_input(replace(whole, cuts=cuts.before(step))).between(*counts[: counts.index(stop) + 1])
            own, job = with_its_end(own), self._job
            made, read = retry_if_corrupt(partial(find_repeats, job.runner, job.work.curation, own, step, rule, first))
            if step == next(iter(rules)):
                check_losses(own, Tally.sum(tally for _, tally in read))
                scans += [(unit, tally.digest) for unit, tally in read if unit.file_number >= first]
            cuts.by_step[step] += self._listed(Trimmed(name, step, stop, made), known)
        return cuts

    def _listed(self, made: Trimmed, known: Trimmed | None) -> list[StoredCuts]:
        """`made` has its files in the work folder."""
        out, work = self._job.out, self._job.work.curation
        if known is None:
            numbered = enumerate(made.files, sum(len(one.files) for one in self.trimmed))
            known = replace(
                made, files=[replace(one, file=replace(one.file, path=cuts_path(at))) for at, one in numbered]
            )
            self.trimmed.append(known)
        elif [one.file.sha256 for one in known.files] != [one.file.sha256 for one in made.files]:
            raise ShardmillError(
                f"A file in {out}/{CUTS} is damaged, and cannot be made again as it was. Restore it from a copy."
            )
        pairs = zip(known.files, made.files, strict=True)
        self.to_copy += [JoinTask(out.location, to.file.path, work, [one.file]) for to, one in pairs]
        return [StoredCuts(work / one.file.path, one) for one in made.files]
