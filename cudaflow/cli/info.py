"""Show the driver, the bindings, the devices, and what is missing."""

from __future__ import annotations

import platform
from collections.abc import Callable

from .. import __version__
from ..errors import CudaflowError
from ..kernels.compiler import nvrtc_version
from ..resources.device import Device
from ..runtime import BINDINGS_VERSION, SIMULATED, call, header_directories, rt


def _driver() -> str:
    version = call("find", "the driver", rt.cudaDriverGetVersion)
    return f"for CUDA {version // 1000}.{version % 1000 // 10}" if version else "MISSING"


def _headers() -> str:
    extra = f"cu{BINDINGS_VERSION[:2]}"
    return ", ".join(header_directories()) or f"MISSING. The {extra} extra brings cuda_fp16.h."


def _device(index: int) -> str:
    device = Device(index)
    (major, minor), memory = device.capability, device.memory
    size = f"{memory.free / 2**30:.1f} of {memory.total / 2**30:.1f} GiB free"
    return f"{index}: {device.name}, compute capability {major}.{minor}, {size}"


_FACTS: dict[str, Callable[[], str]] = {
    "cudaflow": lambda: f"{__version__} on Python {platform.python_version()}",
    "back end": lambda: "the simulator, which stands in for all below" if SIMULATED else "CUDA",
    "bindings": lambda: BINDINGS_VERSION,
    "driver": _driver,
    "NVRTC": lambda: "{}.{}".format(*nvrtc_version()),
    "headers": _headers,
    "devices": lambda: f"\n{'':10}".join(map(_device, range(Device.count()))),
}


def run() -> int:
    for name, read in _FACTS.items():
        try:
            print(f"{name:10}{read()}")
        except CudaflowError as error:
            print(f"{name:10}MISSING. {error}")
    return 0
