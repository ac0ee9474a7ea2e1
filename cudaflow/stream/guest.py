"""cudaflow's work in a capture that another library began."""

from __future__ import annotations

from typing import Any

from ..errors import CaptureError
from ..graph.graph import Graph
from ..graph.tree import Tree, refuse_invalidated
from ..locks import Lock
from ..ownership import Lane, Tether
from ..runtime import OnDevice, call, rt
from .recording import ACTIVE, Recording

_finding = Lock()


class Guest(Recording):
    """Nothing tells when such a capture ends. So no lane notes it, and each asks CUDA every time.

    The operands are tethered to the other library's graph, and so to its executables and launches.
    """

    def __init__(self, lane: Lane, capture_id: int, handle: Any) -> None:
        tree = Tree(rt.cudaGraph_t(int(handle)), lane.device, owner=lane)
        super().__init__(object.__new__(Graph)._adopt_tree(tree), lane, None)
        self._id, tree.capturing, tree.is_lent = capture_id, lane, lambda: self.is_open
        Tether(tree.handle, lane.device, self._let_go)
        self.running[capture_id] = self

    @property
    def is_open(self) -> bool:
        if self._id is None:
            return False
        with OnDevice(self.origin.device):
            _, status, capture_id, *_ = rt.cudaStreamGetCaptureInfo(self.origin.handle)
        return bool(status == ACTIVE and capture_id == self._id)

    def adopt(self, lane: Lane) -> None:
        with self.tree.lock:
            if lane.recorder is not None:
                raise CaptureError(f"{lane} is already in another capture.")
            if lane not in self.lanes:
                lane.share()
                self.lanes[lane] = False

    def check_suspendable(self, lane: Lane) -> None:
        raise CaptureError(
            "A conditional block needs a capture that cudaflow began: use stream.capture(), which "
            "takes PyTorch's and CuPy's work too."
        )

    def _let_go(self) -> None:
        self.running.pop(self._id or 0, None)
        self._id, self.tree.is_lent, self.tree.capturing = None, None, None
        self._forget_marks()
        self.graph.close()


def find_recording(lane: Lane) -> Recording:
    """The recording for a shared lane that CUDA says is capturing."""
    status, capture_id, graph, *_ = call("use", lane, rt.cudaStreamGetCaptureInfo, lane.handle)
    if status != ACTIVE:
        refuse_invalidated()
    with _finding:
        recording = Recording.running.get(capture_id) or Guest(lane, capture_id, graph)
    recording.adopt(lane)
    return recording
