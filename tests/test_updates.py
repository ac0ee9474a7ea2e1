"""Changing nodes, in graphs and in executables."""

import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import add, chain, digit, held, ints, read, run
from ledger import ledger


class Target:
    """A graph, or an executable of it: both take the same updates."""

    def __init__(self, graph, stream, in_executable):
        self._stream, self._in_executable = stream, in_executable
        self._holder = graph.instantiate() if in_executable else graph

    def __getitem__(self, key):
        return self._holder[key]

    def run(self):
        (self._holder if self._in_executable else self._holder.instantiate()).launch(self._stream)

    def wait(self):
        self.run()
        self._stream.synchronize()


@pytest.fixture(params=["graph", "executable"])
def target_of(request, stream):
    return lambda graph: Target(graph, stream, request.param == "executable")


def test_kernel(graph, target_of):
    x, y = ints(0), ints(0)
    node = graph.add_kernel(add(x))
    target = target_of(graph)
    target[node].args[-1] = np.int64(5)
    target[node].update(grid=2, block=(2, 2))
    target.run()
    assert (list(target[node].args), target[node].params.block) == ([x, 5], (2, 2, 1))
    target[node].update(kit.kernel("digit"), y, 3, grid=1, block=1)
    target.run()
    with pytest.raises(ValueError, match="Argument 1"):
        target[node].args[1] = 2**40
    with pytest.raises(IndexError):
        target[node].args[2] = 0
    with pytest.raises(TypeError, match="no setting 'gird'"):
        target[node].update(gird=1)
    target.run()
    assert (read(x), read(y)) == (40, 33)


def test_copy(graph, target_of):
    a, b, host = ints(1, 2), ints(0, 0), np.zeros(2, "i4")
    inner, outer = graph.add_copy(b[:1], a[:1]), graph.add_copy(np.zeros(2, "i4"), a)
    target = target_of(graph)
    target[inner].update(b, ints(3, 4))
    target[outer].update(dst=host)
    target.wait()
    assert (read(b), host.tolist(), target[inner].params.nbytes) == ([3, 4], [1, 2], 8)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
def test_fill(graph, target_of, dtype):
    a, b = (cf.DeviceMemory.from_numpy(np.ones(n, dtype)) for n in (2, 3))
    node = graph.add_fill(a, 0)
    target = target_of(graph)
    target[node].update(value=9)
    target.run()
    target[node].update(b)
    target.run()
    assert (read(a), read(b), target[node].params.value) == ([9] * 2, [9] * 3, 9)


def test_call(graph, target_of):
    calls = []
    node = graph.add_call(lambda: calls.append("old"))
    target = target_of(graph)
    target.run()
    target[node].update(lambda: calls.append("new"))
    target.wait()
    assert calls == ["old", "new"]


def test_events(graph, target_of, other):
    old, gate, done = cf.Event(), cf.Event(), cf.Event()
    wait = graph.add_wait(cf.Event())
    record = graph.add_record(old, after=wait)
    target = target_of(graph)
    target[wait].update(gate)
    target[record].update(done)
    with held(other):
        other.record(gate)
        target.run()
        assert (old.done, done.done) == (True, False)
    done.synchronize()


def test_child(graph, target_of):
    x = ints(0)
    node = graph.add_child(chain(x, 1, 2))
    target = target_of(graph)
    target["2"].args[1] = 3
    target.run()
    target[node].update(chain(x, 4, 5))
    target.run()
    target["5"].args[1] = 6
    target.run()
    assert read(x) == 134546


def test_what_is_left_out_stays_when_the_given_object_changes(graph, target_of):
    number, records = np.array(5, "i4"), np.array([(1, 2)], "i4,i4")
    x, y, z = ints(0), ints(0), cf.DeviceMemory(1, records.dtype)
    kernel, fill = graph.add_kernel(add(ints(0), number)), graph.add_fill(ints(0), number)
    wide = graph.add_fill(cf.DeviceMemory(1, records.dtype), records[0])
    target = target_of(graph)
    number[()], records[0] = 77, (8, 9)
    target[kernel].args[0] = x
    target[fill].update(y)
    target[wide].update(z)
    target.run()
    assert (read(x), read(y), read(z)) == (5, 5, (1, 2))


def test_a_child_copied_from_its_sibling_keeps_its_own_nodes(stream, graph):
    a = graph.add_child(chain(x := ints(0), 1))
    b = graph.add_child(chain(x, 2), after=a)
    step = graph.instantiate()
    step[a].update(b.child)
    step[b.child.nodes[0]].args[1] = 9
    step.launch(stream)
    assert (read(x), "2" in step, "1" in step, b in step) == (29, True, False, True)


def test_what_cuda_cannot_update(graph, target_of):
    empty, fill = graph.add_empty(), graph.add_fill(ints(0), 0)
    target = target_of(graph)
    with pytest.raises(cf.NotSupportedError, match="no update"):
        target[empty].update()
    with pytest.raises(TypeError, match="fill node has no setting 'label'"):
        target[fill].update(label="new")
    with pytest.raises(ValueError, match="to or from zero"):
        target[fill].update(ints())
    with pytest.raises(ValueError, match="1, 2 or 4 bytes"):
        target[fill].update(cf.DeviceMemory(1, "f8"))


def test_a_graph_and_its_executables_change_apart(stream):
    graph = chain(x := ints(0), 1)
    first, second = graph.instantiate(), graph.instantiate()
    graph["1"].args[1] = 2
    first["1"].args[1] = 3
    run(graph, stream)
    graph.close()
    first.launch(stream)
    second.launch(stream)
    second["1"].args[1] = 4
    second.launch(stream)
    assert read(x) == 2314


def test_launches_in_flight_keep_their_arguments_and_operands(stream):
    old, new = ints(0), ints(0)
    step = chain(view := old[:], 1).instantiate(upload=stream)
    address = old.handle
    with held(stream):
        for d in 1, 2, 3:
            step["1"].args[1] = d
            step.launch(stream)
        stream.copy(result := ints(0), old)
        step["1"].args[0] = new
        step.launch(stream)
        old.close()
        view.close()
        assert ledger.holds(address)
    assert (read(result), read(new)) == (123, 3)
    ledger.settled()
    assert not ledger.holds(address)


def test_a_refused_change_leaves_the_executable_as_it_was(stream, graph):
    x, y = ints(0), ints(1)
    graph.add_kernel(add(x), after=graph.add_copy(x, y, label="copy"), label="add")
    step = graph.instantiate()
    with pytest.raises(cf.GraphUpdateError, match="between DeviceMemory and other") as caught:
        step["copy"].update(src=cf.PinnedMemory(1, "i4"))
    assert caught.value.node.label == "copy"
    with pytest.raises(cf.GraphUpdateError, match="cooperative"):
        step["add"].update(cooperative=True)
    graph.remove(graph["add"])
    with pytest.raises(cf.ClosedError, match="still in the graph"):
        step["add"].args[1] = 5
    step.launch(stream)
    assert read(x) == 2


def test_enable_and_disable(stream, graph):
    x, y, z = ints(0), ints(0), cf.DeviceMemory.from_numpy(np.zeros(1))
    nodes = graph.add_kernel(add(x)), graph.add_copy(y, ints(2)), graph.add_fill(z, 3)
    empty, step = graph.add_empty(), graph.instantiate()
    for enabled, expected in (False, [0, 0, 0]), (True, [1, 2, 3]):
        for node in nodes:
            step[node].enabled = enabled
            assert step[node].enabled is enabled
        step.launch(stream)
        assert [read(x), read(y), read(z)] == expected
    with pytest.raises(cf.NotSupportedError, match="only kernel, copy and fill"):
        step[empty].enabled = False


class TestWholeUpdate:
    def test_it_takes_operands_and_labels(self, stream):
        step, y = chain(ints(0), 1, 2).instantiate(), ints(0)
        with chain(y, 3, 4) as graph:
            step.update(graph)
            step.launch(stream)
            step[graph["3"]].args[1] = 5
        step["4"].args[1] = 6
        step.launch(stream)
        assert read(y) == 3456
        assert len(ledger.settled("memory")) == 1
        with pytest.raises(KeyError):
            step["1"]

    def test_nodes_pair_up_by_topology_and_not_by_creation(self, stream, graph):
        step = chain(x := ints(0), 1, 2).instantiate()
        last, first = (graph.add_kernel(digit(x, d), label=str(d)) for d in (4, 3))
        graph.add_edge(first, last)
        step.update(graph)
        step["3"].args[1] = 7
        step.launch(stream)
        assert read(x) == 74

    @pytest.mark.parametrize(
        ("change", "reason", "culprit"),
        [
            (lambda g: g.add_empty(after=g["3"], label="new"), "from 3 to 4", "new"),
            (lambda g: g.remove(g["3"]), "from 3 to 2", None),
            (lambda g: g.add_edge(g["1"], g["3"]), "1 dependencies became 2", "3"),
            (lambda g: g.remove_edge(g["1"], g["2"]), "topology", "2"),
            (lambda g: g["2"].update(cooperative=True), "cooperative", "2"),
            (
                lambda g: (g.remove(g["3"]), g.add_empty(after=g["2"], label="new")),
                "from kernel to empty",
                "new",
            ),
        ],
    )
    def test_a_failure_gives_the_reason_and_the_node(self, stream, change, reason, culprit):
        step, graph = chain(x := ints(0), 1, 2, 3).instantiate(), chain(ints(0), 1, 2, 3)
        change(graph)
        with pytest.raises(cf.GraphUpdateError, match=reason) as caught:
            step.update(graph)
        assert reason in caught.value.reason
        assert caught.value.node is (culprit and graph[culprit])
        step.launch(stream)
        assert read(x) == 123

    def test_with_allocations_it_takes_its_own_graph_only(self, stream):
        def build():
            graph = cf.Graph()
            memory = graph.add_alloc(1, "i4").memory
            graph.add_copy(out, memory, after=graph.add_fill(memory, 1, label="fill"))
            graph.add_free(memory)
            return graph

        out = ints(0)
        step = (graph := build()).instantiate()
        with pytest.raises(cf.GraphUpdateError, match="belongs to the graph that made it"):
            step.update(build())
        graph["fill"].update(value=2)
        step.update(graph)
        step.launch(stream)
        assert read(out) == 2
        step["fill"].update(value=3)
        step.launch(stream)
        assert read(out) == 3


@pytest.mark.parametrize(
    ("flags", "bits"),
    [({}, 0), ({"auto_free": True}, 1), ({"device_launch": True}, 4), ({"node_priority": True}, 8)],
)
def test_instantiate_flags(stream, flags, bits, monkeypatch):
    asked, instantiate = [], rt.cudaGraphInstantiate
    monkeypatch.setattr(
        rt, "cudaGraphInstantiate", lambda g, f: asked.append(f) or instantiate(g, f)
    )
    step = chain(x := ints(0), 1).instantiate(**flags, upload=stream)
    assert step.flags == cf.InstantiateFlags(**flags)
    # CUDA reports all but node_priority.
    assert (asked, call("read", "flags", rt.cudaGraphExecGetFlags, step.handle)) == (
        [bits],
        bits & 7,
    )
    assert read(x) == 0
    step.launch(stream)
    assert read(x) == 1


def test_device_launch_states_its_rule(graph):
    graph.add_copy(np.zeros(1, "i4"), ints(0))
    with pytest.raises(cf.NotSupportedError, match="use PinnedMemory"):
        graph.instantiate(device_launch=True)
    graph.add_call(print)
    with pytest.raises(cf.NotSupportedError, match="device_launch needs"):
        graph.instantiate(device_launch=True)
