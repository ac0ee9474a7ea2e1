"""Building, editing and inspecting graphs."""

import collections
import itertools

import attrs
import numpy as np
import pytest

import cudaflow as cf
import kit
from cudaflow.runtime import call, rt
from kit import add, chain, digit, ints, labels, links, read, run
from ledger import ledger

PROGRAMMATIC = cf.EdgeData(from_port=1, type="programmatic")


@pytest.fixture
def diamond(graph):
    a = graph.add_empty(label="a")
    middle = [graph.add_empty(after=a, label=label) for label in "bc"]
    graph.add_empty(after=iter(middle), label="d")
    return graph


def test_topology(diamond):
    a, b, c, d = diamond.nodes
    assert labels(diamond) == list("abcd")
    assert (diamond.roots, links(diamond)) == ((a,), {"ab", "ac", "bd", "cd"})
    assert (set(a.dependents), d.dependencies, d.dependents) == ({b, c}, (b, c), ())
    assert (b.incoming, b.outgoing) == ((cf.Edge(a, b),), (cf.Edge(b, d),))
    assert a.graph is diamond
    assert diamond["a"] is diamond.nodes[0] is b.dependencies[0] is a
    assert a in diamond
    assert a not in cf.Graph()


def test_every_kind_of_node_runs_in_order(stream, graph):
    x, pinned, seen, event = ints(7), cf.PinnedMemory(1, "i4"), [], cf.Event()
    steps = [
        (graph.add_wait, cf.Event()),
        (graph.add_fill, x, 1),
        (graph.add_empty,),
        (graph.add_kernel, digit(x, 2)),
        (graph.add_child, chain(x, 3, 4)),
        (graph.add_copy, pinned, x),
        (graph.add_call, lambda: seen.append(np.asarray(pinned).item())),
        (graph.add_record, event),
    ]
    node = None
    for verb, *args in steps:
        node = verb(*args, after=node)
    graph.instantiate().launch(stream)
    event.synchronize()
    assert seen == [1234]
    assert [(type(node), node.params) for node in graph] == [
        (cf.WaitNode, cf.EventParams(True)),
        (cf.FillNode, cf.FillParams(4, 4, 1)),
        (cf.EmptyNode, cf.EmptyParams()),
        (cf.KernelNode, cf.KernelParams("digit", (1, 1, 1), (1, 1, 1), 0)),
        (cf.ChildNode, cf.ChildParams(2, 1, 1)),
        (cf.CopyNode, cf.CopyParams(4, "device_to_host")),
        (cf.CallNode, cf.CallParams(True, True)),
        (cf.RecordNode, cf.EventParams(True)),
    ]


def test_edges_decide_the_order(stream):
    graph = chain(x := ints(0), 1, 2)
    one, two = graph.nodes
    graph.remove_edge(one, two)
    assert graph.roots == (one, two)
    graph.add_edge(two, one)
    run(graph, stream)
    assert read(x) == 21


def test_a_cycle_is_refused_with_its_labels(diamond):
    a, b, _, d = diamond.nodes
    with pytest.raises(ValueError, match=r"cycle: .*'a' -> .*'[bc]' -> .*'d' -> .*'a'"):
        diamond.add_edge(d, a)
    with pytest.raises(ValueError, match="cycle"):
        diamond.add_edge(b, b)
    with pytest.raises(ValueError, match="already an edge"):
        diamond.add_edge(a, b)
    with pytest.raises(ValueError, match="no edge"):
        diamond.remove_edge(a, d)
    assert len(diamond.edges) == 4


@pytest.mark.parametrize("data", [PROGRAMMATIC, cf.EdgeData(2, 0, "programmatic"), cf.EdgeData(2)])
def test_edge_data(stream, graph, data):
    x = ints(0)
    a, b = graph.add_kernel(add(x)), graph.add_kernel(add(x))
    c = graph.add_kernel(add(x), after=[a, (b, data)])
    graph.add_edge(a, b, data=data)
    assert set(graph.edges) == {cf.Edge(a, b, data), cf.Edge(a, c), cf.Edge(b, c, data)}
    assert [edge.data for edge in graph.clone()[c].incoming] == [cf.EdgeData(), data]
    run(graph, stream)
    assert read(x) == 3
    with pytest.raises(ValueError, match="has EdgeData"):
        graph.remove_edge(a, b, cf.EdgeData())
    graph.remove_edge(a, b)
    assert b in graph.roots


@pytest.mark.gpu
def test_a_programmatic_edge_lets_the_second_kernel_start_early(stream, graph):
    source = """
    __global__ void first(int* x) {
        asm volatile("griddepcontrol.launch_dependents;");
        for (int i = 0; i < 1000 && !*(volatile int*)x; i++) __nanosleep(1000000);
        x[1] = *(volatile int*)x;
    }
    __global__ void second(int* x) {
        *(volatile int*)x = 1;
        __threadfence();
        asm volatile("griddepcontrol.wait;");
    }"""
    x = ints(0, 0)
    first, second = (cf.Kernel(source, n).bind(x, grid=1, block=1) for n in ("first", "second"))
    graph.add_kernel(second, after=(graph.add_kernel(first), PROGRAMMATIC))
    run(graph, stream)
    assert read(x) == [1, 1]


def test_bad_edge_data_states_the_rule(graph):
    kernel, empty = graph.add_kernel(add(ints(0))), graph.add_empty()
    with pytest.raises(ValueError, match="joins two kernel nodes"):
        graph.add_edge(kernel, empty, PROGRAMMATIC)
    with pytest.raises(ValueError, match="joins two kernel nodes"):
        graph.add_empty(after=(kernel, PROGRAMMATIC))
    with pytest.raises(ValueError, match="to_port"):
        graph.add_edge(kernel, empty, cf.EdgeData(to_port=1))
    assert (len(graph.nodes), graph.edges) == (2, ())


def test_a_removed_node_stays_dead_when_its_handle_comes_back(diamond):
    b = diamond["b"]
    diamond.remove(b)
    new = diamond.add_empty(label="b")
    assert new is not b
    assert (b in diamond, b.closed, links(diamond)) == (False, True, {"ac", "cd"})
    for use in lambda: b.params, lambda: diamond.remove(b), lambda: diamond.add_empty(after=b):
        with pytest.raises(cf.ClosedError, match="removed"):
            use()


def test_nodes_belong_to_their_graph(diamond):
    a, second = diamond["a"], cf.Graph()
    own = second.add_empty()
    for use in (
        lambda: second.add_empty(after=a),
        lambda: second.add_edge(own, a),
        lambda: second.remove(a),
        lambda: second[a],
        lambda: second.instantiate()[a],
    ):
        with pytest.raises(cf.OwnershipError):
            use()
    diamond.close()
    with pytest.raises(cf.ClosedError, match="graph has been closed"):
        _ = a.dependents
    assert len(cf.Graph().add_empty().graph.nodes) == 1


def test_labels(graph):
    for label in "twice", "twice", "once":
        graph.add_empty(label=label)
    for holder in graph, graph.instantiate():
        assert holder["once"].label == "once"
        with pytest.raises(KeyError, match="2 nodes have the label 'twice'"):
            holder["twice"]
        with pytest.raises(KeyError, match="No node has"):
            holder["never"]
    with pytest.raises(TypeError, match=r"graph\[label\]"):
        graph.add_empty(after="once")


def test_a_clone_is_independent(stream):
    graph = chain(x := ints(0), 1, 2)
    graph.add_child(chain(x, 3), after=graph["2"])
    clone = graph.clone()
    assert clone.snapshot() == graph.snapshot()
    assert clone[graph["1"]] is clone["1"]
    clone[graph["3"]].args[1] = 9
    with pytest.raises(cf.OwnershipError):
        clone[graph.add_empty()]
    run(graph, stream)
    graph.close()
    run(clone, stream)
    assert read(x) == 123129


def test_a_child_is_a_copy_that_can_be_edited_and_replaced(stream, graph):
    source = chain(x := ints(0), 1)
    node = graph.add_child(source)
    source.add_kernel(digit(x, 7))
    inner = node.child
    inner.add_kernel(digit(x, 2), after=inner["1"])
    assert inner is node.child is graph["1"].graph
    run(graph, stream)
    node.update(chain(x, 3, 4, 5))
    run(graph, stream)
    assert (read(x), inner.closed) == (12345, True)
    with pytest.raises(ValueError, match="its own child"):
        graph.add_child(graph)
    with pytest.raises(cf.NotSupportedError, match="on its own"):
        node.child.instantiate()


def test_snapshots_are_frozen_and_bounded(diamond):
    whole, part = diamond.snapshot(), diamond.snapshot(max_nodes=1, max_edges=2)
    diamond.close()
    assert whole.nodes[3] == cf.NodeSnapshot(3, "empty", "d", cf.EmptyParams(), 2, 0)
    assert {(edge.source, edge.target) for edge in whole.edges} == {(0, 1), (0, 2), (1, 3), (2, 3)}
    assert (whole.roots, whole.truncated, part.truncated) == ((0,), False, True)
    assert (part.node_count, part.edge_count, len(part.nodes), len(part.edges)) == (4, 4, 1, 2)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        whole.nodes[0].label = "x"
    with pytest.raises(ValueError, match="max_nodes"):
        cf.Graph().snapshot(-1)


def test_dot(tmp_path):
    graph = chain(ints(0), 1, 2)
    plain = graph.to_dot(path := tmp_path / "gräph.dot")
    assert plain.startswith("digraph")
    assert (path.read_text(), plain.count(" -> "), plain.count("digit")) == (plain, 1, 2)
    handle = f"{graph['1'].handle:x}"
    assert handle not in plain.lower()
    assert handle in graph.to_dot(flags=["kernel", "handles"]).lower()
    with pytest.raises(ValueError, match="DOT flag"):
        graph.to_dot(flags="pretty")
    with pytest.raises(FileNotFoundError):
        graph.to_dot(tmp_path / "missing" / "graph.dot")


def test_ids_are_distinct_or_name_the_version_that_has_them(diamond):
    graphs = diamond, diamond.clone()
    owners = {
        "id": [graphs, [graph.instantiate() for graph in graphs]],
        "local_id": [diamond.nodes],
        "tools_id": [diamond.nodes],
    }
    available = hasattr(rt, "cudaGraphGetId") and rt.cudaDriverGetVersion()[1] >= 13010
    for name, groups in owners.items():
        for group in groups:
            if available:
                assert len({getattr(owner, name) for owner in group}) == len(group)
            else:
                with pytest.raises(cf.NotSupportedError, match=r"CUDA 13\.1"):
                    getattr(group[0], name)


def test_kernel_attributes(stream, graph):
    def attributes(node):
        return node.cooperative, node.priority, node.cluster, node.cluster_policy

    x = ints(0)
    a, b, c = (graph.add_kernel(kit.kernel("add"), x, 1, grid=4, block=1) for _ in range(3))
    assert attributes(a) == (False, 0, None, "default")
    a.priority, a.cluster, a.cluster_policy = -1, 2, "spread"
    c.cooperative, c.priority = True, -1000
    b.copy_attributes_from(a)
    b.args[1] = 10
    assert attributes(a) == attributes(b) == (False, -1, (2, 1, 1), "spread")
    assert attributes(graph.clone()[c]) == (True, cf.Stream.priority_range()[1], None, "default")
    with pytest.raises(ValueError, match="does not divide"):
        a.cluster = 3
    a.cluster = None
    assert a.cluster is None
    run(graph, stream, node_priority=True)
    assert read(x) == 48


class TestAllocations:
    def test_users_and_the_free_are_ordered_by_themselves(self, stream, graph):
        out, alloc = ints(0), graph.add_alloc(2, "i4", label="a")
        memory = alloc.memory
        fill = graph.add_fill(memory, 4, label="f")
        kernel = graph.add_kernel(digit(memory[1:], 2), after=fill, label="k")
        graph.add_copy(out, memory[1:], after=kernel, label="c")
        free = graph.add_free(memory, label="x")
        assert links(graph) >= {"af", "ak", "ac", "fx", "kx", "cx"}
        assert (alloc.params, free.params) == (cf.AllocParams(8, 0, 0), cf.FreeParams(True))
        run(graph, stream, times=3)
        assert read(out) == 42

    def test_misuse_is_refused(self, stream, graph):
        memory, early = graph.add_alloc(2, "i4").memory, graph.add_kernel(add(ints(0)))
        with pytest.raises(ValueError, match="freed whole"):
            graph.add_free(memory[1:])
        for mistake in (
            lambda: cf.Graph().add_fill(memory, 0),
            lambda: cf.Graph().add_free(memory),
            lambda: stream.fill(memory, 0),
            memory.to_numpy,
            lambda: graph.add_free(ints(0)),
        ):
            with pytest.raises(cf.OwnershipError):
                mistake()
        graph.add_free(memory)
        with pytest.raises(cf.OwnershipError, match="already has a free node"):
            graph.add_free(memory)
        for late in lambda: graph.add_fill(memory, 0), lambda: early.update(add(memory)):
            with pytest.raises(cf.OwnershipError, match="its free node has been added"):
                late()

    def test_cudas_rules_are_stated(self, graph):
        alloc = graph.add_alloc(1)
        free = graph.add_free(alloc)
        with graph.instantiate():
            for mistake in (
                graph.clone,
                graph.instantiate,
                lambda: graph.remove(free),
                lambda: graph.remove_edge(alloc, free),
                lambda: cf.Graph().add_child(graph),
                lambda: cf.Graph().add_child(cf.Graph()).child.add_alloc(1),
            ):
                with pytest.raises(cf.NotSupportedError, match="alloc"):
                    mistake()
        graph.instantiate()

    def test_instantiating_again_waits_for_no_unrelated_callback(self, stream, other, graph):
        graph.add_call(int, after=graph.add_free(graph.add_alloc(1)))
        graph.instantiate().launch(stream)
        stream.synchronize()
        with kit.held(other):
            graph.instantiate()
            assert not other.done

    def test_relaunching_with_one_unfreed_needs_auto_free(self, stream, graph):
        out, memory = ints(0), graph.add_alloc(1, "i4").memory
        graph.add_copy(out, memory, after=graph.add_fill(memory, 6))
        with pytest.raises(ValueError, match="auto_free=True"):
            run(graph, stream, times=2)
        run(graph, stream, times=3, auto_free=True)
        assert read(out) == 6

    @pytest.mark.parametrize("freed", [True, False])
    def test_device_memory_stays_flat(self, stream, freed):
        def cycle():
            with cf.Graph() as graph:
                memory = graph.add_alloc(4 << 20).memory
                graph.add_fill(memory[:4], 1)
                if freed:
                    graph.add_free(memory)
                run(graph, stream)
            ledger.settled()
            return cf.Device().memory.free

        free = [cycle() for _ in range(1000)]
        assert free[-1] > free[1] - (512 << 20)


def test_a_long_chain_takes_a_fixed_number_of_calls_a_node(graph, monkeypatch):
    """Calls and the lengths that they list stand for time, which a test must not measure."""
    size, work = 100_000, collections.Counter()

    def counted(name, function):
        def wrapper(*args):
            result = function(*args)
            work[name] += 1 + sum(len(item) for item in result if isinstance(item, list))
            return result

        return wrapper

    for name in [
        name for name in vars(rt) if name.startswith(("cudaGraphGet", "cudaGraphNodeGet"))
    ]:
        monkeypatch.setattr(rt, name, counted(name, getattr(rt, name)))
    nodes = [graph.add_empty(label=str(i)) for i in range(size // 10)]
    for source, target in itertools.pairwise(nodes):
        graph.add_edge(source, target)
    while len(nodes) < size:
        nodes.append(graph.add_empty(after=nodes[-1]))
    assert graph.nodes == tuple(nodes)
    assert len(graph.edges) == graph.snapshot().edge_count == size - 1
    with pytest.raises(ValueError, match=r"cycle: empty node '0' .* \(99981 more\)"):
        graph.add_edge(nodes[-1], nodes[0])
    assert call("count", "", rt.cudaGraphGetNodes, graph.handle, 0)[-1] == size
    graph.close()
    assert nodes[-1].closed
    assert work.total() < 20 * size
