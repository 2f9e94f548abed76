"""Waits for the extension module's thread in an event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar

from .. import _native
from .._bell import Bell
from .._errors import call

_T = TypeVar("_T")
_Manager = TypeVar("_Manager", bound=AbstractAsyncContextManager[Any])

# Parsing this many pods holds the loop for a few milliseconds.
_RESULTS_PER_TURN = 32


class AsyncBell:
    def __init__(self, number: int) -> None:
        self._bell = Bell(number)
        # A loop tells only one reader of a socket.
        self._reading = asyncio.Lock()
        self._in_a_row = 0

    async def until(self, take: Callable[[], _T | None]) -> _T:
        """The first result of `take` that is not None. Nothing is awaited once that has been taken."""
        async with self._reading:
            await self._give_way()
            while (result := call(take)) is None:
                await asyncio.get_running_loop().sock_recv(self._bell.socket, 4096)
            return result

    async def until_or_none(self, take: Callable[[], _T | None], timeout: float) -> _T | None:
        """The same, or None after a wait that has brought nothing."""
        await self._give_way()
        if (result := call(take)) is not None:
            return result
        # `wait_for` can swallow a cancellation before Python 3.12.
        ringing = asyncio.ensure_future(asyncio.get_running_loop().sock_recv(self._bell.socket, 4096))
        try:
            await asyncio.wait([ringing], timeout=timeout)
        finally:
            if ringing.cancel():
                await asyncio.wait([ringing])
        return call(take)

    async def _give_way(self) -> None:
        self._in_a_row += 1
        if self._in_a_row % _RESULTS_PER_TURN == 0:
            await asyncio.sleep(0)


async def outcome_of(task: "_native.Task[_T]") -> _T:
    return await AsyncBell(call(task.bell)).until(task.take)


class Starting(Coroutine[Any, Any, _Manager], Generic[_Manager]):
    """Await it, or give it to `async with`, which also closes what it has started."""

    def __init__(self, start: Coroutine[Any, Any, _Manager]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, _Manager]:
        return self._start.__await__()

    def send(self, value: object) -> object:
        return self._start.send(value)

    def throw(self, *exception: Any) -> object:
        return self._start.throw(*exception)

    def close(self) -> None:
        self._start.close()

    async def __aenter__(self) -> _Manager:
        self._started = await self._start
        return self._started

    def __aexit__(
        self, kind: type[BaseException] | None, exception: BaseException | None, traceback: TracebackType | None
    ) -> Awaitable[bool | None]:
        return self._started.__aexit__(kind, exception, traceback)
