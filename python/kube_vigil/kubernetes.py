"""In place of `kubernetes.watch`.

The original's own loop reads our answer as if it came from the server, so the events, the models and
the lines are those of the version that is installed.
"""

import functools
import inspect
import time
from collections.abc import Callable, Iterator
from typing import Any

from kubernetes import client, dynamic, watch
from urllib3 import HTTPResponse
from urllib3.exceptions import ProtocolError, ReadTimeoutError

from ._answer import FIRST_LOOKS, LATER_LOOKS, PATIENCE, UNHEARD, Answer, BaseWatch, is_refusal, read_limit, reason_of
from ._bell import Bell
from ._errors import ConfigError, Error, InvalidInputError, call
from ._log import logger
from ._request import Heard, Request, hook, listening
from ._session import is_closing

__all__ = ["DynamicClient", "Watch"]

hook(client.ApiClient)


class Watch(BaseWatch, watch.Watch):  # type: ignore[misc]
    """Once its stream stands, a fault neither ends it nor hangs it, and no deletion is lost."""

    def stream(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
        @functools.wraps(func)
        def ask(*args: Any, **kwargs: Any) -> object:
            return self._open(functools.partial(func, *args, **kwargs))

        events: Iterator[Any] = super().stream(ask, *args, **kwargs)
        return events

    def _open(self, ask: "functools.partial[Any]") -> object:
        request = _hear(ask)
        # A function that asks no server, such as a test's mock, has given the answer itself.
        if not isinstance(request, Request):
            if isinstance(request, HTTPResponse):
                logger.warning(UNHEARD)
            return request
        pool = request.client.rest_client.pool_manager
        proxy = request.client.configuration.proxy if pool.proxy or hasattr(pool, "proxy_url") else None
        try:
            answer = self._answer = Answer(request, proxy, False, self._limits)
            if self._stop:
                answer.session.close()
            response = _Response(answer, ask)
            refusal = response.stand()
        except Error as error:
            refusal = _refusal(ask) if is_refusal(error) else None
            if refusal is None and isinstance(error, InvalidInputError | ConfigError):
                raise
            if refusal is None:
                raise _as_the_original(error) from error
        return response if refusal is None else refusal


class DynamicClient(dynamic.DynamicClient):  # type: ignore[misc]
    """Its `watch` uses our `Watch`, unless it is given another."""

    def watch(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        original = super().watch
        arguments = inspect.signature(original).bind(*args, **kwargs).arguments
        events: Iterator[Any] = original(**{**arguments, "watcher": arguments.get("watcher") or Watch()})
        return events


class _Response:
    """As much of urllib3's response as the original's loop uses."""

    status = 200

    def __init__(self, answer: Answer, ask: "functools.partial[Any]") -> None:
        self._answer = answer
        self._ask = ask
        self._bell = Bell(call(answer.feed.bell))
        self._first = ""
        limit = ask.keywords.get("_request_timeout")
        self._longest_silence = (limit if isinstance(limit, int | float) else read_limit(limit)) or None

    def stand(self) -> object:
        """Waits until the request has worked. After a fault, it gives the original's own refusal, if there is one."""
        since, has_asked = time.monotonic(), False
        try:
            while (first := self._take(since, FIRST_LOOKS)) is None:
                if not has_asked and self._answer.has_failed_to_start():
                    has_asked = True
                    if (refusal := _refusal(self._ask)) is not None:
                        self.close()
                        return refusal
        except BaseException:
            self.close()
            raise
        self._first = first or ""
        return None

    def stream(self, **_: object) -> Iterator[bytes]:
        text: str | bool | None = self._first
        try:
            while text is not False:
                if isinstance(text, str):
                    yield text.encode()
                    since = time.monotonic()
                text = self._take(since, LATER_LOOKS)
        except Error as error:
            raise _as_the_original(error) from error

    def close(self) -> None:
        self._answer.session.close()

    def release_conn(self) -> None:
        pass

    def _take(self, silent_since: float, timeout: float) -> Any:
        if self._answer.is_due_for_renewal():
            self._renew()
        left = timeout if self._longest_silence is None else silent_since + self._longest_silence - time.monotonic()
        try:
            text = self._bell.until(self._answer.feed.take, min(left, timeout))
        except Error as error:
            if is_closing(error):
                return False
            raise
        if text is None and left <= 0:
            raise ReadTimeoutError(None, None, "Read timed out.")
        return text

    def _renew(self) -> None:
        try:
            if isinstance(request := _hear(self._ask), Request):
                self._answer.renew(request)
        except Exception as error:
            logger.warning("the watch keeps its old credentials, since the client gave no new ones: %s", error)


def _hear(ask: Callable[[], object]) -> object:
    try:
        with listening():
            return ask()
    except Heard as heard:
        return heard.request


def _refusal(ask: "functools.partial[Any]") -> object:
    """Lets the original ask, so that the program gets the very exception that it is used to."""
    response = ask(_request_timeout=ask.keywords.get("_request_timeout") or PATIENCE)
    if not 200 <= response.status <= 299:
        return response
    response.close()
    return None


def _as_the_original(error: Error) -> Exception:
    if error.status is None:
        lost: Exception = ProtocolError(str(error))
        return lost
    exception: Exception = client.ApiException(status=error.status, reason=reason_of(error))
    return exception
