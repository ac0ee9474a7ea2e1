"""A node's parameters, asked of CUDA where cudaflow did not add the node itself."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from ..errors import NotSupportedError
from ..operations import params
from ..resources.blocks import pointer_attributes
from ..runtime import call, rt
from . import dump, edges
from .conditions import CONDITIONAL_KINDS
from .state import GraphState, node_type
from .tree import Slot

_SIZES = r"(\{[\d,]+\}|\d+)"
_LAUNCH = re.compile(rf"\{{ID \| [^|]*\| (.*)<<<{_SIZES},{_SIZES},(\d+)>>>")


def describe(state: GraphState, slot: Slot) -> params.Params:
    if operation := state.operations.get(slot):
        return operation.params
    return _READERS[slot.kind](state, slot)


def _ask(slot: Slot, name: str) -> Any:
    return call("inspect", slot, getattr(rt, f"cudaGraph{name}"), slot.handle)


def native_params(slot: Slot, form: str) -> Any:
    return _ask(slot, f"{form}GetParams")


def _from_dump(state: GraphState, slot: Slot, pattern: re.Pattern[str]) -> re.Match[str]:
    """CUDA gives the parameters of library kernels and of conditionals in its DOT dump alone."""
    if not (match := pattern.search(dump.dumped(state.tree, int(slot.handle)))):
        raise NotSupportedError(f"This driver does not describe another library's {slot}.")
    return match


def _kernel(state: GraphState, slot: Slot) -> params.Params:
    def dim3(text: str) -> tuple[int, int, int]:
        x, y, z, *_ = (*map(int, text.strip("{}").split(",")), 1, 1)
        return x, y, z

    name, grid, block, shared_bytes = _from_dump(state, slot, _LAUNCH).groups()
    return params.KernelParams(name, dim3(grid), dim3(block), int(shared_bytes))


def _conditional(state: GraphState, slot: Slot) -> params.Params:
    if slot in state.extras:
        return params.ConditionalParams(state.extras[slot][1], len(state.inner[slot]))
    match = _from_dump(state, slot, dump.CONDITIONAL)
    kind = next(kind for kind in CONDITIONAL_KINDS if kind == match[1].lower())
    return params.ConditionalParams(kind, len(re.findall(r"graph_\d+", match.string)))


def _copy(state: GraphState, slot: Slot) -> params.Params:
    copy = native_params(slot, "MemcpyNode")
    if int(copy.kind) < len(params.DIRECTIONS):
        direction = params.DIRECTIONS[int(copy.kind)]
    else:
        ends = (int(end.ptr) for end in (copy.srcPtr, copy.dstPtr))
        # An end with no pointer is a CUDA array.
        spaces = (pointer_attributes(end).space if end else "device" for end in ends)
        direction = params.direction(*spaces)
    width, height, depth = copy.extent.width, copy.extent.height, copy.extent.depth
    return params.CopyParams(width * height * depth, direction, height, depth)


def _fill(state: GraphState, slot: Slot) -> params.Params:
    fill = native_params(slot, "MemsetNode")
    nbytes = fill.width * fill.elementSize * fill.height
    return params.FillParams(nbytes, fill.elementSize, fill.value, fill.height)


def _call(state: GraphState, slot: Slot) -> params.Params:
    host = native_params(slot, "HostNode")
    return params.CallParams(bool(int(host.fn)), bool(int(host.userData)))


def _child(state: GraphState, slot: Slot) -> params.Params:
    child = state.inner[slot][0].handle
    queries = rt.cudaGraphGetNodes, rt.cudaGraphGetRootNodes, rt.cudaGraphGetEdges
    return params.ChildParams(*(edges.count(query, child) for query in queries))


def _alloc(state: GraphState, slot: Slot) -> params.Params:
    alloc = native_params(slot, "MemAllocNode")
    nbytes = state.extras[slot].nbytes if slot in state.extras else alloc.bytesize
    return params.AllocParams(nbytes, alloc.poolProps.location.id, alloc.accessDescCount)


def _event(name: str) -> Callable[[GraphState, Slot], params.Params]:
    return lambda _, slot: params.EventParams(bool(int(_ask(slot, f"Event{name}NodeGetEvent"))))


def _semaphore(name: str) -> Callable[[GraphState, Slot], params.Params]:
    query = f"ExternalSemaphores{name}NodeGetParams"
    return lambda _, slot: params.SemaphoreParams(_ask(slot, query).numExtSems)


def allocated_address(slot: Slot) -> int:
    """The address that an allocation or free node is about."""
    if slot.kind == "alloc":
        return int(native_params(slot, "MemAllocNode").dptr)
    return int(native_params(slot, "MemFreeNode"))


_READERS: dict[str, Callable[[GraphState, Slot], params.Params]] = {
    "alloc": _alloc,
    "call": _call,
    "child": _child,
    "conditional": _conditional,
    "copy": _copy,
    "empty": lambda _, slot: params.EmptyParams(),
    "fill": _fill,
    "free": lambda _, slot: params.FreeParams(bool(allocated_address(slot))),
    "kernel": _kernel,
    "opaque": lambda _, slot: params.OpaqueParams(node_type(slot.handle)),
    "record": _event("Record"),
    "semaphore signal": _semaphore("Signal"),
    "semaphore wait": _semaphore("Wait"),
    "wait": _event("Wait"),
}
