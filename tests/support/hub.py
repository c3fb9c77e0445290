"""A loopback stand-in for the Hugging Face Hub, good enough for the real clients."""

import base64
import hashlib
import json
import re
import time
from collections import Counter
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, unquote, urlsplit

from support.servers import Server

PAGE = 3  # entries in a page of a listing
TOKEN = "hf_stand_in_token"


def _json(value, status=200, **headers):
    return status, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


def _error(status, code):
    return _json({"error": code}, status, **{"X-Error-Code": code})


class Store(Server):
    """Serves data files at signed addresses, which expire after `lifetime` requests."""

    def __init__(self, hub):
        super().__init__()
        self.hub, self.signed, self.lifetime = hub, [], float("inf")

    def sign(self, files, name, sha, wanted):
        self.signed.append(SimpleNamespace(file=(files, name, sha), only=wanted, uses=0))
        return f"{self.url}/{len(self.signed) - 1}/{quote(name)}?Signature=secret"

    def answer(self, method, path, headers, body):
        signed = self.signed[int(path.split("/")[1])]
        signed.uses += 1
        if signed.uses > self.lifetime or signed.only not in (None, headers.get("Range")):
            return 403, {}, b""
        return self.hub._file(method, *signed.file, headers.get("Range"))


class Hub(Server):
    def __init__(self):
        super().__init__()
        self.commits = {}  # repository -> commit -> files; the last commit is main
        self.gated = set()
        self.sent = {}  # path -> bytes served
        self.resolves = Counter()  # by path
        self.quota, self._window = None, (0, 0)  # resolves a second; and the second that is running, with its count
        self.rationed = 0
        self.store = Store(self)

    def __enter__(self):
        self.store.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.store.__exit__()
        super().__exit__()

    def commit(self, repository, files):
        sha = hashlib.sha1(repr((repository, sorted(files.items()))).encode()).hexdigest()
        self.commits.setdefault(repository, {})[sha] = files
        return sha

    def answer(self, method, path, headers, body):
        address = urlsplit(path)
        path, query = unquote(address.path), parse_qs(address.query)
        allowed = headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/repos/create":
            name = "{organization}/{name}".format(**json.loads(body))
            self.commits.setdefault(name, {"0" * 40: {}})
            return _json({"url": f"{self.url}/{name}"}) if allowed else _error(401, "Unauthorized")
        found = re.fullmatch(
            r"(?:/api/(?:datasets|models)|/datasets)?/([^/]+/[^/]+)(?:/([\w-]+)(?:/([^/]+)(?:/(.*))?)?)?", path
        )
        if not found or found[1] not in self.commits:
            return _error(404, "RepoNotFound")
        repository, verb, revision, inner = found.groups()
        commits = self.commits[repository]
        sha = list(commits)[-1] if revision in (None, "main") else revision
        if sha not in commits:
            return _error(404, "RevisionNotFound")
        if repository in self.gated and verb in ("resolve", "auth-check") and not allowed:
            return _error(401, "GatedRepo")
        files = commits[sha]
        if verb in (None, "revision", "auth-check"):
            siblings = [{"rfilename": name} for name in files]
            return _json(
                {"id": repository, "sha": sha, "gated": repository in self.gated and "auto", "siblings": siblings}
            )
        if verb == "tree":
            return self._tree(files, inner, query, address)
        if verb == "paths-info":
            asked = parse_qs(body.decode()).get("paths", [])
            return _json([entry for entry in self._entries(files) if entry["path"] in asked])
        if verb == "preupload":
            return _json(
                {
                    "files": [
                        {"path": one["path"], "uploadMode": "regular", "shouldIgnore": False}
                        for one in json.loads(body)["files"]
                    ]
                }
            )
        if verb == "commit":
            lines = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            sha = self.commit(repository, files | {line["path"]: base64.b64decode(line["content"]) for line in lines})
            return _json({"commitUrl": f"{self.url}/{repository}/commit/{sha}", "commitOid": sha})
        if inner in files and inner.endswith((".parquet", ".gz")):
            return self._redirect(files, inner, sha, headers.get("Range"))
        return self._file(method, files, inner, sha, headers.get("Range"))

    def _redirect(self, files, name, sha, wanted):
        second = int(time.monotonic())
        self._window = (second, self._window[1] + 1 if self._window[0] == second else 1)
        if self.quota and self._window[1] > self.quota:
            self.rationed += 1
            return 429, {"RateLimit": '"resolvers";r=0;t=1'}, b""
        self.resolves[name] += 1
        facts = {"X-Repo-Commit": sha, "X-Linked-Size": len(files[name]), "X-Linked-ETag": '"large"'}
        return 302, facts | {"Location": self.store.sign(files, name, sha, wanted)}, b""

    def _entries(self, files):
        folders = {name[:at] for name in files for at, character in enumerate(name) if character == "/"}
        listed = [{"type": "directory", "path": name, "oid": "0" * 40, "size": 0} for name in sorted(folders)]
        return listed + [
            {"type": "file", "path": name, "oid": "1" * 40, "size": len(data)} for name, data in sorted(files.items())
        ]

    def _tree(self, files, folder, query, address):
        prefix, deep = f"{folder}/" if folder else "", query.get("recursive", [""])[0].lower() in ("true", "1")
        entries = [
            one
            for one in self._entries(files)
            if one["path"].startswith(prefix) and (deep or "/" not in one["path"][len(prefix) :])
        ]
        if folder and not entries:
            return _error(404, "EntryNotFound")
        start = int(query.get("cursor", [0])[0])
        following = f'<{self.url}{address.path}?recursive={deep}&cursor={start + PAGE}>; rel="next"'
        return _json(entries[start : start + PAGE], **({"Link": following} if start + PAGE < len(entries) else {}))

    def _file(self, method, files, name, sha, wanted):
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha}, b""
        data, status = files[name], 200
        headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(data).hexdigest()}"', "Accept-Ranges": "bytes"}
        if wanted:
            start, last = re.fullmatch(r"bytes=(\d+)-(\d*)", wanted).groups()
            data, status = data[int(start) : int(last) + 1 if last else None], 206 if int(start) < len(data) else 416
        if method == "GET":
            self.sent[name] = self.sent.get(name, 0) + len(data)
        return status, headers, data
