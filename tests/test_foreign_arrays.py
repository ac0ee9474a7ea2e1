"""Other libraries' arrays: the DLPack standard, unknown streams, and NumPy over CUDA memory."""

import ctypes
import importlib.util

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.interop import dlpack
from cudaflow.resources.memory import as_memory, as_region
from cudaflow.runtime import call, rt
from kit import add, digit, held, ints, read
from ledger import ledger

VERSION = 1, 0


@pytest.fixture(params=["cudaHostAlloc", "cudaMallocManaged"])
def host_array(request):
    """Four zeros in pinned or managed memory that cudaflow did not allocate."""
    is_pinned = request.param == "cudaHostAlloc"
    flags = 0 if is_pinned else rt.cudaMemAttachGlobal
    address = int(call("allocate", "", getattr(rt, request.param), 16, flags))
    array = np.frombuffer((ctypes.c_int32 * 4).from_address(address), "i4")
    array[:] = 0
    yield array
    ledger.settled()
    call("free", "", rt.cudaFreeHost if is_pinned else rt.cudaFree, address)


class DLPackProducer:
    """Exports a NumPy array over CUDA memory as a device array, with `changes` to the capsule."""

    def __init__(self, array, **changes):
        self.array, self.changes, self.requests = array, changes, []

    def __dlpack_device__(self):
        return dlpack.CUDA, 0

    def __dlpack__(self, *, stream=None, **options):
        self.requests.append(options)
        capsule = dlpack.export(self.array, (dlpack.CUDA, 0), options.get("max_version"))
        managed = dlpack._get_versioned(capsule)
        for name, value in self.changes.items():
            setattr(managed, name, value)
        return capsule


class ProducerWithoutCopy(DLPackProducer):
    def __dlpack__(self, *, stream=None, max_version=None):
        return super().__dlpack__(stream=stream, max_version=max_version)


class InterfaceProducer:
    def __init__(self, array, **entries):
        self.__cuda_array_interface__ = array.__array_interface__ | entries


class TestDLPackConsumer:
    @pytest.mark.parametrize(
        ("changes", "message"), [({"major": 2}, "not 2.0"), ({"flags": dlpack.IS_COPIED}, "copy")]
    )
    def test_other_major_version_and_copy_are_rejected(self, stream, host_array, changes, message):
        with pytest.raises(BufferError, match=message):
            stream.fill(DLPackProducer(host_array, **changes), 1)
        stream.synchronize()
        assert not host_array.any()

    def test_newer_minor_version_is_accepted(self, stream, host_array):
        stream.fill(DLPackProducer(host_array, minor=9), 1)
        assert host_array.tolist() == [1] * 4

    @pytest.mark.parametrize(
        ("kind", "options"), [(DLPackProducer, {"copy": False}), (ProducerWithoutCopy, {})]
    )
    def test_every_request_has_the_same_options(self, stream, host_array, kind, options):
        stream.fill(producer := kind(host_array), 1)
        assert producer.requests == [{"max_version": VERSION} | options] * 2

    def test_read_only_array_is_read_without_a_wait_and_never_written(self, stream, host_array):
        host_array[:] = 5
        array, result = DLPackProducer(host_array, flags=dlpack.READ_ONLY), ints(0, 0, 0, 0)
        with held(stream):
            stream.copy(result, array)
        for write in lambda: stream.fill(array, 1), lambda: stream.launch(add(array)):
            with pytest.raises(ValueError, match="read-only"):
                write()
        assert read(result) == [5] * 4


class TestDLPackProducer:
    @pytest.mark.parametrize("kind", [cf.DeviceMemory, cf.PinnedMemory, cf.ManagedMemory])
    @pytest.mark.parametrize("dl_device", [None, (dlpack.CPU, 0)])
    def test_copy_follows_pending_work_and_is_flagged(self, stream, kind, dl_device):
        memory, result = kind(1, "i4"), np.zeros(1, "i4")
        stream.delay(0.05)
        stream.fill(memory, 7)
        capsule = memory.__dlpack__(max_version=VERSION, dl_device=dl_device, copy=True)
        stream.fill(memory, 8)
        tensor, flags = dlpack.look_inside(capsule)
        direction = rt.cudaMemcpyKind.cudaMemcpyDefault
        call(
            "copy",
            "",
            rt.cudaMemcpyAsync,
            result.ctypes.data,
            tensor.data,
            4,
            direction,
            stream.handle,
        )
        stream.synchronize()
        assert (result.item(), flags) == (7, dlpack.IS_COPIED)
        assert (tensor.device_type, tensor.device) == (dl_device or memory.__dlpack_device__())

    def test_only_a_copy_is_flagged(self):
        for dl_device, expected in (None, 0), ((dlpack.CPU, 0), dlpack.IS_COPIED):
            capsule = ints(1).__dlpack__(max_version=VERSION, dl_device=dl_device)
            assert dlpack.look_inside(capsule)[1] == expected

    @pytest.mark.parametrize("mode", ["thread_local", "relaxed"])
    def test_copy_in_a_capture_raises(self, stream, mode):
        memory = ints(1)
        with stream.capture(mode) as capture:
            with pytest.raises(cf.CaptureError, match="copy=True"):
                memory.__dlpack__(stream=stream.handle, copy=True)
            stream.launch(add(memory))
        kit.run(capture.graph, stream)
        assert read(memory) == 2

    @pytest.mark.parametrize("copy", [False, True])
    def test_empty_array_has_null_data(self, copy):
        capsule = ints(1, 2)[1:1].__dlpack__(max_version=VERSION, copy=copy)
        assert dlpack.look_inside(capsule)[0].data == 0

    def test_read_only_memory_is_flagged(self, host_array):
        memory = as_memory(as_region(DLPackProducer(host_array, flags=dlpack.READ_ONLY), 0))
        capsule = memory.__dlpack__(max_version=VERSION)
        assert dlpack.look_inside(capsule)[1] == dlpack.READ_ONLY
        with pytest.raises(BufferError):
            memory.__dlpack__()


@pytest.mark.parametrize(
    "wrap",
    [
        DLPackProducer,
        InterfaceProducer,
        lambda array: InterfaceProducer(array, stream=None),
        np.asarray,
    ],
    ids=["dlpack", "no stream entry", "stream=None", "numpy"],
)
def test_work_on_an_array_with_an_unknown_stream_is_complete_on_return(stream, host_array, wrap):
    array = wrap(host_array[1:])
    with stream.capture() as capture:
        stream.launch(digit(array, 2))
    executable = capture.graph.instantiate()
    stream.delay(0.05)
    stream.fill(array, 1)
    assert host_array.tolist() == [0, 1, 1, 1]
    stream.delay(0.05)
    executable.launch(stream)
    assert host_array.tolist() == [0, 12, 1, 1]


@pytest.mark.parametrize("wrap", [InterfaceProducer, np.asarray])
def test_array_without_a_stream_follows_the_legacy_stream(stream, host_array, wrap):
    legacy, launch = cf.Stream.legacy(), digit(wrap(host_array), 2)
    legacy.delay(0.05)
    legacy.launch(digit(host_array.ctypes.data, 1))
    stream.launch(launch)
    assert host_array[0] == 12


@pytest.mark.parametrize("has_dlpack", [False, True])
def test_interface_stream_replaces_the_host_wait(stream, other, host_array, has_dlpack):
    array = DLPackProducer(host_array) if has_dlpack else InterfaceProducer(host_array)
    array.__cuda_array_interface__ = host_array.__array_interface__ | {"stream": other.handle}
    with held(stream):
        stream.launch(add(array))
        assert not other.done
    other.synchronize()
    assert host_array[0] == 1


def test_numpy_array_over_a_pageable_buffer_stays_pageable(stream):
    array = np.frombuffer(bytearray(4), "i4")
    stream.copy(array, ints(3))
    assert array.item() == 3
    with pytest.raises(TypeError, match="cannot reach"):
        stream.fill(array, 1)


def run_with_library(name, script):
    """Run in a new process, because these libraries keep threads and GPU memory until exit."""
    if not importlib.util.find_spec(name):
        pytest.skip(f"needs {name}")
    return kit.python(
        script,
        XLA_PYTHON_CLIENT_PREALLOCATE="false",
        TF_CPP_MIN_LOG_LEVEL="3",
        PYTHONWARNINGS="ignore",
        **({"JAX_PLATFORMS": "cpu"} if cf.SIMULATED else {}),
    )


def test_jax_array_is_read_only():
    script = """
        import jax.numpy as jnp
        array, result, stream = jnp.arange(2, dtype="int32") + 4, ints(0, 0), cf.Stream()
        try:
            stream.copy(array, result)
        except ValueError as error:
            print("read-only" in str(error))
        stream.copy(result, array)
        print(read(result), array.tolist())
    """
    assert run_with_library("jax", script) == "True\n[4, 5] [4, 5]"


@pytest.mark.gpu
def test_numba_arrays_have_their_values_after_our_work():
    script = """
        from numba import cuda
        stream = cf.Stream()
        for allocate in cuda.managed_array, cuda.mapped_array, cuda.pinned_array:
            array = allocate(3, "i4")
            stream.delay(0.05)
            stream.fill(array, 1)
            stream.launch(add(array[1:]))
            print(array.tolist())
        array = cuda.to_device(np.zeros(3, "i4"))
        stream.delay(0.05)
        stream.fill(array, 3)
        print(array.copy_to_host().tolist())
    """
    assert run_with_library("numba", script).splitlines() == ["[1, 2, 1]"] * 3 + ["[3, 3, 3]"]


@pytest.mark.gpu
def test_torch_gets_a_copy_and_shares_pinned_memory():
    script = """
        import torch
        memory, stream = ints(0, 0), cf.Stream()
        stream.delay(0.05)
        stream.fill(memory, 1)
        tensor = torch.from_dlpack(memory, copy=True)
        tensor += 1
        pinned = torch.zeros(2, dtype=torch.int32).pin_memory()
        stream.delay(0.05)
        stream.fill(pinned.numpy(), 3)
        print(pinned.tolist(), tensor.tolist(), read(memory))
    """
    assert run_with_library("torch", script) == "[3, 3] [2, 2] [1, 1]"
