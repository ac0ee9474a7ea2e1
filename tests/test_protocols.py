"""DLPack, `__cuda_array_interface__`, `__cuda_stream__` and foreign captures, with no framework."""

import contextlib
import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.interop import dlpack
from cudaflow.ownership import drain, reclaiming
from cudaflow.runtime import call, rt
from kit import ByInterface, add, digit, held, ints, read
from ledger import ledger


class ByDLPack:
    """Shows only the protocol of what it wraps, so that nothing else can recognise it."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ByOldDLPack:
    def __init__(self, array):
        self.__dlpack__ = lambda stream=None: array.__dlpack__(stream=stream)
        self.__dlpack_device__ = array.__dlpack_device__


class ByStreamProtocol:
    def __init__(self, stream):
        self.__cuda_stream__ = stream.__cuda_stream__


each_protocol = pytest.mark.parametrize("foreign", [ByDLPack, ByOldDLPack, ByInterface])


@each_protocol
@pytest.mark.parametrize("kind", [cf.DeviceMemory, cf.PinnedMemory, cf.ManagedMemory])
def test_an_array_is_accepted_wherever_memory_is(stream, foreign, kind):
    memory, out = kind(3, "i4"), ints(0, 0)
    flag, rest = foreign(memory[:1]), foreign(memory[1:])
    stream.fill(flag, 2)
    stream.copy(rest, np.array([0, 5], "i4"))
    with stream.capture() as capture, stream.while_(flag) as body:
        body.launch(digit(rest, 7))
        body.launch(add(flag, -1))
    capture.graph.instantiate().launch(stream)
    stream.copy(out, rest)
    assert read(out) == [77, 5]


@each_protocol
def test_a_graph_and_queued_work_keep_an_array_alive(stream, graph, foreign):
    out, queued, built = ints(0, 0), foreign(ints(1)), foreign(ints(2))
    graph.add_copy(out[1:], built)
    step, alive = graph.instantiate(upload=stream), [weakref.ref(queued), weakref.ref(built)]
    graph.close()
    with held(stream):
        stream.copy(out[:1], queued)
        del queued, built
        step.launch(stream)
        assert all(reference() for reference in alive)
    assert read(out) == [1, 2]
    ledger.settled()
    assert [reference() is None for reference in alive] == [True, False]


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "bfloat16", "f8", "c8"])
def test_dtypes_survive_dlpack(stream, dtype):
    memory, expected = cf.DeviceMemory((2, 3), dtype), cf.DeviceMemory((2, 3), dtype)
    stream.fill(expected, 1)
    stream.copy(ByDLPack(memory), expected)
    assert memory.to_numpy().tobytes() == expected.to_numpy().tobytes()


def test_a_host_array_is_a_copys_operand(stream):
    source, out = np.arange(3, dtype="i4"), np.zeros(3, "i4")
    source.flags.writeable = False
    stream.copy(x := ints(0, 0, 0), ByDLPack(source))
    stream.copy(ByDLPack(out), x)
    stream.synchronize()
    assert out.tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="read-only"):
        stream.copy(ByDLPack(source), x)


def test_bad_arrays(stream):
    x, host = ints(0, 0), np.zeros(4, "i4")
    elsewhere = ByDLPack(host)
    elsewhere.__dlpack_device__ = lambda: (10, 0)
    for array, error, words in (
        (ByDLPack(host[::2]), ValueError, "not C-contiguous"),
        (ByDLPack(host), TypeError, "cannot reach"),
        (elsewhere, TypeError, "device type 10"),
        (ByInterface(x, strides=(8,)), ValueError, "not C-contiguous"),
        (ByInterface(x, data=(x.handle, True)), ValueError, "read-only"),
        (ByInterface(x, data=(host.ctypes.data, False)), ValueError, "claims to be on a GPU"),
        (ByInterface(x, data=(0, False)), ValueError, "no memory"),
        (ByInterface(x, mask=x), TypeError, "masked"),
        (ByDLPack(x.view("f4")), TypeError, "float32"),
    ):
        with pytest.raises(error, match=words):
            stream.launch(add(array))
    stream.fill(ByDLPack(x[:0]), 1)
    assert read(x) == [0, 0]


def test_a_dlpack_producer_orders_each_use_after_its_work(stream, other, graph):
    x = ints(0)
    graph.add_kernel(digit(ByDLPack(x), 2))
    step = graph.instantiate(upload=stream)
    with held(other):
        other.launch(digit(x, 1))
        step.launch(stream)
        assert not stream.done
    stream.synchronize()
    assert read(x) == 12


def test_an_interfaces_stream_is_ordered_before_and_after(stream, other):
    x = ints(0)
    array = ByInterface(x, stream=other.handle)
    with held(other):
        other.launch(digit(x, 1))
        stream.launch(digit(array, 2))
        other.launch(digit(x, 3))
    assert read(x) == 123


@each_protocol
def test_reading_waits_for_our_work_on_an_exported_view(stream, foreign):
    x = cf.PinnedMemory.from_numpy(np.zeros(1, "i4"))
    for expected, view in enumerate((foreign(x), np.from_dlpack(x)), start=1):
        stream.delay(0.01)
        stream.launch(add(view))
        assert read(x) == expected


def test_a_collected_cycle_releases_nothing_under_a_replay(stream, graph):
    class Producer:
        def __init__(self):
            self.handle = int(call("allocate", "", rt.cudaMalloc, 4))
            self.__cuda_array_interface__ = {
                "shape": (1,),
                "typestr": "<i4",
                "data": (self.handle, 0),
                "stream": 1,
            }

        def __del__(self):
            freed.append(self.handle)

    freed = []
    graph.add_fill(Producer(), 1)
    cycle = [graph.instantiate(upload=stream)]
    cycle.append(cycle)
    graph.close()
    ledger.settled()
    with held(stream):
        cycle[0].launch(stream)
        del cycle
        gc.collect()
        assert not freed
    ledger.settled()
    gc.collect()
    call("free", "", rt.cudaFree, *freed)


def test_an_export_dropped_in_a_capture_outlasts_the_consumers_earlier_work(stream):
    x, out = ints(4), ints(0)
    address, capsule = x.handle, x.__dlpack__(stream=stream.handle)
    x.close()
    with held(stream):
        kind = rt.cudaMemcpyKind.cudaMemcpyDefault
        call("copy", "", rt.cudaMemcpyAsync, out.handle, address, 4, kind, stream.handle)
        with stream.capture():
            stream.fill(out, 1)
            del capsule
            assert ledger.holds(address)
    stream.synchronize()
    assert read(out) == 4


class TestExports:
    def test_numpy_takes_pinned_memory(self, stream):
        memory = cf.PinnedMemory((2, 2), "f4")
        stream.fill(memory, 3)
        array, address = np.from_dlpack(memory[1:]), memory.handle
        memory.close()
        ledger.settled()
        assert (array.tolist(), array.ctypes.data) == ([[3, 3]], address + 8)

    @pytest.mark.parametrize("export", [cf.Memory.__dlpack__, ByInterface])
    def test_a_view_outlives_close(self, export):
        with ints(0) as memory:
            view, address = export(memory), memory.handle
        del memory
        ledger.settled()
        assert ledger.holds(address)
        del view
        assert not ledger.settled("memory")

    def test_the_memory_waits_for_the_consumers_stream(self, stream):
        x, out = ints(4), ints(0)
        address, capsule = x.handle, x.__dlpack__(stream=stream.handle)
        with held(stream):
            call(
                "copy",
                "",
                rt.cudaMemcpyAsync,
                out.handle,
                address,
                4,
                rt.cudaMemcpyKind(4),
                stream.handle,
            )
            del x, capsule
            assert ledger.holds(address)
        stream.synchronize()
        assert read(out) == 4

    @pytest.mark.parametrize("argument", [None, -1, 1, 2, "own"])
    def test_the_stream_argument(self, stream, other, argument):
        consumer = {2: cf.Stream.per_thread(), "own": other}.get(argument, cf.Stream.legacy())
        x = ints(0)
        with held(stream):
            stream.launch(add(x))
            capsule = x.__dlpack__(stream=other.handle if argument == "own" else argument)
            assert consumer.done == (argument == -1)
        consumer.synchronize()
        tensor, _ = dlpack.look_inside(capsule)
        assert (tensor.data, tensor.device_type, tensor.device) == (x.handle, 2, 0)

    @pytest.mark.parametrize("argument", [None, -1, 1, 2, "own"])
    @pytest.mark.parametrize("blocking", [False, True])
    def test_an_exchange_leaves_a_capture_valid(self, argument, blocking):
        stream, x = cf.Stream(blocking=blocking), ints(0)
        stream.launch(add(x))
        with stream.capture("global") as capture:
            x.__dlpack__(stream=stream.handle if argument == "own" else argument)
            stream.launch(add(ByDLPack(x)))
        kit.run(capture.graph, stream)
        assert read(x) == 2

    def test_what_cannot_be_exported(self, graph):
        x = ints(5)
        assert np.from_dlpack(x, device="cpu").tolist() == [5]
        for export, error in (
            (lambda: x.__dlpack__(stream=0), ValueError),
            (lambda: x.__dlpack__(dl_device=(2, 1), copy=True), BufferError),
            (lambda: x.__dlpack__(dl_device=(1, 0), copy=False), BufferError),
            (x.view("i2,i2").__dlpack__, BufferError),
            (graph.add_alloc(1).memory.__dlpack__, cf.OwnershipError),
        ):
            with pytest.raises(error):
                export()


def test_a_foreign_stream_is_accepted_wherever_a_stream_is(stream, other):
    x, foreign = ints(0), ByStreamProtocol(other)
    step = kit.chain(x, 1).instantiate(upload=foreign)
    with held(other):
        step.launch(foreign)
        event = cf.Event().record(foreign)
        stream.wait(foreign)
        stream.launch(digit(x, 2))
        assert not event.done
    assert (read(x), cf.Stream.wrap(foreign).id) == (12, other.id)


def test_a_lent_stream_is_never_destroyed_and_is_used_again():
    with cf.Stream(priority=-3) as stream:
        _, handle = stream.__cuda_stream__()
    ledger.settled()
    assert call("ask", "", rt.cudaStreamGetPriority, handle) == -3
    assert cf.Stream(priority=-3).handle == handle


@contextlib.contextmanager
def foreign_capture(stream):
    """As PyTorch does it: the graph is instantiated and then destroyed. It yields the replay."""
    graph, handle = call("create", "", rt.cudaGraphCreate, 0), stream.handle
    mode = rt.cudaStreamCaptureMode.cudaStreamCaptureModeGlobal
    call("begin", "", rt.cudaStreamBeginCaptureToGraph, handle, graph, [], None, 0, mode)
    executable = []
    try:
        yield executable
    finally:
        call("end", "", rt.cudaStreamEndCapture, handle)
    executable.append(call("instantiate", "", rt.cudaGraphInstantiate, graph, 0))
    call("destroy", "", rt.cudaGraphDestroy, graph)


def test_our_work_in_another_librarys_capture_lasts_as_long_as_its_graph(stream, other):
    out, finished, calls = ints(0), cf.Event(), []
    with foreign_capture(stream) as theirs, ints(0, 0) as scratch:
        stream.fill(scratch, 1)
        with stream.fork(2) as (a, b):
            a.launch(digit(scratch[:1], 2))
            b.call(lambda: calls.append(1))
        other.wait(stream)
        other.add_child(kit.chain(scratch, 3))
        stream.wait(other)
        stream.copy(out, scratch[:1])
        stream.record(finished, external=True)
        (node, _), address = stream.capture_info.dependencies[0], scratch.handle
        for mistake in stream.synchronize, stream.if_(out).__enter__, lambda: finished.done:
            with pytest.raises(cf.CaptureError):
                mistake()
    with pytest.raises(cf.ClosedError, match="capture has ended"):
        _ = node.dependencies
    ledger.settled()
    assert ledger.holds(address)
    call("launch", "", rt.cudaGraphLaunch, theirs[0], stream.handle)
    finished.synchronize()
    assert (read(out), calls) == (123, [1])
    with stream.fork(2) as (a, _):
        a.launch(add(out))
    other.wait(stream)
    other.launch(add(out))
    assert read(out) == 125
    call("destroy", "", rt.cudaGraphExecDestroy, theirs[0])
    assert kit.eventually(lambda: not ledger.holds(address))


def test_passing_a_foreign_stream_makes_no_release_wait_for_it(stream):
    with held(stream):
        cf.Event().record(ByStreamProtocol(stream))
        drain(lambda native: not native.calls_python)
        assert not stream.done


def test_running_out_of_memory_waits_for_no_later_work(stream, monkeypatch):
    monkeypatch.setattr(reclaiming, "PATIENCE_SECONDS", math.inf)
    x, has_begun, is_over = ints(0), threading.Event(), threading.Event()

    def feed():
        for turn in range(1000):
            stream.delay(0.02)
            stream.fill(ByDLPack(x), 0)
            if turn == 3:
                has_begun.set()
            if is_over.wait(0.01):
                return True
        return False

    stream.delay(0)
    with ThreadPoolExecutor(1) as pool:
        feeding = pool.submit(feed)
        has_begun.wait(20)
        with pytest.raises(cf.OutOfMemoryError):
            cf.DeviceMemory(1 << 44)
        is_over.set()
    assert feeding.result()
