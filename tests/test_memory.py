"""Device, pinned and managed memory, and the copies and fills between them."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays

import cudaflow as cf
import kit
from cudaflow.ownership import Lane, Timeline, reclaiming, release
from cudaflow.resources import blocks
from cudaflow.runtime import rt
from kit import add, held, ints, read
from ledger import ledger

KINDS = cf.DeviceMemory, cf.PinnedMemory, cf.ManagedMemory
RECORD = np.dtype([("id", "i2"), ("weight", "f8"), ("tag", "S3")], align=True)
each_kind = pytest.mark.parametrize("kind", KINDS)


@given(
    arrays.arrays(
        arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_dims=3, max_side=4)
    )
)
def test_any_array_makes_the_round_trip(array):
    for source in array, array.T:
        memory = cf.DeviceMemory.from_numpy(source)
        assert (memory.shape, memory.nbytes) == (source.shape, source.nbytes)
        assert memory.dtype == source.dtype.newbyteorder("=")
        assert memory.to_numpy().tobytes() == source.astype(memory.dtype).tobytes()


@each_kind
def test_shape_and_dtype(kind):
    assert kind(3).dtype == np.uint8
    for shape in (2, 3), [2, 3], np.array([2, 3]), (np.int8(2), 3):
        memory = kind(shape, np.float64)
        assert (memory.shape, memory.size, memory.nbytes, len(memory)) == ((2, 3), 6, 48, 2)
    assert "float64[2, 3]" in repr(memory)


@each_kind
@pytest.mark.parametrize(
    ("args", "error", "words"),
    [
        ((-1,), ValueError, "shape must be"),
        (((2, -3),), ValueError, "shape must be"),
        ((2**64,), ValueError, "shape must be"),
        (((2**40, 2**40),), ValueError, "overflows"),
        ((2**62, "f8"), ValueError, "overflows"),
        ((1.0,), TypeError, "integer"),
        (("4",), TypeError, "integer"),
        ((1, object), TypeError, "plain data"),
    ],
)
def test_bad_sizes(kind, args, error, words):
    with pytest.raises(error, match=words):
        kind(*args)


def test_the_base_class_names_the_kinds():
    with pytest.raises(TypeError, match="use DeviceMemory"):
        cf.Memory.from_numpy([1])


def test_running_out_of_memory_loses_nothing():
    x = ints(5)
    with pytest.raises(MemoryError, match="bytes of device memory on device 0"):
        cf.DeviceMemory(2 * cf.Device().memory.total)
    assert read(x) == read(ints(5))


def test_running_out_of_memory_gives_up_on_work_that_waits_for_the_host(stream, monkeypatch):
    monkeypatch.setattr(reclaiming, "PATIENCE_SECONDS", 0.05)
    with held(stream), ints(0) as x:
        stream.fill(x, 1)
        x.close()
        with pytest.raises(cf.OutOfMemoryError):
            cf.DeviceMemory(1 << 44)


def run_out_of_pinned_memory_beside(garbage, monkeypatch):
    """Allocating fails for as long as `garbage` exists. A real shortage would endanger the host."""
    address, allocate = garbage.handle, rt.cudaHostAlloc

    def scarce(*args):
        refusal = rt.cudaError_t.cudaErrorMemoryAllocation, 0
        return refusal if ledger.holds(address) else allocate(*args)

    monkeypatch.setattr(rt, "cudaHostAlloc", scarce)
    garbage.close()


def test_running_out_of_pinned_memory_gives_up_on_work_that_waits_for_the_host(stream, monkeypatch):
    monkeypatch.setattr(reclaiming, "PATIENCE_SECONDS", 0.05)
    garbage = cf.PinnedMemory(4)
    with held(stream):
        run_out_of_pinned_memory_beside(garbage, monkeypatch)
        with pytest.raises(cf.OutOfMemoryError):
            cf.PinnedMemory(4)


def test_running_out_of_pinned_memory_frees_much_on_a_gpu_that_never_idles(stream, monkeypatch):
    monkeypatch.setattr(Timeline, "is_idle", lambda self: False)
    monkeypatch.setattr(release, "STALLING_LIMIT", 0)
    garbage = cf.PinnedMemory(4)
    stream.delay(0.05)
    stream.fill(garbage, 0)
    run_out_of_pinned_memory_beside(garbage, monkeypatch)
    assert cf.PinnedMemory(4).nbytes == 4


@pytest.mark.parametrize("holder", ["work", "stream order", "a callback's cycle"])
def test_running_out_of_memory_waits_for_what_is_about_to_be_free(stream, holder):
    class Job:
        def done(self):
            pass

    stream.delay(0)
    most, job = cf.Device().memory.free * 3 // 5, Job()
    job.memory = cf.DeviceMemory(most, stream=stream if holder == "stream order" else None)
    stream.delay(0.2)
    stream.fill(job.memory[:4], 0)
    if holder == "a callback's cycle":
        stream.call(job.done)
        job.itself = job
    del job
    assert cf.DeviceMemory(most).nbytes == most


@each_kind
def test_zero_length_simply_works(kind, stream):
    a, b = kind((0, 3), "f8"), kind.from_numpy(np.zeros((0, 3)))
    with stream.capture() as capture:
        stream.copy(a, b)
        stream.fill(a, 1.5)
    kit.run(capture.graph, stream)
    stream.copy(a, b)
    stream.copy(np.zeros((0, 3)), a[1:])
    stream.fill(a, 1.5)
    assert a.to_numpy().shape == (0, 3)
    assert [node.kind for node in capture.graph] == ["copy", "fill"]


@each_kind
def test_views_share_the_memory_and_keep_it_alive(kind, stream):
    array = np.arange(12, dtype="i4").reshape(4, 3)
    whole = kind.from_numpy(array)
    for rows in slice(1, 3), slice(-1, None), slice(2, 99), slice(3, 1), slice(np.int64(2)):
        np.testing.assert_array_equal(whole[rows].to_numpy(), array[rows])
    view = whole[1:3][1:]
    stream.fill(view, -1)
    assert read(whole.view(shape=12))[5:10] == [5, -1, -1, -1, 9]
    whole.close()
    assert type(view) is kind
    assert read(view.view("u4")) == [[2**32 - 1] * 3]
    view.close()
    assert not ledger.settled("memory")


def test_bad_views():
    memory = cf.DeviceMemory(9)
    for mistake, error, words in (
        (lambda: memory[0], TypeError, "slice"),
        (lambda: memory[::2], ValueError, "contiguous"),
        (lambda: memory.view("f4"), ValueError, "not the size"),
        (lambda: memory[1:].view("f4"), ValueError, "not aligned"),
        (lambda: np.asarray(memory), TypeError, "to_numpy"),
        (lambda: bool(memory), TypeError, "no truth value"),
    ):
        with pytest.raises(error, match=words):
            mistake()


@pytest.mark.parametrize("kind", [cf.PinnedMemory, cf.ManagedMemory])
def test_numpy_views_have_no_copy_and_keep_the_memory_alive(kind, stream):
    memory = kind(2, "i4")
    stream.fill(memory, 3)
    view, address = np.asarray(memory), memory.handle
    assert (view.ctypes.data, view.tolist()) == (address, [3, 3])
    assert np.array(memory).ctypes.data != address
    memory.close()
    ledger.settled()
    stream.launch(add(view[1:]))
    stream.synchronize()
    assert view.tolist() == [3, 4]
    del view
    assert not ledger.settled("memory")


def test_from_numpy_is_complete_on_return():
    array = np.arange(1 << 20)
    memory = cf.DeviceMemory.from_numpy(array)
    array[:] = 0
    assert memory.to_numpy()[-1] == (1 << 20) - 1


def test_to_numpy_waits_for_its_own_work_only(stream, other):
    x, unrelated = ints(0), ints(0)
    stream.delay(0.01)
    stream.launch(add(x))
    with held(other):
        # Not a kernel, behind which compute-sanitizer would hold the other stream's too.
        other.fill(unrelated, 1)
        assert read(x) == 1
    assert read(unrelated) == 1


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(("to", "of"), list(itertools.product([*KINDS, None], repeat=2)))
def test_copies_in_every_direction(stream, graph, to, of, in_graph):
    values = np.arange(6, dtype="f4").reshape(2, 3)
    src = of.from_numpy(values) if of else values
    dst = to.from_numpy(values * 0) if to else values * 0
    if in_graph:
        graph.add_copy(dst, src)
        kit.run(graph, stream)
    else:
        stream.copy(dst, src)
        stream.synchronize()
    np.testing.assert_array_equal(dst.to_numpy() if to else dst, values)


def test_bad_copies_and_fills_queue_nothing(stream):
    x, frozen = ints(1, 2, 3, 4), np.zeros(4, "i4")
    frozen.flags.writeable = False
    wide, tall = cf.DeviceMemory((2, 3)), cf.DeviceMemory((3, 2))
    for mistake, error, words in (
        (lambda: stream.copy(x, ints(1)), ValueError, "shapes differ"),
        (lambda: stream.copy(wide, tall), ValueError, "shapes differ"),
        (lambda: stream.copy(x, np.zeros(4, "f4")), TypeError, "dtypes differ"),
        (lambda: stream.copy(x, np.zeros(8, "i4")[::2]), ValueError, "src: .*not C-contiguous"),
        (lambda: stream.copy(x, np.zeros(4, ">i4")), TypeError, "byte order"),
        (lambda: stream.copy(x, [1, 2, 3, 4]), TypeError, "src: .*not list"),
        (lambda: stream.copy(frozen, x), ValueError, "read-only"),
        (lambda: stream.copy(x[1:], x[:3]), ValueError, "overlap"),
        (lambda: stream.fill(x, 2**31), ValueError, "does not fit"),
        (lambda: stream.fill(x.view("u4"), -1), ValueError, "does not fit"),
        (lambda: stream.fill(x.view("f2"), 1e9), ValueError, "does not fit"),
        (lambda: stream.fill(x.view("i4,i4"), (2.5, 1)), TypeError, "whole number"),
        (lambda: stream.fill(x.view("i4,i4"), "12"), TypeError, "not a record"),
        (lambda: stream.fill(x.view("S4"), b"abcde"), ValueError, "does not fit"),
        (lambda: stream.fill(x, "1"), TypeError, "not a value of int32"),
        (lambda: stream.fill(np.zeros(4), 1), TypeError, "cannot reach"),
    ):
        with pytest.raises(error, match=words):
            mistake()
    assert read(x) == [1, 2, 3, 4]


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        *[("?", True), ("i1", -2), ("u2", 258), ("f2", 1.5), ("i4", -7), ("i4", 3.0)],
        *[("f4", 1), ("f4", -0.0), ("f4", np.nan), ("f4", np.float64(0.1)), ("u8", 2**64 - 2)],
        *[("i8", 0), ("f8", np.pi), ("c8", 1 - 2j), ("c16", 3j), ("S3", b"abc")],
        (RECORD, (3, 0.5, b"xy")),
        (RECORD, np.array((3, 0.5, b"xy"), RECORD)[()]),
        ([("a", "f4", 3)], ([1, 2, 3],)),
    ],
)
def test_fill_casts_to_the_dtype(stream, graph, dtype, value, in_graph):
    expected = np.zeros(1000, dtype)
    memory = cf.DeviceMemory.from_numpy(expected)
    expected[1:-1] = value
    if in_graph:
        assert isinstance(graph.add_fill(memory[1:-1], value), cf.FillNode)
        assert len({graph.snapshot(), graph.snapshot()}) == 1
        kit.run(graph, stream)
    else:
        stream.fill(memory[1:-1], value)
    np.testing.assert_array_equal(memory.to_numpy(), expected)


def test_bfloat16_rounds_to_nearest(stream):
    memory = cf.DeviceMemory(2, "bfloat16")
    stream.fill(memory, 1.006)
    assert (memory.dtype, memory.view("u2").to_numpy().tolist()) == (cf.BFLOAT16, [0x3F81] * 2)


def test_sizes_above_4_gib(stream, graph):
    size = (4 << 30) + 4096
    memory = cf.DeviceMemory(size)
    tail, head = memory[size - 8 :].view("i4"), memory[:8].view("i4")
    stream.fill(head, 1)
    stream.fill(tail, 2)
    stream.launch(add(tail))
    graph.add_copy(head[1:], tail[:1])
    kit.run(graph, stream)
    assert (memory.nbytes, read(head), read(tail)) == (size, [1, 3], [3, 2])
    assert graph.add_fill(memory, 0).params.nbytes == size


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["u1", "u2", "f8"])
def test_work_on_more_than_4_gib(stream, dtype):
    count = ((4 << 30) + 4096) // np.dtype(dtype).itemsize
    a, b = cf.DeviceMemory(count, dtype), cf.DeviceMemory(count, dtype)
    stream.fill(a, 7)
    stream.copy(b, a)
    assert read(b[:1]) == read(b[-1:]) == 7


class TestStreamOrdered:
    def test_it_is_freed_in_order_without_waiting(self, stream):
        total = ints(0)
        cf.DeviceMemory(1, stream=stream).close()
        with held(stream):
            for i in range(20):
                with cf.DeviceMemory(1, "i4", stream=stream) as scratch:
                    stream.fill(scratch, 0)
                    stream.launch(add(scratch, i))
                    stream.copy(total, scratch)
            assert len(ledger.live("memory")) == 1
        assert read(total) == 19

    def test_another_stream_waits_for_the_allocation(self, stream, other):
        with held(stream):
            scratch = cf.DeviceMemory(1, "i4", stream=stream)
            other.fill(scratch, 0)
            assert not other.done
        assert read(scratch) == 0

    def test_in_a_capture_the_graph_holds_it(self, stream):
        out = ints(0)
        with stream.capture() as capture, cf.DeviceMemory(1, "i4", stream=stream) as scratch:
            stream.fill(scratch, 4)
            stream.copy(out, scratch)
        kit.run(capture.graph.clone(), stream, times=2)
        assert read(out) == 4

    def test_from_numpy_on_a_capturing_stream_raises(self, stream):
        with stream.capture() as capture:
            with pytest.raises(cf.CaptureError, match="stream.copy"):
                ints(1, stream=stream)
            stream.launch(add(counter := ints(2)))
        kit.run(capture.graph, stream, times=2)
        assert read(counter) == 4

    def test_allocation_locks_out_captures_but_reclaiming_does_not(self, stream, monkeypatch):
        allocate, timeline, lock_states = rt.cudaMallocAsync, stream._open().timeline, []

        def record_lock_state(*args):
            is_free = timeline.lock.acquire(timeout=0.2)
            lock_states.append("free" if is_free else "locked")
            if is_free:
                timeline.lock.release()

        def fail_once(*args):
            record_lock_state()
            is_first = len(lock_states) == 1
            return (rt.cudaError_t.cudaErrorMemoryAllocation, 0) if is_first else allocate(*args)

        monkeypatch.setattr(rt, "cudaMallocAsync", fail_once)
        monkeypatch.setattr(blocks, "reclaim", record_lock_state)
        assert cf.DeviceMemory(4, stream=stream).nbytes == 4
        assert lock_states == ["locked", "free", "locked"]

    def test_capture_that_begins_during_allocation_gets_no_node(self, stream, monkeypatch):
        capture = stream.capture()
        with contextlib.ExitStack() as stack:

            def begin_capture_after_check(lane):
                monkeypatch.undo()
                stack.enter_context(capture)

            monkeypatch.setattr(Lane, "capture", begin_capture_after_check)
            stream.fill(memory := cf.DeviceMemory(1, "i4", stream=stream), 4)
        assert [node.kind for node in capture.graph] == ["fill"]
        kit.run(capture.graph, stream)
        assert read(memory) == 4


def test_pinned_flags_and_the_mapped_address(stream):
    memory = cf.PinnedMemory(1, "i4", portable=False, write_combined=True)
    assert memory.flags == memory[:1].flags == cf.PinnedFlags(False, True, True)
    np.asarray(memory)[0] = 1
    stream.launch(add(memory.device_address))
    stream.synchronize()
    assert read(memory) == 2


@pytest.mark.parametrize(("kind", "space"), list(zip(KINDS, ("device", "pinned", "managed"))))  # noqa: B905
def test_pointer_attributes(kind, space):
    memory = kind(8)[4:]
    on_host = None if space == "device" else memory.handle
    assert memory.pointer_attributes == cf.PointerAttributes(space, 0, memory.handle, on_host)


class TestManaged:
    MIB = 1 << 20

    def test_attachment(self):
        assert cf.ManagedMemory(1).attach == "global"
        assert cf.ManagedMemory(1, attach="host").attach == "host"
        with pytest.raises(ValueError, match="attach must be one of"):
            cf.ManagedMemory(1, attach="single")

    def test_advice_is_set_and_unset_by_range(self):
        memory, gpu = cf.ManagedMemory(4 * self.MIB), cf.Device(0)
        half = memory[: 2 * self.MIB]
        half.advise("read_mostly")
        half.advise("preferred_location", "host")
        half.advise("accessed_by", gpu)
        assert half.placement == cf.Placement(True, "host", (gpu,))
        assert memory[3 * self.MIB :].placement == cf.Placement()
        for advice in "read_mostly", "preferred_location", "accessed_by":
            half.advise(advice, unset=True)
        assert half.placement == cf.Placement()

    @pytest.mark.parametrize("location", [0, "host", cf.HostNuma(), cf.HostNuma(0)], ids=repr)
    def test_prefetch(self, stream, location):
        memory = cf.ManagedMemory.from_numpy(np.arange(self.MIB, dtype="i4"))
        memory.prefetch(location, stream)
        stream.synchronize()
        assert memory.placement.last_prefetch == (cf.Device(0) if location == 0 else "host")
        assert np.asarray(memory)[-1] == self.MIB - 1

    def test_bad_advice(self, stream):
        memory = cf.ManagedMemory(8)
        for mistake in (
            lambda: memory.advise("often"),
            lambda: memory.advise("accessed_by", cf.HostNuma(0)),
            lambda: memory.advise("preferred_location", cf.HostNuma(10_000)),
            lambda: memory.prefetch("moon", stream),
            lambda: memory.prefetch(99, stream),
        ):
            with pytest.raises(ValueError):
                mistake()

    @pytest.mark.simulator
    def test_a_device_without_concurrent_access_gives_no_view(self):
        memory = cf.ManagedMemory.from_numpy(np.arange(3), device=1)
        with pytest.raises(cf.NotSupportedError, match="to_numpy"):
            np.asarray(memory)
        assert read(memory) == [0, 1, 2]
