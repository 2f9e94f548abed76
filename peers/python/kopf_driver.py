"""kopf peer: an operator with one event handler, and its default settings."""

import json
import sys

import kopf


async def print_event(event: kopf.RawEvent, **_: object) -> None:
    meta = event["object"]["metadata"]
    ids = {key: meta[key] for key in ("name", "uid", "resourceVersion")}
    # An object from a list has no type.
    kind = event["type"] or "ADDED"
    print(json.dumps({"type": kind, "object": {"metadata": ids}}), flush=True)


def main(args: list[str]) -> None:
    if len(args) != 2:
        sys.exit("usage: <configmaps|pods|secrets> <namespace>")
    kopf.configure(quiet=True)
    kopf.on.event("v1", args[0])(print_event)
    kopf.run(standalone=True, namespaces=[args[1]])


if __name__ == "__main__":
    main(sys.argv[1:])
