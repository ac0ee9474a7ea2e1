"""A back end for the CPU. A capture has no effect, and a replay has a random legal order."""

import contextlib
import itertools
import random

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cudaflow.torch import Graphed
from cudaflow.torch._fallback import call_monitored
from cudaflow.torch._operators import get_traits, is_plain, list_operands


class Operand:
    """A tensor's storage and layout. Like a graph, it does not follow changes to the tensor."""

    def __init__(self, tensor, is_owned):
        self.layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        self.dtype, self.is_conj, self.is_neg = tensor.dtype, tensor.is_conj(), tensor.is_neg()
        storage = tensor.untyped_storage()
        self.address, self.nbytes = storage.data_ptr(), storage.nbytes()
        self.owner = storage if is_owned else None

    def get_tensor(self):
        storage = torch._C._construct_storage_from_data_pointer(
            self.address, torch.device("cpu"), self.nbytes
        )
        tensor = torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)
        tensor = tensor.conj() if self.is_conj else tensor
        return torch._neg_view(tensor) if self.is_neg else tensor


def list_tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor) and is_plain(x)]


class Tape:
    """Both the recording and its branches."""

    nbytes = 1

    def __init__(self):
        self.steps, self.has_untraced_work = [], False
        self._operations, self._new_storages, self._originals = [], {}, {}
        self._step, self._seeds = None, itertools.count()

    @contextlib.contextmanager
    def capture(self, generators, sibling, stream_count):
        states = [(each, each.get_state()) for each in (torch.default_generator, *generators)]
        try:
            yield self
        finally:
            for storage, original in self._originals.values():
                storage.copy_(original)
            self._originals.clear()
            for generator, state in states:
                generator.set_state(state)

    def is_preallocated(self, storage):
        return storage._cdata not in self._new_storages

    def call_operator(self, operator, args, kwargs):
        is_work = get_traits(operator).role != "metadata"
        for tensor, writes in list_operands(operator, args, kwargs):
            if writes and is_work and self.is_preallocated(storage := tensor.untyped_storage()):
                self._originals.setdefault(storage._cdata, (storage, storage.clone()))
        operands = self._describe((args, kwargs))
        result = call_monitored(operator, *args, **kwargs)
        shared = {t.untyped_storage()._cdata for t in list_tensors((args, kwargs))}
        if operator is torch.ops.aten.lift_fresh.default:  # A constant, as `upload` would give.
            constant, shared = self.upload(result), ()
            self._operations.append((None, torch.clone, ((constant,), {}), self._describe(result)))
        for tensor in list_tensors(result):
            if (storage := tensor.untyped_storage())._cdata not in shared:
                self._new_storages[storage._cdata] = storage
        if is_work:
            self._operations.append((self._step, operator, operands, self._describe(result)))
        return result

    def _describe(self, value):
        def describe(tensor):
            if not is_plain(tensor):
                return tensor
            return Operand(tensor, not self.is_preallocated(tensor.untyped_storage()))

        return tree_map_only(torch.Tensor, describe, value)

    def upload(self, tensor):
        return tensor.clone()

    def intercept_compiled_kernels(self, tracer):
        return contextlib.nullcontext()

    def finish(self, buffers, is_idempotent):
        self._buffers = buffers

    def export_graph(self, storages):
        return self

    def replay(self):
        generator, finished = random.Random(next(self._seeds)), set()
        pending = list(self._operations)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            while pending:
                step, *operation = pending.pop(generator.choice(list_ready(pending, finished)))
                run_operation(*operation)
                finished.add(step and step.number)

    def is_main_current(self):
        return True

    def take_untraced_work(self, create_step):
        found, self.has_untraced_work = self.has_untraced_work, False
        return found and create_step() >= 0

    @contextlib.contextmanager
    def run_step(self, step):
        self.steps.append(step)
        self._step = step
        try:
            yield 0
        finally:
            self._step = None

    def join(self, leaves):
        pass


def list_ready(pending, finished):
    """Work outside a step is a barrier, and random operators keep their order, as on a GPU."""
    ready, has_passed_random = [], False
    for index, (step, operator, *_) in enumerate(pending[:32]):
        if step is None:
            return ready or [index]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if finished.issuperset(step.after) and not (is_random and has_passed_random):
            ready.append(index)
        has_passed_random |= is_random
    return ready


def run_operation(operator, operands, results):
    args, kwargs = tree_map_only(Operand, Operand.get_tensor, operands)
    actual = operator(*args, **kwargs)
    if getattr(operator, "namespace", None) == "c10d":  # A graph has the wait as an edge.
        torch.distributed.Work.unbox(tree_leaves(actual)[-1]).wait()
    for target, value in zip(tree_leaves(results), tree_leaves(actual), strict=True):
        if isinstance(target, Operand) and value.untyped_storage().data_ptr() != target.address:
            target.get_tensor().copy_(value)


class CpuBackend:
    device, memory_limit = torch.device("cpu"), 1000
    create_recording = Tape
    use_main_stream = contextlib.nullcontext

    def is_capturing(self):
        return False

    def begin_replay(self, is_capturing):
        pass

    def end_replay(self, is_capturing):
        pass

    def release_memory(self):
        pass


BACKEND = CpuBackend()


class CpuGraphed(Graphed):
    __slots__ = ()
    _device_type, _get_backend = "cpu", staticmethod(lambda device: BACKEND)
