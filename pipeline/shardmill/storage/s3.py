"""Objects on S3 and on services that speak its protocol. boto3 is imported on first use."""

import functools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from shardmill.errors import Interruption, ShardmillError, first_line
from shardmill.storage.base import Access, Entry, Location, MissingFile, Sink
from shardmill.storage.retrying import Service, Trouble, service

PART_BYTES = 16 << 20  # all parts but the last are equal, as R2 demands; 10,000 of them hold 167 GB
PARTS_IN_FLIGHT = 3
DELETED_AT_ONCE, MOST_COPIED_BYTES = 1000, 5 * 10**9  # the protocol's limits
CONNECT_ATTEMPTS = 7  # about six seconds: an endpoint that never answered is likelier mistyped than restarting
CREDENTIAL_ATTEMPTS = 5  # botocore asks a node's metadata service once, for a second
PASSING_CODES = {"RequestTimeout", "IncompleteBody", "ConditionalRequestConflict"}
THROTTLING_CODES = ("SlowDown", "Throttl", "RequestLimitExceeded", "TooManyRequests")
EXPIRED_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidTokenId"}

_creating = threading.Lock()


class Conflict(ShardmillError):
    """A conditional request found the object in another state."""


class Unsupported(ShardmillError):
    """The service lacks a part of the protocol."""


@functools.lru_cache(maxsize=16)
def _new_client(access: Access, _process: int, _environment: tuple[tuple[str, str], ...]) -> Any:
    import boto3
    from botocore import UNSIGNED
    from botocore.config import Config

    config = Config(
        retries={"total_max_attempts": 1},  # `Service` does it, and also covers a body that breaks off
        max_pool_connections=64,
        connect_timeout=10,
        read_timeout=30,
        request_checksum_calculation="when_required",
        response_checksum_validation="when_required",
        signature_version=UNSIGNED if access.anonymous else None,
    )
    return boto3.Session(profile_name=access.profile).client("s3", endpoint_url=access.endpoint_url, config=config)


def _client(access: Access) -> Any:
    with _creating:
        settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
        return _new_client(access, os.getpid(), settings)


def has_credentials() -> bool:
    """Whether boto3 finds any on this machine."""
    import boto3
    from botocore.exceptions import BotoCoreError

    try:
        return boto3.Session().get_credentials() is not None
    except BotoCoreError:
        return False


def _status(error: Exception) -> tuple[int, str]:
    response = getattr(error, "response", None) or {}
    return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), response.get("Error", {}).get("Code", "")


def _credential_errors() -> tuple[type[Exception], ...]:
    from botocore import exceptions

    return exceptions.NoCredentialsError, exceptions.CredentialRetrievalError, exceptions.MetadataRetrievalError


def _has_expired(error: Exception) -> bool:
    from botocore import exceptions

    is_stale = isinstance(error, RuntimeError) and "expired" in str(error)  # botocore's word after a vain refresh
    is_logged_out = isinstance(error, exceptions.TokenRetrievalError | exceptions.UnauthorizedSSOTokenError)
    return is_stale or is_logged_out or _status(error)[1] in EXPIRED_CODES


def _trouble(error: Exception, has_answered: bool) -> Trouble | None:
    import urllib3
    from botocore import exceptions

    status, code = _status(error)
    if isinstance(error, _credential_errors()) or _has_expired(error):
        _new_client.cache_clear()  # a new one fetches credentials again
        attempts = 2 if _has_expired(error) else math.inf if has_answered else CREDENTIAL_ATTEMPTS
        return Trouble("no credentials could be fetched", attempts=attempts)
    if isinstance(error, exceptions.ConnectionError):
        return Trouble("no connection", attempts=math.inf if has_answered else CONNECT_ATTEMPTS)
    if isinstance(error, exceptions.HTTPClientError | exceptions.IncompleteReadError | urllib3.exceptions.HTTPError):
        return Trouble("the connection broke, or gave no answer")
    if status == 429 or code.startswith(THROTTLING_CODES):
        return Trouble("it asks for fewer requests", is_throttling=True)
    return Trouble(f"status {status} {code}") if status in (408, 500, 502, 503, 504) or code in PASSING_CODES else None


@dataclass(frozen=True)
class S3Location(Location):
    access: Access = field(default_factory=Access)

    @property
    def bucket(self) -> str:
        return self.url.removeprefix("s3://").partition("/")[0]

    @property
    def key(self) -> str:
        return self.url.removeprefix("s3://").partition("/")[2]

    @property
    def _prefix(self) -> str:
        return self.key and self.key + "/"

    @property
    def _service(self) -> Service:
        endpoint = self.access.endpoint_url or os.environ.get("AWS_ENDPOINT_URL", "")
        return service(f"s3://{self.bucket}" + (f" at {endpoint.rpartition('@')[2]}" if endpoint else ""))

    def call(self, method: str, **arguments: Any) -> dict[str, Any]:
        """One request to this bucket, with its body read, retried, and any failure explained."""
        import urllib3
        from botocore import exceptions

        arguments |= {"RequestPayer": "requester"} if self.access.requester_pays else {}

        def request() -> dict[str, Any]:
            response: dict[str, Any] = getattr(_client(self.access), method)(Bucket=self.bucket, **arguments)
            if "Body" in response:
                response["Body"] = response["Body"].read()
            return response

        failures = (exceptions.BotoCoreError, exceptions.ClientError, urllib3.exceptions.HTTPError, ValueError)
        try:
            return self._service.request(request, lambda error: _trouble(error, self._service.has_answered))
        except (*_credential_errors(), exceptions.PartialCredentialsError) as error:
            raise ShardmillError(
                f"No S3 credentials were found for {self}. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or "
                "`storage.profile`; for a public bucket set `storage.anonymous: true`."
            ) from error
        except (*failures, RuntimeError) as error:
            if method == "head_object" and _status(error)[0] in (400, 403):  # that answer has no room for a reason
                self.call("get_object", Key=self.key, Range="bytes=0-0")
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> ShardmillError:
        status, code = _status(error)
        if _has_expired(error):
            return Interruption(
                f"The S3 credentials for {self} have expired. Renew them and run the same command again; finished work "
                "is kept. A profile or a node's role renews itself."
            )
        if code == "NoSuchBucket":
            return Interruption(f"The bucket of {self} does not exist. Create it, or check its name and endpoint.")
        if status == 404:
            return MissingFile(f"{self} does not exist. Check the path.")
        if status == 412:
            return Conflict(f"{self} was changed by another program. Run the same command again.")
        if status in (401, 403):  # the server's own words can quote the access key, so only its code is shown
            return Interruption(
                f"S3 denied access to {self} ({code}). Check the credentials and their rights. If the bucket's reader "
                "pays, set `storage.requester_pays: true`."
            )
        if status == 501:
            return Unsupported(f"The service of {self} cannot do what was asked ({code}). Use another.")
        if status == 507:
            return Interruption(f"The storage is full: cannot write {self}. Free some space and run the job again.")
        return Interruption(
            f"S3 failed on {self}: {f'{status} {code}' if status else first_line(error)}. "
            "Check `storage` and AWS_ENDPOINT_URL, then run the same command again; finished work is kept."
        )

    def stat(self) -> Entry | None:
        if not self.key:
            return None
        try:
            head = self.call("head_object", Key=self.key)
        except MissingFile:
            return None
        return Entry(self, head["ContentLength"], head["ETag"].strip('"'))

    def read(self, start: int = 0, stop: int | None = None, version: str | None = None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        arguments = {} if version is None else {"IfMatch": f'"{version}"'}
        if start or stop is not None:
            arguments["Range"] = f"bytes={start}-{'' if stop is None else stop - 1}"
        try:
            answer = self.call("get_object", Key=self.key, **arguments)
        except Conflict:
            raise self.changed() from None
        except ShardmillError as error:
            if isinstance(error.__cause__, Exception) and _status(error.__cause__)[0] == 416:
                return b""  # the range starts past the end
            raise
        if "ContentRange" not in answer and (start or len(answer["Body"]) > (stop or math.inf)):
            raise ShardmillError(
                f"The service of {self} ignores requests for a range of bytes, which shardmill reads by. Check "
                "`storage` and any proxy before it, or copy the files to a disk."
            )
        return answer["Body"]

    def walk(self, depth: int | None = None) -> Iterator[Entry]:
        arguments = {"Prefix": self._prefix} | ({"Delimiter": "/"} if depth == 1 else {})
        while True:
            page = self.call("list_objects_v2", **arguments)
            for item in page.get("Contents", []):
                key = item["Key"]
                if not key.endswith("/") and (depth is None or key[len(self._prefix) :].count("/") < depth):
                    yield Entry(replace(self, url=f"s3://{self.bucket}/{key}"), item["Size"], item["ETag"].strip('"'))
            if not page.get("IsTruncated"):
                return
            arguments["ContinuationToken"] = page["NextContinuationToken"]

    @contextmanager
    def create(self, durable: bool = False, uncached: bool = False) -> Iterator[Sink]:
        upload = _Upload(self)
        try:
            yield upload
            upload.finish()
        except BaseException:
            upload.abort()
            raise

    def delete(self) -> None:
        with suppress(MissingFile):
            self.call("delete_object", Key=self.key)

    @classmethod
    def delete_many(cls, files: Sequence[Self]) -> None:
        def delete(some: Sequence[Self]) -> None:
            with suppress(ShardmillError):  # some services lack this request, or its checksum
                objects = [{"Key": file.key} for file in some]
                if not some[0].call("delete_objects", Delete={"Objects": objects, "Quiet": True}).get("Errors"):
                    return
            with ThreadPoolExecutor(16) as singly:
                list(singly.map(cls.delete, some))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(delete, (files[at : at + DELETED_AT_ONCE] for at in range(0, len(files), DELETED_AT_ONCE))))

    def move(self, target: Self) -> None:
        if (entry := self.stat()) is None and target.stat():  # a task can run twice
            return
        if entry and entry.size > MOST_COPIED_BYTES:
            with target.create() as sink:
                for start in range(0, entry.size, PART_BYTES):
                    sink.write(self.read(start, start + PART_BYTES))
        else:
            self.call("copy_object", Key=target.key, CopySource={"Bucket": self.bucket, "Key": self.key})
        self.delete()

    def tidy(self, ours: Callable[[str], bool]) -> None:
        with suppress(ShardmillError):  # listing uploads is a right of its own, and a job can do without it
            for upload in self._unfinished_uploads():
                folder, _, name = upload["Key"].rpartition("/")
                if folder == self.key and ours(name):
                    self.call("abort_multipart_upload", Key=upload["Key"], UploadId=upload["UploadId"])

    def _unfinished_uploads(self) -> Iterator[dict[str, Any]]:
        """Those of the whole bucket, since MinIO takes no prefix here."""
        markers: dict[str, str] = {}
        while True:
            page = self.call("list_multipart_uploads", **markers)
            yield from page.get("Uploads", [])
            if not page.get("IsTruncated"):
                return
            markers = {"KeyMarker": page["NextKeyMarker"], "UploadIdMarker": page["NextUploadIdMarker"]}


class _Upload:
    """Sends parts in the background while the caller makes more. A small file goes in one request."""

    def __init__(self, location: S3Location) -> None:
        self.location = location
        self.held = bytearray()
        self.names: dict[str, str] = {}
        self.sending: deque[Future[dict[str, Any]]] = deque()
        self.tags: list[str] = []
        self.threads = ThreadPoolExecutor(PARTS_IN_FLIGHT)

    def write(self, data: Any) -> None:
        view = memoryview(data).cast("B")
        while len(view):
            if len(self.held) == PART_BYTES:
                self._send()
            room = PART_BYTES - len(self.held)
            self.held += view[:room]
            view = view[room:]

    def _send(self) -> None:
        if not self.names:
            key = self.location.key
            self.names = {"Key": key, "UploadId": self.location.call("create_multipart_upload", Key=key)["UploadId"]}
        if len(self.sending) == PARTS_IN_FLIGHT:
            self.tags.append(self.sending.popleft().result()["ETag"])
        number = len(self.tags) + len(self.sending) + 1
        self.sending.append(
            self.threads.submit(self.location.call, "upload_part", **self.names, PartNumber=number, Body=self.held)
        )
        self.held = bytearray()

    def finish(self) -> None:
        if not self.names:
            self.location.call("put_object", Key=self.location.key, Body=self.held)
            return
        size = (len(self.tags) + len(self.sending)) * PART_BYTES + len(self.held)
        self._send()
        self.tags += [sent.result()["ETag"] for sent in self.sending]
        self.threads.shutdown()
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(self.tags, 1)]
        try:
            self.location.call("complete_multipart_upload", **self.names, MultipartUpload={"Parts": parts})
        except MissingFile:  # a retry finds no upload if the first attempt worked and only its answer was lost
            if (entry := self.location.stat()) is None or entry.size != size:
                raise

    def abort(self) -> None:
        self.threads.shutdown(cancel_futures=True)
        if self.names:
            with suppress(ShardmillError):
                self.location.call("abort_multipart_upload", **self.names)
