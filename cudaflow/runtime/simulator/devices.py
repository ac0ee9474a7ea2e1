"""Two devices. The second lacks concurrent managed access, as GPUs on Windows do."""

from __future__ import annotations

from typing import Any

from ..bindings import rt
from .api import Refusal, api, expect, this_thread, unmodelled

COUNT = 2
MEMORY_BYTES = 16 << 30
MOST_URGENT = -5
ATTRIBUTES = {
    **{"ComputeCapabilityMajor": 9, "ComputeCapabilityMinor": 0, "MultiProcessorCount": 4},
    **{"MaxBlockDimX": 1024, "MaxBlockDimY": 1024, "MaxBlockDimZ": 64, "ClusterLaunch": 1},
    **{"MaxGridDimX": 2**31 - 1, "MaxGridDimY": 65535, "MaxGridDimZ": 65535},
    **{"MaxSharedMemoryPerBlockOptin": 227 << 10, "L2CacheSize": 50 << 20},
}

api(1, name="cudaGetDeviceCount", survives_faults=True)(lambda: COUNT)
api(1, name="cudaGetDevice", survives_faults=True)(lambda: this_thread.device)
api(1, name="cudaDriverGetVersion", survives_faults=True)(lambda: 13000)
api(2, name="cudaDeviceGetStreamPriorityRange")(lambda: (0, MOST_URGENT))
api(1, name="cudaDeviceCanAccessPeer")(lambda device, peer: int(device != peer))
api(1, name="cudaDeviceGetExecutionCtx")(lambda device: rt.cudaExecutionContext_t(device + 1))
api(1, name="cudaExecutionCtxGetId")(int)


@api(survives_faults=True)
def cudaSetDevice(device: int) -> None:
    expect(0 <= device < COUNT, 101)
    this_thread.device = device


@api(1, survives_faults=True)
def cudaDeviceGetAttribute(which: Any, device: int) -> int:
    known = ATTRIBUTES | {"ConcurrentManagedAccess": int(device == 0)}
    name = which.name.removeprefix("cudaDevAttr")
    return known[name] if name in known else unmodelled(which.name)


@api(1, survives_faults=True)
def cudaGetDeviceProperties(device: int) -> Any:
    properties = rt.cudaDeviceProp()
    properties.name = b"Simulated GPU".ljust(256, b"\0")
    return properties


@api(1, name="cudaStreamGetDevResource")
@api(1, name="cudaExecutionCtxGetDevResource")
def _resource(owner: Any, kind: Any) -> Any:
    expect(int(kind) == 1, 914)
    resource = rt.cudaDevResource()
    resource.type, resource.sm.smCount = kind, ATTRIBUTES["MultiProcessorCount"]
    resource.sm.minSmPartitionSize = resource.sm.smCoscheduledAlignment = 2
    return resource


@api(1, name="cudaGraphGetId")
@api(1, name="cudaGraphExecGetId")
@api(1, name="cudaGraphNodeGetLocalId")
@api(1, name="cudaGraphNodeGetToolsId")
def _needs_a_newer_driver(handle: Any) -> None:
    raise Refusal(36)
