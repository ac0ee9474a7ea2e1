"""Spreading a capture's operators over streams, and stopping at one that cannot be replayed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..interop.pytorch.storages import is_orphan
from ..interop.pytorch.tracking import (
    create_mode_type,
    is_wrapper_type,
    iter_storages,
    push_mode,
    tensors_in,
)
from ._backend import Branches, Recording
from ._fallback import NotReplayable, RetryCapture, call_monitored
from ._operators import get_spans, get_traits, get_uncapturable_reason, is_plain, list_operands
from ._read_set import ReadSet
from ._scheduler import Schedule

type _Operands = list[tuple[Any, bool]]

_UPLOADING_OPERATORS = "copy_", "_to_copy", "index", "index_put", "index_put_", "_index_put_impl_"
# In inference mode these arrive whole, and would hide their transfers and synchronizations.
_DECOMPOSED_OPERATORS = {
    getattr(torch.ops.aten, name) for name in ("to", "type_as", "is_nonzero", "item", "pin_memory")
}


def _get_addresses(tensor: Any) -> list[tuple[int, int]]:
    return [(storage.data_ptr(), storage.nbytes()) for storage in iter_storages([tensor])]


class Tracer:
    """`generators` are those that the capture has registered. The tracer adds any others."""

    def __init__(
        self,
        recording: Recording,
        branches: Branches,
        stream_count: int,
        device: Any,
        state: ReadSet,
        generators: dict[int, Any],
    ) -> None:
        self._recording, self._branches, self._device = recording, branches, device
        self._state, self._generators = state, generators
        self._schedule = Schedule(stream_count, is_orphan)
        # The storages from before the capture that the graph uses, by address.
        self.storages: dict[int, Any] = {}
        self.written_addresses: set[int] = set()
        self.operand_ids: set[int] = set()
        # The host tensors whose values are part of the call's key.
        self.host_constants: Sequence[Any] = ()
        # Whether some work may have read or written anything.
        self.has_opaque_work = False
        self._new_host_storages: dict[int, Any] = {}

    @contextlib.contextmanager
    def trace(self, is_compiled: bool) -> Iterator[None]:
        # So that `torch.tensor(0, device=...)` makes its copy through the dispatcher.
        was_set = torch._C._only_lift_cpu_tensors()
        torch._C._set_only_lift_cpu_tensors(True)
        try:
            with push_mode(create_mode_type(_dispatch, is_compiled)(self)):
                yield
        finally:
            torch._C._set_only_lift_cpu_tensors(was_set)
        self.order_untraced_work()

    def dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return self._dispatch(operator, args, kwargs)
        except NotReplayable as error:
            self._state.abort(error)

    def _dispatch(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not isinstance(operator, torch._ops.OpOverload):
            self._retain([(tensor, True) for tensor in tensors_in([*args, *kwargs.values()])])
            return call_monitored(operator, *args, **kwargs)
        traits, operands = get_traits(operator), list_operands(operator, args, kwargs)
        self.operand_ids.update(id(tensor) for tensor, _ in operands)
        if traits.changes_layout and not self.is_new(args[0]):
            is_own_view = args[0]._is_view() and not self._state.is_old(args[0])
            if traits.role != "metadata" or not is_own_view:
                raise NotReplayable("changes the layout of a tensor that outlives the call")
        devices = {tensor.device for tensor, _ in operands}
        if (target := kwargs.get("device")) is not None or not devices:
            devices.add(torch.empty(0, device=target or "cpu").device)
        if others := [d for d in devices if d != self._device and d.type not in ("cpu", "meta")]:
            raise NotReplayable(f"uses {others[0]} as well as {self._device}")
        if self._device not in devices:
            return self._run_on_host(operator, args, kwargs, operands)
        if reason := get_uncapturable_reason(operator, args, kwargs):
            raise NotReplayable(reason)
        if (
            torch.Tag.nondeterministic_seeded in operator.tags
            and target is not None
            and target.type == "cpu" != self._device.type
        ):
            raise NotReplayable("draws random numbers on the host")
        self._check_generators([*args, *kwargs.values()])
        if len(devices) > 1:
            args, kwargs = self._resolve_host_operands(operator, args, kwargs, operands)
            operands = list_operands(operator, args, kwargs)
        run = functools.partial(self._recording.call_operator, operator, args, kwargs)
        if traits.role == "work" and all(is_plain(tensor) for tensor, _ in operands):
            result = self.run_step(lambda stream: run(), operands, whole=traits.exceeds_operands)
        else:
            self._retain([(t, writes and traits.role != "metadata") for t, writes in operands])
            result = run()
        self._note_host_results(result, operands)
        return result

    def _check_generators(self, values: list[Any]) -> None:
        for value in values:
            if isinstance(value, torch.Generator) and value._cdata not in self._generators:
                self._generators[value._cdata] = value
                raise RetryCapture("uses another random generator")

    # The host

    def _run_on_host(self, operator: Any, args: Any, kwargs: Any, operands: _Operands) -> Any:
        """Run an operator whose result becomes a constant of the graph."""
        if operator is torch.ops.aten.lift_fresh.default:
            operands = []
        elif torch.Tag.nondeterministic_seeded in operator.tags:
            self._state.reject("draws random numbers on the host")
        elif operator.namespace != "aten" and get_traits(operator).role == "opaque":
            self._state.reject(f"runs {operator} on the host, which a replay would skip")
        for tensor, writes in operands:
            if writes and not self.is_new(tensor):
                self._state.reject(f"changes `{self._state.get_name(tensor)}` on the host")
            if get_traits(operator).role != "metadata":
                self.read_on_host(tensor)
        result = call_monitored(operator, *args, **kwargs)
        self._note_host_results(result, operands)
        return result

    def _note_host_results(self, result: Any, operands: _Operands) -> None:
        if results := [tensor for tensor in tensors_in(result) if tensor.device != self._device]:
            shared = {storage._cdata for storage in iter_storages(t for t, _ in operands)}
            new = (storage for storage in iter_storages(results) if storage._cdata not in shared)
            self._new_host_storages.update((storage._cdata, storage) for storage in new)

    def read_on_host(self, tensor: Any) -> None:
        """Note that host code reads the elements of `tensor`."""
        if tensor.device == self._device:
            self._state.abort(NotReplayable("reads a value back to the host"))
        if tensor.is_cpu and not (
            self.is_new(tensor) or id(tensor) in map(id, self.host_constants)
        ):
            self._state.read_array(tensor)

    def _resolve_host_operands(
        self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: _Operands
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Guard the host tensors of a device operator, and replace those that it would upload."""
        name = operator.overloadpacket.__name__
        host_tensors = [tensor for tensor, _ in operands if tensor.device != self._device]
        if name in ("copy_", "_to_copy"):
            is_async = kwargs.get("non_blocking") or tuple(args[2:]) == (True,)
            if is_async and any(map(self._is_staging_buffer, host_tensors)):
                return args, kwargs  # The graph copies from or to that memory at each replay.
            if args[name == "copy_"].device == self._device:
                raise NotReplayable("copies from the device to the host")
        for tensor in host_tensors:
            self.read_on_host(tensor)
        # With a mask, `index_put_` needs its value on the host to avoid a synchronization.
        has_mask = name.endswith("put_") and any(t.dtype == torch.bool for t in tensors_in(args[1]))
        if name not in _UPLOADING_OPERATORS or has_mask:
            return args, kwargs
        return [self._upload(arg) for arg in args], kwargs

    def _is_staging_buffer(self, tensor: Any) -> bool:
        is_argument = tensor.untyped_storage() in iter_storages(self.host_constants)
        return bool(tensor.is_pinned()) and not (is_argument or self.is_new(tensor))

    def _upload(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self._upload, value))
        is_host = isinstance(value, torch.Tensor) and value.device != self._device
        return self._recording.upload(value) if is_host else value

    # The device

    def run_step(
        self, work: Callable[[int | None], Any], operands: _Operands, whole: bool = False
    ) -> Any:
        """Run `work(stream)` after the earlier work that conflicts with it."""
        self.operand_ids.update(id(tensor) for tensor, _ in operands)
        operands = self._retain(operands)
        if not self._branches.is_main_current():
            return work(None)  # The function's own stream, which it orders itself.
        self.order_untraced_work()
        step = self._schedule.add_step(get_spans(operands, whole=whole))
        try:
            with self._branches.run_step(step) as stream:
                result = work(stream)
            changed = [*tensors_in(result), *(tensor for tensor, writes in operands if writes)]
            outputs = [t for t, _ in self._retain([(t, False) for t in changed], step.stream)]
            read = {t.untyped_storage()._cdata for t, writes in operands if not writes}
            written = [(t, True) for t in outputs if t.untyped_storage()._cdata not in read]
            keys = {*read, *(tensor.untyped_storage()._cdata for tensor in outputs)}
            self._schedule.finish(step, get_spans(written), keys)
            return result
        finally:
            self._branches.join(self._schedule.leaves)

    def order_untraced_work(self) -> None:
        """Order whatever has bypassed the dispatcher against everything."""
        self.has_opaque_work |= self._branches.take_untraced_work(self._schedule.barrier)

    def is_new(self, tensor: Any) -> bool:
        """Return whether the capture allocated the memory of `tensor`."""
        if tensor.device != self._device:
            return all(s._cdata in self._new_host_storages for s in iter_storages([tensor]))
        storages = iter_storages([tensor])
        is_old = self._state.is_old(tensor)
        return not is_old and all(not self._recording.is_preallocated(s) for s in storages)

    def _retain(self, operands: _Operands, stream: int | None = None) -> _Operands:
        """Keep the storages that the device can reach, and return their plain operands."""
        reachable = []
        for tensor, writes in operands:
            if not is_plain(tensor):
                self._retain_sparse(tensor, writes)
            elif tensor.device == self._device or (tensor.is_cpu and tensor.is_pinned()):
                reachable.append((tensor, writes))
                storage = tensor.untyped_storage()
                if tensor.device != self._device or self._recording.is_preallocated(storage):
                    self.storages[storage.data_ptr()] = storage
                    self.written_addresses.update([storage.data_ptr()] * writes)
                elif storage.nbytes():
                    self._schedule.retain(storage._cdata, storage, storage.nbytes(), stream)
        return reachable

    def _retain_sparse(self, tensor: Any, writes: bool) -> None:
        if self._state.is_old(tensor):
            if writes:
                raise NotReplayable("changes a sparse or nested tensor in place")
            self.storages.update((s.data_ptr(), s) for s in iter_storages([tensor]))
            name = self._state.get_name(tensor)
            self._state.add_query(functools.partial(_get_addresses, tensor), (), name)


def _dispatch(mode: Any, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if any(map(is_wrapper_type, types)) and isinstance(operator, torch._ops.OpOverload):
        return NotImplemented  # The subclass runs first, and its inner operators come back here.
    if getattr(operator, "overloadpacket", None) in _DECOMPOSED_OPERATORS:
        with push_mode(mode):
            return operator.decompose(*args, **kwargs or {})
    return mode.capture.dispatch(operator, args, kwargs or {})
