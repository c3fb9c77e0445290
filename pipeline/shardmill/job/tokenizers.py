"""Gets a job its tokenizer: loads, reuses or trains one, and keeps it in the output folder."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shardmill.config.comparing import changed_keys
from shardmill.config.schema import Config
from shardmill.curation.tags import NO_TAGS
from shardmill.engines.runner import retry_if_corrupt
from shardmill.errors import ShardmillError
from shardmill.job.recipes import tagger_of
from shardmill.job.record import Record
from shardmill.job.setting import Job
from shardmill.log import log
from shardmill.mixture.targets import overall_weights
from shardmill.output.files import File
from shardmill.output.folder import TOKENIZER, TOKENIZER_NOTE, OutputFolder
from shardmill.output.manifest import Run
from shardmill.output.takedowns import read_takedowns
from shardmill.output.versioned import read_versioned, write_versioned
from shardmill.sources.catalog import Catalog
from shardmill.tokenizer.additions import loaded_with, read_template, trained_with
from shardmill.tokenizer.encoder import Encoder
from shardmill.tokenizer.exports import complete
from shardmill.tokenizer.loading import TIKTOKEN_NAME, is_named, load_spec, read_spec, save_spec
from shardmill.tokenizer.spec import CONFIG, FILE_NAMES, NOTES, RANKS, TEMPLATE_FILES, Spec
from shardmill.tokenizer.training.blueprint import Blueprint, check_room, make_blueprint
from shardmill.training.sample import SamplePlan
from shardmill.training.train import TrainStage
from shardmill.training.unwanted import Unwanted

Recipe = Spec | Blueprint  # a loaded tokenizer, or one to be trained
SETTINGS_FILES = (CONFIG, *TEMPLATE_FILES.values())  # those that people edit


@dataclass(frozen=True)
class TokenizerNote:
    files: list[File]
    training: str | None  # the key of all that decided a trained tokenizer
    report: dict[str, Any] | None  # of its sample
    reads: list[list[int]] = field(default_factory=list)


class JobTokenizer(NamedTuple):
    spec: Spec
    note: TokenizerNote


def read_note(out: OutputFolder) -> TokenizerNote | None:
    return read_versioned(out / TOKENIZER_NOTE, TokenizerNote)


def saved_tokenizer(out: OutputFolder) -> JobTokenizer | None:
    """The tokenizer that an earlier run saved, if it is just as that run left it."""
    note = read_note(out)
    if note and not any(file.problem(out.location) for file in note.files):
        return JobTokenizer(read_spec(out / TOKENIZER), note)
    return None


def read_recipe(job: Job, earlier: Record | None = None) -> Recipe:
    """A resumed job keeps the tokenizer that it began with, even if the Hub's has changed."""
    settings = job.config.tokenizer
    access = settings.access if settings.storage else job.config.output.access
    resumed = earlier and earlier.tokenizer and earlier.config["tokenizer"]["load"] == settings.load
    template = settings.chat_template and read_template(settings.chat_template, access)
    if settings.train is not None:
        blueprint = trained_with(make_blueprint(settings.train, access), settings.add_special_tokens, template)
        check_room(blueprint, settings.train)
        return blueprint
    assert settings.load is not None
    saved = saved_tokenizer(job.out) if resumed and is_named(settings.load) else None
    return loaded_with(saved.spec if saved else load_spec(settings.load, access), settings.add_special_tokens, template)


def vocab_size(config: Config, recipe: Recipe) -> int:
    """The most that it can be, for a tokenizer that is still to be trained."""
    if isinstance(recipe, Spec):
        return recipe.size
    assert config.tokenizer.train is not None
    return config.tokenizer.train.padded_size


def special_tokens(recipe: Recipe) -> list[str]:
    if isinstance(recipe, Spec):
        return list(recipe.special_tokens)
    return [token["content"] for token in recipe.document["added_tokens"] if token["special"]]


def public_name(job: Job) -> str:
    """One that `AutoTokenizer` loads the job's tokenizer by."""
    name = None if job.config.tokenizer.add_special_tokens else job.config.tokenizer.load
    return name if name and is_named(name) and not TIKTOKEN_NAME.fullmatch(name) else (job.out / TOKENIZER).url


def packages_of(recipe: Recipe) -> list[str]:
    return list(recipe.versions) if isinstance(recipe, Spec) else ["tokenizers", *recipe.steps.packages()]


def train_stage(job: Job, catalogs: Sequence[Catalog], blueprint: Blueprint, runs: Sequence[Run] = ()) -> TrainStage:
    """With the `runs` of an output that has begun, it knows only the takedowns that the first of those knew."""
    train = job.config.tokenizer.train
    assert train is not None
    sample = SamplePlan(job.config.seed, train.sample_bytes, overall_weights(job.phases))
    barred, unwanted = job.barred(runs[0].takedowns if runs else None), {}
    for at, catalog in enumerate(catalogs):
        tagger = NO_TAGS if catalog.source.join else tagger_of(catalog.source)  # there, only a first file has a say
        tagger = replace(tagger, mask=catalog.input.view.masker, barred=barred)
        if own := Unwanted.of(tagger, at, job.phases):
            unwanted[at] = own
    return TrainStage(catalogs, job.work, blueprint, train, sample, unwanted)


def get_tokenizer(
    job: Job, catalogs: Sequence[Catalog], recipe: Recipe, owner: str | None, runs: Sequence[Run]
) -> JobTokenizer:
    """`owner` is the identity that this job's tokenizer is known to have, if it is."""
    saved = saved_tokenizer(job.out)
    if (
        saved
        and saved.spec.identity == owner
        and (not recipe.chat_templates or saved.spec.chat_templates == recipe.chat_templates)
    ):
        return saved
    if isinstance(recipe, Spec):
        return JobTokenizer(recipe, TokenizerNote([], None, None))
    stage = train_stage(job, catalogs, recipe, runs)
    if saved and saved.note.training == stage.key:
        log.info(
            f"The tokenizer in {job.out / TOKENIZER} was trained with these settings on this sample, and is reused."
        )
        return saved
    spec, report, reads = retry_if_corrupt(stage.run)
    if RANKS not in spec.files and recipe.trainer in ("bytes", "extension"):
        complete(Encoder(spec))
    return JobTokenizer(spec, TokenizerNote([], stage.key, report, reads))


def warn_of_change(job: Job, catalogs: Sequence[Catalog], recipe: Recipe, replaced: Record) -> None:
    """For --overwrite, before any work."""
    if isinstance(recipe, Spec):
        how = "is another one" if recipe.identity != replaced.tokenizer else None
    elif job.config.dedup:  # its sample is known only after that
        same = all(replaced.inputs.get(one.source.name) == one.input.current for one in catalogs)
        same &= len(read_takedowns(job.out)) == (replaced.runs[0].takedowns if replaced.runs else 0)
        how = (
            None
            if same and not changed_keys(replaced.config, job.config.model_dump(mode="json"))
            else "is trained again"
        )
    else:
        note = read_note(job.out)
        how = None if note and note.training == train_stage(job, catalogs, recipe).key else "is trained again"
    if how:
        log.warning(
            f"The tokenizer {how}, so ids may no longer mean what they did to models trained on {job.out}. To keep "
            f"the old one, stop now and add `tokenizer.load={job.out}`."
        )


def irreplaceable(out: OutputFolder) -> ShardmillError:
    return ShardmillError(
        f"The shards in {out} were made with another tokenizer, which will not be replaced. "
        "Choose another output.path, or `run` with --overwrite."
    )


def _is_users_own_copy(out: OutputFolder, spec: Spec) -> bool:
    """Whether the folder holds this tokenizer as another program saved it."""
    with suppress(ShardmillError):
        found = read_spec(out / TOKENIZER)
        same_settings = all(found.files.get(name) == spec.files.get(name) for name in SETTINGS_FILES)
        return found.identity == spec.identity and same_settings and (out / TOKENIZER / NOTES).stat() is None
    return False


def install(out: OutputFolder, tokenizer: JobTokenizer, owner: str | None) -> list[File]:
    """Saves the tokenizer in the output, and returns its files. Nothing that a person may have written is lost."""
    spec, folder = tokenizer.spec, out / TOKENIZER
    if owner and owner != spec.identity:
        raise irreplaceable(out)
    files = {name: data for name in FILE_NAMES if (data := (folder / name).read_if_present()) is not None}
    in_the_way = [name for name, data in files.items() if data != spec.files.get(name)]
    if not (in_the_way and _is_users_own_copy(out, spec)):
        # Under an owner, the other files can only be damaged copies of this tokenizer's.
        if in_the_way and (owner is None or set(in_the_way).intersection(SETTINGS_FILES)):
            backup = out.new_backup()
            for name, data in files.items():
                (backup / name).write(data, durable=True)
            log.info(f"The tokenizer that was there is kept as {backup}.")
        save_spec(spec, folder)
        files = spec.files
    listed = [File.holding(f"{TOKENIZER}/{name}", files[name]) for name in FILE_NAMES if name in files]
    if (note := replace(tokenizer.note, files=listed)) != read_note(out):
        write_versioned(out / TOKENIZER_NOTE, note)
    return listed
