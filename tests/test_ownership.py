"""Users keep things alive, and releasing is harmless."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.ownership import Timeline
from cudaflow.runtime import rt
from kit import add, held, ints, read, run
from ledger import ledger


def captured(stream, out):
    """A graph whose buffers, event, kernel and callback nothing else refers to."""
    with (
        stream.capture() as capture,
        cf.Kernel(kit.SOURCE, "digit") as kernel,
        ints(0) as scratch,
        cf.PinnedMemory(1, "i4") as pinned,
        cf.Event() as event,
    ):
        view = np.asarray(pinned)
        stream.copy(scratch, np.array([4], "i4"))
        stream.launch(kernel, scratch, 2, grid=1, block=1)
        stream.copy(pinned, scratch)
        stream.call(lambda: view.__iadd__(100))
        stream.record(event, external=True)
        stream.copy(out, pinned)
    return capture.graph


def as_parent(graph):
    return cf.Graph().add_child(graph).graph


def by_update(graph):
    step = captured(cf.Stream(), ints(0)).instantiate()
    step.update(graph)
    return step


@pytest.mark.parametrize("derive", [cf.Graph.instantiate, cf.Graph.clone, as_parent, by_update])
def test_what_derives_from_a_graph_holds_all_that_it_uses(stream, derive):
    out = ints(0)
    with captured(stream, out) as graph:
        holder = derive(graph)
    gc.collect()
    assert len(ledger.settled("memory")) == 3
    bystanders = [ints(-1) for _ in range(8)]
    (holder.instantiate() if isinstance(holder, cf.Graph) else holder).launch(stream)
    holder.close()
    assert read(out) == 142
    assert [read(memory) for memory in bystanders] == [-1] * 8
    bystanders.clear()
    assert (len(ledger.settled("memory")), ledger.live("library")) == (1, [])


def test_queued_work_holds_its_operands_until_it_ends(stream):
    out, source = ints(0), cf.PinnedMemory.from_numpy(np.array([4], "i4"))
    scratch, kernel = ints(0), cf.Kernel(kit.SOURCE, "digit")
    addresses = scratch.handle, source.handle
    with held(stream), stream, scratch, source, kernel:
        stream.copy(scratch, source)
        stream.launch(kernel, scratch, 2, grid=1, block=1)
        stream.copy(out, scratch)
        for resource in stream, scratch, source, kernel:
            resource.close()
        time.sleep(0.03)
        assert all(map(ledger.holds, addresses))
    assert read(out) == 42
    # With no further call of cudaflow's.
    assert kit.eventually(lambda: ledger.live() == [("memory", out.handle)])


def test_a_buffer_waits_for_every_stream_that_uses_it(stream, other):
    x = ints(0, 0)
    address = x.handle
    with held(other):
        other.launch(add(x[1:]))
        stream.launch(add(x[:1]))
        stream.synchronize()
        x.close()
        time.sleep(0.03)
        assert ledger.holds(address)


def test_releasing_never_waits_for_unrelated_work(stream, other):
    x = ints(0)
    other.launch(add(x))
    resources = [ints(0), cf.PinnedMemory(1), cf.ManagedMemory(1), cf.Stream(), cf.Event()]
    resources += [cf.Kernel(kit.SOURCE, "nothing"), kit.chain(x, 1).instantiate()]
    with held(stream):
        resources.clear()
        time.sleep(0.03)
        other.launch(add(x))
        assert read(x) == 2


def test_releasing_stops_when_new_work_comes(stream, monkeypatch):
    free, has_freed, is_held = rt.cudaFreeHost, threading.Event(), threading.Event()

    def slowly(address):
        result = free(address)
        has_freed.set()
        is_held.wait(20)
        return result

    garbage = [cf.PinnedMemory(1) for _ in range(3)]
    monkeypatch.setattr(Timeline, "everyone", [stream._open().timeline])
    with held(stream):
        monkeypatch.setattr(rt, "cudaFreeHost", slowly)
        garbage.clear()
    assert has_freed.wait(20)
    with held(stream):
        is_held.set()
        time.sleep(0.03)
        assert len(ledger.live("memory")) == 2


def test_releasing_does_not_ask_every_stream_about_every_object(stream, monkeypatch):
    asked, garbage = [], [cf.PinnedMemory(1) for _ in range(100)]
    monkeypatch.setattr(Timeline, "everyone", [stream._open().timeline] * 1000)
    with held(stream):
        garbage.clear()
        is_idle = Timeline.is_idle
        monkeypatch.setattr(Timeline, "is_idle", lambda self: asked.append(self) or is_idle(self))
    assert kit.eventually(lambda: not ledger.live("memory"))
    assert 1000 <= len(asked) < 10_000


def test_removing_or_updating_a_node_lets_its_operand_go(graph):
    first, second = graph.add_fill(ints(0), 1), graph.add_fill(ints(0), 1)
    graph.remove(first)
    assert len(ledger.settled("memory")) == 1
    second.update(new := ints(0))
    assert ledger.settled("memory") == [("memory", new.handle)]


def test_keep_holds_what_cudaflow_cannot_see(stream):
    class Owner:
        pass

    out, owner = ints(0), Owner()
    alive = weakref.ref(owner)
    with stream.capture() as capture, ints(3) as hidden:
        stream.launch(kit.single("add", out, 1))
        capture.keep([{"table": hidden}], owner)
    step = capture.graph.instantiate()
    del capture, owner
    assert (len(ledger.settled("memory")), alive() is not None) == (2, True)
    step.launch(stream)
    step.close()
    assert (read(out), len(ledger.settled("memory")), alive()) == (1, 1, None)


def test_a_callback_that_refers_to_its_own_executable(stream):
    calls, lasting = [], ints(0)

    def build():
        graph = cf.Graph()
        graph.add_fill(lasting, 0)
        graph.add_call(lambda: calls.append(step.closed))
        step = graph.instantiate()
        return step

    with held(stream):
        build().launch(stream)
        gc.collect()
    stream.synchronize()
    assert calls == [False]
    ledger.settled()
    gc.collect()
    assert not ledger.settled("executable")


def test_many_launches_need_few_native_objects(stream):
    x, graph = ints(0), kit.chain(ints(0), 0)
    assert stream.handle  # Each operation on a shared stream is tracked with an event.
    for _ in range(2000):
        stream.launch(add(x))
    run(graph, stream)
    assert read(x) == 2000
    assert len(ledger.live()) < 12


def test_live_resources_tells_what_holds_each(stream):
    def holders(address):
        return [r.holders for r in cf.live_resources() if r.handle == address]

    x, pinned = cf.DeviceMemory(1 << 30), cf.PinnedMemory(4)
    address, host_address, view = x.handle, pinned.handle, np.asarray(pinned)
    graph = cf.Graph().add_fill(x[:4], 0).graph
    step, bound = graph.instantiate(upload=stream), add(x[:4].view("i4"))
    largest = cf.live_resources()[0]
    assert (largest.kind, largest.handle, largest.nbytes) == ("device memory", address, 1 << 30)
    assert set(largest.holders) >= {repr(x), repr(graph), repr(step), f"the bound {bound!r}"}
    with held(stream):
        step.launch(stream)
        del x, graph, step, bound, pinned
        assert holders(address) == [("queued work",)]
    ledger.settled()
    assert (holders(address), holders(host_address)) == ([], [("an array that views it",)])
    del view


def test_live_resources_disturbs_nothing(stream):
    x = ints(0)
    with pytest.raises(cf.OutOfMemoryError) as caught:
        cf.DeviceMemory(1 << 50)
    assert caught.traceback
    assert x.handle in [resource.handle for resource in cf.live_resources()]
    stream.delay(0.02)
    stream.launch(add(x))
    stream.close()
    assert read(x) == 1


def test_captures_neither_collect_nor_synchronize(stream, other):
    collections, x = [], ints(0)
    gc.disable()
    gc.callbacks.append(lambda phase, info: collections.append(phase))
    try:
        with held(other):
            for _ in range(5000):
                with stream.capture() as capture:
                    stream.launch(add(x))
            assert len(ledger.live("graph")) == 1
    finally:
        gc.callbacks.pop()
        gc.enable()
    run(capture.graph, stream)
    assert (collections, read(x)) == ([], 1)
