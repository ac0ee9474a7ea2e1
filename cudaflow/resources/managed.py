"""Managed memory, which migrates between the host and the devices."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Never, Self, SupportsIndex

import attrs
from numpy.typing import ArrayLike, DTypeLike, NDArray

from ..errors import NotSupportedError
from ..ownership import Lane, Native
from ..runtime import Harmless, call, device_count, rt
from ..values import ShapeLike, choice, integer
from .blocks import ManagedBlock, Region
from .device import Device, DeviceLike, attribute, device_index
from .memory import HostVisibleMemory
from .resource import StreamLike, lane_of


@attrs.frozen
class HostNuma:
    """A NUMA node of the host. With no `node`, the one nearest to the calling thread."""

    node: int | None = None


type Location = Device | SupportsIndex | Literal["host"] | HostNuma
type Advice = Literal["read_mostly", "preferred_location", "accessed_by"]
type Place = Device | Literal["host"]

# Each is the cudaMemoryAdvise that sets it. The next value unsets it.
_ADVICE = {"read_mostly": 1, "preferred_location": 3, "accessed_by": 5}


def _native_location(location: Location) -> Any:
    native, kinds = rt.cudaMemLocation(), rt.cudaMemLocationType
    if isinstance(location, str):
        native.type = choice(location, "a named location", {"host": kinds.cudaMemLocationTypeHost})
    elif not isinstance(location, HostNuma):
        native.type, native.id = kinds.cudaMemLocationTypeDevice, device_index(location)
    elif location.node is None:
        native.type = kinds.cudaMemLocationTypeHostNumaCurrent
    else:
        native.type = kinds.cudaMemLocationTypeHostNuma
        native.id = integer(location.node, "a NUMA node", 0, 2**31 - 1)
    return native


@attrs.frozen
class Placement:
    """The advice that holds for a whole range, and where it was last prefetched to."""

    read_mostly: bool = False
    preferred_location: Place | None = None
    accessed_by: tuple[Place, ...] = ()
    last_prefetch: Place | None = None


@attrs.frozen
class _Prefetch:
    region: Region
    location: Any

    @property
    def natives(self) -> tuple[Native, ...]:
        return (self.region.block,)

    def enqueue(self, lane: Lane) -> None:
        region = self.region
        extent = region.handle, region.nbytes
        call("prefetch", region, rt.cudaMemPrefetchAsync, *extent, self.location, 0, lane.handle)


class ManagedMemory(HostVisibleMemory):
    """An array that the host and every device can use. Advise or prefetch a view for a range."""

    __slots__ = ()

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike = "u1",
        device: DeviceLike = None,
        *,
        attach: Literal["global", "host"] = "global",
    ) -> None:
        layout = self._measure(shape, dtype)
        attachments = {"global": rt.cudaMemAttachGlobal, "host": rt.cudaMemAttachHost}
        flags = choice(attach, "attach", attachments)
        block = ManagedBlock.allocate(layout[0], device_index(device), flags)
        self._adopt(Region(block, block.handle, *layout), attach)

    if TYPE_CHECKING:

        @classmethod
        def from_numpy(
            cls,
            array: ArrayLike,
            *,
            device: DeviceLike = None,
            attach: Literal["global", "host"] = "global",
            **options: Never,
        ) -> Self:
            """New memory with a copy of `array`, complete on return."""

    @property
    def attach(self) -> Literal["global", "host"]:
        attach: Literal["global", "host"] = self._options
        return attach

    def advise(
        self, advice: Advice, location: Location | None = None, *, unset: bool = False
    ) -> None:
        """Tell CUDA how it will be used, or take that back. `location` defaults to its device."""
        region = self._open()
        which = rt.cudaMemoryAdvise(choice(advice, "advice", _ADVICE) + bool(unset))
        if advice == "accessed_by" and isinstance(location, HostNuma):
            raise ValueError("'accessed_by' takes a device or 'host', not a NUMA node")
        where = _native_location(self._device if location is None else location)
        if region.nbytes:
            with Harmless(self._device):
                call("advise", self, rt.cudaMemAdvise, region.handle, region.nbytes, which, where)

    def prefetch(self, location: Location, stream: StreamLike) -> None:
        """Move it to `location`, in the order of `stream`. CUDA cannot capture this."""
        region, lane, where = self._open(), lane_of(stream), _native_location(location)
        lane.check_not_capturing("prefetch on")
        if region.nbytes:
            lane.submit(_Prefetch(region, where))

    @property
    def placement(self) -> Placement:
        """What `advise` and `prefetch` have set."""
        region = self._open()
        if not region.nbytes:
            return Placement()

        def read(name: str, count: int = 1) -> Any:
            which = getattr(rt.cudaMemRangeAttribute, f"cudaMemRangeAttribute{name}")
            extent = region.handle, region.nbytes
            return call("describe", self, rt.cudaMemRangeGetAttribute, 4 * count, which, *extent)

        places: dict[int, Place] = {index: Device(index) for index in range(device_count())}
        places[rt.cudaCpuDeviceId] = "host"
        with Harmless(self._device):
            return Placement(
                bool(read("ReadMostly")),
                places.get(read("PreferredLocation")),
                tuple(places[i] for i in read("AccessedBy", len(places)) if i in places),
                places.get(read("LastPrefetchLocation")),
            )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if not attribute(self._device, "ConcurrentManagedAccess"):
            raise NotSupportedError(
                f"On device {self._device}, touching managed memory from the host crashes the "
                "process whenever any kernel is running. Use to_numpy() and from_numpy()."
            )
        return super().__array__(dtype, copy)
