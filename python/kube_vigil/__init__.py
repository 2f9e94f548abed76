"""A Kubernetes watch that is either current or says that it is not.

`kube_vigil.aio` has the same for asyncio. `kube_vigil.kubernetes` and `kube_vigil.kubernetes_asyncio`
have a `Watch` that stands in for the one of those packages.
"""

from ._blocking import Cache, Stream, Watch, cache, logs, wait_until, watch
from ._errors import (
    ApiError,
    ClosedError,
    ConfigError,
    Error,
    GapError,
    InvalidInputError,
    NetworkError,
    StaleError,
    TimedOutError,
    WaitFailedError,
)
from ._handle import Call, Handling, handle
from ._session import Reader
from ._types import Event, Health, LogLine, Object

__all__ = [
    "ApiError",
    "Cache",
    "Call",
    "ClosedError",
    "ConfigError",
    "Error",
    "Event",
    "GapError",
    "Handling",
    "Health",
    "InvalidInputError",
    "LogLine",
    "NetworkError",
    "Object",
    "Reader",
    "StaleError",
    "Stream",
    "TimedOutError",
    "WaitFailedError",
    "Watch",
    "cache",
    "handle",
    "logs",
    "wait_until",
    "watch",
]
