"""How far a stream has got, at no cost to the work that nobody asks about."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, ClassVar

from ..errors import FatalDeviceError
from ..locks import Lock
from ..runtime import OnDevice, call, failure, rt

_NOT_READY = rt.cudaError_t.cudaErrorNotReady


def is_complete(query: Any, handle: Any, subject: object) -> bool:
    """The answer of cudaEventQuery or cudaStreamQuery. Call it inside `Harmless`."""
    (error,) = query(handle)
    if error and error != _NOT_READY:
        raise failure(error, query, "wait for", subject)
    return not error


def have_reached(ticks: dict[Timeline, int]) -> bool:
    """Whether all of `ticks` have finished. Call it inside `Harmless`."""
    # A list, so that every stream gets its fence now and not behind later work.
    reached = [timeline.has_reached(tick) for timeline, tick in ticks.items()]
    return all(reached)


class Timeline:
    """A stream's progress, in ticks.

    Work is stamped with `clock`, and all work up to `reached` has finished. A fence is an event
    that ends a tick. While `stream` is set, any thread may record one when it first needs it.
    That is unsafe on a stream that may be capturing, so `stream` is then None, and the owner
    fences all its work as it goes.

    A closed stream's timeline passes to the next new stream. So a long-lived buffer remembers no
    more timelines than there were streams at one time.
    """

    everyone: ClassVar[list[Timeline]] = []
    _spare: ClassVar[dict[int, list[Timeline]]] = collections.defaultdict(list)

    def __init__(self, device: int) -> None:
        self.device = device
        self.lock = Lock()
        self.stream: Any = None
        self.clock = 1
        self.reached = 0
        # The number of streams that have retired it.
        self.generation = 0
        # Whether memory was freed here, which the pool keeps until CUDA sees a synchronization.
        self.owes_trim = False
        self._fences: collections.deque[tuple[int, Any]] = collections.deque()
        self._last_fence_is_awaited = False

    @classmethod
    def acquire(cls, device: int) -> Timeline:
        try:
            return cls._spare[device].pop()
        except IndexError:
            cls.everyone.append(timeline := cls(device))
            return timeline

    def retire(self) -> None:
        """Give the timeline up. All its work has finished."""
        with self.lock:
            self.stream = None
            self.generation += 1
            self._reach(self.advance())
        self._spare[self.device].append(self)

    def unless_locked[T](self, action: Callable[..., T], *args: object) -> T | None:
        """`action(*args)` under the lock, or None if that is taken.

        It never waits, because a finalizer may be running on the thread that holds the lock.
        """
        taken: list[bool] = []
        try:
            # One step, so that Ctrl-C cannot come between taking the lock and noting that.
            taken += map(self.lock.acquire, (False,))
            return action(*args) if taken[0] else None
        finally:
            if True in taken:
                self.lock.release()

    def advance(self) -> int:
        """End the current tick and return it. The caller holds the lock."""
        self.clock += 1
        return self.clock - 1

    def fence(self, stream: Any) -> int:
        """End the current tick with an event on `stream`. The caller holds the lock."""
        fences = self._fences
        # Moving a fence that nobody waits for keeps a million launches at one event. Moving one
        # that somebody does wait for would starve them.
        if not fences or self._last_fence_is_awaited:
            self._append_fence()
        event = fences[-1][1]
        call("track", "a stream's progress", rt.cudaEventRecord, event, stream)
        fences[-1] = (self.advance(), event)
        return fences[-1][0]

    def fence_for(self, tick: int) -> Any:
        """An event that completes after `tick`, or None if none is needed. Hold the lock."""
        if tick <= self.reached:
            return None
        if self.stream is not None and not (self._fences and self._fences[-1][0] >= tick):
            self.fence(self.stream)
        if self._fences and (len(self._fences) == 1 or self._fences[-2][0] < tick):
            self._last_fence_is_awaited = True
        return self._fences[-1][1] if self._fences else None

    def has_reached(self, tick: int) -> bool:
        """Whether the work of `tick` has finished. It never blocks. Call it inside `Harmless`."""
        return tick <= self.reached or bool(self.unless_locked(self._poll, tick))

    def _poll(self, tick: int) -> bool:
        fenced = self._fences and self._fences[-1][0] >= tick
        if self.stream is not None and not fenced and self._catch_up():
            return True
        self.fence_for(tick)
        while self._fences and is_complete(rt.cudaEventQuery, self._fences[0][1], "a stream"):
            self._reach(self._fences[0][0])
        return tick <= self.reached or not self._fences

    def is_idle(self) -> bool:
        """Whether all of cudaflow's work here has finished. Call it inside `Harmless`."""
        return bool(self.unless_locked(self._is_idle))

    def _is_idle(self) -> bool:
        try:
            if self.stream is not None:
                return self._catch_up()
            fences = self._fences
            return not fences or is_complete(rt.cudaEventQuery, fences[-1][1], "a stream")
        except FatalDeviceError:
            return True

    def _catch_up(self) -> bool:
        idle = is_complete(rt.cudaStreamQuery, self.stream, "a stream")
        if idle:
            self._reach(self.advance())
        return idle

    def _reach(self, tick: int) -> None:
        self.reached = max(self.reached, tick)
        while self._fences and self._fences[0][0] <= tick:
            event = self._fences[0][1]
            del self._fences[0]  # Not a call, after which Ctrl-C could leak the event.
            rt.cudaEventDestroy(event)

    def _append_fence(self) -> None:
        create, results = rt.cudaEventCreateWithFlags, list[Any]()
        with OnDevice(self.device):
            results += map(create, (rt.cudaEventDisableTiming,))  # One step, as in `unless_locked`.
            if results[0][0]:
                raise failure(results[0][0], create, "track", "a stream's progress")
            self._last_fence_is_awaited = False
            self._fences.append((self.reached, results[0][1]))
