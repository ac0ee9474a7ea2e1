"""Streams and events, outside captures."""

import threading

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import add, digit, held, ints, read


def test_the_opening_example():
    x = cf.DeviceMemory.from_numpy(np.ones(1024, "f4"))
    y = cf.DeviceMemory(1024, "f4")
    with cf.Stream() as stream:
        with stream.capture() as capture:
            stream.fill(y, 0)
            stream.launch(kit.kernel("axpy"), y, x, 2.0, 1024, grid=4, block=256, label="scale")
        with capture.graph.instantiate() as step:
            step.launch(stream)
            assert read(y) == [2] * 1024
            step["scale"].args[2] = 3.0
            step.launch(stream)
            stream.synchronize()
    assert read(y) == [3] * 1024


def test_work_runs_in_order_with_earlier_launches_in_flight(stream):
    x = ints(0)
    with held(stream):
        for d in range(1, 10):
            stream.launch(digit(x, d))
        assert not stream.done
    assert read(x) == 123456789
    stream.synchronize()
    assert stream.done


def test_flags_id_and_priority():
    least, most = cf.Stream.priority_range()
    assert most < least
    plain, urgent = cf.Stream(), cf.Stream(priority=-1000, blocking=True)
    assert (plain.priority, plain.blocking) == (0, False)
    assert (urgent.priority, urgent.blocking) == (most, True)
    assert call("ask", "", rt.cudaStreamGetFlags, plain.handle) == rt.cudaStreamNonBlocking
    assert plain.id != urgent.id
    plain.copy_attributes_from(urgent)
    assert plain.priority == most


def test_a_blocking_stream_takes_turns_with_the_legacy_one():
    x, blocking, legacy = ints(0), cf.Stream(blocking=True), cf.Stream.legacy()
    for d, stream in enumerate((blocking, legacy, blocking), start=1):
        stream.launch(digit(x, d))
    assert read(x) == 123
    assert legacy.blocking
    assert legacy.handle == cf.Stream.wrap(0).handle == rt.cudaStreamLegacy


def test_each_thread_has_its_own_default_stream():
    x, mine = ints(0), cf.Stream.per_thread()

    def work():
        stream = cf.Stream.per_thread()
        with stream.capture() as capture:
            stream.launch(add(x))
            info = stream.capture_info
            stream.depend_on(None, replace=True)
            stream.launch(add(x))
        assert (info.status, len(info.dependencies), len(capture.graph.roots)) == ("active", 1, 2)
        kit.run(capture.graph, stream)
        return stream.id

    assert kit.in_thread(work) != work()
    assert read(x) == 4
    with pytest.raises(cf.OwnershipError, match="belongs to thread"):
        kit.in_thread(lambda: mine.launch(add(x)))


def test_a_wrapped_stream_is_borrowed():
    handle, x = call("create", "", rt.cudaStreamCreateWithPriority, 1, -1), ints(0)
    for given in handle, int(handle), np.uint64(int(handle)):
        with cf.Stream.wrap(given) as stream:
            stream.launch(add(x))
            stream.synchronize()
            assert (stream.handle, stream.priority, stream.blocking) == (int(handle), -1, False)
    assert read(x) == 3
    call("destroy", "", rt.cudaStreamDestroy, handle)
    with pytest.raises(TypeError, match="neither a CUDA stream nor a handle"):
        cf.Stream.wrap("stream")


def test_synchronize_covers_another_librarys_work(stream):
    pinned = cf.PinnedMemory.from_numpy(np.zeros(4, "u1"))
    view = np.asarray(pinned)
    stream.delay(0.01)
    call("fill", "", rt.cudaMemsetAsync, pinned.handle, 7, 4, stream.handle)
    stream.synchronize()
    assert view.tolist() == [7] * 4


@pytest.mark.parametrize("by_event", [True, False])
def test_one_stream_waits_for_another(stream, other, by_event):
    x = ints(0)
    with held(stream):
        stream.launch(digit(x, 1))
        other.wait(stream.record() if by_event else stream)
        other.launch(digit(x, 2))
        assert not other.done
    assert read(x) == 12


def test_a_fork_starts_after_its_parent_and_rejoins_it(stream):
    x = ints(0, 0, 0)
    for _ in range(2):
        stream.fill(x, 1)
        with stream.fork(3) as branches:
            for i, branch in enumerate(branches):
                branch.delay(0.002)
                branch.launch(digit(x[i : i + 1], i))
        stream.copy(result := ints(0, 0, 0), x)
        assert read(result) == [10, 11, 12]
        assert all(branch.closed for branch in branches)


def test_each_wait_for_a_stream_covers_only_the_work_before_it(stream, other):
    x, third = ints(0), cf.Stream()
    first, second = digit(x, 1), digit(x, 2)
    other.delay(0.01)
    other.launch(first)
    stream.wait(other)
    with held(other):
        third.wait(other)
        stream.launch(second)
        stream.synchronize(timeout=10)
        assert not third.done
    assert read(x) == 12


def test_a_delay_holds_up_its_own_stream_only(stream, other):
    x = ints(0)
    other.launch(add(x))
    with stream.timer() as timer:
        stream.delay(0.3)
    other.launch(add(x))
    other.synchronize()
    assert not stream.done
    assert timer.elapsed_ms() >= 299


def test_waits_time_out_and_the_work_goes_on(stream):
    x = ints(0)
    with held(stream):
        stream.launch(add(x))
        event = cf.Event().record(stream)
        assert not event.done
        for waitable in stream, event:
            with pytest.raises(TimeoutError, match="Still waiting"):
                waitable.synchronize(timeout=0.01)
    event.synchronize(timeout=np.float32(30))
    assert event.done
    assert read(x) == 1


def test_an_event_marks_the_work_before_it_only(stream):
    event = stream.record()
    with held(stream):
        event.synchronize()
        assert not stream.done
        assert stream.record(event) is event
        assert not event.done


def test_event_timing(stream):
    start, end, plain = cf.Event(timing=True), cf.Event(timing=True), cf.Event()
    assert start.done
    with pytest.raises(ValueError, match="never been recorded"):
        end.elapsed_ms(start)
    start.record(stream)
    stream.delay(0.005)
    end.record(stream)
    assert end.elapsed_ms(start) == pytest.approx(-start.elapsed_ms(end), abs=0.01)
    assert end.elapsed_ms(start) >= 4.9
    with pytest.raises(ValueError, match=r"Event\(timing=True\)"):
        plain.record(stream).elapsed_ms(start)


class TestCallbacks:
    def test_one_runs_between_its_neighbours_on_another_thread(self, stream):
        pinned, seen = cf.PinnedMemory.from_numpy(np.zeros(1, "i4")), []
        stream.launch(digit(pinned, 1))
        stream.call(lambda: seen.append((np.asarray(pinned).item(), threading.get_ident())))
        stream.launch(digit(pinned, 2))
        assert read(pinned) == 12
        assert seen[0][0] == 1
        assert seen[0][1] != threading.get_ident()

    def test_its_exception_is_raised_once_by_the_next_wait(self, stream):
        stream.call(lambda: 1 / 0)
        stream.call(lambda: [][0])
        with pytest.raises(ZeroDivisionError) as caught:
            stream.synchronize()
        assert "host callback" in caught.value.__notes__[0]
        assert "IndexError" in caught.value.__notes__[1]
        stream.synchronize()

    def test_it_may_close_resources_but_not_use_them(self, stream):
        x = ints(0)
        stream.call(x.close)
        stream.call(stream.synchronize)
        with pytest.raises(cf.NotPermittedError, match="must not call CUDA"):
            stream.synchronize()
        assert x.closed


async def _coroutine():
    pass


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda s: s.delay(-1), ValueError, "seconds must be"),
        (lambda s: s.delay(float("nan")), ValueError, "seconds must be"),
        (lambda s: s.delay("1"), TypeError, "seconds must be"),
        (lambda s: s.synchronize(timeout=-1), ValueError, "timeout"),
        (lambda s: s.synchronize(timeout="1"), TypeError, "timeout"),
        (lambda s: s.call(3), TypeError, "plain function"),
        (lambda s: s.call(_coroutine), TypeError, "plain function"),
        (lambda s: s.wait(None), TypeError, "an Event or a Stream"),
        (lambda s: s.record(s), TypeError, "event must be"),
        (lambda s: s.record(label=3), TypeError, "label must be"),
        (lambda s: s.fork(-1), ValueError, "n must be"),
        (lambda s: s.capture("strict"), ValueError, "mode must be one of"),
        (lambda s: cf.Event().record(0), TypeError, "Stream.wrap"),
        (lambda s: cf.Stream(priority=1.5), TypeError, "priority"),
    ],
)
def test_bad_input_leaves_the_stream_usable(stream, mistake, error, words):
    with pytest.raises(error, match=words):
        mistake(stream)
    stream.launch(add(x := ints(1)))
    assert read(x) == 2


def test_objects_for_one_native_stream_are_equal(stream, other):
    cache = {stream: "own", cf.Stream.legacy(): "legacy", cf.Stream.per_thread(): "thread"}
    aliases = cf.Stream.wrap(stream.handle), cf.Stream.wrap(0), cf.Stream.per_thread(), other
    assert [cache.get(alias) for alias in aliases] == ["own", "legacy", "thread", None]
    assert kit.in_thread(cf.Stream.per_thread) not in cache
    assert stream != stream.handle
    stream.close()
    assert cache[stream] == "own"


def test_stream_with_reused_handle_is_not_equal():
    with cf.Stream() as closed:
        handle = closed.__cuda_stream__()[1]
    cf.ownership.drain()
    with cf.Stream() as reused:
        assert (reused.handle, reused == closed) == (handle, False)


@pytest.mark.two_devices
def test_work_on_another_device_creates_no_context_on_device_zero():
    script = """
        from cudaflow.runtime import rt
        selected, select = [], rt.cudaSetDevice
        rt.cudaSetDevice = lambda device: selected.append(device) or select(device)
        stream, x = cf.Stream(device=1), ints(0, device=1)
        in_thread(lambda: stream.fill(x, 4))
        with cf.Device(1):
            current = cf.Device.current().index
        print(read(x), current, 0 in selected)
        print(cf.Stream().device.index, read(x), rt.cudaGetDevice()[1])
    """
    assert kit.python(script).split() == ["4", "1", "False", "0", "4", "0"]
