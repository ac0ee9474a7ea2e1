"""Disabled nodes keep the order of their neighbours, and write no user memory."""

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import digit, held, ints, read
from ledger import ledger
from test_foreign_graphs import Foreign, native

MEMORY_TYPES = {
    "device": cf.DeviceMemory.from_numpy,
    "pinned": cf.PinnedMemory.from_numpy,
    "managed": cf.ManagedMemory.from_numpy,
    "pageable": np.array,
}


def to_list(memory):
    return np.asarray(memory.to_numpy() if isinstance(memory, cf.Memory) else memory).tolist()


def launch_and_wait(executable, stream):
    executable.launch(stream)
    stream.synchronize()


def check_toggling(stream, enqueue_transfer, dst, expected):
    """Put the transfer between a slow kernel and its dependent, then disable and enable it."""
    x, initial = ints(0), to_list(dst)
    with stream.capture() as capture:
        stream.delay(0.002)
        stream.launch(digit(x, 1))
        enqueue_transfer()
        stream.launch(digit(x, 2))
    executable = capture.graph.instantiate()
    node = executable[capture.graph.nodes[2]]
    capture.graph.close()
    node.enabled = False
    launch_and_wait(executable, stream)
    assert (read(x), to_list(dst), node.enabled) == (12, initial, False)
    node.enabled = True
    launch_and_wait(executable, stream)
    assert (read(x), to_list(dst), node.enabled) == (1212, expected, True)


@pytest.mark.parametrize("memory_type", ["device", "pinned", "managed"])
@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("size", [3, 100_003])
def test_disabled_fill_keeps_order(stream, memory_type, dtype, size):
    dst = MEMORY_TYPES[memory_type](np.ones(size + 1, dtype))[1:]
    check_toggling(stream, lambda: stream.fill(dst, 7), dst, [7] * size)


@pytest.mark.parametrize("dst_type", MEMORY_TYPES)
@pytest.mark.parametrize("src_type", MEMORY_TYPES)
@pytest.mark.parametrize("size", [3, 100_003])
def test_disabled_copy_keeps_order(stream, dst_type, src_type, size):
    dst = MEMORY_TYPES[dst_type](np.ones(size, "i4"))
    src = MEMORY_TYPES[src_type](np.full(size, 7, "i4"))
    check_toggling(stream, lambda: stream.copy(dst, src), dst, [7] * size)


@pytest.mark.parametrize("memory_type", ["device", "pinned"])
@pytest.mark.parametrize("kind", ["copy", "fill"])
def test_disabled_foreign_transfer_keeps_order(stream, kind, memory_type):
    dst, src = MEMORY_TYPES[memory_type](np.ones(2, "i4")), ints(0, 0)

    def enqueue_transfer():
        if kind == "fill":
            native("MemsetAsync", dst.handle, 0, 8, stream.handle)
        else:
            direction = rt.cudaMemcpyKind.cudaMemcpyDefault
            native("MemcpyAsync", dst.handle, src.handle, 8, direction, stream.handle)

    check_toggling(stream, enqueue_transfer, dst, [0, 0])


def test_copy_to_unpooled_memory_can_be_disabled(stream, graph):
    address, src, result = native("Malloc", 4), ints(7), np.zeros(1, "i4")
    direction = rt.cudaMemcpyKind.cudaMemcpyDefault
    native("GraphAddMemcpyNode1D", graph.handle, [], 0, address, src.handle, 4, direction)
    executable = graph.instantiate()
    native("MemsetAsync", address, 0, 4, stream.handle)
    for is_enabled, expected in (False, 0), (True, 7):
        executable[graph.nodes[0]].enabled = is_enabled
        executable.launch(stream)
        native("MemcpyAsync", result.ctypes.data, address, 4, direction, stream.handle)
        stream.synchronize()
        assert result[0] == expected
    native("Free", address)


@pytest.mark.gpu
@pytest.mark.parametrize("is_foreign", [False, True])
def test_copy_to_pytorch_tensor_can_be_disabled(stream, is_foreign):
    torch = pytest.importorskip("torch")
    dst, src = torch.ones(5, device="cuda"), torch.full((5,), 7.0, device="cuda")
    torch.cuda.synchronize()
    with stream.capture() as capture:
        if is_foreign:
            with stream.current():
                dst.copy_(src)
        else:
            stream.copy(dst, src)
    executable = capture.graph.instantiate()
    for is_enabled, expected in (False, 1), (True, 7):
        executable[capture.graph.nodes[0]].enabled = is_enabled
        launch_and_wait(executable, stream)
        assert dst.tolist() == [expected] * 5


def test_foreign_node_is_restored_from_the_executable_not_the_graph(stream):
    x, y = ints(0), ints(0)
    first, second = (
        cf.Graph.wrap(Foreign(cf.Graph().add_fill(memory, value).graph))
        for memory, value in ((x, 1), (y, 2))
    )
    executable = first.instantiate()
    node = executable[first.nodes[0]]
    node.enabled = False
    executable.update(second)
    second.nodes[0].update(x, 3)
    launch_and_wait(executable, stream)
    assert (read(x), read(y)) == (0, 0)
    node.enabled = True
    launch_and_wait(executable, stream)
    assert (read(x), read(y)) == (0, 2)


def test_foreign_two_dimensional_fill_cannot_be_disabled(stream, graph, monkeypatch):
    graph.add_fill(x := ints(0, 0), 1)
    wrapped, get_params = cf.Graph.wrap(Foreign(graph)), rt.cudaGraphMemsetNodeGetParams

    def get_two_dimensional_params(handle):
        error, params = get_params(handle)
        params.width, params.height, params.pitch = 1, 2, 4
        return error, params

    # The simulator cannot run such a fill.
    monkeypatch.setattr(rt, "cudaGraphMemsetNodeGetParams", get_two_dimensional_params)
    executable = wrapped.instantiate()
    with pytest.raises(cf.NotSupportedError, match="one-dimensional"):
        executable[wrapped.nodes[0]].enabled = False
    launch_and_wait(executable, stream)
    assert (read(x), executable[wrapped.nodes[0]].enabled) == ([1, 1], True)


@pytest.mark.parametrize("method", ["node", "rebind", "child", "graph"])
@pytest.mark.parametrize("kind", ["copy", "fill", "wide fill"])
def test_update_of_disabled_node_applies_when_enabled(stream, kind, method):
    dtype = "i8" if kind == "wide fill" else "i4"
    old, new, src = (cf.DeviceMemory.from_numpy(np.full(3, n, dtype)) for n in (0, 0, 7))

    def build_child(dst):
        graph = cf.Graph()
        add_node = graph.add_copy if kind == "copy" else graph.add_fill
        return add_node(dst, src if kind == "copy" else 7, label="transfer").graph

    def build_parent(dst):
        return cf.Graph().add_child(build_child(dst), label="child").graph

    executable = build_parent(old).instantiate()
    node = executable["transfer"]
    params, node.enabled = node.params, False
    {
        "node": lambda: node.update(dst=new),
        "rebind": lambda: executable.rebind(old, new),
        "child": lambda: executable["child"].update(build_child(new)),
        "graph": lambda: executable.update(build_parent(new)),
    }[method]()
    launch_and_wait(executable, stream)
    assert (read(old), read(new), node.enabled, node.params) == ([0] * 3, [0] * 3, False, params)
    node.enabled = True
    launch_and_wait(executable, stream)
    assert (read(old), read(new)) == ([0] * 3, [7] * 3)


def test_disabled_nodes_in_a_loop_body_keep_order(stream):
    x, y, z, remaining = ints(0), ints(0), ints(0), ints(2)
    with stream.capture() as capture, stream.while_(remaining) as body:
        body.delay(0.002)
        body.launch(digit(x, 1))
        body.fill(y, 7, label="fill")
        body.copy(z, x, label="copy")
        body.launch(digit(x, 2))
        body.launch(kit.add(remaining, -1))
    executable = capture.graph.instantiate()
    for is_enabled, expected in (False, (1212, 0, 0)), (True, (1212, 7, 121)):
        executable["fill"].enabled = executable["copy"].enabled = is_enabled
        stream.fill(x, 0), stream.fill(remaining, 2)
        launch_and_wait(executable, stream)
        assert (read(x), read(y), read(z)) == expected


def test_transfers_of_graph_allocation_can_be_disabled(stream, graph):
    memory, result = graph.add_alloc(1, "i4").memory, ints(0)
    fill = graph.add_fill(memory, 2, after=graph.add_fill(memory, 1))
    copy = graph.add_copy(memory, ints(3), after=fill)
    graph.add_copy(result, memory, after=copy)
    graph.add_free(memory)
    executable = graph.instantiate()
    for is_enabled, expected in (False, 1), (True, 3):
        executable[fill].enabled = executable[copy].enabled = is_enabled
        launch_and_wait(executable, stream)
        assert read(result) == expected


def test_update_is_rejected_if_disabled_node_was_removed(stream, graph):
    x = ints(0)
    node = graph.add_fill(x, 1)
    executable = graph.instantiate()
    executable[node].enabled = False
    graph.remove(node)
    new_node = graph.add_fill(x, 2)
    with pytest.raises(cf.GraphUpdateError, match="still be in the instantiated") as caught:
        executable.update(graph)
    launch_and_wait(executable, stream)
    assert (caught.value.node, read(x)) == (new_node, 0)


def test_toggling_neither_blocks_nor_affects_launches_in_flight(stream, graph):
    x, total = ints(0), ints(0)
    fill = graph.add_fill(x, 5, after=graph.add_fill(x, 1))
    source = "__global__ void append(int* y, const int* x) { *y = *y * 10 + *x; }"
    graph.add_kernel(cf.Kernel(source, "append"), total, x, grid=1, block=1, after=fill)
    executable = graph.instantiate(upload=stream)
    allocation_count = len(ledger.settled("memory"))
    with held(stream):
        for is_enabled in False, True, False, True:
            executable[fill].enabled = is_enabled
            executable.launch(stream)
    assert read(total) == 1515
    assert len(ledger.settled("memory")) == allocation_count + 1


@pytest.mark.simulator
def test_simulator_rejects_native_disabling_of_memset(graph):
    node = graph.add_fill(ints(0), 1)
    executable = graph.instantiate()
    with pytest.raises(cf.NotSupportedError, match="does not model"):
        call("disable", node, rt.cudaGraphNodeSetEnabled, executable.handle, node.handle, 0)
