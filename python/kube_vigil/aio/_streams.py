"""Watches, caches, waits and logs for asyncio."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, TypeVar

from .._errors import Error, call
from .._options import CacheOptions, Duration, LogOptions, WaitOptions, WatchOptions, milliseconds, to_json
from .._session import (
    BaseCache,
    BaseStream,
    GapListener,
    Monitored,
    Subject,
    is_closing,
    line_reader,
    open_session,
    open_wait,
)
from .._types import Event, LogLine, Object, event_of, objects_of
from ._waiting import AsyncBell, Starting, outcome_of

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_T = TypeVar("_T")


class Stream(BaseStream[_T]):
    """For `async for` and `async with`. A slow loop loses nothing, and dropping it closes it."""

    def _listen(self, bell: int) -> None:
        self._bell = AsyncBell(bell)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        try:
            while text := await self._bell.until(self._feed.take):
                if (item := self._read(text)) is not None:
                    return item
        except Error as error:
            if not is_closing(error):
                raise
        raise StopAsyncIteration

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


class Watch(Stream[Event], Monitored):
    """Per object, events come in order and none comes twice."""


class Cache(BaseCache):
    """Its reads never wait. They raise `StaleError` while the view is stale, or its age is unproven."""

    def events(self, *, with_old: bool = False) -> Stream[Event]:
        """Its objects as `ADDED`, then `SYNCED`, then the changes. A loop that falls behind has them merged."""
        feed = call(self._session.subscribe, self._store, with_old)
        return Stream(self._session, feed, event_of, feed.close)

    async def catch_up(self, timeout: Duration = 30) -> None:
        """Once it returns, the cache shows every write that any client committed before the call."""
        await outcome_of(call(self._store.catch_up, milliseconds("timeout", timeout)))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


def watch(kind: str, **options: Unpack[WatchOptions]) -> Watch:
    """See `kube_vigil.watch`."""
    session = open_session("watch", kind, options)
    return Watch(session, call(session.watch), event_of, session.close)


def cache(kind: str, **options: Unpack[CacheOptions]) -> Starting[Cache]:
    """See `kube_vigil.cache`."""

    async def start() -> Cache:
        session = open_session("cache", kind, options)
        try:
            return Cache(session, await outcome_of(call(session.cache)))
        except BaseException:
            session.close()
            raise

    return Starting(start())


async def wait_until(
    subject: Subject, condition: str | Collection[str], **options: Unpack[WaitOptions]
) -> list[Object]:
    """See `kube_vigil.wait_until`."""
    session = open_wait(subject, options)
    try:
        return objects_of(await outcome_of(call(session.wait, to_json(condition))))
    finally:
        session.close()


def logs(target: str, *, on_gap: GapListener | None = None, **options: Unpack[LogOptions]) -> Stream[LogLine]:
    """See `kube_vigil.logs`."""
    session = open_session("logs", target, options)
    return Stream(session, call(session.logs), line_reader(on_gap), session.close)
