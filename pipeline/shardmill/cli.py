"""The command line. Each command imports what it needs when it runs, so that --help answers at once."""

import atexit
import gc
import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardmill import stopping
from shardmill.errors import DEBUG, ShardmillError, first_line
from shardmill.log import always_printed, log

if TYPE_CHECKING:
    from shardmill.config.schema import Config
    from shardmill.storage import Location

app = typer.Typer(
    help="Raw text to a trained tokenizer and training-ready token shards.",
    epilog="Start with: shardmill demo",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Settings = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="CONFIG [KEY=VALUE]...", help="A YAML file, and dotted overrides of its keys.", show_default=False
    ),
]
InputPaths = Annotated[
    list[str] | None, typer.Option("--input", metavar="GLOB", help="Data files, in place of `sources`.")
]
TokenizerName = Annotated[
    str | None, typer.Option(metavar="NAME", help="A tokenizer to load. Otherwise one is trained.")
]
OutputPath = Annotated[str | None, typer.Option(metavar="DIR", help="The output folder, local or s3://.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the job that the output holds.")]
Out = Annotated[str, typer.Argument(metavar="OUT", help="A job's output folder, local or s3://.")]
Tokenizer = Annotated[str, typer.Argument(metavar="TOKENIZER", help="A tokenizer's folder, file or name.")]
Endpoint = Annotated[str | None, typer.Option(metavar="URL", help="The S3 service, if not AWS_ENDPOINT_URL.")]
Profile = Annotated[str | None, typer.Option(metavar="NAME", help="The AWS profile.")]
OnRay = Annotated[bool, typer.Option("--ray", help="Run on a Ray cluster, not in threads.")]
Anonymous = Annotated[bool, typer.Option("--anonymous", help="Use S3 without credentials.")]


def _example(*commands: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  shardmill {command}" for command in commands)


def _show(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    print(json.dumps(result, indent=1) if as_json else as_text(result), flush=True)


def _config(
    settings: list[str] | None, inputs: list[str] | None = None, tokenizer: str | None = None, output: str | None = None
) -> "Config":
    from shardmill.config.loading import load_config
    from shardmill.sources.files import format_by_name

    overrides = list(settings or [])
    file = overrides.pop(0) if overrides and ("=" not in overrides[0] or os.path.isfile(overrides[0])) else None
    if file is None and not (inputs and output):
        raise ShardmillError("Give a config file, or else --input and --output. `shardmill run --help` has examples.")
    if inputs and (
        strays := [
            one for one in (file, *overrides) if one and "=" not in one and not one.lower().endswith((".yaml", ".yml"))
        ]
    ):
        raise ShardmillError(
            f"{strays[0]} follows --input as a file of its own. Put the glob in quotes, so that the shell leaves it "
            "alone."
        )
    if file and format_by_name(file) not in (None, "json", "text"):
        raise ShardmillError(f"{file} holds data, not a config. Give it after --input, with an --output.")
    sources = inputs and json.dumps([{"name": "input", "path": inputs}], ensure_ascii=False)
    flags = {"sources": sources, "tokenizer.load": tokenizer, "output.path": output}
    quoted = [
        f"{key}={value if key == 'sources' else json.dumps(value, ensure_ascii=False)}"
        for key, value in flags.items()
        if value
    ]
    return load_config(file or {}, *quoted, *overrides)


def _folder(path: str, endpoint_url: str | None, profile: str | None, anonymous: bool) -> "Location":
    from shardmill.storage import Access, locate

    return locate(path, Access(endpoint_url, profile, anonymous))


def _size(text: str, option: str) -> int:
    from shardmill.config.sizes import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise ShardmillError(f"{option}: {error}.") from None


def _run(config: "Config", as_json: bool, **options: bool) -> None:
    from shardmill import job
    from shardmill.commands import display, inspect

    result = job.run(config, **options) if as_json else inspect.summary(job.run_job(config, **options))
    _show(result, as_json, display.output)


@app.callback(invoke_without_command=True)
def _options(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    context.with_resource(always_printed())
    if version:
        from shardmill import __version__

        print(__version__)
        raise typer.Exit


@app.command(epilog=_example("demo", "demo my-demo execution.engine=inline"))
def demo(
    out: Annotated[str, typer.Argument(metavar="OUT", help="Where everything goes.")] = "demo-out",
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", show_default=False)] = None,
    as_json: AsJson = False,
) -> None:
    """Run the whole job on text that ships with Python."""
    from shardmill.commands.demo import write_demo
    from shardmill.report.page import write_report
    from shardmill.storage import locate

    overrides = [*([out] if "=" in out else []), *(overrides or [])]
    folder = locate("demo-out" if "=" in out else out)
    config = write_demo(folder)
    log.info(f"Running {config}")
    _run(_config([config.url, *overrides]), as_json)
    log.info(f"The report is {write_report(folder)['path']}")


@app.command(epilog=_example("init crawl/ 'chats/*.jsonl'"))
def init(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files, folders or globs; each is a source.")],
    config: Annotated[str, typer.Option(metavar="FILE", help="Where the config goes.")] = "shardmill.yaml",
    keys: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A key of each source, such as column=body.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Look at some data, and write a config for it."""
    from shardmill.commands.init import init
    from shardmill.storage import locate

    _show(init(paths, locate(config), keys or []), as_json, lambda result: result["text"])
    log.info(f"This is now in {config}. Give that to `shardmill plan` or `shardmill run`.")


@app.command(
    epilog=_example(
        "run mix.yaml output.shard_tokens=10M", "run --input 'data/*.parquet' --tokenizer gpt2 --output out"
    )
)
def run(
    settings: Settings = None,
    inputs: InputPaths = None,
    tokenizer: TokenizerName = None,
    output: OutputPath = None,
    overwrite: Overwrite = False,
    append: Annotated[bool, typer.Option("--append", help="Add the config's new phases to a finished output.")] = False,
    as_json: AsJson = False,
) -> None:
    """Train if asked, encode, and write shards. Run it again to resume."""
    _run(_config(settings, inputs, tokenizer, output), as_json, overwrite=overwrite, append=append)


@app.command(epilog=_example("train mix.yaml tokenizer.train.vocab_size=65536"))
def train(
    settings: Settings = None, inputs: InputPaths = None, output: OutputPath = None, as_json: AsJson = False
) -> None:
    """Train only the tokenizer, into OUTPUT/tokenizer."""
    from shardmill import job
    from shardmill.commands import display

    _show(job.train(_config(settings, inputs, None, output)), as_json, display.training)


@app.command(epilog=_example("curate web.yaml", "curate --input 'raw/*.jsonl.gz' --output clean dedup=minhash"))
def curate(
    settings: Settings = None,
    inputs: InputPaths = None,
    output: OutputPath = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Filter and deduplicate only, and write the kept documents as parquet."""
    from shardmill import job
    from shardmill.commands import display

    _show(job.curate(_config(settings, inputs, None, output), overwrite=overwrite), as_json, display.curated)


@app.command(epilog=_example("plan mix.yaml output.total_tokens=10B"))
def plan(
    settings: Settings = None,
    inputs: InputPaths = None,
    tokenizer: TokenizerName = None,
    output: OutputPath = None,
    as_json: AsJson = False,
) -> None:
    """Estimate a job's tokens, shards, storage and time, writing nothing."""
    from shardmill.commands import display
    from shardmill.commands.plan import plan

    _show(plan(_config(settings, inputs, tokenizer, output or (inputs and "out") or None)), as_json, display.plan)


@app.command(epilog=_example("verify s3://bucket/out --against-source 1000"))
def verify(
    out: Out,
    against_source: Annotated[
        int, typer.Option(metavar="N", min=0, help="Also encode N documents again with the library.")
    ] = 0,
    ray: OnRay = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
    as_json: AsJson = False,
) -> None:
    """Check every file of an output, and name each bad one."""
    from shardmill.commands import display
    from shardmill.commands.verify import verify
    from shardmill.engines import make_engine

    with make_engine("ray" if ray else "inline") as engine:
        result = verify(_folder(out, endpoint_url, profile, anonymous), engine, against_source)
    _show(result, as_json, display.verdict)
    if not result["ok"]:
        advice = " Run the job again, and it mends its damaged files." if result["mendable"] else ""
        raise ShardmillError(f"{len(result['problems']):,} file(s) failed.{advice}")


@app.command(
    epilog=_example(
        "inspect out",
        "inspect out --position 1234567",
        "inspect out --shard 3 --offset 500",
        "inspect out --id doc-17",
        "inspect out --removed duplicate",
        "inspect out --by licence",
        "inspect out --step 1200 --length 2048 --global-batch-size 64",
    )
)
def inspect(
    out: Out,
    words: Annotated[list[str] | None, typer.Argument(metavar="[REASON | ID...]", show_default=False)] = None,
    removed: Annotated[bool, typer.Option("--removed", help="Show examples of what curation removed.")] = False,
    position: Annotated[str | None, typer.Option(metavar="N", help="A token's position in the split.")] = None,
    split: Annotated[str | None, typer.Option(metavar="NAME", help="train, val, or all as for --by.")] = None,
    shard: Annotated[str | None, typer.Option(metavar="N", help="A shard's number or file name.")] = None,
    offset: Annotated[str | None, typer.Option(metavar="N", help="A token's offset in that shard.")] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="A value of `id_column`; repeatable.")
    ] = None,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Total the documents by a column of the index.")
    ] = None,
    step: Annotated[int | None, typer.Option(metavar="N", min=0, help="List the documents of a loader's step.")] = None,
    length: Annotated[int | None, typer.Option(metavar="N", min=1, help="The loader's.")] = None,
    global_batch_size: Annotated[int | None, typer.Option(metavar="N", min=1, help="The loader's.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="The loader's.")] = 0,
    state: Annotated[str | None, typer.Option(metavar="FILE", help="The loader's state, in place of those.")] = None,
    context: Annotated[int, typer.Option(metavar="N", min=0, max=1_000_000, help="Tokens to show on each side.")] = 60,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
    as_json: AsJson = False,
) -> None:
    """Summarise an output, or show the text at a token and where it came from."""
    from shardmill.commands import audit, display, inspect
    from shardmill.engines import InlineEngine
    from shardmill.engines.runner import Runner
    from shardmill.loader.shards import Output
    from shardmill.output.folder import OutputFolder
    from shardmill.output.manifest import Curated
    from shardmill.records import to_json

    reason = None if ids or not words else words[0]
    ids = ids and [*ids, *(words or [])]
    ways = sum(way is not None for way in (position, shard, ids, by, state or step)) + removed
    if ways > 1 or (offset is not None and shard is None) or (reason and (not removed or len(words or ()) > 1)):
        raise ShardmillError(
            "Give just one of --position, --shard (with --offset), --id, --by, --step and --removed (with a reason)."
        )
    folder = OutputFolder(_folder(out, endpoint_url, profile, anonymous))
    manifest = folder.read_result() if removed or not ways else folder.read_manifest()
    if removed:
        from shardmill.commands.removed import removed as find_removed

        return _show(find_removed(folder, manifest, reason), as_json, display.removed)
    if isinstance(manifest, Curated):
        return _show(to_json(manifest), as_json, display.curated)
    output, runner = Output(folder, manifest), Runner(InlineEngine())
    if by is not None:
        return _show(audit.totals_by(output, runner, by, split or "all"), as_json, display.totals)
    if state or step is not None:
        given = {"length": length or manifest.pack, "global_batch_size": global_batch_size, "seed": seed}
        if not state and None in given.values():
            raise ShardmillError("--step needs the loader's --length and --global-batch-size, or its --state.")
        found = audit.step_documents(output, split or "train", step, audit.read_state(state) if state else given)
        return _show(found, as_json, display.step)
    inspector = inspect.Inspector(output, context)
    if ids:
        return _show(audit.named(inspector, runner, ids), as_json, display.places)
    if position is not None:
        place = manifest.locate_in_split(split or "train", _size(position, "--position"))
    elif shard is not None:
        place = inspect.place_in_shard(manifest, shard, _size(offset or "0", "--offset"))
    else:
        return _show(inspect.summary(output), as_json, display.output)
    return _show({"places": [inspector.at(place)]}, as_json, display.places)


@app.command(
    epilog=_example(
        "search out 'a phrase'", r"search out --regex '\d{3}-\d{4}'", "search out --set test.jsonl --column question"
    )
)
def search(
    out: Out,
    text: Annotated[str | None, typer.Argument(metavar="[TEXT]", show_default=False)] = None,
    regex: Annotated[bool, typer.Option("--regex", help="The text is a regular expression, in RE2's syntax.")] = False,
    items: Annotated[str | None, typer.Option("--set", metavar="FILE", help="An evaluation set, in its place.")] = None,
    column: Annotated[str, typer.Option(metavar="NAME", help="The set's column.")] = "text",
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=1_000_000, help="Passages: 20, or 1,000 as JSON.")
    ] = None,
    ray: OnRay = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
    as_json: AsJson = False,
) -> None:
    """Find a text, or the items of an evaluation set, in the shards."""
    from shardmill.commands import display, search
    from shardmill.engines import make_engine
    from shardmill.engines.runner import Runner
    from shardmill.loader.shards import Output
    from shardmill.output.folder import OutputFolder

    if bool(text) == bool(items) or not column:
        raise ShardmillError("Give either a text to search for, or --set with its --column.")
    folder = OutputFolder(_folder(out, endpoint_url, profile, anonymous))
    output = Output(folder, folder.read_manifest())
    with make_engine("ray" if ray else "inline") as engine:
        if text:
            most = (1000 if as_json else 20) if limit is None else limit
            return _show(search.search(output, Runner(engine), text, regex, most), as_json, display.matches)
        from shardmill.commands.contamination import search_set
        from shardmill.config.source import Evaluation

        storage = {"endpoint_url": endpoint_url, "profile": profile, "anonymous": anonymous}
        wanted = Evaluation.model_validate({"name": "set", "path": items, "column": column, "storage": storage})
        return _show(search_set(output, Runner(engine), wanted), as_json, display.items)


@app.command(epilog=_example("remove out --ids takedown.txt --reason 'request 17'"))
def remove(
    out: Out,
    ids: Annotated[str, typer.Option(metavar="FILE", help="Values of `id_column`, one on a line.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="For the record.")],
    ray: OnRay = False,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    as_json: AsJson = False,
) -> None:
    """Take documents out of the shards for good. All other tokens keep their places."""
    from shardmill.commands import display
    from shardmill.commands.remove import remove
    from shardmill.engines import make_engine
    from shardmill.engines.runner import Runner
    from shardmill.output.folder import OutputFolder
    from shardmill.sources.lists import read_lines

    folder = OutputFolder(_folder(out, endpoint_url, profile, False))
    lines = list(read_lines(_folder(ids, endpoint_url, profile, False)))
    with make_engine("ray" if ray else "inline") as engine:
        result = remove(folder, Runner(engine), lines, reason)
    _show(result, as_json, display.takedown)
    if not (result["removed"] or result["removed_before"]):
        raise ShardmillError(f"No id in {ids} matches a document in the shards. Check them with `inspect --id`.")


@app.command(epilog=_example("clean /scratch/work"))
def clean(
    work_dir: Annotated[str, typer.Argument(metavar="WORK_DIR", help="An execution.work_dir that no job is using.")],
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    as_json: AsJson = False,
) -> None:
    """Delete what jobs have kept in a work folder, and nothing else."""
    from shardmill.output.work import empty

    files, size = empty(_folder(work_dir, endpoint_url, profile, False))
    _show({"files": files, "bytes": size}, as_json, lambda _: f"Deleted {files:,} file(s) of {size:,} bytes.")


@app.command(epilog=_example("report out --output report.html"))
def report(
    out: Out,
    output: Annotated[
        str | None, typer.Option(metavar="FILE", help="Where the page goes, if not OUT/report.html.")
    ] = None,
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
    as_json: AsJson = False,
) -> None:
    """Write one self-contained HTML page about an output."""
    from shardmill.report.page import write_report

    page = _folder(output, endpoint_url, profile, anonymous) if output else None
    _show(write_report(_folder(out, endpoint_url, profile, anonymous), page), as_json, lambda result: result["path"])


@app.command(epilog=_example("compare out/tokenizer gpt2 --on mix.yaml"))
def compare(
    tokenizers: Annotated[list[str], typer.Argument(metavar="TOKENIZER...", help="Folders, files or names.")],
    on: Annotated[str, typer.Option(metavar="CONFIG", help="The config whose sources give the text.")],
    size: Annotated[str, typer.Option("--bytes", metavar="SIZE", help="Text to take from each source.")] = "4MB",
    as_json: AsJson = False,
) -> None:
    """Compare tokenizers on each source, on text that training did not see."""
    from shardmill.commands import display
    from shardmill.commands.compare import compare

    _show(compare(tokenizers, _config([on]), _size(size, "--bytes")), as_json, display.comparison)


@app.command(epilog=_example("export out/tokenizer ~/.cache/nanochat/tokenizer --format nanochat"))
def export(
    tokenizer: Tokenizer,
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where the files go, local or s3://.")],
    kind: Annotated[
        str, typer.Option("--format", metavar="NAME", help="nanochat, huggingface or tiktoken.")
    ] = "nanochat",
    endpoint_url: Endpoint = None,
    profile: Profile = None,
    anonymous: Anonymous = False,
    as_json: AsJson = False,
) -> None:
    """Write a tokenizer in another program's form."""
    from shardmill.storage import Access
    from shardmill.tokenizer.exports import export
    from shardmill.tokenizer.loading import load_spec

    spec = load_spec(tokenizer, Access(endpoint_url, profile, anonymous))
    files = export(spec, kind, _folder(folder, endpoint_url, profile, anonymous))
    _show({"files": files}, as_json, lambda _: "\n".join(files))


@app.command(epilog=_example("push out/tokenizer my-team/my-tokenizer --private"))
def push(
    tokenizer: Tokenizer,
    repository: Annotated[str, typer.Argument(metavar="REPOSITORY", help="A model repository, made if need be.")],
    private: Annotated[bool, typer.Option("--private", help="Make a new repository private.")] = False,
    as_json: AsJson = False,
) -> None:
    """Upload a tokenizer to the Hugging Face Hub."""
    from shardmill.tokenizer.exports import push
    from shardmill.tokenizer.loading import load_spec

    commit = push(load_spec(tokenizer), repository, private)
    _show(
        {"repository": repository, "commit": commit}, as_json, lambda _: f"Pushed to {repository} as commit {commit}."
    )


def main() -> None:
    stopping.stop_on_signals()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, and nothing here needs them
    os.environ.setdefault("MIMALLOC_PURGE_DELAY", "5000")  # Arrow then reuses its memory; fresh pages are dear
    gc.set_threshold(100_000)  # spares a quarter of the time that imports take
    atexit.register(gc.freeze)  # and a last search of all that they made
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.propagate = False
    try:
        app(prog_name="shardmill")
    except stopping.Stopped as stopped:
        stopping.leave(stopped.args[0])
    except Exception as error:
        if os.environ.get(DEBUG):
            raise
        unexpected = f"{type(error).__name__}: {first_line(error)}. Set {DEBUG}=1 for the traceback."
        log.error(error if isinstance(error, ShardmillError) else unexpected)
        sys.exit(1)
