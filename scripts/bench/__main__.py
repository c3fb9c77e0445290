"""Runs the chosen sections, and puts each one's table between its marks in docs/performance.md."""

import argparse
import tempfile
from pathlib import Path

from bench import (
    chat,
    curation,
    driver,
    encoding,
    flow,
    languages,
    loading,
    memory,
    planning,
    recipes,
    routes,
    scale,
    script,
    shuffling,
    training,
    web,
)
from bench.common import DOCS, Bench

SECTIONS = {
    "encode": encoding.measure,
    "large": encoding.large,
    "models": encoding.models,
    "train": training.measure,
    "script": script.measure,
    "flow": flow.measure,
    "curation": curation.measure,
    "dedup": curation.growth,
    "web": web.measure,
    "repeats": web.growth,
    "recipes": recipes.measure,
    "search": recipes.search,
    "languages": languages.measure,
    "chat": chat.measure,
    "formats": routes.formats,
    "small": routes.small_files,
    "s3": routes.s3,
    "first": routes.first_run,
    "plan": planning.measure,
    "shuffle": shuffling.measure,
    "scale": scale.growth,
    "driver": driver.measure,
    "memory": memory.measure,
    "loader": loading.measure,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("corpus", type=Path, help="a folder of folders of parquet files with a `text` column")
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {unknown.pop()}")
    if not any(arguments.corpus.glob("*/*.parquet")):
        parser.error(f"{arguments.corpus} has no folders of parquet files")
    for name in arguments.sections or SECTIONS:
        with tempfile.TemporaryDirectory(prefix="shardmill-bench-") as scratch:
            figures = SECTIONS[name](Bench(arguments.corpus.resolve(), Path(scratch)))
        print(f"\n## {name}\n\n{figures}", flush=True)
        page = DOCS / "performance.md"
        before, mark, rest = page.read_text().partition(f"<!-- {name} -->\n")
        page.write_text(f"{before}{mark}{figures}\n{rest[rest.index('<!-- end -->') :]}")


main()
