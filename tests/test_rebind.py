import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import rt
from kit import add, chain, digit, held, ints, read
from ledger import ledger
from test_analysis import foreign, hidden_writers


def test_every_use_moves_views_and_nested_ones_included(stream):
    old, new, out = ints(0, 0, 0), ints(1, 1, 1), ints(0)
    with stream.capture() as capture:
        stream.fill(old[2:], 4)
        stream.launch(digit(old[1:], 2), label="digit")
        with stream.if_(old[:1]) as body:
            body.add_child(chain(old[1:2], 3))
        stream.copy(out, old[1:2])
    step = capture.graph.instantiate()
    capture.graph.close()
    step.rebind(old, new)
    step.launch(stream)
    assert (read(old), read(new), read(out)) == ([0, 0, 0], [1, 123, 4], 123)
    assert step["digit"].args[0].handle == new[1:].handle
    step.rebind(new, old)
    step.launch(stream)
    assert read(old) == [0, 2, 4]


def test_launches_in_flight_keep_the_old_buffer_and_then_it_goes(stream):
    step = chain(old := ints(1), 2).instantiate(upload=stream)
    address, result = old.handle, ints(0)
    with held(stream), old:
        step.launch(stream)
        stream.copy(result, old)
        step.rebind(old, new := ints(3))
        step.launch(stream)
    assert (read(result), read(new)) == (12, 32)
    ledger.settled()
    assert not ledger.holds(address)


def test_it_follows_other_updates_and_takes_numpy_arrays(stream, graph):
    x, first, second = ints(0, 0), np.array([1, 2], "i4"), np.array([3, 4], "i4")
    graph.add_copy(x[:1], first[1:], label="copy")
    step = graph.instantiate()
    step.rebind(first, second)
    step["copy"].update(dst=x[1:], src=first[:1])
    with pytest.raises(ValueError, match="does not use"):
        step.rebind(second, first)
    step.rebind(first, second)
    step.launch(stream)
    assert read(x) == [0, 3]


def test_an_empty_view_that_marks_the_end_moves_too(stream, graph):
    length = cf.Kernel("__global__ void f(int* n, const int* b, const int* e) { *n = e - b; }", "f")
    x, n, flag = ints(1, 2, 3), ints(0), cf.DeviceMemory.from_numpy(np.ones(1, "i8"))
    with stream.capture(into=graph), stream.if_(flag) as body:
        body.launch(length, n, x, x[3:], grid=1, block=1)
    step = graph.instantiate()
    step.rebind(x, ints(4, 5, 6))
    step.launch(stream)
    assert read(n) == 3


def test_its_cost_follows_the_uses(graph, monkeypatch):
    cells, calls, update = cf.DeviceMemory(500, "i4"), [], rt.cudaGraphExecKernelNodeSetParams
    for i in range(500):
        graph.add_kernel(add(cells[i : i + 1]))
    step = graph.instantiate()
    monkeypatch.setattr(rt, update.__name__, lambda *args: calls.append(1) or update(*args))
    step.rebind(cells[7:9], ints(0, 0))
    assert len(calls) == 2


def test_aliasing_is_allowed_only_where_it_makes_no_race(stream, graph):
    x, y, z = ints(0), ints(0), ints(0)
    graph.add_kernel(digit(y, 2), after=graph.add_kernel(digit(x, 1)))
    graph.add_kernel(digit(z, 3), label="aside")
    step = graph.instantiate()
    with pytest.raises(cf.GraphUpdateError, match="would race") as caught:
        step.rebind(z, x)
    assert caught.value.node.label == "aside"
    step.rebind(y, x)
    step.launch(stream)
    assert (read(x), read(y), read(z)) == (12, 0, 3)
    a, b = (cf.DeviceMemory(2, "f4") for _ in range(2))
    step = (
        cf.Graph().add_kernel(kit.kernel("axpy"), a, b, 1, 2, grid=1, block=2).graph.instantiate()
    )
    with pytest.raises(cf.GraphUpdateError, match="race with itself"):
        step.rebind(b, a)


@pytest.mark.parametrize("way", ["raw address", "struct", "table", "table by address", "foreign"])
def test_it_refuses_where_a_node_might_use_the_buffer_unseen(stream, way):
    x = ints(0)
    with stream.capture() as capture:
        stream.launch(digit(x, 1))
        if way == "foreign":
            stream.add_child(foreign(chain(x, 2)))
        else:
            hidden_writers(x)[way]()(stream)
    step = capture.graph.instantiate()
    with pytest.raises(cf.GraphUpdateError, match="unseen"):
        step.rebind(x, ints(0))
    step.launch(stream)
    assert read(x) == 12


def test_a_host_call_matters_only_to_memory_that_the_host_can_reach(graph):
    x, pinned = ints(0), cf.PinnedMemory(1, "i4")
    graph.add_call(print, after=graph.add_copy(pinned, x))
    graph.add_record(cf.Event())
    step = graph.instantiate()
    step.rebind(x, ints(0))
    with pytest.raises(cf.GraphUpdateError, match="calls the host"):
        step.rebind(pinned, cf.PinnedMemory(1, "i4"))


def test_a_refusal_changes_nothing(stream, graph):
    x, out = ints(0, 0), ints(0, 0)
    graph.add_copy(out, x, after=graph.add_kernel(add(x)))
    step = graph.instantiate()
    for old, new, error, words in (
        (x, ints(0), ValueError, "shape and dtype"),
        (x, x.view("f4"), TypeError, "shape and dtype"),
        (x[:1], ints(0), cf.GraphUpdateError, "uses more of that memory"),
        (x, cf.PinnedMemory(2, "i4"), cf.GraphUpdateError, "between DeviceMemory and other"),
        (x, np.zeros(2, "i4"), TypeError, "cannot reach"),
    ):
        with pytest.raises(error, match=words):
            step.rebind(old, new)
    step.launch(stream)
    assert read(x) == read(out) == [1, 0]
