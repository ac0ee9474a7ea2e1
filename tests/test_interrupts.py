"""Ctrl-C at every point of a capture, a fork and a wait."""

import contextlib
import gc
import itertools
import signal
import sys
import threading

import pytest

import cudaflow as cf
import kit
from cudaflow.locks import Lock
from cudaflow.runtime import rt
from kit import add, ints, read

GLOBAL_MODE = rt.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal


@pytest.fixture(autouse=True)
def default_handler():
    """A background job ignores SIGINT."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def run_with_interrupt(function, event_index):
    """Send SIGINT at that call or return in cudaflow. Return whether `function` got that far."""
    indices, was_sent = itertools.count(), []

    def profile(frame, event, arg):
        module = frame.f_globals.get("__name__", "")
        is_counted = module.startswith(("cudaflow", "contextlib")) and "simulator" not in module
        if is_counted and event in ("call", "c_return") and next(indices) == event_index:
            # Python discards what a finalizer or a closing generator raises.
            names = {f.f_code.co_name for f in iter_frames(frame)}
            if not names & {"__del__", "<genexpr>", "remove"}:
                sys.setprofile(None)
                was_sent.append(True)
                signal.raise_signal(signal.SIGINT)

    was_raised = False
    try:
        sys.setprofile(profile)
        function()
        sys.setprofile(None)
    except KeyboardInterrupt:
        was_raised = True
    finally:
        sys.setprofile(None)
    assert was_raised == bool(was_sent)
    return was_raised or next(indices) > event_index


def iter_frames(frame):
    while frame:
        yield frame
        frame = frame.f_back


def assert_thread_is_clean(stream, x):
    assert rt.cudaThreadExchangeStreamCaptureMode(GLOBAL_MODE)[1] == GLOBAL_MODE
    assert rt.cudaGetDevice()[1] == 0
    assert gc.isenabled()
    assert stream.capture_info.status == "none"
    with stream.fork(2) as (branch, _):
        branch.fill(x, 5)
    assert read(x) == 5


def capture_fill(stream, other, x):
    with stream.capture():
        stream.fill(x, 1)


def capture_branches(stream, other, x):
    with stream.capture(), stream.fork(2) as (a, b), a.current():
        a.launch(add(x))
        other.wait(b)
        other.launch(add(x))
        b.wait(other)


def capture_conditionals(stream, other, x):
    with stream.capture(), stream.while_(x) as loop, loop.switch(x, 2) as switch:
        with switch.case(1) as body:
            body.fill(x, 0)


def fork_eagerly(stream, other, x):
    with stream.fork(1) as (branch,), cf.thread_capture_mode("relaxed"):
        branch.fill(x, 1)


@pytest.mark.parametrize(
    ("scenario", "stride"),
    [(capture_fill, 3), (capture_branches, 13), (capture_conditionals, 37), (fork_eagerly, 3)],
)
def test_interrupt_in_block_leaves_streams_usable(stream, other, scenario, stride):
    x = ints(0)
    scenario(stream, other, x)
    for event_index in itertools.count(0, stride):
        was_reached = run_with_interrupt(lambda: scenario(stream, other, x), event_index)
        assert_thread_is_clean(stream, x)
        assert other.capture_info.status == "none"
        if not was_reached:
            break
    assert event_index > 50


def test_interrupted_capture_leaves_existing_graph_usable_from_other_threads(stream, graph):
    def capture_into_graph():
        with stream.capture(into=graph):
            stream.launch(add(x))
            stream.launch(add(x))

    x = ints(0)
    for event_index in itertools.count(0, 5):
        was_reached = run_with_interrupt(capture_into_graph, event_index)
        assert kit.in_thread(lambda: len(graph.nodes)) % 2 == 0
        if not was_reached:
            break
    assert event_index > 50


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("device", [0, pytest.param(1, marks=pytest.mark.two_devices)])
def test_interrupt_in_wait_restores_device_and_capture_mode(stream, device, is_shared):
    def wait():
        with contextlib.suppress(cf.WaitTimeoutError):
            waited.synchronize(timeout=0)
        assert not waited.done
        assert not event.done

    x, waited = ints(0), cf.Stream(device=device)
    if is_shared:
        assert waited.handle
    assert_thread_is_clean(stream, x)
    with kit.held(waited):
        event = waited.record()
        for event_index in itertools.count():
            was_reached = run_with_interrupt(wait, event_index)
            assert rt.cudaThreadExchangeStreamCaptureMode(GLOBAL_MODE)[1] == GLOBAL_MODE
            assert rt.cudaGetDevice()[1] == 0
            if not was_reached:
                break
    waited.synchronize(timeout=20)
    assert event_index > 30


def test_wait_inside_block_is_interrupted_at_once(stream, other, monkeypatch):
    monkeypatch.setattr("cudaflow.interrupts._MAX_DEFERRAL_SECONDS", 60)
    with kit.held(other), pytest.raises(KeyboardInterrupt), stream.fork(1):
        threading.Timer(0.02, signal.raise_signal, (signal.SIGINT,)).start()
        other.synchronize(timeout=10)


def test_handler_that_does_not_raise_is_called_once(stream):
    calls, x = [], ints(0)
    signal.signal(signal.SIGINT, lambda *_: calls.append(True))
    with stream.capture():
        stream.fill(x, 1)
        signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    assert calls == [True]


def test_lock_is_released_after_real_signals():
    lock, previous = Lock(), signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        for _ in range(100):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_VIRTUAL, 1e-4)
                while True:
                    with lock:
                        pass
            assert lock.acquire(blocking=False)
            lock.release()
    finally:
        signal.signal(signal.SIGVTALRM, previous)


def test_interrupt_in_finalizer_is_not_lost(monkeypatch):
    def destroy_and_interrupt(handle):
        result = destroy(handle)
        signal.raise_signal(signal.SIGINT)
        return result

    destroy, event = rt.cudaEventDestroy, cf.Event()
    with pytest.raises(KeyboardInterrupt), monkeypatch.context() as patch:
        patch.setattr(rt, "cudaEventDestroy", destroy_and_interrupt)
        event.close()
        assert event.closed
