"""Learns from a client's list function what it would ask for, of whom, and with which credentials."""

import base64
import contextlib
import functools
import json
import os
import ssl
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, urlencode

from ._errors import invalid

_is_listening: ContextVar[bool] = ContextVar("kube_vigil_is_listening", default=False)

# Leaving these out changes nothing that the program gets.
_NEEDLESS_HEADERS = {"accept", "content-type", "user-agent"}


@dataclass
class Request:
    """A watch or a followed log that a client was about to ask for."""

    client: Any
    url: str
    headers: Mapping[str, str]

    @property
    def target(self) -> str:
        """The path and the query, as the API server gets them."""
        return "/" + self.url.removeprefix(self.client.configuration.host).lstrip("/")

    def tls(self) -> Mapping[str, Any]:
        """In urllib3's words. Its pool has the settings from when the client was made, and those count."""
        pool = self.client.rest_client.pool_manager
        if hasattr(pool, "connection_pool_kw"):
            return dict(pool.connection_pool_kw)
        configuration = self.client.configuration
        return {
            "cert_reqs": ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
            "ca_certs": configuration.ssl_ca_cert,
            "server_hostname": configuration.tls_server_name,
            "cert_file": configuration.cert_file,
            "key_file": configuration.key_file,
        }

    def kubeconfig(self, proxy: str | None, context: str) -> str:
        configuration, tls = self.client.configuration, self.tls()
        verifies = tls["cert_reqs"] != ssl.CERT_NONE
        cluster = {
            "server": configuration.host,
            "insecure-skip-tls-verify": not verifies,
            "tls-server-name": tls.get("server_hostname") or tls.get("assert_hostname"),
            "proxy-url": proxy,
            "certificate-authority-data": _authorities(tls) if verifies else None,
        }
        if proxy and configuration.proxy_headers:
            raise invalid("the client has proxy_headers, which kube-vigil cannot send")
        certificate = tls.get("cert_file")
        user = {
            "client-certificate-data": _encode(_read(certificate)),
            "client-key-data": _encode(_read(certificate and (tls.get("key_file") or certificate))),
            **_identity(self.headers),
        }
        return json.dumps(
            {
                "clusters": [{"name": "client", "cluster": {k: v for k, v in cluster.items() if v}}],
                "users": [{"name": "client", "user": {k: v for k, v in user.items() if v}}],
                "contexts": [{"name": context, "context": {"cluster": "client", "user": "client"}}],
                "current-context": context,
            }
        )

    @property
    def context(self) -> str:
        """Watches with the same kubeconfig share its renewals, so each client must give another."""
        return str(vars(self.client).setdefault("_kube_vigil_context", uuid.uuid4()))


class Heard(BaseException):
    """Carries the request out of the client's code, past any `except Exception`."""

    def __init__(self, request: Request) -> None:
        self.request = request


def hook(api_client: type) -> None:
    """Lets `listening` hear the requests of this class. Outside that block they go on untouched."""
    # Up to version 35 the query comes apart from the URL.
    name = "request" if hasattr(api_client, "request") else "call_api"
    send: Callable[..., object] = getattr(api_client, name)

    @functools.wraps(send)
    def send_unless_heard(client: object, method: str, url: str, *args: Any, **kwargs: Any) -> object:
        if _is_listening.get():
            query = kwargs.get("query_params")
            whole = f"{url}?{urlencode(query)}" if query else url
            parameters = dict(parse_qsl(whole.partition("?")[2]))
            if "true" in (parameters.get("watch", "").lower(), parameters.get("follow", "").lower()):
                headers = kwargs.get("headers") or kwargs.get("header_params") or (args[0] if args else {})
                raise Heard(Request(client, whole, headers))
        return send(client, method, url, *args, **kwargs)

    setattr(api_client, name, send_unless_heard)


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """In this block, a request for a watch or a followed log is not sent, and raises `Heard`."""
    token = _is_listening.set(True)
    try:
        yield
    finally:
        _is_listening.reset(token)


def _identity(headers: Mapping[str, str]) -> dict[str, object]:
    user: dict[str, object] = {}
    for name, value in ((name.lower(), value) for name, value in headers.items()):
        scheme, _, secret = value.partition(" ")
        if name == "authorization" and scheme.lower() == "bearer":
            user["token"] = secret.strip()
        elif name == "authorization" and scheme.lower() == "basic":
            user["username"], _, user["password"] = base64.b64decode(secret).decode().partition(":")
        elif name in ("impersonate-user", "impersonate-uid"):
            user["as" if name == "impersonate-user" else "as-uid"] = value
        elif name == "impersonate-group":
            user["as-groups"] = [value]
        elif name not in _NEEDLESS_HEADERS or (name == "accept" and "as=" in value):
            # Going on without it could watch as another user, or give objects of another shape.
            raise invalid(f"the client's header {name} is one that kube-vigil cannot send")
    return user


def _authorities(tls: Mapping[str, Any]) -> str | None:
    data = tls.get("ca_cert_data") or b""
    return _encode((_read(tls.get("ca_certs")) + b"\n" + (data.encode() if isinstance(data, str) else data)).strip())


def _read(path: str | os.PathLike[str] | None) -> bytes:
    if not path:
        return b""
    with open(path, "rb") as file:
        return file.read()


def _encode(pem: bytes) -> str:
    return base64.b64encode(pem).decode()
