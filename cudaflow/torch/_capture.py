"""Capturing one call.

A capture has no effect: its device work is only recorded, and its Python writes are undone. So one
that fails at any point can be followed by an eager call, and one that succeeds by a replay.
"""

from __future__ import annotations

import collections
import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch

from ..ownership.collector import gc_pause
from ._backend import Backend, Recording
from ._fallback import NotReplayable, RetryCapture, Unpaddable, call_monitored
from ._guard_selection import GuardSelection
from ._guards import Guards, has_storage
from ._instance import GraphInstance
from ._locations import Location, is_container
from ._monitor import monitor_accesses
from ._native_calls import CallAnalyzer
from ._read_set import ReadSet
from ._scalars import ScalarInputs
from ._side_effects import StaticGradients, create_write, is_gradient, iter_node_locations
from ._signature import AUTOGRAD_REASON, CallArguments, read_settings
from ._static_buffers import OutputTemplate, StaticInputs
from ._tracer import Tracer


class _ThreadState(threading.local):
    # Set in a warm-up or a capture, in which other graphed functions are called directly.
    is_inlining = False
    read_set: ReadSet | None = None


thread_state = _ThreadState()


@contextlib.contextmanager
def inline_nested_calls(read_set: ReadSet | None = None) -> Iterator[None]:
    try:
        thread_state.is_inlining, thread_state.read_set = True, read_set
        yield
    finally:
        thread_state.is_inlining, thread_state.read_set = False, None


@attrs.define(eq=False)
class CapturePlan:
    """A function, its options, and what earlier captures have learned about it."""

    function: Callable[..., Any]
    # The function under `torch.compile` if that was asked for, and else the function itself.
    target: Callable[..., Any]
    check_python_state: bool
    borrow: bool
    stream_count: int
    uses_compiled_code: bool
    shares_memory: bool = True
    copies_gradients: bool = False
    hyperparameters: dict[tuple[int, Any], Location] = attrs.Factory(dict)


class Capture:
    """One attempt. `sibling` is a recording whose memory it may share."""

    def __init__(
        self,
        plan: CapturePlan,
        backend: Backend,
        call: CallArguments,
        generators: dict[int, Any],
        sibling: Recording | None,
    ) -> None:
        self._plan, self._backend, self._call = plan, backend, call
        self._generators, self._sibling = generators, sibling if plan.shares_memory else None
        self.state = ReadSet(plan.check_python_state)
        self._tracer: Tracer | None = None
        self._scalars = ScalarInputs((), backend.device)
        self._renewed_locations: list[Location] = []
        self._used_ids: set[int] = set()

    def run(self, on_expiry: Callable[[Any], None]) -> tuple[GraphInstance, Guards]:
        plan, state, call = self._plan, self.state, self._call
        state.mark_old(plan.function, getattr(plan.function, "__name__", "self"))
        for leaf in call.iter_shared_leaves():
            state.mark_old(leaf, f"the {type(leaf).__name__} argument")
        with self._backend.use_main_stream(), inline_nested_calls(state):
            self._inputs = StaticInputs(call)
            self._inputs.load(call)
            pairs = zip(self._inputs.tensors, call.tensors, strict=True)
            state.input_flags = {id(static): tensor.requires_grad for static, tensor in pairs}
            if plan.uses_compiled_code:
                # Compiled code reads Python state in C++, so an eager pass finds the read set.
                with torch.compiler.set_stance("force_eager"):
                    self._record(plan.function, is_compiled=False)
                if call.padded_size is not None:
                    self._compile_for_padding()
            else:
                self._scalars = ScalarInputs(plan.hyperparameters.values(), self._backend.device)
            instance = self._record(plan.target, plan.uses_compiled_code)
        if state.has_run_backward and plan.shares_memory:
            plan.shares_memory = False  # Gradients outlive a call, unlike other graph memory.
            if self._sibling is not None:
                raise RetryCapture("runs a backward pass")
        return instance, self._complete(instance, on_expiry)

    def _compile_for_padding(self) -> None:
        """Run the compiled code on the padded shapes. The eager pass found no effect to undo."""
        args, kwargs, _ = self._call.rebuild(self._inputs.tensors)
        device = self._backend.device
        try:
            with torch.random.fork_rng([device] if device.type != "cpu" else []):
                self._plan.target(*args, **kwargs)
        finally:
            self.state.roll_back()
        self._inputs.load(self._call)

    def _record(self, function: Callable[..., Any], is_compiled: bool) -> GraphInstance:
        plan, state, backend = self._plan, self.state, self._backend
        args, kwargs, nodes = self._call.rebuild(self._inputs.tensors)
        node_values = [(each, each.read()) for each in iter_node_locations(nodes)]
        recording, settings = backend.create_recording(), read_settings()
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._restore_globals, settings)
            cleanup.enter_context(self._scalars.substitute())
            # Other objects' finalizers would be monitored, and could invalidate the capture.
            cleanup.callback(gc_pause.release, self)
            gc_pause.acquire(self)
            cleanup.callback(state.check_unchanged)
            cleanup.callback(state.roll_back)
            # A cast of a weight that autocast has cached must neither enter nor leave the graph.
            torch.clear_autocast_cache()
            cleanup.callback(torch.clear_autocast_cache)
            with contextlib.ExitStack() as stack:
                capture = recording.capture(
                    self._generators.values(), self._sibling, plan.stream_count
                )
                options = plan.stream_count, backend.device, state, self._generators
                tracer = self._tracer = Tracer(recording, stack.enter_context(capture), *options)
                tracer.host_constants = self._call.list_host_constants()
                stack.enter_context(tracer.trace(is_compiled))
                if is_compiled:
                    stack.enter_context(recording.intercept_compiled_kernels(tracer))
                else:
                    calls = CallAnalyzer(state, tracer.read_on_host)
                    stack.enter_context(monitor_accesses(state, calls))
                    calls.call(function, args, kwargs)
                result = call_monitored(function, *args, **kwargs)
            writes = list(state.iter_writes())
        writes += [(each, each.read()) for each, value in node_values if not each.has_value(value)]
        self._renewed_locations = state.list_renewed_locations()
        nodes += [location.read() for location in self._renewed_locations]
        indices = {id(node): index for index, node in enumerate(nodes)}
        pairs = [(create_write(location, indices), value) for location, value in writes]
        return self._create_instance(recording, tracer, result, pairs, nodes)

    def _restore_globals(self, settings: object) -> None:
        undo_log = self.state.undo_log
        has_locks, has_settings = bool(undo_log.held_locks), read_settings() != settings
        undo_log.release_locks()
        if has_settings:
            undo_log.restore_settings()
        if (has_locks or has_settings) and self.state.failure is None:
            raise NotReplayable("leaves a lock held, or one of PyTorch's settings changed")

    def _create_instance(
        self, recording: Recording, tracer: Tracer, result: Any, pairs: list[Any], nodes: list[Any]
    ) -> GraphInstance:
        plan, state, inputs = self._plan, self.state, self._inputs
        if any(vars(tensor) or tensor.requires_grad for tensor in inputs.tensors):
            raise NotReplayable("sets an attribute of a tensor argument")

        def create_template(pairs: list[Any]) -> OutputTemplate:
            values, predicates = [value for _, value in pairs], (state.is_old, tracer.is_new)
            return OutputTemplate(
                result, values, self._call, inputs, nodes, *predicates, plan.borrow
            )

        outputs = create_template(pairs)
        if any(
            tensor.device != self._backend.device and not tracer.is_new(tensor)
            for tensor in outputs.tensors
        ):
            raise NotReplayable("returns or stores a host tensor that it did not create")
        if not all(map(self._is_detachable, outputs.tensors)):
            raise NotReplayable(f"has a result that {AUTOGRAD_REASON}")
        gradients = []
        if state.has_run_backward and not plan.copies_gradients:
            tensors = [x for x in outputs.leaves if has_storage(x) and tracer.is_new(x)]
            counts = collections.Counter(tensor.untyped_storage()._cdata for tensor in tensors)
            ids = {id(t) for t in tensors if counts[t.untyped_storage()._cdata] == 1}
            gradients = [p for p in pairs if is_gradient(p[0].location) and id(p[1]) in ids]
            static_ids = set(map(id, gradients))
            outputs = create_template(pairs := [p for p in pairs if id(p) not in static_ids])
        written = tracer.written_addresses - {*inputs.addresses, 0}
        if self._call.padded_size is not None and (written or gradients):
            raise Unpaddable("writes to a tensor that outlives the call")
        if self._call.padded_size is not None and {int, float, torch.Size} & {
            *map(type, outputs.leaves)
        }:
            raise Unpaddable("returns or stores a number, which may depend on the batch size")
        self._used_ids |= {*tracer.operand_ids, *map(id, outputs.leaves)}
        outputs.release_tensors()
        return GraphInstance(
            backend=self._backend,
            recording=recording,
            inputs=inputs,
            scalars=self._scalars,
            outputs=outputs,
            gradients=StaticGradients([(write.location.owner, g) for write, g in gradients]),
            writes=[write for write, _ in pairs],
            renewed_locations=self._renewed_locations,
            written_input_indices=[
                index
                for index, address in enumerate(inputs.addresses)
                if tracer.has_opaque_work or address in tracer.written_addresses
            ],
        )

    def _is_detachable(self, tensor: Any) -> bool:
        """Return whether a backward pass from `tensor` is impossible in eager mode too."""
        pending, visited = [tensor.grad_fn], set()
        while pending:
            if (node := pending.pop()) in self.state.freed_nodes:
                return True
            if node is not None and node not in visited:
                visited.add(node)
                pending += [edge[0] for edge in node.next_functions]
        return not tensor.requires_grad

    def _complete(self, instance: GraphInstance, on_expiry: Callable[[Any], None]) -> Guards:
        """Build the guards, and give `instance` what follows from them."""
        state, tracer = self.state, self._tracer
        assert tracer is not None
        other_addresses = tracer.storages.keys() - set(self._inputs.addresses)
        guards = self.create_guards(on_expiry, map(tracer.storages.get, other_addresses))
        tensors = guards.get_tensors()
        guarded_storages = [tensor.untyped_storage() for tensor in tensors]
        addresses = [storage.data_ptr() for storage in guarded_storages]
        storages = tracer.storages | dict(zip(addresses, guarded_storages, strict=True))
        used = storages.keys() - {*self._inputs.addresses, 0}
        written = used if tracer.has_opaque_work else used & tracer.written_addresses
        compared = {
            a for a, t in zip(addresses, tensors, strict=True) if id(t) in state.compared_ids
        }
        instance.conflicting_addresses = (
            used if instance.written_input_indices else written | compared
        )
        instance.written_tensor_indices = [
            index for index, address in enumerate(addresses) if address in tracer.written_addresses
        ]
        instance.storages = [weakref.ref(storages[address], on_expiry) for address in used]
        writes = [write for write in instance.writes if write is not None]
        instance.conflicting_node_ids = {id(write.location.owner) for write in writes}
        instance.conflicting_node_ids |= state.compared_ids & state.old_objects.keys()
        if any(write.node_index is not None for write in writes):
            instance.conflicting_node_ids |= {
                i for i, x in state.old_objects.items() if is_container(x)
            }
        # The host allocator would reuse pinned memory while a replay is still copying it.
        pinned = [
            storage for storage in storages.values() if storage.device != self._backend.device
        ]
        is_idempotent = not (tracer.has_opaque_work or tracer.written_addresses)
        buffers = self._inputs, self._scalars.buffers, pinned
        instance.recording.finish(buffers, is_idempotent=is_idempotent)
        return guards

    def create_guards(
        self, on_expiry: Callable[[Any], None], storages: Iterable[Any] = ()
    ) -> Guards:
        """After a failure, these guard what the capture had read until then."""
        is_opaque = self._tracer is None or self._tracer.has_opaque_work
        tensor_ids = (key for key, value in self.state.old_objects.items() if has_storage(value))
        used_ids = self._used_ids.union(tensor_ids if is_opaque else ())
        selection = GuardSelection(self.state, self._scalars, self._renewed_locations, used_ids)
        return selection.create_guards(storages, on_expiry)
