"""Files of a Hugging Face dataset at one commit, read by range."""

import importlib
import math
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import urljoin, urlsplit

from shardmill.errors import ShardmillError, first_line
from shardmill.storage.base import Location
from shardmill.storage.retrying import Trouble, service

T = TypeVar("T")
NAME = "the Hub"
CONNECT_ATTEMPTS = 7
LONGEST_ASKED_WAIT = 330.0  # the Hub's rate limits reset every five minutes
READ_TIMEOUT = 60.0
EXPIRED = (400, 401, 403, 410)


def _http() -> Any:
    """The HTTP library behind huggingface_hub's session, which differs among its releases."""
    from huggingface_hub.utils import get_session

    return importlib.import_module(type(get_session()).__module__.partition(".")[0])


def _trouble(error: BaseException | None) -> Trouble | None:
    from huggingface_hub import constants

    http = _http()
    while error is not None and not constants.HF_HUB_OFFLINE:
        response = getattr(error, "response", None)
        if response is not None:
            if response.status_code not in (408, 429, 500, 502, 503, 504):
                return None
            limit = response.headers.get("RateLimit", "") if response.status_code == 429 else ""
            asked = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", "")) or re.search(r"t=(\d+)", limit)
            wait, is_throttling = min(float(asked[1]), LONGEST_ASKED_WAIT) if asked else 0, response.status_code == 429
            return Trouble(
                "its quota is used up" if is_throttling else f"status {response.status_code}", is_throttling, wait
            )
        if isinstance(error, http.ConnectError):
            return Trouble("no connection", attempts=math.inf if service(NAME).has_answered else CONNECT_ATTEMPTS)
        if isinstance(error, http.TransportError | ConnectionError):
            return Trouble("the connection broke")
        error = error.__cause__  # `datasets` wraps what went wrong
    return None


def ask_hub(what: str, action: Callable[[], T]) -> T:
    """Call the Hub about `what`, backing off when it is busy, and explain a refusal."""
    from huggingface_hub import constants, errors

    try:
        return service(NAME).request(action, _trouble)
    except errors.GatedRepoError as error:
        raise ShardmillError(
            f"{what} is gated. Accept its terms on its Hub page, then set HF_TOKEN to a token of that account."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ShardmillError(f"{what} has no such revision. Give a branch, a tag or a commit that exists.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ShardmillError(f"{what} is not on the Hub. Check the name; if it is private, set HF_TOKEN.") from error
    except (_http().HTTPError, errors.LocalEntryNotFoundError, ConnectionError) as error:
        if constants.HF_HUB_OFFLINE:
            raise ShardmillError(
                f"{what} is needed from the Hub, and HF_HUB_OFFLINE is set. Unset it, or give a path."
            ) from error
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error
        response = getattr(cause, "response", None)
        # A failed download quotes its signed address, which is a credential.
        reason = re.sub(r"\?\S*", "", first_line(cause)) if response is None else f"status {response.status_code}"
        raise ShardmillError(
            f"{what} could not be reached on the Hub: {reason}. Check the name, the network and HF_TOKEN, then run "
            "the command again."
        ) from error


_addresses: dict[str, str] = {}  # by a file's own address, where the Hub last sent us for it. Each is a credential
_resolving = [threading.Lock() for _ in range(64)]


def _restored(url: str, endpoint: str | None, address: str | None) -> "HubLocation":
    location = HubLocation(url, endpoint)
    if address:
        _addresses.setdefault(location._own_address, address)
    return location


@dataclass(frozen=True)
class HubLocation(Location):
    """`url` is hf://datasets/REPOSITORY@COMMIT/PATH. A commit never changes, so versions need no check.

    The Hub rations requests for a file, and answers each with a signed address that serves any range until it expires.
    So that address is kept, and travels with a task to its worker.
    """

    endpoint: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.url, self.endpoint, _addresses.get(self._own_address))

    @property
    def _own_address(self) -> str:
        from huggingface_hub import hf_hub_url

        repository, _, rest = self.url.removeprefix("hf://datasets/").partition("@")
        commit, _, path = rest.partition("/")
        return hf_hub_url(repository, path, repo_type="dataset", revision=commit, endpoint=self.endpoint)

    def _send(self, method: str, address: str, headers: dict[str, str]) -> Any:
        """The token goes to the Hub alone."""
        from huggingface_hub.utils import build_hf_headers, get_session

        is_hubs = urlsplit(address)[:2] == urlsplit(self._own_address)[:2]
        headers = (build_hf_headers() if is_hubs else {}) | headers | {"Accept-Encoding": "identity"}
        return get_session().request(
            method, address, headers=headers, follow_redirects=method == "GET", timeout=READ_TIMEOUT
        )

    def _address(self, refused: str | None = None) -> str:
        from huggingface_hub.utils import hf_raise_for_status

        own = self._own_address
        with _resolving[hash(own) % len(_resolving)]:
            if _addresses.get(own) in (None, refused):
                response = self._send("HEAD", own, {})  # with a range, the address would serve only that
                if not response.is_redirect:
                    hf_raise_for_status(response)
                _addresses[own] = urljoin(own, response.headers["Location"]) if response.is_redirect else own
            return _addresses[own]

    def read(self, start: int = 0, stop: int | None = None, version: str | None = None) -> bytes:
        from huggingface_hub.utils import hf_raise_for_status

        if stop is not None and stop <= start:
            return b""
        wanted = {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"}

        def request() -> bytes:
            response = self._send("GET", address := self._address(), wanted)
            if response.status_code in EXPIRED:
                response = self._send("GET", self._address(refused=address), wanted)
            if response.status_code == 416:
                return b""
            hf_raise_for_status(response)
            return response.content if response.status_code == 206 else response.content[start:stop]

        return ask_hub(self.url, request)
