"""Passes the library's notices to the logger `kube_vigil`, from a thread of Python's own."""

import atexit
import logging
import os
import threading

from . import _native
from ._bell import Bell

logger = logging.getLogger("kube_vigil")

# By process, since a forked child needs its own.
_threads: dict[int, threading.Thread] = {}


def start_logging() -> None:
    if os.getpid() in _threads:
        return
    thread = threading.Thread(target=lambda: _pass_on(bell), name="kube-vigil log", daemon=True)
    if _threads.setdefault(os.getpid(), thread) is thread:
        bell = Bell(_native.listen_to_log())
        thread.start()


def _pass_on(bell: Bell) -> None:
    # Under gevent a forked child goes on with its parent's greenlets.
    process = os.getpid()
    while record := bell.until(lambda: _native.take_log() if os.getpid() == process else ""):
        _log(record)


def _log(record: str) -> None:
    level, _, message = record.partition(" ")
    logger.log(int(level), "%s", message)


@atexit.register
def _flush() -> None:
    while os.getpid() in _threads and (record := _native.take_log()):
        _log(record)
