"""PyTorch functions as CUDA graphs with parallel branches. No other layer imports this."""

from ._cache import GraphedStats
from ._cuda.inductor import SerialWarning
from ._fallback import EagerFallbackWarning
from ._graphed import Graphed

graphed = Graphed
"""Wraps a function or module: `fast = graphed(model)`. `Graphed` has the options."""

__all__ = ["EagerFallbackWarning", "Graphed", "GraphedStats", "SerialWarning", "graphed"]
