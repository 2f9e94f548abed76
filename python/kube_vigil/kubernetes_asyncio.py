"""In place of `kubernetes_asyncio.watch`.

The original's own loop reads our answer as if it came from the server, so the events, the models and
the lines are those of the version that is installed.
"""

import asyncio
import collections
import functools
import io
import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
from kubernetes_asyncio import client, watch

from ._answer import FIRST_LOOKS, LATER_LOOKS, PATIENCE, UNHEARD, Answer, BaseWatch, is_refusal, read_limit, reason_of
from ._errors import ConfigError, Error, InvalidInputError, call
from ._log import logger
from ._request import Heard, Request, hook, listening
from ._session import is_closing
from .aio._waiting import AsyncBell

__all__ = ["Watch"]

hook(client.ApiClient)


class Watch(BaseWatch, watch.Watch):  # type: ignore[misc]
    """Once its stream stands, a fault neither ends it nor hangs it, and no deletion is lost."""

    resp: Any

    def stream(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> "Watch":
        @functools.wraps(func)
        async def ask(*args: Any, **kwargs: Any) -> object:
            return await self._open(functools.partial(func, *args, **kwargs))

        # The original would go on with the last stream's answer and version.
        if self.resp is not None:
            self.resp.close()
        self.resp, self.resource_version = None, None
        super().stream(ask, *args, **kwargs)
        return self

    async def _open(self, ask: "functools.partial[Any]") -> object:
        request = await _hear(ask)
        # A function that asks no server, such as a test's mock, has given the answer itself.
        if not isinstance(request, Request):
            if isinstance(request, aiohttp.ClientResponse):
                logger.warning(UNHEARD)
            return request
        rest = request.client.rest_client
        try:
            answer = self._answer = Answer(request, rest.proxy, rest.pool_manager.trust_env, self._limits)
            if self._stop:
                answer.session.close()
            response = _Response(answer, ask)
            refusal = await response.stand()
        except Error as error:
            refusal = await _refusal(ask) if is_refusal(error) else None
            if refusal is None and isinstance(error, InvalidInputError | ConfigError):
                raise
            if refusal is None:
                raise _as_the_original(error) from error
        return response if refusal is None else refusal


class _Response:
    """As much of aiohttp's response as the original's loop uses."""

    def __init__(self, answer: Answer, ask: "functools.partial[Any]") -> None:
        self._answer = answer
        self._ask = ask
        self._bell = AsyncBell(call(answer.feed.bell))
        self._lines: collections.deque[bytes] = collections.deque()
        self._unfinished = b""
        self._has_ended = self._is_released = False
        # Without timeout_seconds the original reconnects at this limit, which we have no need to.
        limit = ask.keywords.get("_request_timeout") if "timeout_seconds" in ask.keywords else None
        total = limit if isinstance(limit, int | float) else getattr(limit, "total", None)
        self._deadline = time.monotonic() + (total or math.inf)
        self._longest_silence = read_limit(limit) or getattr(limit, "sock_read", None) or math.inf

    @property
    def content(self) -> "_Response":
        return self

    async def stand(self) -> object:
        """Waits until the request has worked. After a fault, it gives the original's own refusal, if there is one."""
        has_asked = False
        try:
            while not await self._read(FIRST_LOOKS):
                if not has_asked and self._answer.has_failed_to_start():
                    has_asked = True
                    if (refusal := await _refusal(self._ask)) is not None:
                        self.close()
                        return refusal
        except BaseException:
            self.close()
            raise
        return None

    async def readline(self) -> bytes:
        silent_until = time.monotonic() + self._longest_silence
        try:
            while not self._lines and not self._has_ended:
                if (left := silent_until - time.monotonic()) <= 0:
                    raise aiohttp.ServerTimeoutError("Timeout on reading data from socket")
                await self._read(min(left, LATER_LOOKS))
        except Error as error:
            raise _as_the_original(error) from error
        if self._is_released:
            raise aiohttp.ClientConnectionError("Connection closed")
        return self._lines.popleft() if self._lines else b""

    def close(self) -> None:
        self._answer.session.close()

    def release(self) -> None:
        self._is_released = True
        self.close()

    async def _read(self, timeout: float) -> bool:
        """Tells whether anything came."""
        if self._answer.is_due_for_renewal():
            await self._renew()
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise asyncio.TimeoutError
        try:
            text = await self._bell.until_or_none(self._answer.feed.take, min(left, timeout))
        except Error as error:
            if not is_closing(error):
                raise
            text = False
        if text is False:
            self._has_ended = True
            self._lines.append(self._unfinished)
        elif text:
            self._lines.extend(io.BytesIO(self._unfinished + text.encode()))
            self._unfinished = b"" if text.endswith("\n") else self._lines.pop()
        return text is not None

    async def _renew(self) -> None:
        try:
            if isinstance(request := await _hear(self._ask), Request):
                self._answer.renew(request)
        except Exception as error:
            logger.warning("the watch keeps its old credentials, since the client gave no new ones: %s", error)


async def _hear(ask: Callable[[], Awaitable[object]]) -> object:
    try:
        with listening():
            return await ask()
    except Heard as heard:
        return heard.request


async def _refusal(ask: "functools.partial[Any]") -> object:
    """Lets the original ask, so that the program gets the very exception that it is used to."""
    response = await ask(_request_timeout=ask.keywords.get("_request_timeout") or PATIENCE)
    if not 200 <= response.status <= 299:
        return response
    response.close()
    return None


def _as_the_original(error: Error) -> Exception:
    if error.status is None:
        lost: Exception = aiohttp.ClientConnectionError(str(error))
        return lost
    exception: Exception = client.ApiException(status=error.status, reason=reason_of(error))
    return exception
