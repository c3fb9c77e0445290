"""Tokenizers in the files that they are published as, other than tokenizer.json."""

import base64
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardmill.errors import ShardmillError, first_line
from shardmill.log import log
from shardmill.signatures import not_text
from shardmill.tokenizer import documents, spm
from shardmill.tokenizer import spec as names
from shardmill.tokenizer.bytelevel import unspell
from shardmill.tokenizer.ranks import spec_from_ranks
from shardmill.tokenizer.spec import Document, Library, Spec, json_file, notes_file, parse_ranks, usual_roles

# In a folder without a tokenizer.json, the first of these is taken.
FILE_NAMES = ("tekken.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt")
NAMES = re.compile(r"(?i).*\.(tiktoken|txt)|.*\.model(\.v\w+)?|tekken.*\.json|.*vocab\.json")
LLAMA_3_RANKS = 128_000
LLAMA_3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA_3_SPECIALS = (
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id"),
    *("reserved_special_token_2", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"),
    *(f"reserved_special_token_{number}" for number in range(3, 248)),
)
TEKKEN_SPECIALS = (  # of the files that do not list theirs
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
MAX_SPECIALS = 1 << 20
GPT2_CLASSES = re.compile("(GPT2|Roberta|Bart|Longformer|LED|CodeGen|Deberta|PreTrained)Tokenizer(Fast)?")
BERT_CLASSES = re.compile("((Distil|Mobile|Squeeze|Conv)?Bert|Electra|LayoutLM|MPNet|PreTrained)Tokenizer(Fast)?")
BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
CONVERT = "Load it with transformers' AutoTokenizer, and give the tokenizer.json that save_pretrained writes"

Reader = Callable[[str], bytes | None]


def as_text(data: bytes, where: str) -> str:
    if what := not_text(data):
        raise ShardmillError(f"{where} {what}.")
    return data.decode(json.detect_encoding(data), "replace")


def parse_object(data: bytes | None, where: str) -> dict[str, Any]:
    try:
        value = {} if data is None else json.loads(as_text(data, where))
    except (ValueError, RecursionError) as error:
        raise ShardmillError(f"{where} is not JSON: {first_line(error)}. Save or download it again.") from error
    if not isinstance(value, dict):
        raise ShardmillError(f"{where} does not hold a JSON object. Give a tokenizer's own file.")
    return value


class Published(NamedTuple):
    read: Reader  # of the files in its folder
    folder: str
    name: str
    settings: Mapping[str, Any]  # transformers', if they lie beside it

    @property
    def origin(self) -> str:
        return f"{self.folder}/{self.name}"

    def needed(self, name: str) -> bytes:
        if (data := self.read(name)) is None:
            raise ShardmillError(f"{self.origin} needs the file {name} beside it. Copy that too.")
        return data

    def lines(self, name: str) -> list[str]:
        return re.split("\r\n?|\n", as_text(self.needed(name), f"{self.folder}/{name}").rstrip(" \t\r\n"))

    def check_class(self, known: re.Pattern[str]) -> None:
        """The same files serve tokenizers that split text in other ways."""
        if (kind := self.settings.get("tokenizer_class")) and not known.fullmatch(str(kind)):
            raise ShardmillError(f"{self.origin} belongs to a {kind}, whose rules it does not hold. {CONVERT}.")

    def added_tokens(self, ids: Mapping[str, int], specials: list[str]) -> list[Document]:
        """Those that the settings list, and the `specials` that the vocabulary has."""
        tokens = {one: {"id": ids[one], **documents.added_token(one)} for one in specials if one in ids}
        try:
            listed = parse_object(self.read("added_tokens.json"), f"{self.folder}/added_tokens.json")
            tokens |= {one: {"id": at, **documents.added_token(one, one in specials)} for one, at in listed.items()}
            for number, one in self.settings.get("added_tokens_decoder", {}).items():
                tokens[one["content"]] = {"id": int(number), **documents.added_token(one["content"]), **one}
            return sorted(tokens.values(), key=lambda token: token["id"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise ShardmillError(
                f"The added tokens in {self.folder} are not as transformers saves them. {CONVERT}."
            ) from None

    @property
    def named_tokens(self) -> list[str]:
        named = [value for key, value in self.settings.items() if key.endswith("_token")]
        return [
            one for one in (*named, *(self.settings.get("additional_special_tokens") or ())) if isinstance(one, str)
        ]


def _spec(given: Published, document: Document, library: Library = "tokenizers") -> Spec:
    return Spec({names.DOCUMENT: json_file(document, None), names.NOTES: notes_file(library)}, given.origin)


def _framing(given: Published, pieces: list[str]) -> Document | None:
    """What its class in transformers puts around a text. The saved folder names no class."""
    sides = []
    for role, usual in (("bos", "<s>"), ("eos", "</s>")):
        token = given.settings.get(f"{role}_token") or usual
        sides.append([token] if given.settings.get(f"add_{role}_token") and token in pieces else [])
    ids = {token: pieces.index(token) for side in sides for token in side}
    return documents.renumbered(documents.template(*sides), ids) if ids else None


def _sentencepiece(given: Published, data: bytes) -> Spec:
    if given.name == "sentencepiece.bpe.model":
        raise ShardmillError(f"The model that {given.origin} belongs to numbers its pieces differently. {CONVERT}.")
    proto = spm.parse_model(data, given.origin)
    document = spm.document_of(proto, given.origin)
    later = [one for one in given.added_tokens({}, []) if one["id"] >= len(proto.pieces)]
    document["added_tokens"] += [one | {"special": True, "normalized": False} for one in later]
    document["post_processor"] = _framing(given, [one.piece for one in proto.pieces])
    spec = _spec(given, document, "sentencepiece")
    spec.files[names.SENTENCEPIECE] = data
    return spec


def _ranks(given: Published, data: bytes) -> Spec:
    ranks = parse_ranks(as_text(data, given.origin).encode(), given.origin)
    notes = parse_object(given.read(beside := given.name + ".json"), f"{given.origin}.json")
    if not notes and len(ranks) == LLAMA_3_RANKS and given.name.lower().endswith(".model"):
        specials = {f"<|{name}|>": number for number, name in enumerate(LLAMA_3_SPECIALS, LLAMA_3_RANKS)}
        return spec_from_ranks(ranks, LLAMA_3_PATTERN, specials, given.origin)
    if not isinstance(notes.get("pattern"), str) or not isinstance(specials := notes.get("special_tokens", {}), dict):
        raise ShardmillError(
            f"{given.origin} holds only ranks, in tiktoken's format. Put a file {beside} beside it, such as "
            '{"pattern": "cl100k", "special_tokens": {"<|endoftext|>": 100257}}.'
        )
    return spec_from_ranks(ranks, notes["pattern"], specials, given.origin)


def _tekken(given: Published, data: bytes) -> Spec:
    content = parse_object(data, given.origin)
    try:
        first, size = (int(content["config"][key]) for key in ("default_num_special_tokens", "default_vocab_size"))
        ranks = {base64.b64decode(one["token_bytes"]): one["rank"] + first for one in content["vocab"][: size - first]}
        named = {one["rank"]: one["token_str"] for one in content.get("special_tokens") or ()}
        named = named or dict(enumerate(TEKKEN_SPECIALS))
        specials = {str(named.get(at, f"<SPECIAL_{at}>")): at for at in range(min(first, MAX_SPECIALS))}
        pattern = str(content["config"]["pattern"])
    except (KeyError, TypeError, ValueError) as error:
        raise ShardmillError(f"{given.origin} is not a whole tekken file ({error!r}). Download it again.") from None
    return spec_from_ranks(ranks, pattern, specials, given.origin)


def _pair(given: Published) -> Spec:
    """vocab.json and merges.txt, of a tokenizer that splits as GPT-2 does."""
    given.check_class(GPT2_CLASSES)
    stem = given.name[: -len("vocab.json")]  # which is as long as "merges.txt"
    name = f"{stem}vocab.json"
    ids, merges = parse_object(given.needed(name), f"{given.folder}/{name}"), []
    for number, line in enumerate(given.lines(f"{stem}merges.txt"), 1):
        if line.strip() and not (number == 1 and line.startswith("#version")):
            merges.append(pair := line.split())
            if len(pair) != 2 or not all(part in ids for part in (*pair, "".join(pair))):
                raise ShardmillError(
                    f"{given.folder}/{stem}merges.txt, line {number}: expected two tokens of {name} that make a third. "
                    "Give the two files of one tokenizer."
                )
    if "Ġ" not in ids or any(right.endswith("</w>") or not unspell(left + right) for left, right in merges):
        raise ShardmillError(f"{given.origin} is not byte-level BPE in GPT-2's manner. {CONVERT}.")
    if not given.settings.get("tokenizer_class"):
        log.warning(
            f"{given.origin} does not say how text is split, so GPT-2's pattern is taken. Qwen's, for one, differs."
        )
    splitter = documents.byte_level() | {"add_prefix_space": bool(given.settings.get("add_prefix_space"))}
    made = {"".join(pair) for pair in merges}
    usual = usual_roles(token for token in ids if token not in made).values()
    document = documents.new_document(
        added_tokens=given.added_tokens(ids, [*given.named_tokens, *usual]),
        pre_tokenizer=splitter,
        decoder=documents.byte_level(),
        model=documents.bpe_model(vocab=ids, merges=merges),
    )
    return _spec(given, document)


def _word_pieces(given: Published) -> Spec:
    """vocab.txt, of a tokenizer that splits as BERT does."""
    given.check_class(BERT_CLASSES)
    ids = {line.rstrip(" \t"): number for number, line in enumerate(given.lines(given.name))}
    if not isinstance(unknown := given.settings.get("unk_token", "[UNK]"), str) or unknown not in ids:
        raise ShardmillError(f"{given.origin} has no line {unknown}, so it is no WordPiece vocabulary. {CONVERT}.")
    lowercase = given.settings.get("do_lower_case")
    if lowercase is None:
        lowercase = not any(token[:1].isupper() and token.isascii() for token in ids)
        log.info(f"By its tokens, {given.origin} is taken to be {'un' * lowercase}cased.")
    normalizer = {
        "type": "BertNormalizer",
        "clean_text": True,
        "handle_chinese_chars": given.settings.get("tokenize_chinese_chars", True),
        "strip_accents": given.settings.get("strip_accents"),
        "lowercase": lowercase,
    }
    model = {"unk_token": unknown, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100, "vocab": ids}
    document = documents.new_document(
        added_tokens=given.added_tokens(ids, [*given.named_tokens, *BERT_SPECIALS]),
        normalizer=normalizer,
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
        model={"type": "WordPiece", **model},
    )
    if "[CLS]" in ids and "[SEP]" in ids:
        document["post_processor"] = {
            "type": "BertProcessing",
            "sep": ["[SEP]", ids["[SEP]"]],
            "cls": ["[CLS]", ids["[CLS]"]],
        }
    return _spec(given, document)


def read_published(given: Published) -> Spec:
    """For a name that NAMES matches. The result may still lack its config."""
    name = given.name.lower()
    if name.endswith(("vocab.json", "merges.txt")):
        return _pair(given)
    if name.endswith(".txt"):
        return _word_pieces(given)
    data = given.read(given.name) or b""
    if name.endswith(".json"):
        return _tekken(given, data)
    # Such a model begins with its first piece's tag and size, and that piece with its text's tag.
    return _sentencepiece(given, data) if data[:3:2] == b"\n\n" else _ranks(given, data)
