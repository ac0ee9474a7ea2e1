"""Queued work. None runs until something waits, and then in any order that its edges allow."""

from __future__ import annotations

import heapq
import itertools
import os
import queue
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable
from types import FrameType
from typing import ClassVar

from .api import Refusal, fault, initializers, lock, this_thread

# The action of a task. It returns how many seconds it takes, if any.
Action = Callable[[], float | None]

_SEED = os.environ.get("CUDAFLOW_SIMULATE_SEED") or "0"
_SLICE_SECONDS = 0.02
_POLL_SECONDS = 0.0005
_random = random.Random(_SEED)
_serial = itertools.count()
_ready: list[tuple[float, int, Task]] = []
_sleeping: list[tuple[float, int, Task]] = []
_callbacks: queue.SimpleQueue[Task] = queue.SimpleQueue()
unfinished: set[Task] = set()


class Task:
    """`time` is when it ended, or could have: only delays and host callbacks take any."""

    running: ClassVar[Task]

    def __init__(
        self, action: Action | None, after: Iterable[Task | None], *, on_host: bool = False
    ) -> None:
        self.action, self.on_host = action, on_host
        self.time, self.serial = time.monotonic(), next(_serial)
        # By default the newest runs first, which is what a missing dependency fears most.
        self.rank = float("-inf") if not action else -self.serial
        if action and _SEED != "0":
            self.rank = -_random.random()
        self.done = self.asked = False
        self._blockers = 1
        self._blocked: list[Task] = []
        for other in after:
            self.wait_for(other)
        self._unblock(self.time)
        unfinished.add(self)  # Last: one that Ctrl-C left half made never finishes.

    def wait_for(self, other: Task | None) -> None:
        if other is not None and not other.done:
            self._blockers += 1
            other._blocked.append(self)

    def _unblock(self, when: float) -> None:
        self.time = max(self.time, when)
        self._blockers -= 1
        if not self._blockers:
            heapq.heappush(_ready, (self.rank, self.serial, self))

    def _start(self) -> None:
        Task.running = self
        if self.on_host:
            _callbacks.put(self)
        elif self.action and (seconds := self.action()):
            self.time += seconds
            heapq.heappush(_sleeping, (self.time, self.serial, self))
        else:
            self._end()

    def _end(self) -> None:
        self.done, self.action = True, None
        unfinished.discard(self)
        while self._blocked:
            self._blocked.pop()._unblock(self.time)


def defer_sigint[A, R](step: Callable[[A], R], goal: A) -> R:
    """Return `step(goal)`, and handle SIGINT only afterwards: it cannot interrupt a GPU's work."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        return step(goal)
    is_running, frames = True, []

    def defer(number: int, frame: FrameType | None) -> None:
        # Another signal's exception may leave it installed.
        frames.append(frame) if is_running else handler(number, frame)

    try:
        signal.signal(signal.SIGINT, defer)
        return step(goal)
    finally:
        is_running = False
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


def _run_slice(goal: Task) -> bool:
    """Run for a short while, so that even an endless loop lets a wait time out."""
    deadline = time.monotonic() + _SLICE_SECONDS
    while not goal.done and not fault and (now := time.monotonic()) < deadline:
        if _sleeping and _sleeping[0][0] <= now:
            heapq.heappop(_sleeping)[-1]._end()
        elif not _ready:
            break
        else:
            try:
                heapq.heappop(_ready)[-1]._start()
            except Refusal as refusal:
                fault.append(refusal.args[0])
    if fault:
        raise Refusal(fault[0])
    return goal.done


def _run_slice_or_sleep(goal: Task) -> bool:
    """Run a slice. If `goal` is still unfinished, let other threads take the lock."""
    if not _run_slice(goal):
        try:
            lock.release()
            time.sleep(_POLL_SECONDS)
        finally:
            lock.acquire()
        return False
    return True


def poll(task: Task | None) -> bool:
    """Whether `task` has finished. Fresh work never has, the first time that it is asked about."""
    if task is None or task.done:
        return True
    fresh = not task.asked and time.monotonic() - task.time < _SLICE_SECONDS
    task.asked = True
    return not fresh and defer_sigint(_run_slice, task)


def finish(task: Task | None) -> None:
    while task is not None and not defer_sigint(_run_slice_or_sleep, task):
        pass


def finish_everything() -> None:
    finish(Task(None, list(unfinished)))


def _serve_callbacks() -> None:
    this_thread.runs_callbacks = True
    while True:
        task = _callbacks.get()
        assert task.action is not None
        task.action()
        with lock:
            task.time = time.monotonic()
            task._end()


def _start_callback_thread() -> None:
    threading.Thread(target=_serve_callbacks, name="cudaflow-simulator", daemon=True).start()


initializers.append(_start_callback_thread)
