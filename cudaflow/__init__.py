"""CUDA streams, events, memory and graphs as Python objects that are hard to misuse."""

import importlib
import typing

from .elements import BFLOAT16
from .errors import (
    BinaryError,
    BrokenError,
    CaptureError,
    ClosedError,
    CompileError,
    CudaCaptureError,
    CudaError,
    CudaflowError,
    DriverError,
    EmptyCaptureWarning,
    FatalDeviceError,
    GraphUpdateError,
    InvalidValueError,
    LabelError,
    LaunchError,
    NoDeviceError,
    NotPermittedError,
    NotReadyError,
    NotSupportedError,
    OutOfMemoryError,
    OwnershipError,
    WaitTimeoutError,
)
from .graph.conditions import Condition
from .graph.edges import EdgeData
from .graph.executable import ExecNode, GraphExec
from .graph.graph import Graph
from .graph.instance import InstantiateFlags
from .graph.nodes import (
    AllocNode,
    CallNode,
    ChildNode,
    ConditionalNode,
    CopyNode,
    Edge,
    EmptyNode,
    FillNode,
    FreeNode,
    KernelNode,
    Node,
    OpaqueNode,
    RecordNode,
    SemaphoreSignalNode,
    SemaphoreWaitNode,
    WaitNode,
)
from .graph.snapshot import EdgeSnapshot, GraphSnapshot, NodeSnapshot
from .operations.kernel import BoundKernel, Kernel
from .operations.params import (
    AllocParams,
    CallParams,
    ChildParams,
    ConditionalParams,
    CopyParams,
    EmptyParams,
    EventParams,
    FillParams,
    FreeParams,
    KernelParams,
    OpaqueParams,
    Params,
    SemaphoreParams,
)
from .resources.blocks import PointerAttributes
from .resources.device import Device, ExecutionContext, MemoryInfo, ResourceSnapshot
from .resources.event import Event
from .resources.managed import HostNuma, ManagedMemory, Placement
from .resources.memory import DeviceMemory, Memory, PinnedFlags, PinnedMemory
from .runtime import SIMULATED
from .stream.capture import Capture, CaptureInfo, thread_capture_mode
from .stream.conditionals import Switch
from .stream.stream import Stream
from .stream.timer import Timer

if typing.TYPE_CHECKING:
    from .analysis.parallel import parallelize
    from .analysis.profiling import NodeTime, Profile, profile
    from .analysis.races import Race, RaceReport, Unjudged, find_races
    from .census import LiveResource, live_resources
else:
    # Most programs use none of these, and they would add a third to the time of the import.
    _LATE = {
        "analysis.parallel": ("parallelize",),
        "analysis.profiling": ("NodeTime", "Profile", "profile"),
        "analysis.races": ("Race", "RaceReport", "Unjudged", "find_races"),
        "census": ("LiveResource", "live_resources"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _LATE.items():
            if name in names:
                return getattr(importlib.import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__

    def _draw_graph(*args):
        from .analysis.pictures import draw_graph

        return draw_graph(*args)

    Graph._svg = _draw_graph

__version__ = "0.2.0"

__all__ = [
    "BFLOAT16",
    "SIMULATED",
    "AllocNode",
    "AllocParams",
    "BinaryError",
    "BoundKernel",
    "BrokenError",
    "CallNode",
    "CallParams",
    "Capture",
    "CaptureError",
    "CaptureInfo",
    "ChildNode",
    "ChildParams",
    "ClosedError",
    "CompileError",
    "Condition",
    "ConditionalNode",
    "ConditionalParams",
    "CopyNode",
    "CopyParams",
    "CudaCaptureError",
    "CudaError",
    "CudaflowError",
    "Device",
    "DeviceMemory",
    "DriverError",
    "Edge",
    "EdgeData",
    "EdgeSnapshot",
    "EmptyCaptureWarning",
    "EmptyNode",
    "EmptyParams",
    "Event",
    "EventParams",
    "ExecNode",
    "ExecutionContext",
    "FatalDeviceError",
    "FillNode",
    "FillParams",
    "FreeNode",
    "FreeParams",
    "Graph",
    "GraphExec",
    "GraphSnapshot",
    "GraphUpdateError",
    "HostNuma",
    "InstantiateFlags",
    "InvalidValueError",
    "Kernel",
    "KernelNode",
    "KernelParams",
    "LabelError",
    "LaunchError",
    "LiveResource",
    "ManagedMemory",
    "Memory",
    "MemoryInfo",
    "NoDeviceError",
    "Node",
    "NodeSnapshot",
    "NodeTime",
    "NotPermittedError",
    "NotReadyError",
    "NotSupportedError",
    "OpaqueNode",
    "OpaqueParams",
    "OutOfMemoryError",
    "OwnershipError",
    "Params",
    "PinnedFlags",
    "PinnedMemory",
    "Placement",
    "PointerAttributes",
    "Profile",
    "Race",
    "RaceReport",
    "RecordNode",
    "ResourceSnapshot",
    "SemaphoreParams",
    "SemaphoreSignalNode",
    "SemaphoreWaitNode",
    "Stream",
    "Switch",
    "Timer",
    "Unjudged",
    "WaitNode",
    "WaitTimeoutError",
    "find_races",
    "live_resources",
    "parallelize",
    "profile",
    "thread_capture_mode",
]
