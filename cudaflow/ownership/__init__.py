"""Who keeps a native object alive, and when it goes: written once for all resources.

Python's reference counts do the bookkeeping. A `Native` owns one native object, and whatever
needs that object holds its `Native`. Queued work holds nothing: it notes on the `Native` a tick of
its stream's `Timeline`. When the last reference goes, `release` waits for those ticks.
"""

from .callback_errors import CallOrigin, raise_failures
from .callback_threads import HOST_FUNCTION_ADDRESS, CallRequest
from .capture_scope import CaptureScope, get_capture_scopes, make_default_stream_error
from .collector import gc_pause
from .exiting import check_not_exiting, synchronize_at_exit, wait_for_callbacks
from .lane import Lane, Work
from .native import Holder, Kept, Native
from .ordering import UNKNOWN_PEER, Peer, Peers, Place, is_capturing, order, places
from .reclaiming import reclaim
from .release import drain, linger, lingering, make_room, wait_for_room
from .tether import Tether
from .timeline import Timeline, have_reached, is_complete
from .waiting import check_may_wait, wait_for_async, wait_until

__all__ = [
    "HOST_FUNCTION_ADDRESS",
    "UNKNOWN_PEER",
    "CallOrigin",
    "CallRequest",
    "CaptureScope",
    "Holder",
    "Kept",
    "Lane",
    "Native",
    "Peer",
    "Peers",
    "Place",
    "Tether",
    "Timeline",
    "Work",
    "check_may_wait",
    "check_not_exiting",
    "drain",
    "gc_pause",
    "get_capture_scopes",
    "have_reached",
    "is_capturing",
    "is_complete",
    "linger",
    "lingering",
    "make_default_stream_error",
    "make_room",
    "order",
    "places",
    "raise_failures",
    "reclaim",
    "synchronize_at_exit",
    "wait_for_async",
    "wait_for_callbacks",
    "wait_for_room",
    "wait_until",
]
