"""Waiting for the GPU from asyncio, with no thread and no host callback.

A short wait polls at every turn of the loop, which nothing beats for latency. A longer one joins
its stream's timer, which asks only about the oldest wait there.
"""

from __future__ import annotations

import asyncio
import bisect
import itertools
import time
import weakref
from collections.abc import Callable

from ..runtime import Harmless

_SPIN_SECONDS = 0.001
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02
# How late a wait may end, as a part of its length. It grows with the number of streams, so that
# polling them all stays cheap.
_LATENESS, _MOST_LATENESS, _FEW_STREAMS = 0.04, 0.25, 5

type _Entry = tuple[int, int, Callable[[], bool], "asyncio.Future[None]"]
_serials = itertools.count()


class _Watch:
    """One loop's waits on one stream. It lives for as long as a wait refers to it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._entries: list[_Entry] = []
        self._timer: asyncio.TimerHandle | None = None
        self._since = 0.0

    async def wait(self, finished: Callable[[], bool], position: int) -> None:
        entry: _Entry = position, next(_serials), finished, self._loop.create_future()
        bisect.insort(self._entries, entry)
        if self._entries[0] is entry:
            self._since = self._loop.time()
            self._schedule()
        try:
            await entry[3]
        finally:
            del self._entries[bisect.bisect_left(self._entries, entry[:2])]
            if not self._entries and self._timer is not None:
                self._timer.cancel()

    def _schedule(self) -> None:
        crowd = max(len(_watches) / _FEW_STREAMS, 1)
        lateness = min(_LATENESS * crowd, _MOST_LATENESS)
        pause = min((self._loop.time() - self._since) * lateness, _LONGEST_PAUSE * crowd)
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self._loop.call_later(max(pause, _SHORTEST_PAUSE), self._poll)

    def _poll(self) -> None:
        self._timer = None
        for _, _, finished, future in self._entries:
            if future.done():
                continue
            try:
                with Harmless():
                    if not finished():
                        return self._schedule()
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            self._since = self._loop.time()
        return None


_watches: weakref.WeakValueDictionary[object, _Watch] = weakref.WeakValueDictionary()


async def await_until(finished: Callable[[], bool], queue: object, position: int) -> None:
    """Poll `finished` inside `Harmless`. The waits of one `queue` end in order of `position`."""
    spin_until = time.monotonic() + _SPIN_SECONDS
    while True:
        with Harmless():
            if finished():
                return
        await asyncio.sleep(0)
        if time.monotonic() > spin_until:
            break
    key = asyncio.get_running_loop(), queue
    watch = _watches.get(key) or _watches.setdefault(key, _Watch(key[0]))
    await watch.wait(finished, position)
