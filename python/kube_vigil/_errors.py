"""The exceptions, and how the extension module's failures become them."""

import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from . import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Error(Exception):
    """The base of all our exceptions."""

    kind: str = ""
    """The finer class, as Rust's `ErrorKind` names it, such as `Certificate`."""
    status: int | None = None
    """The HTTP status, if the server refused."""


class InvalidInputError(Error, ValueError):
    """The call cannot work as it is written."""


class ConfigError(Error):
    """The kubeconfig, the credentials or a certificate will not do."""


class NetworkError(Error, ConnectionError):
    """The server could not be reached."""


class TimedOutError(Error, TimeoutError):
    """A deadline has passed. The message says what was still unmet."""


class ApiError(Error):
    """The server refused, lacks the kind, or no longer has the version."""


class StaleError(Error):
    """The view is older than its limit, or nothing proves its age."""


class ClosedError(Error):
    """It was closed, or belongs to the process that this one was forked from."""


class WaitFailedError(Error):
    """An object has failed, or is stuck."""

    objects: list[dict[str, Any]]
    """How the objects stood: up to a hundred, with the one to blame first."""


class GapError(Error):
    """Lines of a log or events of a handler may be missing."""


_CLASSES: dict[str, type[Error]] = {
    "InvalidInput": InvalidInputError,
    **dict.fromkeys(["Config", "Credentials", "Certificate"], ConfigError),
    "Network": NetworkError,
    "Timeout": TimedOutError,
    **dict.fromkeys(["Api", "UnknownKind", "VersionExpired"], ApiError),
    **dict.fromkeys(["Stale", "GaveUp"], StaleError),
    **dict.fromkeys(["Closed", "Aborted"], ClosedError),
    "WaitFailed": WaitFailedError,
    **dict.fromkeys(["LogGap", "HistoryLost", "Unfinished"], GapError),
}
_STATUSES = {"UnknownKind": 404, "VersionExpired": 410}


def error_of(details: dict[str, Any]) -> Error:
    kind = details["kind"]
    error = _CLASSES.get(kind, Error)(details["message"])
    error.kind = kind
    error.status = _STATUSES.get(kind) or (details.get("status") or {}).get("code")
    if isinstance(error, WaitFailedError):
        error.objects = details.get("objects", [])
    return error


def invalid(message: str) -> Error:
    return error_of({"kind": "InvalidInput", "message": message})


def call(native: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls the extension module, which runs no Python code, not even to make an exception."""
    try:
        return native(*args, **kwargs)
    except _native.Failure as failure:
        details = json.loads(failure.args[0])
    raise error_of(details)
