"""Choosing for each call between a replay, a capture and an eager run."""

from __future__ import annotations

import collections
import contextlib
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from ..errors import CaptureError
from ..locks import Lock
from ._admission import Signature, SignatureTable
from ._backend import Backend
from ._capture import Capture, CapturePlan, inline_nested_calls
from ._fallback import (
    NeedsWarmUp,
    NotReplayable,
    RetryCapture,
    Unpaddable,
    UsesCompiledCode,
    describe_failure,
    warn_of_fallback,
)
from ._guards import Guards
from ._instance import GraphInstance
from ._scalars import is_hyperparameter
from ._side_effects import is_gradient
from ._signature import CallArguments

# A signature keeps this many variants of its Python state. Each call may check them all.
_MAX_VARIANTS = 16
_MAX_WARNINGS = 8
_WARM_UP = "warm-up"
_STREAM_IN_USE = "another thread is in an eager call on the stream that captures"
_CONFLICT = "it changes or compares an object that it also receives as an argument"
_NOT_RECURRING = "its arguments' shapes, values or objects do not recur"

# Captures share the monitor and the streams, and replays share cuBLAS's workspaces.
_lock = Lock(reentrant=True)
# For each thread that runs eagerly on a back end's main stream: the depth of those calls.
_borrowers: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def _borrow_main_stream(backend: Backend) -> Iterator[None]:
    """Run on the stream of later captures, which autograd remembers for as long as a loss exists.

    The block does not hold the lock, since it may wait for other threads' graphed calls.
    """
    thread = collections.Counter([threading.get_ident()])
    stack = contextlib.ExitStack()
    try:
        with _lock:
            _borrowers.update(thread)
            stack.callback(_borrowers.__isub__, thread)
            stack.enter_context(backend.use_main_stream())
        yield
    finally:
        with _lock:
            stack.close()


@attrs.frozen
class GraphedStats:
    """What a graphed function has done. `eager_causes` counts its eager calls by cause."""

    replay_count: int
    capture_count: int
    eager_count: int
    eager_causes: Mapping[str, int]
    graph_count: int
    memory_bytes: int


class CacheEntry:
    """While its guards pass, a call replays `instance`, or runs eagerly because of `cause`."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.cause = weakref.proxy(signature), ""
        self.contents: tuple[GraphInstance | None, Guards] | None = None
        reference = weakref.ref(self)

        def on_expiry(_: object) -> None:
            if (entry := reference()) is not None:
                entry.contents = None

        self.on_expiry = on_expiry

    @property
    def instance(self) -> GraphInstance | None:
        return contents[0] if (contents := self.contents) else None


@attrs.frozen
class _Eager:
    cause: str
    is_expected: bool = False
    # Otherwise, with gradients enabled, it runs on the stream of the capture that may follow.
    uses_current_stream: bool = False
    error: BaseException | None = None
    # If these fail after the eager call, the cause was an initialization, and is not reported.
    guards: Guards | None = None


@attrs.define(eq=False)
class GraphCache:
    plan: CapturePlan
    get_backend: Callable[[Any], Backend]
    device_type: str
    buckets: list[int]
    max_graphs: int
    strict: bool
    _signatures: SignatureTable = attrs.Factory(SignatureTable)
    # Least recently used first.
    _entries: collections.OrderedDict[CacheEntry, None] = attrs.Factory(collections.OrderedDict)
    _latest: CacheEntry | None = None
    _eager_causes: collections.Counter[str] = attrs.Factory(collections.Counter)
    _reported_causes: set[str] = attrs.Factory(set)
    _replay_count: int = 0
    _capture_count: int = 0

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with _lock:
            self._latest = backend = None
            try:
                call = CallArguments(args, kwargs, self.buckets, self.device_type)
                backend = self.get_backend(call.device)
                outcome = self._replay(call, backend)
            except Unpaddable as error:
                self.buckets = []
                self.clear()
                warn_of_fallback(f"{self.get_name()} ignores `buckets`: {error}.")
                return self.call(args, kwargs)
            except NotReplayable as error:
                outcome = _Eager(str(error), uses_current_stream=True)
            if type(outcome) is not _Eager:
                return outcome
            if backend is not None and backend.is_capturing() and outcome.is_expected:
                raise CaptureError("Call a graphed function twice before you use it in a capture.")
            if not outcome.is_expected and (self.strict or (backend and backend.is_capturing())):
                message = f"{self.get_name()} cannot be replayed: {outcome.cause}."
                raise CaptureError(message) from outcome.error
            self._eager_causes[outcome.cause] += 1
            outcome = attrs.evolve(outcome, error=None)  # Its traceback has the capture's tensors.
        return self._run_eagerly(args, kwargs, backend, outcome)

    def _run_eagerly(self, args: Any, kwargs: Any, backend: Backend | None, outcome: _Eager) -> Any:
        # Compiled code would be compiled again for each batch size.
        function = self.plan.function if self.buckets else self.plan.target
        with contextlib.ExitStack() as stack:
            if backend is not None and torch.is_grad_enabled() and not outcome.uses_current_stream:
                stack.enter_context(_borrow_main_stream(backend))
            if outcome.cause == _WARM_UP:
                stack.enter_context(inline_nested_calls())
            result = function(*args, **kwargs)
        if not outcome.is_expected or self._signatures.is_churning:
            self._report(outcome.cause, outcome.guards)
        return result

    def _report(self, cause: str, guards: Guards | None) -> None:
        with _lock:
            is_new = (
                cause not in self._reported_causes and len(self._reported_causes) < _MAX_WARNINGS
            )
            if not is_new or (guards is not None and not guards.check()):
                return
            self._reported_causes.add(cause)
        warn_of_fallback(f"{self.get_name()} runs eagerly: {cause}.")

    def _replay(self, call: CallArguments, backend: Backend) -> Any:
        """Replay the call and return its result, or return why it must run eagerly."""
        signature, is_capturing = self._signatures.look_up(call.key), backend.is_capturing()
        for entry in reversed(signature.entries):
            if (contents := entry.contents) and contents[1].check():
                instance, guards = contents
                if instance is None:
                    return _Eager(entry.cause, uses_current_stream=True)
                if instance.conflicts_with(call):
                    return _Eager(_CONFLICT)
                if instance.gradients.detach_if_unshared():
                    signature.note_reuse()
                    return self._run(entry, instance, guards, call, is_capturing)
                self.plan.copies_gradients, entry.contents = True, None
        is_full = len(self._entries) >= self.max_graphs and self._prune() >= self.max_graphs
        if is_capturing or not self._signatures.admit(signature, is_full):
            is_first = signature.call_count == 1 and not self._signatures.is_churning
            return _Eager(_WARM_UP if is_first else _NOT_RECURRING, is_expected=True)
        if _borrowers.keys() - {threading.get_ident()}:
            # A capture would record that thread's work.
            is_expected = self.strict or signature.call_count < 256
            return _Eager(_STREAM_IN_USE, is_expected, uses_current_stream=True)
        if self.plan.uses_compiled_code and not signature.is_warm:
            signature.is_warm = True  # So that it recompiles outside the capture.
            return _Eager(_WARM_UP, is_expected=True)
        if not signature.take_attempt():
            return _Eager(signature.last_cause)
        self._diagnose_miss(signature)
        return self._capture(call, backend, signature)

    def _run(
        self, entry: CacheEntry, instance: GraphInstance, guards: Guards, call: Any, capturing: bool
    ) -> Any:
        self._entries.move_to_end(entry)
        self._latest = entry
        self._replay_count += 1
        return instance.replay(call, guards, capturing)

    def _diagnose_miss(self, signature: Signature) -> None:
        """Learn from the latest entry's guards what varies."""
        if signature.entries and (contents := signature.entries[-1].contents):
            failures = list(contents[1].iter_failures())
            for location in filter(is_hyperparameter, failures):
                self.plan.hyperparameters[id(location.owner), location.key] = location
            if failures:
                signature.last_cause = f"`{failures[0].name}` changes between calls"
            values = (location.read() for location in failures if not location.is_computed)
            if any(isinstance(value, torch.nn.Parameter) for value in values):
                signature.entries[-1].contents = None  # It may be all that keeps the old one alive.

    def _capture(self, call: CallArguments, backend: Backend, signature: Signature) -> Any:
        plan, generators, entry = self.plan, dict[int, Any](), CacheEntry(signature)
        has_released_memory = len(self._entries) != self._prune()
        if has_released_memory:
            backend.release_memory()
        while True:
            instances = (each.instance for each in self._entries)
            siblings = (i.recording for i in instances if i is not None and i.backend is backend)
            capture = Capture(plan, backend, call, generators, next(siblings, None))
            try:
                instance, guards = capture.run(entry.on_expiry)
                break
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                failure = capture.state.failure or error
                if capture.state.has_irreversible_effects and not isinstance(failure, RetryCapture):
                    message = f"{self.get_name()} cannot be replayed: {describe_failure(failure)}."
                    raise CaptureError(message) from error
                if isinstance(failure, Unpaddable):
                    raise Unpaddable(f"it {failure}") from None
                if isinstance(failure, UsesCompiledCode) and not plan.uses_compiled_code:
                    plan.uses_compiled_code = True
                elif isinstance(failure, torch.OutOfMemoryError) and plan.stream_count > 1:
                    plan.stream_count = 1 if has_released_memory else plan.stream_count
                    has_released_memory = True
                elif type(failure) is not RetryCapture:
                    if call.padded_size is not None and isinstance(failure, RuntimeError):
                        # A library may need a warm-up for each shape.
                        raise Unpaddable(describe_failure(failure)) from None
                    return self._note_failure(capture, entry, signature, failure)
                del failure
            del capture
            if has_released_memory:
                backend.release_memory()
        self._capture_count += 1
        signature.is_warm = False
        entry.contents = instance, guards
        self._insert(entry, signature, backend)
        if instance.conflicts_with(call):
            return _Eager(_CONFLICT)
        result = self._run(entry, instance, guards, call, False)
        if not plan.check_python_state:
            writes = instance.writes
            instance.writes = [w if w and is_gradient(w.location) else None for w in writes]
        elif (changed := next(guards.iter_failures(), None)) is not None:
            signature.last_cause = f"it changes `{changed.name}`, which it also reads"
            # Unless the next call starts from a state that recurs, this capture was wasted.
            signature.unused_capture_count += not is_gradient(changed)
        return result

    def _note_failure(
        self, capture: Capture, entry: CacheEntry, signature: Signature, error: BaseException
    ) -> _Eager:
        entry.cause = signature.last_cause = describe_failure(error)
        if isinstance(error, NeedsWarmUp):
            return _Eager(_WARM_UP, is_expected=True)
        # After any other error, the eager call may complete an initialization, so try again.
        if isinstance(error, NotReplayable):
            entry.contents = None, (guards := capture.create_guards(entry.on_expiry))
            self._insert(entry, signature, None)
            return _Eager(entry.cause, error=error, guards=guards)
        return _Eager(entry.cause, error=error)

    def _insert(self, entry: CacheEntry, signature: Signature, backend: Backend | None) -> None:
        signature.entries = [*(each for each in signature.entries if each.contents), entry]
        if len(signature.entries) > _MAX_VARIANTS:
            signature.entries.pop(0).contents = None
        self._entries[entry] = None
        while self._prune() > self.max_graphs or (
            backend and len(self._entries) > 1 and self._count_bytes() > backend.memory_limit
        ):
            oldest = next(iter(self._entries))
            oldest.contents = None
            with contextlib.suppress(ReferenceError):
                oldest.signature.call_count, oldest.signature.is_recurring = 1, False

    def _prune(self) -> int:
        """Forget the entries that have expired, and return how many remain."""
        for entry in [entry for entry in self._entries if entry.contents is None]:
            del self._entries[entry]
        return len(self._entries)

    def _list_instances(self) -> list[GraphInstance]:
        return [instance for entry in self._entries if (instance := entry.instance)]

    def _count_bytes(self) -> int:
        return sum(instance.recording.nbytes for instance in self._list_instances())

    def get_name(self) -> str:
        function = self.plan.function
        return f"graphed({getattr(function, '__name__', type(function).__name__)})"

    def get_graph(self) -> Any:
        with _lock:
            if self._latest is None or (instance := self._latest.instance) is None:
                raise CaptureError(
                    "There is no graph yet: the latest call did not replay. A signature is "
                    "captured at its second call, and get_stats() has any other cause."
                )
            return instance.recording.export_graph(instance.get_storages())

    def get_stats(self) -> GraphedStats:
        with _lock:
            return GraphedStats(
                replay_count=self._replay_count,
                capture_count=self._capture_count,
                eager_count=self._eager_causes.total(),
                eager_causes=types.MappingProxyType(dict(self._eager_causes)),
                graph_count=len(self._list_instances()),
                memory_bytes=self._count_bytes(),
            )

    def clear(self) -> None:
        with _lock:
            backends = {instance.backend for instance in self._list_instances()}
            for entry in self._entries:
                entry.contents = None
            self._entries.clear()
            self.plan.hyperparameters.clear()
            self._signatures = SignatureTable()
            for backend in backends:
                backend.release_memory()
