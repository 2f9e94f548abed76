"""What both drop-ins share: our answer to a request, and when it needs the client's attention."""

import time

from . import _native
from ._errors import Error, call
from ._log import start_logging
from ._options import Duration, options_to_json
from ._request import Request
from ._session import variables
from ._types import Health, health_of

# How often a drop-in that waits looks at its watch: before it stands, and afterwards.
FIRST_LOOKS = 0.1
LATER_LOOKS = 2.0
# How long the original gets to word an error, unless the program has set a limit.
PATIENCE = 10

_RENEWAL = 60.0
_RENEWAL_WHILE_FAILING = 4.0


Limits = dict[str, Duration | None]

UNHEARD = "the function asked the server from another thread or task, so this watch will not recover from faults"


class Answer:
    def __init__(self, request: Request, proxy: str | None, heeds_environment: bool, limits: Limits) -> None:
        start_logging()
        self._proxy, self._context = proxy, request.context
        options = {"kubeconfig_text": request.kubeconfig(proxy, self._context), **limits}
        known = variables() if heeds_environment else {}
        self.session = call(_native.Session.for_request, request.target, options_to_json(options), known)
        self.feed = call(self.session.answer)
        self._renewed_at = time.monotonic()

    def has_failed_to_start(self) -> bool:
        health = health_of(self.session)
        return not health.synced and health.last_error is not None and is_refusal(health.last_error)

    def is_due_for_renewal(self) -> bool:
        """Whether to ask the client for its credentials again. They then count as renewed."""
        age = time.monotonic() - self._renewed_at
        is_due = age > _RENEWAL or (age > _RENEWAL_WHILE_FAILING and health_of(self.session).failures_in_a_row > 0)
        if is_due:
            self._renewed_at = time.monotonic()
        return is_due

    def renew(self, request: Request) -> None:
        call(self.session.renew, request.kubeconfig(self._proxy, self._context))


class BaseWatch:
    """What we add to either original's `Watch`, which comes after this among the bases."""

    def __init__(
        self,
        return_type: object = None,
        *,
        max_staleness: Duration | None = None,
        give_up_after: Duration | None = None,
    ) -> None:
        super().__init__(return_type)  # type: ignore[call-arg]
        self._limits = {"max_staleness": max_staleness, "give_up_after": give_up_after}
        self._answer: Answer | None = None

    def health(self) -> Health | None:
        """How the last watch stands, if one has been started."""
        return health_of(self._answer.session) if self._answer else None

    def stop(self) -> None:
        super().stop()  # type: ignore[misc]
        if self._answer:
            self._answer.session.close()


def is_refusal(error: Error) -> bool:
    """Whether the original would fail at once too. It might hang where we have timed out."""
    return error.kind not in ("VersionExpired", "Timeout", "Stale", "GaveUp")


def reason_of(error: Error) -> str:
    return f"Expired: {error}" if error.kind == "VersionExpired" else str(error)


def read_limit(request_timeout: object) -> float | None:
    """The second of a pair of timeouts, which is for each read."""
    match request_timeout:
        case [_, int() | float() as seconds]:
            return seconds
    return None
