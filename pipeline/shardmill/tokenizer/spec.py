"""A tokenizer as the files that define it, and what can be read from them."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any, Literal, TypeVar

from xxhash import xxh3_128_hexdigest

from shardmill.cache import cached_object, source_digest
from shardmill.errors import ShardmillError
from shardmill.hashing import fingerprint
from shardmill.tokenizer.bytelevel import unspell
from shardmill.tokenizer.failures import TextRefused, library_errors
from shardmill.tokenizer.steps import Steps

T = TypeVar("T")

CACHED_BYTES = 1 << 20
FORMAT_VERSION = 1
DOCUMENT = "tokenizer.json"
CONFIG = "tokenizer_config.json"
NOTES = "shardmill.json"
RANKS = "tokenizer.tiktoken"
RANKS_NOTES = "tokenizer.tiktoken.json"
SENTENCEPIECE = "tokenizer.model"
WORDS = "words.tsv"
EXTENSION = "extension.json"
CHAT_TEMPLATE = "chat_template.jinja"
TEMPLATE_FILES = {"default": CHAT_TEMPLATE, "tool_use": "additional_chat_templates/tool_use.jinja"}
# They are written in this order, so NOTES marks a whole set.
FILE_NAMES = (DOCUMENT, CONFIG, *TEMPLATE_FILES.values(), RANKS, RANKS_NOTES, SENTENCEPIECE, WORDS, EXTENSION, NOTES)
DECIDING = {"tokenizers": (DOCUMENT,), "tiktoken": (RANKS, RANKS_NOTES), "sentencepiece": (SENTENCEPIECE, DOCUMENT)}

USUAL_NAMES = {
    "bos": ["<|bos|>", "<bos>", "<s>", "<|begin_of_text|>", "<|startoftext|>", "[bos]", "[cls]", "<|endoftext|>"],
    "eos": ["<|eos|>", "<eos>", "</s>", "<|end_of_text|>", "<|endoftext|>", "[eos]", "[sep]", "<filesep>"],
    "pad": ["<|pad|>", "<pad>", "[pad]", "<|padding|>"],
    "unk": ["<|unk|>", "<unk>", "[unk]"],
}

TURN_MARKER = re.compile(
    r"im_(start|end|sep)|\beo[tm](_id)?\b|turn|header_id|\b(user|assistant|system|inst|start|end|return|call)\b(?!▁)",
    re.IGNORECASE,
)

Library = Literal["tokenizers", "tiktoken", "sentencepiece"]
Document = dict[str, Any]  # a parsed tokenizer.json


def usual_roles(special_tokens: Iterable[str]) -> dict[str, str]:
    folded = {token.lower(): token for token in special_tokens}
    found = {role: [folded[name] for name in names if name in folded] for role, names in USUAL_NAMES.items()}
    return {role: tokens[0] for role, tokens in found.items() if tokens}


def templates_in(settings: Mapping[str, Any]) -> dict[str, str]:
    given = settings.get("chat_template") or {}
    if isinstance(given, list):
        return {one["name"]: one["template"] for one in given}
    return {"default": given} if isinstance(given, str) else given


def json_file(value: Any, indent: int | None = 2) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent).encode() + b"\n"


def notes_file(library: Library, steps: Steps | None = None) -> bytes:
    notes = {"library": library, "steps": (steps or Steps()).to_json()}
    return json_file({"format_version": FORMAT_VERSION, **notes})


def config_file(roles: Mapping[str, str], settings: Mapping[str, Any]) -> bytes:
    # Under a model's own class, transformers would rebuild the pipeline and not follow tokenizer.json.
    tokens = {f"{role}_token": token for role, token in roles.items()}
    return json_file({"tokenizer_class": "PreTrainedTokenizerFast", **tokens, **settings})


def parse_ranks(data: bytes, where: str) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(data.splitlines(), 1):
        try:
            if fields := line.split():
                token, rank = fields
                ranks[b"" if token == b"=" else base64.b64decode(token, validate=True)] = int(rank)
        except ValueError:
            raise ShardmillError(f"{where}, line {number}: expected a base64 token, a space and its rank.") from None
    return ranks


def flatten(component: Document | None, key: str) -> list[Document]:
    """A normalizer or pre-tokenizer as a plain list. `key` is the field in which a Sequence has its members."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [leaf for member in component[key] for leaf in flatten(member, key)]


def is_byte_level(document: Document) -> bool:
    return any(stage["type"] == "ByteLevel" for stage in flatten(document.get("pre_tokenizer"), "pretokenizers"))


@cache
def _makers() -> list[str]:
    return [*(version(name) for name in ("numpy", "tiktoken", "tokenizers")), source_digest()]


class Spec:
    """Only the files are pickled; all else is derived on first use."""

    def __init__(self, files: Mapping[str, bytes], origin: str) -> None:
        self.files = dict(files)
        self.origin = origin

    def __reduce__(self) -> tuple[Any, ...]:
        return Spec, (self.files, self.origin)

    @cached_property
    def document(self) -> Document:
        return json.loads(self.files[DOCUMENT])

    @cached_property
    def config(self) -> dict[str, Any]:
        return json.loads(self.files[CONFIG])

    @cached_property
    def notes(self) -> dict[str, Any]:
        return json.loads(self.files[NOTES])

    @property
    def library(self) -> Library:
        """The library whose ids are the right ones."""
        return self.notes["library"]

    @cached_property
    def steps(self) -> Steps:
        return Steps.from_json(self.notes["steps"])

    @property
    def roles(self) -> dict[str, str]:
        return {role: self.config[f"{role}_token"] for role in USUAL_NAMES if self.config.get(f"{role}_token")}

    @property
    def chat_templates(self) -> dict[str, str]:
        """By name. Most tokenizers have only a "default"."""
        files = {name: self.files[path] for name, path in TEMPLATE_FILES.items() if path in self.files}
        return {name: data.decode("utf-8-sig", "replace") for name, data in files.items()} or templates_in(self.config)

    @cached_property
    def identity(self) -> str:
        """Changes with any file that decides an id."""
        deciding = DECIDING[self.library]
        return fingerprint([hashlib.sha256(self.files[name]).hexdigest() for name in deciding], self.notes["steps"])

    @cached_property
    def versions(self) -> dict[str, str]:
        """The packages that decide ids too."""
        return {name: version(name) for name in (self.library, *self.steps.packages())}

    @cached_property
    def tokenizers(self) -> Any:
        """A `tokenizers.Tokenizer` that parses no special tokens, cuts and pads nothing, and has no dropout."""
        import tokenizers

        with library_errors(f"{self.origin} is not a tokenizer that `tokenizers` can load", "Save it again"):
            tokenizer = tokenizers.Tokenizer.from_buffer(self.files[DOCUMENT])
        tokenizer.no_truncation()
        tokenizer.no_padding()
        tokenizer.encode_special_tokens = True
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        return tokenizer

    @cached_property
    def ranks(self) -> dict[bytes, int]:
        return parse_ranks(self.files[RANKS], self.origin)

    @cached_property
    def ranks_notes(self) -> dict[str, Any]:
        return json.loads(self.files[RANKS_NOTES])

    @cached_property
    def tiktoken(self) -> Any:
        import tiktoken

        pattern, specials = self.ranks_notes["pattern"], self.ranks_notes["special_tokens"]
        with library_errors(f"{self.origin}: tiktoken cannot load it with the pattern {pattern!r}", "Correct that"):
            return tiktoken.Encoding("shardmill", pat_str=pattern, mergeable_ranks=self.ranks, special_tokens=specials)

    @cached_property
    def sentencepiece(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        with library_errors(f"{self.origin} is not a model that `sentencepiece` can load", "Copy it again"):
            return SentencePieceProcessor(model_proto=self.files[SENTENCEPIECE])

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        """Every token as tokenizer.json spells it, added ones included."""
        return self.cached("vocabulary", lambda: self.tokenizers.get_vocab(True) | self.special_tokens)

    @cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return self.cached("size", lambda: max(self.vocabulary.values(), default=-1) + 1)

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        """Their ids, in order, by the text that tokenizer.json gives them."""

        def find() -> dict[str, int]:
            added = sorted(self.tokenizers.get_added_tokens_decoder().items())
            return {token.content: number for number, token in added if token.special}

        return self.cached("special tokens", find)

    @cached_property
    def special_ids(self) -> set[int]:
        return set(self.special_tokens.values())

    def token_text(self, number: int) -> str | None:
        """As tokenizer.json spells it; None if no token has this id."""
        added = {found: token for token, found in self.special_tokens.items()}
        return added.get(number) or (self.tokenizers.id_to_token(number) if number < self.size else None)

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """What each id stands for: its own bytes in a byte-level vocabulary, and elsewhere its name."""
        literal, byte_level = self.tokenizers.get_added_tokens_decoder(), is_byte_level(self.document)
        tokens = [b""] * self.size
        for token, number in self.vocabulary.items():
            tokens[number] = (byte_level and number not in literal and unspell(token)) or token.encode()
        return tokens

    @property
    def is_large(self) -> bool:
        return len(self.files[DOCUMENT]) >= CACHED_BYTES

    def cached(self, what: str, compute: Callable[[], T]) -> T:
        """Something that follows from the files alone. For a large tokenizer, it is kept in the user's cache: to parse
        its file takes longer than all else before the first token."""
        if not self.is_large:
            return compute()
        files = {name: xxh3_128_hexdigest(data) for name, data in self.files.items()}
        return cached_object(f"tokenizers/{fingerprint(what, files, _makers())}", compute)

    def library_ids(self, texts: list[str]) -> list[list[int]]:
        """The reference encoding of texts that have been through the steps."""
        try:
            return self._ids(texts)
        except TextRefused:
            for number, text in enumerate(texts):  # to find the one at fault
                try:
                    self._ids([text])
                except TextRefused as error:
                    raise TextRefused(str(error), number) from error
            raise

    def _ids(self, texts: list[str]) -> list[list[int]]:
        what, fix = f"`{self.library}` cannot encode this text with {self.origin}", "Correct the text or the tokenizer"
        with library_errors(what, fix, TextRefused):
            if self.library == "tiktoken":
                return [self.tiktoken.encode_ordinary(text) for text in texts]
            if self.library == "sentencepiece":
                return self.sentencepiece.encode(texts, num_threads=1)
            return [encoding.ids for encoding in self.tokenizers.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: list[int]) -> str:
        return self.steps.undo(self.tokenizers.decode(ids, skip_special_tokens=False))
