"""A kernel loaded on a device, and the geometries that it is launched with."""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from typing import Any

import attrs

from ..errors import LaunchError, NotSupportedError
from ..locks import Lock
from ..ownership import Native, make_room
from ..resources.device import attribute
from ..runtime import Harmless, call, rt
from ..values import integer, integers
from .compiler import Compiled
from .device_runtime import find_device_runtime_use

type Dim3 = tuple[int, int, int]

_REMEMBERED_GEOMETRIES = 256
# In blocks: the size that every device with clusters supports, and the maximum on any device.
_PORTABLE_CLUSTER_SIZE = 8
_MAX_CLUSTER_SIZE = 16


@attrs.frozen(eq=False)
class Geometry:
    """A checked grid, block and so on, with the native parameters that carry them."""

    grid: Dim3
    block: Dim3
    shared_bytes: int
    cooperative: bool
    cluster: Dim3 | None
    # What an executable's kernel node cannot change once it is instantiated.
    attributes: object = attrs.field(repr=False)
    # Launches can share a one-node executable only if their keys are equal.
    launcher_key: object = attrs.field(repr=False)
    is_portable: bool = attrs.field(repr=False)
    params: Any = attrs.field(repr=False)


def _dim3(value: Any, what: str, limits: tuple[int, ...]) -> Dim3:
    sizes = integers(value, what, 1, max(limits))
    if not 1 <= len(sizes) <= 3:
        raise ValueError(f"{what} must have one to three dimensions, not {len(sizes)}")
    x, y, z = (
        integer(size, f"{what}.{axis}", 1, limit)
        for size, axis, limit in zip((*sizes, 1, 1), "xyz", limits, strict=False)
    )
    return x, y, z


class Function(Native):
    """A loaded library and the one kernel of it that is used."""

    __slots__ = (
        *("_geometries", "_image", "_max_shared", "_max_threads", "_pointers", "_required_cluster"),
        *("_needs_cluster", "arguments", "device_runtime", "has_globals", "kernel", "lock"),
        *("may_cast", "signature", "supported_geometries"),
    )

    @classmethod
    def load(cls, compiled: Compiled, device: int) -> Function:
        make_room()
        name, no_options = compiled.signature.kernel, (None, None, 0) * 2
        with Harmless(device):
            library = call("load", name, rt.cudaLibraryLoadData, compiled.image, *no_options)
            function = cls(library, device)
            function._prepare(compiled)
        return function

    def _prepare(self, compiled: Compiled) -> None:
        self._image = compiled.image  # CUDA loads lazily, and may read it again.
        self.signature = compiled.signature
        self.has_globals, self.may_cast = compiled.has_globals, compiled.may_cast
        self.device_runtime = find_device_runtime_use(compiled.image, compiled.symbol)
        symbol = compiled.symbol.encode()
        self.kernel = int(call("load", self, rt.cudaLibraryGetKernel, self.handle, symbol))

        facts = call("load", self, rt.cudaFuncGetAttributes, self.kernel)
        self._max_threads: int = facts.maxThreadsPerBlock
        cluster = (
            facts.requiredClusterWidth,
            facts.requiredClusterHeight,
            facts.requiredClusterDepth,
        )
        self._required_cluster: Dim3 | None = cluster if cluster[0] else None
        self._needs_cluster = bool(facts.clusterDimMustBeSet)
        # Opting in to all the shared memory costs nothing until a launch asks for it.
        opt_in = attribute(self.device, "MaxSharedMemoryPerBlockOptin")
        self._max_shared: int = opt_in - facts.sharedSizeBytes
        self._set_attribute("MaxDynamicSharedMemorySize", self._max_shared)

        # CUDA copies the arguments during each call, so one buffer serves all, under `lock`.
        sizes = [parameter.size for parameter in self.signature.parameters]
        buffer = (ctypes.c_ubyte * sum(sizes))()
        starts = itertools.accumulate(sizes, initial=ctypes.addressof(buffer))
        self._pointers = (ctypes.c_void_p * (len(sizes) + 1))(*starts)
        self.arguments = memoryview(buffer).cast("B") if sizes else memoryview(bytearray())
        self.lock = Lock()
        self._geometries: dict[object, Geometry] = {}
        # The non-portable geometries that CUDA has accepted on this device.
        self.supported_geometries: weakref.WeakSet[Geometry] = weakref.WeakSet()

    def _set_attribute(self, name: str, value: int) -> None:
        arguments = self.kernel, getattr(rt.cudaFuncAttribute, f"cudaFuncAttribute{name}"), value
        call(f"set {name} of", self, rt.cudaKernelSetAttributeForDevice, *arguments, self.device)

    def __str__(self) -> str:
        return f"kernel {self.signature.kernel}"

    @property
    def stalling_bytes(self) -> int:
        return 1 << 20

    def destroy(self) -> None:
        call("unload", "a kernel", rt.cudaLibraryUnload, self.handle)

    def geometry(
        self, grid: Any, block: Any, shared_bytes: Any, cooperative: Any, cluster: Any
    ) -> Geometry:
        request = grid, block, shared_bytes, cooperative, cluster
        # 4.0 equals 4, so only what is made of real ints may be looked up unchecked.
        plain = type(grid) is type(block) is type(shared_bytes) is int and cluster is None
        if not plain or cooperative is not False:
            big = 2**63
            request = (
                integers(grid, "grid", -big, big),
                integers(block, "block", -big, big),
                integer(shared_bytes, "shared_bytes", -big, big),
                bool(cooperative),
                None if cluster is None else integers(cluster, "cluster", -big, big),
            )
        known = self._geometries.get(request)
        if known is None:
            if len(self._geometries) >= _REMEMBERED_GEOMETRIES:
                self._geometries.clear()
            known = self._geometries[request] = self._check(*request)
        return known

    def _check(
        self, grid: Any, block: Any, shared_bytes: int, cooperative: bool, cluster: Any
    ) -> Geometry:
        def limits(of: str) -> tuple[int, ...]:
            return tuple(attribute(self.device, f"Max{of}Dim{axis}") for axis in "XYZ")

        grid, block = _dim3(grid, "grid", limits("Grid")), _dim3(block, "block", limits("Block"))
        integer(math.prod(block), f"the threads in a block of {self}", 1, self._max_threads)
        integer(shared_bytes, f"shared_bytes for {self}", 0, self._max_shared)
        if cluster is not None:
            cluster = _dim3(cluster, "cluster", limits("Grid"))
        self._check_cluster(grid, cluster)
        if cooperative:
            self._check_resident(grid, block, shared_bytes)
        is_portable = math.prod(cluster or self._required_cluster or ()) <= _PORTABLE_CLUSTER_SIZE
        if not is_portable:
            with Harmless(self.device):
                self._set_attribute("NonPortableClusterSizeAllowed", 1)

        params = rt.cudaKernelNodeParams()
        params.func = self.kernel
        params.gridDim.x, params.gridDim.y, params.gridDim.z = grid
        params.blockDim.x, params.blockDim.y, params.blockDim.z = block
        params.sharedMemBytes = shared_bytes
        params.kernelParams = ctypes.addressof(self._pointers)
        attributes = (cooperative, cluster, self._required_cluster)
        fixed = attributes if any(attributes) else None
        settings = fixed, self._needs_cluster, self.device_runtime
        launcher_key = settings if any(settings) else None
        return Geometry(
            grid,
            block,
            shared_bytes,
            cooperative,
            cluster,
            fixed,
            launcher_key,
            is_portable,
            params,
        )

    def _check_cluster(self, grid: Dim3, cluster: Dim3 | None) -> None:
        required = self._required_cluster
        if cluster and not attribute(self.device, "ClusterLaunch"):
            raise NotSupportedError("Clusters need compute capability 9.0 or later.")
        if cluster and required and cluster != required:
            raise ValueError(f"{self} was compiled for the cluster {required}, not {cluster}")
        if cluster := cluster or required:
            if any(blocks % size for blocks, size in zip(grid, cluster, strict=True)):
                raise ValueError(f"The cluster {cluster} does not divide the grid {grid}")
            if (block_count := math.prod(cluster)) > _MAX_CLUSTER_SIZE:
                raise LaunchError(
                    f"The cluster of {self} must have at most {_MAX_CLUSTER_SIZE} blocks, and "
                    f"{cluster} has {block_count}."
                )

    def resident_blocks(self, block: Dim3, shared_bytes: int) -> int:
        """How many blocks the device can run at once."""
        with Harmless(self.device):
            occupancy = rt.cudaOccupancyMaxActiveBlocksPerMultiprocessor
            each = call("size", self, occupancy, self.kernel, math.prod(block), shared_bytes)
        return int(each * attribute(self.device, "MultiProcessorCount"))

    def _check_resident(self, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        limit = self.resident_blocks(block, shared_bytes)
        if math.prod(grid) > limit:
            raise LaunchError(
                f"All blocks of a cooperative launch must be resident at once. For {self} that "
                f"is {limit} blocks, and the grid has {math.prod(grid)}."
            )
