"""Runs the commands of docs/tutorial.md, with its files."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import shardmill
from support.jobs import ROOT
from support.servers import free_port


def test_the_tutorial(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    settings = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PET_MASTER_PORT": str(free_port())}
    printed = ""
    for kind, block in re.findall(r"(?s)```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text()):
        if kind == "yaml":
            (tmp_path / block.split()[1]).write_text(block)
            continue
        done = subprocess.run(
            ["sh", "-ec", block], cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        printed += done.stdout
    manifest = shardmill.open_shards(tmp_path / "out").manifest
    assert {shard.get("phase") for shard in manifest["shards"]} >= {"main", "anneal", "drop"}
    assert min(manifest["sources"][name]["skipped"]["duplicate"] for name in ("web", "late")) > 20
    assert all(
        words in printed
        for words in (
            "column: content",
            "»flowerpot«",
            "Removed 1 document",
            "matches web",
            "validation loss on late",
            "⟦",
        )
    )

    kept = shardmill.open_shards(tmp_path / "out", "all")
    assert not re.search("Buy number|Thanks for reading|flowerpot", kept.tokenizer.decode(kept[:]))

    position, file, row = re.findall(r"position (\d+) opens with (.*), row (\d+)", printed)[-1]
    command = [sys.executable, "-m", "shardmill", "inspect", tmp_path / "out", "--position", position]
    traced = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(rf"file +{re.escape(file)}\nrow +{row}\n", traced)
