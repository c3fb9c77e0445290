"""`engine: auto`: a cluster if there is one, and else threads or processes, whichever will be done sooner."""

from collections.abc import Sequence
from typing import NamedTuple

from shardmill.config.schema import Config
from shardmill.engines.base import cores
from shardmill.engines.ray_session import cluster_reason
from shardmill.job.tokenizers import Recipe
from shardmill.parts.pools import USUAL_ROW_BYTES
from shardmill.sources.compression import SUFFIXES
from shardmill.sources.inputs import Input
from shardmill.sources.streams import USUAL_RATIO
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.extents import has_extents
from shardmill.tokenizer.spec import Spec, is_byte_level

RAY_SECONDS, PROCESS_SECONDS = 8, 2  # to start and stop
BYTES_PER_TOKEN = 4
# Rough bytes of text a second on one core: for the kernels, and for the work that only one thread can do at a time.
KERNELS, THEIR_PYTHON = 150e6, 1500e6
PARSED_IN_PYTHON = {"csv": 50e6, "tsv": 50e6, "json": 100e6}
STEPS = {"python_format": 0.03e6, "python_layout": 50e6, "python_words": 2e6}
FILTERS = {"language": 3e6, "classifier": 5e6, "python": 30e6, "mask_pii": 100e6}
EXTRACTORS = {"resiliparse": 25e6, "trafilatura": 3e6}
CONVERSATIONS = 40e6
LIBRARY, LIBRARY_LISTS = 2e6, 20e6


class Choice(NamedTuple):
    engine: str
    reason: str


def rough_text_bytes(one: Input) -> float:
    packed = (".parquet", *SUFFIXES)
    size = sum(file.size * (USUAL_RATIO if file.location.name.endswith(packed) else 1) for file in one.files)
    return min(size, (one.source.max_documents or size) * USUAL_ROW_BYTES)


def _doubtful_encoder(recipe: Recipe | None) -> Encoder | None:
    """For a tokenizer that may need its library. One that is byte-level or yet to be trained is taken to be fast."""
    return Encoder(recipe) if isinstance(recipe, Spec) and not is_byte_level(recipe.document) else None


def _seconds_per_byte(recipe: Recipe | None, doubtful: Encoder | None) -> tuple[float, float]:
    """That hold Python's lock, and that do not."""
    if recipe is None:
        return 1 / THEIR_PYTHON, 1 / KERNELS
    locked = 1 / THEIR_PYTHON + sum(1 / STEPS[name] for name in recipe.steps.names)
    if doubtful and doubtful.plan is None:
        return locked + 1 / LIBRARY_LISTS, 1 / LIBRARY
    return locked, 1 / KERNELS


def choose_engine(config: Config, inputs: Sequence[Input], recipe: Recipe | None, tokens: int) -> Choice:
    """`tokens` are those that the job is known to need, or 0. `curate` has no recipe."""
    if config.execution.engine != "auto":
        return Choice(config.execution.engine, "the config says so")
    if reason := cluster_reason():
        return Choice("ray", reason)
    sizes, threads = [rough_text_bytes(one) for one in inputs], config.execution.workers or cores()
    used = min(1, tokens * BYTES_PER_TOKEN / max(1, sum(sizes))) if tokens else 1
    doubtful = _doubtful_encoder(recipe)
    locked, free = (used * sum(sizes) * rate for rate in _seconds_per_byte(recipe, doubtful))
    chat_rate = LIBRARY if doubtful and not has_extents(doubtful.spec, doubtful.plan) else CONVERSATIONS
    for one, size in zip(inputs, sizes, strict=True):
        rates = [FILTERS.get(step.name) for step in one.source.filters]
        rates += [PARSED_IN_PYTHON.get(whole.format) for whole in one.wholes[:1]]
        rates += [EXTRACTORS[one.extractor.library]] if one.extractor else []
        if one.source.is_chat:
            rates.append(chat_rate)
        locked += (1 if config.dedup or one.source.dedup_lines or one.source.dedup_substrings else used) * sum(
            size / rate for rate in rates if rate
        )
    if locked > PROCESS_SECONDS + (locked + free) / threads:
        return Choice("processes", "threads would wait for Python's lock")
    return Choice("inline", f"{threads} thread(s) will be done sooner than processes")
