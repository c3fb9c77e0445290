"""Writes the tutorial's data into the working directory, from the text that ships with Python."""

import gzip
import html
import json
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path


def write(name: str, rows: Iterable[dict[str, object]]) -> None:
    Path(name).parent.mkdir(exist_ok=True)
    with gzip.open(name, "wt", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_crawl(name: str, pages: Iterable[tuple[str, str]]) -> None:
    Path(name).parent.mkdir(exist_ok=True)
    with gzip.open(name, "wb") as file:
        for url, text in pages:
            page = f"<nav>Home</nav><main><p>{html.escape(text)}</p><p>Thanks for reading our manual.</p></main>"
            reply = f"HTTP/1.1 200 OK\r\nContent-Type: text/html\r\n\r\n{page}".encode()
            head = ["WARC/1.0", "WARC-Type: response", f"WARC-Target-URI: https://{url}"]
            head += ["Content-Type: application/http; msgtype=response", f"Content-Length: {len(reply)}"]
            file.write("\r\n".join([*head, "", ""]).encode() + reply + b"\r\n\r\n")


def exchange(name: str, passage: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What does {name} do?"}, {"role": "assistant", "content": passage}]


root = Path(sysconfig.get_path("stdlib"))
modules = {path.name: path.read_text("utf-8", "replace") for path in sorted(root.glob("[a-z]*.py"))}
found = [
    (f"{module}/{number}", name, " ".join(passage.split()))
    for module, code in modules.items()
    for number, (name, passage) in enumerate(re.findall(r'(?:def|class) (\w+).*:\s+"""([^"]{100,})"""', code))
]
pages = [(f"manual.example/{path}", passage) for path, _, passage in found]
copies = [(url.replace("manual", "mirror", 1), text) for url, text in pages[::10]]
spam = [(f"spam.example/{number}", f"Buy number {number} now! " * 30) for number in range(50)]
private = ("blog.example/diary", "Dear diary, the key to the shed lies under the third flowerpot by the door.")

write_crawl("crawl/pages.warc.gz", [private, *(page for at, page in enumerate(pages) if at % 4), *copies, *spam])
write_crawl("late/pages.warc.gz", [*pages[::4], private])
write("code/modules.jsonl.gz", ({"id": name, "content": code} for name, code in modules.items()))
write("chats/answers.jsonl.gz", ({"messages": exchange(name, passage)} for _, name, passage in found))
