"""Detection of a kernel's calls to the device-side runtime.

CUDA sets up these features at instantiation, so an update cannot add one to an executable's node.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

import attrs

from .binary import read_call_graph

_SYMBOLS_BY_FEATURE = {
    "device-side graph launch": r"cudaGraphLaunch",
    "device-side graph updates": r"cudaGraphKernelNode\w+",
    "dynamic parallelism": r"(?:__cudaCDP2|cuda)(?:LaunchDevice|GetParameterBuffer)\w*",
}
_ANY_SYMBOL = re.compile("|".join(_SYMBOLS_BY_FEATURE.values()).encode())


@attrs.frozen(cache_hash=True)
class DeviceRuntimeUse:
    """The device-side runtime features in a binary. It is false if there are none."""

    # Those in the kernel's call graph, which omits calls through function pointers.
    kernel_features: frozenset[str] = frozenset()
    binary_features: frozenset[str] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.binary_features)


def find_device_runtime_use(image: bytes, symbol: str) -> DeviceRuntimeUse:
    """Return the features of the kernel `symbol` and of `image`, a cubin or PTX."""
    if not _ANY_SYMBOL.search(image):
        return DeviceRuntimeUse()
    callees = read_call_graph(image)
    reachable, pending = {symbol}, [symbol]
    while pending:
        unvisited = callees.get(pending.pop(), set()) - reachable
        reachable |= unvisited
        pending += unvisited
    return DeviceRuntimeUse(_find_features(reachable), _find_features(callees))


def _find_features(symbols: Iterable[str]) -> frozenset[str]:
    return frozenset(
        feature
        for symbol in symbols
        for feature, pattern in _SYMBOLS_BY_FEATURE.items()
        if re.fullmatch(pattern, symbol)
    )
