"""A strict model of the CUDA runtime and NVRTC, for machines without a GPU.

It follows a CUDA 13.0 driver on an H100. Where the two differ, the hardware is right.
"""

from . import devices, memory, nodes  # noqa: F401  # Importing registers the functions.
from .api import install

__all__ = ["install"]
