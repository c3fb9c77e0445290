"""Checks one shard's files against its entry in the manifest, and against one another."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardmill.output.curated import opened
from shardmill.output.folder import OutputFolder, index_path
from shardmill.output.formats import FORMATS
from shardmill.output.index import TAKEN_DOWN, read_index
from shardmill.output.manifest import Shard, TokenizerSummary
from shardmill.output.rows import Packed, edges_between, rows_table

STEP_TOKENS = 1 << 21
Offsets = NDArray[np.int64]


class Findings(NamedTuple):
    problems: dict[str, str]  # by path
    carried_in: int | None = None  # tokens before the first document that begins here; None if none does
    carried_out: int = 0  # tokens of the last document that lie in later shards


class Marks(NamedTuple):
    """What the index says of a shard's offsets."""

    begins: Offsets  # of begin tokens
    ends: Offsets  # of end tokens
    possible_ends: list[int]  # where the index of this shard alone cannot tell
    edges: Offsets  # of documents and padding, from 0 to the shard's end
    kinds: Offsets  # of what lies between those


PLAIN, CONVERSATION, PADDING = range(3)


class ShardCheck(NamedTuple):
    number: int
    shard: Shard

    def __str__(self) -> str:
        return self.shard.tokens_file.path


def _kinds_between(marks: Marks, start: int, stop: int) -> Offsets:
    own = slice(int(np.searchsorted(marks.edges, start, "right")) - 1, int(np.searchsorted(marks.edges, stop)))
    return np.repeat(
        marks.kinds[own], np.diff(np.clip(marks.edges[own.start : own.stop + 1], start, stop)).astype(np.int64)
    )


@dataclass(frozen=True)
class CheckShard:
    folder: OutputFolder
    format: str
    dtype: str
    tokenizer: TokenizerSummary
    pack: int | None
    chat_sources: list[str]
    edition: int

    def _plain_stretches(self, shard: Shard, problems: list[str]) -> Iterator[tuple[int, NDArray[Any]]]:
        file, dtype = shard.tokens_file, np.dtype(self.dtype).newbyteorder("<")
        location, header = self.folder / file.path, FORMATS[self.format].header(shard.tokens, dtype.itemsize)
        digest = hashlib.sha256(found := location.read(0, len(header)))
        if found != header or file.size != len(header) + shard.tokens * dtype.itemsize:
            problems.append(
                f"its header is not that of {shard.tokens:,} {self.dtype} tokens in the {self.format} format"
            )
        for start in range(0, shard.tokens, STEP_TOKENS):
            at = len(header) + start * dtype.itemsize
            digest.update(data := location.read(at, at + STEP_TOKENS * dtype.itemsize))
            yield start, np.frombuffer(data, dtype)
        if digest.hexdigest() != file.sha256:
            problems.append("its content does not have the manifest's hash")

    def _parquet_stretches(
        self, shard: Shard, marks: Marks | None, problems: list[str]
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        if problem := shard.tokens_file.problem(self.folder.location):
            problems.append(problem)
            return
        with opened(self.folder / shard.tokens_file.path) as file:
            start = 0
            for table in map(file.read_row_group, range(file.num_row_groups)):
                tokens = table["input_ids"].combine_chunks().flatten().to_numpy()
                stop = start + len(tokens)
                if marks is not None and stop <= shard.tokens:
                    edges, mask = edges_between(marks.edges, start, stop), self._mask(shard, start, stop)
                    expected = rows_table(Packed(tokens, mask, edges, self.pack or 1), self.format, self.edition)
                    if table.to_batches() and not table.equals(expected):
                        problems.append(f"its rows from offset {start:,} do not follow the mask and the index")
                yield start, tokens.view(np.uint32)
                start = stop
        if start != shard.tokens:
            problems.append(f"it has {start:,} tokens, not {shard.tokens:,}")

    def _mask(self, shard: Shard, start: int, stop: int) -> NDArray[np.uint8]:
        return np.frombuffer((self.folder / (shard.mask or "")).read(start, stop), np.uint8)

    def _tokens_problems(self, shard: Shard, marks: Marks | None) -> list[str]:
        if problem := shard.tokens_file.size_problem((self.folder / shard.tokens_file.path).stat()):
            return [problem]
        problems: list[str] = []
        is_parquet = self.format == "parquet"
        for start, tokens in (
            self._parquet_stretches(shard, marks, problems) if is_parquet else self._plain_stretches(shard, problems)
        ):
            if tokens.max(initial=0) >= self.tokenizer.vocab_size:
                problems.append(
                    f"the id {tokens.max():,} at offset {start + tokens.argmax():,} is outside the vocabulary"
                )
            if marks is not None:
                problems += self._separator_problems(tokens, start, marks)
            if marks is not None and self.pack and start + len(tokens) <= shard.tokens:
                is_padding = _kinds_between(marks, start, start + len(tokens)) == PADDING
                if len(wrong := np.flatnonzero(is_padding & (tokens != self.tokenizer.pad_token))):
                    problems.append(f"the padding at offset {start + wrong[0]:,} is not the pad token")
        return problems

    def _separator_problems(self, tokens: NDArray[Any], start: int, marks: Marks) -> Iterator[str]:
        def inside(offsets: Any) -> NDArray[np.int64]:
            places = np.array(offsets, np.int64) - start
            return places[(places >= 0) & (places < len(tokens))]

        expected = np.zeros(len(tokens), bool)
        kinds = [("begin", self.tokenizer.begin_token, marks.begins), ("end", self.tokenizer.end_token, marks.ends)]
        kinds = [(name, token, inside(offsets)) for name, token, offsets in kinds if token is not None]
        for name, token, places in kinds:
            expected[places] = True
            if len(wrong := places[tokens[places] != token]):
                yield f"the {name} token that the index puts at offset {start + wrong[0]:,} is not there"
        if self.tokenizer.end_token is not None:
            expected[inside(marks.possible_ends)] = True
        for name, token, _ in kinds if self.tokenizer.separators_reserved else ():
            if len(stray := np.flatnonzero((tokens == token) & ~expected)):
                yield f"a stray {name} token at offset {start + stray[0]:,} lies inside a document"

    def _mask_problem(self, shard: Shard, marks: Marks) -> str | None:
        trained = 0
        for start in range(0, shard.tokens, STEP_TOKENS):
            mask = self._mask(shard, start, stop := min(shard.tokens, start + STEP_TOKENS))
            if len(mask) != stop - start or mask.max() > 1:
                return "it does not have a 0 or a 1 for each token"
            kinds = _kinds_between(marks, start, stop)
            if len(wrong := np.flatnonzero((kinds != CONVERSATION) & (mask != (kinds == PLAIN)))):
                return f"at offset {start + wrong[0]:,}, it trains on padding or leaves out plain text"
            trained += int(np.count_nonzero(mask))
        return (
            None
            if trained == shard.trained_tokens
            else f"it trains on {trained:,} tokens, not {shard.trained_tokens:,}"
        )

    def _packed_marks(self, shard: Shard, table: Any, kinds: Offsets) -> Marks | None:
        assert self.pack is not None
        offsets, lengths, starts = (table[name].to_numpy() for name in ("offset", "length", "start"))
        ends, following = offsets + lengths, np.append(offsets[1:], shard.tokens)
        row_ends = (offsets // self.pack + 1) * self.pack
        in_rows = offsets[0] == 0 and np.all((ends <= row_ends) & ((following == ends) | (following == row_ends)))
        if not in_rows or shard.tokens % self.pack or np.count_nonzero(starts == 0) != shard.documents:
            return None
        padded, is_plain = np.flatnonzero(ends < following) + 1, kinds == PLAIN
        edges = np.insert(np.append(offsets, shard.tokens), padded, ends[padded - 1])
        closed = ends[is_plain & (lengths < self.pack)] - 1
        return Marks(offsets[is_plain & (starts == 0)], closed, [], edges, np.insert(kinds, padded, PADDING))

    def _marks(self, number: int, shard: Shard) -> tuple[Marks | None, Findings]:
        """None if the index does not fit the shard."""
        import pyarrow.compute as pc

        table, nothing = read_index(self.folder, number), Findings({})
        shards, offsets, lengths = (table[name].to_numpy() for name in ("shard", "offset", "length"))
        kinds = np.zeros(len(table), np.int64)
        for name in self.chat_sources if len(table) else ():
            kinds[pc.equal(table["source"], name).to_numpy()] = CONVERSATION
        if shard.mask and TAKEN_DOWN in table.schema.names:  # which may have any mask, as a conversation may
            kinds[table[TAKEN_DOWN].to_numpy()] = CONVERSATION
        if len(table) != shard.index_rows or np.any(shards != number):
            return None, nothing
        if self.pack:
            return self._packed_marks(shard, table, kinds), Findings({}, 0)
        ends, edges = offsets + lengths, np.concatenate([[0], offsets, [shard.tokens]])
        if not (
            np.array_equal(ends[:-1], offsets[1:])
            and np.all(ends[-1:] >= shard.tokens)
            and np.all(offsets < shard.tokens)
        ):
            return None, nothing
        all_kinds = np.append(CONVERSATION if shard.mask else PLAIN, kinds)  # the first began in an earlier shard
        if not len(table):
            return Marks(offsets, ends, [shard.tokens - 1], edges, all_kinds), nothing
        whole_ends = np.append(offsets[0], ends[: len(ends) - shard.ends_with_cut])
        whole_ends = whole_ends[all_kinds[: len(whole_ends)] == PLAIN]
        marks = Marks(offsets[kinds == PLAIN], whole_ends - 1, [], edges, all_kinds)
        return marks, Findings({}, int(offsets[0]), int(ends[-1]) - shard.tokens)

    def __call__(self, task: ShardCheck) -> Findings:
        number, shard = task
        problems = {file.path: problem for file in shard.files[1:] if (problem := file.problem(self.folder.location))}
        marks, findings = (None, Findings({})) if index_path(number) in problems else self._marks(number, shard)
        if marks is None:
            problems.setdefault(index_path(number), "its documents do not cover the shard exactly")
        elif shard.mask and shard.mask not in problems and (problem := self._mask_problem(shard, marks)):
            problems[shard.mask] = problem
        # A dict keeps one of each kind of problem, however many stretches have it.
        if found := {one[:12]: one for one in self._tokens_problems(shard, None if shard.mask in problems else marks)}:
            problems[shard.tokens_file.path] = "; ".join(found.values())
        return findings._replace(problems=problems)
