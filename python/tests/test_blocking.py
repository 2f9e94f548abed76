import logging
import pickle
import queue
import subprocess
import sys
import threading
from datetime import timedelta
from pathlib import Path

import kube_vigil
import pytest
from conftest import PATIENCE, summary, until
from kubernetes import client


def test_a_watch_comes_through_a_cut_and_tells_the_log(stage, caplog):
    caplog.set_level(logging.WARNING, "kube_vigil")
    stage.create("old")
    with kube_vigil.watch("cm") as watch:
        assert [summary(next(watch)), summary(next(watch))] == ["ADDED old", "SYNCED"]
        stage.link.cut()
        stage.delete("old")
        stage.create("new")
        until(lambda: any("configmaps" in record.getMessage() for record in caplog.records))
        assert isinstance(until(lambda: watch.health().last_error), kube_vigil.NetworkError)
        stage.link.heal()
        deleted, added = next(watch), next(watch)
        assert (summary(deleted), deleted.inferred, added.object["data"]) == ("DELETED old", False, {"value": "first"})
    assert (list(watch), watch.health().state) == ([], "ended")


def test_a_close_from_another_thread_ends_every_loop_and_dropping_closes_too(stage):
    watch = kube_vigil.watch("cm")
    assert next(watch).type == "SYNCED"
    loops = [threading.Thread(target=list, args=[watch]) for _ in range(3)]
    for loop in loops:
        loop.start()
    watch.close()
    until(lambda: not any(loop.is_alive() for loop in loops))

    for _ in kube_vigil.watch("cm"):
        break
    assert len(kube_vigil.cache("cm")) == 0
    until(lambda: not stage.link.open)


def test_a_cache_reads_and_refuses_while_stale(stage):
    stage.create("a", app="web")
    with kube_vigil.cache("cm", max_staleness=timedelta(seconds=5), indexes={"value": "{.data.value}"}) as maps:
        stage.create("b")
        stage.set("b", "second")
        maps.catch_up()
        maps.get(stage.namespace, "a")["data"].clear()
        assert maps.fresh(PATIENCE).get(stage.namespace, "a")["data"] == {"value": "first"}
        assert (len(maps), maps.get(stage.namespace, "none")) == (2, None)
        found = maps.list(label_selector="app=web") + maps.by_index("value", "second")
        assert [it["metadata"]["name"] for it in found] == ["a", "b"]
        with pytest.raises(ValueError, match="default"):
            maps.get("default", "a")

        stage.link.cut()
        until(lambda: maps.health().state == "stale")
        for read in (maps.list, maps.fresh, maps.__len__, lambda: maps.get(stage.namespace, "a")):
            with pytest.raises(kube_vigil.StaleError):
                read()
        with pytest.raises(TimeoutError):
            maps.catch_up(0.1)
        assert len(maps.last_known()) == 2
        stage.link.heal()
        maps.catch_up(PATIENCE)
    with pytest.raises(kube_vigil.ClosedError):
        maps.list()


def test_a_cache_has_events_and_namespaces_that_change(stage):
    stage.create("a")
    with kube_vigil.cache("cm", namespaces={stage.namespace}) as maps:
        with maps.events() as first:
            assert summary(next(first)) == "ADDED a"
        events = maps.events(with_old=True)
        assert [summary(next(events)), summary(next(events))] == ["ADDED a", "SYNCED"]
        stage.set("a", "second")
        changed = next(events)
        assert (changed.old["data"], changed.object["data"]) == ({"value": "first"}, {"value": "second"})
        maps.set_namespaces([])
        left = next(events)
        assert (summary(left), left.inferred, list(first)) == ("DELETED a", True, [])
    assert list(events) == []


def test_waits(stage):
    stage.create("a")
    threading.Timer(0.2, stage.set, ["a", "second"]).start()
    [met] = kube_vigil.wait_until("cm", "jsonpath={.data.value}=second", name="a", timeout=None)
    assert met["data"] == {"value": "second"}
    with pytest.raises(kube_vigil.WaitFailedError) as failed:
        kube_vigil.wait_until("cm", "delete", name="a", fail_on=["jsonpath={.data.value}=second"])
    copy = pickle.loads(pickle.dumps(failed.value))
    assert (copy.kind, copy.objects[0]["name"], str(copy)) == ("WaitFailed", "a", str(failed.value))

    manifest = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"value": "second"}}
    file = Path(stage.directory, "a.yaml")
    file.write_text(str(manifest))
    assert [len(kube_vigil.wait_until(it, "ready", timeout=PATIENCE)) for it in (manifest, [manifest], file)] == [1] * 3
    with pytest.raises(kube_vigil.TimedOutError, match="ConfigMap b"):
        kube_vigil.wait_until({**manifest, "metadata": {"name": "b"}}, "ready", timeout=0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"labelSelector": "a=b"}, "unknown option labelSelector"),
        ({"name": None}, "name cannot be None"),
        ({"max_staleness": "30"}, "max_staleness must be seconds"),
        ({"max_staleness": float("nan")}, "max_staleness must be seconds"),
        ({"give_up_after": timedelta(seconds=-1)}, "give_up_after must be seconds"),
        ({"namespaces": "default"}, "namespaces: "),
        ({"namespace": "a", "all_namespaces": True}, "not both"),
        ({"name": object()}, "type object"),
        ({"label_selector": "a=("}, "selector"),
    ],
)
def test_a_mistaken_option_is_refused(stage, options, words):
    with pytest.raises(kube_vigil.InvalidInputError, match=words):
        kube_vigil.cache("cm", **options)


def test_errors_have_their_class(stage):
    with pytest.raises(kube_vigil.ConfigError):
        next(kube_vigil.watch("cm", kubeconfig=stage.directory / "missing"))
    for kind, options, status in [("nonsense", {}, 404), ("cm", {"kubeconfig": stage.powerless()}, 403)]:
        with pytest.raises(kube_vigil.ApiError) as refused:
            next(kube_vigil.watch(kind, **options))
        assert refused.value.status == status


def test_a_handler_is_called_again_until_it_succeeds_and_resumes_from_its_checkpoint(stage, caplog):
    stage.create("a")
    calls, checkpoint = queue.Queue(), stage.directory / "state"
    faults = [ZeroDivisionError(), SystemExit()]

    def handler(change):
        calls.put(summary(change))
        if faults:
            raise faults.pop()

    with kube_vigil.handle("cm", handler, checkpoint=checkpoint) as handling:
        until(lambda: handling.is_synced)
        assert (list(calls.queue), handling.is_leader, handling.wait(0.01)) == (["ADDED a"] * 3, True, False)
    assert (handling.wait(), handling.is_leader, "ZeroDivisionError" in caplog.text) == (True, False, True)

    stage.delete("a")
    calls, started = queue.Queue(), queue.Queue()

    def close_at_once(change):
        calls.put(summary(change))
        started.get().close()

    handling = kube_vigil.handle("cm", close_at_once, checkpoint=checkpoint)
    started.put(handling)
    assert (handling.wait(PATIENCE), list(calls.queue)) == (True, ["DELETED a"])


def test_a_handler_that_would_do_nothing_is_refused(stage):
    async def coroutine(change):
        pass

    def generator(change):
        yield

    for handler in (coroutine, generator, None):
        with pytest.raises(kube_vigil.InvalidInputError):
            kube_vigil.handle("cm", handler)
    stage.create("a")
    tried = threading.Event()
    handling = kube_vigil.handle("cm", lambda change: tried.set() or generator(change))
    assert tried.wait(PATIENCE)
    with pytest.raises(kube_vigil.GapError):
        handling.close()


def test_a_call_is_cancelled_when_its_term_ends(stage):
    stage.create("a")
    calls = queue.Queue()
    with kube_vigil.handle("cm", lambda it: calls.put(it) or it.cancelled.wait(), leader_elect="lead") as handling:
        running = calls.get(timeout=PATIENCE)
        stage.link.cut()
        assert (running.cancelled.wait(PATIENCE), handling.is_leader) == (True, False)
        stage.link.heal()
        again = calls.get(timeout=PATIENCE)
        assert summary(again) == "ADDED a"
        threading.Timer(0.2, again.cancelled.set).start()


def test_the_wheel_has_the_command_and_its_types():
    package = Path(kube_vigil.__file__).parent
    assert (package / "py.typed").exists()
    assert "kubectl" in subprocess.check_output([package.parent / "bin/kubectl-vigil", "--version"], text=True)


def test_several_threads_share_a_watch(stage):
    watch, all_busy = kube_vigil.watch("cm"), threading.Barrier(4, timeout=PATIENCE)
    assert next(watch).type == "SYNCED"
    for number in range(3):
        threading.Thread(target=lambda: (next(watch), all_busy.wait()), daemon=True).start()
        threading.Timer(0.2 * (number + 1), stage.create, [f"map-{number}"]).start()
    all_busy.wait()


def test_ctrl_c_in_a_handlers_block_cancels_its_calls(stage):
    stage.create("a")
    calls = queue.Queue()
    with pytest.raises(KeyboardInterrupt), kube_vigil.handle("cm", lambda it: calls.put(it) or it.cancelled.wait()):
        running = calls.get(timeout=PATIENCE)
        raise KeyboardInterrupt
    assert running.cancelled.is_set()


def test_an_object_too_deep_for_python_holds_up_no_other(stage, caplog):
    group, deep, limit = stage.define("Namespaced"), {}, sys.getrecursionlimit()
    for _ in range(limit):
        deep = {"a": deep}
    create = client.CustomObjectsApi(stage.api.api_client).create_namespaced_custom_object
    sys.setrecursionlimit(5 * limit)
    for name, spec in [("a", deep), ("b", {})]:
        thing = {"apiVersion": f"{group}/v1", "kind": "Thing", "metadata": {"name": name}, "spec": spec}
        create(group, "v1", stage.namespace, "things", thing)
    sys.setrecursionlimit(limit)

    with kube_vigil.watch(f"things.{group}") as watch:
        outcomes = set()
        for _ in range(3):
            try:
                outcomes.add(summary(next(watch)))
            except RecursionError:
                outcomes.add("too deep")
        assert outcomes == {"too deep", "ADDED b", "SYNCED"}

    calls = queue.Queue()
    handling = kube_vigil.handle(f"things.{group}", calls.put)
    assert summary(calls.get(timeout=PATIENCE)) == "ADDED b"
    until(lambda: "nests too deeply" in caplog.text)
    with pytest.raises(kube_vigil.GapError):
        handling.close()


def test_a_failed_watch_raises_again_and_never_seems_to_end_well(stage):
    watch = kube_vigil.watch("cm", field_selector="nope=1")
    for _ in range(2):
        with pytest.raises(kube_vigil.Error, match="nope"):
            next(watch)


def test_ctrl_c_cancels_a_call_that_is_just_starting(stage, monkeypatch):
    starting, cancelled, start = threading.Event(), queue.Queue(), kube_vigil.Handling._start

    def start_late(handling, *call):
        starting.set()
        until(lambda: handling._is_cancelled)
        start(handling, *call)

    monkeypatch.setattr(kube_vigil.Handling, "_start", start_late)
    stage.create("a")
    with pytest.raises(KeyboardInterrupt), kube_vigil.handle("cm", lambda call: cancelled.put(call.cancelled.is_set())):
        assert starting.wait(PATIENCE)
        raise KeyboardInterrupt
    assert cancelled.get(timeout=PATIENCE)
