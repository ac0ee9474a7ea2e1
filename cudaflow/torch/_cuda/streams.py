"""The streams that graphed functions are captured on."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from ...graph.state import Dependencies
from ...interop.pytorch.library_state import get_workspace_pool
from ...stream.recording import Recording, recording_of
from ...stream.stream import Stream
from .._scheduler import Step

# Each one that runs a matrix product costs a cuBLAS workspace, of 32 MiB on Hopper.
MAX_STREAMS = 8


class StreamPool:
    """One device's streams. `upload` is never part of a capture."""

    def __init__(self, device: int) -> None:
        self.device = device
        streams = [Stream(device=device) for _ in range(MAX_STREAMS + 2)]
        self.main, self.upload, *self.branches = streams
        self.torch_streams = {
            stream: torch.cuda.ExternalStream(stream.__cuda_stream__()[1], device)
            for stream in streams
        }
        # Set by the first capture that may call cuBLAS.
        self.needs_workspaces = False

    def allocate_workspaces(self, branch_count: int) -> None:
        """Have cuBLAS allocate this thread's workspaces now, in a pool that is never released."""
        main = self.torch_streams[self.main]
        for stream in (main, *(self.torch_streams[each] for each in self.branches[:branch_count])):
            stream.wait_stream(main)
            with torch.cuda.stream(stream):
                get_workspace_pool(self.device).allocate()
            main.wait_stream(stream)


class CaptureBranches:
    """Directs each step to its stream, in the capture that the main stream is in."""

    def __init__(self, pool: StreamPool) -> None:
        self._pool, self._main = pool, pool.main._open()
        self._recording: Recording = recording_of(self._main)
        self._step_ends: dict[int, Dependencies] = {}
        self._joined = self._recording.dependencies(self._main)

    def is_main_current(self) -> bool:
        return bool(torch._C._cuda_getCurrentRawStream(self._pool.device) == self._main.place[0])

    def take_untraced_work(self, create_step: Callable[[], int]) -> bool:
        current = self._recording.dependencies(self._main)
        if current.keys() == self._joined.keys():
            return False
        self._step_ends[create_step()] = self._joined = current
        return True

    def _get_ends(self, steps: list[int]) -> Dependencies:
        return {slot: data for step in steps for slot, data in self._step_ends[step].items()}

    @contextlib.contextmanager
    def run_step(self, step: Step) -> Iterator[int]:
        pool, stream = self._pool, self._pool.branches[step.stream]
        state = stream._open()
        self._step_ends[step.number] = self._get_ends(step.after)
        self._recording.join(state, self._step_ends[step.number])
        torch.cuda.set_stream(pool.torch_streams[stream])
        try:
            yield state.place[0]
        finally:
            torch.cuda.set_stream(pool.torch_streams[pool.main])
        self._step_ends[step.number] = self._recording.dependencies(state)

    def join(self, leaves: list[int]) -> None:
        self._joined = self._get_ends(leaves)
        self._recording.set_dependencies(self._main, self._joined)
