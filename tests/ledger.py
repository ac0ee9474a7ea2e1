"""Counts the native objects that exist, at the runtime door, so that it works on both back ends."""

import functools
import gc
import time

import cudaflow as cf
import kit
from cudaflow.operations import builtin
from cudaflow.ownership import drain
from cudaflow.ownership.ordering import spare_events
from cudaflow.resources.blocks import service_stream
from cudaflow.resources.lanes import recycled
from cudaflow.runtime import rt

# For each kind: the functions that return one, and those that take one and destroy it.
_LIFETIMES = {
    "stream": (["StreamCreateWithPriority"], ["StreamDestroy"]),
    "event": (["EventCreateWithFlags"], ["EventDestroy"]),
    "graph": (["GraphCreate", "GraphClone"], ["GraphDestroy"]),
    "executable": (["GraphInstantiate"], ["GraphExecDestroy"]),
    "memory": (
        ["Malloc", "MallocAsync", "HostAlloc", "MallocManaged"],
        ["Free", "FreeAsync", "FreeHost"],
    ),
    "library": (["LibraryLoadData"], ["LibraryUnload"]),
}


def _wrap(name, around):
    function = getattr(rt, name)
    setattr(rt, name, functools.wraps(function)(lambda *args: around(function, *args)))


class Ledger:
    def __init__(self):
        self._live = set()
        self._faults = []
        self._capturing_into = {}
        for kind, (creators, destroyers) in _LIFETIMES.items():
            for name in creators:
                _wrap(f"cuda{name}", functools.partial(self._create, kind))
            for name in destroyers:
                _wrap(f"cuda{name}", functools.partial(self._destroy, kind))
        _wrap("cudaStreamBeginCaptureToGraph", self._begin)
        _wrap("cudaStreamEndCapture", self._end)

    def _create(self, kind, function, *args):
        result = function(*args)
        if not result[0]:
            self._live.add((kind, int(result[1])))
        return result

    def _destroy(self, kind, function, handle, *args):
        self._live.discard((kind, int(handle)))  # First, since the handle may be reused at once.
        result = function(handle, *args)
        if result[0]:
            self._faults.append(f"{function.__name__} returned {result[0].name}")
        return result

    def _begin(self, function, stream, graph, *args):
        self._capturing_into[int(stream)] = int(graph)
        return function(stream, graph, *args)

    def _end(self, function, stream):
        graph = self._capturing_into.pop(int(stream), None)
        result = function(stream)
        if result[0]:
            self._live.discard(("graph", graph))  # CUDA destroys the graph of a failed capture.
        return result

    def forget(self):
        self._live.clear()
        self._live.update(("stream", int(s)) for spare in recycled.values() for s in spare)
        self._faults.clear()

    def live(self, kind=None):
        """What has been created since `forget` and still exists, except the process's own."""
        programs = [*builtin.programs.values(), *(k._open() for k in kit.compiled.values())]
        lasting = {("library", int(f.handle)) for p in programs for f in p.functions.values()}
        lasting |= {("stream", int(service_stream(i))) for i in range(cf.Device.count())}
        lasting |= {("stream", int(s)) for spare in recycled.values() for s in spare}
        lasting |= {("event", int(e)) for spare in spare_events.values() for e in spare}
        return sorted(entry for entry in self._live.copy() - lasting if kind in (None, entry[0]))

    def holds(self, address):
        return ("memory", address) in self._live

    def settled(self, kind=None):
        """What exists once queued work is over. The collector is not run."""
        drain()
        return self.live(kind)

    def check(self, where=""):
        # A release may drop the last reference to a cycle, as a callback's does.
        # And CUDA tells in its own time that another library's graph has gone.
        for turn in range(8):
            if self.settled():
                gc.collect()
                time.sleep(0.02 * turn)
        assert not self.settled(), f"leaked: {self.live()} {where}"
        assert not self._faults


ledger = Ledger()
