"""Proves that a tokenizer's files give the same ids in every library, and sends them to nanochat and the Hub."""

import io
import pickle
from collections.abc import Sequence

from shardmill.errors import ShardmillError
from shardmill.storage import Location
from shardmill.storage.hub import ask_hub
from shardmill.tokenizer.spec import RANKS, Spec

NANOCHAT_BOS = "<|bos|>"
SAMPLE_TEXTS = (
    "The miller's 3 sons DIDN'T weigh 1234567.89 kg of grain; they'll say it's 42%, you've seen.\n",
    "def mill(grain_size=0x1F):\r\n\tif x  >=   10:  \n\n        return getHTTPValue('a/b')  # done\n   \n  ",
    "Größe, naïve café, Ελληνικά, Привет мир, مرحبا, नमस्ते दुनिया, 日本語のテキスト。한국어 ½ ٣٤٥ 🌾👍🏽\u00a0e\u0301\u200d_‿\x00\x85\u2028",
    " a\nb \n c\n",
)


def compare_exports(
    spec: Spec, expected: Sequence[list[int]] | None = None, texts: Sequence[str] = SAMPLE_TEXTS
) -> None:
    """Has each library encode `texts` from the files' own bytes. All must agree, and with `expected` if given."""
    found = {
        "tokenizers": [one.ids for one in spec.tokenizers.encode_batch_fast(list(texts), add_special_tokens=False)]
    }
    if RANKS in spec.files:
        found["tiktoken"] = [spec.tiktoken.encode_ordinary(text) for text in texts]
    for library, ids in found.items():
        for text, theirs, ours in zip(texts, ids, expected or found[spec.library], strict=True):
            if theirs != ours:
                raise ShardmillError(
                    f"The export for {library} gives other ids for the text that begins {text[:60]!r}, so nothing was "
                    "saved. Use pattern syntax that tiktoken and tokenizers read alike."
                )


def export_nanochat(spec: Spec, folder: Location) -> list[str]:
    """Writes the two files that nanochat loads, and returns their names."""
    if RANKS not in spec.files:
        raise ShardmillError(
            f"tiktoken's format cannot hold {spec.origin}, and nanochat needs it. Use a byte-level BPE."
        )
    if NANOCHAT_BOS not in spec.ranks_notes["special_tokens"]:
        raise ShardmillError(f"nanochat needs the special token {NANOCHAT_BOS}. Train with it in `special_tokens`.")
    try:
        import torch
    except ImportError:
        raise ShardmillError("nanochat's token_bytes.pt needs PyTorch. Install shardmill's `torch` extra.") from None
    lengths = [0] * spec.size
    for token, rank in spec.ranks.items():
        lengths[rank] = len(token)
    tensor = io.BytesIO()
    torch.save(torch.tensor(lengths, dtype=torch.int32), tensor)
    files = {"tokenizer.pkl": pickle.dumps(spec.tiktoken), "token_bytes.pt": tensor.getvalue()}

    reloaded = pickle.loads(files["tokenizer.pkl"])
    compare_exports(spec, [reloaded.encode_ordinary(text) for text in SAMPLE_TEXTS])
    for name, data in files.items():
        (folder / name).write(data, durable=True)
    return list(files)


def push(spec: Spec, repository: str, private: bool) -> str:
    """Uploads the files in one commit, creating the repository if need be, and returns that commit."""
    from huggingface_hub import CommitOperationAdd, HfApi, get_token

    if not get_token():
        raise ShardmillError("Pushing needs a Hub token that may write. Set HF_TOKEN, or run `hf auth login`.")
    api = HfApi()

    def upload() -> str:
        name = api.create_repo(repository, private=private, exist_ok=True).repo_id
        files = [CommitOperationAdd(path, data) for path, data in spec.files.items()]
        return api.create_commit(name, files, commit_message="Upload tokenizer").oid

    return ask_hub(f"The repository {repository}", upload)
