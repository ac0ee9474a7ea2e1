"""What every resource has in common."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    NoReturn,
    Protocol,
    Self,
)

from ..errors import ClosedError
from ..interop.handles import is_stream, stream_device
from ..ownership import Lane, Native
from ..runtime import barred, check_allowed
from . import lanes
from .device import Device

if TYPE_CHECKING:
    from .event import Event


class _State(Protocol):
    @property
    def handle(self) -> Any: ...


class Resource[S: _State]:
    """The caller's use of a native object.

    `close()` ends that use. The native object goes when the graphs, executables, views and queued
    work that need it have gone too.
    """

    __slots__ = ("__weakref__", "_device", "_state")

    def __init__(self, state: S, device: int) -> None:
        self._state: S | None = state
        self._device = device

    def close(self) -> None:
        """Stop using it. Closing twice is fine."""
        self._state = None

    @property
    def closed(self) -> bool:
        return self._state is None

    @property
    def handle(self) -> int:
        """The native handle or address. It is valid only while the resource is open."""
        return int(self._open().handle)

    @property
    def device(self) -> Device:
        return Device(self._device)

    def _open(self) -> S:
        """The state, whose holder is safe from a `close()` in another thread."""
        state = self._state
        if state is None:
            self._refuse()
        if barred:
            check_allowed()
        return state

    def _refuse(self) -> NoReturn:
        raise ClosedError(f"Cannot use {self!r}: it has been closed.")

    def _natives(self) -> tuple[Native, ...]:
        """What a graph must hold to keep this resource's native objects alive."""
        raise NotImplementedError

    def _details(self) -> str:
        return ""

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, exc_type: object, *exc_info: object) -> None:
        """Close it. A stream or event first awaits its work, unless an exception is on its way."""
        try:
            if exc_type is None and isinstance(self, Awaitable) and not self.closed:
                await self
        finally:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} belongs to this process, and cannot be pickled or copied")

    def __repr__(self) -> str:
        parts = (type(self).__name__, self._details(), f"on device {self._device}")
        return f"<{' '.join(filter(None, parts))}{', closed' if self.closed else ''}>"


class Queue(Resource[Lane]):
    """A `Stream`, as far as the layers below it need to know one."""

    __slots__ = ()

    # Set by the stream layer: a new `Stream` for a lane.
    alias: ClassVar[Callable[[Lane], Queue]]

    def record(self, event: Event | None = None) -> Event:
        raise NotImplementedError


class ForeignStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class TorchStream(Protocol):
    @property
    def native_handle(self) -> int: ...


type StreamLike = Queue | ForeignStream | TorchStream


def lane_of(stream: object) -> Lane:
    """The lane of a stream of ours, or of another library's."""
    if isinstance(stream, Queue):
        return stream._open()
    if not is_stream(stream):
        raise TypeError(
            f"stream must be a stream, not {type(stream).__name__}; Stream.wrap() takes a handle"
        )
    return lanes.borrow_briefly(stream, stream_device(stream))
