"""Host callbacks: their arguments, their threads, and where their exceptions go."""

import asyncio
import functools
import gc
import threading

import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import rt
from kit import ints, read


def generate_values():
    yield


async def generate_async_values():
    yield


class GeneratorCallable:
    def __call__(self):
        yield


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda status: None, "missing a required argument: 'status'"),
        (lambda *, status: None, "missing a required .*argument: 'status'"),
        (functools.partial(lambda a, b: None, 1), "missing a required argument: 'b'"),
        ([].append, "missing a required .*argument"),
        (generate_values, "generator"),
        (functools.partial(generate_values), "generator"),
        (generate_async_values, "generator"),
        (GeneratorCallable(), "generator"),
    ],
)
def test_call_rejects_function_whose_body_would_not_run(stream, graph, function, message):
    for add_call in stream.call, graph.add_call, graph.add_call(int).update:
        with pytest.raises(TypeError, match=message):
            add_call(function)


def test_call_accepts_defaults_and_decorators_that_supply_arguments(stream):
    values = []

    @functools.wraps(lambda value: None)
    def decorated():
        values.append(2)

    for function in lambda value=1: values.append(value), decorated, dict:
        stream.call(function)
    stream.synchronize()
    assert values == [1, 2]


def test_finalizer_in_callback_can_call_cuda(stream, other):
    class PinnedTensor:
        """Like PyTorch's, whose finalizer records an event and aborts if that fails."""

        def __del__(self):
            codes.append(int(rt.cudaEventRecord(event_handle, stream_handle)[0]))

    event, codes = cf.Event(), []
    event_handle, stream_handle = event.handle, other.handle
    stream.call([PinnedTensor()].clear)
    stream.synchronize()
    assert codes == [0]


@pytest.mark.parametrize("is_enabled", [True, False])
def test_automatic_collection_is_paused_in_callbacks_and_captures(stream, is_enabled):
    states = []
    assert kit.eventually(gc.isenabled)
    gc.enable() if is_enabled else gc.disable()
    try:
        with stream.capture() as capture:
            stream.call(lambda: states.append(gc.isenabled()))
            states.append(gc.isenabled())
        states.append(gc.isenabled())
        kit.run(capture.graph, stream)
        assert kit.eventually(lambda: gc.isenabled() == is_enabled)
    finally:
        gc.enable()
    assert states == [False, is_enabled, False]


@pytest.mark.parametrize("mode", ["thread_local", "global"])
def test_explicit_collection_keeps_capture_valid(stream, mode):
    class ForeignBuffer:
        def __init__(self):
            self.cycle, self.address = self, rt.cudaMalloc(4)[1]

        def __del__(self):
            codes.append(int(rt.cudaFree(self.address)[0]))

    x, codes, buffers = ints(0), [], [ForeignBuffer()]
    with stream.capture(mode) as capture:
        buffers.clear()
        gc.collect()
        stream.fill(x, 3)
    kit.run(capture.graph, stream)
    assert (codes, read(x)) == ([0], 3)


def raise_error():
    raise ZeroDivisionError


def test_exception_of_finished_task_stays_with_its_stream(stream, other):
    async def enqueue_callback():
        other.call(raise_error)
        return other.record()

    event, x = asyncio.run(enqueue_callback()), ints(0)
    assert kit.eventually(lambda: event.done)
    stream.fill(x, 1)
    stream.synchronize()
    assert read(x) == 1
    with pytest.raises(ZeroDivisionError):
        other.synchronize()


def test_exception_of_closed_stream_is_logged_and_skips_the_next_stream(caplog):
    def enqueue_callback():
        with cf.Stream() as stream:
            stream.call(raise_error)

    kit.in_thread(enqueue_callback)
    cf.ownership.drain()
    for stream in [cf.Stream() for _ in range(4)]:
        stream.synchronize()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
    caplog.clear()


def test_exception_that_no_wait_raised_is_logged_at_exit():
    done = kit.command("-c", "import cudaflow as cf; s = cf.Stream(); s.call(lambda: 1 / 0)")
    assert done.returncode == 0
    assert "never retrieved" in done.stderr
    assert "ZeroDivisionError" in done.stderr


@pytest.mark.parametrize("is_shared", [True, False])
def test_exception_goes_to_the_launch_that_raised_it(stream, other, graph, is_shared):
    should_raise, gate = [True], threading.Event()

    def raise_once():
        if should_raise and should_raise.pop():
            raise_error()

    graph.add_call(raise_once)
    first = graph.instantiate(upload=stream)
    second = first if is_shared else graph.instantiate(upload=other)
    stream.call(lambda: gate.wait(20))
    kit.in_thread(lambda: first.launch(stream))
    other.wait(stream)
    second.launch(other)
    gate.set()
    other.synchronize()
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()


def test_exception_goes_to_the_executable_that_ran_first(stream, other, graph):
    should_raise = [True]
    graph.add_call(lambda: should_raise and should_raise.pop() and raise_error())
    first, second = graph.instantiate(upload=stream), graph.instantiate(upload=other)
    stream.delay(0.2)
    kit.in_thread(lambda: first.launch(stream))
    second.launch(other)
    with pytest.raises(ZeroDivisionError):
        other.synchronize()
    stream.synchronize()


def test_callback_in_two_children_runs_twice(stream, graph):
    calls, child = [], cf.Graph()
    child.add_call(lambda: calls.append(True))
    graph.add_child(child, after=graph.add_child(child))
    kit.run(graph, stream, times=3)
    assert len(calls) == 6


def test_exception_in_fork_goes_to_the_forked_stream(stream):
    def enqueue_callback():
        with stream.fork(1) as (branch,), branch.fork(1) as (nested_branch,):
            nested_branch.call(raise_error)

    kit.in_thread(enqueue_callback)
    with pytest.raises(ZeroDivisionError):
        stream.synchronize()
