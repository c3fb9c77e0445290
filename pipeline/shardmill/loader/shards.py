"""Finished outputs' shards as one sequence of tokens."""

import bisect
import functools
import hashlib
import itertools
import json
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.errors import ShardmillError, choices
from shardmill.hashing import fingerprint
from shardmill.loader.shard_files import PADDING, ShardFiles, damaged, mapped, runs_of, stretches_of
from shardmill.loader.stream import Phase, TokenStream
from shardmill.output.brief import Columns
from shardmill.output.folder import TOKENIZER, OutputFolder
from shardmill.output.manifest import FIRST_PHASE, SPLITS, Manifest
from shardmill.records import to_json
from shardmill.storage import Access, locate

if TYPE_CHECKING:
    from shardmill.tokenizer.api import Tokenizer

FETCHES = 32  # at a time
HASHED_SHARDS = 1024

Path = str | os.PathLike[str]


class Output(NamedTuple):
    folder: OutputFolder
    manifest: Manifest


class Range(NamedTuple):
    shard: ShardFiles
    start: int
    stop: int


class _Shards:
    """A stream's, each of which is opened when it is first needed. A row is an output's number, and a shard's there."""

    def __init__(self, outputs: Sequence[Output], rows: NDArray[np.int64]) -> None:
        self._outputs, self._rows, self._opened = outputs, rows, dict[int, ShardFiles]()

    def __getitem__(self, at: int) -> ShardFiles:
        if at not in self._opened:
            output, number = self._rows[at].tolist()
            folder, manifest = self._outputs[output]
            self._opened[at] = ShardFiles(folder, manifest, number)
        return self._opened[at]


def _by_phase(
    folders: list[OutputFolder], names: list[str | None], is_train: list[bool]
) -> tuple[Any, list[str | None]]:
    """Takes each shard's output and phase. Joins the phases of one name, and gives the shards' order and phases."""
    orders: dict[OutputFolder, dict[str, None]] = {}
    joined = [name or (FIRST_PHASE if trains else None) for name, trains in zip(names, is_train, strict=True)]
    for (folder, name), _ in itertools.groupby(zip(folders, joined, strict=True)):
        if name:
            orders.setdefault(folder, {})[name] = None
    if len(orders) < 2 or not any(names):
        return slice(None), names
    order = max([list(own) for own in orders.values()], key=len)
    if len(order) == 1:  # no output says which comes first, so the list does
        order = list({name: None for own in orders.values() for name in own})
    for folder, own in orders.items():
        if list(own) != [name for name in order if name in own]:
            raise ShardmillError(
                f"{folder} has the phases {list(own)}, which do not fit into the order {order} of another output. "
                "Open one phase at a time, with `phase=`."
            )
    ranks = {name: rank for rank, name in enumerate([None, *order])}
    places = sorted(range(len(names)), key=lambda at: ranks[joined[at]])
    return places, [joined[at] for at in places]


def _chosen(manifest: Manifest, columns: Columns, split: str, source: str | None, phase: str | None) -> Columns:
    """With `tokens` of the source, which are 0 in a shard that the stream lacks."""
    if split not in SPLITS:
        raise ShardmillError(f"There is no split {split!r}. {choices(split, SPLITS)}")
    tokens, sources, phases = columns.tokens, list(manifest.sources), [one.name for one in manifest.phases]
    if source in sources:
        tokens = columns.by_source[:, sources.index(source)].astype(np.int64)
    elif source and (found := manifest.groups.get(source)):
        amounts = (manifest.shards[at].sources.get(found[0]) for at in range(len(tokens)))
        tokens = np.array([one.groups.get(found[1], 0) if one else 0 for one in amounts], np.int64)
    elif source:
        tokens = tokens * 0
    tokens = tokens if split == "all" else tokens * (columns.is_train == (split == "train"))
    if phase:
        tokens = tokens * (columns.phases == (phases.index(phase) if phase in phases else -2))
    return columns._replace(tokens=tokens)


def _identity(hashes: NDArray[np.uint8], *more: str | None) -> str:
    """The `fingerprint` of a list of the hashes and of `more`, without that list."""
    digest = hashlib.sha256(b"[[")
    for first in range(0, len(hashes), HASHED_SHARDS):
        text = hashes[first : first + HASHED_SHARDS].tobytes().hex(" ", 32).replace(" ", '", "')
        digest.update(f'{", " * bool(first)}"{text}"'.encode())
    digest.update(json.dumps([[], *more])[2:].encode())
    return digest.hexdigest()[:32]


class ShardStream(TokenStream):
    def __init__(
        self,
        outputs: Sequence[Output],
        split: str,
        source: str | None = None,
        phase: str | None = None,
        columns: Sequence[Columns] = (),
    ) -> None:
        """Use `open_shards`."""
        self._outputs, self._source = outputs, source
        rows, sizes, hashes, folders, names, is_train, self.has_masks = [], [], [], [], [], [], False
        for at, (folder, manifest) in enumerate(outputs):
            own = _chosen(manifest, columns[at] if columns else Columns.of(manifest), split, source, phase)
            numbers, known = np.flatnonzero(own.tokens), [*(one.name for one in manifest.phases), None]
            rows.append(np.stack([np.full(len(numbers), at), numbers], axis=1))
            sizes.append(own.tokens[numbers])
            hashes.append(own.hashes[numbers])
            folders += [folder] * len(numbers)
            names += [known[place] for place in own.phases[numbers].tolist()]
            is_train += own.is_train[numbers].tolist()
            self.has_masks |= bool(own.has_mask[numbers].any())
        order, self._phase_names = _by_phase(folders, names, is_train)
        self._shards = _Shards(outputs, np.concatenate(rows)[order])
        self._hashes = (hashes[0] if len(hashes) == 1 else np.concatenate(hashes))[order]
        self._starts = [0, *np.cumsum(np.concatenate(sizes)[order], dtype=np.int64).tolist()]
        self._length = self._starts[-1]
        self.dtype = np.result_type(*(manifest.dtype for _, manifest in outputs)).newbyteorder("<")
        self.vocab_size = outputs[0].manifest.tokenizer.vocab_size
        self.identity = _identity(self._hashes, *filter(None, [source]))
        self._is_local = not any(folder.location.remote for folder, _ in outputs)
        self._is_plain = self._is_local and not source and all(manifest.dtype == self.dtype for _, manifest in outputs)
        self._is_plain &= all(manifest.format != "parquet" for _, manifest in outputs)
        marks, sources = outputs[0].manifest.tokenizer, outputs[0].manifest.config["sources"]
        if marks.end_token is None and not all(one.get("messages") or one.get("prompt") for one in sources):
            self.lacking_stop = marks.begin_token
        packs = {manifest.pack for _, manifest in outputs}
        self.is_packed, self.row_length = any(packs), packs.pop() if len(packs) == 1 else None

    @property
    def content(self) -> str:
        return fingerprint(self.identity, [manifest.gaps and manifest.gaps.sha256 for _, manifest in self._outputs])

    def row_edges(self) -> NDArray[np.int64] | None:
        if not (self._source and self.row_length):
            return None
        edges = []
        for shard, first, _, _ in self._by_shard(0, self._length):
            offsets, starts, _ = runs_of(shard, self._source)
            edges.append(first + starts[np.flatnonzero(np.diff(offsets // self.row_length, prepend=-1))])
        return np.concatenate([*edges, [self._length]])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("manifest", "tokenizer")}

    @functools.cached_property
    def manifest(self) -> dict[str, Any]:
        """The first output's."""
        folder, manifest = self._outputs[0]
        return to_json(manifest if manifest.inputs else folder.read_manifest())

    @functools.cached_property
    def tokenizer(self) -> "Tokenizer":
        from shardmill.tokenizer.api import Tokenizer
        from shardmill.tokenizer.loading import read_spec

        folder, manifest = self._outputs[0]
        for file in manifest.tokenizer.files:
            if problem := file.problem(folder.location):
                raise damaged(folder, file, problem)
        return Tokenizer(read_spec(folder / TOKENIZER))

    @property
    def pad_id(self) -> int:
        roles = self.tokenizer.roles
        return roles.get("pad", roles.get("eos", 0))

    @property
    def phases(self) -> list[Phase]:
        phases, first = [], 0
        for name, group in itertools.groupby(self._phase_names):
            stop = first + sum(1 for _ in group)
            phases.append(
                Phase(name, self._starts[first], self._starts[stop], _identity(self._hashes[first:stop], self._source))
            )
            first = stop
        return phases or super().phases

    def _by_shard(self, start: int, stop: int) -> Iterator[tuple[ShardFiles, int, int, int]]:
        """Each shard that the range touches; where its tokens start in the stream; and the range among them."""
        for at in range(bisect.bisect_right(self._starts, start) - 1, bisect.bisect_left(self._starts, stop)):
            first, after = self._starts[at : at + 2]
            yield self._shards[at], first, max(start, first) - first, min(stop, after) - first

    def _ranges(self, start: int, stop: int) -> Iterator[Range]:
        for shard, _, low, high in self._by_shard(start, stop):
            if self._source is None:
                yield Range(shard, low, high)
                continue
            offsets, starts, _ = runs_of(shard, self._source)
            for run in range(int(np.searchsorted(starts, low, "right")) - 1, int(np.searchsorted(starts, high))):
                shift = int(offsets[run] - starts[run])
                yield Range(shard, max(low, int(starts[run])) + shift, min(high, int(starts[run + 1])) + shift)

    def _joined(self, pieces: Sequence[NDArray[Any]]) -> NDArray[Any]:
        return (
            pieces[0].astype(self.dtype, copy=False) if len(pieces) == 1 else np.concatenate(pieces, dtype=self.dtype)
        )

    def read(self, start: int, stop: int) -> NDArray[Any]:
        at = bisect.bisect_right(self._starts, start)
        if self._is_plain and stop <= self._starts[at]:  # the usual case, which a training loop waits for
            first = self._starts[at - 1]
            return mapped(self._shards[at - 1])[start - first : stop - first]
        if self._source and not self._is_local:
            return self.read_many([(start, stop)])[0]
        tokens, filled = np.empty(stop - start, self.dtype), 0
        for shard, low, high in self._ranges(start, stop):  # one at a time, since a view keeps its file open
            tokens[filled : (filled := filled + high - low)] = shard.read(low, high)
        return tokens

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[NDArray[Any]]:
        if self._is_local:
            return [self.read(start, stop) for start, stop in ranges]
        wanted = [list(self._ranges(start, stop)) for start, stop in ranges]
        tokens = _fetch_all([one for pieces in wanted for one in pieces])
        return [self._joined([tokens[one] for one in pieces]) for pieces in wanted]

    def read_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        return np.concatenate([shard.mask(low, high) for shard, low, high in self._ranges(start, stop)])

    def padding(self, start: int, stop: int) -> NDArray[np.bool_]:
        found = np.zeros(stop - start, bool)
        for shard, first, low, high in self._by_shard(start, stop) if self._source is None else ():
            if shard.manifest.pack:
                found[first + low - start : first + high - start] = shard.edges(low, high)[:, 1]
        return found

    def document_starts(self, start: int, tokens: NDArray[Any]) -> NDArray[np.int64]:
        marks = self._outputs[0].manifest.tokenizer
        if len(self._outputs) == 1 and marks.separators_reserved and marks.begin_token != marks.end_token:
            if marks.begin_token is not None:
                return np.flatnonzero(tokens == marks.begin_token)
            if self._outputs[0].manifest.format_version == 1:  # else a cut document, with no end, may lie inside
                return np.flatnonzero(tokens[:-1] == marks.end_token) + 1
        found = []
        for shard, first, low, high in self._by_shard(start, start + len(tokens)):
            if self._source is None and shard.manifest.pack:
                found.append(np.flatnonzero(shard.edges(low, high)[:, 0]) + first + low - start)
                continue
            if self._source is None:
                bounds, _, carried = stretches_of(shard)
            else:
                _, bounds, carried = runs_of(shard, self._source)
            begun = bounds[carried:-1]
            found.append(begun[slice(*np.searchsorted(begun, [low, high]))] + first - start)
        return np.concatenate(found)

    def _stretch_at(self, position: int) -> tuple[ShardFiles, int]:
        if not 0 <= (position := operator.index(position)) < self._length:
            raise ShardmillError(f"The stream has {self._length:,} tokens, counted from 0. {position:,} is not one.")
        shard, offset, _ = next(self._ranges(position, position + 1))
        return shard, int(np.searchsorted(stretches_of(shard).bounds, offset, "right")) - 1

    def source_at(self, position: int) -> str:
        if self._source:
            return self._source
        shard, stretch = self._stretch_at(position)
        return [*shard.manifest.sources, ""][stretches_of(shard).sources[stretch]]

    def document_at(self, position: int) -> dict[str, Any]:
        """The index's row for the document that holds this token: its source, file, row and id, and where it lies.

        For padding, it is that of the document before it.
        """
        shard, stretch = self._stretch_at(position)
        _, sources, carried = stretches_of(shard)
        row = stretch - carried - int(np.count_nonzero(sources[: stretch + 1] == PADDING))
        while row < 0:
            shard = ShardFiles(shard.folder, shard.manifest, shard.number - 1)
            row = shard.entry.documents - 1
        return shard.index().slice(row, 1).to_pylist()[0]


def _fetch_all(ranges: Sequence[Range]) -> dict[Range, NDArray[Any]]:
    """In parallel. Ranges that touch share a request."""
    groups: list[list[Range]] = []
    stops: list[int] = []
    for one in sorted(set(ranges), key=lambda one: (id(one.shard), one.start)):
        if groups and groups[-1][0].shard is one.shard and one.start <= stops[-1]:
            groups[-1].append(one)
            stops[-1] = max(stops[-1], one.stop)
        else:
            groups.append([one])
            stops.append(one.stop)
    with ThreadPoolExecutor(FETCHES) as pool:
        fetched = pool.map(lambda group, stop: group[0].shard.fetch(group[0].start, stop), groups, stops)
        return {
            one: tokens[one.start - group[0].start : one.stop - group[0].start]
            for group, tokens in zip(groups, fetched, strict=True)
            for one in group
        }


def _check_name(kind: str, name: str | None, known: Sequence[str]) -> None:
    if name is not None and name not in known:
        raise ShardmillError(f"There is no {kind} {name!r}. {choices(name, dict.fromkeys(known))}")


def open_shards(
    path: Path | Sequence[Path],
    split: str = "train",
    *,
    source: str | None = None,
    phase: str | None = None,
    storage: Mapping[str, Any] | None = None,
) -> ShardStream:
    """The tokens of a finished job, local or on s3://, or of several that share a tokenizer, phase by phase.

    `split` is "train", "val" or "all". With `source`, which may be `source/group`, or `phase`, only its tokens.
    `storage` is as in a config.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise ShardmillError("open_shards was given an empty list. Give it at least one output.")
    folders = [OutputFolder(locate(one, Access(**storage or {}))) for one in paths]
    briefs = [folder.read_brief() for folder in folders]
    outputs = [Output(folder, manifest) for folder, (manifest, _) in zip(folders, briefs, strict=True)]
    for folder, manifest in outputs:
        if manifest.tokenizer.identity != outputs[0].manifest.tokenizer.identity:
            raise ShardmillError(f"{folder} and {folders[0]} have different tokenizers, so their ids cannot be mixed.")
    _check_name("source", source, [name for _, manifest in outputs for name in (*manifest.sources, *manifest.groups)])
    _check_name("phase", phase, [one.name for _, manifest in outputs for one in manifest.phases])
    return ShardStream(outputs, split, source, phase, [columns for _, columns in briefs])
