"""`mask_pii`: e-mail addresses and public IP addresses are replaced by ones that are reserved for examples."""

import heapq
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import pyarrow as pa

from shardmill.curation.addresses import MAY_HOLD, emails, ips, unescaped
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import ONLY_FOR_WORK, Documents, View
from shardmill.texts import Texts, from_bytes


@dataclass(frozen=True, slots=True)
class MaskPii:
    email: str | None
    ip: str | None
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = True

    @property
    def key(self) -> str:
        return f"mask_pii 2 {self.email!r} {self.ip!r}{ONLY_FOR_WORK}3"

    def mask(self, text: str) -> str:
        plain, pieces, done = unescaped(text), list[str](), 0
        kinds = [(emails, self.email), (ips, self.ip)]
        found = [[(*span, mask) for span in find(plain)] for find, mask in kinds if mask is not None]
        for start, stop, mask in heapq.merge(*found):
            if start >= done:
                pieces += text[done:start], mask
                done = stop
        return "".join([*pieces, text[done:]])

    def masked(self, texts: Texts) -> Texts:
        import pyarrow.compute as pc

        strings = texts.view(pa.large_string())
        suspects = pc.match_substring_regex(strings, MAY_HOLD).fill_null(False)
        changed = pa.array(map(self.mask, strings.filter(suspects).to_pylist()), strings.type)
        return pc.replace_with_mask(strings, suspects, changed).view(texts.type)

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        import pyarrow.compute as pc

        texts = self.masked(batch.texts)
        if CONVERSATION in batch.columns:
            conversations = batch.columns[CONVERSATION].copy()
            for at, may_hold in enumerate(pc.match_substring_regex(batch.texts, MAY_HOLD).to_pylist()):
                if may_hold or conversations[at].has_more_than_text:
                    conversations[at] = conversations[at].with_texts(self.mask)
            batch = batch._replace(columns={**batch.columns, CONVERSATION: conversations})
        return ledger.rewrite(batch, texts, "mask_pii")


def masking_view(source: Mapping[str, Any]) -> View:
    """One with only the masks, for a source as a stored config has it."""
    masks = (one["mask_pii"] for one in source.get("filters") or () if one.get("mask_pii"))
    return View(steps=tuple(MaskPii(one["email"], one["ip"]) for one in masks))


def stored_ids(ids: Collection[str], sources: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Each way in which some source's documents would bear one of the ids, with that id."""
    found, given = {one: one for one in ids}, from_bytes([one.encode(errors="replace") for one in ids])
    for view in set(map(masking_view, sources)):
        if view.steps:
            found.update(zip(view.masked_ids(given).to_pylist(), ids, strict=True))
    return found
