"""`mask_pii`: e-mail addresses and public IP addresses are replaced by ones that are reserved for examples."""

import heapq
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from shardmill.curation.addresses import MAY_HOLD, emails, ips, unescaped
from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import ONLY_FOR_WORK, Documents
from shardmill.texts import Texts


@dataclass(frozen=True, slots=True)
class MaskPii:
    email: str | None
    ip: str | None
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = True

    @property
    def key(self) -> str:
        return f"mask_pii 2 {self.email!r} {self.ip!r}{ONLY_FOR_WORK}2"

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
