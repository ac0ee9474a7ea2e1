"""`rt` and `nvrtc`: the bindings, with CUDA 13's signatures."""

from __future__ import annotations

import functools
import os
import types
from typing import Any

import cuda.bindings
from cuda.bindings import nvrtc as _nvrtc
from cuda.bindings import runtime as _runtime

SIMULATED = os.environ.get("CUDAFLOW_SIMULATE", "").lower() not in ("", "0", "false", "no", "off")
BINDINGS_VERSION: str = cuda.bindings.__version__

_release = tuple(int(part) for part in BINDINGS_VERSION.split(".")[:3] if part.isdigit())
if not ((12, 9, 7) <= _release < (13,) or (13, 3) <= _release < (14,)):
    raise ImportError(
        f"cudaflow cannot use cuda-bindings {BINDINGS_VERSION}: it needs a CUDA 12 release from "
        "12.9.7, or a CUDA 13 release from 13.3. The edge queries of earlier ones return freed "
        "memory."
    )

# CUDA 12's cudaGraphNodeGetType fails on a conditional node, as every version's does on a node that
# only the driver API has.
NAMES_CONDITIONALS = _release >= (13,)

_CUDA_12_SUFFIXES = {
    "cudaGraphAddDependencies": "_v2",
    "cudaGraphGetEdges": "_v2",
    "cudaGraphNodeGetDependencies": "_v2",
    "cudaGraphNodeGetDependentNodes": "_v2",
    "cudaGraphRemoveDependencies": "_v2",
    "cudaMemAdvise": "_v2",
    "cudaMemPrefetchAsync": "_v2",
    "cudaStreamGetCaptureInfo": "_v3",
    "cudaStreamUpdateCaptureDependencies": "_v2",
}


def _copy(module: types.ModuleType) -> Any:
    # A copy leaves the bindings untouched for other libraries. It is a module because Python
    # looks up a module's attributes fastest.
    copy = types.ModuleType(module.__name__)
    vars(copy).update((name, value) for name, value in vars(module).items() if name[0] != "_")
    return copy


rt = _copy(_runtime)
nvrtc = _copy(_nvrtc)

if _release < (13,):
    for _name, _suffix in _CUDA_12_SUFFIXES.items():
        setattr(rt, _name, getattr(rt, _name + _suffix))

    def cudaGraphAddNode(graph: Any, before: Any, data: Any, count: int, params: Any) -> Any:
        if data is None:  # Which these bindings' _v2 refuses, unlike all the others.
            return _runtime.cudaGraphAddNode(graph, before, count, params)
        return _runtime.cudaGraphAddNode_v2(graph, before, data, count, params)

    rt.cudaGraphAddNode = cudaGraphAddNode


@functools.cache
def header_directories() -> tuple[str, ...]:
    """Where the installed CUDA headers are. NVRTC finds none by itself."""
    from cuda.pathfinder import find_nvidia_header_directory

    return tuple(filter(None, map(find_nvidia_header_directory, ("cudart", "cccl"))))
