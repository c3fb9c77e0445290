"""Finds the items of an evaluation set in the shards."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from shardmill.commands.decoding import Decoding
from shardmill.commands.documents import Reader, each_shard
from shardmill.commands.search import Found, Searcher
from shardmill.config.source import Evaluation
from shardmill.curation.decontamination import Matches, find_items
from shardmill.curation.items import ItemIndex
from shardmill.engines.runner import Runner
from shardmill.job.evaluations import Evaluations
from shardmill.loader.shards import Output
from shardmill.output.folder import TOKENIZER, WORK
from shardmill.output.index import Row
from shardmill.output.work import WorkFolder
from shardmill.sources.inputs import resolve
from shardmill.sources.values import as_text
from shardmill.tokenizer.loading import read_spec


@dataclass(frozen=True)
class _ItemSearcher(Searcher):
    index: ItemIndex

    def __call__(self, shard: int) -> Found:
        begun, counts, firsts = self.reader.begun(shard), Counter[int](), dict[int, Row]()
        documents = 0
        for first, texts in self.decoding.texts(begun):
            found: Matches = find_items(as_text(texts.view(pa.large_binary())), self.index)
            for row, items in zip(found.places, found.items, strict=True):
                counts.update(items.tolist())
                for item in set(items.tolist()) - firsts.keys():
                    firsts[item] = {"item": item} | self.place(int(begun.firsts[first + row]))
            documents += len(found.places)
        return Found(counts, documents, list(firsts.values()))


def search_set(output: Output, runner: Runner, items: Evaluation) -> dict[str, Any]:
    """By the rules of `decontaminate`. Each item that is found comes with the first document that has it."""
    work = WorkFolder(output.folder / WORK, output.folder, is_named=False)
    sets = Evaluations([resolve(items, work)], [items.overlap], work.curation)
    searcher = _ItemSearcher(Decoding(Reader(output), read_spec(output.folder / TOKENIZER)), sets.index)
    counts, documents, firsts = Counter[int](), 0, dict[int, Row]()
    for _, found in each_shard(runner, output, searcher, "search"):
        counts, documents = counts + found.counts, documents + found.documents
        for one in found.matches:
            item = one.pop("item")
            firsts[item] = min(one, firsts.get(item, one), key=lambda place: (place["shard"], place["offset"]))
    summary, places = sets.summarize(sorted(counts))[items.name], sets.index.places
    matches = [
        firsts[item]
        | {f"item_{name}": places[name][item].as_py() for name in ("file", "row", "id")}
        | {"documents": counts[item]}
        for item in sorted(counts)
    ]
    totals = {"count": summary.found, "items": summary.items, "too_short": summary.too_short}
    return totals | {"documents": documents, "matches": matches}
