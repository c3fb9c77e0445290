"""Files on local disk, on S3 and on the Hub, behind one interface."""

import os
from collections.abc import Iterable
from urllib.parse import unquote, urlsplit

from shardmill.errors import ShardmillError
from shardmill.storage.base import Access, Entry, Location
from shardmill.storage.local import LocalLocation
from shardmill.storage.s3 import S3Location

__all__ = ["Access", "Entry", "Location", "delete_all", "locate"]


def locate(path: str | os.PathLike[str], access: Access | None = None) -> Location:
    """The place that a user's path names. A relative path starts from the working directory."""
    text = os.fspath(path)
    scheme, separator, rest = text.partition("://")
    if not separator:
        return LocalLocation(os.path.abspath(os.path.expanduser(text)))
    if scheme.lower() == "file":
        return LocalLocation(os.path.abspath(unquote(urlsplit(text).path)))
    if scheme.lower() not in ("s3", "s3a"):
        raise ShardmillError(
            f"{scheme}:// paths are not supported. Give a local path or s3://; for a Hub dataset use `hub`."
        )
    if "@" in rest.partition("/")[0]:
        raise ShardmillError("An s3:// path cannot hold credentials. Use AWS_ACCESS_KEY_ID or `storage.profile`.")
    return S3Location("s3://" + rest.rstrip("/"), access or Access())


def delete_all(files: Iterable[Location]) -> None:
    """They are in one storage."""
    if listed := list(files):
        listed[0].delete_many(listed)
