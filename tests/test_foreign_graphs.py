"""Graphs that other code has built."""

import ctypes
import gc
import weakref

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import ints, read, run
from ledger import ledger


def native(function, *args):
    return call("build", "a foreign graph", getattr(rt, f"cuda{function}"), *args)


class Foreign:
    """Owns a native copy of a graph, as another library's object would."""

    def __init__(self, source):
        self.graph = int(native("GraphClone", source.handle))
        self.operands = source

    def __del__(self):
        native("GraphDestroy", self.graph)


def test_cuda_describes_foreign_nodes_as_we_do_our_own(graph):
    x, event = cf.DeviceMemory(8, "u2"), cf.Event()
    first = graph.add_kernel(kit.kernel("nothing"), grid=(2, 3), block=(4, 1, 5), shared_bytes=64)
    graph.add_kernel(kit.add(ints(0)), after=(first, cf.EdgeData(2)))
    graph.add_fill(x, 258, after=first)
    for dst, src in (x, np.ones(8, "u2")), (cf.PinnedMemory(8, "u2"), x), (x[:4], x[4:]):
        graph.add_copy(dst, src)
    graph.add_wait(event, after=graph.add_record(event))
    graph.add_call(print)
    graph.add_empty()
    graph.add_child(cf.Graph().add_kernel(kit.add(ints(0))).graph)
    wrapped = cf.Graph.wrap(Foreign(graph))
    assert wrapped.snapshot() == graph.snapshot()
    assert wrapped.nodes[-1].child.snapshot() == graph.nodes[-1].child.snapshot()
    assert list(map(type, wrapped)) == list(map(type, graph))
    with pytest.raises(cf.NotSupportedError, match="cudaflow added"):
        wrapped.nodes[0].args[0]


def test_nodes_added_behind_our_back_are_found(graph):
    first = graph.add_empty()
    before = [rt.cudaGraphNode_t(first.handle)]
    for verb, params in (
        ("Signal", rt.cudaExternalSemaphoreSignalNodeParams()),
        ("Wait", rt.cudaExternalSemaphoreWaitNodeParams()),
    ):
        native(f"GraphAddExternalSemaphores{verb}Node", graph.handle, before, 1, params)
    assert {(type(node), node.params) for node in first.dependents} == {
        (cf.SemaphoreSignalNode, cf.SemaphoreParams(0)),
        (cf.SemaphoreWaitNode, cf.SemaphoreParams(0)),
    }


def test_a_foreign_conditional_is_described(graph):
    params = rt.cudaGraphNodeParams()
    params.type = rt.cudaGraphNodeType.cudaGraphNodeTypeConditional
    params.conditional.handle = native("GraphConditionalHandleCreate", graph.handle, 0, 1)
    params.conditional.type = rt.cudaGraphConditionalNodeType.cudaGraphCondTypeSwitch
    params.conditional.size = 3
    native("GraphAddNode", graph.handle, [], None, 0, params)
    assert graph.nodes[0].params == cf.ConditionalParams("switch", 3)
    with pytest.raises(cf.NotSupportedError, match="conditional nodes"):
        graph.clone()


@pytest.mark.parametrize(
    ("newer", "code"),
    [
        (lambda handle: (0, 12), 12),
        (lambda handle: rt.cudaGraphNodeType(99), None),
        (lambda handle: (rt.cudaError_t.cudaErrorUnknown, None), None),
    ],
    ids=["to cudaflow", "to the bindings", "to the runtime"],
)
def test_an_unknown_kind_is_an_opaque_node(graph, monkeypatch, newer, code):
    native("GraphAddEmptyNode", graph.handle, [], 0)
    monkeypatch.setattr(rt, "cudaGraphNodeGetType", newer)
    (node,) = graph.nodes
    assert (type(node), node.params) == (cf.OpaqueNode, cf.OpaqueParams(code))
    assert graph.add_empty(after=node).dependencies == (node,)


def test_wrap_holds_the_owner_for_all_that_derives_from_it(stream):
    owner = Foreign(kit.chain(x := ints(0), 1, 2))
    alive = weakref.ref(owner)
    with cf.Graph.wrap(owner) as wrapped:
        assert cf.Graph.wrap(owner.graph) is wrapped
        step = cf.Graph().add_child(wrapped).graph.instantiate()
    del owner
    ledger.settled()
    assert alive() is not None
    step.launch(stream)
    step.close()
    stream.synchronize()
    assert read(x) == 12
    ledger.settled()
    assert alive() is None


def test_what_we_add_to_a_borrowed_graph_lasts_as_long_as_it_does(stream):
    owner, out = Foreign(cf.Graph()), ints(0)
    with cf.Graph.wrap(owner.graph) as wrapped, ints(8) as source:
        wrapped.add_copy(out, source)
        address = source.handle
        with pytest.raises(cf.NotSupportedError, match="borrowed"):
            stream.capture(into=wrapped).__enter__()
    ledger.settled()
    assert ledger.holds(address)
    run(cf.Graph.wrap(owner), stream)
    assert read(out) == 8
    del owner
    assert kit.eventually(lambda: not ledger.holds(address))


def test_bad_handles(graph):
    assert cf.Graph.wrap(graph.handle) is graph
    with pytest.raises(ValueError, match="null"):
        cf.Graph.wrap(0)
    with pytest.raises(TypeError, match="neither a CUDA graph"):
        cf.Graph.wrap(ctypes)


@pytest.mark.gpu
def test_a_pytorch_graph(stream):
    torch = pytest.importorskip("torch")
    x, theirs = torch.zeros(1 << 16, device="cuda"), torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.graph(theirs):
        x.add_(1)
    graph, left = cf.Graph.wrap(theirs), ints(3)
    del theirs
    gc.collect()
    params = graph.nodes[0].params
    assert "elementwise_kernel" in params.name
    assert (1 << 16) % (params.grid[0] * params.block[0]) == 0 < params.grid[0] - 1
    with stream.capture() as capture, stream.while_(left) as body:
        body.add_child(graph)
        body.launch(kit.add(left, -1))
    run(capture.graph, stream)
    assert x.sum().item() == 3 << 16


@pytest.mark.gpu
def test_a_cupy_graph():
    cupy = pytest.importorskip("cupy")
    kernel, x = cupy.RawKernel(kit.SOURCE, "add"), cupy.zeros(1, "i4")
    kernel.compile()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        kernel((2, 3), (4,), (x, np.int32(1)), shared_mem=16)
        graph = cf.Graph.wrap(stream.end_capture())
    assert graph.nodes[0].params == cf.KernelParams("add", (2, 3, 1), (4, 1, 1), 16)
    run(graph, cf.Stream.wrap(stream))
    assert x.item() == 24
