"""Finds the way back from a token to its text and its source."""

import codecs
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardmill.errors import ShardmillError, choices
from shardmill.manifest import Manifest
from shardmill.shards.index import read_index
from shardmill.shards.stream import SPLITS, ShardStream
from shardmill.storage import Location
from shardmill.tokenizer.spec import Spec

MAX_MATCHES = 20


def token_texts(spec: Spec, ids: Iterable[int]) -> list[str]:
    """A character that is spread over several tokens goes to the last of them, and the others get no text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(spec.token_bytes[token]) if token < spec.size else f"<no id {token}>" for token in ids]


def summary(stored: Manifest) -> dict[str, Any]:
    splits = {
        split: {"shards": len(shards), "tokens": sum(shard["tokens"] for shard in shards)}
        for split in ("val", "train")
        for shards in [[shard for shard in stored["shards"] if shard["split"] == split]]
    }
    tokenizer = {key: value for key, value in stored["tokenizer"].items() if key != "files"}
    rest = {key: value for key, value in stored.items() if key not in ("config", "inputs", "shards")}
    return rest | {"splits": splits, "tokenizer": tokenizer}


def position_in_split(stored: Manifest, split: str, position: int) -> int:
    if split not in SPLITS:
        raise ShardmillError(f"There is no split {split!r}. {choices(split, SPLITS)}")
    sizes = summary(stored)["splits"] | {"all": stored}
    if not 0 <= position < sizes[split]["tokens"]:
        raise ShardmillError(
            f"The split {split} has {sizes[split]['tokens']:,} tokens, counted from 0. {position:,} is not one."
        )
    return position + (sizes["val"]["tokens"] if split == "train" else 0)


def position_in_shard(stored: Manifest, shard: str, offset: int) -> int:
    """`shard` is a number or a file's name."""
    names = [one["files"][0]["path"] for one in stored["shards"]]
    name = shard.rpartition("/")[2]
    number = int(shard) if shard.isdecimal() else names.index(name) if name in names else len(names)
    if number >= len(names):
        raise ShardmillError(f"There is no shard {shard}. They are numbered from 0 to {len(names) - 1}.")
    if not 0 <= offset < (tokens := stored["shards"][number]["tokens"]):
        raise ShardmillError(f"Shard {number} has {tokens:,} tokens, counted from 0. {offset:,} is not one.")
    return number * stored["shard_tokens"] + offset


class Inspector:
    def __init__(self, folder: Location, stored: Manifest, context: int) -> None:
        self.folder, self.stored, self.context = folder, stored, context
        self.stream = ShardStream(folder, stored, "all")

    def _start(self, document: dict[str, Any]) -> int:
        return document["shard"] * self.stored["shard_tokens"] + document["offset"]

    def _place(self, position: int, document: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
        ids = self.stream[start:stop].tolist()
        shard, offset = divmod(position, self.stored["shard_tokens"])
        entry = self.stored["shards"][shard]
        before = summary(self.stored)["splits"]["val"]["tokens"] if entry["split"] == "train" else 0
        return {
            "split": entry["split"],
            "position": position - before,
            "shard": shard,
            "shard_file": entry["files"][0]["path"],
            "offset": offset,
            "document": document,
            "offset_in_document": position - self._start(document),
            "ids": ids,
            "tokens": token_texts(self.stream.tokenizer._spec, ids),
            "focus": position - start,
        }

    def at(self, position: int) -> dict[str, Any]:
        """The tokens around a position among all shards, and the document that it lies in."""
        last, offset = divmod(position, self.stored["shard_tokens"])
        for shard in range(last, -1, -1):
            index = read_index(self.folder, shard)
            if (
                begun := int(np.searchsorted(index["offset"].to_numpy(), offset, "right"))
                if shard == last
                else len(index)
            ):
                document = index.slice(begun - 1, 1).to_pylist()[0]
                return self._place(position, document, max(0, position - self.context), position + self.context + 1)
        raise ShardmillError(f"The index of {self.folder} has no document there. Run `shardmill verify`.")

    def opening(self, document: dict[str, Any]) -> dict[str, Any]:
        start = self._start(document)
        return self._place(start, document, start, start + min(document["length"], 2 * self.context + 1))

    def named(self, name: str) -> list[dict[str, Any]]:
        """The opening of each document with this id. Several epochs, or several sources, give several."""
        import pyarrow.compute as pc

        if not any(source["id_column"] for source in self.stored["config"]["sources"]):
            raise ShardmillError("This job kept no ids. Set a source's `id_column`, or look a document up by position.")
        found: list[dict[str, Any]] = []
        for shard in range(len(self.stored["shards"])):
            hits = pc.equal(read_index(self.folder, shard, ["id"])["id"], name)
            found += read_index(self.folder, shard).filter(hits).to_pylist() if pc.any(hits).as_py() else []
            if len(found) >= MAX_MATCHES:
                break
        if not found:
            raise ShardmillError(
                f"No document in {self.folder} has the id {name!r}. It may have been skipped or not needed."
            )
        return [self.opening(document) for document in found[:MAX_MATCHES]]
