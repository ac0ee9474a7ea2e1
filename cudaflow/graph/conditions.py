"""Conditions, and the conditional nodes that they drive."""

from __future__ import annotations

from typing import Any

from ..errors import OwnershipError
from ..kernels.signature import Symbolic
from ..operations.params import ConditionalKind
from ..ownership import Native
from ..resources.device import ExecutionContext
from ..runtime import OnDevice, call, require, rt
from ..values import instance, integer
from .state import Dependencies, GraphState
from .tree import GraphBound, Slot

# In the order of cudaGraphConditionalNodeType.
CONDITIONAL_KINDS: tuple[ConditionalKind, ...] = "if", "while", "switch"
MOST_CASES = 1 << 16


class ConditionHandle(GraphBound, Native):
    __slots__ = ("slot", "tree_key")

    def __init__(self, handle: int, state: GraphState) -> None:
        super().__init__(handle, state.tree.device)
        self.guarded = True
        self.tree_key = state.tree.key
        # The conditional node that it drives.
        self.slot: Slot | None = None

    def __str__(self) -> str:
        return "A condition"


class Condition(Symbolic):
    """The value that drives one conditional node, from `Graph.condition`.

    Pass it to a kernel of the same graph for a `cudaGraphConditionalHandle` parameter, and set it
    there with `cudaGraphSetConditional`.
    """

    __slots__ = ("_default", "_handle_was_read", "_is_a_blocks", "_native", "_options")
    _native: ConditionHandle

    def __init__(
        self, state: GraphState, default: int, reset: bool, context: ExecutionContext | None
    ) -> None:
        state.check_kind("conditional")
        self._default = integer(default, "default", 0, 2**32 - 1)
        self._is_a_blocks = self._handle_was_read = False
        self._options = reset, context
        flags = int(bool(reset))
        with OnDevice(state.tree.device):
            if context is None:
                create = rt.cudaGraphConditionalHandleCreate
                handle = call("create", "a condition", create, state.handle, self._default, flags)
            elif instance(context, "context", ExecutionContext).device.index != state.tree.device:
                raise ValueError(f"{context} is not on the graph's device, {state.tree.device}")
            else:
                create = require("cudaGraphConditionalHandleCreate_v2", "13.0", "context=")
                handle = create(state.handle, context.handle, self._default, flags)
        self._native = ConditionHandle(int(handle), state)
        state.conditions[self] = None

    def _copy_to(self, state: GraphState) -> Condition:
        copy = Condition(state, self._default, *self._options)
        copy._is_a_blocks = self._is_a_blocks
        return copy

    @property
    def handle(self) -> int:
        self._handle_was_read = True
        return int(self._native.handle)

    @property
    def default(self) -> int:
        return self._default

    def __repr__(self) -> str:
        return f"<Condition default={self._default} for {self._native.slot or 'no node'}>"


def check_condition(state: GraphState, condition: Condition) -> None:
    native = instance(condition, "condition", Condition)._native
    if native.tree_key is not state.tree.key or not state.sees(condition):
        raise OwnershipError("A condition drives a node of its own graph, or of one nested in it.")
    if native.slot is not None:
        raise ValueError(f"A condition drives one node, and this one already drives {native.slot}")


def add_conditional(
    state: GraphState,
    kind: ConditionalKind,
    condition: Condition,
    body_count: int,
    after: Dependencies,
    label: str | None,
) -> Slot:
    state.check_kind("conditional")
    check_condition(state, condition)
    params = rt.cudaGraphNodeParams()
    params.type = rt.cudaGraphNodeType.cudaGraphNodeTypeConditional
    params.conditional.handle = condition._native.handle
    params.conditional.type = rt.cudaGraphConditionalNodeType(CONDITIONAL_KINDS.index(kind))
    params.conditional.size = body_count

    def create(graph: Any, before: list[Any]) -> Any:
        return call(
            "add", f"a {kind} node", rt.cudaGraphAddNode, graph, before, None, len(before), params
        )

    slot = condition._native.slot = state.insert("conditional", kind, create, after, label)
    state.extras[slot] = condition, kind
    # Copied with int(): the bindings give views of memory that CUDA owns.
    bodies = [rt.cudaGraph_t(int(body)) for body in params.conditional.phGraph_out]
    state.inner[slot] = tuple(GraphState(state.tree, body, "body", state, slot) for body in bodies)
    return slot
