"""A handler whose calls run as tasks."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING

from .. import _native
from .._errors import call, invalid
from .._handle import BaseHandling, Call, check_handler
from .._log import logger
from .._options import HandleOptions
from .._session import open_session
from ._waiting import AsyncBell, Starting

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Handler = Callable[[Call], Awaitable[object]]


class Handling(BaseHandling):
    """A handler at work. A call that should stop, as at the end of this replica's term, is cancelled."""

    def __init__(self, session: _native.Session, feed: _native.Feed, bell: AsyncBell, handler: Handler) -> None:
        super().__init__(session, feed)
        self._handler = handler
        self._running: dict[int, tuple[Call, asyncio.Task[None]]] = {}
        self._dispatching = asyncio.create_task(self._dispatch(bell))

    async def wait(self) -> None:
        """Waits until it has ended, and raises the error that ended it."""
        await asyncio.wait([self._dispatching])
        self._dispatching.result()

    async def close(self) -> None:
        """See `kube_vigil.Handling.close`. Cancelling this cancels the running calls."""
        self.stop()
        tasks = [task for _, task in self._running.values()]
        if asyncio.current_task() in tasks:
            return
        try:
            # The handler does not wait for the calls of a term that has ended.
            await asyncio.wait([self._dispatching, *tasks])
        except asyncio.CancelledError:
            self._session.close()
            raise
        self._dispatching.result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, exception_type: object, *rest: object) -> None:
        if exception_type in (asyncio.CancelledError, KeyboardInterrupt):
            self.stop()
            for number in self._running:
                self._cancel(number)
        try:
            await self.close()
        except Exception as error:
            # It must not take the place of a cancellation, or of the block's own exception.
            if exception_type is None:
                raise
            logger.warning("%s", error)

    async def _dispatch(self, bell: AsyncBell) -> None:
        try:
            while text := await bell.until(self._feed.take):
                self._take(text)
        finally:
            self._session.close()
            for number in self._running:
                self._cancel(number)

    def _start(self, number: int, change: Call, description: str) -> None:
        task = asyncio.create_task(self._make(change))
        self._running[number] = change, task
        task.add_done_callback(partial(self._settle, number, description))

    def _cancel(self, number: int) -> None:
        if running := self._running.get(number):
            running[0].cancelled.set()
            running[1].cancel()

    async def _make(self, change: Call) -> None:
        result = self._handler(change)
        if not inspect.isawaitable(result):
            raise invalid("the handler gave nothing to await; a plain function needs kube_vigil.handle")
        await result

    def _settle(self, number: int, description: str, task: asyncio.Task[None]) -> None:
        change, _ = self._running.pop(number)
        failure = None
        # A call that returns after it was cancelled may have left its work undone.
        if task.cancelled() or change.cancelled.is_set():
            failure = "the call was cancelled"
        if not task.cancelled() and (error := task.exception()):
            failure = "the handler raised"
            logger.error("the handler raised at %s, and will be called again", description, exc_info=error)
        call(self._feed.settle, number, failure)


def handle(kind: str, handler: Handler, **options: Unpack[HandleOptions]) -> Starting[Handling]:
    """Like `kube_vigil.handle`, for a coroutine function."""
    check_handler(handler)

    async def start() -> Handling:
        session = open_session("handle", kind, options)
        try:
            feed = call(session.handle)
            bell = AsyncBell(call(feed.bell))
            await bell.until(feed.has_started)
            return Handling(session, feed, bell, handler)
        except BaseException:
            session.close()
            raise

    return Starting(start())
