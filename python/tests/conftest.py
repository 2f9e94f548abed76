"""A namespace of the test's own, and a link to the server that can break. KUBECONFIG names the server."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import kube_vigil
import pytest
from kubernetes import client, config

PATIENCE = 60
KUBECONFIG = os.environ["KUBECONFIG"]


def until(holds):
    deadline = time.monotonic() + PATIENCE
    while not (result := holds()):
        assert time.monotonic() < deadline, "it never came to hold"
        time.sleep(0.02)
    return result


def summary(event):
    return f"{event.type} {event.object['metadata']['name']}" if event.object else event.type


class Link:
    def __init__(self, upstream_port):
        self.upstream = ("127.0.0.1", upstream_port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.open = set()
        self.frozen = set()
        self.is_down = False
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self.is_down = True
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def freeze(self):
        """Drops the open connections without a word."""
        self.frozen |= self.open

    def heal(self):
        self.is_down = False

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self.listener.accept()[0]], daemon=True).start()

    def _carry(self, near):
        self.open.add(near)
        with contextlib.suppress(OSError), near, socket.create_connection(self.upstream) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.is_down:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    break
                if near not in self.frozen:
                    (far if source is near else near).sendall(data)
        self.open.discard(near)


class Stage:
    def __init__(self, directory):
        self.api = client.CoreV1Api(config.new_client_from_config(KUBECONFIG))
        self.namespace = self.api.create_namespace({"metadata": {"generateName": "python-"}}).metadata.name
        self.directory = directory
        self.settings = json.loads(Path(KUBECONFIG).read_text())
        cluster = self.settings["clusters"][0]["cluster"]
        self.link = Link(int(cluster["server"].rpartition(":")[2]))
        cluster["server"] = f"https://127.0.0.1:{self.link.port}"
        self.settings["contexts"][0]["context"]["namespace"] = self.namespace
        self.kubeconfig = self.write_kubeconfig("kubeconfig", self.settings["users"][0]["user"]["token"])

    def write_kubeconfig(self, name, token):
        path = self.directory / name
        path.write_text(json.dumps({**self.settings, "users": [{"name": "test", "user": {"token": token}}]}))
        return str(path)

    def powerless(self):
        return self.write_kubeconfig("powerless", os.environ["POWERLESS_TOKEN"])

    def create(self, name, **labels):
        body = {"metadata": {"name": name, "labels": labels}, "data": {"value": "first"}}
        return self.api.create_namespaced_config_map(self.namespace, body)

    def set(self, name, value):
        return self.api.patch_namespaced_config_map(name, self.namespace, {"data": {"value": value}})

    def delete(self, name):
        self.api.delete_namespaced_config_map(name, self.namespace)

    def define(self, scope):
        """Installs a custom kind `things` with any fields, and gives its group."""
        group, schema = (
            f"{self.namespace}.example.com",
            {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
        )
        version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        spec = {"group": group, "scope": scope, "names": {"kind": "Thing", "plural": "things"}, "versions": [version]}
        definition = {"metadata": {"name": f"things.{group}"}, "spec": spec}
        client.ApiextensionsV1Api(self.api.api_client).create_custom_resource_definition(definition)
        kube_vigil.cache(f"things.{group}").close()
        return group

    def run(self, script, timeout=PATIENCE):
        """Runs a script in a process of its own, which must end well and in silence. Gives its output."""
        command = [sys.executable, "-c", textwrap.dedent(script)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, check=False)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout


@pytest.fixture
def stage(tmp_path, monkeypatch):
    staged = Stage(tmp_path)
    monkeypatch.setenv("KUBECONFIG", staged.kubeconfig)
    yield staged
    staged.link.cut()
    staged.link.listener.close()


@pytest.fixture(autouse=True)
def watchdog(request):
    """A test that hangs fails where it is stuck."""
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it hangs"))
    signal.alarm(getattr(request.module, "LONG", 3 * PATIENCE))
    yield
    signal.alarm(0)
