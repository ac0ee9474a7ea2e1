"""Each native call of the main scenarios fails in turn: a typed error, and nothing left over."""

import asyncio
import gc
import itertools
import threading

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import rt
from kit import add, ints, read
from ledger import ledger
from test_protocols import ByDLPack, ByInterface

pytestmark = pytest.mark.simulator

# These only read or set the thread's own state, and do not fail even after a fatal fault.
INFALLIBLE = "GetErrorString", "ThreadExchangeStreamCaptureMode", "GetDevice", "SetDevice"
# These take effect whatever they return.
FINAL = "Destroy", "Free", "FreeHost", "FreeAsync", "Unload", "Release", "Synchronize"
OUTPUTS = {"cudaStreamGetCaptureInfo": 6, "cudaStreamIsCapturing": 1, "cudaGraphAddKernelNode": 1}


class Saboteur:
    """Fails one call of the test's thread."""

    def __init__(self, monkeypatch):
        self.countdown, self.victim, self._thread = 0, None, threading.get_ident()
        self._query, self._previous = rt.cudaStreamQuery, None
        for name, function in vars(rt).items():
            is_modelled = type(function).__name__ == "function" and name.startswith("cuda")
            if is_modelled and not name.endswith(INFALLIBLE):
                monkeypatch.setattr(rt, name, self._wrap(name, function))

    def _wrap(self, name, function):
        def wrapper(*args):
            if threading.get_ident() != self._thread:
                return function(*args)
            is_polling = name == self._previous and name.endswith("Query")
            self.countdown, self._previous = self.countdown - (not is_polling), name
            if self.countdown or is_polling:
                return function(*args)
            self.victim = name
            if name == "cudaStreamEndCapture":
                self._query(*args)  # Invalidates it, so that it fails as a real one does.
                return function(*args)
            if name.endswith(FINAL):
                function(*args)
            outputs = OUTPUTS.get(name, 0)
            return rt.cudaError_t.cudaErrorUnknown, *(None,) * outputs

        wrapper.__name__ = name
        return wrapper


def eager(stream, out):
    with cf.PinnedMemory.from_numpy(np.ones(1, "i4")) as pinned, stream.timer() as timer:
        scratch = cf.DeviceMemory(1, "i4", stream=stream)
        stream.copy(scratch, pinned)
        with stream.fork(2) as (a, b):
            a.launch(cf.Kernel(kit.SOURCE, "add"), scratch, 41, grid=1, block=1)
            b.fill(cf.ManagedMemory(1, "i4"), 7)
        stream.call(int)
        stream.copy(out, scratch)
    timer.elapsed_ms()


def captured(stream, out):
    with stream.capture() as capture:
        stream.fill(out, 0)
        with stream.fork(2) as (a, b):
            a.launch(add(out), label="add")
            b.record(external=True)
        stream.add_child(kit.chain(ints(0), 1))
    step = capture.graph.instantiate(upload=stream)
    step.update(capture.graph.clone())
    step["add"].args[1] = 42
    step.launch(stream)


def conditional(stream, out):
    left = ints(2)
    with stream.capture() as capture, stream.fork(1) as (branch,):
        branch.fill(out, 0)
        with branch.while_(left) as loop:
            loop.launch(add(left, -1))
            with loop.if_(left) as body:
                body.launch(add(out, 42))
    capture.graph.instantiate().launch(stream)


def built(stream, out):
    graph = kit.chain(out, 4)
    with stream.capture(into=graph, after=graph["4"]):
        stream.launch(kit.digit(out, 2), label="2")
    graph.add_edge(graph.add_fill(out, 0), graph["4"])
    graph.remove(graph.add_empty())
    graph.add_free(graph.add_alloc(1))
    graph.snapshot()
    graph.instantiate().launch(stream)


def shared(stream, out):
    async def wait():
        await stream

    other = cf.Stream()
    stream.fill(ByInterface(out, stream=other.handle), 41)
    stream.launch(add(ByDLPack(out)))
    asyncio.run(wait())


@pytest.mark.parametrize("scenario", [eager, captured, conditional, built, shared])
def test_each_call_fails_in_turn(scenario, monkeypatch):
    scenario(cf.Stream(), ints(0))
    saboteur = Saboteur(monkeypatch)
    for turn in itertools.count(1):
        stream, out = cf.Stream(), ints(0)
        saboteur.countdown, saboteur.victim = turn, None
        try:
            scenario(stream, out)
            result = read(out)
        except cf.CudaflowError:
            result = None
        saboteur.countdown = -1
        where = f"call {turn}, {saboteur.victim}"
        assert result == 42 or (result is None and saboteur.victim), where
        assert stream.capture_info.status == "none", where
        with stream.capture() as capture:
            stream.fill(out, 1)
        kit.run(capture.graph, stream)
        assert read(out) == 1, where
        del stream, out, capture
        if saboteur.victim == "cudaStreamEndCapture" and scenario is conditional:
            # The one leak by design: destroying the parent of a failed body would crash.
            gc.collect()
            assert [kind for kind, _ in ledger.settled()] in ([], ["graph"]), where
            ledger.forget()
        ledger.check(where)
        if saboteur.victim is None:
            break
    assert turn > 20
