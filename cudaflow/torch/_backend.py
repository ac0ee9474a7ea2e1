"""What `graphed` needs from a device. `_cuda` implements it, and so do the tests, on the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ._scheduler import Step


class Branches(Protocol):
    """The streams of a capture. Work outside a step goes to the main stream."""

    def is_main_current(self) -> bool: ...

    def take_untraced_work(self, create_step: Callable[[], int]) -> bool:
        """If the main stream has had work since `join`, make that the step `create_step()`."""

    def run_step(self, step: Step) -> AbstractContextManager[int]:
        """Return a block whose work is `step`. It yields the stream's handle."""

    def join(self, leaves: list[int]) -> None:
        """Order the main stream's next work after these steps."""


class Recording(Protocol):
    """One capture, and then its graph."""

    nbytes: int

    def capture(
        self, generators: Iterable[Any], sibling: Any, stream_count: int
    ) -> AbstractContextManager[Branches]:
        """Record the block's work without running it, in the memory of `sibling` if not None."""

    def is_preallocated(self, storage: Any) -> bool:
        """Return whether the device storage existed before the capture."""

    def call_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any: ...

    def upload(self, tensor: Any) -> Any:
        """Return a device copy of a host tensor, made now and kept for the graph."""

    def intercept_compiled_kernels(self, tracer: Any) -> AbstractContextManager[object]: ...

    def finish(self, buffers: object, *, is_idempotent: bool) -> None:
        """Prepare to replay. A graph that `is_idempotent` may be run to time it."""

    def replay(self) -> None: ...

    def export_graph(self, storages: list[Any]) -> Any:
        """Return the graph, which from now on retains `storages`."""

    def add_to_capture(self, storages: list[Any]) -> None: ...


class Backend(Protocol):
    """One device. The caller holds `_cache`'s lock."""

    device: Any
    memory_limit: int

    def is_capturing(self) -> bool: ...

    def use_main_stream(self) -> AbstractContextManager[object]:
        """Return a block on the stream that captures, ordered with the current stream."""

    def begin_replay(self, is_capturing: bool) -> None:
        """Order the current stream after the last replay, with which it shares memory."""

    def end_replay(self, is_capturing: bool) -> None: ...

    def create_recording(self) -> Recording: ...

    def release_memory(self) -> None:
        """Return unused memory to the device."""
