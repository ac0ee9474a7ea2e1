"""GPUs."""

from __future__ import annotations

import functools
import threading
from typing import Any, Literal, Self, SupportsIndex

import attrs

from ..runtime import (
    Harmless,
    call,
    device_count,
    get_current_device,
    require,
    restore_device,
    rt,
    select_device,
    used_devices,
)
from ..values import choice, integer

type ResourceKind = Literal["sm", "workqueue_config", "workqueue"]


class _Entered(threading.local):
    def __init__(self) -> None:
        self.previous: list[int] = []


_entered = _Entered()


def device_index(device: Device | SupportsIndex | None) -> int:
    """The index that a `device=` argument means. None is the current device."""
    count = device_count()
    index = get_current_device() if device is None else integer(device, "device", 0, count - 1)
    used_devices.add(index)
    return index


@functools.cache
def attribute(device: int, name: str) -> int:
    """The value of cudaDevAttr<name>."""
    which = getattr(rt.cudaDeviceAttr, f"cudaDevAttr{name}")
    return int(call(f"read {name} of device", device, rt.cudaDeviceGetAttribute, which, device))


@attrs.frozen
class MemoryInfo:
    """A device's memory, in bytes."""

    free: int
    total: int


@attrs.frozen
class ResourceSnapshot:
    """The part of a device that a stream or context may use. Other kinds' fields are None."""

    kind: ResourceKind
    sm_count: int | None = None
    min_partition: int | None = None
    coscheduled_alignment: int | None = None
    workqueue_limit: int | None = None
    workqueue_scope: Literal["device", "balanced"] | None = None


def resource_snapshot(function: str, handle: Any, kind: ResourceKind) -> ResourceSnapshot:
    """Ask the runtime's `function` for the resources of a stream or context."""
    code = choice(kind, "kind", {"sm": 1, "workqueue_config": 1000, "workqueue": 10000})
    found = require(function, "13.0", "A resource snapshot")(handle, rt.cudaDevResourceType(code))
    if kind == "sm":
        sm = found.sm
        return ResourceSnapshot(kind, sm.smCount, sm.minSmPartitionSize, sm.smCoscheduledAlignment)
    if kind == "workqueue":
        return ResourceSnapshot(kind)
    return ResourceSnapshot(
        kind,
        workqueue_limit=found.wqConfig.wqConcurrencyLimit,
        workqueue_scope="balanced" if found.wqConfig.sharingScope else "device",
    )


@attrs.frozen(init=False, repr=False)
class Device:
    """A GPU. `with device:` makes it this thread's current one for the block."""

    index: int

    def __init__(self, index: Device | SupportsIndex | None = None) -> None:
        self.__attrs_init__(device_index(index))

    @staticmethod
    def count() -> int:
        """How many GPUs there are. Raises `NoDeviceError` if there are none."""
        return device_count()

    @classmethod
    def current(cls) -> Self:
        """This thread's current device."""
        return cls()

    @property
    def name(self) -> str:
        properties = call("describe", self, rt.cudaGetDeviceProperties, self.index)
        return str(properties.name.partition(b"\0")[0].decode())

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability, such as (9, 0)."""
        return (
            attribute(self.index, "ComputeCapabilityMajor"),
            attribute(self.index, "ComputeCapabilityMinor"),
        )

    @property
    def memory(self) -> MemoryInfo:
        """The free and total memory now."""
        with Harmless(self.index):
            return MemoryInfo(*call("measure the memory of", self, rt.cudaMemGetInfo))

    @property
    def context(self) -> ExecutionContext:
        """The primary execution context. It needs CUDA 13."""
        find = require("cudaDeviceGetExecutionCtx", "13.0", "An execution context")
        return ExecutionContext(self, int(find(self.index)))

    def __enter__(self) -> Self:
        previous = get_current_device()
        select_device(self.index)
        _entered.previous.append(previous)
        return self

    def __exit__(self, *exc_info: object) -> None:
        restore_device(_entered.previous.pop())

    def __index__(self) -> int:
        return self.index

    def __repr__(self) -> str:
        return f"Device({self.index})"


@attrs.frozen
class ExecutionContext:
    """A device's primary execution context."""

    device: Device
    handle: int = attrs.field(repr=False)

    @property
    def id(self) -> int:
        return int(call("identify", self, rt.cudaExecutionCtxGetId, self.handle))

    def resources(self, kind: ResourceKind = "sm") -> ResourceSnapshot:
        """The part of the device that this context may use."""
        return resource_snapshot("cudaExecutionCtxGetDevResource", self.handle, kind)


type DeviceLike = Device | SupportsIndex | None
