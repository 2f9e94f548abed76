"""Watches, caches, waits and logs for threads and greenlets."""

from __future__ import annotations

import threading
from collections.abc import Collection
from itertools import islice
from typing import TYPE_CHECKING, Literal, TypeVar

from ._bell import Bell, outcome_of
from ._errors import Error, call
from ._options import CacheOptions, Duration, LogOptions, WaitOptions, WatchOptions, milliseconds, to_json
from ._session import (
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
from ._types import Event, LogLine, Object, event_of, objects_of

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_T = TypeVar("_T")


class Stream(BaseStream[_T]):
    """An iterator and a context manager. A slow loop loses nothing, and dropping it closes it."""

    def _listen(self, bell: int) -> None:
        self._bell = Bell(bell)
        # Only one of several threads would hear the bell.
        self._reading = threading.RLock()
        # What the feed has given and the program has yet to get. False is the end.
        self._unread: list[str | Literal[False] | None] = []

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _T:
        text = None
        try:
            # This raises in a forked child, where the lock may never be released.
            call(self._feed.has_started)
            with self._reading:
                while first := self._bell.until(self._peek):
                    # A signal handler can run after any call, so `pop` would lose the text.
                    text = first
                    del self._unread[0]
                    if (item := self._read(text)) is not None:
                        return item
                    text = None
        except Error as error:
            if not is_closing(error):
                raise
        except RecursionError:
            # The object nests too deeply for Python, and would block all after it.
            raise
        except BaseException:
            # As after Ctrl-C, the program has not had it.
            if text:
                self._unread.insert(0, text)
            raise
        raise StopIteration

    def _peek(self) -> str | Literal[False] | None:
        if not self._unread:
            # One native call takes the text and keeps it, so no signal handler can come between.
            self._unread.extend(islice(iter(self._feed.take, None), 1))
        return self._unread[0] if self._unread else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Watch(Stream[Event], Monitored):
    """Per object, events come in order and none comes twice."""


class Cache(BaseCache):
    """A read raises `StaleError` while the view is stale, or its age is unproven."""

    def events(self, *, with_old: bool = False) -> Stream[Event]:
        """Its objects as `ADDED`, then `SYNCED`, then the changes. A loop that falls behind has them merged."""
        feed = call(self._session.subscribe, self._store, with_old)
        return Stream(self._session, feed, event_of, feed.close)

    def catch_up(self, timeout: Duration = 30) -> None:
        """Once it returns, the cache shows every write that any client committed before the call."""
        outcome_of(call(self._store.catch_up, milliseconds("timeout", timeout)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def watch(kind: str, **options: Unpack[WatchOptions]) -> Watch:
    """The objects of a kind as `ADDED` events, then `SYNCED`, then every change, through any fault.

    `kind` is any name that kubectl takes, such as `pods` or `deployments.apps`.
    """
    session = open_session("watch", kind, options)
    return Watch(session, call(session.watch), event_of, session.close)


def cache(kind: str, **options: Unpack[CacheOptions]) -> Cache:
    """Keeps the objects of a kind in memory, and returns once it has them all."""
    session = open_session("cache", kind, options)
    try:
        return Cache(session, outcome_of(call(session.cache)))
    except BaseException:
        session.close()
        raise


def wait_until(subject: Subject, condition: str | Collection[str], **options: Unpack[WaitOptions]) -> list[Object]:
    """Waits until the objects meet each condition, and gives them as they were then.

    `subject` is a kind, a `pathlib.Path` of manifests, or objects. A condition is `ready`, `create`,
    `delete`, `phase=PHASE`, `condition=TYPE[=STATUS]` or `jsonpath={PATH}[=VALUE]`.
    """
    session = open_wait(subject, options)
    try:
        return objects_of(outcome_of(call(session.wait, to_json(condition))))
    finally:
        session.close()


def logs(target: str, *, on_gap: GapListener | None = None, **options: Unpack[LogOptions]) -> Stream[LogLine]:
    """The lines of a pod or a workload, such as `web-0` or `job/build`, each once. With a selector, give `pods`.

    Where lines may be gone for good, it calls `on_gap` and goes on. Without that, it raises `GapError`.
    """
    session = open_session("logs", target, options)
    return Stream(session, call(session.logs), line_reader(on_gap), session.close)
