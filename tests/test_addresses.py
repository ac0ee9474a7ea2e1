"""A raw address inside a cudaflow allocation retains that allocation."""

import gc

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.kernels.signature import Signature
from cudaflow.resources.addresses import find_allocation
from kit import add, held, ints, read
from ledger import ledger

SOURCE = """
struct Args { int* target; int amount; };
extern "C" __global__ void by_pointer(int* target) { *target += 1; }
extern "C" __global__ void by_integer(unsigned long long address) { *(int*)address += 1; }
extern "C" __global__ void by_struct(Args args) { *args.target += args.amount; }
extern "C" __global__ void by_table(int** table) { **table += 1; }
extern "C" __global__ void load(int* dst, const int* src) { *dst = *src; }
"""
ARGS = np.dtype([("target", "u8"), ("amount", "i4")], align=True)


def make_table(*addresses, **options):
    return cf.DeviceMemory.from_numpy(np.array(addresses, "u8"), **options)


def bind_table(table):
    return cf.Kernel(SOURCE, "by_table").bind(table, grid=1, block=1)


def copy_table(source):
    table, stream = cf.DeviceMemory(1, "u8"), cf.Stream()
    stream.copy(table, source)
    stream.synchronize()
    return table


def is_retained(address):
    ledger.settled()
    return ledger.holds(address)


ENCODINGS = {
    "pointer": ("by_pointer", int),
    "integer": ("by_integer", int),
    "numpy integer": ("by_integer", np.uint64),
    "struct": ("by_struct", lambda address: np.array((address, 1), ARGS)),
    "from_numpy": ("by_table", make_table),
    "numpy copy": ("by_table", lambda address: copy_table(np.array([address], "u8"))),
    "device copy": ("by_table", lambda address: copy_table(make_table(0, address)[1:])),
}


@pytest.fixture(params=ENCODINGS)
def bind_address(request):
    name, encode = ENCODINGS[request.param]
    kernel = cf.Kernel(SOURCE, name)
    return lambda address: kernel.bind(encode(address), grid=1, block=1)


def test_to_numpy_waits_for_work_on_an_address(stream, bind_address):
    memory = ints(0, 0)
    launch = bind_address(memory.handle + 4)
    stream.delay(0.05)
    stream.launch(launch)
    del launch
    assert read(memory) == [0, 1]


def test_queued_work_retains_an_address(stream, bind_address):
    address = (memory := ints(0)).handle
    launch = bind_address(address)
    with held(stream):
        stream.launch(launch)
        del launch, memory
        assert ledger.holds(address)
    assert not is_retained(address)


def test_bound_kernel_graph_and_executable_retain_an_address(stream, graph, bind_address):
    with ints(0) as memory:
        launch = bind_address(address := memory.handle)
    assert is_retained(address)
    graph.add_kernel(launch)
    del launch
    assert is_retained(address)
    executable, result = graph.instantiate(), ints(0)
    graph.close()
    assert is_retained(address)
    executable.launch(stream)
    stream.synchronize()
    stream.launch(cf.Kernel(SOURCE, "load"), result, address, grid=1, block=1)
    assert read(result) == 1
    executable.close()
    assert not is_retained(address)


def test_integer_update_exchanges_the_retained_allocation(stream, graph):
    old, new = ints(0), ints(0)
    old_address, new_address = old.handle, new.handle
    node = graph.add_kernel(cf.Kernel(SOURCE, "by_integer"), 0, grid=1, block=1)
    executable = graph.instantiate()
    executable[node].args[0] = old_address
    old.close()
    assert is_retained(old_address)
    executable[node].args[0] = new_address
    assert not is_retained(old_address)
    stream.delay(0.05)
    executable.launch(stream)
    assert read(new) == 1
    new.close()
    executable[node].args[0] = 0
    assert not is_retained(new_address)


def test_pointer_into_released_memory_raises(stream):
    address = (memory := ints(0, 0)).handle
    with held(stream):
        stream.fill(memory, 1)
        memory.close()
        assert find_allocation(address) is None
        with pytest.raises(cf.ClosedError, match=hex(address + 4)):
            stream.launch(add(address + 4))


def test_index_has_only_published_addresses_and_retains_nothing():
    memory = ints(0, 0)
    block = memory._open().block
    assert find_allocation(address := block.handle) is None
    assert memory.pointer_attributes.device_address == address
    assert find_allocation(address + 7) is block
    assert find_allocation(address + 8) is None
    del memory, block
    assert not is_retained(address)
    assert find_allocation(address) is None


def test_numpy_view_address_retains_pinned_memory():
    with cf.PinnedMemory(1, "i4") as memory:
        launch = add(address := np.asarray(memory).ctypes.data)
    assert is_retained(address)
    del launch
    assert not is_retained(address)


@pytest.mark.parametrize("dtype", ["i8", ARGS, [("tag", "u1"), ("target", "u8")]])
def test_table_retains_exactly_its_targets(dtype):
    buffers = [ints(0) for _ in range(3)]
    addresses = [buffer.handle for buffer in buffers]
    array = np.zeros(100_000, dtype)
    column = array["target"] if array.dtype.names else array
    column[:] = 1 << 40
    column[[1, -1]] = addresses[:2]
    table = cf.DeviceMemory.from_numpy(array)
    buffers.clear()
    assert list(map(is_retained, addresses)) == [True, True, False]
    table.close()
    assert not ledger.settled("memory")


def test_overwritten_address_is_released_after_earlier_work(stream):
    old, constant, staging = ints(0), ints(0), cf.PinnedMemory.from_numpy(np.zeros(1, "u8"))
    old_address, constant_address = old.handle, constant.handle
    table = make_table(old_address, constant_address)
    launch = bind_table(table)
    del old, constant
    with held(stream):
        stream.launch(launch)
        stream.copy(table[:1], staging)
        assert ledger.holds(old_address)
    assert (is_retained(old_address), is_retained(constant_address)) == (False, True)


def test_captured_upload_retains_old_and_new_targets(stream):
    old, new = ints(0), ints(0)
    table = make_table(old_address := old.handle)
    launch = bind_table(table)
    with stream.capture() as capture:
        stream.copy(table, cf.PinnedMemory.from_numpy(np.array([new.handle], "u8")))
    old.close()
    assert is_retained(old_address)
    kit.run(capture.graph, stream)
    capture.graph.close()
    stream.delay(0.05)
    stream.launch(launch)
    assert read(new) == 1


def test_table_waits_for_a_stream_ordered_target(stream, other):
    kernel = cf.Kernel(SOURCE, "by_table")
    table, staging = cf.DeviceMemory(1, "u8"), cf.PinnedMemory(1, "u8")
    with held(stream):
        target = cf.DeviceMemory(1, "i4", stream=stream)
        stream.fill(target, 0)
        np.asarray(staging)[0] = target.handle
        other.copy(table, staging)
        assert not other.done
    stream.synchronize()
    other.launch(kernel, table, grid=1, block=1)
    assert read(target) == 1


def test_collected_table_cycle_outlasts_its_work(stream):
    target, first, second = ints(0), make_table(0, 0), make_table(0)
    stream.copy(first, np.array([address := target.handle, second.handle], "u8"))
    stream.copy(second, np.array([first.handle], "u8"))
    launch = bind_table(first)
    stream.synchronize()
    with held(stream):
        stream.launch(launch)
        del launch, target, first, second
        gc.collect()
        assert ledger.holds(address)


def test_long_chain_of_tables_is_retained_and_released():
    head = ints(0)
    tail_address = head.handle
    for _ in range(1500):
        head = make_table(head.handle)
    assert is_retained(tail_address)
    head.close()
    assert not ledger.settled("memory")


def test_rebind_treats_a_retained_address_as_opaque(graph):
    memory = ints(0)
    graph.add_kernel(add(memory.handle), after=graph.add_kernel(add(memory)))
    with pytest.raises(cf.GraphUpdateError, match="raw address"):
        graph.instantiate().rebind(memory, ints(0))


@pytest.mark.parametrize(
    ("declaration", "expected"),
    [
        ("const double& x", "const double*"),
        ("double &x", "double*"),
        ("float&& x", "float*"),
        ("float*& x", "void**"),
    ],
)
def test_stated_reference_is_a_pointer(declaration, expected):
    (parameter,) = Signature.stated("kernel", declaration).parameters
    assert (str(parameter), parameter.pointer, parameter.size) == (expected, True, 8)
