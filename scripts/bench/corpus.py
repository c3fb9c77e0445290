"""Builds the benchmark corpus: a folder of parquet files for each kind of text, with no document twice in a kind."""

import argparse
import gzip
import html
import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FILE_BYTES, GROUP_ROWS = 32_000_000, 1000
ENTRIES = re.compile(r"(?s).{6000}[^\n]*\n?|.+")  # a dictionary is one file, so it is cut into page-sized stretches
MANUAL = "*.[1-8].gz"
KINDS = {  # packages, each with the patterns of its files
    "prose": {
        **dict.fromkeys(("dict-gcide", "dict-wn", "dict-foldoc"), "*.dict.dz"),
        **dict.fromkeys(("linux-doc-6.1", "python3.11-doc"), "*.rst.txt"),
        "postgresql-doc-15": "*.html",
        "rust-src": "*.md",
    },
    "multilingual": {
        "debian-handbook": "*.html",
        **{f"manpages-{language}": MANUAL for language in ("ja", "zh", "ru", "de")},
        **{f"libreoffice-help-{language}": "*.html" for language in ("hi", "ja", "ko", "ru", "zh-cn")},
    },
    "math": {"gap-doc": "*.html", "python3-sage": "*.py *.pyx"},
    "py": {f"python3-{library}": "*.py" for library in ("django", "pandas", "scipy", "sympy")},
    "cpp": {"libboost1.74-dev": "*.hpp"},
    "rust": {"rust-src": "*.rs"},
    "go": {"golang-1.19-src": "*.go"},
    "java": {"openjdk-17-source": "src.zip"},
}
HELD_OUT = {  # NLTK's corpora, on which nothing is tuned
    "books": "gutenberg machado",
    "european": "europarl_raw",
    "news": "reuters abc state_union movie_reviews webtext",
}


def _without_markup(page: str) -> str:
    unseen, block_end, tag = r"(?s)<(script|style|head)\b.*?</\1>", r"</(p|div|h\d|li|tr|pre)>", "<[^>]*>"
    for pattern, replacement in ((unseen, ""), (block_end, "\n"), (tag, "")):
        page = re.sub(pattern, replacement, page)
    return re.sub(r"\n\s*\n\s*", "\n\n", html.unescape(page)).strip()


def _texts_in(file: Path) -> list[str]:
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as archive:
            return [archive.read(member).decode(errors="ignore") for member in sorted(archive.namelist())]
    with (gzip.open if file.suffix in (".gz", ".dz") else open)(file, "rb") as stream:
        text = stream.read().decode(errors="ignore")
    return (
        ENTRIES.findall(text) if file.suffix == ".dz" else [_without_markup(text) if file.suffix == ".html" else text]
    )


def _package_texts(package: str, patterns: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch)).chmod(0o777)  # apt gives up root to download
        subprocess.run(["apt-get", "download", "-qq", package], cwd=folder, check=True)
        subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder / "files"], check=True)
        for pattern in patterns.split():
            for file in sorted((folder / "files").rglob(pattern)):
                yield from _texts_in(file) if file.is_file() and not file.is_symlink() else ()


def _held_out_texts(corpora: Path, names: str) -> Iterator[str]:
    for name in names.split():
        for file in sorted((corpora / name).rglob("*")):
            data = file.read_bytes() if file.is_file() else b""
            yield from ENTRIES.findall(data.decode("latin-1" if name == "machado" else "utf-8", "ignore"))


def _write(kind: str, texts: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": [f"{kind}-{row}" for row in range(len(texts))], "text": texts})
    first = size = number = 0
    for stop, text in enumerate(texts, 1):
        size += len(text.encode())
        if size >= FILE_BYTES or stop == len(texts):
            pq.write_table(table[first:stop], folder / f"part-{number:03}.parquet", row_group_size=GROUP_ROWS)
            first, size, number = stop, 0, number + 1
    print(f"{kind}: {len(texts):,} documents, {table['text'].nbytes / 1e6:.0f} MB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/corpus", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--nltk", type=Path, help="a folder of NLTK's corpora, to build the held-out text from instead")
    arguments = parser.parse_args()
    folder = arguments.folder
    if arguments.nltk:
        for kind, names in HELD_OUT.items():
            _write(kind, list(dict.fromkeys(_held_out_texts(arguments.nltk, names))), folder / kind)
        return
    for kind, packages in KINDS.items():
        texts = dict.fromkeys(text for one in packages.items() for text in _package_texts(*one) if text)
        _write(kind, list(texts), folder / kind)


if __name__ == "__main__":
    main()
