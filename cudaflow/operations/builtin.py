"""Launches of the kernels in builtin.cu, each compiled when it is first needed."""

from __future__ import annotations

import functools
import math
import numbers
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from ..kernels.compiler import Compiled
from ..kernels.signature import Symbolic
from ..resources.blocks import Region
from .kernel import BoundKernel, Program, compile_for

_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_C_TYPES = {
    **{f"i{width}": f"signed {name}" for width, name in _INTEGERS.items()},
    **{f"u{width}": f"unsigned {name}" for width, name in _INTEGERS.items()},
    **{"b1": "bool", "f4": "float", "f8": "double"},
}
_WIDEST_ELEMENT = 4000  # It travels as a kernel argument.

programs: dict[str, Program] = {}


def _compile(name: str, device: int) -> Compiled:
    source = Path(__file__).with_name("builtin.cu").read_text()
    # They cast their operands, not what is in them.
    return attrs.evolve(compile_for(source, name, (), device), may_cast=False)


def _bind(name: str, device: int, *args: Any, grid: int = 1, block: int = 1) -> BoundKernel:
    if name not in programs:
        programs.setdefault(name, Program(functools.partial(_compile, name), device))
    return programs[name].bind(device, args, grid, block, 0, False, None)


def fill_launch(region: Region, element: bytes, device: int) -> BoundKernel:
    """A fill with an element that no memset can write."""
    if len(element) > _WIDEST_ELEMENT:
        raise ValueError(f"Cannot fill with elements of more than {_WIDEST_ELEMENT} bytes")
    word = math.gcd(len(element), region.handle, 8)
    name = f"cudaflow_fill<{_C_TYPES[f'u{word}']}, {len(element) // word}>"
    size = region.nbytes // len(element)
    grid = min(-(-size // 256), 1 << 16)
    return _bind(name, device, region, size, np.void(element), grid=grid, block=256)


def delay_launch(seconds: float, device: int) -> BoundKernel:
    """One thread that watches the GPU's clock. A host function would hold up other streams."""
    if not isinstance(seconds, numbers.Real):
        raise TypeError(f"seconds must be a number, not {seconds!r}")
    if not 0 <= seconds <= 1e9:
        raise ValueError(f"seconds must be from 0 to 1e9, not {seconds!r}")
    return _bind("cudaflow_delay<unsigned long long>", device, round(float(seconds) * 1e9))


def stamp_launch(region: Region, device: int) -> BoundKernel:
    """Write the GPU's clock, in nanoseconds. A timing event's node takes six times as long."""
    return _bind("cudaflow_stamp<unsigned long long>", device, region)


def check_condition_value(region: Region, cases: int, device: int) -> str:
    """Check that `region` can drive a conditional, and return its C type."""
    c_type = _C_TYPES.get(f"{region.dtype.kind}{region.dtype.itemsize}")
    if c_type is None or (cases and region.dtype.kind == "f"):
        wanted = "an integer" if cases else "a bool, integer, float32 or float64"
        raise TypeError(f"The value that drives this block must be {wanted}, not {region!r}")
    if region.nbytes != region.dtype.itemsize:
        raise ValueError(f"The value that drives a block must have one element, unlike {region!r}")
    if region.block.space == "pageable":
        raise TypeError("The GPU cannot reach a NumPy array: use DeviceMemory.from_numpy()")
    region.check_device(device)
    return c_type


def set_condition_launch(
    condition: Symbolic, region: Region, cases: int, device: int
) -> BoundKernel:
    """Set `condition` from a flag, or from an index if there are `cases`."""
    c_type = check_condition_value(region, cases, device)
    return _bind(f"cudaflow_set_condition<{c_type}>", device, condition, region, cases)
