"""The handles of other libraries' streams and graphs."""

from __future__ import annotations

import numbers
from typing import Any, cast

from ..runtime import rt
from ..values import integer


def _handle(value: Any, what: str, native_type: type, attributes: tuple[str, ...]) -> int:
    if (type(value) is native_type or isinstance(value, numbers.Integral)) and not isinstance(
        value, bool
    ):
        return integer(int(cast(Any, value)), f"a {what} handle", 0, 2**64 - 1)
    for name in attributes:
        if hasattr(value, name):
            found = getattr(value, name)
            return int(found() if callable(found) else found)
    raise TypeError(f"{type(value).__name__} is neither a CUDA {what} nor a handle of one")


def _is_numba_stream(value: object) -> bool:
    """Numba's built-in CUDA target lacks the `__cuda_stream__` that numba-cuda has."""
    return hasattr(value, "auto_synchronize")


def stream_handle(stream: Any) -> int:
    """The handle of a stream from PyTorch, CuPy, Numba, the bindings or `__cuda_stream__`."""
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # Test the type: reading `native_handle` of a `torch.Stream` for the CPU raises RuntimeError.
    if hasattr(type(stream), "native_handle") and hasattr(stream, "device_type"):
        if stream.device.type != "cuda":
            raise TypeError(f"stream must be a CUDA stream, got one for the device {stream.device}")
        return int(stream.native_handle)
    if _is_numba_stream(stream):
        return int(stream)
    return _handle(stream, "stream", rt.cudaStream_t, ("cuda_stream", "ptr"))


def is_stream(value: object) -> bool:
    """Whether `value` is a stream object. A bare number is more likely a mistake."""
    return (
        isinstance(value, rt.cudaStream_t)
        or hasattr(value, "__cuda_stream__")
        or hasattr(value, "wait_event")
        or _is_numba_stream(value)
    )


def stream_device(stream: object) -> int | None:
    """The device of a stream, if the object tells. A default stream's handle does not."""
    index: int = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return index if index >= 0 else None


def graph_handle(graph: Any) -> int:
    """The handle of a graph from PyTorch, CuPy, cuda.core or the bindings."""
    handle = _handle(graph, "graph", rt.cudaGraph_t, ("raw_cuda_graph", "graph", "handle"))
    if not handle:
        raise ValueError("The graph's handle is null")
    return handle
