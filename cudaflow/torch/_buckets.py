"""Padding the batch dimension, so that a few graphs serve every batch size."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from typing import Any


def select_bucket(tensors: Sequence[Any], buckets: Sequence[int]) -> tuple[int | None, int | None]:
    """Return the batch size and the size to pad it to, or two Nones for a call with no padding."""
    if buckets and len(sizes := {tensor.shape[0] for tensor in tensors if tensor.ndim}) == 1:
        batch_size = sizes.pop()
        if 0 < batch_size <= buckets[-1]:
            return batch_size, buckets[bisect.bisect_left(buckets, batch_size)]
    return None, None
