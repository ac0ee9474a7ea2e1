"""Capturing a function on the GPU, and replaying it.

PyTorch begins the capture and replays the graph, since only its own graphs can advance its random
generators. cudaflow decides the edges.
"""

from __future__ import annotations

import contextlib
import itertools
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ...analysis.copying import copy_graph, rewire
from ...errors import NotSupportedError
from ...graph.edges import PLAIN
from ...graph.graph import Graph
from ...graph.order import in_order
from ...graph.pairing import Outline, outline
from ...interop.pytorch.library_state import retain_fft_plans
from ...interop.pytorch.tracking import may_use_blas
from ...runtime import Harmless
from ...stream.stream import Stream
from .._fallback import RetryCapture, call_monitored
from . import inductor
from .streams import CaptureBranches, StreamPool

_RANDOM_REASON = (
    "This graph draws random numbers. PyTorch advances its generators on the host, so they would "
    "repeat: replay it only by calling the graphed function, outside a capture."
)

_FFT_NAMES = "fft", "stft"


class _Resources:
    """What the graph needs for as long as it, or a copy of it, can run."""

    def __init__(self) -> None:
        self.objects: list[object] = []
        self.storages: list[object] = []
        self.fft_plans: contextlib.ExitStack[bool | None] | None = None


class CudaRecording:
    def __init__(self, device: Any, streams: StreamPool) -> None:
        self._device, self._streams, self._resources = device, streams, _Resources()
        self._torch_graph = torch.cuda.CUDAGraph(keep_graph=True)
        self._is_random: bool | None = None  # Known after the first replay.
        self.nbytes = 0

    @contextlib.contextmanager
    def capture(
        self, generators: Iterable[Any], sibling: CudaRecording | None, stream_count: int
    ) -> Iterator[CaptureBranches]:
        streams, self._generators = self._streams, list(generators)
        # A list that all graphs in the pool share. It is emptied if the pool becomes unusable.
        self._pools: list[Any] = (sibling and sibling._pools) or [torch.cuda.graph_pool_handle()]
        pool = self._pools[0]
        if streams.needs_workspaces:
            streams.allocate_workspaces(stream_count)
        streams.torch_streams[streams.upload].wait_stream(streams.torch_streams[streams.main])
        blocks = (block for segment in torch.cuda.memory_snapshot() for block in segment["blocks"])
        self._addresses = {b["address"] for b in blocks if b["state"] == "active_allocated"}
        for generator in self._generators:
            self._torch_graph.register_generator_state(generator)
        reserved_bytes = torch.cuda.memory_reserved(self._device)
        # Relaxed, so that a library can create its handle and a constant can be uploaded.
        self._torch_graph.capture_begin(pool, capture_error_mode="relaxed")
        try:
            yield CaptureBranches(streams)
        except BaseException:
            with contextlib.suppress(RuntimeError):
                self._end_capture(pool)
            raise
        self._end_capture(pool)
        self.nbytes = max(0, torch.cuda.memory_reserved(self._device) - reserved_bytes)

    def _end_capture(self, pool: object) -> None:
        with warnings.catch_warnings(action="ignore"):  # That the graph is empty.
            try:
                self._torch_graph.capture_end()
            except RuntimeError:
                # PyTorch leaves its allocator and its generators as if it were still capturing.
                self._pools.clear()
                with contextlib.suppress(RuntimeError):
                    torch._C._cuda_endAllocateToPool(self._device.index, pool)
                    torch._C._cuda_releasePool(self._device.index, pool)
                empty = torch.cuda.CUDAGraph(keep_graph=True)
                for generator in self._generators:
                    empty.register_generator_state(generator)
                empty.capture_begin(capture_error_mode="relaxed")
                empty.capture_end()
                raise

    def is_preallocated(self, storage: Any) -> bool:
        return storage.data_ptr() in self._addresses or not storage.resizable()

    def call_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not self._streams.needs_workspaces and may_use_blas(operator):
            self._streams.needs_workspaces = True
            raise RetryCapture("calls cuBLAS")
        if self._resources.fft_plans is None and any(map(operator.name().__contains__, _FFT_NAMES)):
            stack = self._resources.fft_plans = contextlib.ExitStack()
            stack.enter_context(retain_fft_plans(self._device.index))
            weakref.finalize(self._resources, stack.close).atexit = False
        return call_monitored(operator, *args, **kwargs)

    def upload(self, tensor: Any) -> Any:
        with torch.cuda.stream(self._streams.torch_streams[self._streams.upload]):
            constant = tensor.to(self._device)
        self._resources.objects.append(constant)
        self._addresses.add(constant.untyped_storage().data_ptr())
        return constant

    def intercept_compiled_kernels(self, tracer: Any) -> contextlib.AbstractContextManager[None]:
        return inductor.intercept_kernels(tracer)

    def finish(self, buffers: object, *, is_idempotent: bool) -> None:
        self._addresses.clear()
        self._resources.objects.append(buffers)
        self._graph = Graph.wrap(
            self._torch_graph, owner=self._resources, device=self._device.index
        )
        if is_idempotent and not self._generators:
            self._serialize_if_faster()
        with Harmless(self._device.index):
            self._torch_graph.instantiate()

    def _serialize_if_faster(self) -> None:
        """CUDA runs a plain chain more quickly, which a few short branches do not make up for."""
        with self._graph._locked() as state:
            branched = outline(state)
            slots = in_order(branched)
            if branched.inner or state.uncopyable_part or len(slots) < 2:
                return
            chain = Outline(
                {slots[0]: []} | {b: [(a, PLAIN)] for a, b in itertools.pairwise(slots)}
            )
            if chain.dependencies == branched.dependencies:
                return
            copies = [copy_graph(self._graph, branched, plan) for plan in (branched, chain)]
            parallel, serial = _measure_times(copies, self._streams.main)
            if serial <= parallel:
                rewire(state, {slot: slot for slot in slots}, branched, chain)

    def replay(self) -> None:
        if self._is_random is not None:
            self._torch_graph.replay()
            return
        generator = torch.cuda.default_generators[self._device.index]
        offset = generator.get_offset()
        self._torch_graph.replay()
        self._is_random = bool(self._generators) or generator.get_offset() != offset
        self._graph._open().refusal = _RANDOM_REASON if self._is_random else None

    def export_graph(self, storages: list[Any]) -> Graph:
        self._resources.storages = storages
        return self._graph

    def add_to_capture(self, storages: list[Any]) -> None:
        if self._is_random:
            raise NotSupportedError(_RANDOM_REASON)
        Stream.wrap(torch.cuda.current_stream(self._device)).add_child(self.export_graph(storages))


def _measure_times(graphs: Sequence[Graph], stream: Stream) -> list[float]:
    executables, times = [graph.instantiate(upload=stream) for graph in graphs], []
    for executable in executables * 3:
        with stream.timer() as timer:
            for _ in range(3):
                executable.launch(stream)
        times.append(timer.elapsed_ms())
    return [min(times[index :: len(graphs)]) for index in range(len(graphs))]
