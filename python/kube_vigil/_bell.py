"""Waits for the extension module's thread, which writes to a socket when it has news."""

import contextlib
import math
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar, overload

from . import _native
from ._errors import call

_T = TypeVar("_T")

# A signal that comes just before a system call, or on Windows, does not interrupt it.
_SIGNAL_CHECK = 0.05
_LONGEST_WAIT = 3600.0


def slices(timeout: float | None) -> Iterator[float]:
    """The waits that make up a timeout. The main thread's are short, so that it notices Ctrl-C."""
    is_main = threading.current_thread() is threading.main_thread()
    longest = _SIGNAL_CHECK if is_main else _LONGEST_WAIT
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest)


class Bell:
    """Our end of such a socket. Where gevent has patched `select`, a wait lets other greenlets run."""

    def __init__(self, number: int) -> None:
        self.socket = socket.socket(fileno=number)
        self.socket.setblocking(False)

    def __del__(self) -> None:
        self.socket.close()

    @overload
    def until(self, take: Callable[[], _T | None]) -> _T: ...
    @overload
    def until(self, take: Callable[[], _T | None], timeout: float | None) -> _T | None: ...
    def until(self, take: Callable[[], _T | None], timeout: float | None = None) -> _T | None:
        """The first result of `take` that is not None, or None after the timeout."""
        if (result := call(take)) is not None:
            return result
        for seconds in slices(timeout):
            # A socket's own timeout would hide a TimeoutError from the program's signal handler.
            if _is_readable(self.socket, seconds):
                with contextlib.suppress(BlockingIOError):
                    self.socket.recv(4096)
            if (result := call(take)) is not None:
                return result
        return None


def _is_readable(bell: socket.socket, seconds: float) -> bool:
    # Windows lacks poll, and eventlet takes it away. Elsewhere select fails past descriptor 1023.
    if not hasattr(select, "poll"):
        return bool(select.select([bell], [], [], seconds)[0])
    poll = select.poll()
    poll.register(bell, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def outcome_of(task: "_native.Task[_T]") -> _T:
    return Bell(call(task.bell)).until(task.take)
