"""Proves that a tokenizer's files give the same ids in every library, and sends them to nanochat and the Hub."""

import io
import pickle
from collections.abc import Sequence
from contextlib import suppress

from shardmill.errors import ShardmillError, choices
from shardmill.log import log
from shardmill.storage import Location
from shardmill.storage.hub import ask_hub
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.failures import library_errors
from shardmill.tokenizer.ranks import as_rank_files
from shardmill.tokenizer.spec import DOCUMENT, RANKS, RANKS_NOTES, Spec

KINDS = ("nanochat", "huggingface", "tiktoken")
NANOCHAT_BOS = "<|bos|>"
SAMPLE_TEXTS = (
    "The miller's 3 sons DIDN'T weigh 1234567.89 kg of grain; they'll say it's 42%, you've seen.\n",
    "def mill(grain_size=0x1F):\r\n\tif x  >=   10:  \n\n        return getHTTPValue('a/b')  # done\n   \n  ",
    "Größe, naïve café, Ελληνικά, Привет мир, مرحبا, नमस्ते दुनिया",
    "日本語のテキスト。한국어 ½ ٣٤٥ 🌾👍🏽\u00a0e\u0301\u200d_‿\x00\x85\u2028",
    " a\nb \n c\n",
)


def compare_exports(spec: Spec, texts: Sequence[str] = SAMPLE_TEXTS) -> None:
    """Has each library load the files' own bytes and encode `texts`. They must agree."""
    if RANKS not in spec.files:
        return
    fix = "Use pattern syntax that both read alike"
    with library_errors(f"The pattern {spec.ranks_notes['pattern']!r} fails on sample text", fix):
        encodings = spec.tokenizers.encode_batch_fast(list(texts), add_special_tokens=False)
        for text, encoding in zip(texts, encodings, strict=True):
            if encoding.ids != spec.tiktoken.encode_ordinary(text):
                raise ShardmillError(
                    f"tokenizers and tiktoken give {spec.origin} different ids for the text that begins {text[:60]!r}. "
                    f"{fix}."
                )


def _rank_files(encoder: Encoder) -> dict[str, bytes]:
    """Those that the tokenizer lacks, once they are proved to give its ids."""
    spec = encoder.spec
    if RANKS in spec.files:
        compare_exports(spec)
        return {}
    with suppress(ShardmillError):  # then it has no such form
        candidate = Spec(spec.files | (files := as_rank_files(spec, encoder.plan)), spec.origin)
        candidate.tokenizers = spec.tokenizers  # spares loading it again
        compare_exports(candidate)
        return files
    return {}


def complete(encoder: Encoder) -> None:
    """Adds tiktoken's form of the tokenizer where it has one, and proves that the forms agree."""
    spec = encoder.spec
    if spec.library == "tiktoken" and encoder.plan is None:
        log.warning(f"The ids of {spec.origin} are tiktoken's. The {DOCUMENT} that is saved for it may give others.")
    else:
        spec.files |= spec.cached("ranks", lambda: _rank_files(encoder))


def _nanochat_files(spec: Spec) -> dict[str, bytes]:
    if NANOCHAT_BOS not in spec.ranks_notes["special_tokens"]:
        raise ShardmillError(f"nanochat needs the special token {NANOCHAT_BOS}. Train with it in `special_tokens`.")
    try:
        import torch
    except ImportError:
        raise ShardmillError("nanochat's token_bytes.pt needs PyTorch. Install shardmill's `torch` extra.") from None
    lengths = [0] * spec.size
    for token, rank in spec.ranks.items():
        lengths[rank] = len(token)
    tensor, pickled = io.BytesIO(), pickle.dumps(spec.tiktoken)
    torch.save(torch.tensor(lengths, dtype=torch.int32), tensor)
    same_ids = pickle.loads(pickled).encode_ordinary_batch(list(SAMPLE_TEXTS)) == spec.library_ids(list(SAMPLE_TEXTS))
    if not same_ids or torch.load(io.BytesIO(tensor.getvalue())).tolist() != lengths:
        raise ShardmillError("nanochat's files did not load back the same, so nothing was saved. Upgrade tiktoken.")
    return {"tokenizer.pkl": pickled, "token_bytes.pt": tensor.getvalue()}


def export(spec: Spec, kind: str, folder: Location) -> list[str]:
    """Returns the paths written."""
    if kind not in KINDS:
        raise ShardmillError(f"There is no format {kind!r}. {choices(kind, KINDS)}")
    complete(Encoder(spec))
    if kind != "huggingface" and RANKS not in spec.files:
        raise ShardmillError(
            f"tiktoken cannot give the ids of {spec.origin}, and {kind} needs that. Use --format huggingface."
        )
    names = (RANKS, RANKS_NOTES) if kind == "tiktoken" else spec.files
    files = _nanochat_files(spec) if kind == "nanochat" else {name: spec.files[name] for name in names}
    for name, data in files.items():
        if kind != "nanochat" and (folder / name).read_if_present() not in (None, data):
            raise ShardmillError(f"{folder / name} holds another tokenizer. Remove it, or export to another folder.")
    for name, data in files.items():
        (folder / name).write(data, durable=True)
    return [(folder / name).url for name in files]


def push(spec: Spec, repository: str, private: bool) -> str:
    """Uploads the files in one commit, creating the repository if need be, and returns that commit."""
    from huggingface_hub import CommitOperationAdd, HfApi, get_token

    if not get_token():
        raise ShardmillError("Pushing needs a Hub token that may write. Set HF_TOKEN, or run `hf auth login`.")
    compare_exports(spec)
    api = HfApi()

    def upload() -> str:
        name = api.create_repo(repository, private=private, exist_ok=True).repo_id
        files = [CommitOperationAdd(path, data) for path, data in spec.files.items()]
        return api.create_commit(name, files, commit_message="Upload tokenizer").oid

    return ask_hub(f"The repository {repository}", upload)
