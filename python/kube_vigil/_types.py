"""What watches, logs and waits give."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._errors import Error, call, error_of

Object = dict[str, Any]
"""An object as the server's JSON has it, so times are strings."""


@dataclass(slots=True)
class Event:
    """A change to one object, or `SYNCED`, which ends the initial state."""

    type: Literal["ADDED", "MODIFIED", "DELETED", "SYNCED"]
    object: Object | None = None
    """There is none for `SYNCED`."""
    inferred: bool = False
    """A list showed this deletion. Outside a cache, the object has only its name, UID and version."""
    old: Object | None = None
    """The state before a modification, from `Cache.events(with_old=True)`."""


class LogLine(str):
    """A line without its ending, and with any control characters that the container wrote."""

    namespace: str
    pod: str
    container: str
    is_cut: bool
    """A line of more than 1 MiB comes in pieces, and this is set on all but the last."""


@dataclass(frozen=True, slots=True)
class Health:
    """How a watch stands. Times are in seconds."""

    state: Literal["syncing", "live", "reconnecting", "stale", "ended"]
    synced: bool
    objects: int
    age: float | None
    """How old the view may be, at most. None before the first sync, and while it is known to be wrong."""
    unproven: str | None
    """Why that age is only presumed, if it is not proven."""
    last_error: Error | None
    failures_in_a_row: int
    consumer_lag: float
    """How long events have waited for the program to take them or to finish with them."""
    held_back: list[str]
    """Of several namespaces, those that are refused or stale."""


def event_of(text: str) -> Event:
    return Event(**json.loads(text))


def line_of(fields: dict[str, Any]) -> LogLine:
    line = LogLine(fields["text"])
    line.namespace, line.pod, line.container = fields["namespace"], fields["pod"], fields["container"]
    line.is_cut = fields["isCut"]
    return line


def health_of(session: _native.Session) -> Health:
    fields = json.loads(call(session.health))
    return Health(
        state=fields["state"],
        synced=fields["synced"],
        objects=fields["objects"],
        age=fields["ageSeconds"],
        unproven=fields["unproven"],
        last_error=fields["lastError"] and error_of(fields["lastError"]),
        failures_in_a_row=fields["failuresInARow"],
        consumer_lag=fields["consumerLagSeconds"],
        held_back=fields.get("heldBack", []),
    )


def objects_of(found: _native.Found) -> list[Object]:
    objects: list[Object] = []
    while (text := call(found.json, len(objects))) is not None:
        objects.append(json.loads(text))
    return objects
