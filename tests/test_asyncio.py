import asyncio
import threading

import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import rt
from kit import add, held, ints, read
from ledger import ledger

each_awaitable = pytest.mark.parametrize("of", [lambda stream: stream, cf.Stream.record])


async def wait(awaitable):
    await awaitable


@each_awaitable
@pytest.mark.parametrize("seconds", [0, 0.03])
def test_awaiting_ends_with_the_work(stream, of, seconds):
    async def main():
        stream.delay(seconds)
        await of(stream)
        assert stream.done

    asyncio.run(main())


@each_awaitable
def test_the_loop_runs_meanwhile_and_a_timeout_keeps_the_buffers(stream, of):
    async def main():
        out, scratch = ints(0), ints(7)
        address = scratch.handle
        with held(stream), scratch:
            stream.copy(out, scratch)
            scratch.close()
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.03):
                    await of(stream)
            assert ledger.holds(address)
        await of(stream)
        assert read(out) == 7

    asyncio.run(main())


def test_waits_end_in_their_own_time(stream, other):
    async def main():
        first = stream.record()
        with held(stream):
            slow = [asyncio.ensure_future(of) for of in (stream, stream.record(), stream.record())]
            await asyncio.sleep(0.01)
            slow.pop(1).cancel()
            other.delay(0.02)
            await asyncio.gather(other, other.record(), first)
            assert not any(task.done() for task in slow)
        await asyncio.gather(*slow)

    other.delay(0)
    asyncio.run(main())


@each_awaitable
def test_a_wait_covers_only_the_work_before_it(stream, of):
    async def main():
        stream.delay(0.02)
        task = asyncio.ensure_future(of(stream))
        await asyncio.sleep(0)
        with held(stream):
            await asyncio.wait_for(task, 10)
            assert not stream.done

    kit.kernel("add"), kit.kernel("digit")
    asyncio.run(main())


def test_an_event_that_is_recorded_again_holds_up_no_earlier_wait(stream, other):
    async def main():
        stream.delay(0.02)
        event = stream.record()
        tasks = asyncio.gather(wait(event), wait(stream.record()))
        await asyncio.sleep(0.005)
        with held(other):
            other.record(event)
            await asyncio.wait_for(tasks, 10)
            assert stream.done

    kit.kernel("add"), kit.kernel("digit")
    asyncio.run(main())


def test_a_thousand_waits_need_no_thread_no_callback_and_few_polls(stream, monkeypatch):
    async def main():
        threads = threading.active_count()
        with held(stream):
            monkeypatch.delattr(rt, "cudaLaunchHostFunc")
            waits = asyncio.gather(*(stream.record() for _ in range(1000)))
            for _ in range(5):
                await asyncio.sleep(0.005)
            monkeypatch.setattr(rt, "cudaEventQuery", lambda e: polls.append(e) or query(e))
            await asyncio.sleep(0.05)
            assert 0 < len(polls) < 500
            assert threading.active_count() == threads
        await waits

    polls, query = [], rt.cudaEventQuery
    asyncio.run(main())


def test_several_loops_in_several_threads_await_one_stream(stream):
    async def main():
        for _ in range(10):
            stream.delay(0.001)
            stream.launch(add(x))
            await asyncio.gather(stream, stream.record())

    x = ints(0)
    kit.in_threads(4, lambda: asyncio.run(main()))
    assert stream.done
    assert read(x) == 40


def test_async_with_awaits_the_work_and_closes():
    async def main():
        calls = []
        async with cf.Stream() as stream, cf.Event() as event, ints(0) as x:
            stream.delay(0.01)
            stream.call(lambda: calls.append(1))
        assert (calls, stream.closed, event.closed, x.closed) == ([1], True, True, True)
        with held(stream := cf.Stream()), pytest.raises(KeyError):
            async with stream:
                raise KeyError
        assert stream.closed

    asyncio.run(main())


@each_awaitable
def test_a_callbacks_exception_reaches_the_awaiter(stream, of):
    stream.call(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        asyncio.run(wait(of(stream)))


def test_a_failure_reaches_every_awaiter(stream, monkeypatch):
    async def main():
        with held(stream):
            waits = asyncio.gather(stream.record(), stream.record(), return_exceptions=True)
            await asyncio.sleep(0.01)
            with monkeypatch.context() as patch:
                dead = rt.cudaError_t.cudaErrorIllegalAddress
                patch.setattr(rt, "cudaEventQuery", lambda event: (dead,))
                assert list(map(type, await waits)) == [cf.FatalDeviceError] * 2

    asyncio.run(main())


def test_in_a_capture_awaiting_is_refused_but_other_tasks_and_threads_go_on(stream, other):
    async def main():
        x = ints(0)
        other.delay(0.02)
        earlier = asyncio.ensure_future(other)
        with stream.capture("global") as capture:
            stream.launch(add(x))
            for awaitable in stream, other:
                with pytest.raises(cf.CaptureError, match="Cannot await"):
                    await awaitable
            await earlier
            await asyncio.to_thread(lambda: asyncio.run(wait(other.record())))
        kit.run(capture.graph, stream)
        assert read(x) == 1

    asyncio.run(main())


def test_a_callbacks_exception_goes_to_the_task_that_queued_it():
    async def request(callback, seconds):
        stream = cf.Stream()
        stream.call(callback)
        stream.delay(seconds)
        await stream

    async def main():
        requests = request(lambda: 1 / 0, 0.05), request(int, 0.02)
        return await asyncio.gather(*requests, return_exceptions=True)

    cf.Stream().delay(0)
    assert list(map(type, asyncio.run(main()))) == [ZeroDivisionError, type(None)]
