import asyncio

import kube_vigil
import pytest
from conftest import PATIENCE, summary, until
from kube_vigil import aio


def run(test):
    asyncio.run(asyncio.wait_for(test(), 2 * PATIENCE))


def test_a_watch_loses_nothing_to_cancellations_and_serves_two_tasks(stage):
    names = [f"map-{number}" for number in range(100)]

    async def test():
        async with aio.watch("cm") as watch:
            assert (await anext(watch)).type == "SYNCED"
            writing = asyncio.create_task(asyncio.to_thread(lambda: [stage.create(name) for name in names]))
            seen, cancelled = [], 0
            while len(seen) < len(names):
                step = asyncio.create_task(anext(watch))
                await asyncio.sleep(0.001)
                cancelled += step.cancel()
                [event] = await asyncio.gather(step, return_exceptions=True)
                seen += [summary(event)] if isinstance(event, kube_vigil.Event) else []
            await writing
            assert (seen, cancelled > 0) == ([f"ADDED {name}" for name in names], True)
            both = asyncio.gather(anext(watch), anext(watch, None))
            stage.delete("map-0")
            asyncio.get_running_loop().call_later(0.5, stage.delete, "map-1")
            assert [summary(event) for event in await both] == ["DELETED map-0", "DELETED map-1"]
        assert [event async for event in watch] == []

    run(test)


def test_a_cache_and_a_wait(stage):
    async def test():
        async with aio.cache("cm") as maps:
            waiting = asyncio.create_task(aio.wait_until("cm", "create", name="a"))
            stage.create("a")
            await maps.catch_up()
            assert await waiting == [maps.get(stage.namespace, "a")]
            assert summary(await anext(maps.events())) == "ADDED a"
        with pytest.raises(kube_vigil.ClosedError):
            maps.list()
        assert len(await asyncio.create_task(aio.cache("cm"))) == 1

    run(test)


def test_a_cancelled_start_or_wait_leaves_no_connection(stage):
    async def test():
        for work in (aio.wait_until("cm", "create", name="never"), aio.cache("nothings.example.com")):
            task = asyncio.create_task(work)
            await asyncio.to_thread(until, lambda: stage.link.open)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(until, lambda: not stage.link.open)

    run(test)


def test_a_handler_is_retried_runs_side_by_side_and_is_awaited_at_the_close(stage):
    stage.create("a")
    stage.create("b")

    async def test():
        tried, done, both_run = [], [], asyncio.Event()

        async def handler(change):
            tried.append(summary(change))
            if tried.count(summary(change)) == 1:
                raise RuntimeError
            if len(tried) == 4:
                both_run.set()
            await both_run.wait()
            await asyncio.sleep(0.2)
            done.append(summary(change))

        async with aio.handle("cm", handler, concurrency=2) as handling:
            await both_run.wait()
        await handling.wait()
        assert sorted(done) == ["ADDED a", "ADDED b"]

    run(test)


def test_a_call_is_cancelled_when_its_term_ends(stage):
    stage.create("a")

    async def test():
        tasks = asyncio.Queue()

        async def handler(change):
            tasks.put_nowait(asyncio.current_task())
            await asyncio.Event().wait()

        async with aio.handle("cm", handler, leader_elect="lead") as handling:
            running = await tasks.get()
            stage.link.cut()
            await asyncio.wait([running])
            assert (running.cancelled(), handling.is_leader) == (True, False)

    run(test)


def test_a_cancelled_block_cancels_its_calls(stage):
    stage.create("a")

    async def test():
        calls = asyncio.Queue()

        async def handler(change):
            calls.put_nowait(asyncio.current_task())
            await asyncio.Event().wait()

        async def block():
            async with aio.handle("cm", handler) as handling:
                await handling.wait()

        task = asyncio.create_task(block())
        running = await calls.get()
        task.cancel()
        await asyncio.wait([task])
        assert (task.cancelled(), running.cancelled()) == (True, True)

    run(test)
