"""The options, and their way into JSON. The extension module checks their names and types."""

import json
import math
import os
from collections.abc import Collection, Mapping
from datetime import timedelta
from typing import TypedDict

from ._errors import invalid

Duration = float | timedelta
"""Seconds, or a `timedelta`."""
Path = str | os.PathLike[str]

_DURATIONS = {"max_staleness", "audit_interval", "give_up_after", "sync_timeout", "timeout", "stuck_after", "since"}


class _QueryOptions(TypedDict, total=False):
    namespace: str
    """The default is the context's namespace, as with kubectl."""
    all_namespaces: bool
    name: str
    label_selector: str
    field_selector: str
    max_staleness: Duration | None
    """How old the view may be before it is stale: 5 s or more. The default is 90 s, or 30 s on HTTP/1.1."""
    audit_interval: Duration | None
    """How often to compare the view with the server. The default is 10 minutes, and 0 means never."""
    give_up_after: Duration | None
    """Ends with an error after being stale for this long. By default it never gives up."""
    kubeconfig: Path
    """A file to read instead of `KUBECONFIG`, `~/.kube/config` or the pod's service account."""
    context: str


class _StreamOptions(_QueryOptions, total=False):
    namespaces: Collection[str]
    """It needs no cluster-wide rights, and `set_namespaces` changes it."""
    namespace_selector: str
    """The namespaces whose labels match, as they come and go."""
    metadata_only: bool


class WatchOptions(_StreamOptions, total=False):
    from_version: str
    """Gives only what changed after this resourceVersion, and fails if the server no longer has it."""


class CacheOptions(_StreamOptions, total=False):
    accept_unproven_age: bool
    """Lets reads go by an age that is only presumed, on a server that allows no proof."""
    sync_timeout: Duration | None
    """How long the first sync may go without progress. The default is 30 s."""
    indexes: Mapping[str, str]
    """For `by_index`: each index's name, and the JSONPath of its keys, such as `{.spec.nodeName}`."""


class HandleOptions(_StreamOptions, total=False):
    concurrency: int
    """How many objects are handled at once. The default is 1."""
    checkpoint: Path
    """A file in which progress is saved. After a restart, the handler gets just what it has missed."""
    leader_elect: str
    """The name of a Lease in the context's namespace. Only the replica that holds it makes calls."""


class WaitOptions(_QueryOptions, total=False):
    timeout: Duration | None
    """By default there is none."""
    fail_on: str | Collection[str]
    """Fails as soon as one of these conditions holds for any object."""
    at_least: int
    """This many objects must meet the condition. By default all must, and there must be one."""
    stuck_after: Duration | None
    """How long a failed image pull or a crash loop may hold `ready` up. The default is a minute."""
    rules: Path
    """A file with rules for when a kind is ready."""
    skip: Collection[str]
    """Of a manifest, leaves out each `KIND` or `KIND/NAME`."""
    any_revision: bool
    """Lets an object be `ready` that is not the revision in the manifest."""


class LogOptions(_QueryOptions, total=False):
    follow: bool
    """Goes on through faults, waits for the pods, and ends when a named pod or a Job has finished."""
    container: str
    all_containers: bool
    tail: int
    since: Duration | None
    previous: bool
    timestamps: bool


def milliseconds(name: str, duration: object) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise invalid(f"{name} must be seconds or a timedelta, 0 or more, and not {duration!r}")
    return seconds * 1000


def options_to_json(options: Mapping[str, object]) -> str:
    converted = {}
    for name, value in options.items():
        if value is not None:
            converted[name] = milliseconds(name, value) if name in _DURATIONS else value
        elif name not in _DURATIONS:
            # A variable that was not set would otherwise widen the query.
            raise invalid(f"{name} cannot be None; leave it out for the default")
    return to_json(converted)


def to_json(value: object) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise invalid(str(error)) from None


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Collection) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a value of type {type(value).__name__} is of no use here")
