"""Writes the tutorial's data into the working directory, from the text that ships with Python."""

import gzip
import json
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path


def write(name: str, rows: Iterable[dict[str, object]]) -> None:
    Path(name).parent.mkdir(exist_ok=True)
    with gzip.open(name, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def exchange(name: str, passage: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What does {name} do?"}, {"role": "assistant", "content": passage}]


root = Path(sysconfig.get_path("stdlib"))
modules = {path.name: path.read_text("utf-8", "replace") for path in sorted(root.glob("[a-z]*.py"))}
found = [
    (f"{module}/{number}", name, " ".join(passage.split()))
    for module, code in modules.items()
    for number, (name, passage) in enumerate(re.findall(r'(?:def|class) (\w+).*:\s+"""([^"]{100,})"""', code))
]
pages = [{"url": url, "body": passage} for url, _, passage in found]
copies = [page | {"url": f"mirror/{page['url']}"} for page in pages[::10]]
spam = [{"url": f"spam/{number}", "body": f"Buy number {number} now! " * 30} for number in range(50)]

write("crawl/pages.jsonl.gz", [page for at, page in enumerate(pages) if at % 4] + copies + spam)
write("late/pages.jsonl.gz", pages[::4])
write("code/modules.jsonl.gz", ({"id": name, "content": code} for name, code in modules.items()))
write("chats/answers.jsonl.gz", ({"messages": exchange(name, passage)} for _, name, passage in found))
