"""Finds the way back from a token to its text and its source."""

import codecs
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardmill.commands.documents import Reader
from shardmill.errors import ShardmillError
from shardmill.loader.shards import Output
from shardmill.output.manifest import Manifest, Place
from shardmill.output.pasting import lines_to_paste
from shardmill.records import to_json
from shardmill.tokenizer.spec import Spec


def token_texts(spec: Spec, ids: Iterable[int]) -> list[str]:
    """A character that is spread over several tokens goes to the last of them, and the others get no text."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    return [decoder.decode(spec.token_bytes[token]) if token < spec.size else f"<no id {token}>" for token in ids]


def summary(output: Output) -> dict[str, Any]:
    """The manifest without its long lists."""
    folder, manifest = output
    short = to_json(replace(manifest, config={}, inputs={}, shards=[]))
    del short["config"], short["inputs"], short["shards"], short["tokenizer"]["files"]
    if manifest.curation:
        sets = manifest.curation.evaluations.items()
        short["curation"] = {"evaluations": {name: to_json(one) | {"inputs": None} for name, one in sets}}
    splits = {
        one: {"shards": len(manifest.shards_of(one)), "tokens": manifest.tokens_of(one)} for one in ("val", "train")
    }
    mixed = [one for one in manifest.shards if one.split == "train" or not manifest.config.get("holdout")]
    for name, source in short["sources"].items():  # of the mixture, which leaves out what is held out
        tokens = sum(one.sources[name].tokens for one in mixed if name in one.sources)
        source.pop("cutoffs", None)
        source["share"] = tokens / sum(one.tokens - one.padding for one in mixed)
    for phase in short.setdefault("phases", []):
        own = manifest.shards[phase["first_shard"] :][: phase["shards"]]
        phase["sources"] = {
            name: sum(one.sources[name].tokens for one in own if name in one.sources) for name in phase["target_tokens"]
        }
        phase["groups"] = Counter[str]()
        for name, amount in (pair for one in own for pair in one.sources.items()):
            phase["groups"].update({f"{name}/{group}": tokens for group, tokens in amount.groups.items()})
    return short | {"splits": splits, "lines_to_paste": lines_to_paste(folder, manifest)}


def place_in_shard(manifest: Manifest, shard: str, offset: int) -> Place:
    """`shard` is a number or a file's name."""
    names = [one.tokens_file.path.rpartition("/")[2] for one in manifest.shards]
    name = shard.rpartition("/")[2]
    number = int(shard) if shard.isdecimal() else names.index(name) if name in names else len(names)
    if number >= len(names):
        raise ShardmillError(f"There is no shard {shard}. They are numbered from 0 to {len(names) - 1}.")
    if not 0 <= offset < (tokens := manifest.shards[number].tokens):
        raise ShardmillError(f"Shard {number} has {tokens:,} tokens, counted from 0. {offset:,} is not one.")
    return Place(number, offset)


class Inspector:
    def __init__(self, output: Output, context: int) -> None:
        self.output, self.context = output, context
        self.folder, self.manifest = output
        self._reader = Reader(output)
        self.stream = self._reader.stream

    def _start(self, document: dict[str, Any]) -> int:
        return self.manifest.position(document["shard"], document["offset"])

    def _described(self, position: int, document: dict[str, Any], start: int, stop: int) -> dict[str, Any]:
        ids, place = self.stream[start:stop].tolist(), self.manifest.locate(position)
        shard = self.manifest.shards[place.shard]
        return {
            "split": shard.split,
            "phase": shard.phase,
            "position": self.manifest.position_in_split(place),
            "shard": place.shard,
            "shard_file": shard.tokens_file.path,
            "offset": place.offset,
            "document": document | self._reader.origin(position, document),
            "offset_in_document": position - self._start(document) + document.get("start", 0),
            "ids": ids,
            "tokens": token_texts(self.stream.tokenizer._spec, ids),
            "trained": self.stream.loss_mask[start:stop].tolist(),
            "is_padding": bool(self.stream.padding(position, position + 1)[0]),
            "focus": position - start,
        }

    def at(self, place: Place) -> dict[str, Any]:
        """The tokens around a place, and the document that it lies in."""
        position = self.manifest.position(*place)
        start, stop = max(0, position - self.context), position + self.context + 1
        return self._described(position, self.stream.document_at(position), start, stop)

    def opening(self, document: dict[str, Any], start: int | None = None, stop: int | None = None) -> dict[str, Any]:
        """Of the document, or of the file that lies between two positions in it."""
        start = self._start(document) if start is None else start
        stop = start + document["length"] if stop is None else stop
        return self._described(start, document, start, min(stop, start + 2 * self.context + 1))
