"""The filters that ask a model: `language` and `classifier`."""

import functools
import hashlib
import mmap
import re
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardmill.curation.assets import Asset, make_asset
from shardmill.curation.languages import LANGUAGE
from shardmill.errors import ShardmillError, choices, first_line
from shardmill.sources.ledger import Ledger
from shardmill.sources.values import objects
from shardmill.sources.view import ONLY_FOR_WORK, Documents
from shardmill.storage import Access, Location, locate
from shardmill.storage.checked import STEP
from shardmill.storage.hub import ask_hub
from shardmill.texts import with_line_feeds

LABEL = "__label__"
FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
HUB_FILE = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
LANGUAGE_CHARACTERS = 2000  # that the default model is shown


def _need(module: str) -> None:
    if not find_spec(module):
        raise ShardmillError(
            f"The filters `language` and `classifier` need {module}. Install shardmill's `models` extra."
        )


def _past_matrix(data: Any, at: int, is_quantized: bool) -> int:
    if not is_quantized:
        rows, columns = struct.unpack_from("<2q", data, at)
        return at + 16 + 4 * rows * columns
    has_norms, rows, _, codes = struct.unpack_from("<?2qi", data, at)
    at += 21
    for size in (codes, rows)[: 1 + has_norms]:  # each is followed by 256 centroids
        at += size + 16 + 4 * 256 * struct.unpack_from("<i", data, at + size)[0]
    return at


def _is_whole(path: str) -> bool:
    """fastText reads past the end of a file without noticing."""
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data, suppress(struct.error):
        (entries, _, _, _, pruned), at = struct.unpack_from("<3i2q", data, 64), 92
        for _ in range(entries):
            if (at := data.find(b"\0", at) + 10) < 10:
                return False
        (is_quantized,) = struct.unpack_from("?", data, at := at + 8 * max(0, pruned))
        (output_too,) = struct.unpack_from("?", data, at := _past_matrix(data, at + 1, is_quantized))
        return _past_matrix(data, at + 1, is_quantized and output_too) <= len(data)
    return False


def _load_fasttext(path: str) -> Any:
    _need("fasttext")
    import fasttext

    if not _is_whole(path):
        raise ValueError("it is cut short")
    return fasttext.load_model(path)


def _located(name: str, access: Access) -> Location:
    """A path that is not there, and that looks like `owner/repository[/file]`, is on the Hub."""
    if not name.startswith("hf://") and (
        (place := locate(name, access)).remote or Path(name.partition("/")[0]).exists()
    ):
        return place
    if not (found := HUB_FILE.fullmatch(name)):
        raise ShardmillError(f"The model {name} is not there. Give a file, s3://, or owner/repository/file on the Hub.")
    from huggingface_hub import hf_hub_download

    what = f"The model {name} (which is no local path)"
    return locate(ask_hub(what, lambda: hf_hub_download(found[1], found[2] or "model.bin")))


def fasttext_asset(name: str, access: Access, folder: Location) -> Asset:
    place = _located(name, access)
    if (entry := place.stat()) is None or place.read(0, 4) != FASTTEXT_MAGIC:
        raise ShardmillError(f"The model {place} is not there, or is not fastText's. Give its .bin or .ftz file.")

    def chunks() -> Iterator[bytes]:
        return (place.read(start, start + STEP, entry.version) for start in range(0, entry.size, STEP))

    digest = hashlib.sha256()
    with tempfile.NamedTemporaryFile(prefix="shardmill-model-") as copy:
        for chunk in chunks():
            digest.update(chunk)
            copy.write(chunk if place.remote else b"")
        copy.flush()
        try:
            model = _load_fasttext(copy.name if place.remote else place.url)
        except (ValueError, RuntimeError, MemoryError) as error:
            raise ShardmillError(f"fastText cannot load {place}: {first_line(error)}. Fetch it again.") from error
    return make_asset(digest.hexdigest()[:32], folder, model, chunks, _load_fasttext)


@functools.cache
def _identifier() -> Any:
    _need("py3langid")
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _excerpt(text: str) -> str:
    """Four evenly spread stretches of a long text."""
    step, size = len(text) // 4, LANGUAGE_CHARACTERS // 4
    return text if step <= size else " ".join(text[at * step :][:size] for at in range(4))


def _scores(model: Asset | None, text: str) -> dict[str, float]:
    """By label."""
    if model is None:
        return dict(_identifier().rank(_excerpt(text)))
    labels, scores = model.value.predict(
        text.replace("\n", " ").replace("</s>", "< /s>"), k=-1
    )  # at which it would stop
    return {label.removeprefix(LABEL): min(1.0, score) for label, score in zip(labels, scores.tolist(), strict=True)}


def known_labels(model: Asset | None, wanted: Sequence[str], what: str) -> tuple[str, ...]:
    labels = [label.removeprefix(LABEL) for label in (model.value.labels if model else _identifier().labels)]
    wanted = tuple(label.removeprefix(LABEL) for label in wanted)
    if unknown := [label for label in wanted if label not in labels]:
        raise ShardmillError(f"{what}: the model has no label {unknown[0]!r}. {choices(unknown[0], sorted(labels))}")
    return wanted


@dataclass(frozen=True, slots=True)
class ModelFilter:
    """A document's score is the highest of some labels'. Unless it is bounded or kept, it must be the best of all."""

    name: str
    model: Asset | None  # None for py3langid's own
    labels: tuple[str, ...]
    least: float | None
    most: float | None
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: bool = False  # true if a step that does so needs the language
    score_column: str | None = None

    @property
    def key(self) -> str:
        model = self.model.key if self.model else version("py3langid")
        named = f" as {self.score_column}" if self.score_column else ""
        return f"{self.name} {model} {self.labels} {self.least} {self.most}{named}{ONLY_FOR_WORK}2"

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        scores, best = np.zeros((2, len(batch.rows)))
        labels = []
        for at, text in enumerate(with_line_feeds(batch.texts).to_pylist()):
            found = _scores(self.model, text)
            scores[at], label = max((found.get(label, 0), label) for label in self.labels)
            best[at] = max(found.values(), default=1)
            labels.append(label)
        if self.name == "language":
            batch = batch._replace(columns={**batch.columns, LANGUAGE: objects(labels)})
        if self.score_column:
            batch = batch._replace(columns={**batch.columns, self.score_column: pa.array(scores)})
        if self.least is None and self.most is None and not self.score_column:
            gone = scores < best
        else:
            gone = (scores < (self.least or 0)) | (scores > (1 if self.most is None else self.most))
        return ledger.remove(batch, gone, self.name, score=pa.array(scores[gone].round(4)))
