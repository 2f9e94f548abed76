"""What the blocking API and that for asyncio share: all that never waits."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from . import _native
from ._errors import Error, GapError, call, error_of
from ._log import start_logging
from ._options import Duration, milliseconds, options_to_json, to_json
from ._types import Health, LogLine, Object, health_of, line_of, objects_of

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")

Subject = str | os.PathLike[str] | Mapping[str, object] | Sequence[Mapping[str, object]]
"""A kind, a `pathlib.Path` of manifests, or one or more objects."""
GapListener = Callable[[GapError], object]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_native.pause, after_in_parent=_native.resume, after_in_child=_native.resume)


def open_session(purpose: str, subject: object, options: Mapping[str, object]) -> _native.Session:
    start_logging()
    return call(_native.Session, purpose, to_json(subject), options_to_json(options), variables())


def open_wait(subject: Subject, options: Mapping[str, object]) -> _native.Session:
    if isinstance(subject, str):
        return open_session("wait", subject, options)
    return open_session("wait", {"files" if isinstance(subject, os.PathLike) else "manifest": subject}, options)


def variables() -> dict[str, str]:
    """The environment. A byte that is not UTF-8 would keep all of it from crossing to Rust."""
    return {_whole(name): _whole(value) for name, value in os.environ.items()}


def _whole(text: str) -> str:
    return text.encode(errors="replace").decode()


def is_closing(error: Error) -> bool:
    """Whether it says only that the program has closed what it waits for."""
    return error.kind == "Closed"


def line_reader(on_gap: GapListener | None) -> Callable[[str], LogLine | None]:
    def read(text: str) -> LogLine | None:
        item = json.loads(text)
        if item["type"] == "LINE":
            return line_of(item["line"])
        gap = error_of(item["error"])
        if on_gap is None or not isinstance(gap, GapError):
            raise gap
        on_gap(gap)
        return None

    return read


class BaseStream(Generic[_T]):
    def __init__(
        self,
        session: _native.Session,
        feed: _native.Feed,
        read: Callable[[str], _T | None],
        close: Callable[[], None],
    ) -> None:
        self._session = session
        self._feed = feed
        self._read = read
        self._close = close
        self._listen(call(feed.bell))

    def close(self) -> None:
        """Ends the loop without an error, also from another thread."""
        self._close()

    def _listen(self, bell: int) -> None:
        raise NotImplementedError


class Monitored:
    """Something with a watch behind it."""

    _session: _native.Session

    def health(self) -> Health:
        """How the watch stands right now."""
        return health_of(self._session)

    def set_namespaces(self, names: Collection[str]) -> None:
        """Replaces the option `namespaces`. The objects of one that leaves come as deletions."""
        call(self._session.set_namespaces, to_json(names))


class Reader:
    """The reads of a cache. Each gives new dicts, which are yours to edit."""

    def __init__(self, session: _native.Session, store: _native.Store) -> None:
        self._session = session
        self._store = store

    def get(self, namespace: str, name: str) -> Object | None:
        """One object. For a kind with no namespace, give "". It raises for a key that the cache leaves out."""
        text = call(self._store.get, namespace, name)
        return None if text is None else json.loads(text)

    def by_index(self, index: str, key: str) -> list[Object]:
        """The objects that have `key` at the path of one of the `indexes`."""
        return objects_of(call(self._store.by_index, index, key))

    def list(self, *, namespace: str | None = None, label_selector: str = "") -> list[Object]:
        """The objects, in no particular order. Only those that match are made into dicts."""
        return objects_of(call(self._store.list, label_selector, namespace))

    def __len__(self) -> int:
        return call(self._store.size)

    def __bool__(self) -> bool:
        return True


class BaseCache(Reader, Monitored):
    def last_known(self) -> Reader:
        """Reads what is there, however old, also after a close."""
        return Reader(self._session, call(self._store.last_known))

    def fresh(self, within: Duration | None = None) -> Self:
        """This cache, unless it is stale or may be older than `within`: then it raises `StaleError`."""
        call(self._store.ensure_fresh, None if within is None else milliseconds("within", within))
        return self

    def close(self) -> None:
        """Stops watching. Reads then raise, but for those of `last_known()`."""
        self._session.close()
