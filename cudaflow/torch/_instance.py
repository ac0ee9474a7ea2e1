"""One captured call, with all that a replay needs."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from ._backend import Backend, Recording
from ._guards import Guards
from ._locations import Location
from ._scalars import ScalarInputs
from ._side_effects import StaticGradients, Write
from ._signature import CallArguments
from ._static_buffers import OutputTemplate, StaticInputs


@attrs.define(eq=False, kw_only=True)
class GraphInstance:
    backend: Backend
    recording: Recording
    inputs: StaticInputs
    scalars: ScalarInputs
    outputs: OutputTemplate
    gradients: StaticGradients
    # One for each value of `outputs`, or None for a write that is not repeated.
    writes: Sequence[Write | None]
    # The containers in these are treated like those among the arguments.
    renewed_locations: Sequence[Location]
    written_input_indices: Sequence[int]
    # Indices into the tensors of its guards.
    written_tensor_indices: Sequence[int] = ()
    storages: Sequence[weakref.ref[Any]] = ()
    # An argument that the function also reaches by another name would be two objects in the graph.
    conflicting_addresses: set[int] = attrs.Factory(set)
    conflicting_node_ids: set[int] = attrs.Factory(set)

    def conflicts_with(self, call: CallArguments) -> bool:
        return not (
            self.conflicting_addresses.isdisjoint(call.addresses)
            and self.conflicting_node_ids.isdisjoint(map(id, call.nodes))
        )

    def get_storages(self) -> list[Any]:
        return [reference() for reference in self.storages]

    def replay(self, call: CallArguments, guards: Guards, is_capturing: bool) -> Any:
        if self.renewed_locations:
            call.nodes = [*call.nodes, *(location.read() for location in self.renewed_locations)]
        self.backend.begin_replay(is_capturing)
        try:
            self.inputs.load(call)
            self.scalars.load()
            if is_capturing:
                self.recording.add_to_capture(self.get_storages())
            else:
                self.recording.replay()
            self.inputs.store(call, self.written_input_indices)
            result, *values = self.outputs.build(call)
        finally:
            self.gradients.attach()
            self.backend.end_replay(is_capturing)
        if self.written_tensor_indices:
            tensors = guards.get_tensors()
            torch._C._increment_version([tensors[index] for index in self.written_tensor_indices])
        for write, value in zip(self.writes, values, strict=True):
            if write is not None:
                write.apply(value, call.nodes)
        return result
