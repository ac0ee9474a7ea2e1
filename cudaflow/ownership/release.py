"""Destroying native objects without harm to anyone.

An object that nothing uses goes at once. The rest wait in a list that a daemon thread sweeps:
those with work in flight, those dropped in a host callback, and those whose destruction stalls.
Freeing pinned or managed memory, unloading a kernel, and destroying an executable that has
conditionals or can be launched from the device all wait for the whole device, and block every other
thread's launches meanwhile. So they run only while cudaflow's streams are idle.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..errors import CudaError, FatalDeviceError
from ..locks import Lock
from ..runtime import Harmless, is_allowed, rt
from .timeline import Timeline
from .waiting import wait_until

if TYPE_CHECKING:
    from .native import Native


# Past this much stalling garbage, the next allocation of its kind frees it, stall or not.
STALLING_LIMIT = 256 << 20
# Past this much of other libraries' memory that only queued work needs, the host waits for the GPU.
# Their allocators would run out where, alone, they reuse a block in stream order.
BORROWED_LIMIT = 4 << 30
# With more streams than this, one look at them all serves for several objects.
_QUERIES_PER_STALL = 16
_SWEEP_SECONDS = 0.005
_TETHER_SECONDS = _LONGEST_PAUSE = 0.1

_log = logging.getLogger("cudaflow")
_waiting: collections.deque[Native] = collections.deque()
_wake: queue.SimpleQueue[None] = queue.SimpleQueue()  # Its put() is safe in a finalizer.
_sweeping = Lock(reentrant=True)
_shut_down: list[bool] = []
# An item for each call of `release` that is under way.
_releasing: list[None] = []
# Bytes since the last count. A race can only delay the next one.
_tally = {"stalling": 0, "borrowed": 0}

# Held until a sweep finds no work on them. That keeps them from the collector, and spares the calls
# that would otherwise make and release them each time.
lingering: dict[object, Native] = {}
# The `id` of each that has been put there since the sweeper last looked.
_recent: set[int] = set()


def release(native: Native, shut_down: list[bool] = _shut_down) -> None:
    """Destroy `native`, which nothing refers to any more, now or as soon as that is harmless."""
    if shut_down or not hasattr(native, "holders"):  # Creating it may have failed.
        return
    _releasing.append(None)
    try:
        # In a forked child there is no sweeper, so this is where the object stays.
        if not is_allowed() or native.stalling_bytes or not _try_destroy(native):
            _waiting.append(native)
            _tally["stalling"] += native.stalling_bytes
            if _wake.empty():
                _wake.put(None)
    finally:
        _releasing.pop()


def linger[N: "Native"](key: object, native: N) -> N:
    """Put `native` in `lingering`."""
    lingering[key] = native
    _recent.add(id(native))
    if _wake.empty():
        _wake.put(None)
    return native


def wait_for_room(nbytes: int) -> None:
    """Before work on another library's array: bound what queued work keeps from its allocator."""

    def borrows_little() -> bool:
        with _sweeping:
            _sweep(lambda native: False)
            borrowed = sum(native.borrowed_bytes for native in {*_unsettled()})
            return borrowed <= BORROWED_LIMIT or bool(_shut_down)

    _tally["borrowed"] += nbytes
    if _tally["borrowed"] > BORROWED_LIMIT // 4:
        _tally["borrowed"] = 0
        wait_until(borrows_little, None, "queued work")


def _unsettled() -> tuple[Native, ...]:
    return *_waiting.copy(), *lingering.copy().values()


def ticks_of(wanted: Callable[[Native], bool]) -> dict[Timeline, int]:
    """How far the streams must get for the released and lingering objects that are `wanted`."""
    with _sweeping:
        ticks = [item for n in filter(wanted, _unsettled()) for item in n.pending().items()]
    return dict(sorted(ticks, key=lambda item: item[1]))  # Each stream's last one stays.


def try_drain(wanted: Callable[[Native], bool], may_stall: Callable[[Native], bool]) -> bool:
    """Sweep, and tell whether no released object that is `wanted` is worth waiting for."""
    with _sweeping:
        _sweep(may_stall)
        return bool(_shut_down) or not any(wanted(n) and not n.tethered for n in _unsettled())


def drain(wanted: Callable[[Native], bool] = lambda native: True) -> None:
    """Block until the released objects that are `wanted` have been destroyed."""
    wait_until(lambda: try_drain(wanted, wanted), None, "released resources")


def is_worth_a_stall() -> bool:
    return _tally["stalling"] > STALLING_LIMIT


def make_room() -> None:
    """Before an allocation that stalls when freed: bound the garbage on a GPU that never idles."""
    if is_worth_a_stall():
        with _sweeping:
            _sweep(lambda native: True)


@functools.cache
def start() -> None:
    """Start the sweeper. A finalizer could not: it may run inside `threading`'s own locks."""
    threading.Thread(target=_serve, name="cudaflow-release", daemon=True).start()


def _try_destroy(native: Native) -> bool:
    try:
        with Harmless(native.device):
            try:
                if native.destroy_in_order():
                    return True
                if not native.is_unused():
                    return False
            except FatalDeviceError:
                pass  # Nothing runs any more.
            try:
                native.destroy()
            except FatalDeviceError:
                pass
            except CudaError as error:
                _log.warning("%s", str(error))  # A kept record must not keep the traceback.
            return True
    except CudaError as error:
        # Whether it is in use is unknown, so it must stay for another try.
        _log.debug("%s", str(error))
        return False


def _is_busy(native: Native) -> bool:
    try:
        with Harmless(native.device):
            return not native.is_unused()
    except CudaError as error:
        return not isinstance(error, FatalDeviceError)
    except Exception:
        return False  # Another library's. It comes again from `_try_destroy`, and is reported once.


def _sweep_lingering() -> None:
    for key, native in lingering.copy().items():
        stays = True
        try:
            # Taken out first, so that a use which comes meanwhile puts it back.
            native = lingering.pop(key, native)
            stays = _is_busy(native)
        finally:  # After Ctrl-C too.
            if stays:
                lingering.setdefault(key, native)


def _sweep(may_stall: Callable[[Native], bool]) -> None:
    _sweep_lingering()
    for _ in range(len(_waiting)):
        if not _waiting or _shut_down:
            break
        # Still listed while CUDA is asked, which is where Ctrl-C finds a wait.
        native = _waiting[0]
        if native.stalling_bytes and not may_stall(native):
            _waiting.rotate(-1)
            if native.holds_others and not _is_busy(native):
                native.shed()
        elif _is_busy(native) and not native.can_go_in_order():
            _waiting.rotate(-1)
        elif _waiting and _waiting[0] is native and not _try_destroy(_waiting.popleft()):
            _waiting.append(native)
        del native
    _tally["stalling"] = sum(native.stalling_bytes for native in _waiting.copy())


def while_idle() -> Callable[[Native], bool]:
    """A `may_stall` for one sweep. It keeps asking, since work may come at any time."""

    def permits() -> Iterator[bool]:
        while _is_device_idle():
            yield from itertools.repeat(True, 1 + len(Timeline.everyone) // _QUERIES_PER_STALL)

    left = permits()
    return lambda native: next(left, False)


def _is_device_idle() -> bool:
    with Harmless():
        return all(timeline.is_idle() for timeline in Timeline.everyone)


def _is_all_in_use() -> bool:
    """Whether a loop keeps using everything that a sweep would ask about."""
    in_use = _recent.issuperset(map(id, lingering.copy().values()))
    _recent.clear()
    return in_use and bool(lingering) and not _waiting


def _serve() -> None:
    pause = _SWEEP_SECONDS
    while True:
        if not lingering and all(native.tethered for native in _waiting.copy()):
            with contextlib.suppress(queue.Empty):
                _wake.get(timeout=_TETHER_SECONDS if _waiting else None)
        time.sleep(pause)
        began, before = time.thread_time(), len(_waiting) + len(lingering)
        with _sweeping:
            if _shut_down:
                return
            if _is_all_in_use():
                # Each CUDA call here would fight the launching thread for the GIL.
                pause = min(2 * pause, _LONGEST_PAUSE)
                continue
            try:
                # A thread's first call would otherwise start a context on device 0.
                for device in [native.device for native in _unsettled()[:1]]:
                    rt.cudaSetDevice(device)
                _sweep(while_idle())
            except CudaError as error:
                _log.debug("%s", str(error))
            except Exception as error:  # Another library's, which must not end all releasing.
                _log.warning("Could not release a resource: %s", repr(error))
        # However long the list gets, asking in vain takes a few percent of a core.
        in_vain = min((len(_waiting) + len(lingering)) / max(before, 1), 1) * (
            time.thread_time() - began
        )
        pause = min(max(_SWEEP_SECONDS, 30 * in_vain), _LONGEST_PAUSE)


def stop() -> None:
    """Leave what is left to the end of the process."""
    if not is_allowed():  # In a forked child, where a thread that is gone may have the lock.
        _shut_down.append(True)
        return
    with _sweeping:
        _shut_down.append(True)
    # Python is about to end any thread that asks for the GIL. One that another library's C++
    # code started, and that is dropping an export of ours, would abort the process then.
    # The first pause lets in one that is still waiting for the GIL, and so is not yet counted.
    for _ in range(1000):
        time.sleep(0.001)
        if not _releasing:
            break
