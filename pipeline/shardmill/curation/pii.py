"""`mask_pii`: e-mail addresses and public IP addresses are replaced by ones that are reserved for examples."""

import ipaddress
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from shardmill.sources.conversations import CONVERSATION
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import Documents
from shardmill.texts import Texts

# Arrow's RE2 takes linear time on any text. It picks the documents that Python's slower search has to see.
MAY_HOLD = r"\S@\S|\d\.\d+\.\d+\.\d|[23][[:xdigit:]]{3}:[[:xdigit:]]*:"
ESCAPE = re.compile(r"(\\[\\nrt])")  # in JSON or code. Its letter is no part of the address after it
NAME = r"[A-Za-z0-9À-ɏ_%+-]"
EMAIL = re.compile(
    rf"(?<!{NAME})(?<!{NAME}[.']){NAME}(?:{NAME}|[.'](?={NAME}))*+@(?:[A-Za-z0-9À-ɏ-]{{1,63}}+\.){{1,8}}[A-Za-z]{{2,63}}+"
)
IP = re.compile(
    r"(?<![0-9A-Za-z])(?<![0-9]\.)(?:[0-9]{1,3}\.){3}[0-9]{1,3}(?![0-9A-Za-z]|\.[0-9])"
    r"|(?<![0-9A-Za-z])[23][0-9A-Fa-f]{3}(?:::?[0-9A-Fa-f]{1,4}){1,7}(?:::)?(?![0-9A-Za-z])"
)


@dataclass(frozen=True, slots=True)
class MaskPii:
    email: str | None
    ip: str | None
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = True

    @property
    def key(self) -> str:
        return f"mask_pii 2 {self.email!r} {self.ip!r}"

    def _address(self, found: re.Match[str]) -> str:
        with suppress(ValueError):
            address = ipaddress.ip_address(found[0])
            if self.ip is not None and address.is_global and not address.is_multicast:
                return self.ip
        return found[0]

    def mask(self, text: str) -> str:
        return "".join(part if at % 2 else self._mask_words(part) for at, part in enumerate(ESCAPE.split(text)))

    def _mask_words(self, text: str) -> str:
        if self.email is not None and "@" in text:
            text = EMAIL.sub(self.email.replace("\\", r"\\"), text)
        return IP.sub(self._address, text)

    def masked(self, texts: Texts) -> Texts:
        import pyarrow.compute as pc

        suspects = pc.match_substring_regex(texts, MAY_HOLD)
        changed = pa.array(map(self.mask, texts.filter(suspects).to_pylist()), texts.type)
        return pc.replace_with_mask(texts, suspects, changed)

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
