"""Adding, reading and changing each type of node."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ..bindings import rt
from . import space, work
from .api import api, expect, unmodelled
from .devices import MOST_URGENT
from .executables import Executable
from .graphs import PLAIN, Graph, Node, edge_data
from .kernels import launch
from .streams import Event
from .work import Work

_PRIORITY = 8
_ATTRIBUTE_BYTES = 12


def _add(handle: Any, before: Any, job: Work) -> Node:
    graph = Graph.of(handle)
    sources = graph.members(before)
    expect(len(set(sources)) == len(sources))
    return graph.add(job, dict.fromkeys(sources, PLAIN))


def _typed(handle: Any, kind: int) -> Node:
    node = Node.of(handle)
    expect(node.work.kind == kind)
    return node


def _model(kind: int, make: Callable[..., Work], add: str, get: str = "", set_: str = "") -> None:
    """Register the functions of one type of node. `make` takes their trailing arguments."""

    @api(1, name=f"cudaGraphAdd{add}")
    def add_node(graph: Any, before: Any, count: int, *args: Any) -> Any:
        return _add(graph, before, make(*args)).handle

    @api(name=f"cudaGraph{set_}")
    def set_params(node: Any, *args: Any) -> None:
        _typed(node, kind).work = make(*args)

    @api(name=f"cudaGraphExec{set_}")
    def set_in_executable(executable: Any, node: Any, *args: Any) -> None:
        Executable.of(executable).replace(_typed(node, kind), make(*args))

    api(1, name=f"cudaGraph{get}")(lambda node: _typed(node, kind).work.params)


def _allocation(params: Any) -> Work:
    expect(params.bytesize)
    allocation = space.Allocation(params.bytesize, space.DEVICE, pooled=True)
    params.dptr, allocation.has_alloc_node = allocation.address, True
    return Work(work.ALLOC, allocation.map, params, allocation)


def _free(address: int) -> Work:
    allocation = space.known(address)
    expect(not allocation.has_free_node)
    allocation.has_free_node = True
    return Work(work.FREE, allocation.unmap, address, allocation)


def _event(kind: int) -> Callable[[Any], Work]:
    return lambda handle: Work(kind, None, Event.of(handle).handle, Event.of(handle))


def _semaphore(kind: int) -> Callable[[Any], Work]:
    return lambda params: (
        unmodelled("semaphores") if params.numExtSems else Work(kind, None, params)
    )


_model(work.EMPTY, lambda: Work(work.EMPTY), "EmptyNode")
_model(work.KERNEL, launch, "KernelNode", set_="KernelNodeSetParams")
_model(work.MEMCPY, work.copy, "MemcpyNode1D", "MemcpyNodeGetParams", "MemcpyNodeSetParams1D")
_model(work.MEMSET, work.fill, "MemsetNode", "MemsetNodeGetParams", "MemsetNodeSetParams")
_model(
    work.HOST,
    lambda params: work.host(params.fn, params.userData),
    *("HostNode", "HostNodeGetParams", "HostNodeSetParams"),
)
_model(work.ALLOC, _allocation, "MemAllocNode", "MemAllocNodeGetParams")
_model(work.FREE, _free, "MemFreeNode", "MemFreeNodeGetParams")
for _kind, _name in (work.RECORD, "EventRecordNode"), (work.WAIT, "EventWaitNode"):
    _model(_kind, _event(_kind), _name, f"{_name}GetEvent", f"{_name}SetEvent")
for _kind, _verb in (work.SIGNAL, "Signal"), (work.SEMAPHORE, "Wait"):
    _name = f"ExternalSemaphores{_verb}Node"
    _model(_kind, _semaphore(_kind), _name, f"{_name}GetParams")


@api()
def cudaGraphKernelNodeSetAttribute(handle: Any, which: Any, value: Any) -> None:
    raw = ctypes.string_at(value.getPtr(), _ATTRIBUTE_BYTES)
    if int(which) == _PRIORITY:
        raw = bytes(ctypes.c_int(min(max(value.priority, MOST_URGENT), 0)))
    _typed(handle, work.KERNEL).attributes[int(which)] = raw


@api(1)
def cudaGraphKernelNodeGetAttribute(handle: Any, which: Any) -> Any:
    value = rt.cudaKernelNodeAttrValue()
    raw = _typed(handle, work.KERNEL).attributes.get(int(which), b"")
    ctypes.memmove(value.getPtr(), raw, len(raw))
    return value


@api()
def cudaGraphKernelNodeCopyAttributes(target: Any, source: Any) -> None:
    _typed(target, work.KERNEL).attributes = dict(_typed(source, work.KERNEL).attributes)


def _child_copy(handle: Any, parent: Graph) -> list[Graph]:
    expect(not Graph.of(handle).is_unique, 801)
    return [Graph.of(handle).copy(parent, {}, public=True)]


@api(1)
def cudaGraphAddChildGraphNode(graph: Any, before: Any, count: int, child: Any) -> Any:
    inner = _child_copy(child, Graph.of(graph))
    node = _add(graph, before, Work(work.CHILD))
    node.inner = inner
    return node.handle


api(1, name="cudaGraphChildGraphNodeGetGraph")(lambda n: _typed(n, work.CHILD).inner[0].handle)


@api()
def cudaGraphNodeSetParams(handle: Any, params: Any) -> None:
    if int(params.type) != work.CHILD:
        unmodelled(f"cudaGraphNodeSetParams for {params.type.name}")
    node = _typed(handle, work.CHILD)
    (old,), node.inner = node.inner, _child_copy(params.graph.graph, node.graph)
    old.destroy()


@api(1)
def cudaGraphConditionalHandleCreate(graph: Any, default: int, reset: int) -> Any:
    # The handle is the address of the value, so that a kernel can set it by itself.
    value = ctypes.c_uint(default if reset else 0xFFFFFFFF)
    Graph.of(graph).conditions[ctypes.addressof(value)] = value, default if reset else None
    return rt.cudaGraphConditionalHandle(ctypes.addressof(value))


@api(1)
def cudaGraphConditionalHandleCreate_v2(graph: Any, context: Any, *args: int) -> Any:
    return cudaGraphConditionalHandleCreate(graph, *args)


@api(1)
def cudaGraphAddNode(handle: Any, before: Any, data: Any, count: int, params: Any) -> Any:
    if int(params.type) != work.CONDITIONAL:
        unmodelled(f"cudaGraphAddNode for {params.type.name}")
    graph, asked = Graph.of(handle), params.conditional
    kind, condition = int(asked.type), int(asked.handle)
    expect(1 <= asked.size <= (2, 1, asked.size)[kind])
    owner: Graph | None = graph
    while owner and condition not in owner.conditions:
        owner = owner.parent
    expect(owner)
    bodies = [Graph(graph).register() for _ in range(asked.size)]
    handles = (ctypes.c_void_p * asked.size)(*(body.number for body in bodies))
    sources = dict(zip(graph.members(before), edge_data(data, count), strict=True))
    node = graph.add(Work(work.CONDITIONAL, None, kind, (condition, handles)), sources)
    node.inner = bodies
    # phGraph_out, which the bindings let nobody but CUDA point at an array.
    ctypes.c_void_p.from_address(asked.getPtr() + 16).value = ctypes.addressof(handles)
    return node.handle
