"""Getting memory back for an allocation that has run out."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable

from .native import Native
from .release import is_worth_a_stall, try_drain, while_idle
from .timeline import Timeline, have_reached
from .waiting import wait_until

# The work that holds the memory may be waiting for this very thread.
PATIENCE_SECONDS = 10.0


def reclaim(is_alike: Callable[[Native], bool], pool: int | None) -> None:
    """Release the memory that `is_alike` and that only the work queued so far holds.

    `pool` is the device, if its memory can be freed in a stream's order. Later work does not count,
    since in a busy process more keeps coming.
    """
    gc.collect()
    deadline = time.monotonic() + PATIENCE_SECONDS
    now = {timeline: timeline.clock for timeline in Timeline.everyone}
    freeing = {t: tick for t, tick in now.items() if t.owes_trim and t.device == pool}

    def is_wanted(native: Native) -> bool:
        ticks = native.pending().items()
        is_earlier = all(tick <= now.get(timeline, 0) for timeline, tick in ticks)
        return is_earlier and (is_alike(native) or native.holds_others)

    def is_over() -> bool:
        # A stall ignores the deadline, so a little garbage waits for idle streams even now.
        is_much, is_idle = is_worth_a_stall(), while_idle()
        drained = try_drain(is_wanted, lambda n: (is_much and is_alike(n)) or is_idle(n))
        return (have_reached(freeing) and drained) or time.monotonic() > deadline

    wait_until(is_over, None, "released memory")
    gc.collect()  # A cycle that queued work held has only now become garbage.
    wait_until(is_over, None, "released memory")
