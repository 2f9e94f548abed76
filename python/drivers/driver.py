"""Our programs in the comparisons: `driver.py cache|drop-in|original KIND NAMESPACE`.

peers/README.md says what they print. `original` is the official client's `Watch`, with a dict as its cache.
"""

import json
import os
import sys
from collections.abc import Iterator
from typing import Any

LISTS = {"configmaps": "config_map", "pods": "pod", "secrets": "secret"}


def phases_from_cache(kind: str, namespace: str) -> Iterator[object]:
    import kube_vigil

    for event in kube_vigil.cache(kind, namespace=namespace).events():
        if event.object:
            yield event.object.get("status", {}).get("phase")


def events_of(which: str, kind: str, namespace: str) -> Iterator[dict[str, Any]]:
    from kubernetes import client, config, watch

    if which == "drop-in":
        from kube_vigil import kubernetes as watch
    if os.environ.get("PEER_IN_CLUSTER") == "1":
        config.load_incluster_config()
    else:
        config.load_kube_config()
    yield from watch.Watch().stream(getattr(client.CoreV1Api(), f"list_namespaced_{LISTS[kind]}"), namespace)


def phases_from_watch(which: str, kind: str, namespace: str) -> Iterator[object]:
    cache = {}
    for event in events_of(which, kind, namespace):
        model = cache[event["object"].metadata.name] = event["object"]
        if event["type"] == "DELETED":
            del cache[model.metadata.name]
        yield getattr(getattr(model, "status", None), "phase", None)


def main(which: str, kind: str, namespace: str) -> None:
    if os.environ.get("PEER_QUIET") != "1":
        for event in events_of(which, kind, namespace):
            print(json.dumps({"type": event["type"], "object": event["raw_object"]}), flush=True)
        return
    objects, events = int(os.environ["PEER_OBJECTS"]), int(os.environ["PEER_EVENTS"])
    phases = phases_from_cache(kind, namespace) if which == "cache" else phases_from_watch(which, kind, namespace)
    for count, _ in enumerate(phases, 1):
        if count == objects:
            print("synced", objects, flush=True)
        if count == events:
            print("done", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
