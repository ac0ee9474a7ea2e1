"""Loading and running the kernels that the host's compiler has built."""

from __future__ import annotations

import ctypes
import math
import re
from typing import Any

import attrs

from ..bindings import rt
from . import compiler, scheduler
from .api import Handled, api, expect, unmodelled
from .devices import ATTRIBUTES
from .streams import unsafe
from .work import KERNEL, Work

_DEFAULT_SHARED_BYTES = 48 << 10


class Library(Handled, native="cudaLibrary_t"):
    def __init__(self, entries: dict[bytes, compiler.Entry]) -> None:
        self.entries = entries
        self.kernels: list[Kernel] = []


class Kernel(Handled, native="cudaKernel_t"):
    def __init__(self, name: str, entry: compiler.Entry) -> None:
        self.name, self.entry, self.most_shared = name, entry, _DEFAULT_SHARED_BYTES
        self.loaded = True


@attrs.frozen
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: bytes

    def run(self) -> float:
        expect(self.kernel.loaded, 700)
        began = round(scheduler.Task.running.time * 1e9)
        sizes, slept = (ctypes.c_uint * 6)(*self.grid, *self.block), ctypes.c_uint64(began)
        entry = ctypes.c_void_p(self.kernel.entry.run)
        code = compiler.engine().cudaflow_launch(entry, self.arguments, sizes, ctypes.byref(slept))
        expect(not code, code)
        return (slept.value - began) / 1e9

    def describe(self, in_full: int) -> str:
        """As CUDA's DOT dump has it."""
        sizes = (re.sub("(,1)+$", "", ",".join(map(str, dim))) for dim in (self.grid, self.block))
        grid, block = (rf"\{{{size}\}}" if "," in size else size for size in sizes)
        geometry = rf"\<\<\<{grid},{block},{self.shared_bytes}\>\>\>"
        return self.kernel.name + geometry * bool(in_full)


def launch(params: Any) -> Work:
    kernel = Kernel.of(params.func)
    grid, block = ((dim.x, dim.y, dim.z) for dim in (params.gridDim, params.blockDim))
    expect(all(grid) and 1 <= math.prod(block) <= ATTRIBUTES["MaxBlockDimX"])
    expect(params.sharedMemBytes <= kernel.most_shared)
    sizes = kernel.entry.sizes[: kernel.entry.count]
    pointers = (ctypes.c_void_p * len(sizes)).from_address(int(params.kernelParams))
    arguments = b"".join(map(ctypes.string_at, pointers, sizes))
    job = Launch(kernel, grid, block, params.sharedMemBytes, arguments)
    return Work(KERNEL, job.run, None, job)


@api(1)
def cudaLibraryLoadData(image: bytes, *options: Any) -> Any:
    if image not in compiler.images:
        unmodelled("cubins or PTX: it runs only CUDA C source")
    return Library(compiler.images[image]).register().handle


@api(1)
def cudaLibraryGetKernel(handle: Any, name: bytes) -> Any:
    library = Library.of(handle)
    expect(name in library.entries, 500)
    library.kernels.append(Kernel(name.decode(), library.entries[name]).register())
    return library.kernels[-1].handle


@api()
def cudaLibraryUnload(handle: Any) -> None:
    unsafe()
    scheduler.finish_everything()
    for kernel in Library.of(handle).kernels:
        kernel.loaded = False
        kernel.unregister()
    Library.of(handle).unregister()


@api(1)
def cudaFuncGetAttributes(handle: Any) -> Any:
    facts = rt.cudaFuncAttributes()
    facts.maxThreadsPerBlock = ATTRIBUTES["MaxBlockDimX"]
    facts.maxDynamicSharedSizeBytes = Kernel.of(handle).most_shared
    return facts


@api()
def cudaKernelSetAttributeForDevice(handle: Any, which: Any, value: int, device: int) -> None:
    if which == rt.cudaFuncAttribute.cudaFuncAttributeNonPortableClusterSizeAllowed:
        Kernel.of(handle)  # Blocks run one at a time, so the cluster size has no effect.
        return
    if which != rt.cudaFuncAttribute.cudaFuncAttributeMaxDynamicSharedMemorySize:
        unmodelled(which.name)
    expect(value <= ATTRIBUTES["MaxSharedMemoryPerBlockOptin"])
    Kernel.of(handle).most_shared = value


@api(1)
def cudaOccupancyMaxActiveBlocksPerMultiprocessor(handle: Any, threads: int, shared: int) -> int:
    return min(32, 2048 // threads, ATTRIBUTES["MaxSharedMemoryPerBlockOptin"] // max(shared, 1))
