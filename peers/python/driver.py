"""Python `kubernetes` peer: SharedInformer with its default settings."""

import json
import os
import sys
import threading
from functools import partial

from kubernetes import client, config
from kubernetes.informer import SharedInformer

Watched = client.V1ConfigMap | client.V1Pod | client.V1Secret
LISTS = {
    "configmaps": "list_namespaced_config_map",
    "pods": "list_namespaced_pod",
    "secrets": "list_namespaced_secret",
}


def print_event(kind: str, obj: Watched) -> None:
    meta = obj.metadata
    ids = {"name": meta.name, "uid": meta.uid, "resourceVersion": meta.resource_version}
    print(json.dumps({"type": kind, "object": {"metadata": ids}}), flush=True)


class Counter:
    """The quiet mode. The informer has no synced event, so PEER_OBJECTS stands in."""

    def __init__(self) -> None:
        self.objects = int(os.environ["PEER_OBJECTS"])
        self.target = int(os.environ.get("PEER_EVENTS", "0"))
        self.events = 0
        self.running = 0

    def count(self, _kind: str, obj: Watched) -> None:
        if isinstance(obj, client.V1Pod) and obj.status.phase == "Running":
            self.running += 1
        self.events += 1
        if self.events == self.objects:
            print("synced", self.objects, flush=True)
        if self.events == self.target:
            print("done", flush=True)


def main(args: list[str]) -> None:
    if len(args) != 2 or args[0] not in LISTS:
        sys.exit("usage: <configmaps|pods|secrets> <namespace>")
    if os.environ.get("PEER_IN_CLUSTER") == "1":
        config.load_incluster_config()
    else:
        config.load_kube_config()
    informer = SharedInformer(getattr(client.CoreV1Api(), LISTS[args[0]]), args[1])
    handle = Counter().count if os.environ.get("PEER_QUIET") == "1" else print_event
    for kind in ("ADDED", "MODIFIED", "DELETED"):
        informer.add_event_handler(kind, partial(handle, kind))
    informer.start()
    threading.Event().wait()


if __name__ == "__main__":
    main(sys.argv[1:])
