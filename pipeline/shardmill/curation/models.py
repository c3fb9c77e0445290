"""The filters that ask a model: `language` and `classifier`."""

import functools
import hashlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from shardmill.curation.assets import Asset, make_asset
from shardmill.errors import ShardmillError, choices, first_line
from shardmill.sources.ledger import Ledger
from shardmill.sources.view import Documents
from shardmill.storage import Access, Location, locate
from shardmill.storage.checked import STEP
from shardmill.storage.hub import ask_hub

LABEL = "__label__"
FASTTEXT_MAGIC = (793712314).to_bytes(4, "little")
HUB_FILE = re.compile(r"(?:hf://)?(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
LANGUAGE_CHARACTERS = 2000  # that the default model is shown


def _need(module: str) -> None:
    if not find_spec(module):
        raise ShardmillError(
            f"The filters `language` and `classifier` need {module}. Install shardmill's `models` extra."
        )


def _load_fasttext(path: str) -> Any:
    _need("fasttext")
    import fasttext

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
    labels, scores = model.value.predict(text.replace("\n", " "), k=-1)
    return {label.removeprefix(LABEL): min(1.0, score) for label, score in zip(labels, scores.tolist(), strict=True)}


def known_labels(model: Asset | None, wanted: Sequence[str], what: str) -> tuple[str, ...]:
    labels = [label.removeprefix(LABEL) for label in (model.value.labels if model else _identifier().labels)]
    wanted = tuple(label.removeprefix(LABEL) for label in wanted)
    if unknown := [label for label in wanted if label not in labels]:
        raise ShardmillError(f"{what}: the model has no label {unknown[0]!r}. {choices(unknown[0], sorted(labels))}")
    return wanted


@dataclass(frozen=True, slots=True)
class ModelFilter:
    """A document's score is the highest of some labels'. With no bounds, one of them must be the best of all."""

    name: str
    model: Asset | None  # None for py3langid's own
    labels: tuple[str, ...]
    least: float | None
    most: float | None
    columns: ClassVar[tuple[str, ...]] = ()
    rewrites: ClassVar[bool] = False

    @property
    def key(self) -> str:
        model = self.model.key if self.model else version("py3langid")
        return f"{self.name} {model} {self.labels} {self.least} {self.most}"

    def __call__(self, batch: Documents, ledger: Ledger) -> Documents:
        scores, best = np.zeros((2, len(batch.rows)))
        for at, text in enumerate(batch.texts.to_pylist()):
            found = _scores(self.model, text)
            scores[at], best[at] = max(found.get(label, 0) for label in self.labels), max(found.values(), default=1)
        if self.least is None and self.most is None:
            gone = scores < best
        else:
            gone = (scores < (self.least or 0)) | (scores > (1 if self.most is None else self.most))
        return ledger.remove(batch, gone, self.name, score=pa.array(scores[gone].round(4)))
