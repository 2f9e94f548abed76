"""Forks, signals, greenlets and the interpreter's exit. A hang ends at `run`'s timeout."""

import textwrap

CYCLES = 200
LONG = 600


def test_each_forked_child_has_its_own_watches_and_leaves_the_parents_alone(stage):
    stage.create("a")
    script = f"""
        import os, sys, threading, warnings, kube_vigil
        warnings.simplefilter("ignore", DeprecationWarning)
        maps, watch = kube_vigil.cache("cm"), kube_vigil.watch("cm")
        handling = kube_vigil.handle("cm", lambda change: None)
        def keep_busy():
            while True:
                kube_vigil.cache("cm", context="test").catch_up()
        threading.Thread(target=keep_busy, daemon=True).start()
        for _ in range({CYCLES}):
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                continue
            for use in (maps.list, watch.__next__, watch.health, handling.wait):
                try:
                    use()
                    sys.exit("it did not raise")
                except kube_vigil.ClosedError as error:
                    assert "forked" in str(error)
            maps.close(), handling.close()
            del maps, watch
            assert len(kube_vigil.cache("cm")) == 1
            sys.exit()
        maps.catch_up()
        print(len(maps), next(watch).type, maps.health().failures_in_a_row, handling.is_leader)
    """
    assert stage.run(script, LONG) == "1 ADDED 0 True\n"


def test_ctrl_c_ends_every_wait(stage):
    script = f"""
        import os, random, signal, threading, kube_vigil
        from kubernetes import client, config
        from kube_vigil.kubernetes import Watch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        config.load_kube_config()
        maps, watch, handling = kube_vigil.cache("cm"), kube_vigil.watch("cm"), kube_vigil.handle("cm", print)
        list_maps = client.CoreV1Api().list_namespaced_config_map
        list_maps("{stage.namespace}")
        waits = [
            lambda: list(watch),
            lambda: list(maps.events()),
            lambda: kube_vigil.wait_until("cm", "create", name="never"),
            lambda: kube_vigil.cache("nothings.example.com"),
            lambda: list(kube_vigil.logs("pods", label_selector="a=b", follow=True)),
            lambda: list(Watch().stream(list_maps, "{stage.namespace}")),
            handling.wait,
        ]
        kube_vigil._log.logger.disabled = True
        random.seed(1)
        interrupted = 0
        for cycle in range({CYCLES}):
            try:
                threading.Timer(0.002 + random.random() * 0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
                waits[cycle % len(waits)]()
            except KeyboardInterrupt:
                interrupted += 1
        maps.catch_up()
        print(interrupted, watch.health().state)
    """
    assert stage.run(script, LONG) == f"{CYCLES} live\n"


def test_the_interpreter_exits_with_watches_open(stage):
    stage.create("a")
    script = """
        import random, threading, time, kube_vigil
        maps, watch, starting = kube_vigil.cache("cm"), kube_vigil.watch("cm"), kube_vigil.watch("pods")
        def read():
            while True:
                try:
                    maps.list(), maps.get("elsewhere", "a")
                except ValueError:
                    pass
        for work in (read, lambda: list(watch)):
            threading.Thread(target=work, daemon=True).start()
        if random.random() < 0.5:
            kube_vigil.handle("cm", lambda change: time.sleep(1000))
        print("leaving")
    """
    assert {stage.run(script) for _ in range(CYCLES)} == {"leaving\n"}


def test_a_blocked_wait_stops_no_other_greenlet_or_thread(stage):
    script = """
        import threading, time, kube_vigil
        watch, ticks = kube_vigil.watch("cm"), []
        def tick():
            for _ in range(20):
                ticks.append(time.sleep(0.01))
            watch.close()
        threading.Thread(target=tick).start()
        print([event.type for event in watch if event.object], len(ticks))
    """
    for prelude in ("", "from gevent import monkey; monkey.patch_all()"):
        assert stage.run(prelude + textwrap.dedent(script)) == "[] 20\n"


def test_two_forks_at_once_pause_the_watches_once(stage):
    script = """
        import kube_vigil
        from kube_vigil import _native
        maps = kube_vigil.cache("cm")
        for _ in range(100):
            _native.pause()
        for _ in range(100):
            _native.resume()
        maps.catch_up()
    """
    assert stage.run(script) == ""


def test_a_signal_handler_stops_a_handler_under_gevent(stage):
    script = """
        from gevent import monkey; monkey.patch_all()
        import signal, kube_vigil
        handling = kube_vigil.handle("cm", print)
        signal.signal(signal.SIGALRM, lambda *_: handling.stop())
        signal.alarm(1)
        print(handling.wait())
    """
    assert stage.run(script) == "True\n"


def test_ctrl_c_at_any_moment_loses_no_event(stage):
    for number in range(20):
        stage.create(f"map-{number}")
    script = f"""
        import random, signal, kube_vigil
        def interrupt(_, frame):
            if frame.f_code.co_name != "<module>":
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        random.seed(1)
        maps, counts, interrupted = kube_vigil.cache("cm"), set(), 0
        for _ in range({CYCLES}):
            events, seen = maps.events(), []
            while "SYNCED" not in seen:
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 5e-4))
                    for event in events:
                        seen.append(event.type)
                        if event.type == "SYNCED":
                            break
                except KeyboardInterrupt:
                    interrupted += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            counts.add(len(seen))
        print(counts, interrupted > 0)
    """
    assert stage.run(script) == "{21} True\n"
