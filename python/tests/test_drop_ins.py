"""The drop-ins beside their originals. Each script runs with both, and must see the same."""

import asyncio
import functools
import json
import os
import socket
import threading
import time
from types import SimpleNamespace

import aiohttp
import kube_vigil
import kube_vigil.kubernetes
import kube_vigil.kubernetes_asyncio
import kubernetes
import kubernetes_asyncio
import pytest
import urllib3
from conftest import PATIENCE, until
from kube_vigil.kubernetes import Watch
from kubernetes import client, config


def api_of(kubeconfig):
    return client.CoreV1Api(config.new_client_from_config(kubeconfig))


def name_of(event):
    return f"{event['type']} {event['raw_object']['metadata']['name']}"


def fault_of(error):
    return type(error), getattr(error, "status", None), (getattr(error, "reason", None) or "").partition(":")[0]


def collect(watch, func, *args, **kwargs):
    events = []
    try:
        events.extend(watch.stream(func, *args, **kwargs))
    except client.ApiException as error:
        events.append(fault_of(error))
    except Exception as error:
        events.append(type(error))
    return events, watch.resource_version


def alike(func, *args, **kwargs):
    theirs = collect(kubernetes.watch.Watch(), func, *args, **kwargs)
    assert collect(Watch(), func, *args, **kwargs) == theirs
    return theirs[0]


def alike_in_asyncio(kubeconfig, method, *args, **kwargs):
    async def collect(watch_class):
        events = []
        async with await kubernetes_asyncio.config.new_client_from_config(kubeconfig) as connection:
            api = (
                kubernetes_asyncio.client.CustomObjectsApi
                if "custom" in method
                else kubernetes_asyncio.client.CoreV1Api
            )
            func = getattr(api(connection), method)
            async with watch_class().stream(func, *args, **kwargs) as watch:
                try:
                    async for event in watch:
                        events.append(event)
                except kubernetes_asyncio.client.ApiException as error:
                    events.append(fault_of(error))
                except Exception as error:
                    events.append(type(error))
        return events, watch.resource_version

    theirs = asyncio.run(collect(kubernetes_asyncio.watch.Watch))
    assert asyncio.run(collect(kube_vigil.kubernetes_asyncio.Watch)) == theirs
    return theirs[0]


def with_history(stage):
    """Gives the version before four changes."""
    version = stage.create("before").metadata.resource_version
    stage.create("a", app="web")
    stage.set("a", "é \u2028 <&>")
    stage.create("b")
    stage.delete("b")
    return version


def test_the_events_and_their_models(stage):
    version, api = with_history(stage), api_of(stage.kubeconfig)
    maps, once = api.list_namespaced_config_map, {"timeout_seconds": 3}
    replayed = alike(maps, stage.namespace, resource_version=version, **once)
    assert [name_of(event) for event in replayed] == ["ADDED a", "MODIFIED a", "ADDED b", "DELETED b"]
    assert isinstance(replayed[0]["object"], client.V1ConfigMap)
    assert len(alike(maps, namespace=stage.namespace, label_selector="app in (web, db)", **once)) == 1
    assert len(alike(functools.partial(maps, stage.namespace), resource_version="0", **once)) == 2
    assert len(alike(api.list_namespace, field_selector=f"metadata.name={stage.namespace}", **once)) == 1
    assert (
        len(
            alike(
                api.list_config_map_for_all_namespaces, field_selector=f"metadata.namespace={stage.namespace}", **once
            )
        )
        == 2
    )
    custom = client.CustomObjectsApi(api.api_client).list_namespaced_custom_object
    client.CoordinationV1Api(api.api_client).create_namespaced_lease(stage.namespace, {"metadata": {"name": "a"}})
    assert len(alike(custom, "coordination.k8s.io", "v1", stage.namespace, "leases", **once)) == 1


def test_the_refusals(stage):
    maps = api_of(stage.kubeconfig).list_namespaced_config_map
    custom = client.CustomObjectsApi(api_of(stage.kubeconfig).api_client).list_cluster_custom_object
    [forbidden] = alike(api_of(stage.powerless()).list_namespaced_config_map, stage.namespace)
    [unknown] = alike(api_of(stage.write_kubeconfig("wrong", "wrong")).list_namespaced_config_map, stage.namespace)
    [malformed] = alike(maps, stage.namespace, label_selector="a=(")
    [missing] = alike(custom, "example.com", "v1", "nothings")
    assert [fault[1] for fault in (forbidden, unknown, malformed, missing)] == [403, 401, 400, 404]
    assert alike(maps, stage.namespace, _request_timeout=1) == [urllib3.exceptions.ReadTimeoutError]
    assert len(alike(maps, stage.namespace, no_such_argument=1)) == 1
    stage.link.cut()
    assert alike(maps, stage.namespace) == [urllib3.exceptions.MaxRetryError]


def test_an_expired_version(stage):
    # The history of a new kind begins with it.
    connection, group = api_of(stage.kubeconfig).api_client, stage.define("Cluster")
    things = (group, "v1", "things")
    [fault] = alike(client.CustomObjectsApi(connection).list_cluster_custom_object, *things, resource_version="1")
    assert fault[1:] == (410, "Expired")
    [fault] = alike_in_asyncio(stage.kubeconfig, "list_cluster_custom_object", *things, resource_version="1")
    assert fault[1:] == (410, "Expired")


def test_the_dynamic_client(stage):
    with_history(stage)

    def events(dynamic_client):
        maps = dynamic_client(api_of(stage.kubeconfig).api_client).resources.get(api_version="v1", kind="ConfigMap")
        return [(it["type"], it["object"].to_dict()) for it in maps.watch(stage.namespace, name="a", timeout=3)]

    assert events(kube_vigil.kubernetes.DynamicClient) == events(kubernetes.dynamic.DynamicClient) != []


def test_a_mock_is_left_alone():
    line = json.dumps({"type": "ADDED", "object": {"metadata": {"name": "a"}}}) + "\n"
    response = SimpleNamespace(stream=lambda **_: [line], close=list, release_conn=list)
    assert len(alike(lambda **_: response, timeout_seconds=1)) == 1


def test_a_followed_log():
    namespace, kubeconfig = os.environ["LOGS_NAMESPACE"], os.environ["KUBECONFIG"]
    read = api_of(kubeconfig).read_namespaced_pod_log
    assert alike(read, "done", namespace)[0] == "one"
    assert len(alike(read, name="done", namespace=namespace, tail_lines=2, timestamps=True)) in (1, 2)
    assert len(alike(read, "missing", namespace)) == 1
    for name in ("done", "missing"):
        assert alike_in_asyncio(kubeconfig, "read_namespaced_pod_log", name, namespace)

    lines = list(kube_vigil.logs("done", namespace=namespace))
    assert (lines, lines[0].pod, lines[0].container) == (["one", "", "twö", "unfinished"], "done", "app")


def test_in_asyncio(stage):
    version, once = with_history(stage), {"timeout_seconds": 3}
    maps = ("list_namespaced_config_map", stage.namespace)
    assert len(alike_in_asyncio(stage.kubeconfig, *maps, resource_version=version, **once)) == 4
    assert len(alike_in_asyncio(stage.kubeconfig, *maps, label_selector="app=web", **once)) == 1
    assert alike_in_asyncio(stage.powerless(), *maps)[0][1] == 403
    assert len(alike_in_asyncio(stage.kubeconfig, *maps, timeout_seconds=60, _request_timeout=3)) == 3


def test_what_would_be_dropped_is_refused(stage):
    api = api_of(stage.kubeconfig)
    with pytest.raises(kube_vigil.InvalidInputError, match="resourceVersionMatch|sendInitialEvents"):
        initial = {"send_initial_events": True, "resource_version_match": "NotOlderThan"}
        next(Watch().stream(api.list_namespaced_config_map, stage.namespace, **initial))
    api.api_client.set_default_header("X-Tenant", "a")
    with pytest.raises(kube_vigil.InvalidInputError, match="x-tenant"):
        next(Watch().stream(api.list_namespaced_config_map, stage.namespace))


def test_the_user_is_that_of_the_function(stage):
    api = api_of(stage.kubeconfig)
    api.api_client.set_default_header("Impersonate-User", "nobody")
    assert len(alike(api.list_namespaced_config_map, stage.namespace)) == 1


def test_it_comes_through_a_silent_drop_and_an_outage_with_new_credentials_and_stops(stage):
    stage.create("a")
    api, watch, seen = api_of(stage.kubeconfig), Watch(max_staleness=5), []
    stream = watch.stream(api.list_namespaced_config_map, stage.namespace)
    loop = threading.Thread(target=lambda: seen.extend(name_of(event) for event in stream), daemon=True)
    loop.start()
    until(lambda: seen)
    stage.link.freeze()
    stage.delete("a")
    until(lambda: len(seen) == 2)

    configuration = api.api_client.configuration
    good = configuration.api_key
    configuration.refresh_api_key_hook, configuration.api_key = None, dict.fromkeys(good, "Bearer wrong")
    stage.link.cut()
    # The credentials are asked for every few seconds while the watch fails.
    until(lambda: watch.health().state == "stale")
    time.sleep(4)
    stage.link.heal()
    until(lambda: watch.health().last_error.status == 401)
    configuration.api_key = good
    stage.create("b")
    until(lambda: len(seen) == 3)
    watch.stop()
    loop.join(PATIENCE)
    assert (seen, loop.is_alive()) == (["ADDED a", "DELETED a", "ADDED b"], False)


def test_it_comes_through_a_silent_drop_in_asyncio(stage):
    stage.create("a")

    async def test():
        async with await kubernetes_asyncio.config.new_client_from_config(stage.kubeconfig) as connection:
            maps = kubernetes_asyncio.client.CoreV1Api(connection).list_namespaced_config_map
            async with kube_vigil.kubernetes_asyncio.Watch().stream(maps, stage.namespace) as watch:
                assert name_of(await watch.next()) == "ADDED a"
                stage.link.freeze()
                stage.delete("a")
                assert name_of(await watch.next()) == "DELETED a"
                asyncio.get_running_loop().call_later(0.1, watch.stop)
                assert [event async for event in watch] == []

    asyncio.run(asyncio.wait_for(test(), PATIENCE))


def test_a_server_that_never_answers_holds_up_no_timeout(stage):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        stage.settings["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{mute.getsockname()[1]}"
        api = api_of(stage.write_kubeconfig("mute", "unused"))
        events, _ = collect(Watch(), api.list_namespace, timeout_seconds=1)
    assert events == [urllib3.exceptions.ProtocolError]


def test_tls_is_as_the_client_was_made(stage):
    configuration = client.Configuration()
    config.load_kube_config(stage.kubeconfig, client_configuration=configuration)
    configuration.ssl_ca_cert = None
    api = client.CoreV1Api(client.ApiClient(configuration))
    api.api_client.configuration.verify_ssl = False
    assert alike(api.list_namespace, timeout_seconds=1) == [urllib3.exceptions.MaxRetryError]


def test_an_asyncio_watch_is_used_again_and_closed_from_another_task(stage):
    stage.create("a")

    async def test():
        async with await kubernetes_asyncio.config.new_client_from_config(stage.kubeconfig) as connection:
            maps = kubernetes_asyncio.client.CoreV1Api(connection).list_namespaced_config_map
            watch = kube_vigil.kubernetes_asyncio.Watch()
            for _ in range(2):
                watch.stop()
                assert name_of(await watch.stream(maps, stage.namespace).next()) == "ADDED a"
            waiting = asyncio.create_task(watch.next())
            await asyncio.sleep(0.1)
            await watch.close()
            with pytest.raises(aiohttp.ClientConnectionError):
                await waiting

    asyncio.run(asyncio.wait_for(test(), PATIENCE))
