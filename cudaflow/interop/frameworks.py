"""PyTorch and CuPy, where the program has already imported them.

Their arrays are read directly and not through DLPack, which is several times slower, refuses a
tensor that requires a gradient, and does not tell the library's current stream.
"""

from __future__ import annotations

import sys

from .arrays import Array, from_protocol
from .cupy import CuPy
from .framework import Framework
from .pytorch import Torch

TORCH, CUPY = Torch(), CuPy()
FRAMEWORKS: list[Framework] = [TORCH, CUPY]


def describe_array(value: object) -> Array:
    if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        return TORCH.describe(value)
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return CUPY.describe(value)
    return from_protocol(value)
