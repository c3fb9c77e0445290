"""The estimates of `plan`, against real runs."""

from typing import Any

from bench.common import Bench, table


def measure(bench: Bench) -> str:
    bench.warm_up()
    sources = [{"name": folder.name, "path": str(folder)} for folder in sorted({file.parent for file in bench.files})]
    rows = []
    cases: dict[str, Any] = {"GPT-2": {}, "32,768 ids, not yet trained": {"tokenizer": {"train": {}}}}
    for name, settings in cases.items():
        config = bench.config(sources=sources, execution={"engine": "inline"}, **settings)
        (run, guess), (_, truth) = bench.shardmill("plan", config), bench.shardmill("run", config)
        errors = [guess["sources"][source]["tokens"] / one["tokens"] - 1 for source, one in truth["sources"].items()]
        stated = max(one["uncertainty"] for one in guess["sources"].values())
        rows.append(
            (
                name,
                f"{run.seconds:.1f}",
                f"{guess['tokens'] / truth['tokens'] - 1:+.1%}",
                f"{max(errors, key=abs):+.1%}",
                f"±{stated:.1%}",
            )
        )
    return table(["Tokenizer", "seconds", "error in total", "worst source", "widest uncertainty shown"], rows)
