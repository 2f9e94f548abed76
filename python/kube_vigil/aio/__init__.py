"""The same as `kube_vigil`, for asyncio. Cancelling a task that waits for an event loses none."""

from ._handle import Handling, handle
from ._streams import Cache, Stream, Watch, cache, logs, wait_until, watch

__all__ = ["Cache", "Handling", "Stream", "Watch", "cache", "handle", "logs", "wait_until", "watch"]
