"""The owner of one native object."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ..interrupts import resend_signal
from . import release
from .callback_threads import start_callback_threads
from .ordering import Peers
from .timeline import Timeline, have_reached

if TYPE_CHECKING:
    from .lane import Lane


class Claim:
    """What a `Holder` shares with each native that it holds, without being kept alive by them."""

    __slots__ = ("holder", "uses")

    def __init__(self, holder: Holder) -> None:
        self.holder, self.uses = weakref.ref(holder), holder.uses


class Native:
    """Owns a native object, and destroys it once no reference and no queued work needs it."""

    __slots__ = ("__weakref__", "device", "guarded", "handle", "holders", "uses")

    # Whether its work calls Python, so that the interpreter must not shut down before that is over.
    calls_python = False
    # Whether it holds users' objects, and so is `guarded`. Its work then keeps it reachable: if the
    # collector found it in a cycle, their finalizers would release what that work is using.
    holds_python = False

    def __init__(self, handle: Any, device: int) -> None:
        self.handle = handle
        self.device = device
        # Whether `before_use` has anything to do.
        self.guarded: object = False
        # The last tick at which each stream used it.
        self.uses: dict[Timeline, int] = {}
        self.holders: dict[Claim, None] = {}
        release.start()
        start_callback_threads()

    @property
    def stalling_bytes(self) -> int:
        """What it occupies, if destroying it makes CUDA wait for the whole device; else 0."""
        return 0

    @property
    def tethered(self) -> bool:
        """Whether it waits for something other than queued work, which may never come."""
        return False

    @property
    def borrowed_bytes(self) -> int:
        """What it alone keeps another library's allocator from reusing."""
        return 0

    def destroy(self) -> None:
        """Destroy the native object. Called once, inside `Harmless`, on any thread."""

    @property
    def holds_others(self) -> bool:
        """Whether other natives may go with it."""
        return False

    def shed(self) -> None:
        """Let go of the others. It has been released, and its work is over."""

    def can_go_in_order(self) -> bool:
        """Whether `destroy_in_order` is worth a try."""
        return False

    def destroy_in_order(self) -> bool:
        """Queue the destruction behind the work that still uses it, if that is possible."""
        return False

    def before_use(self, lane: Lane, peers: Peers) -> None:
        """Get ready for work on `lane`, or refuse it. Called only while `guarded`."""
        self.add_peers(lane, peers)

    def add_peers(self, lane: Lane, peers: Peers) -> None:
        """Add the libraries that may be working on it too."""

    def expose(self) -> None:
        """Other libraries may use it from now on, unseen."""

    def guard(self) -> None:
        """Become `guarded`, for the holders too."""
        self.guarded = True
        for claim in self.holders.copy():
            if (holder := claim.holder()) is not None:
                holder.guards[self] = None

    def pending(self) -> dict[Timeline, int]:
        """The ticks of its own and its holders' work that are not known to have finished."""
        ticks: dict[Timeline, int] = {}
        if not self.uses and not self.holders:
            return ticks
        # Copies, since other threads may be queueing work.
        for uses in (self.uses, *(claim.uses for claim in self.holders.copy())):
            for timeline, tick in uses.copy().items():
                if tick > timeline.reached and tick > ticks.get(timeline, 0):
                    ticks[timeline] = tick
        return ticks

    def is_unused(self) -> bool:
        """Whether all work on it has finished. Call it inside `Harmless`."""
        return not (pending := self.pending()) or have_reached(pending)

    # Bound now: at shutdown, the module's globals may go before the last object does.
    def __del__(self, release: Any = release.release) -> None:
        try:
            release(self)
        except KeyboardInterrupt:  # Python would discard it here.
            for _ in resend_signal:
                return


class Kept(Native):
    """Keeps a Python object alive for as long as a native one would be."""

    __slots__ = ()

    holds_others = holds_python = True

    def __init__(self, handle: object, device: int) -> None:
        super().__init__(handle, device)
        self.guarded = True

    def destroy(self) -> None:
        self.handle = None  # Here, where the object's own CUDA calls can harm no capture.


class Holder(Native):
    """A native whose work uses many others, so that a launch stamps one object and not all."""

    __slots__ = ("_claim", "_counts", "calls_python", "guards", "holds_python")

    def __init__(self, handle: Any, device: int) -> None:
        super().__init__(handle, device)
        self._counts: dict[Native, int] = {}
        self.calls_python = self.holds_python = False
        self._claim = Claim(self)
        self.guards: dict[Native, None] = {}
        self.guarded = self.guards  # True whenever it has any.

    def hold(self, natives: Iterable[Native]) -> None:
        counts = self._counts
        for native in natives:
            if native in counts:
                counts[native] += 1
                continue
            counts[native] = 1
            native.holders[self._claim] = None
            if native.guarded:
                self.guards[native] = None
                self.calls_python |= native.calls_python
                self.holds_python |= native.holds_python

    def drop(self, natives: Iterable[Native]) -> None:
        """Undo `hold`. The launches in flight still count as uses of what is dropped."""
        counts = self._counts
        for native in natives:
            counts[native] -= 1
            if counts[native]:
                continue
            del counts[native]
            for timeline, tick in self.uses.copy().items():
                native.uses[timeline] = max(tick, native.uses.get(timeline, 0))
            del native.holders[self._claim]
            self.guards.pop(native, None)

    def before_use(self, lane: Lane, peers: Peers) -> None:
        for native in self.guards.copy():
            if native.guarded:
                native.before_use(lane, peers)

    @property
    def holds_others(self) -> bool:
        return bool(self._counts)

    def shed(self) -> None:
        for native in self._counts:
            del native.holders[self._claim]
        self.guards.clear()
        self._counts = {}
