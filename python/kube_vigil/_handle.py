"""A handler whose calls run on threads."""

from __future__ import annotations

import inspect
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from . import _native
from ._bell import Bell, slices
from ._errors import call, invalid
from ._log import logger
from ._options import Duration, HandleOptions, milliseconds
from ._session import Monitored, open_session
from ._types import Event, Object

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


@dataclass(slots=True)
class Call(Event):
    """One change for a handler."""

    object: Object = field(default_factory=dict)
    cancelled: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)
    """It is set when the call should stop, as at the end of this replica's term."""


def _describe(event: dict[str, Any]) -> str:
    metadata = event["object"]["metadata"]
    return f"{event['type']} {'/'.join(filter(None, [metadata.get('namespace'), metadata['name']]))!r}"


class BaseHandling(Monitored):
    """What handlers on threads and on tasks share."""

    def __init__(self, session: _native.Session, feed: _native.Feed) -> None:
        self._session = session
        self._feed = feed
        self._is_synced = False
        # Dropping one would cancel it.
        self._shutdowns: list[object] = []

    @property
    def is_leader(self) -> bool:
        """Whether calls may be made right now. Without `leader_elect`, that is so until the end."""
        return call(self._session.is_leader)

    @property
    def is_synced(self) -> bool:
        """Whether each event of the initial state is done."""
        return self._is_synced

    def stop(self) -> None:
        """Begins what `close` does, and does not wait. It is safe in a signal handler and in a call."""
        if not self._session.is_inherited():
            self._shutdowns.append(call(self._session.shut_down))

    def _take(self, text: str) -> None:
        try:
            item = json.loads(text)
        except RecursionError:
            # Only a call has an object, and that is its last field.
            number = json.loads(text.partition(',"event":')[0] + "}")["call"]
            call(self._feed.settle, number, "the object nests too deeply for Python")
            return
        if item["type"] == "SYNCED":
            self._is_synced = True
        elif item["type"] == "CANCEL":
            self._cancel(item["call"])
        elif self._shutdowns:
            call(self._feed.settle, item["call"], "the handler is closing")
        else:
            self._start(item["call"], Call(**item["event"]), _describe(item["event"]))

    def _start(self, number: int, change: Call, description: str) -> None:
        raise NotImplementedError

    def _cancel(self, number: int) -> None:
        raise NotImplementedError


class Handling(BaseHandling):
    """A handler at work. As a context manager, it closes at the end of the block."""

    def __init__(self, kind: str, handler: Callable[[Call], object], options: HandleOptions) -> None:
        self._handler = handler
        self._running: dict[int, tuple[Call, threading.Thread]] = {}
        self._ended = threading.Event()
        self._is_cancelled = False
        self._error: BaseException | None = None
        session = open_session("handle", kind, options)
        try:
            super().__init__(session, call(session.handle))
            self._bell = Bell(call(self._feed.bell))
            self._bell.until(self._feed.has_started)
        except BaseException:
            session.close()
            raise
        threading.Thread(target=self._dispatch, name="kube-vigil handler", daemon=True).start()

    def wait(self, timeout: Duration | None = None) -> bool:
        """Waits until it has ended, and tells whether it has. It raises the error that ended it."""
        # This raises in a forked child, where it would never end.
        call(self._session.is_leader)
        seconds = None if timeout is None else milliseconds("timeout", timeout) / 1000
        any(self._ended.wait(wait) for wait in slices(seconds))
        if self._error:
            raise self._error
        return self._ended.is_set()

    def close(self) -> None:
        """Starts no more calls, waits for the running ones, saves, and gives up the Lease.

        It raises `GapError` if events are dropped that neither a checkpoint nor a Lease keeps. Inside
        a call it only begins all that.
        """
        self.stop()
        threads = [thread for _, thread in self._running.copy().values()]
        if self._session.is_inherited() or threading.current_thread() in threads:
            return
        try:
            self.wait()
        except KeyboardInterrupt:
            self._session.close()
            threads.clear()
            raise
        finally:
            # The handler does not wait for the calls of a term that has ended.
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *rest: object) -> None:
        if exception_type is KeyboardInterrupt:
            self.stop()
            self._cancel_calls()
        try:
            self.close()
        except Exception as error:
            # It must not take the place of a Ctrl-C, or of the block's own exception.
            if exception_type is None:
                raise
            logger.warning("%s", error)

    def _cancel_calls(self) -> None:
        self._is_cancelled = True
        for running, _ in self._running.copy().values():
            running.cancelled.set()

    def _dispatch(self) -> None:
        try:
            while text := self._bell.until(self._feed.take):
                self._take(text)
        except Exception as error:
            self._error = error
        finally:
            self._session.close()
            self._cancel_calls()
            self._ended.set()

    def _start(self, number: int, change: Call, description: str) -> None:
        thread = threading.Thread(target=self._make, args=(number, change, description), daemon=True)
        self._running[number] = change, thread
        # Another thread may have cancelled the calls just before this one was among them.
        if self._is_cancelled:
            change.cancelled.set()
        thread.start()

    def _cancel(self, number: int) -> None:
        if running := self._running.get(number):
            running[0].cancelled.set()

    def _make(self, number: int, change: Call, description: str) -> None:
        failure: str | None = "the handler raised"
        try:
            result = self._handler(change)
            if inspect.isawaitable(result) or inspect.isgenerator(result) or inspect.isasyncgen(result):
                raise invalid("the handler gave a coroutine or a generator, and so has done nothing")
            # A call that returns after it was cancelled may have left its work undone.
            failure = "the call was cancelled" if change.cancelled.is_set() else None
        except BaseException:
            logger.exception("the handler raised at %s, and will be called again", description)
        finally:
            call(self._feed.settle, number, failure)
            del self._running[number]


def handle(kind: str, handler: Callable[[Call], object], **options: Unpack[HandleOptions]) -> Handling:
    """Calls `handler` on a thread for each change, until it returns without an exception.

    Calls for one object come in order and never overlap. It returns once the server has been reached.
    """
    check_handler(handler)
    if inspect.iscoroutinefunction(handler):
        raise invalid("a coroutine function needs kube_vigil.aio.handle")
    return Handling(kind, handler, options)


def check_handler(handler: object) -> None:
    if not callable(handler) or inspect.isgeneratorfunction(handler) or inspect.isasyncgenfunction(handler):
        raise invalid("the handler must be a function, and no generator")
